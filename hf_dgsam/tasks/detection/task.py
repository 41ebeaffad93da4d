"""Boxes round the objects in each image."""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from transformers import PreTrainedModel

from ...common.files import without_local_paths
from ...common.names import find_name
from ...common.options import MethodOptions
from ...errors import UsageError, require
from ...metrics.details import Details, Mistake
from ...metrics.table import DETECTION_ACCURACY, MAP, MAP_50, MAP_75
from ...modalities import IMAGES
from ...modalities.base import Architecture, Encoder, Modality, Prepared
from ...modalities.image import rgb_format
from ...modalities.pixels.images import data_url, image_size, read_image
from ...modalities.pixels.transforms import augmentations
from ...models.detectors import detector_processor, use_local_box_count
from ...models.labels import require_outputs_for
from ...models.processors import processor_of
from ...tables.categories import Encoded
from ...tables.columns import Domains, arrow_column
from ...tables.raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from ...tables.rows import Rows
from ..base import LabelSurvey, Task
from ..classes import lists_as_matrix, numbering_in, survey_of_classes
from ..curves import largest
from ..outputs import DomainOutputs, Outputs, PageWording
from .column import encode_objects, require_boxes_inside
from .pipeline import BoxPipeline, post_processed
from .scores import LEAST_SCORE, image_accuracy, score_boxes

DETECTOR = Architecture("ForObjectDetection", "object-detection")


class Detection(Task):
    """Boxes with a class each. A detector has its own loss."""

    name = "detection"
    metrics = (MAP, MAP_50, MAP_75, DETECTION_ACCURACY)
    column = "objects"
    modalities = (IMAGES,)
    pipeline_arguments = ()
    reading_options = ("box_format",)
    is_named_by_folders = makes_tables = False
    has_classes = has_own_encoder = True
    fewest_classes = 1

    def find_labels(self, raw: RawData, names: ColumnNames) -> str | None:
        wanted = self.column if names.label in ("label", None) else str(names.label)
        column = find_name(wanted, raw.dataset.column_names) or find_name("label", raw.dataset.column_names)
        require(
            column or names.optional, f"{raw.origin} has no column {wanted!r}. Set label_column to that of the boxes."
        )
        return column

    def can_encode(self, raw: RawData, column: str) -> bool:
        return True

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        return encode_objects(raw, column, options)

    def check_repeated_file(self, raw: RawData, path: str, rows: tuple[int, int], labels: pa.Array) -> None:
        raise UsageError(
            f"{raw.where(rows[1])}: {path} is also in {raw.locate(rows[0])}. Put all its boxes in one row."
        )

    def check_loaded(self, raw: RawData, dataset: datasets.Dataset, raw_rows: np.ndarray) -> None:
        require("image" in dataset.column_names, f"{raw.origin} has no images to go with its boxes. Set image_column.")
        require_boxes_inside(raw, dataset, raw_rows)

    def classes(self, dataset: Any) -> list[str] | None:
        return dataset.features["objects"]["category"].feature.names if self.is_declared_for(dataset) else None

    def output_names(self, dataset: Rows) -> list[str]:
        return self.classes(dataset) or []

    def survey(self, dataset: datasets.Dataset, domains: Domains) -> LabelSurvey:
        """It counts the images that show each class."""
        classes = self.output_names(dataset)
        matrix = lists_as_matrix(arrow_column(dataset, "objects", "category"), len(classes))
        return survey_of_classes(classes, matrix, domains, one_per_row=False)

    def architecture(self, modality: Modality) -> Architecture:
        return DETECTOR

    def is_stored_in(self, config: object) -> bool:
        return any(name.endswith(DETECTOR.suffix) for name in getattr(config, "architectures", None) or ())

    def name_outputs(self, model: PreTrainedModel, dataset: Rows) -> None:
        require_outputs_for(model, self.output_names(dataset))

    def prepare(
        self,
        modality: Modality,
        model: PreTrainedModel,
        dataset: Rows,
        args: MethodOptions,
        processor: Any,
        trains: bool,
    ) -> Prepared:
        own = processor_of(model, processor)
        require(
            hasattr(own, "post_process_object_detection"),
            "Boxes need a detector with its image processor, such as facebook/detr-resnet-50. Give one.",
        )
        require(
            not getattr(args, "label_smoothing_factor", 0),
            "A detector has its own loss. Set label_smoothing_factor to 0.",
        )
        images = rgb_format(model, own, args.image_size)
        use_local_box_count(model)
        model.dg_processor = own = detector_processor(own, images)
        return Prepared(BoxPipeline(images, *augmentations(args), processor=own), own)

    def for_scoring(self, modality: Modality, model: PreTrainedModel, dataset: Rows, processor: Any) -> Encoder:
        return self.prepare(modality, model, dataset, MethodOptions(), processor, False).encoder

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        classes = self.output_names(dataset)
        return _renumbered(dataset, numbering_in(outputs, classes, range(len(classes))), outputs)

    def with_only_classes(self, dataset: datasets.Dataset, is_kept: np.ndarray) -> datasets.Dataset:
        names = np.array(self.classes(dataset))[is_kept].tolist()
        return _renumbered(dataset, np.where(is_kept, is_kept.cumsum() - 1, -1), names)

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return False

    def row_outputs(
        self, logits: Any, labels: Any, rows: Iterable[Mapping[str, Any]], encoder: Encoder | None
    ) -> list[Any]:
        return encoder.boxes_found(logits, labels) if isinstance(encoder, BoxPipeline) else []

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        errors = 1 - np.array(list(map(image_accuracy, found.items)))
        details.mistakes = [Mistake(int(found.rows[i]), "", "", float(errors[i])) for i in largest(errors, errors > 0)]
        return score_boxes(found.items)

    def show(self, modality: Modality, row: Mapping[str, Any], prediction: Any, outputs: Outputs) -> dict[str, Any]:
        """The image with its true boxes, and with the predicted ones."""
        image, true = read_image(row["image"], allow_truncated=True), row["objects"]
        named = {"bbox": true["bbox"], "category": [(outputs.classes or [])[each] for each in true["category"]]}
        views = {name: _with_boxes(image, own) for name, own in (("true", named), ("predicted", prediction)) if own}
        return {"images": views, "caption": without_local_paths(row.get("path"))}

    def page_wording(self, outputs: Outputs) -> PageWording:
        return PageWording("Worst images", [f"A predicted box is drawn if its score is above {LEAST_SCORE}."])

    def caption(self, mistake: Mistake) -> dict[str, str]:
        return {"Boxes found, among those found, missed or false": f"{1 - mistake.confidence:.0%}"}

    def examples(self, found: DomainOutputs, outputs: Outputs) -> dict[str, Any]:
        """Boxes are two corners, in pixels."""
        return {
            "predictions": [
                {"boxes": each.boxes, "labels": each.classes, "scores": each.scores} for each in found.items
            ],
            "references": [{"boxes": each.true_boxes, "labels": each.true_classes} for each in found.items],
        }

    def predictions(
        self, logits: Any, rows: Iterable[Mapping[str, Any]], outputs: Outputs, encoder: Any
    ) -> list[dict[str, Any]]:
        sizes, described = [image_size(row["image"])[::-1] for row in rows], []
        for found in post_processed(encoder.processor, logits, LEAST_SCORE, sizes):
            corners, names = found["boxes"], [(outputs.classes or [])[each] for each in found["labels"].tolist()]
            boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1)
            described.append(
                {"prediction": {"bbox": boxes.tolist(), "category": names, "score": found["scores"].tolist()}}
            )
        return described


