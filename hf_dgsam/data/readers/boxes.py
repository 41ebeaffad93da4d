"""Boxes in the formats of COCO, YOLO and Pascal VOC, as cells of the `objects` column."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ...common.recipe_files import read_mapping
from ...common.text_files import read_text
from ...errors import UsageError, require
from ...modalities.pixels.images import image_size

Objects = dict[str, list[Any]]
COCO_KEYS = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "date_captured"}
CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
DECIMALS = 2
"""Of a pixel. YOLO's fractions are not exact."""


def _objects(found: list[tuple[Any, str, bool]]) -> Objects:
    boxes = np.round(np.array([box for box, _, _ in found], dtype=float), DECIMALS).tolist()
    return {"bbox": boxes, "category": [each[1] for each in found], "iscrowd": [each[2] for each in found]}


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def coco_records(path: Path, content: Mapping[str, Any], has_data_dir: bool) -> list[dict[str, Any]]:
    """One for each image, with any field that the format does not define, such as a domain."""
    try:
        names = {each["id"]: str(each["name"]) for each in content["categories"]}
        found: dict[Any, list[tuple[Any, str, bool]]] = {each["id"]: [] for each in content["images"]}
        require(len(found) == len(content["images"]), f"{path}: two images have one id. Give each its own.")
        for each in content["annotations"]:
            for key, known in (("image_id", found), ("category_id", names)):
                require(
                    each[key] in known, f"{path}: an annotation has the {key} {each[key]!r}, which nothing has. Fix it."
                )
            is_ignored = bool(int(each.get("iscrowd") or 0) or int(each.get("ignore") or 0))
            found[each["image_id"]].append((each["bbox"], names[each["category_id"]], is_ignored))
        images = sorted(content["images"], key=lambda each: each["file_name"])
        start = "" if has_data_dir or not images else _folder_of_images(path, images[0]["file_name"])
        return [
            {"image": start + each["file_name"], "objects": json.dumps(_objects(found[each["id"]]))}
            | {key: value for key, value in each.items() if key not in COCO_KEYS and not isinstance(value, list | dict)}
            for each in images
        ]
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is not a whole COCO file ({type(error).__name__}: {error}). Export it again."
        ) from None


def _folder_of_images(path: Path, name: str) -> str:
    split = path.stem.rpartition("instances_")[2]
    usual = ("", "images/", f"{split}/", f"images/{split}/", "data/")
    starts = [*usual, *(f"../{each}" for each in usual)]
    return next((each for each in starts if os.path.isfile(path.parent / each / name.replace("\\", "/"))), "")


def yolo_classes(label_file: Path, root: Path) -> list[str] | None:
    """From the nearest list, or `names` in a YAML file, beside the labels or above them."""
    for folder in (each for each in label_file.parents if each.is_relative_to(root)):
        for path in filter(Path.is_file, (folder / name for name in CLASS_LISTS)):
            return [line.strip() for line in read_text(path).strip().splitlines()]
        for path in sorted(folder.glob("[!.]*.y*ml")):
            if isinstance(names := read_mapping(path).get("names"), dict):
                by_number = {int(key): str(name) for key, name in names.items()}
                return [by_number.get(number, "") for number in range(max(by_number) + 1)]
            if isinstance(names, list):
                return list(map(str, names))
    return None


def yolo_objects(path: Path | None, image: Path, classes: list[str] | None) -> Objects:
    """With no file, the image has no object. A polygon becomes the box round it."""
    found, lines = [], read_text(path).splitlines() if path else []
    try:
        size = np.array(image_size({"bytes": None, "path": image})) if any(map(str.strip, lines)) else np.ones(2)
    except Exception:  # decoders raise anything; the image is named when it is checked
        return _objects([])
    for number, (kind, *rest) in ((n, line.split()) for n, line in enumerate(lines, start=1) if line.strip()):
        try:
            place, points = float(kind), np.array(rest, dtype=float).reshape(-1, 2)
        except ValueError:
            place, points = -1, np.zeros((0, 2))
        require(
            place >= 0 and place.is_integer() and len(points) >= 2 and (abs(points - 0.5) < 0.6).all(),
            f"{path}, row {number}: write a class number, and the box's centre and size as fractions of the image.",
        )
        require(
            classes is None or (place < len(classes) and classes[int(place)]),
            f"{path}, row {number}: the list of classes has no number {kind}. It counts from 0.",
        )
        start, extent = (
            (points[0] - points[1] / 2, points[1]) if len(points) == 2 else (points.min(0), np.ptp(points, 0))
        )
        found.append(([*start * size, *extent * size], classes[int(place)] if classes else str(int(place)), False))
    return _objects(found)


def voc_objects(path: Path) -> Objects:
    """Its corners count from 1, and both lie inside the box. The parts of an object are no objects."""
    found = []
    try:
        for each in ElementTree.fromstring(read_text(path).strip()).findall("object"):
            corners = [float(each.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax")]
            left, top = (max(0, start - 1) for start in corners[:2])
            is_ignored = (each.findtext("difficult") or "").strip().lower() in ("1", "true")
            found.append(
                ([left, top, corners[2] - left, corners[3] - top], each.findtext("name", "").strip(), is_ignored)
            )
    except (ElementTree.ParseError, ValueError) as error:
        raise UsageError(f"{path} is not a whole Pascal VOC file ({error}). Export it again.") from None
    return _objects(found)
