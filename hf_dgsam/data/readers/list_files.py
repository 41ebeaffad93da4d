"""List files, whose lines are `<image path> <label>`."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from ...modalities.pixels.images import is_image_name


def read_list(text: str) -> list[tuple[int, str, str]] | None:
    """Each line's number, path and label, or None if the text is no list file."""
    lines = [
        (number, line.strip().rsplit(None, 1)) for number, line in enumerate(text.splitlines(), start=1) if line.strip()
    ]
    if not lines or not all(len(cells) == 2 and is_image_name(cells[0]) for _, cells in lines):
        return None
    return [(number, path.replace("\\", "/"), label) for number, (path, label) in lines]


def folders_of_labels(paths: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Each image's folder, if the folders and the label numbers stand for each other. Otherwise empty."""
    folders = [PurePosixPath(each).parent.name for each in paths]
    matched = len(set(zip(folders, labels, strict=True))) == len(set(folders)) == len(set(labels))
    return folders if matched and all(folders) and all(map(str.isdigit, labels)) else []
