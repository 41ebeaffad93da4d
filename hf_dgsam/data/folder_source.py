"""Deciding what a folder holds, and so its task. Where two readings fit, it is refused with the option for each."""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

from ..common.names import find_name
from ..common.text_files import read_ascii, read_text
from ..errors import UsageError, first_few, require
from ..modalities import IMAGES
from ..modalities.pixels.image_files import image_paths
from ..modalities.pixels.images import is_image_name
from ..tasks import DETECTION, SEGMENTATION, TAGGING, find_task
from ..tasks.base import Task
from ..tasks.structured import StructuredTask
from .readers.boxes import CLASS_LISTS
from .readers.conll import CONLL_SUFFIXES
from .readers.folders import Listing, pictures_among, skips, suffix_of, walk
from .readers.layout import Parts, is_split_name, shared_folders
from .readers.paired import Pairs, folders_of_masks, masks_among_images, require_no_lost_site
from .readers.tables import SUFFIXES, read_list, read_sheet, read_tables
from .tables.raw import ColumnNames, RawData, ReadingOptions

logger = logging.getLogger(__name__)

PREDICTIONS = re.compile(rb'row,.*\bprediction\b|\{"row": ')
NOTES = re.compile(r"readme|licen[cs]e", re.I)
DATA_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
IF_CLASSES = "If the folders are the classes, set task to classification."
DETECT = "If its boxes are the labels, set task to detection."
EXPORT = "That format is not read: export COCO, Pascal VOC or masks from {}."
LABEL_FILES = {
    ".json": (re.compile(r'"shapes"\s*:\s*\[\s*\{'), EXPORT.format("labelme")),
    ".xml": (re.compile("<bndbox>"), DETECT),
    ".txt": (re.compile(r"^\s*\d+(?:[ \t]+[01]?\.\d+){4}"), DETECT),
}
"""What labelling tools leave beside each image: how it is known, and what to do."""
CVAT_SUBSET = re.compile(r"obj_\w+_data")
SAMPLED_FILES = 20


def read_folder(root: Path, names: ColumnNames, options: ReadingOptions) -> RawData:
    files = list(walk(str(root)))
    images = len(pictures_among(files, options.as_arrays))
    tables = [] if options.layout else _find_tables(root, files, images)
    task = find_task(options.task) if options.task else None
    if not options.layout and (raw := _read_annotated(root, files, bool(tables), task, names, options)):
        return raw
    for_tables = names.chosen() + [name for name in ("encoding", "decimal_mark") if getattr(options, name)]
    if isinstance(task, StructuredTask) and not names.optional:
        for_tables.append("task")
    if not for_tables and (images or not tables):
        return _read_images(root, files, tables, names, options)
    reason = f"{for_tables[0]} is set" if for_tables else "the folder holds no images"
    require(tables, f"{reason}, but {root} is not read from a table. Leave it out, or give the table.")
    raw = _read_found(tables, names, options, reason)
    raw.excluded += [] if images else unread_tables(root, tables)
    return raw


