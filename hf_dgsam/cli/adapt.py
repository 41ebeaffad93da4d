from argparse import Namespace

from ..data.groups import with_groups
from ..experiments.saved.adapt import adapt, describe_adaptation
from ..results.score_table import operating_table
from .data_flags import load_from_flags
from .printing import print_table


def run(arguments: Namespace) -> None:
    name, output_dir = arguments.model_name_or_path, arguments.output_dir
    dataset = with_groups(load_from_flags(arguments, name), arguments.group_column)
    found = adapt(name, dataset, output_dir, arguments.batch_size, arguments.metric, arguments.overwrite_output_dir)
    print(*describe_adaptation(found), sep="\n")
    if points := found["operating_points"]:
        rows = [operating_table({when: point})[1][0] for when, point in points.items()]
        print_table(["", *operating_table({})[0][1:]], rows, "Operating point")
    print(f"\nSaved in {output_dir}.")
