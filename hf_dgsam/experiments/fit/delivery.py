"""The refit, and putting it into `output_dir` with the files that describe the fit."""

import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ...common.files import explaining_failed_writes, read_json, write_json, write_text
from ...hub import publish
from ...hub.card import build_card
from ...hub.publish import Destination
from ...hub.redact import redact
from ...metrics.details import restored_scores, stored_details
from ...metrics.summaries import Scores
from ...results.description import read_description, write_description
from ...results.estimate import make_estimate, with_updates
from ...results.fit_page import render_fit_page
from ...results.kept_outputs import LEFT_OUT_OUTPUTS, write_outputs
from ...results.record import RunRecord, public_recipe
from ...results.reference import read_reference, write_reference
from ...results.store import WORK_FOLDER, read_fit
from ...training.output_dir import DESCRIPTIONS, FIT_FILES, FOR_NEW_SITES, SCORES, RunFolder
from ..run.experiment import Experiment, write_recipe
from ..sweeps.jobs import JOB_FILE, Job
from ..sweeps.launching import LOG_NAME
from .choice import merit
from .final import Final
from .findings import describe_choice, describe_outcome
from .left_out import LeftOut
from .runs import adapted_of
from .search import Search
from .state import FORMAT_VERSION

RECORD_FILE = "record.json"
Summary = dict[str, Any]
"""The content of `fit.json`."""


class Delivery(NamedTuple):
    output_dir: Path
    hide_names: bool
    call: dict[str, Any]


def read_summary(output_dir: Path) -> Summary | None:
    """Of the fit whose model the folder holds. None also if a file of the model is damaged."""
    folder, path = RunFolder(output_dir), output_dir / FIT_FILES[0]
    if not (path.is_file() and (output_dir / SCORES[0]).is_file() and folder.has_whole_model()):
        return None
    return read_fit(path)


def has_answered(summary: Summary, request: str, limit: float, output_dir: Path) -> bool:
    """Whether the folder holds a finished fit with the same settings and at least this time limit."""
    is_whole = summary["finished"] and (output_dir / WORK_FOLDER / summary["refit"] / RECORD_FILE).is_file()
    return is_whole and summary["request"] == request and summary["time_limit"] >= limit


def _save_record(is_open_ended: bool, experiment: Experiment) -> None:
    """So that a later call can write another card, or push, without training again."""
    record, folder = experiment.trainer.run_record(), experiment.output_dir
    if is_open_ended:
        record = replace(record, recipe=record.recipe | {"max_steps": record.updates})
    details = {prefix: stored_details(scores) for prefix, scores in record.scores.items()}
    not_the_models = {*SCORES, *DESCRIPTIONS, JOB_FILE, LOG_NAME}
    files = [path.name for path in folder.glob("[!.]*") if path.is_file() and path.name not in not_the_models]
    write_json(folder / RECORD_FILE, {"record": vars(record), "details": details, "files": sorted(files)})


def _read_record(output_dir: Path, refit: str) -> tuple[RunRecord, list[str]]:
    """And the names of the model's files."""
    stored = read_json(
        output_dir / WORK_FOLDER / refit / RECORD_FILE, "Delete it, and run the same command again.", ["record"]
    )
    record = RunRecord.from_stored(stored["record"])
    scores: dict[str, Scores] = {
        prefix: {name: restored_scores(values, stored["details"][prefix].get(name)) for name, values in each.items()}
        for prefix, each in record.scores.items()
    }
    return replace(record, scores=scores, recipe=record.recipe | {"output_dir": str(output_dir)}), stored["files"]


def _with_findings(record: RunRecord, summary: Summary, hide_names: bool) -> RunRecord:
    recipe = record.recipe | ({"hide_domain_names": True} if hide_names else {})
    warnings = list(dict.fromkeys([*record.warnings, *summary["notices"]]))
    return replace(record, recipe=recipe, fit=summary, warnings=warnings)


