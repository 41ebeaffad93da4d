"""Rows with any number of labels: as lists, as `a|b` cells, or as one 0/1 column for each label."""

import ast
import logging
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..common.names import find_name, match_name, natural_key
from ..errors import UsageError, require
from ..tables.categories import Values, encode_names, read_values
from ..tables.columns import arrow_column
from ..tables.raw import RawData, new_fingerprint

logger = logging.getLogger(__name__)

SEPARATOR = "|"
FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}


def join_flag_columns(raw: RawData, wanted: Sequence[str]) -> str:
    """Replace the columns by one of lists of their names, and return its name."""
    columns = [match_name(name, raw.dataset.column_names, "label_column") for name in wanted]
    require(len(set(columns)) == len(columns), "label_column names a column twice.")
    flags = []
    for column in columns:
        values = read_values(raw, column)
        for place, text in enumerate(values.texts):
            require(
                text.strip().lower() in FLAGS,
                f"{raw.where(values.first_row(place))}: {column!r} holds {text!r}, not 0 or 1. Correct it, "
                "or remove the row.",
            )
        flags.append(np.array([FLAGS[text.strip().lower()] for text in values.texts])[values.ids])
    table = raw.dataset.remove_columns(columns)
    name = next(each for each in ("label", "joined labels") if not find_name(each, table.column_names))
    feature = datasets.List(datasets.ClassLabel(names=columns))
    raw.dataset = table.add_column(
        name, _as_lists(np.stack(flags, axis=1)), new_fingerprint=new_fingerprint(), feature=feature
    )
    return name


def _as_lists(matrix: np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(matrix.sum(axis=1))]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, np.nonzero(matrix)[1])


def encode_label_sets(raw: RawData, column: str, merge: bool) -> tuple[pa.Array, datasets.List]:
    """A blank cell or an empty list is a row with no label."""
    cells = arrow_column(raw.dataset, column).to_pylist()
    feature = raw.dataset.features[column]
    names = getattr(getattr(feature, "feature", feature), "names", None)
    if names and hasattr(feature, "feature"):
        sets = [[names[number] for number in cell or ()] for cell in cells]
    elif _are_flag_vectors(cells):
        names = [str(place) for place in range(len(cells[0]))]
        sets = [[name for name, flag in zip(names, cell, strict=True) if flag] for cell in cells]
    else:
        sets, names = [_labels_in(names[cell] if names else cell, raw, row) for row, cell in enumerate(cells)], None
    places = {text: place for place, text in enumerate(dict.fromkeys([*(names or ()), *chain.from_iterable(sets)]))}
    if max(map(len, sets)) == 1 and (joined := [text for text in places if re.search("[,;]", text)]):
        logger.warning("%r is read as one label. If it is several, separate them with %s.", joined[0], SEPARATOR)
    ids = np.array([places[text] for text in chain.from_iterable(sets)], dtype=int)
    numbers, classes = encode_names(Values(list(places), ids, names is not None), "class", merge, natural_key)
    require(
        classes.num_classes > 1,
        f"{raw.origin} has fewer than two labels in {column!r}. Separate a row's labels with {SEPARATOR}.",
    )
    matrix = np.zeros((len(sets), classes.num_classes), dtype=bool)
    matrix[np.repeat(np.arange(len(sets)), list(map(len, sets))), numbers.to_numpy()] = True
    return _as_lists(matrix), datasets.List(classes)


def _are_flag_vectors(cells: list[Any]) -> bool:
    """Lists of one length, of 0 and 1. Were those class numbers, every row would have the same two labels."""
    return all(
        isinstance(cell, list) and 1 < len(cell) == len(cells[0]) and all(flag in (0, 1) for flag in cell)
        for cell in cells
    )


def _labels_in(cell: Any, raw: RawData, row: int) -> list[str]:
    if isinstance(cell, str) and cell.strip().startswith("["):  # a list, as pandas writes it to a CSV file
        try:
            cell = list(ast.literal_eval(cell.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise UsageError(
                f"{raw.where(row)}: {cell[:80]!r} is no list of labels. Write them as a{SEPARATOR}b."
            ) from None
    labels = cell if isinstance(cell, list) else [] if cell is None or cell != cell else str(cell).split(SEPARATOR)
    return [str(label).strip() for label in labels if label is not None and str(label).strip()]
