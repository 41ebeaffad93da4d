from argparse import Namespace
from pathlib import Path

from ..common.formatting import duration
from ..errors import require, unknown
from ..experiments.fit.main import fit
from ..experiments.fit.result import FitResult
from ..experiments.run.recipe import FIELD_TYPES, check_fields
from ..results.fit_page import fit_tables
from .printing import print_tables, quiet_libraries

OPTIONS = ("time_limit", "metric", "models", "ladder")


def run(arguments: Namespace) -> None:
    quiet_libraries()
    for name in arguments.fields.keys() - FIELD_TYPES.keys():
        raise unknown("field", name, [*OPTIONS, *FIELD_TYPES])
    fields = check_fields(arguments.fields)
    source, output_dir = arguments.source or fields.pop("dataset_name", None), fields.pop("output_dir", None)
    require(source, "Give the data first: hf-dgsam fit SOURCE --output_dir FOLDER.")
    require(output_dir, "Give --output_dir, the folder for the model.")
    own = {name: getattr(arguments, name) for name in (*OPTIONS, "started")}
    print_fit(fit(source, output_dir, **own, **fields), Path(output_dir))


def print_fit(result: FitResult, output_dir: Path) -> None:
    print_tables(fit_tables(result.summary))
    print(f"\nThe fit took {duration(result.summary['seconds'])}. The model and report.html are in {output_dir}.")
    if result.hub_model_id:
        print(f"Pushed to {result.hub_model_id}.")
