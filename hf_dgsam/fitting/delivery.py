"""The run on all source sites, and putting its model into `output_dir` with the files that describe the fit."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import ModelCard

from ..common.compat import selected_rows
from ..common.files import explaining_failed_writes, read_json, write_json, write_text
from ..common.types import Fields, Json, Row
from ..data.tables.columns import named_values, undecoded
from ..data.tables.provenance import read_provenance, with_provenance
from ..engine.evaluation.suspect_labels import rank_labels
from ..metrics.details import restored_scores, stored_details
from ..metrics.summaries import Scores
from ..reports.description import read_description, write_description
from ..reports.hub import publish
from ..reports.hub.card import build_card
from ..reports.hub.publish import Destination
from ..reports.hub.redact import redact
from ..reports.record import RunRecord
from ..reports.reference import read_reference, write_reference
from ..reports.store import FILE_NAME, LEFT_OUT_OUTPUTS, WORK_FOLDER, read_result, write_outputs
from ..serving.predictions import known_columns, write_predictions
from ..sweeps.jobs import JOB_FILE, Job
from ..sweeps.launching import LOG_NAME
from ..tasks.outputs import Outputs
from ..trainer.output_dir import DESCRIPTIONS, FIT_FILES, FOR_NEW_SITES, KEPT_OUTPUTS, SCORES, RunFolder
from ..trainer.runs.experiment import Experiment, write_recipe
from .answers import verdict_of
from .calibration import calibration_fields, with_sets
from .devices import with_fallbacks
from .problem import Predicted, Problem
from .result import fit_as_markdown, render_fit_page
from .runs import RUNS_FOLDER
from .schedule import Contender, final_length
from .search import Search
from .summary import Findings, baseline_scores

RECORD_FILE = "record.json"
MOST_SUSPECTS_SHOWN = 8


def _save_record(experiment: Experiment) -> None:
    """So that a later call can write another card, or push, without training again."""
    record, folder = experiment.trainer.run_record(), experiment.output_dir
    details = {prefix: stored_details(scores) for prefix, scores in record.scores.items()}
    not_the_models = {*SCORES, *DESCRIPTIONS, JOB_FILE, LOG_NAME}
    files = [path.name for path in folder.glob("[!.]*") if path.is_file() and path.name not in not_the_models]
    write_json(folder / RECORD_FILE, {"record": vars(record), "details": details, "files": sorted(files)})


def read_record(output_dir: Path, refit: str) -> tuple[RunRecord, list[str]]:
    """And the names of the model's files."""
    path = output_dir / WORK_FOLDER / refit / RECORD_FILE
    stored = read_json(path, "Delete it, and run the same command again.", ["record"])
    record = RunRecord.from_stored(stored["record"])
    scores: dict[str, Scores] = {
        prefix: {name: restored_scores(values, stored["details"][prefix].get(name)) for name, values in each.items()}
        for prefix, each in record.scores.items()
    }
    return replace(record, scores=scores, recipe=record.recipe | {"output_dir": str(output_dir)}), stored["files"]


def _with_findings(record: RunRecord, summary: Json, hide_names: bool) -> RunRecord:
    recipe = record.recipe | ({"hide_domain_names": True} if hide_names else {})
    warnings = list(dict.fromkeys([*record.warnings, *summary["notices"]]))
    return replace(record, recipe=recipe, fit=summary, warnings=warnings)


def _card(record: RunRecord, repo_id: str) -> ModelCard:
    return build_card(record, repo_id, fit_as_markdown(record.fit or {}))