def _with_boxes(image: Image.Image, boxes: Mapping[str, Any], side: int = 280) -> str:
    scale = side / max(image.size)
    drawing = ImageDraw.Draw(small := image.resize([max(1, round(scale * each)) for each in image.size]))  # type: ignore[arg-type]
    for box, name in zip(boxes["bbox"], boxes["category"], strict=True):
        left, top, width, height = (scale * each for each in box)
        for colour, line in (("black", 4), ("yellow", 2)):
            drawing.rectangle((left, top, left + max(0, width), top + max(0, height)), outline=colour, width=line)
        drawing.text(
            (max(0, left) + 5, max(0, top) + 4), name, "yellow", font_size=14, stroke_width=2, stroke_fill="black"
        )
    return data_url(small, "jpeg")


def _renumbered(dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
    """Without the boxes whose new number is -1."""
    cells = []
    for cell in arrow_column(dataset, "objects").to_pylist():
        cell["category"] = numbering[cell["category"]].tolist()
        cells.append({key: list(compress(own, [n >= 0 for n in cell["category"]])) for key, own in cell.items()})
    feature = dataset.features["objects"] | {"category": datasets.List(datasets.ClassLabel(names=classes))}
    column = pa.array(cells, datasets.Features(objects=feature).arrow_schema.field(0).type)
    return dataset.remove_columns("objects").add_column(
        "objects", column, feature=feature, new_fingerprint=new_fingerprint()
    )
