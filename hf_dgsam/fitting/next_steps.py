"""What to do after a fit: all as shell commands or, if the data was given as an object, all in Python."""

import json
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ..common.formatting import percent
from ..common.options import has_trait
from ..common.settings import VERBATIM
from ..common.types import Fields, Json
from ..metrics.table import SENSITIVITY
from ..reports.estimate import FEWEST_FOR_FIRM_INTERVAL, FEWEST_FOR_INTERVAL, Estimate, is_of_the_model
from ..tasks import CLASSIFICATION, LOSS_ONLY, TASKS

LONGER, LOW_RECALL, RECALL_GAP, WANTED_SENSITIVITY = 4, 0.8, 0.1, 0.9
UNKNOWN_CALL: Json = {"data": "YOUR_DATA", "model": "MODEL", "flags": {}}


class Step(NamedTuple):
    text: str
    command: str


def leading_estimate(fit: Json) -> Estimate | None:
    return next((own for own in (fit["held_out_estimate"], fit["estimate"]) if own and is_of_the_model(own)), None)


def weak_class(fit: Json) -> Json | None:
    """The class with the lowest recall, if that is low, and well below the others'."""
    weakest, *others = (leading_estimate(fit) or {"classes": []}).get("classes", fit["classes"]) or [None]
    is_weak = others and weakest["recall"] < min(LOW_RECALL, fmean(each["recall"] for each in others) - RECALL_GAP)
    return weakest if is_weak else None


def mean_sensitivity(fit: Json) -> float | None:
    values = [each[SENSITIVITY.name][0] for each in (leading_estimate(fit) or {}).get("operating_points", {}).values()]
    return fmean(known) if (known := [each for each in values if each is not None]) else None


class _Commands:
    def __init__(self, fit: Json) -> None:
        self.call, limit = fit["call"] or UNKNOWN_CALL, fit["time_limit"]
        self._limit = {"time_limit": _as_limit(limit)} if limit else {}

    def fit(self, **changes: object) -> str:
        call, changes = self.call, {"output_dir": self.call["model"], **self._limit, **changes}
        if call["data"] is None:
            given = ", ".join(f"{key}={value!r}" for key, value in (call.get("arguments", {}) | changes).items())
            return f"hf_dgsam.fit(YOUR_DATA, {given})"
        return _command("fit", [call["data"]], call["flags"] | {key: [str(value)] for key, value in changes.items()})

    def with_model(self, name: str, data: str, **flags: object) -> str:
        model = self.call["model"]
        if self.call["data"] is not None:
            given = {"model_name_or_path": model, "dataset_name": data} | flags
            return _command(name, [], {key: [str(value)] for key, value in given.items()})
        arguments = ", ".join([data, *(f"{key}={value!r}" for key, value in flags.items())])
        if name == "adapt":
            return f"hf_dgsam.adapt({model!r}, {arguments})"
        return f"hf_dgsam.Predictor.from_pretrained({model!r}).predict({arguments})"


def next_steps(fit: Json) -> Iterator[Step]:
    commands, estimate, task = _Commands(fit), fit["estimate"], TASKS.get(fit["task"] or CLASSIFICATION.name, LOSS_ONLY)
    call, limit = commands.call, fit["time_limit"]
    if not fit["finished"]:
        yield Step("Let the fit finish. It continues where it stopped.", commands.fit())
    elif needed := estimate.get("seconds_needed"):
        yield Step("Give it time for an estimate.", commands.fit(time_limit=_as_limit(60 * math.ceil(needed / 60))))
    elif limit and not fit["max_steps"] and fit["seconds"] > limit / 2:
        text = "Give it more time, for longer training, more rows or a larger model."
        yield Step(text, commands.fit(time_limit=_as_limit(LONGER * limit)))
    if (found := mean_sensitivity(fit)) is not None and found < LOW_RECALL and "min_sensitivity" not in call["flags"]:
        positive = {key: value for key, value in (leading_estimate(fit) or {}).items() if key == "positive_class"}
        yield Step(
            f"It finds {percent(found)}% of the positive rows. If a miss costs more than a false alarm, ask for more.",
            commands.fit(min_sensitivity=WANTED_SENSITIVITY, **positive),
        )
    more_data = []
    if weak := weak_class(fit):
        more_data.append(f"Add rows of {weak['name']}, the class that it finds least often, and check their labels.")
    if 0 < (sites := len(estimate["domains"])) < FEWEST_FOR_FIRM_INTERVAL:
        effect = "too few to bound the score at a new one" if sites < FEWEST_FOR_INTERVAL else "a rough guide to others"
        more_data.append(f"Add sites, even with few rows each: {sites} {'is' if sites == 1 else 'are'} {effect}.")
    if more_data:
        yield Step(" ".join([*more_data, "Then fit anew."]), commands.fit(output_dir=f"{call['model']}_2"))
    if fit["adapted"]:
        text = "At the new site, adapt the model to its rows. That needs no labels."
        yield Step(text, commands.with_model("adapt", "NEW_ROWS", output_dir=f"{call['model']}_site"))
    if task.row_losses:
        text = "At the new site, label 30 rows or more. They measure the model, and correct it if they show a gain."
        yield Step(text, commands.with_model("adapt", "LABELLED_ROWS", output_dir=f"{call['model']}_adapted"))
    elif call["data"] is not None:
        text = "At the new site, label some rows, and look at the score and the mistakes there."
        yield Step(text, commands.with_model("evaluate", "LABELLED_ROWS", html="new_site.html"))
    sets = {"coverage": 0.9} if "sets" in estimate else {}
    text = f"Predict{', with prediction sets' * bool(sets)}. It warns if the rows are unlike your sites'."
    yield Step(text, commands.with_model("predict", "NEW_ROWS", **sets))


def _as_limit(seconds: float) -> str:
    return f"{math.ceil(seconds)}s" if seconds % 60 else f"{seconds // 60:.0f}m"


def _command(name: str, first: list[str], flags: Mapping[str, list[str]]) -> str:
    words = ["hf-dgsam", name, *first]
    for key, values in flags.items():
        words += [f"--{key}={values[0]}", *values[1:]] if values[0].startswith("-") else [f"--{key}", *values]
    return shlex.join(words)


def describe_call(source: object, output_dir: Path, fields: Fields) -> Json:
    """A fit's arguments as a command's words, with no token or absolute path. `data` is None if it was an object."""
    given = {key: _without_paths(key, value) for key, value in fields.items() if value not in (None, [])}
    return {
        "data": _from_here(os.fspath(source), "YOUR_DATA") if isinstance(source, str | os.PathLike) else None,
        "model": _from_here(str(output_dir), "MODEL"),
        "flags": {key: _words(value) for key, value in given.items()},
        "arguments": given,
    }


def _words(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [json.dumps(each) if isinstance(each, dict | bool) else str(each) for each in values]


def _without_paths(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(key, each) for each in value]
    value = getattr(value, "name", value)  # of a task
    return _from_here(value, key.upper()) if isinstance(value, str) and not has_trait(key, VERBATIM) else value


def _from_here(text: str, placeholder: str) -> str:
    path = Path(text)
    if not path.is_absolute():
        return text
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else placeholder
