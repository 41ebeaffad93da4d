from argparse import Namespace

from ..serving.soup import make_soup
from .printing import SPLIT_NAMES, print_scores, quiet_libraries


def run(arguments: Namespace) -> None:
    quiet_libraries()
    moved = {key: value for key in ("dataset_name", "data_dir") if (value := getattr(arguments, key))}
    record = make_soup(
        arguments.runs,
        arguments.output_dir,
        greedy=arguments.greedy,
        data_fields=moved,
        batch_size=arguments.batch_size,
    )
    if record.scores:
        print_scores({SPLIT_NAMES[prefix]: scores for prefix, scores in record.scores.items()}, record.outputs())
    print(f"\n{record.weights}\nHeld out in every run: {', '.join(record.held_out) or 'no domain'}.")
    print(f"Saved in {arguments.output_dir}.")
