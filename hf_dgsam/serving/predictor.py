"""Predictions from Python."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import datasets
import numpy as np
import pandas as pd

from ..common.types import Row
from ..data.readers.tables import SUFFIXES
from ..errors import UsageError, require
from ..modalities import modality_of_config
from ..models.loading import load_config
from ..tasks.classification import Classification
from .model import SavedModel
from .new_data import NewDataCheck
from .predictions import predict_rows, row_numbers
from .reading import load_for_model

HUB_ID_OR_GLOB = re.compile(r"[\w.\-]+/[\w.\-]+|\S*\*\S*\.\w+")
FEWEST_TO_COMPARE = 10
"""With the source domains."""


class Predictor:
    """A saved model, with its preprocessing, thresholds and prediction sets. The first `predict` loads the weights.

    Example:
        ```python
        Predictor.from_pretrained("model").predict(new_frame, coverage=0.9)
        ```
    """

    def __init__(self, name: str) -> None:
        load_config(name)  # so that a wrong name is refused at once
        self._name = name
        self._loaded: SavedModel | None = None

    @classmethod
    def from_pretrained(cls, model_name_or_path: str | os.PathLike[str]) -> Self:
        """Open a saved model.

        Args:
            model_name_or_path: A model's folder, or its Hub id.

        Returns:
            A predictor for that model.
        """
        return cls(os.fspath(model_name_or_path))

    def predict(
        self, data: object, *, coverage: float | None = None, batch_size: int = 32, **reading: object
    ) -> pd.DataFrame:
        """Predict each row. It logs a warning if the rows are unlike the model's source domains.

        Args:
            data: One or a list of PIL images, arrays, bytes, paths or texts; a Series of them; a DataFrame; or any
                source of `load_domain_dataset`. It needs no labels or domains.
            coverage: Such as 0.9. It adds `prediction_set` or, for regression, `lower` and `upper`.
            **reading: Options of `hf-dgsam predict` for reading the data, such as `text_column` or `data_dir`.

        Returns:
            The predictions, of the type that the training labels had. They have a DataFrame's own index, so that
            `frame.join` takes them. For another source they come with its columns, as `hf-dgsam predict` writes them.
        """
        if (inputs := _loose_inputs(data)) is not None:
            records = self.predict_inputs(inputs, coverage, batch_size, **reading)
            return self._as_frame(records, data.index if isinstance(data, pd.Series) else None)
        check = self._check(load_for_model(self._name, data, reading, needs_labels=False))
        if not isinstance(data, pd.DataFrame):
            return self._as_frame(predict_rows(check, batch_size, coverage), None)
        found = self._as_frame(check.predict(batch_size, coverage), row_numbers(check.dataset))
        return found.reindex(range(len(data))).set_axis(data.index)  # a skipped row stays, empty

    def predict_inputs(
        self, inputs: Sequence[object], coverage: float | None = None, batch_size: int = 32, **reading: object
    ) -> list[Row]:
        """Like `predict` for a list, none of whose items is taken for a table. Classes are given by name.

        Args:
            inputs: PIL images, arrays, bytes, paths or texts.

        Returns:
            A record for each.
        """
        with tempfile.TemporaryDirectory() as scratch:
            frame, reading = _table_of(inputs, self._name, Path(scratch)), {"check_images": False} | reading
            check = self._check(load_for_model(self._name, frame, reading, needs_labels=False))
            return list(check.predict(batch_size, coverage, warns=len(inputs) >= FEWEST_TO_COMPARE))

    def _check(self, dataset: datasets.Dataset) -> NewDataCheck:
        self._loaded = self._loaded.for_data(dataset) if self._loaded else SavedModel.load(self._name, dataset)
        return NewDataCheck(self._loaded, dataset)

    def _as_frame(self, records: Iterable[Row], index: Sequence[object] | None) -> pd.DataFrame:
        values = _label_values(self._loaded)
        return pd.DataFrame([_with_values(each, values) if values else each for each in records], index=index)


def _label_values(saved: SavedModel | None) -> dict[str, int | bool]:
    """By class name, if the training labels were integers or booleans."""
    if saved is None or saved.description.labels_are_text or not isinstance(saved.task, Classification):
        return {}
    if {name.lower() for name in saved.classes} == {"false", "true"}:
        return {name: name.lower() == "true" for name in saved.classes}
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]*", name) for name in saved.classes)
    return {name: int(name) for name in saved.classes} if are_integers else {}


def _with_values(record: Row, values: Mapping[str, int | bool]) -> Row:
    record = record | {key: values.get(record[key], record[key]) for key in ("prediction", "label") if key in record}
    if names := record.get("prediction_set"):
        record["prediction_set"] = [values[name] for name in names]
    return record


def _names_a_source(value: object, is_alone: bool) -> bool:
    """A mistyped table's name must not pass for a text."""
    if not isinstance(value, str | os.PathLike):
        return False
    name = os.fspath(value)
    is_table = name.lower().endswith((*SUFFIXES, ".zip", ".arrow")) and (os.path.isfile(name) or " " not in name)
    is_path = isinstance(value, os.PathLike) or os.path.exists(name) or bool(HUB_ID_OR_GLOB.fullmatch(name))
    return is_table or (is_alone and is_path)


def _loose_inputs(data: object) -> list[object] | None:
    """Inputs as `pipeline` takes them, one or in a list. None for a table, a folder or another source."""
    if isinstance(data, pd.DataFrame | datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset):
        return None
    if isinstance(data, list | tuple):
        return None if data and all(_names_a_source(each, is_alone=False) for each in data) else list(data)
    if isinstance(data, pd.Series):
        return data.astype(object).where(data.notna(), None).tolist()
    if isinstance(data, np.ndarray) and (data.ndim == 4 or data.dtype.kind in "OU"):
        return list(data)
    return None if _names_a_source(data, is_alone=True) else [data]


def _table_of(inputs: Sequence[object], model: str, scratch: Path) -> pd.DataFrame:
    """The files that it needs go into the folder `scratch`."""
    require(inputs, "There is nothing to predict. Give one input or more.")
    modality, rows = modality_of_config(load_config(model)), []
    for number, value in enumerate(inputs):
        try:
            rows.append(modality.row_from(value, model, scratch / str(number)))
        except Exception as error:  # decoders raise anything from SyntaxError to struct.error
            cause = f"{file} cannot be read" if (file := getattr(error, "filename", None)) else error
            raise UsageError(f"The model takes {modality.plural}, and input {number} is none: {cause}.") from error
    return pd.DataFrame(rows)
