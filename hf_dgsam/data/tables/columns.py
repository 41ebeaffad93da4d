"""Reading whole columns quickly, without decoding an image or running a transform."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets.features.features import FeatureType
from PIL import Image

from ...common.compat import selected_rows
from ...common.names import match_name
from ...common.randomness import forked_random
from ...common.types import Row
from ...errors import UsageError, require
from .provenance import read_provenance
from .rows import Rows

ONE_DOMAIN = "all"


@dataclass(frozen=True)
class Domains:
    """The domains that have rows, in order, and each row's place in that list."""

    names: list[str]
    ids: np.ndarray

    def rows(self) -> dict[str, np.ndarray]:
        return dict(zip(self.names, group_rows(self.ids, len(self.names)), strict=True))

    def counts(self) -> dict[str, int]:
        return dict(zip(self.names, np.bincount(self.ids, minlength=len(self.names)).tolist(), strict=True))


def require_indexable(dataset: Rows) -> None:
    if isinstance(dataset, Mapping):
        raise UsageError(f"Expected one data set, but got several ({', '.join(map(str, dataset))}). Pick one.")
    streaming = isinstance(dataset, datasets.IterableDataset | torch.utils.data.IterableDataset)
    require(
        not streaming and hasattr(dataset, "__len__"),
        "A streaming data set cannot be sampled by domain, which needs access by row. Load it without streaming=True.",
    )


def arrow_column(dataset: datasets.Dataset, name: str, field: str | None = None) -> pa.Array:
    column = dataset.data.column(name)
    column = (column if field is None else pc.struct_field(column, field)).combine_chunks()
    rows = selected_rows(dataset)  # which `data` ignores
    return column if rows is None else column.take(rows)


def read_domains(dataset: Rows, column: str) -> Domains:
    """Names are in a `ClassLabel`'s order, and otherwise sorted."""
    require_indexable(dataset)
    if len(dataset) == 0:
        return Domains([], np.zeros(0, dtype=int))
    if isinstance(dataset, datasets.Dataset):
        if column not in dataset.column_names:
            if column == "domain":
                return _one_domain(dataset)
            if read_provenance(dataset).get("domain_column") == column:  # loading has renamed it
                column = "domain"
        _require_domain_column(column, dataset.column_names)
        values, class_names = arrow_column(dataset, column), getattr(dataset.features[column], "names", None)
    else:
        with forked_random():
            values = pa.array([_domain_of_row(dataset[index], column) for index in range(len(dataset))])
        class_names = None
    encoded = values if pa.types.is_dictionary(values.type) else values.dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    ids = encoded.indices.fill_null(len(distinct)).to_numpy()
    is_blank = [not str(value).strip() or value != value or bool(class_names and value < 0) for value in distinct]
    if len(rows := np.flatnonzero(np.array([*is_blank, True])[ids])):
        raise UsageError(f"Row {rows[0]} has no {column!r} ({len(rows)} rows in all). Fill it in, or remove the row.")
    order = sorted(np.flatnonzero(np.bincount(ids)), key=lambda index: distinct[index])
    places = np.zeros(len(distinct), dtype=np.int32)
    places[order] = np.arange(len(order))
    return Domains([class_names[distinct[i]] if class_names else str(distinct[i]) for i in order], places[ids])


def _one_domain(dataset: Rows) -> Domains:
    return Domains([ONE_DOMAIN], np.zeros(len(dataset), dtype=np.int32))


def _require_domain_column(column: str, present: Collection[str]) -> None:
    if column not in present:
        raise UsageError(
            f"The data has no column {column!r}, only {list(present)}. Set domain_column to the one that holds the "
            "domain."
        )


def _domain_of_row(row: Row, column: str) -> object:
    require(
        isinstance(row, Mapping), f"Each row must be a dictionary with a {column!r} entry, not a {type(row).__name__}."
    )
    _require_domain_column(column, row)
    return row[column].item() if hasattr(row[column], "item") else row[column]


def label_column_of(dataset: object) -> str | None:
    return next((name for name in ("label", "labels") if name in getattr(dataset, "column_names", ())), None)


def label_feature(dataset: datasets.Dataset) -> FeatureType | None:
    return dataset.features[column] if (column := label_column_of(dataset)) else None


def read_labels(dataset: datasets.Dataset) -> np.ndarray | None:
    """Each row's label, if that is a single number."""
    if (column := label_column_of(dataset)) is None:
        return None
    kind = dataset.data.schema.field(column).type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return arrow_column(dataset, column).to_numpy(zero_copy_only=False)
    return None


def named_values(dataset: datasets.Dataset, column: str, joined: bool = True) -> list[Any]:
    """A column with names in the place of class numbers. Several labels are `joined` as `a|b`."""
    values, feature = arrow_column(dataset, column).to_pylist(), dataset.features[column]
    if names := getattr(getattr(feature, "feature", None), "names", None):
        lists = [[names[number] for number in numbers or ()] for numbers in values]
        return list(map("|".join, lists)) if joined else lists
    names = getattr(feature, "names", None)
    return [None if value is None or value < 0 else names[value] for value in values] if names else values


def domains_or_one(dataset: Rows, column: str) -> Domains:
    """For scoring: rows with no domain column are one domain."""
    with forked_random():
        present = (
            dataset.column_names if isinstance(dataset, datasets.Dataset) else dataset[0] if len(dataset) else [column]
        )
    if column in present or "domain" in present or not isinstance(present, list | Mapping):
        return read_domains(dataset, column)
    return _one_domain(dataset)


def undecoded(dataset: datasets.Dataset) -> datasets.Dataset:
    """A view whose rows are plain values, with each image as its bytes or its path."""
    if dataset.format["type"] or dataset.format["columns"] != dataset.column_names:  # each view is a deep copy
        dataset = dataset.with_format(None)
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Image) and feature.decode:
            dataset = dataset.cast_column(name, datasets.Image(decode=False))
    return dataset


def group_rows(ids: np.ndarray, groups: int) -> list[np.ndarray]:
    """The row numbers of each id, in order."""
    return np.split(np.argsort(ids, kind="stable"), np.cumsum(np.bincount(ids, minlength=groups))[:-1])


def read_groups(dataset: Rows, column: str) -> Domains:
    """Of `worst_group_column`."""
    if isinstance(dataset, datasets.Dataset) and read_provenance(dataset).get("domain_column") != column:
        column = match_name(column, dataset.column_names, "worst_group_column")
    return read_domains(dataset, column)


def holds_strings(dataset: datasets.Dataset, column: str) -> bool:
    return getattr(dataset.features.get(column), "dtype", None) in ("string", "large_string")


def has_transform(dataset: Rows) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"


def first_row(dataset: Rows) -> Row:
    """The first row, with a blank image in the place of each stored one, so that nothing is decoded."""
    if isinstance(dataset, datasets.Dataset) and not has_transform(dataset):
        images = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
        return undecoded(dataset)[0] | dict.fromkeys(images, Image.new("RGB", (32, 32)))
    with forked_random():
        return dataset[0]
