"""Inputs as `pipeline` takes them, one or in a list, and not as a table or a folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd

from ..data.readers.tables import SUFFIXES
from ..errors import UsageError, require
from ..modalities import modality_of_config
from ..models.loading import load_config

HUB_ID_OR_GLOB = re.compile(r"[\w.\-]+/[\w.\-]+|\S*\*\S*\.\w+")


def _names_a_source(value: object, is_alone: bool) -> bool:
    """A mistyped table's name must not pass for a text."""
    if not isinstance(value, str | os.PathLike):
        return False
    name = os.fspath(value)
    is_table = name.lower().endswith((*SUFFIXES, ".zip", ".arrow")) and (os.path.isfile(name) or " " not in name)
    is_path = isinstance(value, os.PathLike) or os.path.exists(name) or bool(HUB_ID_OR_GLOB.fullmatch(name))
    return is_table or (is_alone and is_path)


def loose_inputs(data: Any) -> list[Any] | None:
    """None for a table, a folder or another source."""
    if isinstance(data, pd.DataFrame | datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset):
        return None
    if isinstance(data, list | tuple):
        return None if data and all(_names_a_source(each, is_alone=False) for each in data) else list(data)
    if isinstance(data, pd.Series):
        return data.astype(object).where(data.notna(), None).tolist()
    if isinstance(data, np.ndarray) and (data.ndim == 4 or data.dtype.kind in "OU"):
        return list(data)
    return None if _names_a_source(data, is_alone=True) else [data]


def as_frame(inputs: Sequence[Any], model: str, scratch: Path) -> pd.DataFrame:
    """Any files that it needs go into the folder `scratch`."""
    require(inputs, "There is nothing to predict. Give one input or more.")
    modality, rows = modality_of_config(load_config(model)), []
    for number, value in enumerate(inputs):
        try:
            rows.append(modality.row_from(value, model, scratch / str(number)))
        except Exception as error:  # decoders raise anything from SyntaxError to struct.error
            cause = f"{file} cannot be read" if (file := getattr(error, "filename", None)) else error
            raise UsageError(f"The model takes {modality.plural}, and input {number} is none: {cause}.") from error
    return pd.DataFrame(rows)
