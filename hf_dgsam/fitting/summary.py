"""`fit.json`. Its texts go on the card, so they name no site."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from ..common.formatting import duration
from ..common.types import Fields, Json
from ..data.baselines import Baseline
from ..engine.evaluation.suspect_labels import relabelled_classes
from ..metrics.details import Details, details_of
from ..metrics.summaries import Scores
from ..metrics.table import ECE, LOSS, metric_named
from ..reports.estimate import Estimate, is_of_the_model, make_estimate
from ..reports.record import RunRecord, public_recipe
from ..reports.score_table import describe_threshold, operating_points
from ..reports.store import FIT_FILE, FORMAT_VERSION, Result, read_fit
from ..reports.verdict import baselines_of
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification
from ..trainer.output_dir import SCORES, RunFolder
from .calibration import coverage_by_site, scores_at_others_thresholds, scores_of, tempered
from .problem import Predicted, Problem
from .runs import adapted_scores
from .schedule import Contender
from .search import Search

BaselineScores = tuple[str | None, dict[str, float]]
"""Its name, and its score at each site."""
NO_NESTING = {"nested": False, "chosen_by_domain": None, "nested_mean": None}


def read_summary(output_dir: Path) -> Json | None:
    """Of the fit whose model the folder holds. None also if a file of the model is damaged."""
    is_whole = (output_dir / FIT_FILE).is_file() and (output_dir / SCORES[0]).is_file()
    return open_summary(output_dir / FIT_FILE) if is_whole and RunFolder(output_dir).has_whole_model() else None


def open_summary(path: Path) -> Json:
    """An earlier release's gets the keys that it lacks."""
    fit = read_fit(path)
    estimate, held_out = fit["estimate"], {site: own for site, own in fit["held_out"].items() if own is not None}
    estimate.setdefault("domain_constants", {})
    if held_out and "held_out_estimate" not in fit:
        fit["held_out_estimate"] = make_estimate({}, estimate["metric"], left_out=False)
        fit["held_out_estimate"] |= {"domains": held_out, "mean": fmean(held_out.values())}
    (fit.get("call") or {}).get("flags", {}).pop("ladder", None)
    absent: Json = dict.fromkeys(("call", "adapted", "held_out_estimate", "task", "max_steps", "updates"))
    return absent | {"why": "", "classes": [], "relabelled": []} | fit


def baseline_scores(problem: Problem, chosen: Contender, with_held_out: bool) -> BaselineScores:
    """On the rows that the choice is scored on."""
    baseline, predicted = Baseline(problem.dataset, bool(chosen.fields.get("class_balanced"))), Predicted()
    if baseline.name is None or problem.metric in (LOSS.name, ECE.name):  # it gives no probabilities
        return None, {}
    for split in [*chosen.splits, *[problem.split_fields(None)] * (with_held_out and bool(problem.held_out))]:
        all_rows = {"max_rows_per_domain": problem.given.get("max_rows_per_domain")} if "test_domain" in split else {}
        trained, scored = problem.split(split | all_rows)
        predict = baseline.fit(trained)
        for site, rows in scored.items():
            rows = chosen.predicted[site].rows if site in chosen.predicted else rows
            predicted[site] = problem.predicted(site, rows, predict(rows))
    found = {site: own[problem.metric] for site, own in scores_of(problem, predicted).items()}
    return baseline.name, {site: score for site, score in found.items() if not math.isnan(score)}


