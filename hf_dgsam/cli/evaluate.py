import sys
from argparse import Namespace
from pathlib import Path

from ..common.files import require_replaceable, write_json, write_text, writing_output
from ..data.groups import with_groups
from ..experiments.saved.evaluation_page import evaluation_page, sites_trained_on
from ..experiments.saved.model import SavedModel
from ..metrics.summaries import flatten, groups_of, remarks_on
from ..results.page import TRAINED, by_standing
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
    parts = by_standing(scores, None if groups_of(scores) else sites_trained_on(saved, list(scores)))
    print_scores({"trained on" if kind == TRAINED else "test": part for kind, part in parts.items()}, outputs)
    if arguments.output:
        with writing_output(arguments.output):
            write_json(arguments.output, flatten(scores, "test"))
    if arguments.html:
        model, data = Path(arguments.model_name_or_path).absolute().name, read_provenance(dataset).get("source")
        page = evaluation_page(saved, dataset, scores, outputs, arguments.batch_size)
        with writing_output(arguments.html):
            write_text(arguments.html, page.render(f"The model {model} on {data or 'the data'}"))
        print(f"\nWrote {arguments.html}. It shows rows of the data, so share it as you would share those.")
