"""A fit's plan and outcome in words. They go on the card, so they name no domain."""

from collections.abc import Iterator

import torch

from ...common.formatting import duration
from ...metrics.table import metric_named
from ...results.record import RunRecord
from .choice import Gain, best, gain
from .final import Final
from .ladder import Candidate
from .planning import Planner, uses_gpu
from .search import Search

METHODS = ("dgsam", "sdt")
UNUSED_SHARE = 0.1


def describe_comparison(planner: Planner) -> str:
    problem, state = planner.problem, planner.state
    domains, folds, total = len(problem.order), len(problem.folds), sum(problem.sizes.values())
    how = (
        "on source validation, since fewer than three source domains are too few to leave one out"
        if not problem.chooses_by_leaving_out
        else f"by leaving out each of the {domains} source domains in turn"
        if folds == domains
        else f"by leaving out each of {folds} groups of the {domains} source domains in turn"
    )

    def sample(rows: int) -> str:
        part = f"a sample of up to {rows:,} rows of each domain ({problem.rows(rows):,} of {total:,})"
        return part if problem.rows(rows) < total else f"all {total:,} rows"

    probes = [f"Probes, and what starts from them, use {sample(state.rows)}."] if state.models else []
    small = [f"{planner.small.name} is scored on {sample(state.scored)}."] if planner.small else []
    return " ".join([f"Candidates are compared {how}.", *probes, *small])


def describe_view(planner: Planner) -> Iterator[str]:
    if planner.small and "image_size" in planner.state.suited:
        fields = planner.small.fields
        part = f"the central {crop:.0%} of each side of an image" if (crop := fields.get("center_crop")) else "images"
        turns = "turns by any angle" if fields.get("random_rotation") else "quarter turns"
        moves = [turns] * bool(fields.get("random_turns")) + ["flips"] * fields.get("random_flip", True)
        trains = " and ".join(moves) or "no turns or flips"
        yield f"{planner.small.name} sees {part} at {fields['image_size']} pixels, and trains with {trains}."
        yield from filter(None, [planner.state.spread])


def describe_plan(planner: Planner, workers: int) -> Iterator[str]:
    problem, ladder, state = planner.problem, planner.ladder, planner.state
    fields = (planner.small or planner.probes_of(state.models[0])[0]).fields
    device = f"{workers} GPU(s)" if uses_gpu(fields) else f"{torch.get_num_threads()} CPU thread(s)"
    precision = next((name for name in ("bf16", "fp16") if fields.get(name)), "float32")
    task = f"{problem.modality.name} {problem.task.name}"
    yield f"The task is {task}, judged by {problem.metric}, on {device} in {precision}."
    yield describe_comparison(planner)
    for model in state.models:
        rate = 1 / planner.costs.extraction(model, 1)
        yield f"To try on {ladder.label(model)} ({rate:,.1f} rows a second): {'; '.join(ladder.probes)}."
    if planner.small:
        rate = 1 / planner.timed.paces[planner.small.name].update
        kept = duration(state.final_seconds)
        yield f"To try: {planner.small.name} ({rate:,.1f} updates a second). {kept} are kept for its final training."
    yield from describe_view(planner)
    later = [each.entry for each in ladder.variations_of(planner.small)] if planner.small else []
    if later := later + [*ladder.tuning, *ladder.finishing] * bool(state.models):
        yield f"Then, while the time lasts: {'; '.join(later)}."


def _in_words(found: Gain, metric: str) -> str:
    if metric_named(metric).is_percent:
        return f"{100 * found.mean:+.1f} points, against a noise of {100 * found.noise:.1f}"
    return f"{found.mean:+.3g}, against a noise of {found.noise:.2g}"


def describe_choice(search: Search) -> str:
    board, metric, chosen = search.board, search.problem.metric, search.board.chosen
    if len(board.entries) == 1:
        return "It is the only candidate that was tried to the end."
    if (leader := best([chosen, *board.entries], board.scores, metric)) is chosen:
        return f"It has the best mean of the {len(board.entries)} candidates."
    why = (
        f"The choice had about {board.growth(chosen):.0f} times as long left to train, which was allowed for."
        if board.growth(chosen) > 1.5 * board.growth(leader)
        else "The choice can adapt to a site without labels, which was allowed for."
        if board.adapted(chosen, search.problem.choosing_folds) and not leader.is_timed
        else "That is too little, since there was no time to train it properly."
        if board.is_brief(leader)
        else "That is too little to pay for a slower or costlier model."
    )
    lead = _in_words(gain(leader, chosen, board.scores, metric), metric)
    return f"The best mean is that of {leader.name}, which leads the choice by {lead}. {why}"


