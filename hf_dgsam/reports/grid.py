"""A table with its notes, for a page, a card, a paper or the terminal."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ..common.formatting import latex_text, markdown_table, markdown_text, number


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
    spans: Sequence[Sequence[float] | None] = ()
    """To be drawn beside each row: its score and, if it has one, the ends of its interval."""
    show: Callable[[float], str] = number
    text_columns: int = 1
    """The others hold numbers, and are set flush right."""

    def markdown_cells(self) -> str:
        return markdown_table(self.header, self.rows, self.text_columns)

    def markdown(self) -> str:
        return f"{markdown_text(self.title)}\n\n{self.markdown_cells()}\n\n{markdown_text(' '.join(self.notes))}\n"

    def latex(self) -> str:
        first, *rest = (" & ".join(map(latex_text, row)) + r" \\" for row in (self.header, *self.rows))
        lines = [r"\begin{table}", rf"\caption{{{latex_text(' '.join([self.title, *self.notes]))}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}", r"\hline", first, r"\hline", *rest]
        return "\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}", ""])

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
