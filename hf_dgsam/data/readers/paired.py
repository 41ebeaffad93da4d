"""Folders in which each image has a file of the same name: its mask, or its boxes as YOLO or Pascal VOC writes them."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import permutations
from pathlib import Path

import pyarrow as pa
from PIL import Image

from ...common.names import spelling_key
from ...errors import UsageError, first_few, require
from ...modalities.pixels.images import is_image_name
from ...tasks import DETECTION, SEGMENTATION
from ...tasks.base import Task
from ..tables.raw import RawData, dataset_from
from .boxes import CLASS_LISTS, NO_OBJECTS, voc_objects, yolo_objects, yolo_settings
from .folders import skips, suffix_of
from .layout import IMAGE_FOLDER, TARGET_FOLDER, Parts, is_split_name, shared_folders

MASK_MARK = re.compile(r"[ _\-.](masks?|seg(mentation)?|gt|labels?)$")
FEW_COLOURS, MANY_COLOURS, SAMPLED_PAIRS, MOST_SIBLINGS = 16, 256, 5, 6


def _without_splits(parts: Parts) -> Parts:
    """Its folders. One site may have a level of splits that another lacks."""
    return tuple(name for name in parts[:-1] if not is_split_name(name))


def _split_in(folder: str) -> Parts:
    """That of a folder such as `test_images` or nnU-Net's `imagesTs`, if it has one."""
    words = re.split(r"[ _\-]", re.sub("Ts$", "_test", re.sub("Tr$", "_train", folder)))
    return tuple(filter(is_split_name, words))[:1]


def _levels(files: list[Parts], kind: re.Pattern[str]) -> Counter[int]:
    """How many files have a folder of this kind at each level."""
    levels: Counter[int] = Counter()
    for folders, count in Counter(map(_without_splits, files)).items():
        levels.update({level: count for level, name in enumerate(folders) if kind.fullmatch(name.lower())})
    return levels


def _colours(path: Path) -> tuple[int, tuple[int, int]]:
    """Their number, up to a limit, and the image's size."""
    with suppress(Exception), Image.open(path) as image:  # it is named when it is checked
        return len(image.convert("RGB").getcolors(MANY_COLOURS) or range(MANY_COLOURS)), image.size
    return 0, (0, 0)


def folders_of_masks(root: Path, pictures: list[Parts]) -> tuple[str, str] | None:
    """The names of two folders whose files pair up by name, as rich images and flat ones of the same size."""
    stems: dict[Parts, dict[str, dict[str, Parts]]] = defaultdict(lambda: defaultdict(dict))
    for parts in pictures:
        if folders := _without_splits(parts):
            stems[folders[:-1]][folders[-1]][MASK_MARK.sub("", Path(parts[-1]).stem)] = parts
    siblings = next((own for own in stems.values() if 1 < len(own) <= MOST_SIBLINGS), {})
    for (name, images), (other, masks) in permutations(siblings.items(), 2):
        if len(shared := sorted(images.keys() & masks.keys())) > 0.8 * max(len(images), len(masks)):
            pairs = (
                (_colours(root.joinpath(*own[stem])) for own in (images, masks)) for stem in shared[:SAMPLED_PAIRS]
            )
            if all(0 < flat[0] <= FEW_COLOURS < rich[0] / 2 and rich[1] == flat[1] for rich, flat in pairs):
                return name, other
    return None


def masks_among_images(pictures: list[Parts]) -> Parts | None:
    """One such as `x_mask.png` beside `x.png`, if many are."""
    stems = {(*parts[:-1], Path(parts[-1]).stem.lower()): parts for parts in pictures}
    masks = [
        own
        for (*folders, stem), own in stems.items()
        if (*folders, MASK_MARK.sub("", stem)) in stems and MASK_MARK.search(stem)
    ]
    return masks[0] if 4 * len(masks) > len(pictures) else None


