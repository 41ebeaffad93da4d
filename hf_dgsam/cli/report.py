from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ..common.files import write_text
from ..common.outputs import writing
from ..errors import require
from ..fitting.report import fit_as_csv, fit_tables
from ..fitting.summary import open_summary
from ..reports import render
from ..reports.report import build_report
from ..reports.store import FIT_FILE, read_results
from .printing import print_tables

WRITERS = {"markdown": render.to_markdown, "latex": render.to_latex}
SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv"}


def run(arguments: Namespace) -> None:
    with ExitStack() as stack:
        arguments.output, arguments.plot = (
            path and stack.enter_context(writing(path)) for path in (arguments.output, arguments.plot)
        )
        _report(arguments)


def _report(arguments: Namespace) -> None:
    if not arguments.results[1:] and (path := arguments.results[0] / FIT_FILE).is_file():
        require(
            not (arguments.plot or arguments.metric)
            and (arguments.selection, arguments.baseline) == ("validation", "erm"),
            f"{path.parent} holds a fit, whose tables are fixed. Give only --format or --output.",
        )
        fit = open_summary(path)
        _write(arguments, fit_tables(fit), lambda: fit_as_csv(fit))
        return
    tables = build_report(read_results(arguments.results), arguments.selection, arguments.metric, arguments.baseline)
    _write(arguments, list(map(render.Printed.of, tables)), lambda: render.to_csv(tables))
    if arguments.plot:
        render.plot(tables, arguments.plot)


def _write(arguments: Namespace, tables: Sequence[render.Printed], as_csv: Callable[[], str]) -> None:
    chosen = arguments.format
    if chosen == "terminal" and not arguments.output:
        print_tables(tables)
        return
    chosen = SUFFIXES.get(arguments.output.suffix, "") if chosen == "terminal" else chosen
    require(chosen, "Give --format markdown, latex or csv for this --output.")
    text = as_csv() if chosen == "csv" else WRITERS[chosen](tables)
    if arguments.output:
        write_text(arguments.output, text)
    else:
        print(text, end="")
