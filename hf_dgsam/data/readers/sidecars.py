"""What labelling tools leave beside images. It shows that folders are no classes, or that masks disagree."""

import re
from pathlib import Path

from ...common.text_files import read_ascii, read_text
from ...errors import UsageError, require
from .folders import suffix_of
from .layout import Parts, shared_folders

DETECT = "If its boxes are the labels, set task to detection."
EXPORT = "That format is not read: export COCO, Pascal VOC or masks from {}."
FORMATS = {
    ".json": (re.compile(r'"shapes"\s*:\s*\[\s*\{'), EXPORT.format("labelme")),
    ".xml": (re.compile("<bndbox>"), DETECT),
    ".txt": (re.compile(r"^\s*\d+(?:[ \t]+[01]?\.\d+){4}"), DETECT),
}
CVAT_SUBSET = re.compile(r"obj_\w+_data")
SAMPLED_FILES = 20


def require_no_unread_labels(root: Path, files: list[Parts], pictures: list[Parts]) -> None:
    """For images at most one folder below a wrapper, whose folders would be taken for classes, and may be sites."""
    deepest = shared_folders(pictures) + 2
    shallow = (parts for parts in pictures if len(parts) <= deepest or CVAT_SUBSET.fullmatch(parts[-2]))
    stems = {(*parts[:-1], Path(parts[-1]).stem) for parts in shallow}
    beside = [own for own in files if suffix_of(own[-1]) in FORMATS and (*own[:-1], Path(own[-1]).stem) in stems]
    found = [(own, *FORMATS[suffix_of(own[-1])]) for own in beside[:SAMPLED_FILES]]
    of_cvat = re.compile(r"<(box|polygon|mask|tag) label="), EXPORT.format("CVAT")
    found += [(own, *of_cvat) for own in files if own[-1] == "annotations.xml"]
    for parts, pattern, cure in found:
        if pattern.search(read_ascii(root.joinpath(*parts))):
            raise UsageError(
                f"{root.joinpath(*parts)} holds labels. {cure} If the folders are the classes, set task to "
                "classification."
            )


def require_one_legend(root: Path, files: list[Parts]) -> None:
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
