import sys
from argparse import Namespace
from pathlib import Path

from ..common.files import require_replaceable, write_json, write_text, writing_output
from ..data.provenance import read_provenance
from ..evaluation.metrics import flatten, remarks_on
from ..evaluation.outputs import Outputs
from ..experiments.saved_model import SavedModel, evaluate_model
from ..models.labels import stored_thresholds
from ..results.page import render_page
from .data_flags import load_from_flags
from .printing import print_scores


def run(arguments: Namespace) -> None:
    for path in (arguments.output, arguments.html):
        require_replaceable(path)
    dataset = load_from_flags(arguments)
    saved = SavedModel.load(arguments.model_name_or_path, dataset)
    scores = evaluate_model(
        saved, dataset, arguments.batch_size, arguments.positive_class, arguments.worst_group_column
    )
    for remark in remarks_on(scores):
        print(f"warning: {remark}", file=sys.stderr)
    print_scores({"test": scores})
    if arguments.output:
        with writing_output(arguments.output):
            write_json(arguments.output, flatten(scores, "test"))
    if arguments.html:
        title = (
            f"Model {Path(arguments.model_name_or_path).name} on {read_provenance(dataset).get('source', 'the data')}"
        )
        outputs = Outputs(
            saved.outputs, saved.is_multi_label, arguments.positive_class, stored_thresholds(saved.model), None
        )
        with writing_output(arguments.html):
            write_text(arguments.html, render_page(title, scores, outputs, dataset))
        print(f"\nWrote {arguments.html}. It shows rows of the data, so share it as you would share those.")
