"""Rows with any number of labels: as lists, as `a|b` cells, or as one 0/1 column for each label."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

import datasets
import numpy as np
import pyarrow as pa

from ..common.names import find_name, match_name, natural_key
from ..data.tables.categories import Encoded, Values, encode_names, read_values
from ..data.tables.columns import arrow_column, label_column_of, label_feature
from ..data.tables.numbers import is_number
from ..data.tables.provenance import read_provenance
from ..data.tables.raw import ColumnNames, RawData, ReadingOptions, new_fingerprint
from ..data.tables.rows import Rows
from ..errors import UsageError, first_few, require
from .classes import ClassLabels, class_lists, lists_as_matrix, numbering_in, with_ready_labels
from .label_cells import SEPARATOR, UnclearCell, flag_of, read_cells


class LabelSets(ClassLabels):
    one_per_row = False
    are_lists = True

    def find(self, raw: RawData, names: ColumnNames) -> str | None:
        return join_flag_columns(raw, names.flag_columns) if names.flag_columns else super().find(raw, names)

    def encode(self, raw: RawData, column: str, options: ReadingOptions) -> Encoded:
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
        values = Values(list(places), ids, names is not None)
        numbers, classes = encode_names(values, "class", options.merge_names, natural_key)
        require(
            classes.num_classes > 1,
            f"{raw.origin} has fewer than two labels in {column!r}. Separate a row's labels with {SEPARATOR}.",
        )
        matrix = np.zeros((len(sets), classes.num_classes), dtype=bool)
        matrix[np.repeat(np.arange(len(sets)), list(map(len, sets))), numbers.to_numpy()] = True
        return _as_lists(matrix), datasets.List(classes)

    def row_classes(self, dataset: Rows) -> list[str] | None:
        return getattr(getattr(label_feature(dataset), "feature", None), "names", None)

    def matrix(self, dataset: datasets.Dataset) -> np.ndarray | None:
        if (classes := self.row_classes(dataset)) is None:
            return None
        return lists_as_matrix(arrow_column(dataset, str(label_column_of(dataset))), len(classes))

    def to_bytes(self, dataset: Rows) -> bytes:
        return super().to_bytes(dataset) if (matrix := self.matrix(dataset)) is None else matrix.tobytes()

    def converter(self, dataset: Rows, outputs: int) -> Callable[[Iterable[int]], list[float]] | None:
        return partial(_as_flags, max(outputs, len(classes))) if (classes := self.row_classes(dataset)) else None

    def shape(self, outputs: int) -> tuple[int, ...]:
        return (outputs,)

    def for_model(self, dataset: datasets.Dataset, outputs: list[str]) -> datasets.Dataset:
        matrix = np.asarray(self.matrix(dataset))
        classes = self.classes(dataset) or []
        lacking = [name for name in outputs if not find_name(name, classes)]
        require(
            not (lacking and read_provenance(dataset).get("classes_are_given")),
            f"The data has no column for {first_few(lacking)}, which the model predicts. Add it to the table and to "
            "any label_column, with 0 in the rows that lack it.",
        )
        present, flags = np.flatnonzero(matrix.any(axis=0)), np.zeros((len(dataset), len(outputs)), dtype=np.float32)
        flags[:, numbering_in(outputs, classes, present)[present]] = matrix[:, present]
        return with_ready_labels(dataset, flags)

    def renumbered(self, dataset: datasets.Dataset, numbering: np.ndarray, classes: list[str]) -> datasets.Dataset:
        rows = (numbering[row & (numbering >= 0)] for row in np.asarray(self.matrix(dataset)))
        return self.replaced(dataset, pa.array(list(rows), pa.list_(pa.int64())), class_lists(classes))


def _as_flags(count: int, numbers: Iterable[int]) -> list[float]:
    present = set(map(int, numbers))
    return [float(number in present) for number in range(count)]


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
    lists = _as_lists(np.stack(flags, axis=1))
    raw.dataset = table.add_column(name, lists, feature=class_lists(columns), new_fingerprint=new_fingerprint())
    return name


def _as_lists(matrix: np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(matrix.sum(axis=1))]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, np.nonzero(matrix)[1])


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
