from argparse import Namespace

from ..experiments.saved.predictions import predict_rows, write_predictions
from .data_flags import load_from_flags


def run(arguments: Namespace) -> None:
    dataset = load_from_flags(arguments, arguments.model_name_or_path, optional_columns=True)
    count = write_predictions(
        predict_rows(arguments.model_name_or_path, dataset, arguments.batch_size), arguments.output
    )
    print(f"Wrote {count} predictions to {arguments.output}.")
