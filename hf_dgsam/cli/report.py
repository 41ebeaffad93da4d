from argparse import Namespace

from ..common.files import write_text, writing_output
from ..errors import require
from ..results import render
from ..results.report import build_report
from ..results.store import read_results
from .printing import print_table

WRITERS = {"markdown": render.to_markdown, "latex": render.to_latex, "csv": render.to_csv}
SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv"}


def run(arguments: Namespace) -> None:
    tables = build_report(read_results(arguments.results), arguments.selection, arguments.metric, arguments.baseline)
    chosen = arguments.format
    if arguments.output:
        chosen = SUFFIXES.get(arguments.output.suffix, "") if chosen == "terminal" else chosen
        require(chosen, "Give --format markdown, latex or csv for this --output.")
        with writing_output(arguments.output):
            write_text(arguments.output, WRITERS[chosen](tables))
    elif chosen in WRITERS:
        print(WRITERS[chosen](tables), end="")
    else:
        for table in tables:
            print_table(*render.cells(table), title=render.title(table))
            print("", *render.notes(table), sep="\n")
    if arguments.plot:
        with writing_output(arguments.plot):
            render.plot(tables, arguments.plot)
