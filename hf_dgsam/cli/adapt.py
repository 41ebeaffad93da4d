from argparse import Namespace

from ..reports.adaptation import describe_adaptation, recall_table
from ..reports.score_table import operating_table
from ..serving.adapt import adapt
from .data_flags import reading_flags
from .printing import print_table, quiet_libraries


def run(arguments: Namespace) -> None:
    quiet_libraries()
    own = {
        name: getattr(arguments, name) for name in ("metric", "has_all_classes", "batch_size", "overwrite_output_dir")
    }
    model, output_dir = arguments.model_name_or_path, arguments.output_dir
    found = adapt(model, arguments.dataset_name, output_dir, **own, **reading_flags(arguments))
    print(*describe_adaptation(found), sep="\n")
    if found["recall"]:
        print_table(*recall_table(found))
    if points := found["operating_points"]:
        rows = [operating_table({when: point})[1][0] for when, point in points.items()]
        print_table(["", *operating_table({})[0][1:]], rows, "Operating point")
    print(f"\nSaved in {output_dir}.")
