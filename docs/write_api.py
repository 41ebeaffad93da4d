"""Writes `api.md` from the docstrings: `python docs/write_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path

import hf_dgsam
from hf_dgsam import errors
from hf_dgsam.callbacks import AVERAGING
from hf_dgsam.engine.batches import Batches
from hf_dgsam.engine.part import Part
from hf_dgsam.engine.passes import Passes
from hf_dgsam.engine.vectors import Vector
from hf_dgsam.objectives import OBJECTIVES
from hf_dgsam.steps import STEP_RULES
from hf_dgsam.trainer.saving import SavingTrainer

CHOSEN_METHODS = {
    hf_dgsam.DGTrainer: ("train", "evaluate", "score", "save_model", "push_to_hub", "run_record"),
    hf_dgsam.DGConfig: (),
}
HEADER = "# API reference\n\nMade from the docstrings by `python docs/write_api.py`. Edit those, not this page."


def call(name, function):
    arguments = [
        each for each in inspect.signature(function).parameters.values() if not each.name.startswith(("self", "_"))
    ]
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in arguments])}"


def described(thing):
    text, _, arguments = inspect.cleandoc(thing.__doc__).partition("\nArgs:\n")
    return "\n".join([text, re.sub(r"^(\w[\w, ]*):", r"- `\1`:", textwrap.dedent(arguments), flags=re.M)]).strip()


def entry(thing, constructed=True):
    parts = [f"### `{thing.__name__}`"]
    if constructed and not thing.__name__.endswith("Config"):
        parts.append(f"```text\n{textwrap.fill(call(thing.__name__, thing), 110, subsequent_indent='    ')}\n```")
    parts.append(described(thing))
    for name, method in (
        (dict(vars(SavingTrainer)) if thing is hf_dgsam.DGTrainer else {}) | dict(vars(thing))
    ).items():
        is_public = name in CHOSEN_METHODS[thing] if thing in CHOSEN_METHODS else not name.startswith("_")
        if is_public and inspect.isfunction(method) and method.__doc__:
            parts.append(f"**`{call(name, method)}`** {described(method)}")
    return "\n\n".join(parts)


def page():
    parts = [HEADER, "## Exported by `hf_dgsam`", *(entry(getattr(hf_dgsam, name)) for name in hf_dgsam.__all__)]
    parts += ["## For writing a method", *(entry(each, constructed=False) for each in (Part, Passes, Vector, Batches))]
    for module, registry in {"steps": STEP_RULES, "objectives": OBJECTIVES, "callbacks": AVERAGING}.items():
        lines = [f"- `{call(name, part)}`: {part.__doc__.splitlines()[0]}" for name, part in registry.items()]
        parts += [f"## Registered in `hf_dgsam.{module}`", "\n".join(lines)]
    kinds = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]
    lines = [f"- `{each.__name__}` (a `{each.__base__.__name__}`): {each.__doc__}" for each in kinds]
    return "\n\n".join([*parts, "## `hf_dgsam.errors`", "\n".join(lines)]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
