"""What a page shows of a task's mistakes."""

from dataclasses import dataclass
from typing import Any

from ..common.types import Row
from ..metrics.details import Mistake
from ..modalities.base import Modality
from .outputs import Outputs


@dataclass(frozen=True)
class Page:
    mistakes: str = "Largest errors"
    remark: str = ""
    unit: str = "rows"
    """What the confusions and the classes' counts are of."""
    pooled: str = "classes"
    """What one ROC curve is of, if there are more than two."""
    reliability: tuple[str, str] = ("Confidence in the likeliest class", "Share of such rows that are right")
    """The plot's axes."""

    def show(self, modality: Modality, row: Row, prediction: Any, outputs: Outputs) -> Row:
        """A row for a page. Without a prediction, with its labels as they were read."""
        return modality.show(row)

    def caption(self, mistake: Mistake) -> dict[str, str]:
        """What a page says of a wrong row."""
        return {"True": mistake.true, "Predicted": mistake.predicted}
