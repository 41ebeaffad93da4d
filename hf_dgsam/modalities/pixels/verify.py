"""Decoding every image file once, before training, and remembering the verdicts."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ...common.cache import keep_within_limit, use_entry
from ...common.files import explaining_failed_writes, replacing, write_text
from ...common.types import Row
from ...errors import SaveError
from .images import CUT_SHORT, REMARK, STRETCHED, file_bytes, open_image, stock_decoding_is_right, to_rgb

logger = logging.getLogger(__name__)

CHUNK = 2048


class Verdict(NamedTuple):
    size: int = 0
    modified: int = 0
    digest: str = ""
    problem: str = ""
    converted: str = ""
    """A plain RGB copy in the cache, made where stock decoding would give wrong pixels to a user's own transform."""
    remark: str = ""
    was_truncated: bool = False
    shape: Sequence[int] = ()
    """Of an array."""
    values: str = ""
    """A digest of what it decodes to."""
    converted_size: int = 0
    stretched: Sequence[float] = ()
    """The range of an image of more than 8 bits."""


def file_check(examine: Callable[[Any], Verdict]) -> Callable[[str | Row], Verdict]:
    """For a path, or a cell that holds a file. The verdict gets the file's size and time, or what went wrong."""

    def check(cell: str | Row) -> Verdict:
        try:
            if not isinstance(cell, str):
                return examine(cell)
            if not os.path.isfile(cell):
                raise FileNotFoundError
            status = os.stat(cell)
            return examine(cell)._replace(size=status.st_size, modified=status.st_mtime_ns)
        except FileNotFoundError:
            return Verdict(problem="the file is missing")
        except SaveError:
            raise
        except Exception as error:  # decoders raise anything from SyntaxError to struct.error
            return Verdict(problem=getattr(error, "strerror", None) or str(error))

    return check


def check_key(source: str) -> str:
    return hashlib.sha256(os.fsencode(os.path.abspath(source))).hexdigest()[:24]


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def values_digest(values: np.ndarray) -> str:
    return content_digest(repr(values.shape).encode() + values.tobytes())


def _cache_file(key: str) -> Path:
    return use_entry("checked", f"{key}.json")


def known_verdicts(key: str) -> dict[str, Verdict]:
    try:
        return {path: Verdict(*entry) for path, entry in json.loads(_cache_file(key).read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def verify_images(
    paths: list[str], source: str, allow_truncated: bool, check: Callable[[str], Verdict] | None = None
) -> list[Verdict]:
    """A verdict for each path. Files whose size and modification time are known are not read again."""
    cache, known = _cache_file(check_key(source)), known_verdicts(check_key(source))
    copies = use_entry("converted", check_key(source))
    check = check or file_check(lambda path: _check(path, copies))
    verdicts = {path: known[path] for path in paths if path in known and _is_current(path, known[path])}
    unchecked = [path for path in dict.fromkeys(paths) if path not in verdicts]
    if unchecked:
        progress = tqdm(total=len(unchecked), desc="Checking files", unit="file", leave=False, disable=None, delay=1)
        try:
            with progress, ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
                for start in range(0, len(unchecked), CHUNK):
                    chunk = unchecked[start : start + CHUNK]
                    verdicts.update(zip(chunk, pool.map(check, chunk), strict=True))
                    progress.update(len(chunk))
        finally:
            _remember(cache, verdicts)
        keep_within_limit()
    cut_short = Verdict(problem="image file is truncated")
    return [cut_short if verdicts[path].was_truncated and not allow_truncated else verdicts[path] for path in paths]


def _remember(cache: Path, verdicts: dict[str, Verdict]) -> None:
    try:
        write_text(cache, json.dumps({path: verdict for path, verdict in verdicts.items() if not verdict.problem}))
    except OSError as error:
        logger.warning(
            "The images will be checked again next time (%s). Set HF_DGSAM_CACHE to a writable folder.", error
        )


def _is_current(path: str, verdict: Verdict) -> bool:
    try:
        status, copy_size = os.stat(path), os.path.getsize(verdict.converted) if verdict.converted else 0
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns, copy_size) == (verdict.size, verdict.modified, verdict.converted_size)


def _check(path: str, copies: Path) -> Verdict:
    image = open_image(content := file_bytes(path), allow_truncated=True)
    remark, stretched = image.info.get(REMARK, ""), image.info.get(STRETCHED)
    needs_copy, plain = not stock_decoding_is_right(image), to_rgb(image)
    verdict = Verdict(
        digest=content_digest(content),
        remark=remark,
        was_truncated=remark == CUT_SHORT,
        values=values_digest(np.asarray(plain)),
        stretched=stretched or image.info.get(STRETCHED, ()),
    )
    if not needs_copy:
        return verdict
    copy = copies / f"{verdict.digest}.png"
    plain.info.clear()
    with explaining_failed_writes(copies), replacing(copy) as temporary:
        plain.save(temporary, format="PNG", compress_level=1)
    return verdict._replace(converted=str(copy), converted_size=copy.stat().st_size)