class Findings:
    """What is known of a delivered model."""

    def __init__(self, search: Search, chosen: Contender, calibration: Fields, record: RunRecord) -> None:
        self.search, self.chosen, self.calibration, self.record = search, chosen, calibration, record
        self._lengths = {"updates": [round(fmean(chosen.updates)), record.updates]} if chosen.updates else {}
        self.has_estimate = bool(chosen.scores) and is_of_the_model({"mean": 0, **self._lengths})
        temperature = calibration.get("temperature") or record.chosen.get("temperature", 1)
        self.left_out = tempered(chosen.predicted, temperature) if self.has_estimate else {}
        """The folds' outputs at the delivered model's temperature. Empty unless they are of that model."""
        self.if_adapted = tempered(chosen.predicted_if_adapted, temperature) if self.has_estimate else {}

    def _estimate(self, scores: Scores, baseline: BaselineScores, left_out: bool = False) -> Estimate:
        name, by_site = baseline
        estimate = make_estimate(scores, self.search.problem.metric, left_out=left_out)
        estimate |= {"baseline": name, "baseline_domains": {site: by_site.get(site) for site in estimate["domains"]}}
        if points := operating_points(scores):
            outputs = self.record.outputs()
            estimate |= {"operating_points": points, "threshold": describe_threshold(outputs)}
            estimate["positive_class"] = outputs.names(2)[outputs.positive]
        return estimate

    def _classes(self, scores: Scores, with_own_rows: bool) -> list[Json]:
        """For each class, the mean recall over the sites that have it. The lowest comes first."""
        recalls, rows = dict[str, list[float]](), {} if with_own_rows else dict(self.search.problem.class_rows)
        for details in (details_of(own) or Details(0) for own in scores.values()):
            for name, recall in details.recall.items():
                recalls.setdefault(name, []).append(recall)
            counts = [(name, missed + found) for name, (_, _, missed, found) in details.label_counts.items()]
            counts = counts or [((self.record.labels or [])[true], count) for true, _, count in details.confusion]
            for name, count in counts * with_own_rows:
                rows[name] = rows.get(name, 0) + count
        found = [{"name": name, "recall": fmean(own), "rows": rows.get(name)} for name, own in recalls.items()]
        return sorted(found, key=lambda each: each["recall"])

    def summary(self, baseline: BaselineScores, last_run: Result, finished: bool) -> Json:
        problem, clock, chosen, record = self.search.problem, self.search.clock, self.chosen, self.record
        predicted, tested = self.left_out, record.scores.get("test", {})
        scores = chosen.scores if self.has_estimate else {}
        if predicted and problem.task.row_losses:
            scores = scores_of(problem, predicted, record.thresholds)
            scores |= scores_at_others_thresholds(problem, chosen.predicted) if record.thresholds else {}
        estimate: Estimate = self._estimate(scores, baseline, len(problem.order) > 1) | NO_NESTING | self._lengths
        estimate |= {"sets": sets} if (sets := coverage_by_site(problem, predicted)) else {}
        if not self.has_estimate and (plan := self.search.state.plan):
            estimate["seconds_needed"] = round(max(plan.seconds_for_an_estimate, clock.spent) * 1.2)
        held_out = self._estimate(tested, baseline) | {"classes": self._classes(tested, True)} if tested else None
        sited = predicted if isinstance(problem.task, Classification) else {}
        return {
            "format_version": FORMAT_VERSION,
            "task": problem.task.name,
            "chosen": chosen.name,
            "why": self.search.why,
            "updates": record.updates,
            "estimate": estimate,
            "classes": self._classes(scores, False),
            "held_out": held_out["domains"] if held_out else {},
            "held_out_estimate": held_out,
            "adapted": self._adapted(adapted_scores(last_run, problem.metric)),
            "relabelled": list(relabelled_classes(sited, record.labels or [])),
            "leaderboard": self._leaderboard(estimate),
            "not_tried": dict(self.search.not_tried),
            "findings": list(self._findings(finished)),
            "notices": list(dict.fromkeys([*problem.notices, *record.warnings])),
            "rows": {
                "source": len(problem.sources),
                "compared": sum(estimate["rows"].values()),
                "refit": sum(record.source_rows.values()),
            },
            "seconds": round(clock.spent, 1),
            "time_limit": self.search.state.time_limit,
            "max_steps": problem.given.get("max_steps"),
            "finished": finished,
        }

    def _adapted(self, held_out: dict[str, tuple[str, float | None]]) -> Json | None:
        left_out = self.chosen.adapted if self.has_estimate else {}
        if not (left_out or held_out):
            return None
        known = [score for _, score in left_out.values() if score is not None]
        return {
            "mean": fmean(known) if known else None,
            "domains": {site: score for site, (_, score) in sorted(left_out.items())},
            "held_out": {site: score for site, (_, score) in held_out.items()},
            "outcomes": {site: outcome for site, (outcome, _) in (left_out | held_out).items()},
        }

    def _leaderboard(self, estimate: Estimate) -> list[Json]:
        metric, entries = metric_named(estimate["metric"]), []

        def entry(name: str, by_site: Mapping[str, float | None]) -> Json:
            known = sorted((score for score in by_site.values() if score is not None), key=lambda s: metric.sign * s)
            mean, worst = (fmean(known), known[0]) if known else (None, None)
            return {"name": name, "mean": mean, "worst": worst, "domains": by_site}

        for each in (self.search.board | {self.chosen.name: self.chosen}).values():
            own = estimate if each is self.chosen else make_estimate(each.scores, metric.name, left_out=False)
            speed = {"seconds": round(each.seconds, 1), "rows_per_second": round(each.rows_per_second, 1)}
            entries.append(entry(each.name, own["domains"]) | speed | {"recipe": public_recipe(each.fields)})
        untrained: Json = {"seconds": 0, "rows_per_second": None, "recipe": {}}
        entries += [entry(name.removeprefix("the "), own) | untrained for name, own in baselines_of(estimate).items()]
        return sorted(entries, key=lambda each: -math.inf if each["mean"] is None else -metric.sign * each["mean"])

    def _findings(self, finished: bool) -> Iterator[str]:
        problem, chosen, clock = self.search.problem, self.chosen, self.search.clock
        total, trained = len(problem.sources), sum(self.record.source_rows.values())
        used = f"all {total:,} rows" if trained == total else f"{trained:,} of the {total:,} rows"
        length = "" if chosen.is_probe else f", for {self.record.updates:,} updates"
        yield f"The model learnt from {used} of the source sites{length}."
        if not chosen.is_probe:
            yield from self.search.recipes.describe(chosen.fields)
        if self.has_estimate and len(problem.order) > 1:
            length = f" and about as many updates ({self._lengths['updates'][0]:,})" if chosen.updates else ""
            yield f"The estimate is from {len(chosen.splits)} runs with its recipe{length}, which each left sites out."
        if "validation_fraction" in self.calibration:
            yield "It was calibrated on validation rows of the source sites. At a new site that may not hold."
        elif isinstance(problem.task, RowClasses) and "temperature" not in self.calibration:
            yield "Its probabilities are not calibrated."
        if not finished:
            yield "The fit has not finished, and this is its choice so far. The same command continues it."
        elif clock.left > clock.spent and clock.limit < math.inf:
            yield f"The fit ended with {duration(clock.left)} left, since more time was not expected to help."
