"""Scores of object detection: COCO's mean average precision, and the accuracy of WILDS's GlobalWheat."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import fmean

import numpy as np
import torch

from ...common.types import Json
from .pipeline import ImageBoxes

LEAST_SCORE = LEAST_OVERLAP = 0.5


def score_boxes(images: Sequence[ImageBoxes]) -> dict[str, float]:
    return _average_precisions(images) | {"detection_accuracy": fmean(map(image_accuracy, images))}


def image_accuracy(image: ImageBoxes) -> float:
    """True boxes that were found, as a share of those, the missed ones and the false alarms."""
    from torchvision.ops import box_area, box_iou

    kept = image.scores > LEAST_SCORE
    boxes, classes = torch.from_numpy(image.boxes[kept]), image.classes[kept, None]
    overlaps = box_iou(boxes, torch.from_numpy(image.true_boxes)).numpy() * (classes == image.true_classes)
    is_hit = overlaps.max(axis=1, initial=0) >= LEAST_OVERLAP
    found = len({each.argmax() for each in overlaps[is_hit]})
    corners = image.boxes[kept, None], image.crowd_boxes
    inside = (np.minimum(*corners)[..., 2:] - np.maximum(*corners)[..., :2]).clip(min=0).prod(axis=2)
    in_crowd = ((inside >= LEAST_OVERLAP * box_area(boxes).numpy()[:, None]) & (classes == image.crowd_classes)).any(1)
    counted = len(image.true_boxes) + int((is_hit | ~in_crowd).sum()) - found
    return found / counted if counted else 1.0


def _average_precisions(images: Sequence[ImageBoxes]) -> dict[str, float]:
    """Over the classes that have a true box. Without any they are undefined."""
    from pycocotools.cocoeval import COCOeval

    if not (classes := sorted({int(each) for image in images for each in image.true_classes})):
        return dict.fromkeys(("map", "map_50", "map_75"), math.nan)
    truth, found = [], []
    for number, each in enumerate(images):
        truth += _annotations(number, each.true_boxes, each.true_classes)
        truth += [own | {"iscrowd": 1} for own in _annotations(number, each.crowd_boxes, each.crowd_classes)]
        pairs = zip(_annotations(number, each.boxes, each.classes), each.scores.tolist(), strict=True)
        found += [own | {"score": score} for own, score in pairs]
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(*(_as_coco(each, len(images), classes) for each in (truth, found)), "bbox")
        # Every box counts. COCO's own limit of 100 would cap the recall of a crowded image.
        evaluation.params.maxDets, evaluation.params.areaRng = [max(1, len(found))], [[0, math.inf]]
        evaluation.evaluate()
        evaluation.accumulate()
    by_overlap = evaluation.eval["precision"].reshape(len(evaluation.params.iouThrs), -1).mean(axis=1).tolist()
    return {"map": fmean(by_overlap), "map_50": by_overlap[0], "map_75": by_overlap[5]}


def _annotations(image: int, boxes: np.ndarray, classes: np.ndarray) -> list[Json]:
    return [
        {"image_id": image, "category_id": kind, "iscrowd": 0}
        | {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
        for (left, top, right, bottom), kind in zip(boxes.tolist(), classes.tolist(), strict=True)
    ]


def _as_coco(annotations: list[Json], images: int, classes: list[int]) -> object:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": each} for each in classes],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations, start=1)],  # 0 means no match
    }
    coco.createIndex()
    return coco
