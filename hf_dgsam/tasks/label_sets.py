"""Rows with any number of labels: as lists, as `a|b` cells, or as one 0/1 column for each label."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import datasets
import numpy as np
import pyarrow as pa

from ..common.names import find_name, match_name, natural_key
from ..errors import UsageError, first_few, require
from ..tables.categories import Values, encode_names, read_values
from ..tables.columns import arrow_column
from ..tables.numbers import is_number
from ..tables.raw import RawData, new_fingerprint
from .label_cells import SEPARATOR, UnclearCell, flag_of, read_cells


def join_flag_columns(raw: RawData, wanted: Sequence[str]) -> str:
    """Replace the columns by one of lists of their names, and return its name."""
    columns = [match_name(name, raw.dataset.column_names, "label_column") for name in wanted]
    require(len(set(columns)) == len(columns), "label_column names a column twice.")
    flags = []
    for column in columns:
        values = read_values(raw, column)
        for place, text in enumerate(values.texts):
            require(
                flag_of(text) is not None,
                f"{raw.where(values.first_row(place))}: {column!r} holds {text!r}, not 0 or 1. Correct it, "
                "or remove the row.",
            )
        flags.append(np.array([flag_of(text) for text in values.texts])[values.ids])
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
        sets = [[names[number] for number in cell or () if number >= 0] for cell in cells]
    else:
        try:
            sets, names = _labels_of(read_cells([names[cell] if names and cell >= 0 else cell for cell in cells]))
        except UnclearCell as error:
            raise UsageError(f"{raw.where(error.row)}: {error}") from None
    places = {text: place for place, text in enumerate(dict.fromkeys([*(names or ()), *chain.from_iterable(sets)]))}
    ids = np.array([places[text] for text in chain.from_iterable(sets)], dtype=int)
    numbers, classes = encode_names(Values(list(places), ids, names is not None), "class", merge, natural_key)
    require(
        classes.num_classes > 1,
        f"{raw.origin} has fewer than two labels in {column!r}. Separate a row's labels with {SEPARATOR}.",
    )
    matrix = np.zeros((len(sets), classes.num_classes), dtype=bool)
    matrix[np.repeat(np.arange(len(sets)), list(map(len, sets))), numbers.to_numpy()] = True
    return _as_lists(matrix), datasets.List(classes)


def _labels_of(rows: list[list[str]]) -> tuple[list[list[str]], list[str] | None]:
    """Each row's labels and, if the rows are vectors of flags, the labels' names: their places."""
    width = Counter(map(len, rows)).most_common(1)[0][0]
    are_flags = [len(items) == width > 1 and None not in map(flag_of, items) for items in rows]
    if all(are_flags):
        names = [str(place) for place in range(width)]
        return [[name for name, item in zip(names, items, strict=True) if flag_of(item)] for items in rows], names
    if width > 2 and 2 * sum(are_flags) > len(rows):
        row = are_flags.index(False)
        raise UnclearCell(row, f"Other rows hold {width} flags of 0 or 1, and this one holds [{first_few(rows[row])}]")
    for row, items in enumerate(rows):
        is_vector = items.count("0") > 1 or (len(items) > 2 and None not in map(flag_of, items))
        if all(map(is_number, items)) and (is_vector or not all(map(str.isdigit, items))):
            raise UnclearCell(row, f"[{first_few(items)}] are neither the numbers of labels nor flags like other rows'")
    return rows, None
