"""Tables for the terminal. Names are printed as they are, never as markup."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..metrics.summaries import Scores
from ..reports.render import Printed
from ..reports.score_table import MOST_DOMAINS, describe_threshold, operating_points, operating_table, score_table
from ..tasks.outputs import Outputs

SPLIT_NAMES = {"live_eval": "validation, last live weights", "eval": "validation", "test": "held out"}


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], title: str = "", text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for place, name in enumerate(header):
        table.add_column(Text(name), justify="left" if place < text_columns else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    print(f"\n{title}" if title else "")
    Console(width=100_000).print(table)  # wide, so that no figure is ever cut short


def print_scores(by_split: Mapping[str, Scores], outputs: Outputs | None) -> None:
    print_table(*score_table(by_split, percentages=True), text_columns=2)
    points = {split: own for split, scores in by_split.items() if (own := operating_points(scores))}
    for split, own in points.items():
        print_table(*operating_table(own, MOST_DOMAINS), title=f"Operating point: {split}")
    if points and outputs:
        print("", describe_threshold(outputs), sep="\n")


def quiet_libraries() -> None:
    import transformers

    transformers.logging.disable_progress_bar()


def print_tables(tables: Iterable[Printed]) -> None:
    for title, header, rows, notes in tables:
        print_table(header, rows, title)
        print("", *notes, sep="\n")