def _copy(names: Iterable[str], source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in names:
        shutil.copyfile(source / name, target / name)


def _train_on_all(search: Search, chosen: Contender, calibration: Fields, finished: bool) -> Job:
    problem, runs = search.problem, search.runs
    split = problem.split_fields(None, search.probe.per_site if chosen.is_probe and search.probe else None)
    if not finished and problem.held_out:
        split["skip_domain"] = [*split.pop("test_domain"), *problem.skipped]
    if chosen.is_probe:
        job = runs.job(chosen, split | calibration)
    elif "validation_fraction" not in calibration and (resuming := runs.resuming_fields(chosen)):
        job = runs.job(chosen, split | calibration | resuming)
    else:
        updates, seconds = final_length(chosen, search.clock, chosen.fields["max_steps"])
        # The folds' threshold holds only for a run of their length.
        seconds = max(seconds, updates * chosen.costs.update) if problem.given.get("min_sensitivity") else seconds
        job = runs.job(chosen, split | calibration | {"max_steps": updates}, seconds)
    if job.finished and not ((job.folder / RECORD_FILE).is_file() and RunFolder(job.folder).has_whole_model()):
        shutil.rmtree(job.folder)
    return runs.run_here(job, _save_record)


def deliver(search: Search, chosen: Contender, call: Json, hide_names: bool, *, finished: bool) -> Json:
    """The model before it stays in place until this one is whole."""
    output_dir, problem, folder = search.runs.output_dir, search.problem, RunFolder(search.runs.output_dir)
    calibration, baseline = calibration_fields(problem, chosen.predicted), baseline_scores(problem, chosen, finished)
    job = with_fallbacks(lambda _: _train_on_all(search, chosen, calibration, finished), chosen.fields)
    refit = job.folder.relative_to(output_dir / WORK_FOLDER).as_posix()
    record, model_files = read_record(output_dir, refit)
    found = Findings(search, chosen, calibration, record)
    summary = found.summary(baseline, read_result(job.folder / FILE_NAME), finished)
    summary |= {"call": call, "refit": refit, "request": search.state.request}
    summary["verdict"], description = verdict_of(summary), read_description(str(job.folder))
    hide_names, title = hide_names or description.hide_names, output_dir.absolute().name
    record, left_out, if_adapted = _with_findings(record, summary, hide_names), found.left_out, found.if_adapted
    folder.require_replaceable_run()
    folder.require_not_the_start(chosen.fields["model_name_or_path"])
    stale = folder.earlier_checkpoints()  # and another model's tokenizer files, say, could be loaded with this one
    with explaining_failed_writes(output_dir), folder.publishing(guarded=True, stale=stale) as staging:
        _copy([*model_files, *SCORES], job.folder, staging)
        if reference := read_reference(staging):
            write_reference(staging, with_sets(reference, problem, left_out, if_adapted))
        write_description(staging, replace(description, metric=problem.metric, hide_names=hide_names))
        write_recipe(staging, record.recipe)
        write_text(staging / "README.md", str(_card(redact(record, hide_names), title)))
        write_json(staging / FIT_FILES[0], summary)
        suspects = _write_suspects(staging / FIT_FILES[2], problem, if_adapted or left_out, record.outputs())
        write_text(staging / FIT_FILES[1], render_fit_page(title, summary, suspects))
        if outputs := {site: (own.logits, own.labels) for site, own in chosen.predicted.items() if left_out}:
            write_outputs(staging / LEFT_OUT_OUTPUTS, outputs)
    for run in (output_dir / RUNS_FOLDER).glob("*/*"):
        if finished or run == job.folder:
            RunFolder(run).remove_weights()
    return summary


def push(output_dir: Path, summary: Json, repo_id: str, destination: Destination, hide_names: bool) -> None:
    record, model_files = read_record(output_dir, summary["refit"])
    model_files = [name for name in model_files if name not in FOR_NEW_SITES and not fnmatch(name, KEPT_OUTPUTS)]
    copy_model = partial(_copy, model_files, output_dir)
    record = _with_findings(record, summary, hide_names := hide_names or read_description(str(output_dir)).hide_names)
    folder = publish.stage(output_dir, copy_model, record, partial(_card, repo_id=repo_id), hide_names)
    publish.upload(folder, repo_id, destination, "End of fit")


def _write_suspects(path: Path, problem: Problem, predicted: Predicted, outputs: Outputs) -> list[Row]:
    """Every row that was left out, the likeliest error first. Returns the first few that the model disagrees with."""
    if not predicted or (found := rank_labels(problem.task, predicted)) is None:
        return []
    rows = problem.dataset.select(found.rows, keep_in_memory=True)
    own = known_columns(with_provenance(rows, names_in_output=read_provenance(rows).get("source_columns", {})))
    numbers, labels = selected_rows(rows).to_pylist(), named_values(rows, problem.task.labels.column)  # type: ignore[union-attr]
    plain = Outputs(outputs.classes, outputs.positive_class)
    guesses = [problem.task.describe(each, plain)["prediction"] for each in torch.from_numpy(found.logits)]
    added = {"row": numbers, "prediction": guesses, "score_of_doubt": found.doubts.round(3).tolist()}
    table = own | added
    write_predictions((dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)), path)
    stored, sites = undecoded(rows), named_values(rows, "domain")
    return [
        dict.fromkeys(("images", "words"))
        | problem.modality.show(stored[place])
        | {"row": numbers[place], "facts": {"Site": sites[place], "Label": labels[place], "Looks like": guesses[place]}}
        for place in range(min(MOST_SUSPECTS_SHOWN, len(rows)))
        if guesses[place] != labels[place]
    ]
