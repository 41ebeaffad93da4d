"""Boxes in the formats of COCO, YOLO and Pascal VOC, as cells of the `objects` column."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import ArrayLike

from ...common.recipe_files import read_mapping
from ...common.text_files import read_text
from ...common.types import Json, Row
from ...errors import UsageError, require
from ...modalities.pixels.images import image_size, size_and_orientation

Box = tuple[ArrayLike, str, bool]
"""Its x, y, width and height; its class; and whether it is ignored."""
MIRRORED_AXES = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
"""By EXIF orientation, once x and y have changed places."""
COCO_KEYS = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "date_captured"}
CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
NO_OBJECTS = json.dumps({"bbox": [], "category": [], "iscrowd": []})
DECIMALS = 2
"""Of a pixel. YOLO's fractions are not exact."""


def _as_cell(found: list[Box]) -> str:
    boxes = np.round(np.array([box for box, _, _ in found], dtype=float), DECIMALS).tolist()
    return json.dumps({"bbox": boxes, "category": [box[1] for box in found], "iscrowd": [box[2] for box in found]})


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def coco_records(path: Path, content: Json, data_dir: Path | None) -> list[Row]:
    """One for each image, with any field that the format does not define, such as a domain."""
    try:
        names = dict(zip((e["id"] for e in content["categories"]), _named(path, content["categories"]), strict=True))
        found: dict[object, list[Box]] = {each["id"]: [] for each in content["images"]}
        require(len(found) == len(content["images"]), f"{path}: two images have one id. Give each its own.")
        for each in content["annotations"]:
            for key, known in (("image_id", found), ("category_id", names)):
                require(
                    each[key] in known, f"{path}: an annotation has the {key} {each[key]!r}, which nothing has. Fix it."
                )
            is_ignored = bool(int(each.get("iscrowd") or 0) or int(each.get("ignore") or 0))
            box = _upright(each["bbox"], (each.get("attributes") or {}).get("rotation") or 0)
            found[each["image_id"]].append((box, names[each["category_id"]], is_ignored))
        images, records = sorted(content["images"], key=lambda each: each["file_name"]), []
        start = "" if data_dir or not images else _folder_of_images(path, images[0]["file_name"])
        for each in images:
            image = (data_dir or path.parent) / (start + each["file_name"]).replace("\\", "/")
            objects = _as_cell(_on_the_image(found[each["id"]], (each.get("width"), each.get("height")), image, path))
            own = {key: each[key] for key in each if key not in COCO_KEYS and not isinstance(each[key], list | dict)}
            records.append({"image": start + each["file_name"], "objects": objects} | own)
        return records
    except UsageError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is not a whole COCO file ({type(error).__name__}: {error}). Export it again."
        ) from None


def _named(path: Path, classes: Iterable[object]) -> list[str]:
    names = [each["name"] if isinstance(each, dict) else each for each in classes]
    require(all(name is not None and str(name).strip() for name in names), f"{path}: a class has no name. Give it one.")
    return list(map(str, names))


def _upright(box: list[float], degrees: float) -> list[float]:
    """The box round one that CVAT has turned about its centre."""
    if not degrees:
        return box
    (start, size), angle = np.reshape(box, (2, 2)), np.radians(float(degrees))
    extent = np.abs([[np.cos(angle), np.sin(angle)], [np.sin(angle), np.cos(angle)]]) @ size
    return [*(start + (size - extent) / 2), *extent]


def _on_the_image(found: list[Box], declared: tuple[object, object], image: Path, source: Path) -> list[Box]:
    """Boxes of an image of the `declared` size, on the image as it is read: scaled, and turned by its EXIF data."""
    try:
        given, (shown, turn) = np.array(declared, dtype=float), size_and_orientation(image)
    except Exception:  # no size is declared, or the image is named when it is checked
        return found
    if not found or not (given > 0).all() or tuple(given) == shown:
        return found
    corners = np.array([box for box, _, _ in found], dtype=float).reshape(-1, 2, 2).cumsum(axis=1) / given

    def has_shape(size: Sequence[int]) -> bool:
        return abs(given[0] / given[1] * size[1] / size[0] - 1) <= 0.01 + 1 / min(*given, *size)

    if turn in MIRRORED_AXES and not has_shape(shown) and has_shape(shown[::-1]):
        corners = np.sort(np.where(MIRRORED_AXES[turn], 1 - corners[..., ::-1], corners[..., ::-1]), axis=1)
    else:
        require(
            has_shape(shown),
            f"{source} declares {given[0]:g} × {given[1]:g} pixels for {image.name}, which has "
            f"{shown[0]} × {shown[1]}. Give the images that were labelled, or correct the sizes and the boxes.",
        )
    boxes = np.diff(corners * shown, axis=1, prepend=0).reshape(-1, 4)
    return [(box, name, is_ignored) for box, (_, name, is_ignored) in zip(boxes, found, strict=True)]


