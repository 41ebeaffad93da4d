"""Reading folders laid out as `<domain>/<class>/<file>`."""

import filecmp
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ...common.names import match_name
from ...errors import UsageError, first_few, require
from ...modalities.pixels.arrays import ARRAY_SUFFIXES, is_array_name
from ...modalities.pixels.images import EXTENSIONS, is_image_name, require_no_scans
from ...modalities.sound.recordings import AUDIO_SUFFIXES, is_audio_name
from ..tables.columns import ONE_DOMAIN
from ..tables.raw import FOLDER_GROUP, GIVEN_SPLIT, RawData, dataset_from
from .layout import (
    ADVICE,
    Levels,
    Parts,
    check_classes,
    find_class_levels,
    find_domain_level,
    is_split_name,
    parse_layout,
    split_key,
    warn_of_emptied_domains,
)

logger = logging.getLogger(__name__)

KINDS_OF_FILE = (is_image_name, is_array_name, is_audio_name)
MAX_DEPTH = 64
WRAPPER_SHARE = 0.9
CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "__pycache__"}
MARK_OF_OUTPUT = ".hf_dgsam"
MARKS_OF_OUTPUTS = (MARK_OF_OUTPUT, ".hf_dgsam.json", ".hf_dgsam.lock", "_fit/state.json", "_sweep.json")
"""A folder with one of these holds a model, a checkpoint or predictions of ours, and no data."""
SIDECARS = {".json", ".txt", ".xml", ".xmp", ".csv", ".tsv", ".md", ".yaml", ".yml", ".aae", ".jsonl"}


class Entry(NamedTuple):
    domain: str
    label: str
    path: str
    group: str = ""
    split: str = ""


@dataclass
class Listing:
    root: Path
    entries: list[Entry]
    excluded: list[dict[str, str]]
    layout: str = "class"

    def exclude(self, path: str, reason: str) -> None:
        self.excluded.append({"path": path, "reason": reason})

    def deep_enough(self, images: list[Parts], folders: int) -> list[Parts]:
        for parts in images:
            if len(parts) <= folders:
                self.exclude("/".join(parts), "not inside a class folder")
        return [parts for parts in images if len(parts) > folders]

    def raw(self) -> RawData:
        domains, labels, paths, groups, splits = zip(*self.entries, strict=True)
        columns = {**_input_column(paths), "label": labels, "domain": domains}
        columns |= {FOLDER_GROUP: [own or path for own, path in zip(groups, paths, strict=True)]} if any(groups) else {}
        table = pa.table(columns | ({GIVEN_SPLIT: splits} if any(splits) else {}))
        raw = RawData(dataset_from(table), str(self.root), paths.__getitem__, self.root, self.excluded)
        raw.from_folders, raw.reasons = True, [f"The folders are read as {self.layout}, so the task is classification."]
        raw.reasons += ["No folder names a site, so all rows are one site."] * (self.layout == "class")
        return raw


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def walk(folder: str, parts: Parts = (), ancestors: frozenset[tuple[int, int]] = frozenset()) -> Iterator[Parts]:
    """Every file, in DomainBed's order: by name, with a folder's own files before its subfolders'."""
    require(len(parts) <= MAX_DEPTH, f"{folder} lies below the limit of {MAX_DEPTH} folders. Move it up.")
    try:
        status = os.stat(folder)
        with os.scandir(folder) as scan:
            children = sorted((child.is_dir(), child.name) for child in scan if not is_clutter(child.name))
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from error
    if (identity := (status.st_dev, status.st_ino)) in ancestors:
        return  # a symbolic link that leads back up
    if parts and any(os.path.exists(os.path.join(folder, mark)) for mark in MARKS_OF_OUTPUTS):
        return
    for is_folder, name in children:
        if not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name):
            raise UsageError(f"The name {name!a} in {folder} is not valid UTF-8. Rename it.")
        if is_folder:
            yield from walk(os.path.join(folder, name), (*parts, name), ancestors | {identity})
        else:
            yield (*parts, name)


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def pictures_among(files: list[Parts], as_arrays: bool | None) -> list[Parts]:
    """The images, or else the arrays or the recordings. Beside those, a few images that lie higher are previews."""
    images, arrays, recordings = ([parts for parts in files if is_kind(parts[-1])] for is_kind in KINDS_OF_FILE)
    if not (others := (arrays if as_arrays is not False else []) or recordings):
        return images
    are_previews = len(images) < len(others) and max(map(len, images), default=0) < min(map(len, others))
    return others if (as_arrays and arrays) or are_previews else images


def _input_column(paths: Sequence[str]) -> dict[str, Sequence[str]]:
    return {"audio" if is_audio_name(paths[0]) else "image": paths}


