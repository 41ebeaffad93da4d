"""Reading a column of arrays, such as sensor windows, without making a Python float of each value."""

from collections.abc import Sequence
from dataclasses import dataclass

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from ...common.compat import selected_rows


@dataclass(frozen=True)
class DenseColumn:
    """Views of the stored values of a column whose cells are numbers, or floating-point arrays of one shape."""

    chunks: list[np.ndarray]
    starts: np.ndarray
    stored_rows: np.ndarray

    @classmethod
    def of(cls, dataset: datasets.Dataset, name: str) -> "DenseColumn | None":
        """None for any other column."""
        views = [_view(chunk) for chunk in dataset.data.column(name).chunks if len(chunk)]
        chunks = [view for view in views if view is not None]
        if len(chunks) < len(views) or len({chunk.shape[1:] for chunk in chunks}) != 1:
            return None
        rows = selected_rows(dataset)
        starts = np.cumsum([0, *map(len, chunks)])
        return cls(chunks, starts, np.arange(len(dataset)) if rows is None else rows.to_numpy().astype(int))

    def read(self, indices: Sequence[int]) -> Tensor:
        rows = self.stored_rows[list(indices)]
        places = np.searchsorted(self.starts, rows, side="right") - 1
        cells = [self.chunks[place][row - self.starts[place]] for place, row in zip(places, rows, strict=True)]
        values = torch.from_numpy(np.stack(cells))
        return values.to(torch.get_default_dtype() if values.is_floating_point() else torch.long)


def _view(values: pa.Array) -> np.ndarray | None:
    shape, values = [len(values)], getattr(values, "storage", values)
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and not values.null_count:
        if len(lengths := pc.unique(pc.list_value_length(values))) != 1:
            return None
        shape, values = [*shape, lengths[0].as_py()], values.flatten()
    is_numeric = pa.types.is_floating(values.type) or (pa.types.is_integer(values.type) and len(shape) == 1)
    return values.to_numpy().reshape(shape) if is_numeric and not values.null_count else None
