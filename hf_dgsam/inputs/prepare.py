"""Fitting a model and its data to each other, before `Trainer` sees either."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..config import DGConfig
from ..data.columns import class_names, read_labels
from ..errors import UsageError, first_few, require
from ..models import loading
from ..models.batchnorm import batchnorm_layers, has_pretrained_statistics
from ..models.export import is_peft_model
from ..models.vision import ImageFormat, fit_to_image_size, image_format, matching_processor
from .collate import Preparation, forward_arguments, modality_of, raw_modality
from .transforms import ImagePipeline

logger = logging.getLogger(__name__)

PREPARED_FIELDS = (
    "image_size",
    "random_crop",
    "random_flip",
    "random_color",
    "max_length",
    "freeze_batchnorm",
    "domain_column",
)


@dataclass
class Prepared:
    model: Any
    processor: Any
    preparation: Preparation
    freeze_batchnorm: bool
    base_model: str | None
    base_weights: str | None
    """A digest, if the model was loaded by name."""
    settings: dict[str, Any]
    """The fields of `args` that went into all this."""


def prepare(
    model: Any, dataset: Any, args: DGConfig, processor: Any, collator: Any, peft_config: Any, *, trains: bool
) -> Prepared:
    """`dataset` is any split, or None. `model` is an object, a Hub id or a folder."""
    new_modules: list[str] = []
    base_weights = None
    require(
        not hasattr(model, "_orig_mod"),
        "A compiled model cannot be saved or probed. Pass it uncompiled, with torch_compile=True.",
    )
    if isinstance(model, str | os.PathLike):
        model, new_modules = _load(os.fspath(model), dataset, trains)
        base_weights = loading.weights_digest(model, new_modules)
    elif trains and (classes := class_names(dataset)):
        loading.name_outputs(model, classes)
    base_model = _base_model(model)

    raw = None if dataset is None else raw_modality(dataset, collator)
    images, resized = None, False
    if raw == "image":
        images = ImagePipeline(
            _image_format(model, processor, args.image_size),
            args.random_crop,
            args.random_flip,
            args.random_color,
        )
        resized = fit_to_image_size(model, images.format.size)
        processor = matching_processor(model, images.format)
        model.dg_processor = processor  # the base model's own no longer suits this object
    elif args.image_size is not None:
        resized = fit_to_image_size(model, args.image_size)
    if raw == "text":
        processor = _tokenizer(model, processor, base_model)
        processor.model_max_length = args.max_length or _longest_input(model, processor) or processor.model_max_length

    if peft_config is not None:
        require(not is_peft_model(model), "The model already has an adapter. Leave out peft_config.")
        model = loading.add_adapter(model, peft_config, new_modules)
    freeze = has_pretrained_statistics(model) if args.freeze_batchnorm is None else args.freeze_batchnorm
    if is_peft_model(model):
        require(
            freeze or not batchnorm_layers(model),
            "An adapter's checkpoints hold no BatchNorm statistics. Set freeze_batchnorm to true.",
        )
        require(
            args.merge_adapter or not resized,
            "An adapter cannot hold position embeddings for another image_size. Set merge_adapter to true.",
        )

    tokenizer = processor if isinstance(processor, PreTrainedTokenizerBase) else None
    arguments = [*forward_arguments(model), *(args.label_names or [])]
    max_length = args.max_length or _longest_input(model, tokenizer)
    preparation = Preparation(
        arguments, args.domain_column, collator, args.remove_unused_columns, images, tokenizer, max_length
    )
    return Prepared(
        model,
        processor,
        preparation,
        freeze,
        base_model,
        base_weights,
        {name: getattr(args, name) for name in PREPARED_FIELDS},
    )


def _load(name: str, dataset: Any, trains: bool) -> tuple[Any, list[str]]:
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
        return loading.load_trained(name, modality), []
    classes, labels = class_names(dataset), read_labels(dataset)
    if classes is None:
        if labels is None:
            raise UsageError("The data has no `label` column of classes or numbers. Load it with load_domain_dataset.")
        if np.issubdtype(labels.dtype, np.integer):
            classes = [str(number) for number in range(labels.max() + 1)]
    require(
        classes is None or len(classes) > 1, f"The data has only the class {classes}. A classifier needs two or more."
    )
    return loading.load_for_training(name, modality, classes)


def preparation_for_measuring(
    model: Any, dataset: Any, domain_column: str, processor: Any, collator: Any
) -> Preparation:
    """Like `prepare`, for a model that must stay as it is."""
    raw = raw_modality(dataset, collator)
    images = ImagePipeline(_image_format(model, processor, None)) if raw == "image" else None
    if raw == "text" and processor is None:
        require(_base_model(model), "The data holds raw text. Pass the model's tokenizer as processing_class.")
        processor = loading.load_processor(str(_base_model(model)), "text")
    tokenizer = processor if isinstance(processor, PreTrainedTokenizerBase) else None
    return Preparation(
        forward_arguments(model), domain_column, collator, True, images, tokenizer, _longest_input(model, tokenizer)
    )


def _base_model(model: Any) -> str | None:
    return getattr(getattr(model, "config", None), "name_or_path", None) or None


def _image_format(model: Any, processor: Any, size: int | None) -> ImageFormat:
    return image_format(
        model, processor or getattr(model, "dg_processor", None) or _own_processor(_base_model(model)), size
    )


def _own_processor(base_model: str | None) -> Any:
    try:
        return loading.load_processor(base_model, "image") if base_model else None
    except UsageError:
        logger.warning(
            "%s has no image processor, so ImageNet's normalisation is used. Pass processing_class if that is wrong.",
            base_model,
        )
        return None


def _tokenizer(model: Any, tokenizer: Any, base_model: str | None) -> Any:
    require(tokenizer or base_model, "The data holds raw text. Pass the model's tokenizer as processing_class.")
    tokenizer = tokenizer or loading.load_processor(str(base_model), "text")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if hasattr(model, "config") and getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def _longest_input(model: Any, tokenizer: Any) -> int | None:
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    return min(positions, tokenizer.model_max_length) if tokenizer is not None and positions else None


def require_trainable(model: Any) -> None:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    require(trainable, "The model has nothing to train: no parameter requires a gradient. Unfreeze at least its head.")
    half = [name for name, parameter in trainable.items() if parameter.dtype not in (torch.float32, torch.float64)]
    require(
        not half,
        f"Trainable weights are stored in half precision ({first_few(half, 3)}), which rounds perturbations and small "
        "updates away. Load the model with dtype=torch.float32, and set bf16=True for speed.",
    )
    require(
        len({parameter.device for parameter in trainable.values()}) == 1,
        "The trainable weights lie on several devices. Load the model without device_map, and use `accelerate launch`.",
    )
