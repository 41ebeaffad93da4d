"""A model's outputs for a domain, and what they mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..common.names import match_name
from ..errors import require
from ..metrics.details import Details

Logits = Tensor | Sequence[Tensor]
"""A batch's. Some models give further tensors after them."""


@dataclass(frozen=True)
class Outputs:
    classes: list[str] | None
    positive_class: str | None = None
    thresholds: dict[str, float] | None = None
    chosen_metric: str | None = None
    mask_colours: dict[str, str] | None = None
    """By class, as the training masks had them."""

    def __post_init__(self) -> None:
        if self.positive_class is not None:
            require(len(self.classes or "01") == 2, "positive_class needs two classes. Leave it out.")
            match_name(self.positive_class, self.names(2), "positive_class")

    def names(self, count: int) -> list[str]:
        known = self.classes or []
        return [*known[:count], *map(str, range(len(known), count))]

    @property
    def positive(self) -> int:
        if self.positive_class is None:
            return 1
        return self.names(2).index(match_name(self.positive_class, self.names(2), "positive_class"))


class DomainOutputs(NamedTuple):
    name: str
    rows: np.ndarray
    """The places in the data set."""
    losses: np.ndarray
    """Each row's, as the mean of its batch."""
    logits: np.ndarray
    labels: np.ndarray
    items: list[Any]
    """From `Task.row_outputs`, in the place of the two tables."""
    group_ids: np.ndarray | None = None
    """Each row's number in the `group_column`. Intervals are then over the groups."""

    def new_details(self) -> Details:
        return Details(len(self.rows), groups=0 if self.group_ids is None else len(np.unique(self.group_ids)))


def main_logits(outputs: Logits) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]
