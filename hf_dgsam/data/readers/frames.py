"""Reading a pandas DataFrame."""

import os

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from ...errors import first_few, require
from ...tables.raw import new_fingerprint


def read_frame(frame: pd.DataFrame) -> datasets.Dataset:
    """Row for row. A named index counts as a column."""
    columns = [(name, frame.index.get_level_values(name)) for name in frame.index.names if name not in (None, *frame)]
    columns += list(frame.items())
    names = pd.Index([str(name) for name, _ in columns])
    repeated = list(names[names.duplicated()].unique())
    require(not repeated, f"The DataFrame has several columns named {first_few(repeated)}. Rename them.")
    require(len(frame), "The DataFrame has no rows.")
    parts = [_column(name, pd.Series(values)) for name, (_, values) in zip(names, columns, strict=True)]
    require(parts, "The DataFrame has no columns.")
    return datasets.concatenate_datasets(parts, axis=1)


def _column(name: str, values: pd.Series) -> datasets.Dataset:
    if values.dtype == object or isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series([_plain(cell) for cell in values], dtype=object)
        if any(isinstance(cell, Image.Image) for cell in values):
            return datasets.Dataset.from_dict({name: list(values)}, datasets.Features({name: datasets.Image()}))
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # such as the sites 1, 2 and "north"
        array = pa.array(values.map(str, na_action="ignore"), from_pandas=True)
    return datasets.Dataset(pa.table({name: array}), fingerprint=new_fingerprint())


def _plain(cell: object) -> object:
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell
