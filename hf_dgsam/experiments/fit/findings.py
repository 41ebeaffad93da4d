"""A fit's plan and outcome in words. They go on the card, so they name no domain."""

from collections.abc import Iterator

import torch

from ...common.formatting import duration
from ...metrics.table import metric_named
from .choice import Gain, best, gain
from .ladder import Candidate
from .planning import Planner, uses_gpu
from .search import Search

METHODS = ("dgsam", "sdt")


def describe_comparison(planner: Planner) -> str:
    problem, rows = planner.problem, planner.state.rows
    domains, folds, total = len(problem.order), len(problem.folds), sum(problem.sizes.values())
    how = (
        "on source validation, since fewer than three source domains are too few to leave one out"
        if not problem.chooses_by_leaving_out
        else f"by leaving out each of the {domains} source domains in turn"
        if folds == domains
        else f"by leaving out each of {folds} groups of the {domains} source domains in turn"
    )
    sample = f"a sample of up to {rows:,} rows of each domain ({problem.rows(rows):,} of {total:,})"
    return f"Candidates are compared {how}, with {sample if problem.rows(rows) < total else f'all {total:,} rows'}."


def describe_plan(planner: Planner, workers: int) -> Iterator[str]:
    problem, ladder, state = planner.problem, planner.ladder, planner.state
    fields = planner.probes_of(state.models[0])[0].fields
    device = f"{workers} GPU(s)" if uses_gpu(fields) else f"{torch.get_num_threads()} CPU thread(s)"
    precision = next((name for name in ("bf16", "fp16") if fields.get(name)), "float32")
    task = f"{problem.modality.name} {problem.task.name}"
    yield f"The task is {task}, judged by {problem.metric}, on {device} in {precision}."
    yield describe_comparison(planner)
    for model in state.models:
        rate = 1 / planner.costs.extraction(model, 1)
        yield f"To try on {ladder.label(model)} ({rate:,.1f} rows a second): {'; '.join(ladder.probes)}."
    if ladder.tuning:
        yield f"Then from the best probe, while the time lasts: {'; '.join([*ladder.tuning, *ladder.finishing])}."


def _in_words(found: Gain, metric: str) -> str:
    if metric_named(metric).is_percent:
        return f"{100 * found.mean:+.1f} points, against a noise of {100 * found.noise:.1f}"
    return f"{found.mean:+.3g}, against a noise of {found.noise:.2g}"


def describe_outcome(search: Search, rows: int, trained: int, finished: bool) -> Iterator[str]:
    """`rows` are those of the refit, of which it `trained` on some."""
    problem, chosen = search.problem, search.chosen
    yield describe_comparison(search.planner)
    total = sum(problem.sizes.values())
    used = f"all {total:,} rows" if rows == total else f"a sample of {rows:,} of the {total:,} rows"
    kept = f", less {rows - trained:,} kept for validation" if trained < rows else ""
    yield f"The choice is {chosen.name}, refitted on {used} of the source domains{kept}."
    for name, fields in search.runs.smaller_batches.items():
        yield f"To fit into memory, {name} ran with {', '.join(f'{key}={value}' for key, value in fields.items())}."
    if not finished:
        yield "The fit has not finished, and this is its choice so far. The same command continues it."
        return
    if (leader := best([chosen, *search.board], search.scores, problem.metric)) is not chosen:
        lead = _in_words(gain(leader, chosen, search.scores, problem.metric), problem.metric)
        yield f"The best mean is that of {leader.name}, which leads the choice by {lead}."
    for method in METHODS:
        yield _verdict(search, method)


def _verdict(search: Search, method: str) -> str:
    def uses(candidate: Candidate, name: str) -> bool:
        return not candidate.is_probe and candidate.fields["method"] == name

    title, metric, not_tried = method.upper(), search.problem.metric, search.planner.not_tried
    if not (own := [each for each in search.board if uses(each, method)]):
        if missed := [each for each in search.missed if uses(each, method)]:
            return not_tried[missed[0].name].replace("It", title, 1)
        return f"{title} was not tried."
    winner = best(own, search.scores, metric)
    rivals = [each for each in search.board if uses(each, "erm") or (each.is_probe and each.model == winner.model)]
    rival = best(rivals, search.scores, metric)
    found = gain(winner, rival, search.scores, metric)
    return (
        f"{title} was {'' if found.is_clear else 'not '}worth its cost on this data: over "
        f"{'the probe' if rival.is_probe else 'ERM'} it gained {_in_words(found, metric)}, "
        f"in {duration(search.seconds(winner))} of runs against {duration(search.seconds(rival))}."
    )
