"""List files, whose lines are `<image path> <label>`."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ..images import is_image_name

logger = logging.getLogger(__name__)


def read_list(text: str) -> list[tuple[int, str, str]] | None:
    """Each line's number, path and label, or None if the text is no list file."""
    lines = [
        (number, line.strip().rsplit(None, 1)) for number, line in enumerate(text.splitlines(), start=1) if line.strip()
    ]
    if not lines or not all(len(cells) == 2 and is_image_name(cells[0]) for _, cells in lines):
        return None
    return [(number, path.replace("\\", "/"), label) for number, (path, label) in lines]


def class_names_of(path: Path, paths: Sequence[str], labels: Sequence[str]) -> Sequence[str]:
    """The images' folders, if they and the label numbers stand for each other. Lists often number differently."""
    folders = [PurePosixPath(each).parent.name for each in paths]
    matched = len(set(zip(folders, labels, strict=True))) == len(set(folders)) == len(set(labels)) > 1
    if not (matched and all(folders) and all(map(str.isdigit, labels))):
        return labels
    logger.info(
        "In %s each label number has a folder of its own, so the classes are named after the folders.", path.name
    )
    return folders
