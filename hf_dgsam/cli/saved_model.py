"""The commands that use a saved model: `evaluate`, `compare`, `predict`, `adapt`, `export` and `serve`."""

import importlib.util
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import datasets

from ..common.files import write_json, write_text
from ..common.formatting import percent
from ..common.types import Fields, Json, Row
from ..data.tables.provenance import read_provenance
from ..errors import UsageError, require
from ..metrics.summaries import Scores, flatten, groups_of, remarks_on, summarize
from ..reports.adaptation import describe_adaptation, recall_table
from ..reports.grid import Grid
from ..reports.page import NEW, TRAINED, by_standing
from ..reports.reference import require_coverage
from ..reports.score_table import OPERATING_HEADER, operating_cells
from ..serving import predictions
from ..serving.adapt import adapt
from ..serving.compare import compare, comparison_table
from ..serving.evaluation_page import evaluation_page
from ..serving.local_labels import WEIGHT_COLUMN, with_rows_to_label
from ..serving.model import SavedModel
from ..serving.new_data import NewDataCheck
from ..serving.reading import READING_OPTIONS, load_for_model, only_domains
from ..serving.to_onnx import export_onnx
from ..tasks import find_task
from .output import print_scores, print_table, writing_if_given

SCORING_FLAGS = ("positive_class", "worst_group_column", "evaluate_modules", "evaluate_kwargs")
ADAPTING_FLAGS = ("metric", "has_all_classes", "batch_size", "overwrite_output_dir")
MOST_CLASSES = 20
SERVER_THREADS = 8


def _given(arguments: Namespace, names: Iterable[str]) -> Fields:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def load_from_flags(arguments: Namespace, model: str, *, needs_labels: bool = True) -> datasets.Dataset:
    return load_for_model(model, None, _given(arguments, READING_OPTIONS), needs_labels=needs_labels)


def run_evaluate(arguments: Namespace) -> None:
    with writing_if_given(arguments.output) as output, writing_if_given(arguments.html) as html:
        dataset = load_from_flags(arguments, arguments.model_name_or_path)
        saved = SavedModel.load(arguments.model_name_or_path, dataset)
        dataset = saved.without_seen_rows(dataset)
        score = partial(saved.score, batch_size=arguments.batch_size, settings=_given(arguments, SCORING_FLAGS))
        scores, outputs = score(dataset), saved.outputs(arguments.positive_class)
        parts = by_standing(scores, saved.sites_trained_on(list(scores)))
        if groups_of(scores):  # whose rows are pooled over the sites of one standing
            for kind, part in parts.items():
                parts[kind] = score(only_domains(dataset, list(part))) if len(parts) > 1 else scores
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


def _flat(scores: Scores, parts: dict[str, Scores]) -> Json:
    """Every site has its own keys. Those that the model trained on have their own summary."""
    if TRAINED not in parts:
        return flatten(scores, "test")
    pooled = {f"test_{key}" for key in summarize(scores)}
    by_site = {key: value for key, value in flatten(dict(scores), "test").items() if key not in pooled}
    trained = {f"trained_{key}": value for key, value in summarize(parts[TRAINED]).items()}
    return by_site | (flatten(parts[NEW], "test") if NEW in parts else {}) | trained


def run_compare(arguments: Namespace) -> None:
    with writing_if_given(arguments.output) as output:
        data = [load_from_flags(arguments, name) for name in arguments.models]
        models = list(map(SavedModel.load, arguments.models, data))
        comparison = compare(models, data, arguments.batch_size, arguments.metric, arguments.positive_class)
        if output:
            write_json(output, comparison)
    print_table(comparison_table(comparison, arguments.models))


