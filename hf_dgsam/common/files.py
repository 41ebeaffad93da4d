"""Reading and writing small files so that a kill never leaves half of one."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError

from ..errors import SaveError, UsageError, require
from .types import Json


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Write strict JSON: a number that is not finite becomes null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_text(path, json.dumps(finite, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path, cure: str, keys: Iterable[str] = (), newest_format: int | None = None) -> Json:
    """A file that we wrote. If it is damaged or lacks one of the `keys`, the error gives the `cure`."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. {cure}") from error
    require(isinstance(record, dict), f"{path} is damaged. {cure}")
    if newest_format is not None:
        require("format_version" in record, f"{path} is damaged, or was not written by hf-dgsam. {cure}")
        version = record["format_version"]
        require(
            isinstance(version, int) and 1 <= version <= newest_format,
            f"{path} has format version {version}, but this release reads up to {newest_format}. Upgrade hf-dgsam.",
        )
    require(record.keys() >= set(keys), f"{path} is incomplete. {cure}")
    return record


def without_local_paths(value: object) -> Any:
    """Cut every path that would show the layout of this machine down to its last part."""
    if isinstance(value, dict):
        return {key: without_local_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_local_paths(item) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and re.match(r"[/\\]|~[/\\]|\.\.[/\\]|[A-Za-z]:[/\\]", value):
        return PureWindowsPath(value).name or value
    return value


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def explaining_failed_writes(folder: Path) -> Iterator[None]:
    """torch and safetensors report a failed write in errors of their own, which name neither file nor cause."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise write_failure(folder, error) from error


def write_failure(folder: Path, error: Exception) -> SaveError:
    free = shutil.disk_usage(next(each for each in (folder, *folder.absolute().parents) if each.exists())).free
    cause = str(error).partition("\n")[0]
    return SaveError(
        f"Could not write to {folder}, whose disk has {free / 2**20:,.0f} MiB free ({cause}). "
        "If the disk is full, make room. Earlier checkpoints are intact."
    )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
