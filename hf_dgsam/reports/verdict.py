"""One figure with its range, beside the baselines of the same rows, and whether the model beats them."""

from collections.abc import Iterator, Mapping
from statistics import fmean

from ..metrics.details import Z
from ..metrics.table import Scale, metric_named
from .estimate import Estimate, lead_over, standard_error
from .grid import Grid

CONSTANT = "the best constant answer"


def baselines_of(estimate: Estimate) -> dict[str, Mapping[str, float | None]]:
    """Their scores by site, of those that have any."""
    found = {CONSTANT: estimate["domain_constants"], estimate.get("baseline"): estimate.get("baseline_domains") or {}}
    return {str(name): scores for name, scores in found.items() if _mean(scores) is not None}


def _mean(scores: Mapping[str, float | None]) -> float | None:
    known = [score for score in scores.values() if score is not None]
    return fmean(known) if known else None


def _standing(estimate: Estimate) -> Iterator[str]:
    """A baseline that the model does not clearly beat comes first."""
    leads = {name: lead_over(estimate, scores) for name, scores in baselines_of(estimate).items()}
    if worse := [name for name, (lead, noise) in leads.items() if lead < -Z * noise]:
        yield f"The model is worse than {' and '.join(worse)}."
    elif level := [name for name, (lead, noise) in leads.items() if lead <= Z * noise]:
        yield f"The model is no better than {' or '.join(level)}, as far as these rows can tell."
    elif leads:
        yield f"The model is better than {'both baselines' if len(leads) > 1 else next(iter(leads))}."


def range_of_mean(estimate: Estimate) -> list[float] | None:
    """The 95% interval of the mean over these very sites."""
    if len(intervals := estimate["domain_intervals"]) < 2:
        return next(iter(intervals.values()), None)
    half, scale = Z * standard_error(estimate, intervals), metric_named(estimate["metric"]).scale
    low, high = max(estimate["mean"] - half, -1 if scale is Scale.CORRELATION else 0), estimate["mean"] + half
    return [low, high if scale is Scale.POSITIVE else min(high, 1)]


def verdict(estimate: Estimate, where: str) -> str:
    """`where` begins the sentence with the figure, as in "At two new sites"."""
    metric, sentences = metric_named(estimate["metric"]), list(_standing(estimate))
    ends = " to ".join(map(metric.show, estimate["interval"] or range_of_mean(estimate) or ()))
    remarks = [f"at a new site, expect {ends}" if estimate["interval"] else f"95% interval {ends}"] * bool(ends)
    remarks += ["lower is better"] * metric.lower_is_better
    mean = metric.show(estimate["mean"]) + " on average" * (len(estimate["domains"]) > 1)
    aside = f" ({'; '.join(remarks)})" if remarks else ""
    sentences.append(f"{where}, its {metric.words} is {mean}{aside}.")
    if scores := [f"{name} scores {metric.show(_mean(own))}" for name, own in baselines_of(estimate).items()]:
        sentences.append(f"On the same rows, {', and '.join(scores)}.")
    return " ".join(sentences)


def worst_first(estimate: Estimate) -> list[str]:
    scores, sign = estimate["domains"], metric_named(estimate["metric"]).sign
    return sorted(scores, key=lambda site: (scores[site] is None, sign * (scores[site] or 0)))


def site_table(estimate: Estimate, title: str, most: int | None = None) -> Grid:
    """Each site's score and interval, beside its own baselines. Of more than `most` sites, the worst."""
    metric, order, baselines = metric_named(estimate["metric"]), worst_first(estimate), baselines_of(estimate)
    lines = [
        (site, estimate["rows"].get(site), estimate["domains"][site], estimate["domain_intervals"].get(site))
        for site in order[:most]
    ]
    others = [[own.get(site) for own in baselines.values()] for site in order[:most]]
    if order[1:]:
        name = "(mean)" if len(lines) == len(order) else f"(mean of {len(order)}; the worst stand above)"
        name += ", and a new site" * bool(estimate["interval"])
        lines.append((name, None, estimate["mean"], estimate["interval"] or range_of_mean(estimate)))
        others.append(list(map(_mean, baselines.values())))
    show = metric.show
    rows = [
        [name, f"{count:,}" if count else "", show(score), " to ".join(map(show, ends or ())), *map(show, own)]
        for (name, count, score, ends), own in zip(lines, others, strict=True)
    ]
    names = [
        name.removeprefix("the ") for name in (metric.words + " (lower is better)" * metric.lower_is_better, *baselines)
    ]
    score, *names = (name[0].upper() + name[1:] for name in names)
    spans = [None if score is None else [score, *(ends or ())] for _, _, score, ends in lines]
    marked = [len(lines) - 1] * bool(order[1:])
    return Grid(title, ["Site", "Rows", score, "95% interval", *names], rows, (), marked, (), spans, metric.show)
