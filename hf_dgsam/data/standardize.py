"""Giving any source the same shape: `image` or `text`, `label`, `domain`, and whatever else it had."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..common.compat import with_feature
from ..common.names import find_name
from ..errors import UsageError, first_few, require
from .array_files import check_array
from .arrays import is_array_name
from .boxes import encode_objects, find_objects_column, require_boxes_inside
from .categories import encode_domains, encode_labels, read_values
from .columns import arrow_column
from .image_files import FILES_TO_JUDGE_BY, image_paths, read_files, readable_stored_images
from .images import OurImage, is_image_name
from .multi_label import encode_label_sets, join_flag_columns
from .provenance import with_provenance
from .raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from .verify import check_key

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 200


def standardize(raw: RawData, names: ColumnNames, options: ReadingOptions) -> datasets.Dataset:
    require(len(raw.dataset), f"{raw.origin} has no rows.")
    raw.dataset = raw.dataset.with_format(None)
    if names.flag_columns:
        names = replace(names, label=join_flag_columns(raw, names.flag_columns))
    encoded: dict[str, tuple[pa.Array, Any]] = {}
    facts: dict[str, Any] = {"checked": check_key(raw.origin)}
    if options.task == "detection":
        objects, names = find_objects_column(raw, names), replace(names, label=None)
    arrays = None if names.image or options.as_arrays is False else _array_column(raw)
    found = _find_columns(
        raw, replace(names, image=arrays) if arrays and (options.as_arrays or arrays == "array") else names
    )
    if arrays and arrays not in found.values() and (used := found.get("image") or found.get("text")):
        logger.warning("The input is the column %r. To use the arrays in %r, set as_arrays.", used, arrays)
    if options.task == "detection" and objects is not None:
        require("image" in found, f"{raw.origin} has no column of images to go with its boxes. Set image_column.")
        found["objects"], encoded["objects"] = objects, encode_objects(raw, objects, options)
    if "domain" in found:
        encoded["domain"] = encode_domains(raw, found["domain"], options.merge_names)
    is_multi_label = "label" in found and options.task == "multi_label"
    if is_multi_label:
        encoded["label"] = encode_label_sets(raw, found["label"], options.merge_names)
    elif "label" in found and _holds_single_labels(raw, found["label"], names.optional):
        encoded["label"] = encode_labels(raw, found["label"], options)
    if "text" in found and "image" not in found:
        read_values(raw, found["text"])  # refuses blank text
    readable = None
    column = found.get("image") or (None if "text" in found else arrays)
    if column is not None and (paths := image_paths(raw, column)) is not None:
        if "label" in encoded:
            _require_one_label_per_image(raw, paths, encoded["label"][0])
        if "objects" in encoded:
            _require_one_row_per_image(raw, paths)
        kind, encoded_files, readable, facts = read_files(raw, paths, options)
        encoded[kind] = encoded_files
        found |= {kind: found.pop("image")} if "image" in found else {}
        if column in found.values():  # a column of arrays that nobody named stays, for a user's own transform
            encoded["path"] = (pa.array(paths), datasets.Value("string"))
    elif options.as_arrays:
        require(
            "array" in raw.dataset.column_names,
            f"as_arrays is set, but {raw.origin} holds no paths of files. Set image_column.",
        )
        facts["channel_axis"] = options.channel_axis
    elif "image" in found and options.skip_unreadable:
        readable = readable_stored_images(raw, found["image"])
    is_relocated = options.data_dir is None or encoded.keys() & {"path", "array"} or raw.allows_truncated
    require(is_relocated, f"data_dir is set, but {raw.origin} holds no image paths to start there. Leave it out.")

    dataset = _assemble(raw.dataset, found, encoded)
    if readable is not None and not readable.all():
        dataset = dataset.select(np.flatnonzero(readable), keep_in_memory=True)
    if raw.excluded:
        examples = first_few([f"{entry['path']} ({entry['reason']})" for entry in raw.excluded], 5)
        logger.warning("Skipped %d files in %s: %s.", len(raw.excluded), raw.origin, examples)
    if isinstance(dataset.features.get("image"), datasets.Image):
        dataset = with_feature(dataset, "image", OurImage(mode="RGB", decode=dataset.features["image"].decode))
    if "objects" in encoded:
        require_boxes_inside(raw, dataset, np.arange(len(dataset)) if readable is None else np.flatnonzero(readable))
    facts |= {"excluded": raw.excluded, "allows_truncated": raw.allows_truncated, "multi_label": is_multi_label}
    facts["detection"] = "objects" in encoded
    return with_provenance(dataset, domain_column=names.domain, is_held_out=False, held_out=[], warnings=[], **facts)


def _holds_single_labels(raw: RawData, column: str, optional: bool) -> bool:
    """Labels that are not needed, and are partly blank, stay as they were written."""
    if pa.types.is_nested(raw.dataset.data.schema.field(column).type):
        return False
    return not optional or all(
        each is not None and str(each).strip() for each in arrow_column(raw.dataset, column).unique().to_pylist()
    )


def _find_columns(raw: RawData, names: ColumnNames) -> dict[str, str]:
    present = raw.dataset.column_names
    found = {}
    for role in ("domain", "label", "text", "image"):
        if (given := getattr(names, role)) is None:
            continue
        if (column := find_name(given, present)) is not None:
            found[role] = column
        elif not (names.optional and role in ("domain", "label")):
            boxes = " For boxes, set task to detection." * (role == "label" and "objects" in present)
            raise UsageError(
                f"{raw.origin} has no column {given!r}, only {present}. Set {role}_column to the right one.{boxes}"
            )
    require(len(set(found.values())) == len(found), f"One column cannot play two roles: {found}. Name another.")

    rest = [column for column in present if column not in found.values()]
    if "image" not in found and "text" not in found:
        images = [column for column in rest if _holds_images(raw.dataset, column)]
        named = find_name("image", images)
        require(named or len(images) <= 1, f"{raw.origin} has several image columns, {images}. Set image_column.")
        if images:
            found["image"] = named or images[0]
        elif text := find_name("text", rest):
            found["text"] = text
    return found


def _holds_images(dataset: datasets.Dataset, column: str) -> bool:
    return isinstance(dataset.features[column], datasets.Image) or bool(_file_names(dataset, column, is_image_name))


def _file_names(dataset: datasets.Dataset, column: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """Some of the column's values, if most are such names."""
    if getattr(dataset.features[column], "dtype", None) not in ("string", "large_string"):
        return []
    sample = [value.strip() for value in dataset.data.column(column)[:SAMPLE_ROWS].to_pylist() if value]
    return sample if 2 * sum(map(is_wanted, sample)) > len(sample) else []


