"""Predictions from Python."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import datasets
import pandas as pd

from ..common.compat import selected_rows
from ..models.loading import load_config
from ..tasks.classification import Classification
from .loose_inputs import as_frame, loose_inputs
from .model import SavedModel
from .new_data import NewDataCheck
from .predictions import checked_predictions, predict_rows
from .reading import load_for_model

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
        self, data: Any, *, coverage: float | None = None, batch_size: int = 32, **reading: Any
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
        if (inputs := loose_inputs(data)) is not None:
            records = self.predict_inputs(inputs, coverage, batch_size, **reading)
            values = _label_values(self._loaded)
            index = data.index if isinstance(data, pd.Series) else None
            return pd.DataFrame([_with_values(each, values) for each in records], index=index)
        check = self._check(dataset := load_for_model(self._name, data, reading, needs_labels=False))
        is_frame, values = isinstance(data, pd.DataFrame), _label_values(check.saved)
        rows = (checked_predictions if is_frame else predict_rows)(check, batch_size, coverage)
        records = [_with_values(each, values) for each in rows]
        if not isinstance(data, pd.DataFrame):
            return pd.DataFrame(records)
        found = pd.DataFrame(records, index=None if (kept := selected_rows(dataset)) is None else kept.to_pylist())
        return found.reindex(range(len(data))).set_axis(data.index)  # a skipped row stays, empty

    def predict_inputs(
        self, inputs: Sequence[Any], coverage: float | None = None, batch_size: int = 32, **reading: Any
    ) -> list[dict[str, Any]]:
        """Like `predict` for a list, none of whose items is taken for a table. Classes are given by name.

        Args:
            inputs: PIL images, arrays, bytes, paths or texts.

        Returns:
            A record for each.
        """
        with tempfile.TemporaryDirectory() as scratch:
            frame, reading = as_frame(inputs, self._name, Path(scratch)), {"check_images": False} | reading
            check = self._check(load_for_model(self._name, frame, reading, needs_labels=False))
            rows = checked_predictions if len(inputs) >= FEWEST_TO_COMPARE else NewDataCheck.predict
            return list(rows(check, batch_size, coverage))

    def _check(self, dataset: datasets.Dataset) -> NewDataCheck:
        self._loaded = self._loaded.for_data(dataset) if self._loaded else SavedModel.load(self._name, dataset)
        return NewDataCheck(self._loaded, dataset)


def _label_values(saved: SavedModel | None) -> dict[str, int | bool]:
    """By class name, if the training labels were integers or booleans."""
    if saved is None or saved.description.labels_are_text or not isinstance(saved.task, Classification):
        return {}
    if {name.lower() for name in saved.classes} == {"false", "true"}:
        return {name: name.lower() == "true" for name in saved.classes}
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]*", name) for name in saved.classes)
    return {name: int(name) for name in saved.classes} if are_integers else {}


def _with_values(record: dict[str, Any], values: Mapping[str, int | bool]) -> dict[str, Any]:
    if not values:
        return record
    own: dict[str, Any] = {
        key: values.get(record[key], record[key]) for key in ("prediction", "label") if key in record
    }
    sets = {"prediction_set": [values[name] for name in names]} if (names := record.get("prediction_set")) else {}
    return record | own | sets
