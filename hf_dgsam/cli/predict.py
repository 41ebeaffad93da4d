import os
import shlex
from argparse import Namespace

from ..common.formatting import percent
from ..errors import require
from ..reports.reference import require_coverage
from ..serving.local_labels import WEIGHT_COLUMN, with_rows_to_label
from ..serving.model import SavedModel
from ..serving.new_data import NewDataCheck
from ..serving.predictions import (
    least_certain_first,
    name_in_output,
    predict_rows,
    write_predictions,
    writing_predictions,
)
from .data_flags import load_from_flags
from .printing import print_table

MOST_CLASSES = 20


def run(arguments: Namespace) -> None:
    if arguments.coverage is not None:
        require_coverage(arguments.coverage)
    with writing_predictions(arguments.output) as path:
        dataset = load_from_flags(arguments, arguments.model_name_or_path, needs_labels=False)
        saved = SavedModel.load(arguments.model_name_or_path, dataset)
        records = predict_rows(check := NewDataCheck(saved, dataset), arguments.batch_size, arguments.coverage)
        records = least_certain_first(saved, records) if arguments.least_certain_first else records
        label = name_in_output(dataset, "label")
        if arguments.to_label is not None:
            require(saved.task.row_losses, f"adapt takes no labels for {saved.task.name}. Leave out to_label.")
            records = iter(with_rows_to_label(saved, list(records), arguments.to_label, label))
        count = write_predictions(records, path)
    print(f"Wrote {count} predictions to {arguments.output}.")
    if mix := sorted(check.class_mix().items(), key=lambda each: -max(each[1]))[:MOST_CLASSES]:
        print_table(["Class", "Predicted here, %", "At a source site, %"], [[n, *map(percent, own)] for n, own in mix])
    if arguments.to_label is not None:
        print(f"\nFill in `{label}` for the first {arguments.to_label} rows, which have a {WEIGHT_COLUMN}. Then run:")
        print(f"    {shlex.join(_adapt_command(arguments, has_files='path' in dataset.column_names))}")


def _adapt_command(arguments: Namespace, has_files: bool) -> list[str]:
    source = arguments.dataset_name
    folder = arguments.data_dir or (source if os.path.isdir(source) else os.path.dirname(source) or ".")
    words = ["hf-dgsam", "adapt", "--model_name_or_path", arguments.model_name_or_path]
    words += ["--dataset_name", str(arguments.output), *["--data_dir", folder] * has_files]
    words += ["--text_column", "text"] * bool(arguments.text_column)  # its name in the output
    return [*words, "--output_dir", "adapted"]
