"""Boxes round the objects in each image."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from transformers import PreTrainedModel

from ...common.files import without_local_paths
from ...common.options import MethodOptions
from ...common.types import Row
from ...errors import require
from ...metrics.details import Details, Mistake
from ...metrics.table import DETECTION_ACCURACY, MAP, MAP_50, MAP_75
from ...modalities import IMAGES
from ...modalities.base import Architecture, Encoder, Modality, Prepared
from ...modalities.image import ProcessorEncoder, rgb_format
from ...modalities.pixels.images import data_url, image_size, read_image
from ...modalities.pixels.transforms import augmentations
from ...models.forward import use_local_box_count
from ...models.processors import Processor, processor_of
from ...models.vision import detector_processor
from ..outputs import DomainOutputs, Logits, Outputs
from ..page import Page
from ..structured import PartModel, StructuredTask, worst_rows
from .labels import Boxes
from .pipeline import BoxPipeline, post_processed
from .scores import LEAST_SCORE, image_accuracy, score_boxes


class Detector(PartModel):
    own_architecture = Architecture("ForObjectDetection", "object-detection")

    def is_stored_in(self, config: object) -> bool:
        return self.is_class_of(config)

    def encoder(self, model: PreTrainedModel, args: MethodOptions, processor: Processor | None) -> Prepared:
        own = processor_of(model, processor)
        require(
            hasattr(own, "post_process_object_detection"),
            "Boxes need a detector with its image processor, such as facebook/detr-resnet-50. Give one.",
        )
        images = rgb_format(model, own, args.image_size)
        use_local_box_count(model)
        model.dg_processor = own = detector_processor(own, images)
        return Prepared(BoxPipeline(images, *augmentations(args), processor=own), own)


class BoxPage(Page):
    def show(self, modality: Modality, row: Row, prediction: Row | None, outputs: Outputs) -> Row:
        """The image with its true boxes, and with the predicted ones."""
        image, true = read_image(row["image"], allow_truncated=True), row["objects"]
        named = {"bbox": true["bbox"], "category": [(outputs.classes or [])[each] for each in true["category"]]}
        views = {"true": _with_boxes(image, named)}
        views |= {"predicted": _with_boxes(image, prediction)} if prediction else {}
        return {"images": views, "caption": without_local_paths(row.get("path"))}

    def caption(self, mistake: Mistake) -> dict[str, str]:
        return {"Boxes found, among those found, missed or false": f"{1 - mistake.confidence:.0%}"}


class Detection(StructuredTask):
    """Boxes with a class each. A detector has its own loss."""

    name = "detection"
    metrics = (MAP, MAP_50, MAP_75, DETECTION_ACCURACY)
    labels = Boxes()
    model = Detector(modalities=(IMAGES,))
    page = BoxPage("Worst images", f"A predicted box is drawn if its score is above {LEAST_SCORE}.")

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return False

    def row_outputs(self, logits: Logits, labels: Any, rows: Iterable[Row], encoder: Encoder | None) -> list[Any]:
        return encoder.boxes_found(logits, labels) if isinstance(encoder, BoxPipeline) else []

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        details.mistakes = worst_rows(found, 1 - np.array(list(map(image_accuracy, found.items))))
        return score_boxes(found.items)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> Row:
        """Boxes are two corners, in pixels."""
        return {
            "predictions": [
                {"boxes": each.boxes, "labels": each.classes, "scores": each.scores} for each in found.items
            ],
            "references": [{"boxes": each.true_boxes, "labels": each.true_classes} for each in found.items],
        }

    def predictions(self, logits: Logits, rows: Iterable[Row], outputs: Outputs, encoder: Encoder) -> list[Row]:
        assert isinstance(encoder, ProcessorEncoder | BoxPipeline)
        sizes, described = [image_size(row["image"])[::-1] for row in rows], []
        for found in post_processed(encoder.processor, logits, LEAST_SCORE, sizes):
            corners, names = found["boxes"], [(outputs.classes or [])[each] for each in found["labels"].tolist()]
            boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1)
            described.append({"bbox": boxes.tolist(), "category": names, "score": found["scores"].tolist()})
        return [{"prediction": each} for each in described]


def _with_boxes(image: Image.Image, boxes: Row, side: int = 280) -> str:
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
