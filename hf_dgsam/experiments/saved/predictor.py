"""Predictions from Python."""

import os
from typing import Any, Self

import datasets
import pandas as pd

from ...common.compat import selected_rows
from ...common.names import find_name
from ...common.options import DataOptions
from ...data.sources import Source, load_data
from ...errors import unknown
from ...models.loading import load_config
from .model import SavedModel, reading_options, stored_reference
from .predictions import checked_predictions, predict_rows

ROLES = ("text", "text_pair", "image", "audio", "domain")
"""Those whose columns are looked for under the names that they had in training."""


class Predictor:
    """A saved model, with its preprocessing, thresholds and prediction sets. The first `predict` loads the weights.

    Example:
        ```python
        Predictor.from_pretrained("model").predict(new_frame, coverage=0.9)
        ```
    """

    def __init__(self, name: str) -> None:
        load_config(name)  # so that a wrong name is refused at once
        self._name, self._columns = name, stored_reference(name).columns
        self._loaded: SavedModel | None = None

    @classmethod
    def from_pretrained(cls, model_name_or_path: str | os.PathLike[str]) -> Self:
        """From a model's folder, or its Hub id."""
        return cls(os.fspath(model_name_or_path))

    def predict(
        self, data: Source, *, coverage: float | None = None, batch_size: int = 32, **reading: Any
    ) -> pd.DataFrame:
        """Predict each row. It logs a warning if the rows are unlike the model's source domains.

        Args:
            data: A DataFrame, or any source of `load_domain_dataset`. It needs no labels or domains.
            coverage: Such as 0.9. It adds `prediction_set` or, for regression, `lower` and `upper`.
            **reading: Options of `hf-dgsam predict` for reading the data, such as `text_column` or `data_dir`.

        Returns:
            The predictions, with a DataFrame's own index, so that `frame.join` takes them. For another source they
            come with its columns, as `hf-dgsam predict` writes them.
        """
        dataset = self._read(data, reading)
        saved = self._loaded = self._loaded.for_data(dataset) if self._loaded else SavedModel.load(self._name, dataset)
        if not isinstance(data, pd.DataFrame):
            return pd.DataFrame(predict_rows(saved, dataset, batch_size, coverage))
        kept = selected_rows(dataset)
        records = checked_predictions(saved, dataset, batch_size, coverage)
        found = pd.DataFrame(records, index=None if kept is None else kept.to_pylist())
        return found.reindex(range(len(data))).set_axis(data.index)  # a skipped row stays, empty

    def _read(self, data: Source, reading: dict[str, Any]) -> datasets.Dataset:
        for name in reading.keys() - (valid := {*vars(DataOptions()), "domain_column"}):
            raise unknown("option", name, sorted(valid))
        present = list(map(str, data.columns if isinstance(data, pd.DataFrame) else getattr(data, "features", ())))
        as_trained = {role: self._columns.get(role, role) for role in ROLES}
        named = {f"{role}_column": own for role, own in as_trained.items() if own != role and find_name(own, present)}
        options: dict[str, Any] = named | reading_options(self._name, reading.get("task"), needs_labels=False) | reading
        domain_column = options.pop("domain_column", "domain")
        return load_data(DataOptions(**options), domain_column, optional_columns=True, source=data)
