"""The runs behind the files in `format_1/`, and a description of the public interface. Both use released names only."""

import argparse
import dataclasses
import inspect
from importlib import import_module

from peft import LoraConfig

import hf_dgsam
from hf_dgsam.cli.arguments import build_parser
from tests.helpers import Net, make_trainer, vector_data

SAVING = {"save_strategy": "steps", "save_steps": 4, "max_steps": 8, "optim": "adamw_torch", "learning_rate": 0.02}
VALIDATING = {"eval_strategy": "steps", "eval_steps": 1}
CHECKPOINTS = {
    "dgsam_swa": {"method": "dgsam", "averaging": "swa"},
    "sdt": {"method": "sdt", "method_kwargs": {"intervals": 2}},
    "swad_groupdro": {"method": "sam", "objective": "groupdro", "averaging": "swad", **VALIDATING},
    "coral": {"method": "dgsam", "objective": "coral"},
    "lora": {"method": "dgsam", "averaging": "ema"},
}
SHARPNESS_COMMAND = (
    "sharpness --model_name_or_path run --dataset_name pictures.zip --domains photo sketch --max_rows 3 --probes 2 "
    "--lanczos_steps 3 --ascent_steps 2 --surface_points 2 --plots"
)
MODULES = ("errors", "steps", "objectives", "callbacks")


def checkpoint_trainer(name):
    settings = SAVING | CHECKPOINTS[name] | {"output_dir": name}
    if name != "lora":
        return make_trainer(Net(dropout=0.2), trainer={"eval_dataset": vector_data(seed=1)}, **settings)
    splits = hf_dgsam.leave_one_domain_out(hf_dgsam.load_domain_dataset("pictures.zip"), "sketch")
    adapter = LoraConfig(r=2, target_modules="all-linear")
    return make_trainer("base", splits["train"], {"peft_config": adapter}, **settings)


def _arguments(function):
    """Each argument as `name=default`, with its place if it can be given by position."""
    return [
        ("" if each.kind is each.KEYWORD_ONLY else f"{place}: ") + str(each.replace(annotation=each.empty))
        for place, each in enumerate(inspect.signature(function).parameters.values())
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _flags():
    (commands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    return {
        f"hf-dgsam {name}": [
            entry
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
            for entry in (f"{flag}={action.default}", *(f"{flag} {choice}" for choice in action.choices or ()))
        ]
        for name, parser in commands.choices.items()
    }


def _metric_names(options):
    names = []
    for data, outputs in ((vector_data(), 3), ([row | {"label": row["label"] / 2} for row in vector_data()], 1)):
        trainer = make_trainer(Net(outputs=outputs), data, {"eval_dataset": data}, logging_steps=1, **options)
        names += [*trainer.train().metrics, *trainer.evaluate(), *trainer.evaluate(data, metric_key_prefix="test")]
        names += [key for entry in trainer.state.log_history for key in entry]
    return sorted(set(names))


def describe_interface(option_classes):
    """Lists of facts, by subject. A later release may add to each list, and may take nothing away."""
    modules = {name: import_module(f"hf_dgsam.{name}") for name in MODULES}
    registries = {
        "method": modules["steps"].STEP_RULES,
        "objective": modules["objectives"].OBJECTIVES,
        "averaging": modules["callbacks"].AVERAGING,
    }
    trainer = hf_dgsam.DGTrainer
    methods = ("train", "evaluate", "save_model", "push_to_hub", "init_hf_repo", "loss_and_outputs")
    return {
        "hf_dgsam": list(hf_dgsam.__all__),
        **{f"hf_dgsam.{name}": [n for n in dir(module) if n[0].isupper()] for name, module in modules.items()},
        **{name: _arguments(getattr(hf_dgsam, name)) for name in hf_dgsam.__all__ if name != "DGConfig"},
        **{f"DGTrainer.{name}": _arguments(getattr(trainer, name)) for name in methods},
        **{f"{kind} {name}": _arguments(part) for kind, parts in registries.items() for name, part in parts.items()},
        "settings": [f"{each.name}={each.default!r}" for kind in option_classes for each in dataclasses.fields(kind)],
        **_flags(),
        "metrics": _metric_names({"method": "sdt", "log_head_gradients": True}),
    }
