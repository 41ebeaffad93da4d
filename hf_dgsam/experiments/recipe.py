"""From a recipe's fields to the objects that a run needs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import datasets

from ..common.options import DataOptions, RunOptions
from ..common.recipe_files import Fields, convert_fields
from ..config import DGConfig
from ..data.raw import ColumnNames
from ..data.sources import load_source
from ..data.standardize import ReadingRules
from ..errors import UsageError, require, unknown

if TYPE_CHECKING:
    from peft import LoraConfig


@dataclass
class Recipe:
    options: RunOptions
    config: DGConfig
    run_fields: Fields
    """The fields of `options` that were set."""


def check_fields(values: Mapping[str, Any]) -> Fields:
    annotations = {each.name: each.type for kind in (DGConfig, RunOptions) for each in fields(kind) if each.init}
    return convert_fields(values, annotations)


def build_recipe(values: Mapping[str, Any]) -> Recipe:
    values = check_fields(values)
    run_fields = {each.name: values.pop(each.name) for each in fields(RunOptions) if each.name in values}
    options = RunOptions(**run_fields)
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
        return Recipe(options, DGConfig(**values), run_fields)
    except UsageError:
        raise
    except (ValueError, TypeError, ImportError, FileNotFoundError) as error:
        raise UsageError(str(error).strip()) from error  # Transformers' own checks of the stock fields


def load_data(options: DataOptions, domain_column: str, *, optional_columns: bool = False) -> datasets.Dataset:
    require(options.dataset_name, "dataset_name is not set. Give --dataset_name.")
    return load_source(
        str(options.dataset_name),
        ColumnNames(domain_column, options.label_column, options.text_column, options.image_column, optional_columns),
        ReadingRules(options.task, options.merge_names, options.check_images, options.skip_unreadable),
        data_dir=options.data_dir,
        config_name=options.dataset_config_name,
        split=options.dataset_split,
    )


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
