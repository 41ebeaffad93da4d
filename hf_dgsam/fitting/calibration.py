"""What the predictions for left-out sites give the delivered model: a temperature, thresholds and prediction sets."""

import io
import math
from dataclasses import replace

import numpy as np
import torch

from ..common.printing import logging_to
from ..common.types import Fields
from ..engine.evaluation.rescoring import rescore
from ..metrics.coverage import covering_cuts
from ..metrics.summaries import Scores
from ..reports.estimate import REPORTED_COVERAGE
from ..reports.reference import COVERAGES, Reference, stored_cuts
from ..tasks.classes import RowClasses
from ..tasks.outputs import Outputs
from ..trainer.calibration import PooledOutputs, choose_thresholds, fit_temperature
from .problem import VALIDATION_FRACTION, Predicted, Problem
from .rules import CALIBRATION

FEWEST_CALIBRATING_ROWS = 100


def scores_of(problem: Problem, predicted: Predicted, thresholds: dict[str, float] | None = None) -> Scores:
    task, scores = problem.task, Scores()
    outputs = Outputs(task.labels.classes(problem.dataset), problem.positive_class, thresholds)
    for site, found in sorted(predicted.items()):
        scores[site] = rescore(task, found, outputs)
        if task.row_losses and found.labels.min() >= (0 if task.labels.are_classes else -math.inf):
            labels = torch.from_numpy(found.labels).float().squeeze(1)
            scores[site]["loss"] = float(task.row_losses(torch.from_numpy(found.logits), labels)[0].mean())
    return scores


def tempered(predicted: Predicted, temperature: float) -> Predicted:
    return {site: found._replace(logits=found.logits / temperature) for site, found in predicted.items()}


def calibration_fields(problem: Problem, predicted: Predicted) -> Fields:
    """The user's own temperature and thresholds stay. With too few left-out rows, validation rows take their place."""
    given = {key: value for key, value in problem.given.items() if key in CALIBRATION}
    if not isinstance(task := problem.task, RowClasses):
        return given
    if sum(len(each.rows) for each in predicted.values()) < FEWEST_CALIBRATING_ROWS:
        validates = any(given.get(key) for key in ("calibrate", "choose_thresholds", "min_sensitivity"))
        fraction = problem.given.get("validation_fraction", VALIDATION_FRACTION)
        return given | ({"validation_fraction": fraction, "stratify": True} if validates else {})
    pooled = PooledOutputs.of([(each.logits, each.labels) for each in predicted.values()])
    fields = {key: value for key, value in given.items() if key in ("temperature", "thresholds")}
    if given.get("calibrate", True):
        with logging_to(io.StringIO()):
            fields.setdefault("temperature", float(f"{fit_temperature(pooled, task):.3g}"))
    sensitivity = given.get("min_sensitivity")
    if "thresholds" not in given and (sensitivity or given.get("choose_thresholds", problem.needs_threshold)):
        outputs = Outputs(task.output_names(problem.dataset), problem.positive_class)
        fields["thresholds"] = choose_thresholds(pooled, task, fields.get("temperature", 1), outputs, sensitivity)
    return fields


def scores_at_others_thresholds(problem: Problem, predicted: Predicted) -> Scores:
    """Thresholds flatter the rows that chose them. A site is missing if the others' rows are too few to choose by."""
    scores = Scores()
    for site, own in predicted.items():
        fields = calibration_fields(problem, {other: each for other, each in predicted.items() if other != site})
        if "thresholds" in fields and "thresholds" not in problem.given:
            scores |= scores_of(problem, tempered({site: own}, fields.get("temperature", 1)), fields["thresholds"])
    return scores


def _nonconformity_by_site(problem: Problem, predicted: Predicted) -> dict[str, np.ndarray]:
    sets = problem.task.sets
    found = {site: sets.nonconformity_scores(each.logits, each.labels) for site, each in predicted.items() if sets}
    return {site: each for site, each in found.items() if len(each)}


def with_sets(reference: Reference, problem: Problem, predicted: Predicted, if_adapted: Predicted) -> Reference:
    def cuts(outputs: Predicted) -> list[float | None]:
        by_site = list(_nonconformity_by_site(problem, outputs).values())
        return stored_cuts(covering_cuts(by_site, COVERAGES)) if by_site else []

    if not (own_cuts := cuts(predicted)):
        return reference
    if len(problem.order) == 1:
        return replace(reference, cuts=own_cuts, calibrated_on="validation")
    return replace(reference, cuts=own_cuts, cuts_if_adapted=cuts(if_adapted), calibrated_on="left_out")


def coverage_by_site(problem: Problem, predicted: Predicted) -> dict[str, dict[str, float | None]]:
    """And the mean size of a set, with a cut from the other sites alone."""
    nonconformity, found = _nonconformity_by_site(problem, predicted), {}
    if not (sets := problem.task.sets) or len(nonconformity) < 2:
        return {}
    for site, own in nonconformity.items():
        (cut,) = covering_cuts([each for other, each in nonconformity.items() if other != site], [REPORTED_COVERAGE])
        size = float(sets.sizes(predicted[site].logits, cut).mean())
        found[site] = {"coverage": float(np.mean(own <= cut)), "size": size if math.isfinite(size) else None}
    return found
