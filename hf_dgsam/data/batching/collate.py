"""From row numbers to a model's inputs: the user's transform or our encoder, then the collator."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from transformers import DataCollatorForTokenClassification, DataCollatorWithPadding, default_data_collator

from ...common.compat import selected_rows
from ...common.randomness import forked_random
from ...common.types import Inputs, Row
from ...errors import require
from ...modalities import MODALITIES
from ...modalities.base import Collator, Encoder, Modality, StoredBatch
from ...tasks import declared_task
from ..tables.columns import first_row, has_transform, undecoded
from ..tables.provenance import read_provenance
from ..tables.rows import Rows

LABEL_KEYS = ("label", "labels", "label_ids")
MEASURED_AT_ONCE = 4096
PADDING_COLLATORS = (DataCollatorWithPadding, DataCollatorForTokenClassification)


@dataclass(frozen=True)
class InputPipeline:
    """How rows become one model's inputs."""

    arguments: list[str]
    """Those of the model's `forward`."""
    encoder: Encoder | None = None
    collator: Collator | None = None
    """The user's."""
    domain_column: str = "domain"
    remove_unused_columns: bool = True
    outputs: int = 0
    """How many named outputs the model has, which may be more than the data has classes."""

    def finish(self, inputs: Inputs) -> Inputs:
        """The step that `RowReader.read` leaves for the model's device."""
        return inputs if self.encoder is None else self.encoder.finish(inputs, self.arguments)


