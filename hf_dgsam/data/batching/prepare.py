"""Fitting a model and its data to each other, before `Trainer` sees either."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import datasets
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...common.compat import is_compiled
from ...common.options import MethodOptions, values_with_trait
from ...common.randomness import forked_random
from ...common.settings import PREPARES
from ...common.types import Fields
from ...errors import UsageError, require
from ...modalities import IMAGES, require_modality
from ...modalities.base import Collator, Encoder
from ...modalities.text import TextEncoder
from ...models import loading, zero_shot
from ...models.adapters import add_adapter, has_injected_adapter, is_peft_model, without_adapter
from ...models.batchnorm import batchnorm_layers, has_pretrained_statistics
from ...models.forward import forward_arguments
from ...models.labels import label_names
from ...models.last_stage import drop_last_stage
from ...models.processors import Processor, base_model_name, longest_input
from ...models.resizing import fit_to_image_size
from ...models.thresholds import unfold_thresholds
from ...models.zero_shot import ZeroShotHead
from ...tasks import declared_task, task_of_data
from ...tasks.classification import Classification
from ...tasks.setup import auto_class, name_outputs_for, store_task
from ..tables.columns import require_indexable
from ..tables.rows import Rows, RowsByDomain
from .collate import InputPipeline, RowReader, raw_modality

if TYPE_CHECKING:
    from peft import PeftConfig


@dataclass(frozen=True)
class PreparedModel:
    """A model that suits the data, with the pipeline that makes its inputs."""

    model: PreTrainedModel
    processor: Processor | None
    pipeline: InputPipeline
    freeze_batchnorm: bool
    base_model: str | None
    base_weights: str | None
    """A digest, if the model was loaded by name."""
    new_modules: list[str]
    """Those that the checkpoint did not hold."""
    zero_shot: ZeroShotHead | None
    settings: Fields
    """The settings that went into all this."""
    is_ours: bool
    """Whether the base model is one that this package made."""

    def require_same_settings(self, args: MethodOptions) -> None:
        for name, value in self.settings.items():
            require(getattr(args, name) == value, f"{name} cannot change once the trainer is built. Build a new one.")


def example_rows(train_dataset: Rows | None, eval_dataset: RowsByDomain | None) -> Rows | None:
    """The data set to prepare the model for, after a check that all can be read by row."""
    validation = list(eval_dataset.values()) if isinstance(eval_dataset, Mapping) else [eval_dataset]
    given = [dataset for dataset in (train_dataset, *validation) if dataset is not None]
    for dataset in given:
        require_indexable(dataset)
    require(train_dataset is None or len(train_dataset), "train_dataset has no rows.")
    return given[0] if given else None


def prepare(
    model: PreTrainedModel | str,
    dataset: Rows | None,
    args: MethodOptions,
    processor: Processor | None,
    collator: Collator | None,
    peft_config: "PeftConfig | None",
    *,
    trains: bool,
) -> PreparedModel:
    """Load the model if it is an id or folder, and adapt it to `dataset`: head, image size, tokenizer and adapter."""
    new_modules: list[str] = []
    base_weights = None
    require(
        not is_compiled(model),
        "A compiled model cannot be saved or probed. Pass it uncompiled, with torch_compile=True.",
    )
    text_head, prompt = None, args.class_prompt if args.head_init == "zero_shot" and trains else None
    if isinstance(model, str | os.PathLike):
        model, new_modules, text_head = load_for(os.fspath(model), dataset, trains, prompt, args.head_init == "random")
        base_weights = loading.weights_digest(model, new_modules)
    elif prompt:
        raise zero_shot.refusal("a model object")
    elif trains and dataset is not None:
        name_outputs_for(model, dataset)
    if args.drop_last_stage and trains:
        require(peft_config is None or args.merge_adapter, "drop_last_stage needs merge_adapter. Set it to true.")
        new_modules = sorted({*new_modules, *drop_last_stage(model)})
    require(
        not (trains and new_modules and (args.trainable, args.head_init) == ("none", "random")),
        "With trainable=none, the new head would stay random. Set head_init to probe, or give a trained model.",
    )
    unfold_thresholds(model)
    base_model = base_model_name(model)

    modality = None if dataset is None else raw_modality(dataset, collator, forward_arguments(model))
    encoder: Encoder | None
    if dataset is not None and modality is not None:
        preparer = declared_task(dataset).model.preparer(modality)
        encoder, processor, resized = preparer.prepare(model, dataset, args, processor, trains)
    else:
        encoder, resized = _encoder_beside(model, processor, args), False
    if args.image_size is not None and not (encoder and encoder.image_size):
        resized = fit_to_image_size(model, args.image_size)

    if peft_config is not None:
        require(not hasattr(model, "peft_config"), "The model already has an adapter. Leave out peft_config.")
        model = add_adapter(model, peft_config, new_modules)
    freeze = args.freeze_batchnorm
    if freeze is None:
        freeze = _has_only_pretrained_statistics(model, new_modules)
    require(
        args.merge_adapter or not has_injected_adapter(model),
        "An adapter from add_adapter() does not hold the head. Leave merge_adapter on, or pass peft_config instead.",
    )
    if is_peft_model(model):
        require(
            freeze or not batchnorm_layers(model),
            "An adapter's checkpoints hold no BatchNorm statistics. Set freeze_batchnorm to true.",
        )
        require(
            args.merge_adapter or not resized,
            "An adapter cannot hold position embeddings for another image_size, or new channels. "
            "Set merge_adapter to true.",
        )

    arguments = [*forward_arguments(model), *(getattr(args, "label_names", None) or [])]
    drops_columns, outputs = getattr(args, "remove_unused_columns", True), len(label_names(model) or ())
    pipeline = InputPipeline(arguments, encoder, collator, args.domain_column, drops_columns, outputs)
    settings = values_with_trait(args, PREPARES)
    is_ours = isinstance(config := getattr(model, "config", None), PreTrainedConfig) and loading.is_ours(config)
    return PreparedModel(
        model, processor, pipeline, freeze, base_model, base_weights, new_modules, text_head, settings, is_ours
    )


def _has_only_pretrained_statistics(model: PreTrainedModel, new_modules: list[str]) -> bool:
    """A new head for masks has BatchNorm layers that have yet to see a row."""
    modules = without_adapter(model).named_modules()
    new = [module for name, module in modules if name in new_modules and "decode_head" in name]
    return has_pretrained_statistics(model) and not any(map(batchnorm_layers, new))


def _encoder_beside(model: PreTrainedModel, processor: Processor | None, args: MethodOptions) -> Encoder | None:
    """For a tokenizer that came with rows which the user's own code has prepared."""
    is_tokenizer = isinstance(processor, PreTrainedTokenizerBase)
    return TextEncoder(processor, longest_input(model, processor, args.max_length)) if is_tokenizer else None