def run_predict(arguments: Namespace) -> None:
    if arguments.coverage is not None:
        require_coverage(arguments.coverage)
    with predictions.writing_predictions(arguments.output) as path:
        dataset = load_from_flags(arguments, arguments.model_name_or_path, needs_labels=False)
        saved = SavedModel.load(arguments.model_name_or_path, dataset)
        check, label = NewDataCheck(saved, dataset), predictions.name_in_output(dataset, "label")
        records: Iterable[Row] = predictions.predict_rows(check, arguments.batch_size, arguments.coverage)
        if arguments.least_certain_first:
            records = predictions.least_certain_first(saved, records)
        if arguments.to_label is not None:
            require(saved.task.row_losses, f"adapt takes no labels for {saved.task.name}. Leave out to_label.")
            records = with_rows_to_label(saved, list(records), arguments.to_label, label)
        count = predictions.write_predictions(records, path)
    print(f"Wrote {count} predictions to {arguments.output}.")
    if mix := sorted(check.class_mix().items(), key=lambda each: -max(each[1]))[:MOST_CLASSES]:
        rows = [[name, *map(percent, shares)] for name, shares in mix]
        print_table(Grid("", ["Class", "Predicted here, %", "At a source site, %"], rows))
    if arguments.to_label is not None:
        print(f"\nFill in `{label}` for the first {arguments.to_label} rows, which have a {WEIGHT_COLUMN}. Then run:")
        print(f"    {shlex.join(_adapt_command(arguments, has_files='path' in dataset.column_names))}")


def _adapt_command(arguments: Namespace, has_files: bool) -> list[str]:
    source = arguments.dataset_name
    folder = arguments.data_dir or (source if os.path.isdir(source) else os.path.dirname(source) or ".")
    words = ["hf-dgsam", "adapt", "--model_name_or_path", arguments.model_name_or_path]
    words += ["--dataset_name", str(arguments.output), *(["--data_dir", folder] if has_files else [])]
    words += ["--text_column", "text"] if arguments.text_column else []  # its name in the output
    return [*words, "--output_dir", "adapted"]


def run_adapt(arguments: Namespace) -> None:
    flags = _given(arguments, [*ADAPTING_FLAGS, *READING_OPTIONS])
    found = adapt(arguments.model_name_or_path, arguments.dataset_name, arguments.output_dir, **flags)
    print(*describe_adaptation(found), sep="\n")
    if found["recall"]:
        print_table(recall_table(found))
    if rows := [[when, *operating_cells(point)] for when, point in found["operating_points"].items()]:
        print_table(Grid("Operating point", ["", *OPERATING_HEADER], rows))
    print(f"\nSaved in {arguments.output_dir}.")


def run_export(arguments: Namespace) -> None:
    files, difference = export_onnx(arguments.model_name_or_path, arguments.output)
    print(f"Wrote {', '.join(map(str, files))}.")
    print(f"In ONNX Runtime, its outputs for three batches are within {difference:.1g} of the model's.")


def run_serve(arguments: Namespace) -> None:
    missing = [each for each in ("flask", "waitress") if importlib.util.find_spec(each) is None]
    require(not missing, f"serve needs {' and '.join(missing)}. Run: pip install 'hf_dgsam[serve]'")
    require(
        0 <= arguments.port < 2**16 and 0 < arguments.max_mib < 2**20, "port must be 0 to 65535, and max_mib above 0."
    )
    import waitress

    from ..serving.server import create_app, is_loopback

    if arguments.task:
        find_task(arguments.task)
    host, max_bytes = arguments.host, round(arguments.max_mib * 2**20)
    app = create_app(arguments.model_name_or_path, max_bytes, arguments.coverage, is_loopback(host))
    try:  # waitress stores a whole body first, so it refuses the far too large ones itself
        server = waitress.create_server(
            app, host=host, port=arguments.port, threads=SERVER_THREADS, max_request_body_size=4 * max_bytes
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot listen on {host}, port {arguments.port}: {error}. Choose another.") from error
    port = getattr(server, "effective_port", arguments.port)
    print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. Ctrl+C stops it.", flush=True)
    server.run()
