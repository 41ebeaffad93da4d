"""The `objects` column of detection data: each row's `bbox`, as x, y, width and height in pixels, and `category`."""

import json
import logging
from itertools import chain, compress
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ...common.names import natural_key
from ...data.tables.categories import Encoded, Values, encode_names
from ...data.tables.columns import arrow_column, domains_or_one, undecoded
from ...data.tables.raw import RawData, ReadingOptions
from ...errors import UsageError, require
from ...modalities.pixels.images import image_size
from ..classes import class_lists, numbering_in
from ..label_cells import flag_of
from ..structured import PartLabels, as_column

logger = logging.getLogger(__name__)

BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
CLASS_KEYS = (
    "category",
    "categories",
    "category_id",
    "category_name",
    "label",
    "labels",
    "class",
    "classes",
    "class_id",
)
IGNORED_KEYS = ("iscrowd", "is_crowd", "ignore", "difficult", "is_group_of")
"""They mark a region that is neither a target nor a miss, in COCO, Pascal VOC and Open Images."""
OTHER_KEYS = ("id", "area", "segmentation", *IGNORED_KEYS)
ONE_CLASS = "object"
CHECKED_ROWS, OVERHANG, FRACTIONS_BELOW = 100, 0.05, 1.5
FORMAT = "Is box_format right?"
SHAPE = 'Write them as {"bbox": [[x, y, width, height]], "category": ["name"]}.'