def _read_annotated(
    root: Path, files: list[Parts], has_tables: bool, task: Task | None, names: ColumnNames, options: ReadingOptions
) -> RawData | None:
    """CoNLL or COCO files, or images that each have a file of labels. None for any other folder."""
    own = [parts for parts in files if not NOTES.match(parts[-1]) and parts[-1] not in CLASS_LISTS]
    tagged = [parts for parts in own if suffix_of(parts[-1]) in CONLL_SUFFIXES and task in (None, TAGGING)]
    tagged = tagged or [parts for parts in own if suffix_of(parts[-1]) == ".txt" and task is TAGGING]
    if tagged and not (has_tables and task is None):
        return read_tables([root.joinpath(*parts) for parts in tagged], names, options)
    if task not in (DETECTION, SEGMENTATION) and (task or names.optional):
        return None
    pairs, pictures = Pairs(root, files), [parts for parts in files if is_image_name(parts[-1])]
    if has_tables and (names.chosen() or not pairs.task()):
        return None
    coco = {} if task is SEGMENTATION or pairs.task() else _coco_files(root, files)
    if coco and (task or pairs.has_no_class_folders() or _lie_as_exported(pictures, coco)):
        return _read_coco(root, coco, pictures, names, options)
    for parts, has_boxes in coco.items():
        require(not has_boxes, f"{root.joinpath(*parts)} holds boxes. {DETECT} {IF_CLASSES}")
    if task is not DETECTION and not pairs.task() and not names.optional:
        if mask := masks_among_images(pictures):
            raise UsageError(
                f"{root} holds masks beside their images, such as {'/'.join(mask)}. For segmentation, arrange it as "
                "<site>/images and <site>/masks. To classify the images, move the masks away."
            )
        if folders := folders_of_masks(root, pictures):
            require(
                task,
                f"In {root}, the files of {folders[1]!r} look like masks of those of {folders[0]!r}. If so, set task "
                "to segmentation. If the folders are classes, set task to classification.",
            )
            pairs = Pairs(root, files, folders)
    if (task := task or pairs.task()) is None:
        _require_no_unread_labels(root, files, pictures)
    if task is None or names.chosen():
        return None
    if task is SEGMENTATION:
        _require_one_legend(root, files)
    options.require_only("a folder of images with their labels", "split")
    return pairs.read(task, needs_labels=not names.optional)


def _coco_files(root: Path, files: list[Parts]) -> dict[Parts, bool]:
    """And whether each holds boxes. Label Studio puts a list of categories alone beside its YOLO files."""
    found = {}
    for parts in files:
        text = read_ascii(root.joinpath(*parts)) if suffix_of(parts[-1]) == ".json" and len(parts) <= 4 else ""
        if text and all(re.search(rf'"{key}"\s*:', text) for key in ("categories", "images")):
            found[parts] = '"bbox"' in text
    return found


def _lie_as_exported(pictures: list[Parts], coco: Collection[Parts]) -> bool:
    """Beside their COCO file, or in the folder of a subset. Images in a folder for each class are classified."""
    folders, subsets = {each[:-1] for each in coco}, {Path(each[-1]).stem.partition("_")[2] for each in coco}
    return any(
        parts[:-1] in folders or parts[-2] in {*subsets, "data"} or is_split_name(parts[-2])
        for parts in pictures
        if len(parts) > 1 or () in folders
    )


def _require_no_unread_labels(root: Path, files: list[Parts], pictures: list[Parts]) -> None:
    """For images at most one folder below a wrapper, whose folders would be taken for classes, and may be sites."""
    deepest = shared_folders(pictures) + 2
    shallow = (parts for parts in pictures if len(parts) <= deepest or CVAT_SUBSET.fullmatch(parts[-2]))
    stems = {(*parts[:-1], Path(parts[-1]).stem) for parts in shallow}
    beside = [own for own in files if suffix_of(own[-1]) in LABEL_FILES and (*own[:-1], Path(own[-1]).stem) in stems]
    found = [(own, *LABEL_FILES[suffix_of(own[-1])]) for own in beside[:SAMPLED_FILES]]
    of_cvat = re.compile(r"<(box|polygon|mask|tag) label="), EXPORT.format("CVAT")
    found += [(own, *of_cvat) for own in files if own[-1] == "annotations.xml"]
    for parts, pattern, cure in found:
        if pattern.search(read_ascii(root.joinpath(*parts))):
            raise UsageError(f"{root.joinpath(*parts)} holds labels. {cure} {IF_CLASSES}")


def _require_one_legend(root: Path, files: list[Parts]) -> None:
    """labelme numbers a project's classes by its own list, and CVAT colours them so."""
    first: dict[str, tuple[str, Path]] = {}
    for path in (root.joinpath(*own) for own in files if own[-1] in ("class_names.txt", "labelmap.txt")):
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip() and line[0] != "#"]
        for number, (name, *colour) in enumerate(line.split(":") for line in lines):
            code = colour[0] if colour else str(number)
            known, where = first.setdefault(code, (name, path))
            require(
                known.lower() == name.lower(),
                f"{where} and {path} give the mask value {code} to different classes, {known!r} and {name!r}. Export "
                "every site with the same list of classes.",
            )


