from argparse import Namespace
from contextlib import nullcontext

from ..common.files import write_json
from ..common.outputs import writing
from ..serving.compare import compare, comparison_table, verdict
from ..serving.model import SavedModel
from .data_flags import load_from_flags
from .printing import print_table


def run(arguments: Namespace) -> None:
    with writing(arguments.output) if arguments.output else nullcontext() as output:
        data = [load_from_flags(arguments, name) for name in arguments.models]
        models = list(map(SavedModel.load, arguments.models, data))
        comparison = compare(models, data, arguments.batch_size, arguments.metric, arguments.positive_class)
        if output:
            write_json(output, comparison)
    print_table(*comparison_table(comparison))
    print("", *verdict(comparison, arguments.models), sep="\n")