class Boxes(PartLabels):
    column = "objects"
    usual_columns = ("objects", "label")
    reading_options = ("box_format",)
    fewest_classes = 1

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
        boxes, categories, crowds, starts, empty = list[list[float]](), list[str](), list[bool](), [0], []
        for row, cell in enumerate(arrow_column(raw.dataset, column).to_pylist()):
            try:
                own_boxes, own_categories, own_crowds = _read_cell(cell, options.box_format == "xyxy")
            except (AttributeError, RecursionError, TypeError, ValueError) as error:
                raise UsageError(f"{raw.where(row)}: {column!r} cannot be read ({error}). {SHAPE}") from None
            require(
                not own_boxes or np.max(own_boxes) >= FRACTIONS_BELOW or not np.mod(own_boxes, 1).any(),
                f"{raw.where(row)}: the boxes look like fractions of the image. Give pixels.",
            )
            has_area = [min(box[2:]) > 0 for box in own_boxes]
            boxes += compress(own_boxes, has_area)
            categories += compress(own_categories, has_area)
            crowds += compress(own_crowds, has_area)
            empty += [row] * has_area.count(False)
            starts.append(len(boxes))
        if empty:
            cause = f"{raw.where(empty[0])}: a box has no width or height"
            require(
                len(empty) <= max(1, len(boxes) // 10) <= len(boxes),
                f"{cause}, as have {len(empty) - 1} more. {FORMAT}",
            )
            logger.warning("%s. %d such box(es) are dropped.", cause, len(empty))
            raw.reasons.append(f"{len(empty)} box(es) with no width or height are dropped.")
        require(boxes, f"No row of {raw.origin} has a box. {SHAPE}")
        if names := _stored_names(raw.dataset.features[column]):
            values = Values(names, np.array(categories, dtype=int), True)
        else:
            texts, ids = np.unique(categories, return_inverse=True)
            values = Values(texts.tolist(), ids, False)
        sites = np.repeat(raw.sites(), np.diff(starts))
        numbers, classes = encode_names(values, "class", options.merge_names, natural_key, sites)
        lists = [pa.ListArray.from_arrays(starts, each) for each in (pa.array(boxes, pa.list_(pa.float32())), numbers)]
        feature = {"bbox": datasets.List(datasets.List(datasets.Value("float32"))), "category": datasets.List(classes)}
        if any(crowds):
            lists.append(pa.ListArray.from_arrays(starts, pa.array(crowds)))
            feature["iscrowd"] = datasets.List(datasets.Value("bool"))
        return pa.StructArray.from_arrays(lists, list(feature)), feature

    def check_loaded(self, raw: RawData, dataset: datasets.Dataset, raw_rows: np.ndarray) -> None:
        """A wrong format shows in a sample of each site: corners taken for sizes leave the image."""
        require("image" in dataset.column_names, f"{raw.origin} has no images to go with its boxes. Set image_column.")
        stored = undecoded(dataset.select_columns(["image", "objects"]))
        for rows in domains_or_one(dataset, "domain").rows().values():
            for place in rows[:: 1 + len(rows) // CHECKED_ROWS].tolist():
                if len(boxes := np.array((row := stored[place])["objects"]["bbox"])):
                    size, ends = np.array(image_size(row["image"])), boxes[:, :2] + boxes[:, 2:]
                    require(
                        (ends <= (1 + OVERHANG) * size + 1).all() and (boxes[:, :2] >= -OVERHANG * size - 1).all(),
                        f"{raw.where(raw_rows[place])}: a box lies outside the image of {size[0]} × {size[1]} pixels. "
                        "If the boxes are two corners, set box_format to xyxy.",
                    )

    def check_repeated_file(self, raw: RawData, path: str, rows: tuple[int, int], labels: pa.Array) -> None:
        raise UsageError(
            f"{raw.where(rows[1])}: {path} is also in {raw.locate(rows[0])}. Put all its boxes in one row."
        )

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        classes = self.classes(dataset) or []
        return self.renumbered(dataset, numbering_in(outputs, classes, range(len(classes))), outputs)

    def renumbered(self, dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
        """The boxes of the other classes are dropped."""
        cells = []
        for cell in arrow_column(dataset, "objects").to_pylist():
            cell["category"] = numbering[cell["category"]].tolist()
            cells.append({key: list(compress(own, [n >= 0 for n in cell["category"]])) for key, own in cell.items()})
        feature = dataset.features["objects"] | {"category": class_lists(classes)}
        return self.replaced(dataset, *as_column(cells, feature))


def _stored_names(feature: object) -> list[str] | None:
    fields = getattr(feature, "feature", feature)
    own = next((fields[key] for key in CLASS_KEYS if key in fields), None) if isinstance(fields, dict) else None
    return getattr(getattr(own, "feature", own), "names", None)


def _read_cell(cell: Any, has_corners: bool) -> tuple[list[list[float]], list[str], list[bool]]:
    """A mapping of lists or a list of mappings, either perhaps as JSON. A blank is an image with no object."""
    cell = (json.loads(cell) if cell.strip() else None) if isinstance(cell, str) else cell
    if not cell:
        return [], [], []
    if isinstance(cell, list):
        cell = {key: [each.get(key) for each in cell] for key in dict.fromkeys(chain.from_iterable(cell))}
    box_key, class_key = (next((key for key in keys if key in cell), None) for keys in (BOX_KEYS, CLASS_KEYS))
    if box_key is None:
        raise ValueError(f"it has no bbox, only {list(cell)}")
    if class_key is None and (others := sorted(cell.keys() - {*BOX_KEYS, *OTHER_KEYS})):
        raise ValueError(f"it has no category, but {others}, of which one may be the class")
    boxes = np.array(cell[box_key] or np.zeros((0, 4)), dtype=float)
    categories = (cell[class_key] or []) if class_key else [ONE_CLASS] * len(boxes)
    if boxes.shape != (len(categories), 4) or not np.isfinite(boxes).all() or {None, ""} & set(categories):
        raise ValueError("each box needs four numbers and a category")
    boxes[:, 2:] -= boxes[:, :2] * has_corners
    if (boxes[:, 2:] < 0).any():
        raise ValueError("a box has a negative width or height; is box_format right?")
    marks = [[flag_of(each or 0) for each in cell[key]] for key in IGNORED_KEYS if cell.get(key)]
    if any(len(own) != len(boxes) or None in own for own in marks):
        raise ValueError("each box needs a 0 or a 1 as its iscrowd")
    return boxes.tolist(), list(map(str, categories)), [any(own[box] for own in marks) for box in range(len(boxes))]
