"""From a recipe's fields to the objects that a run needs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import torch
from transformers import Trainer, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from ...callbacks import AVERAGING
from ...common.names import comma_joined
from ...common.options import RunOptions, check_ranges, has_trait
from ...common.recipe_files import convert_fields
from ...common.settings import NEEDS_DEVICE
from ...common.types import Fields
from ...config import DGConfig
from ...errors import UsageError, require, unknown
from ...registry import REGISTRIES, options_of
from ...steps import STEP_RULES
from ..notices import no_effect

if TYPE_CHECKING:
    from peft import LoraConfig


@dataclass
class Recipe:
    options: RunOptions
    config: DGConfig
    run_fields: Fields
    """The fields of `options` that were set."""


FIELD_TYPES = {each.name: each.type for kind in (DGConfig, RunOptions) for each in fields(kind) if each.init}
PLACE_TYPES = {"name": str, "trials": int, "seeds": list[int], "test_domains": list[str], "searched": dict}
ALWAYS_SAVED = {"method", "averaging", "seed", "per_domain_batch_size", "freeze_batchnorm"}
REPLACED_BY = {"per_device_train_batch_size": "per_domain_batch_size", "num_train_epochs": "max_steps"}
"""A later value of the first would be lost behind an earlier value of the second."""


def check_fields(values: Fields) -> Fields:
    joined = {"domain_column": comma_joined(values["domain_column"])} if "domain_column" in values else {}
    checked = convert_fields({**values, **joined}, FIELD_TYPES)
    if place := checked.get("sweep_job"):
        require(
            convert_fields(place, PLACE_TYPES) == place and len(place) == len(PLACE_TYPES),
            "sweep_job is set by `hf-dgsam sweep`. Leave it out.",
        )
    return checked


def override(earlier: Fields, later: Fields) -> Fields:
    """`later` wins, also over what belonged to the choices that it replaces."""
    earlier, later = check_fields(earlier), check_fields(later)
    return without_replaced(_without_old_defaults(_without_stale_options(earlier, later), later), later) | later


def without_replaced(earlier: Fields, later: Collection[str]) -> Fields:
    replaced = {REPLACED_BY[name] for name in REPLACED_BY if name in later}
    return {key: value for key, value in earlier.items() if key not in replaced}


def _without_old_defaults(earlier: Fields, later: Fields) -> Fields:
    """A run's saved recipe spells out its rule's radius and averaging. Another rule must get its own."""
    old, new = (STEP_RULES.get(each.get("method", "")) for each in (earlier, later))
    if old is None or new is None or not earlier.keys() >= ALWAYS_SAVED:
        return earlier
    stale, averaging = set(), AVERAGING.get(old.default_averaging)
    if earlier.get("rho") == getattr(old, "rho", None) != getattr(new, "rho", earlier.get("rho")):
        stale.add("rho")
    is_default = earlier["averaging"] == old.default_averaging and (earlier.get("averaging_kwargs") or {}) == (
        averaging().settings() if averaging else {}
    )
    if is_default and old.default_averaging != new.default_averaging:
        stale |= {"averaging", "averaging_kwargs"}
    return {key: value for key, value in earlier.items() if key not in stale}


def _without_stale_options(earlier: Fields, later: Fields) -> Fields:
    """`earlier`, less the options of a part that `later` replaces by one that does not take them."""
    kept = dict(earlier)
    for kind in REGISTRIES:
        options = kept.get(f"{kind}_kwargs")
        if kind in later and later[kind] != kept.get(kind) and isinstance(options, dict):
            kept[f"{kind}_kwargs"] = {
                key: value for key, value in options.items() if key in options_of(kind, later[kind])
            }
    return kept


def build_recipe(values: Fields) -> Recipe:
    values = check_fields(values)
    run_fields = {each.name: values.pop(each.name) for each in fields(RunOptions) if each.name in values}
    options = RunOptions(**run_fields)
    check_ranges(options)
    for name in ("model_name_or_path", "dataset_name"):
        require(getattr(options, name), f"{name} is not set. Give --{name}, or a recipe that has it.")
    for name, valid in {"score_checkpoints": ["none", "improved", "all"], "held_out_rows": ["all", "in"]}.items():
        if getattr(options, name) not in valid:
            raise unknown(name, getattr(options, name), valid)
    require(
        options.lora_r or not any(name.startswith("lora_") for name in run_fields if run_fields[name]),
        "LoRA's settings have no effect without lora_r. Set it.",
    )
    try:
        config = DGConfig(**values)
        _try_stock_fields(config)
        return Recipe(options, config, run_fields)
    except UsageError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ImportError, OSError, RuntimeError) as error:
        raise UsageError(str(error).strip()) from error  # Transformers' own checks of the stock fields


def _try_stock_fields(config: DGConfig) -> None:
    """`Trainer` would look at these only when training starts, and with a traceback."""
    get_reporting_integration_callbacks(config.report_to)
    if config.optim_args and not all(pair.count("=") == 1 for pair in config.optim_args.split(",")):
        raise UsageError("optim_args must be key=value pairs, with commas between them.")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
    get_scheduler(config.lr_scheduler_type, optimizer, 1, 10**6, config.lr_scheduler_kwargs or {})
    if not config.optim_target_modules:
        Trainer.get_optimizer_cls_and_kwargs(config)


def build_recipe_for_another_machine(values: Fields) -> Recipe:
    """Checks all that does not depend on the device, as a login node must."""
    values = check_fields(values)
    return build_recipe({key: value for key, value in values.items() if not has_trait(key, NEEDS_DEVICE)})


def idle_options(recipe: Recipe) -> Iterator[str]:
    options, config = recipe.options, recipe.config
    given = {
        *(name for name, value in recipe.run_fields.items() if value != getattr(RunOptions, name)),
        *config.changed_fields(),
    }
    causes = [
        (options.split_column, "validation_fraction stratify", "split_column decides"),
        (
            not (options.test_domain or options.split_column),
            "held_out_rows score_checkpoints max_held_out_rows",
            "no domain is held out",
        ),
        (not options.validation_fraction, "stratify", "validation_fraction is 0"),
        (not config.push_to_hub, "hub_model_id hub_private_repo hub_revision", "push_to_hub is off"),
    ]
    return no_effect(given, causes)


def lora_config(options: RunOptions) -> "LoraConfig | None":
    if options.lora_r is None:
        return None
    from peft import LoraConfig

    return LoraConfig(
        r=options.lora_r,
        lora_alpha=options.lora_alpha or options.lora_r,
        lora_dropout=options.lora_dropout,
        target_modules=options.lora_target_modules or "all-linear",
    )
