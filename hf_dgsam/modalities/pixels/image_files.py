"""A column of paths as checked files: images, or arrays."""

import json
import logging
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm.auto import tqdm

from ...common.cache import use_entry
from ...common.files import write_json
from ...common.names import find_name
from ...common.types import Row
from ...data.tables.columns import arrow_column, holds_strings, undecoded
from ...data.tables.provenance import read_provenance
from ...data.tables.raw import RawData, ReadingOptions
from ...errors import UsageError, first_few, require
from ..base import StoredInputs
from .arrays import check_array, common_channel_axis, needs_array_reading
from .images import read_image
from .verify import Verdict, check_key, content_digest, known_verdicts, values_digest, verify_images

logger = logging.getLogger(__name__)

FILES_TO_JUDGE_BY = 9
AS_ARRAYS = " as arrays"
SAMPLE_ROWS, NARROW_RANGE = 200, 0.25
MOST_UNCHECKED_FILES = 50_000
"""Files that `check_images` has not read are read here to compare them, but only up to this many."""


def holds_files(raw: RawData, column: str, is_wanted: Callable[[str], bool]) -> bool:
    """Whether most of the column's first values are such names."""
    if not holds_strings(raw.dataset, column):
        return False
    sample = [value.strip() for value in raw.dataset.data.column(column)[:SAMPLE_ROWS].to_pylist() if value]
    return 2 * sum(map(is_wanted, sample)) > len(sample)


def column_of_files(
    raw: RawData, candidates: list[str], name: str, feature: type, is_wanted: Callable[[str], bool], kind: str
) -> str | None:
    """Of those that have this `feature` or such names of files: the one called `name`, or the only one."""
    features = raw.dataset.features
    found = [each for each in candidates if isinstance(features[each], feature) or holds_files(raw, each, is_wanted)]
    named = find_name(name, found)
    require(named or len(found) <= 1, f"{raw.origin} has several {kind}, {found}. Set {name}_column.")
    return named or next(iter(found), None)


def absolute_paths(raw: RawData, paths: list[str]) -> list[str]:
    folder = os.path.abspath(raw.folder or ".")
    return [os.path.join(folder, path) for path in paths]


def stored_cells(dataset: datasets.Dataset, column: str) -> Iterator[Row]:
    """With each file as its `bytes` or its `path`."""
    return (cell for batch in undecoded(dataset.select_columns([column])).iter(256) for cell in batch[column])


