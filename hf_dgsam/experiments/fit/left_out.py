"""What the predictions for left-out domains say of the delivered model's decisions and prediction sets."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from ...evaluation.rescoring import from_tables, rescore
from ...metrics.coverage import covering_cuts
from ...metrics.details import details_of
from ...metrics.summaries import Scores
from ...results.estimate import REPORTED_COVERAGE, Estimate, is_telling
from ...results.kept_outputs import ADAPTED_OUTPUTS, OutputsByDomain
from ...results.record import RunRecord
from ...results.reference import COVERAGES, Basis, Reference, stored_cuts
from ...results.score_table import describe_threshold, operating_points
from .final import Final, added_temperature
from .search import Search


class LeftOut:
    """The compared runs' outputs, with the delivered model's temperature and thresholds."""

    def __init__(self, search: Search, final: Final, record: RunRecord) -> None:
        self._problem, self._board, self._record, chosen = search.problem, search.board, record, search.board.chosen
        temperature, groups = (
            added_temperature(chosen.fields, final.candidate.fields),
            self._board.left_out_groups(chosen),
        )
        self._found = {
            name: from_tables(logits / temperature, labels, groups.get(name))
            for name, (logits, labels) in sorted(self._board.left_out_outputs(chosen).items())
        }
        self._misfits = self._misfits_of({name: (own.logits, own.labels) for name, own in self._found.items()}, 1.0)
        self._adapted_misfits = self._misfits_of(self._board.left_out_outputs(chosen, ADAPTED_OUTPUTS), temperature)
        self._is_telling = not chosen.is_timed or is_telling(chosen.fields["max_steps"], record.updates)
        outputs = record.outputs()
        self.scores: Scores = {
            name: rescore(self._problem.task, each, outputs) for name, each in self._found.items()
        } or self._board.estimated_scores()

    def _misfits_of(self, outputs: OutputsByDomain, temperature: float) -> dict[str, np.ndarray]:
        task = self._problem.task
        found = {name: task.misfits(logits / temperature, labels) for name, (logits, labels) in outputs.items()}
        return {name: each for name, each in found.items() if each is not None and len(each)}

    def in_reference(self, reference: Reference) -> Reference:
        if not self._misfits:
            return reference
        cuts, if_adapted = (self._cuts(list(each.values())) for each in (self._misfits, self._adapted_misfits))
        basis: Basis = "left_out" if self._is_telling else "short_runs"
        return replace(reference, cuts=cuts, cuts_if_adapted=if_adapted, calibrated_on=basis)

    def _cuts(self, misfits: list[np.ndarray]) -> list[float | None]:
        cuts = np.array(covering_cuts(misfits, COVERAGES))
        if self._problem.task.has_row_classes and not self._is_telling:
            # A model that trains for far longer is more confident, also when it is wrong.
            cuts = np.maximum(cuts, -np.log(1 - np.array(COVERAGES)))
        return stored_cuts(cuts) if misfits else []

    def for_estimate(self) -> Estimate:
        points = operating_points(self.scores)
        # Without left-out predictions, the scores are at the compared runs' own thresholds.
        outputs = self._record.outputs() if self._found else replace(self._record.outputs(), thresholds=None)
        decisions = {"operating_points": points, "threshold": describe_threshold(outputs)} if points else {}
        decisions |= {"positive_class": outputs.names(2)[outputs.positive]} if points else {}
        return decisions | ({"sets": self._sets()} if len(self._misfits) > 1 and self._is_telling else {})

    def _sets(self) -> dict[str, dict[str, float | None]]:
        """Each domain's coverage and mean size, with a cut from the other domains alone."""
        found = {}
        for name, own in self._misfits.items():
            others = [each for other, each in self._misfits.items() if other != name]
            (cut,) = covering_cuts(others, [REPORTED_COVERAGE])
            size = float(self._problem.task.set_sizes(self._found[name].logits, cut).mean())
            found[name] = {"coverage": float(np.mean(own <= cut)), "size": size if math.isfinite(size) else None}
        return found

    def recalls(self) -> list[dict[str, Any]]:
        """For each class, the mean over the domains that have it. The lowest comes first."""
        by_class: dict[str, list[float]] = {}
        for details in filter(None, map(details_of, self.scores.values())):
            for name, recall in details.recall.items():
                by_class.setdefault(name, []).append(recall)
        rows = self._problem.class_rows
        found = [{"name": name, "recall": fmean(own), "rows": rows.get(name)} for name, own in by_class.items()]
        return sorted(found, key=lambda each: each["recall"])