def load_for(
    name: str, dataset: Rows | None, trains: bool = True, zero_shot_prompt: str | None = None, keeps_head: bool = False
) -> tuple[PreTrainedModel, list[str], ZeroShotHead | None]:
    """The model with a head for the data, the names of its new modules, and what a zero-shot head is made from."""
    if dataset is None:
        raise UsageError("Which model to load by name depends on the data. Give a train_dataset or eval_dataset.")
    task, modality = task_of_data(dataset), require_modality(dataset, ", or pass your own model object and collator")
    if not trains:
        return loading.load_trained(name, auto_class(task, modality)), [], None
    configure = partial(store_task, task)
    if not zero_shot_prompt:
        auto, outputs = auto_class(task, modality), task.output_names(dataset)
        return *loading.load_for_training(name, auto, outputs, configure, keeps_head and task.labels.are_classes), None
    if not (isinstance(task, Classification) and modality is IMAGES):
        raise zero_shot.refusal(repr(name))
    return loading.load_for_zero_shot(name, task.output_names(dataset), zero_shot_prompt, configure)


def base_weights_of(name: str, dataset: datasets.Dataset, is_zero_shot: bool = False) -> str:
    """The digest that a run from this model on this data would record."""
    with forked_random():
        return loading.weights_digest(*load_for(name, dataset, True, "{}" if is_zero_shot else None)[:2])


def reader_for_scoring(
    model: PreTrainedModel, dataset: Rows, domain_column: str, processor: Processor | None, collator: Collator | None
) -> RowReader:
    """Like `prepare`, for a model that must stay as it is."""
    arguments = forward_arguments(model)
    if modality := raw_modality(dataset, collator, arguments):
        encoder: Encoder | None = declared_task(dataset).model.preparer(modality).for_scoring(model, dataset, processor)
    else:
        encoder = _encoder_beside(model, processor, MethodOptions())
    return RowReader(dataset, InputPipeline(arguments, encoder, collator, domain_column))