def _folder_of_images(path: Path, name: str) -> str:
    split = path.stem.rpartition("instances_")[2]
    usual = ("", "images/", f"{split}/", f"images/{split}/", "data/")
    starts = [*usual, *(f"../{each}" for each in usual)]
    return next((each for each in starts if os.path.isfile(path.parent / each / name.replace("\\", "/"))), "")


class YoloSettings(NamedTuple):
    classes: list[str] | None
    keypoint_values: int
    """Those that follow a box in its row."""


def yolo_settings(labels: Path, root: Path) -> YoloSettings:
    """From the nearest list of classes, or YAML file, in the folder of the labels or above it."""
    classes, keypoints = None, 0
    for folder in (each for each in (labels, *labels.parents) if each.is_relative_to(root)):
        for path in filter(Path.is_file, (folder / name for name in CLASS_LISTS)):
            classes = classes or [line.strip() for line in read_text(path).strip().splitlines()]
        for path in sorted(folder.glob("[!.]*.y*ml")):
            names = (settings := read_mapping(path)).get("names")
            keypoints = keypoints or int(np.prod(settings.get("kpt_shape", 0)))
            if isinstance(names, dict):
                by_number = dict(zip(map(int, names), _named(path, names.values()), strict=True))
                classes = classes or [by_number.get(number, "") for number in range(max(by_number) + 1)]
            elif isinstance(names, list):
                classes = classes or _named(path, names)
    return YoloSettings(classes, keypoints)


def yolo_objects(path: Path, image: Path, settings: YoloSettings) -> str:
    """A polygon becomes the box round it."""
    classes, keypoint_values = settings
    found: list[Box] = []
    lines = read_text(path).splitlines()
    try:
        size = np.array(image_size({"bytes": None, "path": image})) if any(map(str.strip, lines)) else np.ones(2)
    except Exception:  # decoders raise anything; the image is named when it is checked
        return NO_OBJECTS
    for number, (kind, *rest) in ((n, line.split()) for n, line in enumerate(lines, start=1) if line.strip()):
        rest = rest[:4] if keypoint_values and len(rest) == 4 + keypoint_values else rest
        try:
            place, points = float(kind), np.array(rest, dtype=float).reshape(-1, 2)
        except ValueError:
            place, points = -1, np.zeros((0, 2))
        require(
            place >= 0 and place.is_integer() and len(points) >= 2 and (abs(points - 0.5) < 0.6).all(),
            f"{path}, row {number}: write a class number, and the box's centre and size as fractions of the image. "
            "If keypoints follow, give kpt_shape in data.yaml.",
        )
        require(
            classes is None or (place < len(classes) and classes[int(place)]),
            f"{path}, row {number}: the list of classes has no number {kind}. It counts from 0.",
        )
        start = points[0] - points[1] / 2 if len(points) == 2 else points.min(0)
        extent = points[1] if len(points) == 2 else np.ptp(points, 0)
        found.append(([*start * size, *extent * size], classes[int(place)] if classes else str(int(place)), False))
    return _as_cell(found)


def voc_objects(path: Path, image: Path) -> str:
    """Its corners count from 1, and both lie inside the box. The parts of an object are no objects."""
    found: list[Box] = []
    try:
        for each in (tree := ElementTree.fromstring(read_text(path).strip())).findall("object"):
            corners = [float(each.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax")]
            left, top = (max(0, start - 1) for start in corners[:2])
            is_ignored = (each.findtext("difficult") or "").strip().lower() in ("1", "true")
            box = [left, top, corners[2] - left, corners[3] - top]
            found.append((box, each.findtext("name", "").strip(), is_ignored))
    except (ElementTree.ParseError, ValueError) as error:
        raise UsageError(f"{path} is not a whole Pascal VOC file ({error}). Export it again.") from None
    return _as_cell(_on_the_image(found, (tree.findtext("size/width"), tree.findtext("size/height")), image, path))
