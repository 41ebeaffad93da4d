"""A table with its notes, for a page, a card or the terminal, and the rendering of pages."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from ..common.formatting import number

Span = Sequence[float] | None
"""A score and, if it has one, the ends of its interval."""


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    marked: Collection[int] = ()
    """The rows that stand out."""
    links: Sequence[str] = ()
    """The anchors to which the first rows lead."""
    spans: Sequence[Span] = ()
    """For each row, to be drawn beside it."""
    show: Callable[[float], str] = number

    def _ends(self) -> tuple[float, float]:
        values = [value for span in self.spans for value in span or ()] or [0]
        return min(values), max(values)

    def axis(self) -> list[str]:
        return list(map(self.show, self._ends()))

    def marks(self) -> list[list[float] | None]:
        """The spans, in percent of the drawing's width. One value alone is not drawn."""
        low, high = self._ends()
        whole = ([*span, *span, *span][:3] if span else None for span in self.spans if low < high)
        return [span and [round(3 + 94 * (each - low) / (high - low), 1) for each in span] for span in whole]


def render_template(name: str, **values: Any) -> str:
    """Every value is escaped, so that users' text stays text."""
    loader = jinja2.PackageLoader("hf_dgsam.reports")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(name).render(**values)