def read_files(raw: RawData, paths: list[str], options: ReadingOptions) -> StoredInputs:
    files = absolute_paths(raw, paths)
    sample = files[:: 1 + len(files) // FILES_TO_JUDGE_BY]
    as_arrays = (
        2 * sum(map(needs_array_reading, sample)) > len(sample) if options.as_arrays is None else options.as_arrays
    )
    source, check = (raw.origin + AS_ARRAYS, check_array) if as_arrays else (raw.origin, None)
    verdicts = verify_images(files, source, raw.allows_truncated, check) if options.check_images else []
    readable = accept_verdicts(raw, paths, verdicts, options, "images")
    if options.as_arrays is None and not (raw.trained and raw.trained.inputs):
        _require_like_ranges(raw, paths, verdicts)
    if not as_arrays:
        files = [each.converted or file for file, each in zip(files, verdicts, strict=False)] or files
        cells = pa.StructArray.from_arrays([pa.nulls(len(files), pa.binary()), pa.array(files)], ["bytes", "path"])
        return StoredInputs("image", (cells, datasets.Image(mode="RGB")), paths, readable)
    checked = verdicts or [check_array(files[0])]
    shapes = {row: tuple(each.shape) for row, each in enumerate(checked) if not each.problem}
    require(shapes, f"Cannot read {files[0]}: {checked[0].problem}.")
    axis = common_channel_axis(raw, shapes, options.channel_axis)
    facts = {"channel_axis": axis, "checked": check_key(source)}
    return StoredInputs("array", (pa.array(files), datasets.Value("string")), paths, readable, facts)


def _require_like_ranges(raw: RawData, paths: list[str], verdicts: list[Verdict]) -> None:
    """Stretching each image by itself would make a dim one and a bright one the same."""
    deep = sorted((each.stretched[1] - each.stretched[0], row) for row, each in enumerate(verdicts) if each.stretched)
    if len(deep) > 1:
        ends, (width, row) = np.array([verdicts[row].stretched for _, row in deep]), deep[len(deep) // 10]
        require(
            width >= NARROW_RANGE * np.ptp(ends),
            f"The images in {raw.origin} have more than 8 bits, and differ in their levels: {paths[row]} spans "
            f"{' to '.join(f'{end:g}' for end in verdicts[row].stretched)}, and all of them {ends.min():g} to "
            f"{ends.max():g}. Set as_arrays to true to keep one scale for all, or to false to stretch each by itself.",
        )


def image_paths(raw: RawData, column: str) -> list[str] | None:
    """None if the images are stored inside the data set."""
    if isinstance(raw.dataset.features[column], datasets.Image):
        stored = raw.dataset.data.column(column)
        if pc.struct_field(stored, "bytes").null_count < len(stored):
            return None
        written = arrow_column(raw.dataset, column, "path").to_pylist()
    else:
        written = arrow_column(raw.dataset, column).to_pylist()
    for row, path in enumerate(written):
        if not isinstance(path, str) or not path.strip():
            raise UsageError(f"{raw.where(row)}: {column!r} holds no path. Fill it in, or remove the row.")
    if raw.subfolders is not None:
        written = [
            posixpath.normpath(posixpath.join(start, path.strip()))
            for start, path in zip(raw.subfolders, written, strict=True)
        ]
    return [path if "\\" not in path and path == path.strip() else _tidied_path(raw, path) for path in written]


def _tidied_path(raw: RawData, path: str) -> str:
    return path if os.path.exists(os.path.join(raw.folder or "", path)) else path.strip().replace("\\", "/")


def accept_verdicts(
    raw: RawData, paths: list[str], verdicts: list[Verdict], options: ReadingOptions, kind: str
) -> np.ndarray:
    """Which rows are readable. The others are refused or recorded."""
    bad = [row for row, verdict in enumerate(verdicts) if verdict.problem]
    if bad and (not options.skip_unreadable or len(bad) == len(paths)):
        places = {row: "" if raw.locate(row) == paths[row] else f"{raw.locate(row)}: " for row in bad}
        listed = first_few([f"{places[row]}{paths[row]} ({verdicts[row].problem})" for row in bad])
        cure = "set skip_unreadable to leave them out" if len(bad) < len(paths) else "set data_dir to where paths start"
        raise UsageError(f"{len(bad)} of the {kind} in {raw.origin} cannot be read: {listed}. Repair them, or {cure}.")
    raw.excluded += [{"path": paths[row], "reason": f"unreadable: {verdicts[row].problem}"} for row in bad]
    for remark in dict.fromkeys(verdict.remark for verdict in verdicts if verdict.remark):
        concerned = [path for path, verdict in zip(paths, verdicts, strict=True) if verdict.remark == remark]
        logger.warning("%s: %s.", remark, first_few(concerned, 5))
    return np.array([not each.problem for each in verdicts] or [True] * len(raw.dataset))


def readable_stored_images(raw: RawData, column: str) -> np.ndarray:
    readable = np.ones(len(raw.dataset), dtype=bool)
    for row, cell in enumerate(stored_cells(raw.dataset, column)):
        try:
            read_image(cell, raw.allows_truncated)
        except Exception as error:  # decoders raise anything from SyntaxError to struct.error
            readable[row] = False
            raw.excluded.append({"path": (cell or {}).get("path") or raw.locate(row), "reason": f"unreadable: {error}"})
    require(readable.any(), f"None of the images in {raw.origin} can be read.")
    return readable


def file_digests(dataset: datasets.Dataset, files: pa.Array, decoded: bool = False) -> pa.Array | None:
    """Of the bytes or, for files that were checked, of the decoded values."""
    paths = files.dictionary_encode()
    verdicts = known_verdicts(read_provenance(dataset).get("checked", ""))
    digests = {
        verdict.converted or path: verdict.values if decoded else verdict.digest for path, verdict in verdicts.items()
    }
    distinct = paths.dictionary.to_pylist()
    unknown_files = [path for path in distinct if path not in digests]
    if len(unknown_files) > MOST_UNCHECKED_FILES:
        return None
    digests |= {
        path: content_digest(Path(path).read_bytes()) if os.path.isfile(path) else path for path in unknown_files
    }
    return pa.array([digests[path] for path in distinct], pa.string()).take(paths.indices)


def stored_pixel_digests(dataset: datasets.Dataset, byte_digests: pa.Array) -> pa.Array:
    """Of the images inside a data set. They are decoded once, and then known by the digests of their bytes."""
    keys = byte_digests.to_pylist()
    if len(keys) > MOST_UNCHECKED_FILES:
        return byte_digests
    cache = use_entry("checked", f"pixels-{content_digest(json.dumps(keys).encode())}.json")
    with suppress(OSError, ValueError, TypeError):
        if len(known := pa.array(json.loads(cache.read_bytes()), pa.string())) == len(keys):
            return known
    cells = stored_cells(dataset, "image")
    for row, cell in enumerate(tqdm(cells, "Comparing images", len(keys), leave=False, disable=None, delay=1)):
        with suppress(Exception):  # decoders raise anything; the row is named when it is read
            keys[row] = values_digest(np.asarray(read_image(cell, allow_truncated=True)))
    with suppress(OSError):
        write_json(cache, keys)
    return pa.array(keys, pa.string())