def _read_coco(
    root: Path, coco: Collection[Parts], pictures: list[Parts], names: ColumnNames, options: ReadingOptions
) -> RawData:
    raw = read_tables([root.joinpath(*parts) for parts in coco], names, options)
    if options.data_dir is None and IMAGES.name in raw.dataset.column_names:
        listed = {os.path.abspath(Path(raw.folder or "", path)) for path in image_paths(raw, IMAGES.name) or ()}
        is_listed = {parts: os.path.abspath(root.joinpath(*parts)) in listed for parts in pictures}
        read, unread = ([parts for parts in pictures if is_listed[parts] == side] for side in (True, False))
        require_no_lost_site(root, read, unread, "are in no COCO file")
        raw.excluded += skips(unread, "in no COCO file")
    return raw


def _read_images(
    root: Path, files: list[Parts], tables: list[Path], names: ColumnNames, options: ReadingOptions
) -> RawData:
    raw, failure, listing = None, None, Listing(root, files, options.as_arrays)
    if not (names.optional or options.layout or tables) and set(map(len, listing.images)) == {2}:
        listing.read_classes()
        options.require_only("a folder of classes")
        return listing.labelled()
    try:
        listing.read_layout(options.layout, options.split)
        raw = listing.labelled()
    except UsageError as error:
        if options.layout or not (tables or names.optional):
            raise
        failure = error
    if tables and (raw is None or (len(raw.dataset.unique("domain")) == 1 and _has_domains(tables[0], names))):
        try:
            raw = _read_found(tables, names, options, "the folder is not laid out by domain and class")
        except UsageError as error:
            require(names.optional, f"{failure or ''} Nor do its tables serve: {error}".strip())
    else:
        options.require_only("a folder of images", "split", "layout")
        if tables and _has_domains(tables[0], names):
            logger.warning("Domains and classes come from the folders. To use those of %s, give that file.", tables[0])
    # Every image gets a prediction, even if that leaves them all without their labels.
    if raw is None or (names.optional and not options.split and len(raw.dataset) < len(listing.images)):
        options.require_only("a folder of loose images", "layout")
        return Listing(root, files, options.as_arrays).unlabelled()
    return raw


def _find_tables(root: Path, files: list[Parts], images: int) -> list[Path]:
    """The tables, or else the list files, that lie highest. Our own predictions are no data."""
    near = [parts for parts in files if len(parts) <= (2 if images else 3)]
    for suffixes in (DATA_SUFFIXES, (".txt",), () if images else (".json",)):
        found = [parts for parts in near if suffix_of(parts[-1]) in suffixes and _is_data(root.joinpath(*parts))]
        if found:
            return [root.joinpath(*parts) for parts in found if len(parts) == min(map(len, found))]
    return []


def _is_data(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(10_000)
    if path.suffix.lower() == ".txt":
        return read_list(first_line.decode("latin-1")) is not None
    return not path.name.startswith("~$") and not PREDICTIONS.match(first_line)  # ~$ marks Excel's lock files


def _has_domains(table: Path, names: ColumnNames) -> bool:
    try:
        return find_name("domain", read_sheet(table, names, ReadingOptions()).table.column_names) is not None
    except UsageError:
        return False


def _read_found(tables: list[Path], names: ColumnNames, options: ReadingOptions, reason: str) -> RawData:
    logger.info(reason := f"Reading {first_few([path.name for path in tables])}, since {reason}.")
    raw = read_tables(tables, names, options)
    raw.reasons.insert(0, reason)
    return raw


def unread_tables(root: Path, read: Collection[Path]) -> list[dict[str, str]]:
    """Files that may be further domains, but are of another format or lie deeper than those that were read."""
    paths = [root.joinpath(*parts) for parts in walk(str(root))]
    others = [path for path in paths if set(map(str.lower, path.suffixes)) & {*SUFFIXES, ".xls"} and path not in read]
    reason = "not like the other tables; name them all in a list or a glob"
    return [{"path": path.relative_to(root).as_posix(), "reason": reason} for path in others]
