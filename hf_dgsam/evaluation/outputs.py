"""What a model's outputs mean."""

from dataclasses import dataclass

from ..common.names import match_name
from ..errors import require


@dataclass(frozen=True)
class Outputs:
    classes: list[str] | None
    multi_label: bool
    positive_class: str | None
    thresholds: dict[str, float] | None
    chosen_metric: str | None

    def __post_init__(self) -> None:
        if self.positive_class is not None:
            require(
                len(self.classes or "01") == 2 and not self.multi_label,
                "positive_class needs two classes. Leave it out.",
            )
            match_name(self.positive_class, self.names(2), "positive_class")

    def names(self, count: int) -> list[str]:
        known = self.classes or []
        return [*known[:count], *map(str, range(len(known), count))]

    @property
    def positive(self) -> int:
        names = self.names(2)
        return (
            1 if self.positive_class is None else names.index(match_name(self.positive_class, names, "positive_class"))
        )
