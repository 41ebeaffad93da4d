"""What the commands show and write. Names are printed as they are, never as markup."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..common.outputs import writing
from ..metrics.summaries import Scores
from ..reports.grid import Grid
from ..reports.score_table import MOST_DOMAINS, describe_threshold, operating_points, operating_table, score_table
from ..tasks.outputs import Outputs


def print_table(grid: Grid) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for place, name in enumerate(grid.header):
        table.add_column(Text(name), justify="left" if place < grid.text_columns else "right", no_wrap=True)
    for row in grid.rows:
        table.add_row(*map(Text, row))
    print(f"\n{grid.title}" if grid.title else "")
    Console(width=100_000).print(table)  # wide, so that no figure is ever cut short
    if grid.notes:
        print("", *grid.notes, sep="\n")


def print_scores(by_split: Mapping[str, Scores], outputs: Outputs | None) -> None:
    print_table(score_table(by_split, percentages=True))
    points = {split: own for split, scores in by_split.items() if (own := operating_points(scores))}
    for split, own in points.items():
        print_table(replace(operating_table(own, MOST_DOMAINS), title=f"Operating point: {split}"))
    if points and outputs:
        print(f"\n{describe_threshold(outputs)}")


def writing_if_given(path: Path | None) -> AbstractContextManager[Path | None]:
    return writing(path) if path else nullcontext()
