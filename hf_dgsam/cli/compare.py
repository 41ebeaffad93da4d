from argparse import Namespace

from ..common.files import require_replaceable, write_json, writing_output
from ..data.groups import with_groups
from ..experiments.saved.compare import compare, comparison_table, verdict
from ..experiments.saved.model import SavedModel
from .data_flags import load_from_flags
from .printing import print_table


def run(arguments: Namespace) -> None:
    require_replaceable(arguments.output)
    data = [with_groups(load_from_flags(arguments, name), arguments.group_column) for name in arguments.models]
    models = list(map(SavedModel.load, arguments.models, data))
    comparison = compare(models, data, arguments.batch_size, arguments.metric, arguments.positive_class)
    print_table(*comparison_table(comparison))
    print("", *verdict(comparison, arguments.models), sep="\n")
    if arguments.output:
        with writing_output(arguments.output):
            write_json(arguments.output, comparison)
