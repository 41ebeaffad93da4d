"""For each kind of pixel input: its pipeline, with the model and the processor made to suit it."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from ..common.options import MethodOptions
from ..data.rows import Rows
from ..errors import require
from ..models.channels import fit_to_channels, store_array_format, stored_array_format
from ..models.detectors import detector_processor, use_local_box_count
from ..models.processors import Processor, base_model_name, image_format_of, processor_of
from ..models.resizing import fit_to_image_size
from ..models.vision import ImageFormat, declared_format, matching_processor
from .arrays import ArrayPipeline, measure_arrays
from .boxes import BoxPipeline
from .transforms import ImagePipeline

logger = logging.getLogger(__name__)

SMALLEST_SHARE_OF_SIZE = 0.6


class Pixels(NamedTuple):
    pipeline: ImagePipeline
    processor: Any
    reshaped: bool
    """Whether one of the model's tensors has changed its shape."""


def _switches(args: MethodOptions) -> tuple[bool, bool, bool, bool]:
    return args.random_crop, args.random_flip, args.random_color, args.random_turns


def _rgb_format(model: PreTrainedModel, processor: Processor | None, size: int | None) -> ImageFormat:
    require(
        stored_array_format(model) is None,
        "This model was trained on arrays at their own scale, and the data is read as RGB. Set as_arrays.",
    )
    return image_format_of(model, processor, size)


def _images(model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Any, trains: bool) -> Pixels:
    images, base_model = _rgb_format(model, processor, args.image_size), base_model_name(model)
    own_size = image_format_of(model, processor, None).size if args.image_size else 0
    if base_model and args.image_size and args.image_size <= SMALLEST_SHARE_OF_SIZE * own_size:
        logger.warning(
            "image_size=%d is far below the %d that %s is made for, which can cost many points on a new domain. "
            "To save time, try trainable=last:2 or head_init=probe first.",
            *(args.image_size, own_size, base_model),
        )
    reshaped = fit_to_image_size(model, images.size)
    return Pixels(ImagePipeline(images, *_switches(args)), matching_processor(model, images), reshaped)


def _arrays(model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Any, trains: bool) -> Pixels:
    """A model that has learned some statistics keeps them. Only training rows give new ones."""
    if (arrays := stored_array_format(model)) is None:
        require(trains, "This model was not trained on arrays, so it has no scale for them. Give another.")
        size = args.image_size or declared_format(model, processor_of(model, processor), None).size
        arrays = measure_arrays(dataset, args.domain_column, size)
    arrays = replace(arrays, size=args.image_size or arrays.size)
    reshaped = fit_to_image_size(model, arrays.size) | fit_to_channels(model, len(arrays.mean))
    return Pixels(ArrayPipeline(arrays, *_switches(args)), store_array_format(model, arrays), reshaped)


def _boxes(model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Any, trains: bool) -> Pixels:
    own = processor_of(model, processor)
    require(
        hasattr(own, "post_process_object_detection"),
        "Boxes need a detector with its image processor, such as facebook/detr-resnet-50. Give one.",
    )
    require(
        not getattr(args, "label_smoothing_factor", 0), "A detector has its own loss. Set label_smoothing_factor to 0."
    )
    images = _rgb_format(model, own, args.image_size)
    use_local_box_count(model)
    own = detector_processor(own, images)
    return Pixels(BoxPipeline(images, *_switches(args), processor=own), own, False)


PIXEL_KINDS = {"image": _images, "array": _arrays, "detection": _boxes}


def pixels_for_scoring(kind: str, model: PreTrainedModel, dataset: Rows, processor: Processor | None) -> ImagePipeline:
    """The model stays as it is."""
    if kind == "image":
        return ImagePipeline(_rgb_format(model, processor, None))
    return PIXEL_KINDS[kind](model, dataset, MethodOptions(), processor, False).pipeline