def list_images(root: Path, files: list[Parts], as_arrays: bool | None = None) -> RawData:
    """Every image among the files, whatever the layout, with no domain or label."""
    images = pictures_among(files, as_arrays)
    paths, others = ["/".join(parts) for parts in images], _unsupported(files, images)
    require_no_scans(() if images else (parts[-1] for parts in files), root)
    found = first_few([entry["path"] for entry in others], 3) or "nothing"
    require(paths, f"{root} holds no images in a supported format, but {found}.")
    return RawData(
        dataset_from(pa.table(_input_column(paths))), str(root), paths.__getitem__, root, others, from_folders=True
    )


def _unsupported(files: list[Parts], images: list[Parts]) -> list[dict[str, str]]:
    read = set(images)
    others = [parts for parts in files if parts not in read and suffix_of(parts[-1]) not in SIDECARS]
    return [{"path": "/".join(parts), "reason": "not a supported kind of image"} for parts in others]


def list_folder(
    root: Path, files: list[Parts], layout: str | None = None, split: str | None = None, as_arrays: bool | None = None
) -> Listing:
    images = pictures_among(files, as_arrays)
    require_no_scans(() if images else (parts[-1] for parts in files), root)
    suffixes = ", ".join(sorted({*EXTENSIONS, *ARRAY_SUFFIXES, *AUDIO_SUFFIXES}))
    require(images, f"{root} holds no images or recordings ({suffixes}). {ADVICE}")
    listing = Listing(root, [], _unsupported(files, images))
    given = None if layout is None else parse_layout(layout)
    domain_level = given.domain if given else find_domain_level(images, root)
    by_domain: dict[str, list[Parts]] = defaultdict(list)
    for parts in listing.deep_enough(images, given.depth if given else domain_level + 2):
        by_domain[parts[domain_level]].append(parts)
    depth = f"as deep as the layout {layout}" if given else "two folders deep"
    require(2 * sum(map(len, by_domain.values())) >= len(images), f"Most images in {root} are not {depth}. {ADVICE}")

    levels = dict.fromkeys(by_domain, given) if given else find_class_levels(by_domain, domain_level)
    guesses = Counter(map(str, levels.values()))
    listing.layout = " and ".join(guesses)
    if not given and set(guesses) != {"domain/class"}:
        logger.info("Reading %s as %s. If that is wrong, set layout.", root, listing.layout)
    if not given:
        check_classes(by_domain, levels, root)
    split = split and _match_split(split, by_domain, levels, root)
    for domain, group in by_domain.items():
        own = levels[domain]
        group = listing.deep_enough(group, own.depth)
        if own.split is not None:
            chosen = [parts for parts in group if split_key(parts[own.split]) == split]
            group = chosen if split else list(_without_copies(listing, group, own.split, own.label))
        group.sort(key=itemgetter(own.label))
        listing.entries += _entries(domain, group, own, has_splits=not split)
    if split:
        warn_of_emptied_domains(split, sorted(by_domain.keys() - {entry.domain for entry in listing.entries}))
    return listing


def _entries(domain: str, files: list[Parts], levels: Levels, has_splits: bool) -> Iterator[Entry]:
    """Any further folder below the domain is a split's, or else that of a group, such as a patient."""

    def further(parts: Parts) -> list[str]:
        return [name for level, name in enumerate(parts[:-1]) if level > levels.domain and level != levels.label]

    names = Counter(name for parts in files for name in set(further(parts)))
    for parts in files:
        splits = [name for name in further(parts) if is_split_name(name)]
        # A folder that holds nearly all of the domain, such as `images`, groups nothing.
        groups = [name for name in further(parts) if name not in splits and names[name] < WRAPPER_SHARE * len(files)]
        group, split = f"{domain}/{groups[0]}" if groups else "", splits[0] if splits and has_splits else ""
        yield Entry(domain, parts[levels.label], "/".join(parts), group, split)


def _match_split(split: str, by_domain: Mapping[str, list[Parts]], levels: Mapping[str, Levels], root: Path) -> str:
    names: set[str] = set()
    for domain, group in by_domain.items():
        if (level := levels[domain].split) is None:
            raise UsageError(f"split is set, but {root}/{domain} has no split folders. Leave it out, or set layout.")
        names |= {split_key(parts[level]) for parts in group if len(parts) > level + 1}
    return match_name(split_key(split), sorted(names), "split")


def _without_copies(listing: Listing, group: list[Parts], level: int, class_level: int) -> Iterator[Parts]:
    """The files, less those that are copies of one in a split folder called `full`."""

    def key(parts: Parts) -> tuple[str, int]:
        path = listing.root.joinpath(*parts)
        return parts[class_level], path.stat().st_size if path.exists() else -1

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


def list_classes(root: Path, files: list[Parts], as_arrays: bool | None) -> RawData | None:
    """One domain's images, if they all lie in `<class>/<file>`."""
    if set(map(len, images := pictures_among(files, as_arrays))) != {2}:
        return None
    check_classes({ONE_DOMAIN: images}, {ONE_DOMAIN: Levels(0, 0)}, root)
    entries = [Entry(ONE_DOMAIN, parts[0], "/".join(parts)) for parts in images]
    return Listing(root, entries, _unsupported(files, images)).raw()
