"""The recipe of the delivered model: its rows, its length, its temperature and its threshold."""

import io
import math
from dataclasses import dataclass, replace
from typing import cast

from ...common.recipe_files import Fields
from ...results.estimate import MUCH_LONGER, is_telling
from ...tasks.classes import RowClasses
from ...tasks.outputs import Outputs
from ...training.calibration import PooledOutputs, choose_thresholds, fit_temperature
from .ladder import Candidate
from .runs import Deadline, EndInTime, logging_to
from .search import Search
from .timed import of_length

AIM, LATEST = 0.02, -0.04
"""Shares of the limit that are left when the final run should have ended, and when it must."""
SAVING_SECONDS = 3
STRETCH = 3
FEWEST_CALIBRATING_ROWS = 100


@dataclass(frozen=True)
class Final:
    candidate: Candidate
    rows: int
    """Of each domain."""
    deadline: Deadline
    is_open_ended: bool = False
    """Whether the clock is meant to end it."""


def final_so_far(search: Search) -> Final:
    """No costlier than a compared run."""
    return Final(_calibrated(search, search.board.chosen), search.state.rows, Deadline(search.clock))


def final_for_the_time_left(search: Search) -> Final:
    planner, clock, state, chosen = search.planner, search.clock, search.state, search.board.chosen
    if not chosen.is_timed:
        state.refitted = {chosen.name: (rows := search.rows_for_refit(chosen))}
        return Final(_calibrated(search, chosen), rows, Deadline(clock))
    timed, scoring = planner.timed, planner.final_scoring(chosen)
    longer = timed.compiled_if_faster(chosen)
    seconds = clock.left - scoring - SAVING_SECONDS - AIM * clock.limit
    updates = max(chosen.fields["max_steps"], timed.updates_within(longer, seconds))
    is_open_ended = _can_end_at_any_update(chosen.fields)
    if chosen.name in state.final and state.final_updates >= updates:
        fields = state.final[chosen.name]
    else:
        fields = _calibrated(search, of_length(longer, updates)).fields
        if is_open_ended:  # so that the clock ends it, and not a forecast
            fields = _open_ended(fields, max(updates, min(STRETCH * updates, timed.most_updates(chosen))))
    reserve = SAVING_SECONDS + (AIM if is_open_ended else LATEST) * clock.limit
    deadline = EndInTime(clock, reserve, scoring / timed.paces[chosen.name].update)
    return Final(replace(chosen, fields=fields), search.problem.largest, deadline, is_open_ended)


def _can_end_at_any_update(fields: Fields) -> bool:
    """Whether such a run, ended early, equals a shorter one."""
    is_constant = str(fields.get("lr_scheduler_type")).startswith("constant")
    return is_constant and fields.get("method") == "erm" and "start" in fields.get("averaging_kwargs", {})


def _open_ended(fields: Fields, most: int) -> Fields:
    """Up to `most` updates, with the warm-up and the start of averaging where they were."""

    def in_updates(value: float) -> float:
        return math.ceil(value * fields["max_steps"]) if value < 1 else value

    averaging = fields["averaging_kwargs"] | {"start": in_updates(fields["averaging_kwargs"]["start"])}
    warmup = in_updates(fields.get("warmup_steps", 0))
    return fields | {"max_steps": most, "warmup_steps": warmup, "averaging_kwargs": averaging}


def _calibrated(search: Search, candidate: Candidate) -> Candidate:
    """By the compared runs' outputs for the domains that they left out, unless the user's fields say how."""
    problem, compared, given = search.problem, search.board.chosen, candidate.fields
    outputs = search.board.left_out_outputs(compared) if problem.task.has_row_classes else {}
    updates, longer = (each.get("max_steps", 0) for each in (compared.fields, given))
    is_much_longer = longer > MUCH_LONGER * updates
    sensitive: Fields = {"min_sensitivity": problem.min_sensitivity} if problem.min_sensitivity else {}
    if outputs and not is_telling(updates, longer):
        return replace(candidate, fields=given | sensitive)  # its classes train in balance, so 0.5 is a fair threshold
    if sum(len(logits) for logits, _ in outputs.values()) < FEWEST_CALIBRATING_ROWS or given.get("calibrate"):
        wanted = problem.can_validate and given.get("validation_fraction") != 0 and not given.get("thresholds")
        return replace(candidate, fields=(sensitive or ({"choose_thresholds": True} if wanted else {})) | given)
    task, pooled = cast(RowClasses, problem.task), PooledOutputs.of(list(outputs.values()))
    with logging_to(io.StringIO()):
        fitted = float(f"{fit_temperature(pooled, task):.3g}")
    # Longer training is already more confident.
    fields: Fields = {"temperature": given.get("temperature") or (max(1.0, fitted) if is_much_longer else fitted)}
    if sensitive or (problem.needs_threshold and "choose_thresholds" not in given):
        classes = Outputs(task.output_names(problem.dataset), problem.positive_class)
        temperature = added_temperature(compared.fields, fields)
        fields["thresholds"] = choose_thresholds(pooled, task, temperature, classes, problem.min_sensitivity)
        given = {key: value for key, value in given.items() if key != "choose_thresholds"}
    return replace(candidate, fields=fields | given)


def added_temperature(compared: Fields, delivered: Fields) -> float:
    """By which the compared runs' logits must be divided, to be like the delivered model's."""
    return delivered.get("temperature", 1.0) / compared.get("temperature", 1.0)
