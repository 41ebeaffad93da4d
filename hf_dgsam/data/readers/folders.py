"""Reading folders laid out as `<domain>/<class>/<file>`."""

import filecmp
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ...common.names import match_name
from ...errors import UsageError, first_few, require
from ...modalities.pixels.arrays import ARRAY_SUFFIXES, is_array_name
from ...modalities.pixels.images import EXTENSIONS, is_image_name, require_no_scans
from ...modalities.recordings import AUDIO_SUFFIXES, is_audio_name
from ..tables.columns import ONE_DOMAIN
from ..tables.raw import FOLDER_GROUP, GIVEN_SPLIT, RawData, dataset_from
from . import layout
from .layout import ADVICE, Levels, Parts, is_split_name, split_key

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


def skips(files: Iterable[Parts], reason: str) -> list[dict[str, str]]:
    """For `RawData.excluded`."""
    return [{"path": "/".join(parts), "reason": reason} for parts in files]


class Listing:
    """A folder's images, the domain and class of each once a layout is read, and the files that are left out."""

    def __init__(self, root: Path, files: list[Parts], as_arrays: bool | None = None) -> None:
        self.root, self.images = root, pictures_among(files, as_arrays)
        require_no_scans(() if self.images else (parts[-1] for parts in files), root)
        read = set(self.images)
        others = [parts for parts in files if parts not in read and suffix_of(parts[-1]) not in SIDECARS]
        self.excluded = skips(others, "not a supported kind of image")
        self.entries: list[Entry] = []
        self._levels = "class"

    def exclude(self, path: str, reason: str) -> None:
        self.excluded.append({"path": path, "reason": reason})

    def unlabelled(self) -> RawData:
        """Every image, whatever the layout, with no domain or label."""
        found = first_few([entry["path"] for entry in self.excluded], 3) or "nothing"
        require(self.images, f"{self.root} holds no images in a supported format, but {found}.")
        return self._as_raw(["/".join(parts) for parts in self.images], {})

    def labelled(self) -> RawData:
        domains, labels, paths, groups, splits = zip(*self.entries, strict=True)
        columns: dict[str, Sequence[str]] = {"label": labels, "domain": domains}
        columns |= {FOLDER_GROUP: [own or path for own, path in zip(groups, paths, strict=True)]} if any(groups) else {}
        raw = self._as_raw(paths, columns | ({GIVEN_SPLIT: splits} if any(splits) else {}))
        raw.reasons.append(f"The folders are read as {self._levels}, so the task is classification.")
        if self._levels == "class":
            raw.reasons.append("No folder names a site, so all rows are one site.")
        return raw

    def _as_raw(self, paths: Sequence[str], columns: Mapping[str, Sequence[str]]) -> RawData:
        dataset = dataset_from(pa.table({"audio" if is_audio_name(paths[0]) else "image": paths, **columns}))
        return RawData(dataset, str(self.root), paths.__getitem__, self.root, self.excluded, from_folders=True)

    def read_classes(self) -> None:
        """For one domain's images, which all lie in `<class>/<file>`."""
        layout.check_classes({ONE_DOMAIN: self.images}, {ONE_DOMAIN: Levels(0, 0)}, self.root)
        self.entries = [Entry(ONE_DOMAIN, parts[0], "/".join(parts)) for parts in self.images]

    def read_layout(self, named: str | None, split: str | None = None) -> None:
        """By the layout that the user has `named`, or else by a guess."""
        root, suffixes = self.root, ", ".join(sorted({*EXTENSIONS, *ARRAY_SUFFIXES, *AUDIO_SUFFIXES}))
        require(self.images, f"{root} holds no images or recordings ({suffixes}). {ADVICE}")
        given = None if named is None else layout.parse_layout(named)
        domain_level = given.domain if given else layout.find_domain_level(self.images, root)
        deep = self._deep_enough(self.images, given.depth if given else domain_level + 2)
        depth = f"as deep as the layout {named}" if given else "two folders deep"
        require(2 * len(deep) >= len(self.images), f"Most images in {root} are not {depth}. {ADVICE}")
        by_domain: dict[str, list[Parts]] = defaultdict(list)
        for parts in deep:
            by_domain[parts[domain_level]].append(parts)

        levels = dict.fromkeys(by_domain, given) if given else layout.find_class_levels(by_domain, domain_level)
        self._levels = " and ".join(dict.fromkeys(map(str, levels.values())))
        if not given:
            if self._levels != "domain/class":
                logger.info("Reading %s as %s. If that is wrong, set layout.", root, self._levels)
            layout.check_classes(by_domain, levels, root)
        split = split and _match_split(split, by_domain, levels, root)
        for domain, group in by_domain.items():
            own = levels[domain]
            group = self._deep_enough(group, own.depth)
            if own.split is not None:
                chosen = [parts for parts in group if split_key(parts[own.split]) == split]
                group = chosen if split else list(self._without_copies(group, own.split, own.label))
            group.sort(key=itemgetter(own.label))
            self.entries += _entries(domain, group, own, has_splits=not split)
        if split:
            layout.warn_of_emptied_domains(split, sorted(by_domain.keys() - {entry.domain for entry in self.entries}))

    def _deep_enough(self, images: list[Parts], folders: int) -> list[Parts]:
        self.excluded += skips((parts for parts in images if len(parts) <= folders), "not inside a class folder")
        return [parts for parts in images if len(parts) > folders]

    def _without_copies(self, group: list[Parts], level: int, class_level: int) -> Iterator[Parts]:
        """The files, less those that are copies of one in a split folder called `full`."""

        def key(parts: Parts) -> tuple[str, int]:
            path = self.root.joinpath(*parts)
            return parts[class_level], path.stat().st_size if path.exists() else -1

        full: dict[tuple[str, int], list[Path]] = defaultdict(list)
        for parts in group:
            if parts[level].lower() == "full":
                full[key(parts)].append(self.root.joinpath(*parts))
        for parts in group:
            twins = full.get(key(parts), []) if full and parts[level].lower() != "full" else []
            if any(twin.exists() and filecmp.cmp(twin, self.root.joinpath(*parts), shallow=False) for twin in twins):
                self.exclude("/".join(parts), "a copy of a file in the folder 'full'")
            else:
                yield parts


def _match_split(split: str, by_domain: Mapping[str, list[Parts]], levels: Mapping[str, Levels], root: Path) -> str:
    names: set[str] = set()
    for domain, group in by_domain.items():
        if (level := levels[domain].split) is None:
            raise UsageError(f"split is set, but {root}/{domain} has no split folders. Leave it out, or set layout.")
        names |= {split_key(parts[level]) for parts in group if len(parts) > level + 1}
    return match_name(split_key(split), sorted(names), "split")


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
