import sys
from argparse import Namespace
from pathlib import Path

from ..common.files import require_replaceable, write_json, write_text, writing_output
from ..data.groups import with_groups
from ..experiments.saved.model import SavedModel
from ..metrics.summaries import flatten, remarks_on
from ..results.page import render_page
from ..tables.provenance import read_provenance
from .data_flags import load_from_flags
from .printing import print_scores

SETTINGS = ("positive_class", "worst_group_column", "evaluate_modules", "evaluate_kwargs")


def run(arguments: Namespace) -> None:
    for path in (arguments.output, arguments.html):
        require_replaceable(path)
    dataset = with_groups(load_from_flags(arguments, arguments.model_name_or_path), arguments.group_column)
    saved = SavedModel.load(arguments.model_name_or_path, dataset)
    settings = {name: getattr(arguments, name) for name in SETTINGS}
    scores = saved.score(dataset, arguments.batch_size, **settings)
    for remark in remarks_on(scores):
        print(f"warning: {remark}", file=sys.stderr)
    outputs = saved.outputs(arguments.positive_class)
    print_scores({"test": scores}, outputs)
    if arguments.output:
        with writing_output(arguments.output):
            write_json(arguments.output, flatten(scores, "test"))
    if arguments.html:
        title = (
            f"Model {Path(arguments.model_name_or_path).name} on {read_provenance(dataset).get('source', 'the data')}"
        )
        with writing_output(arguments.html):
            write_text(arguments.html, render_page(title, scores, saved.task, outputs, dataset))
        print(f"\nWrote {arguments.html}. It shows rows of the data, so share it as you would share those.")
