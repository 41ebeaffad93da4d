"""Ordinary images, as 8-bit RGB."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import transformers
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel, default_data_collator

from ..common.compat import with_feature
from ..common.files import without_local_paths
from ..common.options import MethodOptions
from ..common.types import Inputs, Json, Row
from ..data.tables.columns import arrow_column
from ..data.tables.raw import RawData, ReadingOptions
from ..data.tables.rows import Rows
from ..errors import require
from ..models.loading import load_processor
from ..models.processors import Processor, base_model_name, image_format_of
from ..models.resizing import fit_to_image_size
from ..models.vision import ImageFormat, matching_processor, stored_array_format
from .base import Architecture, Collator, Encoder, Modality, Prepared, StoredBatch, StoredInputs
from .pixels import image_files
from .pixels.decoded import read_kept_image
from .pixels.images import OurImage, data_url, is_image_name, open_image, read_image
from .pixels.transforms import ImagePipeline, augmentations, naming_the_row
from .pixels.verify import content_digest

logger = logging.getLogger(__name__)

SMALLEST_SHARE_OF_SIZE = 0.6
THUMBNAIL_SIDE = 112
LONGER_SIDE = "longer side in pixels"


@dataclass(frozen=True)
class ProcessorEncoder(Encoder):
    """Gives images to a model's own processor, with any crop that this makes."""

    columns: ClassVar[tuple[str, ...]] = ("image",)

    processor: Processor

    def encode(self, batch: StoredBatch, collator: Collator | None, arguments: Sequence[str]) -> Inputs:
        images = []
        for index, row in zip(batch.numbers, batch.stored, strict=True):
            with naming_the_row(row["image"], index):
                images.append(OurImage().decode_example(row["image"]))
        return {**self.processor(images, return_tensors="pt"), **default_data_collator(batch.passed_on)}


class Images(Modality):
    name = family = "image"
    plural = "images"
    model_inputs = ("pixel_values",)
    classifier = Architecture("ForImageClassification", "image-classification")
    processor_argument = "image_processor"
    example = "'image.jpg'"
    settings = ImagePipeline.settings

    def find_column(self, raw: RawData, candidates: list[str], options: ReadingOptions) -> str | None:
        return image_files.column_of_files(raw, candidates, "image", datasets.Image, is_image_name, "image columns")

    def read(self, raw: RawData, column: str, options: ReadingOptions) -> StoredInputs:
        """Files that have no meaning as RGB turn out to be arrays."""
        if (paths := image_files.image_paths(raw, column)) is not None:
            return image_files.read_files(raw, paths, options)
        readable = image_files.readable_stored_images(raw, column) if options.skip_unreadable else None
        return StoredInputs(self.name, readable=readable)

    def with_decoding(self, dataset: datasets.Dataset) -> datasets.Dataset:
        """The data set as a user's own code should see it."""
        if not isinstance(feature := dataset.features.get("image"), datasets.Image):
            return dataset
        return with_feature(dataset, "image", OurImage(mode="RGB", decode=feature.decode))

    def holds(self, row: Row, dataset: Rows) -> bool:
        return isinstance(row.get("image"), Image.Image)

    def contents(self, dataset: datasets.Dataset, decoded: bool = False) -> pa.Array | None:
        if not isinstance(dataset.features.get("image"), datasets.Image):
            return None
        stored = dataset.data.column("image")
        if pc.struct_field(stored, "bytes").null_count == len(stored):
            return image_files.file_digests(dataset, arrow_column(dataset, "image", "path"), decoded)
        cells = image_files.stored_cells(dataset, "image")
        digests = pa.array([cell and content_digest(cell["bytes"] or str(cell["path"]).encode()) for cell in cells])
        return image_files.stored_pixel_digests(dataset, digests) if decoded else digests

    def traits(self, row: Row, facts: Json) -> dict[str, float]:
        pixels = np.asarray(read_image(row["image"], allow_truncated=True))
        is_grey = (pixels == pixels[..., :1]).all()
        return {LONGER_SIDE: max(pixels.shape[:2]), "number of colour channels": 1 if is_grey else 3}

    def show(self, row: Row) -> dict[str, str | None]:
        image = read_image(row["image"], allow_truncated=True)
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        return {"image": data_url(image, "jpeg"), "caption": without_local_paths(row.get("path"))}

    def picture(self, row: Row) -> Image.Image:
        return read_kept_image(row["image"], allow_truncated=True)

    def prepare(
        self, model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Processor | None, trains: bool
    ) -> Prepared:
        images, base_model = rgb_format(model, processor, args.image_size), base_model_name(model)
        own_size = image_format_of(model, processor, None).size if args.image_size else 0
        if base_model and args.image_size and args.image_size <= SMALLEST_SHARE_OF_SIZE * own_size:
            logger.warning(
                "image_size=%d is far below the %d that %s is made for, which can cost many points on a new domain. "
                "To save time, try trainable=last:2 or head_init=probe first.",
                *(args.image_size, own_size, base_model),
            )
        if args.center_crop is not None:
            require(
                images.patcher is None and hasattr(model, "config"),
                "center_crop needs a Transformers or timm model that takes square images. Leave it out.",
            )
            model.config.center_crop, images = args.center_crop, replace(images, center_crop=args.center_crop)
        reshaped = fit_to_image_size(model, images.size)
        model.dg_processor = matching_processor(model, images)  # the base model's own no longer suits this object
        return Prepared(ImagePipeline(images, *augmentations(args)), model.dg_processor, reshaped)

    def for_scoring(self, model: PreTrainedModel, dataset: Rows, processor: Processor | None) -> Encoder:
        return ImagePipeline(rgb_format(model, processor, None))

    def as_served(self, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        _require_rgb_model(model)
        processor = load_processor(name, transformers.AutoImageProcessor)
        return Prepared(ProcessorEncoder(processor), processor)

    def stand_in(self, config: PreTrainedConfig, path: Path, size: int, rng: np.random.Generator) -> dict[str, str]:
        blocks = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        blocks.resize((64 + 8 * size, 96)).save(file := path.with_suffix(".png"))
        return {self.name: str(file)}

    def row_from(self, value: Any, model: str, scratch: Path) -> Row:
        if isinstance(value, np.ndarray):
            if value.dtype != np.uint8 or value.shape[2:] not in ((), (3,), (4,)) or value.ndim < 2:
                raise TypeError(f"it is {value.dtype} of shape {value.shape}, and not uint8 of height × width × 3")
            value = Image.fromarray(value)
        if not isinstance(value, Image.Image):
            value = open_image(value if isinstance(value, bytes) else Path(value).read_bytes())
        return {self.name: Image.fromarray(np.asarray(read_image(value)))}  # or it would be stored as a JPEG again


def _require_rgb_model(model: PreTrainedModel) -> None:
    require(
        stored_array_format(model) is None,
        "This model was trained on arrays at their own scale, and the data is read as RGB. Set as_arrays.",
    )


def rgb_format(model: PreTrainedModel, processor: Processor | None, size: int | None) -> ImageFormat:
    _require_rgb_model(model)
    # A base model's processor may crop too, but only our own crop is part of what the model has learnt.
    center_crop = getattr(getattr(model, "config", None), "center_crop", 1.0)
    return replace(image_format_of(model, processor, size), center_crop=center_crop)