def _array_column(raw: RawData) -> str | None:
    """The one column of .npy or .npz files, if they hold images. Any others are for the user's own code."""
    columns = [column for column in raw.dataset.column_names if _file_names(raw.dataset, column, is_array_name)]
    column = find_name("array", columns) or (columns[0] if len(columns) == 1 else None)
    if column is None or not all(value and value.strip() for value in arrow_column(raw.dataset, column).to_pylist()):
        return None
    paths = (image_paths(raw, column) or [])[:FILES_TO_JUDGE_BY]
    problems = [check_array(os.path.join(raw.folder or "", path)).problem for path in paths]
    if all(problems):
        logger.warning("%r is left as it is, since %s cannot be read as an image: %s.", column, paths[0], problems[0])
    return None if all(problems) else column


def _require_one_label_per_image(raw: RawData, paths: list[str], labels: pa.Array) -> None:
    first: dict[str, int] = {}
    values = labels.to_pylist()
    for row, path in enumerate(paths):
        earlier = first.setdefault(os.path.normpath(path), row)
        if values[earlier] != values[row]:
            raise UsageError(
                f"{raw.where(row)}: {path} has another label in {raw.locate(earlier)}. Keep the right row only."
            )


def _require_one_row_per_image(raw: RawData, paths: list[str]) -> None:
    first: dict[str, int] = {}
    for row, path in enumerate(paths):
        if (earlier := first.setdefault(os.path.normpath(path), row)) != row:
            raise UsageError(
                f"{raw.where(row)}: {path} is also in {raw.locate(earlier)}. Put all its boxes in one row."
            )


def _assemble(
    dataset: datasets.Dataset, found: dict[str, str], encoded: dict[str, tuple[pa.Array, Any]]
) -> datasets.Dataset:
    """Put each column under its standard name. Another column of that name gets the suffix `_original`."""
    replaced = [found[role] for role in encoded if role in found]
    renames = {column: role for role, column in found.items() if role not in encoded and column != role}
    for column in dataset.column_names:
        if column in (*found, *encoded) and column not in found.values():
            renames[column] = f"{column}_original"
    added = datasets.Dataset(
        pa.table({role: array for role, (array, _) in encoded.items()}),
        info=datasets.DatasetInfo(
            features=datasets.Features({role: feature for role, (_, feature) in encoded.items()})
        ),
        fingerprint=new_fingerprint(),
    )
    if len(replaced) == dataset.num_columns:
        return added
    kept = dataset.remove_columns(replaced).rename_columns(renames)
    return datasets.concatenate_datasets([kept, added], axis=1) if encoded else kept
