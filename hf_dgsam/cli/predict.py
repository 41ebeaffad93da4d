from argparse import Namespace

from ..experiments.saved.model import SavedModel
from ..experiments.saved.predictions import least_certain_first, predict_rows, write_predictions
from ..results.reference import require_coverage
from .data_flags import load_from_flags


def run(arguments: Namespace) -> None:
    if arguments.coverage is not None:
        require_coverage(arguments.coverage)
    dataset = load_from_flags(arguments, arguments.model_name_or_path, optional_columns=True)
    saved = SavedModel.load(arguments.model_name_or_path, dataset)
    records = predict_rows(saved, dataset, arguments.batch_size, arguments.coverage)
    records = least_certain_first(saved, records) if arguments.least_certain_first else records
    print(f"Wrote {write_predictions(records, arguments.output)} predictions to {arguments.output}.")
