"""The command `report`."""

import csv
import io
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..common.files import write_text
from ..common.formatting import csv_cell
from ..errors import require
from ..fitting.result import fit_csv_rows, fit_tables
from ..fitting.summary import open_summary
from ..reports import render
from ..reports.grid import Grid
from ..reports.report import build_report
from ..reports.store import FIT_FILE, read_results
from .output import print_table, writing_if_given

SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv"}


def run_report(arguments: Namespace) -> None:
    folders, selection, metric, baseline = arguments.results, arguments.selection, arguments.metric, arguments.baseline
    with writing_if_given(arguments.output) as output, writing_if_given(arguments.plot) as plot:
        if len(folders) == 1 and (folders[0] / FIT_FILE).is_file():
            is_plain = not (plot or metric) and (selection, baseline) == ("validation", "erm")
            require(is_plain, f"{folders[0]} holds a fit, whose tables are fixed. Give only --format or --output.")
            fit = open_summary(folders[0] / FIT_FILE)
            _write(fit_tables(fit), fit_csv_rows(fit), arguments.format, output)
            return
        tables = build_report(read_results(folders), selection, metric, baseline)
        _write(list(map(render.as_grid, tables)), render.csv_rows(tables), arguments.format, output)
        if plot:
            render.plot(tables, plot)


def _write(tables: list[Grid], csv_rows: Iterable[Sequence[object]], chosen: str, output: Path | None) -> None:
    if output and chosen == "terminal":
        require(output.suffix in SUFFIXES, "Give --format markdown, latex or csv for this --output.")
        chosen = SUFFIXES[output.suffix]
    if chosen == "terminal":
        for table in tables:
            print_table(table)
        return
    text = io.StringIO()
    if chosen == "csv":
        csv.writer(text, lineterminator="\n").writerows(map(csv_cell, row) for row in csv_rows)
    else:
        text.write("\n".join(map(Grid.markdown if chosen == "markdown" else Grid.latex, tables)))
    if output:
        write_text(output, text.getvalue())
    else:
        print(text.getvalue(), end="")