class RowReader:
    """Reads and collates rows of one data set through an `InputPipeline`."""

    def __init__(self, dataset: Rows, pipeline: InputPipeline) -> None:
        self.pipeline, self._facts = pipeline, read_provenance(dataset)
        self._convert_label = declared_task(dataset).labels.converter(dataset, pipeline.outputs)
        self.encoder = pipeline.encoder if raw_modality(dataset, pipeline.collator, pipeline.arguments) else None
        """None if the user's own code has prepared the rows."""
        self.collator = pipeline.collator or (pipeline.encoder or Encoder()).default_collator()

        present = [key for key in first_row(dataset) if key not in (pipeline.domain_column, "domain")]
        encoded = list(self.encoder.columns) if self.encoder else []
        require(
            set(encoded) <= set(present),
            f"The model is prepared for rows with {' and '.join(encoded)}, which these lack. Load them the same way.",
        )
        wanted = [key for key in present if key in (*pipeline.arguments, *LABEL_KEYS) and key not in encoded]
        # With no input that the model knows by name, the user's collator must be what makes one.
        collator_makes_inputs = pipeline.collator is not None and set(wanted) <= set(LABEL_KEYS)
        keep_all = not encoded and (not pipeline.remove_unused_columns or collator_makes_inputs)
        self.keys = present if keep_all else wanted

        self._dense: dict[str, DenseColumn] = {}
        self._is_all_dense = False
        if isinstance(dataset, datasets.Dataset) and not has_transform(dataset):
            if self.collator is default_data_collator and dataset.format["type"] is None:
                self._dense = {key: column for key in self.keys if (column := DenseColumn.of(dataset, key))}
            others = [key for key in (*self.keys, *encoded) if key not in self._dense]
            self._is_all_dense = not others
            dataset = dataset.select_columns(others or self.keys)  # without columns it would have no rows
            dataset = undecoded(dataset) if encoded else dataset
        self.dataset = dataset

    @property
    def runs_only_our_code(self) -> bool:
        """Whether rows are read with no transform or collator of the user's, so that threads are safe."""
        is_stored = isinstance(self.dataset, datasets.Dataset) and not has_transform(self.dataset)
        is_stock = self.collator is default_data_collator or type(self.collator) in PADDING_COLLATORS
        return is_stored and is_stock and self.pipeline.encoder is not None

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """All alike, unless a batch is padded to its longest."""
        if self.encoder is None or self.encoder.fixes_shape:
            return np.ones(len(rows))
        pieces = (self._stored(each.tolist()) for each in np.array_split(rows, 1 + len(rows) // MEASURED_AT_ONCE))
        return np.array([each for piece in pieces for each in self.encoder.lengths(piece)])

    def by_length(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.lengths(rows).argsort(kind="stable")]

    def scored_at_once(self, batch_size: int) -> int:
        return 1 if self.encoder and self.encoder.scores_rows_alone else batch_size

    def stored_rows(self, indices: Sequence[int]) -> Iterator[Row]:
        """They are read only on demand."""
        yield from self._stored(indices)

    def _stored(self, indices: Sequence[int]) -> list[Row]:
        if self._is_all_dense:
            return [{} for _ in indices]
        fetch = getattr(self.dataset, "__getitems__", None)
        return fetch(list(indices)) if fetch else [self.dataset[index] for index in indices]

    def for_another_thread(self) -> "RowReader":
        reader = copy.copy(self)
        reader.encoder = self.encoder and self.encoder.for_another_thread()
        return reader

    def read(self, indices: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Inputs:
        """Collated inputs, still to be `finish`ed. With a seed for each row, they are augmented."""
        stored = self._stored(indices)
        rows = [{key: row[key] for key in self.keys if key in row} for row in stored]
        for key, column in self._dense.items():
            for row, value in zip(rows, column.read(indices), strict=True):
                row[key] = value.tolist() if key in LABEL_KEYS else value  # the stock collator takes no label tensor
        if self._convert_label is not None:
            rows = [row | {key: self._convert_label(row[key]) for key in row.keys() & LABEL_KEYS} for row in rows]
        if self.encoder is None:
            return self.collator(rows)
        batch = StoredBatch(indices, stored, rows, seeds, self._facts)
        with torch.autocast("cpu", enabled=False):  # a caller's mixed precision is for the model, not its processor
            return self.encoder.encode(batch, self.pipeline.collator, self.pipeline.arguments)

    def read_finished(self, indices: Sequence[int]) -> Inputs:
        return self.pipeline.finish(self.read(indices))


@dataclass(frozen=True)
class DenseColumn:
    """Views of the stored values of a column whose cells are numbers, or floating-point arrays of one shape."""

    chunks: list[np.ndarray]
    starts: np.ndarray
    stored_rows: np.ndarray

    @classmethod
    def of(cls, dataset: datasets.Dataset, name: str) -> "DenseColumn | None":
        """None for any other column."""
        views = [_as_numpy(chunk) for chunk in dataset.data.column(name).chunks if len(chunk)]
        chunks = [view for view in views if view is not None]
        if len(chunks) < len(views) or len({chunk.shape[1:] for chunk in chunks}) != 1:
            return None
        rows = selected_rows(dataset)
        starts = np.cumsum([0, *map(len, chunks)])
        return cls(chunks, starts, np.arange(len(dataset)) if rows is None else rows.to_numpy().astype(int))

    def read(self, indices: Sequence[int]) -> torch.Tensor:
        rows = self.stored_rows[list(indices)]
        places = np.searchsorted(self.starts, rows, side="right") - 1
        cells = [self.chunks[place][row - self.starts[place]] for place, row in zip(places, rows, strict=True)]
        values = torch.from_numpy(np.stack(cells))
        return values.to(torch.get_default_dtype() if values.is_floating_point() else torch.long)


def _as_numpy(values: pa.Array) -> np.ndarray | None:
    shape, values = [len(values)], getattr(values, "storage", values)
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and not values.null_count:
        if len(lengths := pc.unique(pc.list_value_length(values))) != 1:
            return None
        shape, values = [*shape, lengths[0].as_py()], values.flatten()
    is_numeric = pa.types.is_floating(values.type) or (pa.types.is_integer(values.type) and len(shape) == 1)
    return values.to_numpy().reshape(shape) if is_numeric and not values.null_count else None


def raw_modality(dataset: Rows, collator: Collator | None, arguments: Sequence[str]) -> Modality | None:
    """The kind of raw input in the rows, unless the user's own code prepares it. `arguments` are the model's."""
    row = first_row(dataset)
    if any(each.is_prepared_in(row) for each in MODALITIES.values()):
        return None
    kind = next((each for each in MODALITIES.values() if each.holds(row, dataset)), None)
    if kind is not None and kind.is_read_as_stored(row, arguments):
        return None
    if kind is None or collator is None or getattr(collator, "__module__", "").startswith("transformers."):
        return kind
    passed_on = {key: row[key] for key in (*arguments, *LABEL_KEYS) if key in row and key != kind.name}
    has_main_input = bool(arguments) and arguments[0] in passed_on
    return None if has_main_input or _asks_for_other_columns(collator, row, passed_on) else kind


class _WatchedRow(Row):
    """Shows the columns that go with prepared inputs, and notes a request for any other."""

    def __init__(self, shown: Row, whole: Row) -> None:
        super().__init__(shown)
        self.hidden = whole.keys() - shown.keys()
        self.asked = False

    def __contains__(self, key: object) -> bool:
        self.asked |= key in self.hidden
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked |= key in self.hidden
        return super().get(key, default)


def _asks_for_other_columns(collator: Collator, row: Row, passed_on: Row) -> bool:
    """A collator that reads a column which preparing would remove must be meant to get the rows as they are."""
    watched = _WatchedRow(passed_on, row)
    with forked_random():
        try:
            collator([watched, watched])
        except KeyError as error:
            return watched.asked or any(key in watched.hidden for key in error.args)
        except Exception:  # says nothing about the columns; the trial batch reports any that is real
            pass
    return watched.asked
