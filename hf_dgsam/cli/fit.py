from argparse import Namespace
from pathlib import Path

from ..common.formatting import duration
from ..errors import require, unknown
from ..fitting.answers import fit_answers
from ..fitting.main import REFUSED, fit
from ..fitting.result import FitResult
from ..reports.render import Printed
from ..trainer.runs.recipe import FIELD_TYPES, check_fields
from .printing import print_tables, quiet_libraries

OPTIONS = ("time_limit", "metric", "models", "recipe", "launcher", "workers", "slurm")


def run(arguments: Namespace) -> None:
    quiet_libraries()
    for name in arguments.fields.keys() - FIELD_TYPES.keys():
        require(name not in REFUSED, f"fit does not take {name}. {REFUSED.get(name)}.")
        raise unknown("field", name, [*OPTIONS, *FIELD_TYPES])
    fields = check_fields(arguments.fields)
    source, output_dir = arguments.source or fields.pop("dataset_name", None), fields.pop("output_dir", None)
    require(source, "Give the data first: hf-dgsam fit SOURCE --output_dir FOLDER.")
    require(output_dir, "Give --output_dir, the folder for the model.")
    own = {name: getattr(arguments, name) for name in (*OPTIONS, "started")}
    print_fit(fit(source, output_dir, **own, **fields), Path(output_dir))


def print_fit(result: FitResult, output_dir: Path) -> None:
    for answer in fit_answers(result.summary):
        print(f"\n{answer.question}\n{'=' * len(answer.question)}")
        for line in filter(None, [answer.lead, *(f"Warning: {each}" for each in answer.warnings)]):
            print(line)
        print_tables(Printed(grid.title, grid.header, grid.rows, list(grid.notes)) for grid in answer.tables)
        for step in answer.steps:
            print(f"{step.text}\n    {step.command}")
    print(
        f"\nThe fit took {duration(result.summary['seconds'])}. The model is in {output_dir}, with report.html, "
        "which also explains these words."
    )
    if result.hub_model_id:
        print(f"Pushed to {result.hub_model_id}.")
