"""Folders in which each image has a file of the same name: its mask, or its boxes as YOLO or Pascal VOC writes them."""

import json
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...common.names import spelling_key
from ...errors import first_few, require
from ...modalities.pixels.images import is_image_name
from ...tables.raw import RawData, dataset_from
from ...tasks import DETECTION, SEGMENTATION
from ...tasks.base import Task
from .boxes import CLASS_LISTS, voc_objects, yolo_classes, yolo_objects
from .folders import suffix_of
from .layout import IMAGE_FOLDER, TARGET_FOLDER, Parts, is_split_name

MASK_MARK = re.compile(r"[ _\-.](masks?|seg(mentation)?|gt|labels?)$")

Key = tuple[str, ...]


def _levels(files: list[Parts], kind: re.Pattern[str]) -> Counter[int]:
    return Counter(level for parts in files for level, name in enumerate(parts[:-1]) if kind.fullmatch(name.lower()))


class Pairs:
    """An image and its labels have one path, but for the folders that say which is which, and the suffix."""

    def __init__(self, root: Path, files: list[Parts]) -> None:
        self.root = root
        pictures = [parts for parts in files if is_image_name(parts[-1])]
        # The level at which such folders lie, since a site may be called `raw` or `gt` too.
        levels = _levels(files, TARGET_FOLDER) or _levels(files, IMAGE_FOLDER)
        self._level = max(levels, key=lambda level: (levels[level], level), default=None)
        self.masks = [parts for parts in pictures if self._role(parts, TARGET_FOLDER)]
        self.images = sorted(set(pictures) - set(self.masks))
        if any(self._role(parts, IMAGE_FOLDER) for parts in self.images):
            self.images = [parts for parts in self.images if self._role(parts, IMAGE_FOLDER)]
        self.others = sorted(set(pictures) - {*self.masks, *self.images})
        self.boxes = [each for each in files if suffix_of(each[-1]) in (".txt", ".xml") and each[-1] not in CLASS_LISTS]

    def _role(self, parts: Parts, kind: re.Pattern[str]) -> bool:
        return (
            self._level is not None
            and self._level < len(parts) - 1
            and bool(kind.fullmatch(parts[self._level].lower()))
        )

    def _folders(self, parts: Parts) -> Parts:
        has_role = self._role(parts, IMAGE_FOLDER) or self._role(parts, TARGET_FOLDER)
        return tuple(name for level, name in enumerate(parts[:-1]) if not (has_role and level == self._level))

    def _key(self, parts: Parts) -> Key:
        return tuple(map(spelling_key, (*self._folders(parts), Path(parts[-1]).stem)))

    def _partners(self, files: list[Parts]) -> tuple[list[Parts | None], list[Parts]]:
        """Each image's file, and the files that belong to no image."""
        keys, found = list(map(self._key, self.images)), defaultdict(list)
        known = set(keys)
        for parts in files:
            key = self._key(parts)
            found[key if key in known else (*key[:-1], MASK_MARK.sub("", key[-1]))].append(parts)
        for twins in (*(found.get(key, []) for key in known), *_repeated(keys, self.images, found)):
            names = ["/".join(each) for each in twins]
            require(len(twins) < 2, f"In {self.root}, {first_few(names)} differ only in their suffix. Keep one.")
        strays = [parts for key, own in found.items() if key not in known for parts in own]
        return [found[key][0] if key in found else None for key in keys], strays

    def has_no_class_folders(self) -> bool:
        """Images in a folder for each class are classified, whatever lies beside them."""
        return bool(self.images) and all(
            self._role(parts, IMAGE_FOLDER)
            and (self._level == 0 or all(map(is_split_name, parts[self._level or 0 : -1][1:])))
            for parts in self.images
        )

    def task(self) -> Task | None:
        """The one that the folders show."""
        if not self.has_no_class_folders():
            return None
        if self.masks:
            return SEGMENTATION
        return DETECTION if any(self._partners([p for p in self.boxes if self._role(p, TARGET_FOLDER)])[0]) else None

    def read(self, task: Task, needs_labels: bool) -> RawData:
        require(
            self.images, f"{self.root} holds no images. Arrange it as <domain>/images and <domain>/masks or labels."
        )
        paths = ["/".join(parts) for parts in self.images]
        columns: dict[str, Any] = {"image": paths, **self._domains_and_splits()}
        skipped = [{"path": "/".join(parts), "reason": "not in a folder of images"} for parts in self.others]
        if needs_labels:
            partners, strays = self._partners(self.masks if task is SEGMENTATION else self.boxes)
            columns[task.column] = (
                self._masks(partners, paths) if task is SEGMENTATION else self._boxes(partners, paths)
            )
            strays = [parts for parts in strays if self._role(parts, TARGET_FOLDER)]
            skipped += [{"path": "/".join(parts), "reason": "no image has its name"} for parts in strays]
        raw = RawData(dataset_from(pa.table(columns)), str(self.root), paths.__getitem__, self.root, skipped)
        raw.task = task.name
        return raw

    def _domains_and_splits(self) -> dict[str, list[str]]:
        """The domain is the highest folder in which the images differ, splits aside."""
        folders = list(map(self._folders, self.images))
        splits = [next(filter(is_split_name, own), "") for own in folders]
        places = [[name for name in own if not is_split_name(name)] for own in folders]
        depth = min(map(len, places))
        level = next((n for n in range(depth) if len({own[n] for own in places}) > 1), depth - 1)
        domains = {"domain": [own[level] for own in places]} if depth else {}
        return domains | ({"split": [each or "unsplit" for each in splits]} if any(splits) else {})

    def _masks(self, partners: list[Parts | None], paths: list[str]) -> list[str]:
        lacking = [path for path, mask in zip(paths, partners, strict=True) if mask is None]
        require(
            not lacking,
            f"{len(lacking)} of the images in {self.root} have no mask: {first_few(lacking, 5)}. Give each a file of "
            "the same name in a folder `masks` beside `images`, or move it away.",
        )
        return ["/".join(mask or ()) for mask in partners]

    def _boxes(self, partners: list[Parts | None], paths: list[str]) -> list[str]:
        require(
            any(partners), f"No image in {self.root} has a .txt or .xml file of its name. Give the table or COCO file."
        )
        files = [self.root.joinpath(*parts) if parts else None for parts in partners]
        if any(file and suffix_of(file.name) == ".xml" for file in files):
            lacking = [
                path for path, file in zip(paths, files, strict=True) if not (file and suffix_of(file.name) == ".xml")
            ]
            require(
                not lacking,
                f"{len(lacking)} of the images in {self.root} have no .xml file: {first_few(lacking, 5)}. Give each "
                "one, with no object if it shows none, or move it away.",
            )
            return [json.dumps(voc_objects(Path(file or ""))) for file in files]
        classes_in = cache(lambda folder: yolo_classes(folder / "file", self.root))
        return [
            json.dumps(yolo_objects(file, self.root / path, classes_in(file.parent) if file else None))
            for file, path in zip(files, paths, strict=True)
        ]


def _repeated(keys: list[Key], images: list[Parts], found: dict[Key, list[Parts]]) -> list[list[Parts]]:
    by_key = defaultdict(list)
    for key, parts in zip(keys, images, strict=True):
        by_key[key].append(parts)
    return [own for key, own in by_key.items() if key in found]
