"""Reading folders laid out as `<domain>/<class>/<file>`."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ...errors import UsageError, require
from ..images import EXTENSIONS
from ..raw import RawData, dataset_from

CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "__pycache__"}
SIDECARS = {".json", ".txt", ".xml", ".xmp", ".csv", ".tsv", ".md", ".yaml", ".yml", ".aae", ".jsonl"}
SPLIT_FOLDERS = {"train", "crossval", "val", "valid", "validation", "test", "full"}
LAYOUT = "Arrange the images as <domain>/<class>/<file>, or list them in a table with a domain and a label column."

Parts = tuple[str, ...]


class Entry(NamedTuple):
    domain: str
    label: str
    path: str


@dataclass
class Listing:
    root: Path
    entries: list[Entry]
    excluded: list[dict[str, str]]

    def exclude(self, path: str, reason: str) -> None:
        self.excluded.append({"path": path, "reason": reason})

    def raw(self) -> RawData:
        domains, labels, paths = zip(*self.entries, strict=True)
        table = pa.table({"image": paths, "label": labels, "domain": domains})
        return RawData(
            dataset_from(table), str(self.root), paths.__getitem__, self.root, self.excluded, from_folders=True
        )


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def walk(folder: str, parts: Parts = (), ancestors: frozenset[tuple[int, int]] = frozenset()) -> Iterator[Parts]:
    """Every file, in DomainBed's order: by name, with a folder's own files before its subfolders'."""
    try:
        status = os.stat(folder)
        with os.scandir(folder) as scan:
            children = sorted((child.is_dir(), child.name) for child in scan if not is_clutter(child.name))
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from error
    if (identity := (status.st_dev, status.st_ino)) in ancestors:
        return  # a symbolic link that leads back up
    for is_folder, name in children:
        if not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name):
            raise UsageError(f"The name {name!a} in {folder} is not valid UTF-8. Rename it.")
        if is_folder:
            yield from walk(os.path.join(folder, name), (*parts, name), ancestors | {identity})
        else:
            yield (*parts, name)


def list_images(root: Path) -> RawData:
    """Every image under `root`, whatever the layout, with no domain or label."""
    paths = ["/".join(parts) for parts in walk(str(root)) if _suffix(parts[-1]) in EXTENSIONS]
    require(paths, f"{root} holds no images.")
    return RawData(dataset_from(pa.table({"image": paths})), str(root), paths.__getitem__, root, from_folders=True)


def list_folder(root: Path) -> Listing:
    files = [parts for parts in walk(str(root)) if _suffix(parts[-1]) not in SIDECARS]
    images = [parts for parts in files if _suffix(parts[-1]) in EXTENSIONS]
    require(images, f"{root} holds no images ({', '.join(sorted(EXTENSIONS))}). {LAYOUT}")
    listing = Listing(root, [], [])
    for parts in files:
        if _suffix(parts[-1]) not in EXTENSIONS:
            listing.exclude("/".join(parts), "not a supported kind of image")

    wrappers = _count_wrappers(images)
    by_domain: dict[str, list[Parts]] = defaultdict(list)
    for parts in images:
        if len(parts) < wrappers + 3:
            listing.exclude("/".join(parts), "not inside a class folder")
        else:
            by_domain[parts[wrappers]].append(parts)
    placed = sum(map(len, by_domain.values()))
    require(2 * placed >= len(images), f"Most images in {root} are not two folders deep. {LAYOUT}")
    if all(name.lower() in SPLIT_FOLDERS for name in by_domain) and _mostly_deeper(images, wrappers + 1):
        raise UsageError(
            f"{root} holds splits ({', '.join(by_domain)}) where domains belong. Give one of those folders."
        )

    level = wrappers + 1
    everywhere = all(_has_extra_level(group, level) for group in by_domain.values())
    for domain, group in by_domain.items():
        # One folder called `images` or `train` may be a class, unless every domain has such a level.
        extra = everywhere or (_has_extra_level(group, level) and len({parts[level] for parts in group}) > 1)
        if extra:
            for parts in group:
                if len(parts) == level + 2:
                    listing.exclude("/".join(parts), "not inside a class folder")
            placed_well = [parts for parts in group if len(parts) > level + 2]
            group = sorted(_without_copies(listing, placed_well, level), key=lambda parts: parts[level + 1])
        listing.entries += [Entry(domain, parts[level + extra], "/".join(parts)) for parts in group]
    return listing


def _mostly_deeper(images: list[Parts], class_level: int) -> bool:
    """Whether most images lie in a subfolder of what would be their class. A few strays must not decide a layout."""
    return 2 * sum(len(parts) > class_level + 2 for parts in images) > len(images)


def _count_wrappers(images: list[Parts]) -> int:
    """The number of single folders that wrap the domains, as unpacking an archive leaves."""
    depth = 0
    while True:
        inside = [parts for parts in images if len(parts) > depth + 1]
        if len({parts[depth] for parts in inside}) != 1 or not _mostly_deeper(inside, depth + 1):
            return depth
        if _has_extra_level(inside, depth + 1) and not _mostly_deeper(inside, depth + 2):
            return depth
        depth += 1


def _has_extra_level(group: list[Parts], level: int) -> bool:
    folders = {parts[level].lower() for parts in group if len(parts) > level + 1}
    return (folders == {"images"} or folders <= SPLIT_FOLDERS) and _mostly_deeper(group, level)


def _without_copies(listing: Listing, group: list[Parts], level: int) -> Iterator[Parts]:
    """The files, less those that are copies of one in a split folder called `full`."""

    def key(parts: Parts) -> tuple[str, int]:
        path = listing.root.joinpath(*parts)
        return parts[level + 1], path.stat().st_size if path.exists() else -1

    full: dict[tuple[str, int], list[Path]] = defaultdict(list)
    for parts in group:
        if parts[level].lower() == "full":
            full[key(parts)].append(listing.root.joinpath(*parts))
    for parts in group:
        twins = full.get(key(parts), []) if full and parts[level].lower() != "full" else []
        if any(twin.exists() and filecmp.cmp(twin, listing.root.joinpath(*parts), shallow=False) for twin in twins):
            listing.exclude("/".join(parts), "a copy of a file in the folder 'full'")
        else:
            yield parts
