"""Fitting a model and its data to each other, before `Trainer` sees either."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..common.compat import is_compiled
from ..common.options import MethodOptions, values_with_trait
from ..common.randomness import forked_random
from ..common.settings import PREPARES
from ..data.columns import class_names, is_multi_label, object_classes, read_labels, require_indexable
from ..data.rows import Rows, RowsByDomain
from ..errors import UsageError, require
from ..models import loading, zero_shot
from ..models.adapters import add_adapter, has_injected_adapter, is_peft_model
from ..models.batchnorm import batchnorm_layers, has_pretrained_statistics
from ..models.detectors import name_boxes
from ..models.forward import forward_arguments
from ..models.labels import name_outputs
from ..models.processors import Processor, base_model_name, longest_input, padding_tokenizer
from ..models.resizing import fit_to_image_size
from ..models.zero_shot import ZeroShotHead
from .collate import InputPipeline
from .pixel_kinds import PIXEL_KINDS, pixels_for_scoring
from .raw_columns import Collator, modality_of, raw_modality

if TYPE_CHECKING:
    from peft import PeftConfig

logger = logging.getLogger(__name__)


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
    settings: dict[str, Any]
    """The settings that went into all this."""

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
        model, new_modules, text_head = _load(os.fspath(model), dataset, trains, prompt)
        base_weights = loading.weights_digest(model, new_modules)
    elif prompt:
        raise zero_shot.refusal("a model object")
    elif trains and (classes := object_classes(dataset)):
        name_boxes(model, classes)
    elif trains and (classes := class_names(dataset)):
        name_outputs(model, classes)
        if is_multi_label(dataset) and hasattr(model, "config"):
            model.config.problem_type = "multi_label_classification"
    base_model = base_model_name(model)

    raw = None if dataset is None else raw_modality(dataset, collator, forward_arguments(model))
    images, resized = None, False
    if dataset is not None and raw in PIXEL_KINDS:
        images, processor, resized = PIXEL_KINDS[raw](model, dataset, args, processor, trains)
        model.dg_processor = processor  # the base model's own no longer suits this object
    elif args.image_size is not None:
        resized = fit_to_image_size(model, args.image_size)
    if raw == "text":
        processor = padding_tokenizer(model, processor, base_model)
        processor.model_max_length = longest_input(model, processor, args.max_length) or processor.model_max_length

    if peft_config is not None:
        require(not hasattr(model, "peft_config"), "The model already has an adapter. Leave out peft_config.")
        model = add_adapter(model, peft_config, new_modules)
    freeze = has_pretrained_statistics(model) if args.freeze_batchnorm is None else args.freeze_batchnorm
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

    tokenizer = processor if isinstance(processor, PreTrainedTokenizerBase) else None
    arguments = [*forward_arguments(model), *(getattr(args, "label_names", None) or [])]
    max_length = longest_input(model, tokenizer, args.max_length)
    pipeline = InputPipeline(
        arguments,
        args.domain_column,
        collator,
        getattr(args, "remove_unused_columns", True),
        images,
        tokenizer,
        max_length,
    )
    return PreparedModel(
        model,
        processor,
        pipeline,
        freeze,
        base_model,
        base_weights,
        new_modules,
        text_head,
        values_with_trait(args, PREPARES),
    )


def _load(
    name: str, dataset: datasets.Dataset, trains: bool, zero_shot_prompt: str | None
) -> tuple[PreTrainedModel, list[str], ZeroShotHead | None]:
    require(
        dataset is not None, "Which model to load by name depends on the data. Give a train_dataset or eval_dataset."
    )
    modality = modality_of(dataset)
    if modality is None:
        raise UsageError(
            "The data has no `image` or `text` column. Name it with image_column or text_column when loading, "
            "or pass your own model object and collator."
        )
    if not trains:
        return loading.load_trained(name, modality), [], None
    if modality == "detection":
        require(not zero_shot_prompt, "head_init=zero_shot is for classes, not boxes. Leave it out.")
        return *loading.load_for_training(name, modality, object_classes(dataset)), None
    classes, labels = class_names(dataset), read_labels(dataset)
    if classes is None:
        if labels is None:
            raise UsageError("The data has no `label` column of classes or numbers. Load it with load_domain_dataset.")
        if np.issubdtype(labels.dtype, np.integer):
            classes = [str(number) for number in range(labels.max() + 1)]
    require(
        classes is None or len(classes) > 1, f"The data has only the class {classes}. A classifier needs two or more."
    )
    if zero_shot_prompt:
        return loading.load_for_zero_shot(
            name, classes if modality == "image" and not is_multi_label(dataset) else None, zero_shot_prompt
        )
    return *loading.load_for_training(name, modality, classes, is_multi_label(dataset)), None


def base_weights_of(name: str, dataset: datasets.Dataset, is_zero_shot: bool) -> str:
    """The digest that a run from this model on this data would record."""
    with forked_random():
        return loading.weights_digest(*_load(name, dataset, True, "{}" if is_zero_shot else None)[:2])


def pipeline_for_scoring(
    model: PreTrainedModel, dataset: Rows, domain_column: str, processor: Processor | None, collator: Collator | None
) -> InputPipeline:
    """Like `prepare`, for a model that must stay as it is."""
    raw = raw_modality(dataset, collator, forward_arguments(model))
    images = pixels_for_scoring(raw, model, dataset, processor) if raw in PIXEL_KINDS else None
    if raw == "text" and processor is None:
        require(base_model_name(model), "The data holds raw text. Pass the model's tokenizer as processing_class.")
        processor = loading.load_processor(str(base_model_name(model)), "text")
    tokenizer = processor if isinstance(processor, PreTrainedTokenizerBase) else None
    return InputPipeline(
        forward_arguments(model), domain_column, collator, True, images, tokenizer, longest_input(model, tokenizer)
    )
