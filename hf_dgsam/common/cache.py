"""The cache: what it holds, its cap, and clearing it."""

import atexit
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ..errors import require

DEFAULT_LIMIT_GB = 20.0


class Section(NamedTuple):
    folder: str
    content: str
    is_for_recipes: bool = False
    """Whether saved recipes name its entries, which then cannot be made again."""


SECTIONS = {
    "features": Section("features-v2", "Features for probes"),
    "checked": Section("checked-v4", "Checks of image files"),
    "converted": Section("converted-v2", "RGB copies of unusual images"),
    "unpacked": Section("unpacked", "Unpacked archives"),
    "written": Section("written", "Receipts, by which a command may replace its own output"),
    "fit-data": Section("fit-data", "Data sets that earlier releases' fits were given as objects", True),
    "demo": Section("demo", "The demo's model", True),
}
OUTDATED = ("features-v1", "checked-v1", "checked-v2", "checked-v3", "converted-v1")
IN_USE, NEEDS = "in-use", ".needs"


class Entry(NamedTuple):
    path: Path
    size: int
    last_used: float
    is_in_use: bool
    is_for_recipes: bool


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hf_dgsam"
    return Path(os.environ.get("HF_DGSAM_CACHE") or base).absolute()


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("HF_DGSAM_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    require(re.fullmatch(r"\d+(\.\d*)?", text), f"HF_DGSAM_CACHE_GB must be a number such as 20, not {text!r}.")
    return round(float(text) * 10**9)


@cache
def _own_claims(root: Path, process: int) -> tuple[Path, set[str]]:
    """The file that lists the entries which this process uses. It counts for as long as its lock is held."""
    path = root / IN_USE / uuid.uuid4().hex
    lock = FileLock(path.with_suffix(".lock"), thread_local=False)
    with suppress(OSError):  # a cache that cannot be written is reported where something is stored
        lock.acquire()
        atexit.register(lock.release)
    return path, set()


def use_entry(section: str, name: str) -> Path:
    """The path of a file or folder in the cache, which is marked as just used, and is kept while this process lives."""
    root, key = cache_folder(), f"{SECTIONS[section].folder}/{name}"
    claims, claimed = _own_claims(root, os.getpid())
    with suppress(OSError):
        if key not in claimed:
            claimed.add(key)
            claims.parent.mkdir(parents=True, exist_ok=True)
            claims.write_text("\n".join(claimed), encoding="utf-8")
        os.utime(root / key)
    return root / key


def _claimed(root: Path) -> Iterator[str]:
    for path in (root / IN_USE).glob("*.lock"):
        try:
            with FileLock(path, timeout=0):
                path.with_suffix("").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        except Timeout:
            with suppress(OSError):
                yield from path.with_suffix("").read_text(encoding="utf-8").splitlines()


def list_entries() -> list[Entry]:
    """The least recently used first. Nothing else in the folder is ours."""
    root = cache_folder()
    in_use = set(_claimed(root))
    needed = {line for path in root.glob(f"*/*{NEEDS}") for line in path.read_text(encoding="utf-8").splitlines()}
    for_recipes = {each.folder for each in SECTIONS.values() if each.is_for_recipes}
    entries = []
    for folder in (*(each.folder for each in SECTIONS.values()), *OUTDATED):
        for path in (root / folder).glob("[!.]*"):
            with suppress(OSError):  # another process may be removing it
                files = path.rglob("*") if path.is_dir() else [path]
                size = sum(each.stat().st_size for each in files if each.is_file())
                key = f"{folder}/{path.name}"
                is_needed = folder in for_recipes or key in needed
                entries.append(Entry(path, size, path.stat().st_mtime, key in in_use, is_needed))
    return sorted(entries, key=lambda each: each.last_used)


def remove_entry(entry: Entry) -> None:
    """A folder first loses its name, so that a kill leaves no part of it to be taken for the whole."""
    with suppress(OSError):
        doomed = entry.path.rename(entry.path.with_name(f"removed-{uuid.uuid4().hex}"))
        shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()


def keep_within_limit() -> None:
    """Called after the cache has grown. What is in use, or is named by recipes, stays even above the limit."""
    entries = list_entries()
    excess = sum(each.size for each in entries) - size_limit()
    for entry in entries:
        if excess > 0 and not (entry.is_in_use or entry.is_for_recipes):
            remove_entry(entry)
            excess -= entry.size
