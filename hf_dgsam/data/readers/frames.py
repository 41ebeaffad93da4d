"""Reading a pandas DataFrame."""

import io
import os
from contextlib import suppress

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image, ImageOps

from ...common.names import loose_key
from ...errors import first_few, require
from ...modalities import IMAGES
from ...modalities.pixels.images import is_image_name
from ..tables.raw import dataset_from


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
    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    if values.dtype == object or isinstance(values.dtype, pd.CategoricalDtype):
        cells = [_plain(name, cell) for cell in values]
        if any(map(_is_picture, cells)):
            return datasets.Dataset.from_dict({name: cells}, datasets.Features({name: datasets.Image()}))
        values = pd.Series(cells, dtype=object)
    try:
        return dataset_from(pa.table({name: pa.array(values, from_pandas=True)}))
    # Such as the sites 1, 2 and "north", or periods and UUIDs, for which `datasets` has no type.
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        texts = values.astype(object).map(str, na_action="ignore")
        return dataset_from(pa.table({name: pa.array(texts, from_pandas=True)}))


def _is_picture(cell: object) -> bool:
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        return is_image_name(cell["path"]) if cell["path"] else _opens_as_image(cell["bytes"])
    return isinstance(cell, Image.Image)


def _opens_as_image(content: bytes | None) -> bool:
    with suppress(OSError), Image.open(io.BytesIO(content or b"")):
        return True
    return False


def _plain(column: str, cell: object) -> object:
    if isinstance(cell, np.ndarray):
        is_rgb, is_named = cell.ndim == 3 and cell.shape[2] in (3, 4), loose_key(column) == IMAGES.name
        if cell.dtype == np.uint8 and (is_rgb or (cell.ndim == 2 and is_named)):
            return Image.fromarray(cell)
        require(
            cell.ndim < 2 or not is_named,
            f"{column!r} holds an array of {cell.dtype} of shape {cell.shape}. Give uint8, as height × width × 3.",
        )
        return cell.tolist()
    if isinstance(cell, Image.Image) and cell.format in ("JPEG", "MPO", "WEBP") and not getattr(cell, "filename", ""):
        return ImageOps.exif_transpose(cell)  # a copy with no format, since `datasets` would compress it again
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell
