from argparse import Namespace

from ..common.files import require_replaceable, write_json, writing_output
from ..evaluation.metrics import flatten
from ..experiments.saved_model import evaluate_model
from .data_flags import load_from_flags
from .printing import print_scores


def run(arguments: Namespace) -> None:
    require_replaceable(arguments.output)
    scores = evaluate_model(arguments.model_name_or_path, load_from_flags(arguments), arguments.batch_size)
    print_scores({"test": scores})
    if arguments.output:
        with writing_output(arguments.output):
            write_json(arguments.output, flatten(scores, "test"))