def _copy(names: Iterable[str], source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in names:
        shutil.copyfile(source / name, target / name)


def _refit(search: Search, job: Job, final: Final) -> None:
    if not ((job.folder / RECORD_FILE).is_file() and RunFolder(job.folder).has_whole_model()):
        shutil.rmtree(job.folder, ignore_errors=True)
        search.runs.run_here(job, final.deadline, partial(_save_record, final.is_open_ended))


def deliver(search: Search, final: Final, to: Delivery, *, finished: bool) -> Summary:
    """Refit the choice so far. The model before it stays in place until this one is whole."""
    output_dir, hide_names, call = to
    chosen, folder, earlier = final.candidate, RunFolder(output_dir), read_summary(output_dir)
    job = search.runs.refit(chosen, final.rows, scores_held_out=finished)
    refit = job.folder.relative_to(output_dir / WORK_FOLDER).as_posix()
    # A refit keeps its weights until they are in place, and one of other data may have had the same name.
    was_delivered = (job.folder / RECORD_FILE).is_file() and not RunFolder(job.folder).holds_a_model()
    is_new = earlier is None or earlier["refit"] != refit or not was_delivered
    if is_new:
        search.clock.show(f"refitting {chosen.name}")
        _refit(search, job, final)
    record, model_files = _read_record(output_dir, refit)
    left_out = LeftOut(search, final, record)
    summary = _summarize(search, record, final, left_out, finished) | {"call": call}
    summary |= {"adapted": _adapted(search, job.folder), "refit": refit, "request": search.state.request}
    description = read_description(str(job.folder if is_new else output_dir))
    hide_names = hide_names or description.hide_names
    record = _with_findings(record, summary, hide_names)
    if is_new:
        folder.require_replaceable_run()
        folder.require_not_the_start(chosen.model)
    # Another model's tokenizer files, say, could be loaded with a new one.
    stale = folder.earlier_checkpoints() if is_new else None
    with explaining_failed_writes(output_dir), folder.publishing(guarded=True, stale=stale) as staging:
        _copy([*model_files, *SCORES] if is_new else [], job.folder, staging)
        if reference := read_reference(staging if is_new else output_dir):
            write_reference(staging, left_out.in_reference(reference))
        write_description(staging, replace(description, metric=search.problem.metric, hide_names=hide_names))
        write_recipe(staging, record.recipe)
        write_text(staging / "README.md", str(build_card(redact(record, hide_names), output_dir.absolute().name)))
        write_json(staging / FIT_FILES[0], summary)
        write_text(staging / FIT_FILES[1], render_fit_page(output_dir.absolute().name, summary))
        if outputs := search.board.left_out_outputs(search.board.chosen):
            write_outputs(staging / LEFT_OUT_OUTPUTS, outputs)
    RunFolder(job.folder).remove_weights()
    return summary


def _adapted(search: Search, refit: Path) -> Summary | None:
    """The choice's scores after `adapt` without labels, if its runs have any."""
    metric, board = search.problem.metric, search.board
    left_out, held_out = board.adapted(board.chosen, search.problem.folds), adapted_of(refit)
    if not (left_out or held_out):
        return None
    domains = {name: scores.get(metric) for name, (_, scores) in sorted(left_out.items())}
    known = [score for score in domains.values() if score is not None]
    return {
        "mean": fmean(known) if known else None,
        "domains": domains,
        "held_out": {name: scores.get(metric) for name, (_, scores) in held_out.items()},
        "outcomes": {name: outcome for name, (outcome, _) in (left_out | held_out).items()},
    }


def _summarize(search: Search, record: RunRecord, final: Final, left_out: LeftOut, finished: bool) -> Summary:
    problem, clock, metric, board = search.problem, search.clock, search.problem.metric, search.board
    leaderboard, chosen, estimate = [], board.chosen, board.estimate()
    for candidate in sorted(board.entries, key=lambda each: -merit(board.scores(each), metric)):
        scores = make_estimate(board.scores(candidate), metric, left_out=False, nested=False)
        leaderboard.append(
            {"name": candidate.name}
            | {key: scores[key] for key in ("mean", "worst", "domains")}
            | {"seconds": round(board.seconds(candidate), 1), "recipe": public_recipe(candidate.fields)}
            | {"rows_per_second": round(1 / search.planner.row_seconds(candidate), 1)}
        )
    if chosen.is_timed:
        estimate = with_updates(estimate, chosen.fields["max_steps"], record.updates)
    held_out = {name: values[metric] for name, values in record.scores.get("test", {}).items()}
    return {
        "format_version": FORMAT_VERSION,
        "task": problem.task.name,
        "chosen": chosen.name,
        "why": describe_choice(search),
        "estimate": estimate | left_out.for_estimate(),
        "classes": left_out.recalls(),
        "held_out": {name: None if math.isnan(score) else score for name, score in held_out.items()},
        "leaderboard": leaderboard,
        "not_tried": dict(search.planner.not_tried),
        "findings": list(describe_outcome(search, final, record, finished)),
        "notices": list(dict.fromkeys([*problem.notices, *record.warnings])),
        "rows": {
            "source": sum(problem.sizes.values()),
            "compared": problem.rows(search.planner.samples(chosen, problem.choosing_folds[0])[0]),
            "refit": sum(record.source_rows.values()),
        },
        "seconds": round(clock.spent, 1),
        "time_limit": clock.limit,
        "finished": finished,
    }


def hide_names_from_now_on(output_dir: Path) -> None:
    """For a fit that had finished before the user asked."""
    description = replace(read_description(str(output_dir)), hide_names=True)
    with RunFolder(output_dir).publishing(guarded=True) as staging:
        write_description(staging, description)


def push(output_dir: Path, summary: Summary, repo_id: str, destination: Destination, hide_names: bool) -> None:
    record, model_files = _read_record(output_dir, summary["refit"])
    copy_model = partial(_copy, [name for name in model_files if name not in FOR_NEW_SITES], output_dir)
    record = _with_findings(record, summary, hide_names := hide_names or read_description(str(output_dir)).hide_names)
    folder = publish.stage(output_dir, copy_model, record, partial(build_card, repo_id=repo_id), hide_names)
    publish.upload(folder, repo_id, destination, "End of fit")
