"""The one way in which a command writes a file: check, write beside it, swap. A failure changes nothing."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import UsageError, require
from .cache import use_entry
from .files import file_digest, remove, write_text


def lock(path: Path, refusal: str) -> Callable[[], None]:
    """Keep other commands out, until the returned function is called or the process dies."""
    held = FileLock(path, timeout=1, thread_local=False)
    try:
        held.acquire()
    except Timeout:
        raise UsageError(refusal) from None

    def release() -> None:
        with suppress(OSError):  # Windows deletes no open file, and filelock does it there
            path.unlink()
        held.release()

    return release


def _key(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _digest(path: Path) -> str:
    if not path.is_dir():
        return file_digest(path)
    files = [(each.relative_to(path).as_posix(), file_digest(each)) for each in path.rglob("*") if each.is_file()]
    return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()[:32]


def _is_as_written(path: Path) -> bool:
    receipt = use_entry("written", _key(path))
    return path.exists() and receipt.is_file() and _digest(path) in receipt.read_text().split()


@contextmanager
def writing(
    path: Path, companions: Sequence[str] = (), *, replaces: Callable[[Path], bool] | None = _is_as_written
) -> Iterator[Path]:
    """Hold `path` against other commands, and yield a path to write in its place.

    Args:
        companions: The names of files or folders that may be written beside it. They are put in place first.
        replaces: Says whether an existing file may go: by default, if it is still as a command wrote it. With None,
            only what a killed command has left may.
    """

    def check() -> None:
        require(replaces or not os.path.lexists(path), f"{path} exists. Delete it, or choose another name.")
        for each in filter(os.path.lexists, [path, *map(path.with_name, companions)]):
            require(
                _is_as_written(each) or (replaces and replaces(each)),
                f"{each} exists, and is not as hf-dgsam wrote it. Delete it, or choose another name.",
            )

    require(path.name, f"{path} is a folder. Give the name of a file.")
    staging = next(each for each in path.absolute().parents if each.exists()) / f".hf_dgsam-{_key(path)}"
    release = lock(staging.with_suffix(".lock"), f"Another command is writing {path}. Wait, or choose another name.")
    try:
        check()
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        yield staging / path.name
        check()
        _swap(sorted(staging.iterdir(), key=lambda each: each.name == path.name), path.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        release()


def _swap(staged: list[Path], folder: Path) -> None:
    for new in staged:
        folder.mkdir(parents=True, exist_ok=True)
        old = folder / new.name
        # Before the move, and for both contents, so that a kill leaves nothing that the next run would refuse.
        with suppress(OSError):
            write_text(use_entry("written", _key(old)), " ".join(_digest(e) for e in (old, new) if e.exists()))
        remove([old] * old.is_dir())
        os.replace(new, old)
