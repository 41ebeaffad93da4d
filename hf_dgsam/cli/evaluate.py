import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import datasets

from ..common.files import write_json, write_text
from ..common.outputs import writing
from ..data.tables.provenance import read_provenance
from ..metrics.summaries import Scores, flatten, groups_of, remarks_on, summarize
from ..reports.page import NEW, TRAINED, by_standing
from ..serving.evaluation_page import evaluation_page
from ..serving.model import SavedModel
from ..serving.reading import only_domains
from .data_flags import load_from_flags
from .printing import print_scores

SETTINGS = ("positive_class", "worst_group_column", "evaluate_modules", "evaluate_kwargs")


def run(arguments: Namespace) -> None:
    with ExitStack() as stack:
        output, html = (path and stack.enter_context(writing(path)) for path in (arguments.output, arguments.html))
        dataset = load_from_flags(arguments, arguments.model_name_or_path)
        saved = SavedModel.load(arguments.model_name_or_path, dataset)
        dataset = saved.without_seen_rows(dataset)
        scores, outputs = _score(saved, dataset, arguments), saved.outputs(arguments.positive_class)
        parts = by_standing(scores, saved.sites_trained_on(list(scores)))
        if groups_of(scores):  # whose rows are pooled over the sites of one standing
            parts = {
                kind: _score(saved, only_domains(dataset, list(part)), arguments) if len(parts) > 1 else scores
                for kind, part in parts.items()
            }
        if output:
            write_json(output, _flat(scores, parts))
        if html:
            model, data = Path(arguments.model_name_or_path).absolute().name, read_provenance(dataset).get("source")
            page = evaluation_page(saved, dataset, scores, outputs, arguments.batch_size)
            write_text(html, page.render(f"The model {model} on {data or 'the data'}"))
    for remark in remarks_on(scores):
        print(f"warning: {remark}", file=sys.stderr)
    print_scores({"trained on" if kind == TRAINED else "test": part for kind, part in parts.items()}, outputs)
    if arguments.html:
        print(f"\nWrote {arguments.html}. It shows rows of the data, so share it as you would share those.")


def _score(saved: SavedModel, dataset: datasets.Dataset, arguments: Namespace) -> Scores:
    return saved.score(dataset, arguments.batch_size, **{name: getattr(arguments, name) for name in SETTINGS})


def _flat(scores: Scores, parts: dict[str, Scores]) -> dict[str, Any]:
    """Every site has its own keys. Those that the model trained on have their own summary."""
    if TRAINED not in parts:
        return flatten(scores, "test")
    pooled = {f"test_{key}" for key in summarize(scores)}
    by_site = {key: value for key, value in flatten(dict(scores), "test").items() if key not in pooled}
    trained = {f"trained_{key}": value for key, value in summarize(parts[TRAINED]).items()}
    return by_site | (flatten(parts[NEW], "test") if NEW in parts else {}) | trained