def describe_outcome(search: Search, final: Final, record: RunRecord, finished: bool) -> Iterator[str]:
    problem, chosen = search.problem, search.board.chosen
    yield describe_comparison(search.planner)
    total, rows, trained = sum(problem.sizes.values()), problem.rows(final.rows), sum(record.source_rows.values())
    used = f"all {total:,} rows" if rows == total else f"a sample of {rows:,} of the {total:,} rows"
    kept = f", less {rows - trained:,} kept for validation" if trained < rows else ""
    yield f"The choice is {chosen.name}, refitted on {used} of the source domains{kept}."
    if chosen.is_timed:
        yield from describe_view(search.planner) if chosen.stage == "training" else ()
        if record.updates < (planned := final.candidate.fields["max_steps"]) and not final.is_open_ended:
            yield (
                f"To keep the time limit, it was stopped after {record.updates:,} of {planned:,} updates. "
                "recipe.yaml repeats the whole run."
            )
    if "temperature" in final.candidate.fields.keys() - chosen.fields.keys():
        fields = final.candidate.fields
        what = f"temperature ({fields['temperature']:g})" + " and its threshold" * ("thresholds" in fields)
        yield f"Predictions for left-out domains gave its {what}."
    elif problem.task.has_row_classes and not final.candidate.fields.keys() & {"temperature", "calibrate"}:
        yield "Its probabilities are not calibrated: no run that left domains out was long and large enough."
    if "min_sensitivity" in final.candidate.fields:
        yield (
            "Its threshold was chosen on validation rows of the source domains, since no run that left domains out "
            "was long and large enough. At a new site the sensitivity may be lower than min_sensitivity."
        )
    for name, fields in search.runs.smaller_batches.items():
        yield f"To fit into memory, {name} ran with {', '.join(f'{key}={value}' for key, value in fields.items())}."
    if not finished:
        yield "The fit has not finished, and this is its choice so far. The same command continues it."
        return
    for method in METHODS:
        yield _verdict(search, method)
    if search.clock.left > UNUSED_SHARE * search.clock.limit:
        yield _why_it_stopped(search, final, rows == total)


def _why_it_stopped(search: Search, final: Final, has_all_rows: bool) -> str:
    chosen, timed = final.candidate, search.planner.timed
    is_whole = has_all_rows and (not chosen.is_timed or chosen.fields["max_steps"] >= timed.most_updates(chosen))
    model = "The model has had all the rows and all of its recipe's updates" if is_whole else "The last run was quick"
    rest = "no untried candidate would fit in" if search.planner.not_tried else "every candidate was tried"
    return f"The fit ended with {duration(search.clock.left)} left. {model}, and {rest}."


def _verdict(search: Search, method: str) -> str:
    def uses(candidate: Candidate, name: str) -> bool:
        return not candidate.is_probe and candidate.fields["method"] == name

    title, metric, board = method.upper(), search.problem.metric, search.board
    if not (own := [each for each in board.entries if uses(each, method)]):
        if missed := [each for each in search.missed if uses(each, method)]:
            return search.planner.not_tried[missed[0].name].replace("It", title, 1)
        return f"{title} was not tried."
    winner = best(own, board.projected_scores, metric)
    kin = [each for each in board.entries if each.is_timed == winner.is_timed and each.model == winner.model]
    if not (rivals := [each for each in kin if each.is_probe or (uses(each, "erm") and each.stage != "variations")]):
        return f"{title} was tried, with no ERM to compare it with."
    rival = best(rivals, board.scores, metric)
    found = gain(winner, rival, board.scores, metric)
    return (
        f"{title} was {'' if found.is_clear else 'not '}worth its cost on this data: over "
        f"{'the probe' if rival.is_probe else 'ERM'} it gained {_in_words(found, metric)}, "
        f"in {duration(board.seconds(winner))} of runs against {duration(board.seconds(rival))}."
    )