class Pairs:
    """An image and its labels have one path, but for the folders that say which is which, and the suffix."""

    def __init__(self, root: Path, files: list[Parts], folders: tuple[str, str] | None = None) -> None:
        """`folders` are the names of the images' and the masks', if they are not the usual ones."""
        self.root, pictures = root, [parts for parts in files if is_image_name(parts[-1])]
        named = folders and [re.compile(re.escape(name.lower())) for name in folders]
        self._inputs, self._targets = named or (IMAGE_FOLDER, TARGET_FOLDER)
        # The level at which such folders lie, since a site may be called `raw` or `gt` too.
        levels = _levels(files, self._targets) or _levels(files, self._inputs)
        self._level = max(levels, key=lambda level: (levels[level], level), default=None)
        self.masks = [parts for parts in pictures if self._lies_in(parts, self._targets)]
        self.images = sorted(set(pictures) - set(self.masks))
        if any(self._lies_in(parts, self._inputs) for parts in self.images):
            self.images = [parts for parts in self.images if self._lies_in(parts, self._inputs)]
        self.others = sorted(set(pictures) - {*self.masks, *self.images})
        self.boxes = [each for each in files if suffix_of(each[-1]) in (".txt", ".xml") and each[-1] not in CLASS_LISTS]
        labels = {name for parts in (*self.masks, *self.boxes) for name in parts[:-1]}
        self._names_splits = any(_split_in(name) for name in labels if self._targets.fullmatch(name.lower()))

    def _lies_in(self, parts: Parts, kind: re.Pattern[str]) -> bool:
        own = _without_splits(parts)[self._level :] if self._level is not None else ()
        return bool(own and kind.fullmatch(own[0].lower()))

    def _folders(self, parts: Parts) -> Parts:
        """Without the one that says what the file is."""
        if not (self._lies_in(parts, self._inputs) or self._lies_in(parts, self._targets)):
            return parts[:-1]
        place = [place for place, name in enumerate(parts[:-1]) if not is_split_name(name)][self._level or 0]
        return (*parts[:place], *_split_in(parts[place]) * self._names_splits, *parts[place + 1 : -1])

    def _key(self, parts: Parts) -> Parts:
        return tuple(map(spelling_key, (*self._folders(parts), Path(parts[-1]).stem)))

    def _partners(self, files: list[Parts]) -> tuple[dict[Parts, Parts], list[Parts]]:
        """The file of each image that has one, and the files that belong to no image."""
        images: dict[Parts, list[Parts]] = defaultdict(list)
        found: dict[Parts, list[Parts]] = defaultdict(list)
        for parts in self.images:
            images[self._key(parts)].append(parts)
        for parts in files:
            key = self._key(parts)
            found[key if key in images else (*key[:-1], MASK_MARK.sub("", key[-1]))].append(parts)
        paired = [key for key in images if key in found]
        for twins in (own[key] for own in (found, images) for key in paired):
            names = ["/".join(each) for each in twins]
            require(len(twins) < 2, f"In {self.root}, {first_few(names)} differ only in their suffix. Keep one.")
        strays = [parts for key, own in found.items() if key not in images for parts in own]
        return {images[key][0]: found[key][0] for key in paired}, strays

    def has_no_class_folders(self) -> bool:
        """Images in a folder for each class are classified, whatever lies beside them."""
        return bool(self.images) and all(
            self._lies_in(parts, self._inputs) and self._level in (0, len(_without_splits(parts)) - 1)
            for parts in self.images
        )

    def task(self) -> Task | None:
        """The one that the folders show."""
        if not self.has_no_class_folders():
            return None
        if self.masks:
            return SEGMENTATION
        return DETECTION if self._partners([p for p in self.boxes if self._lies_in(p, self._targets)])[0] else None

    def read(self, task: Task, needs_labels: bool) -> RawData:
        require(
            self.images, f"{self.root} holds no images. Arrange it as <domain>/images and <domain>/masks or labels."
        )
        paths = ["/".join(parts) for parts in self.images]
        columns = {"image": paths, **self._domains_and_splits()}
        skipped = skips(self.others, "not in a folder of images")
        if needs_labels:
            require_no_lost_site(self.root, self.images, self.others, "are not arranged like the other sites'")
            partners, strays = self._partners(self.masks if task is SEGMENTATION else self.boxes)
            columns[task.labels.column] = self._masks(partners) if task is SEGMENTATION else self._boxes(partners)
            skipped += skips(
                [parts for parts in strays if self._lies_in(parts, self._targets)], "no image has its name"
            )
        raw = RawData(dataset_from(pa.table(columns)), str(self.root), paths.__getitem__, self.root, skipped)
        raw.task, kind = task.name, "a mask" if task is SEGMENTATION else "a file of boxes"
        raw.reasons.append(f"Each image has {kind} of its own name, so the task is {task.name}.")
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

    def _require_for_each(self, partners: dict[Parts, Parts], kind: str, cure: str) -> None:
        lacking = ["/".join(image) for image in self.images if image not in partners]
        require(
            not lacking,
            f"{len(lacking)} of the images in {self.root} have no {kind}: {first_few(lacking, 5)}. Give each {cure}, "
            "or move it away.",
        )

    def _masks(self, partners: dict[Parts, Parts]) -> list[str]:
        self._require_for_each(partners, "mask", "a file of the same name in a folder `masks` beside `images`")
        return ["/".join(partners[image]) for image in self.images]

    def _boxes(self, partners: dict[Parts, Parts]) -> list[str]:
        require(partners, f"No image in {self.root} has a .txt or .xml file of its name. Give the table or COCO file.")
        files = {image: self.root.joinpath(*parts) for image, parts in partners.items()}
        if of_voc := {image: parts for image, parts in partners.items() if suffix_of(parts[-1]) == ".xml"}:
            self._require_for_each(of_voc, ".xml file", "one, with no object if it shows none")
            return [voc_objects(files[image], self.root.joinpath(*image)) for image in self.images]
        unlabelled = {"/".join(image[:-1]) for image in self.images} - {"/".join(image[:-1]) for image in files}
        require(
            not unlabelled,
            f"In {self.root}, no image of {first_few(sorted(unlabelled), 5)} has a .txt file. Give their boxes as the "
            "others are given, an empty file if an image shows no object, or move them away.",
        )
        settings = {folder: yolo_settings(folder, self.root) for folder in sorted({f.parent for f in files.values()})}
        unnamed = [folder for folder, own in settings.items() if not own.classes]
        if 0 < len(unnamed) < len(settings):
            raise UsageError(
                f"{unnamed[0]} has no list of classes, as the other folders of labels have. Give it a classes.txt, or "
                f"put one for all into {self.root}."
            )
        cells = dict.fromkeys(self.images, NO_OBJECTS)
        for image, file in files.items():
            cells[image] = yolo_objects(file, self.root.joinpath(*image), settings[file.parent])
        return list(cells.values())


def require_no_lost_site(root: Path, read: list[Parts], unread: list[Parts], cause: str) -> None:
    """A few stray images are skipped, but not all those of a folder that lies beside the sites."""
    wrappers = shared_folders([*read, *unread])
    read, unread = ([parts[wrappers:] for parts in each] for each in (read, unread))
    sites = {own[0] for parts in read if (own := _without_splits(parts)) and not IMAGE_FOLDER.fullmatch(own[0].lower())}
    sizes = Counter(own[0] for parts in unread if (own := _without_splits(parts)))
    lost = [name for name, size in sizes.items() if sites and name not in sites and size > 1]
    require(
        not lost, f"In {root}, the images of {first_few(lost, 5)} {cause}. Give them the same form, or move them away."
    )
