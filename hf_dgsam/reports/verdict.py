"""One figure with its range, beside the baselines of the same rows, and whether the model beats them."""

from collections.abc import Iterator, Mapping

from ..metrics.details import Z
from ..metrics.table import Scale, metric_named
from .estimate import Estimate, lead_over, standard_error
from .grid import Grid
from .score_table import mean_label, mean_of_known

CONSTANT = "the best constant answer"


def baselines_of(estimate: Estimate) -> dict[str, Mapping[str, float | None]]:
    """Their scores by site, of those that have any."""
    found = {CONSTANT: estimate["domain_constants"], estimate.get("baseline"): estimate.get("baseline_domains") or {}}
    return {str(name): scores for name, scores in found.items() if mean_of_known(scores.values()) is not None}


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
    means = {name: mean_of_known(own.values()) for name, own in baselines_of(estimate).items()}
    if scores := [f"{name} scores {metric.show(each)}" for name, each in means.items()]:
        sentences.append(f"On the same rows, {', and '.join(scores)}.")
    return " ".join(sentences)


def worst_first(estimate: Estimate) -> list[str]:
    scores, sign = estimate["domains"], metric_named(estimate["metric"]).sign
    return sorted(scores, key=lambda site: (scores[site] is None, sign * (scores[site] or 0)))


def site_table(estimate: Estimate, title: str, most: int | None = None) -> Grid:
    """Each site's score and interval, beside its own baselines. Of more than `most` sites, the worst."""
    metric, order, baselines = metric_named(estimate["metric"]), worst_first(estimate), baselines_of(estimate)
    rows: list[list[str]] = []
    spans: list[list[float] | None] = []

    def add(name: str, count: int | None, score: float | None, ends: list[float], others: list[float | None]) -> None:
        interval = " to ".join(map(metric.show, ends))
        rows.append([name, f"{count:,}" if count else "", metric.show(score), interval, *map(metric.show, others)])
        spans.append(None if score is None else [score, *ends])

    for site in order[:most]:
        ends, others = estimate["domain_intervals"].get(site) or [], [own.get(site) for own in baselines.values()]
        add(site, estimate["rows"].get(site), estimate["domains"][site], ends, others)
    mean_row = len(rows)
    if len(order) > 1:
        name = mean_label(mean_row, len(order)) + (", and a new site" if estimate["interval"] else "")
        ends = estimate["interval"] or range_of_mean(estimate) or []
        add(name, None, estimate["mean"], ends, [mean_of_known(own.values()) for own in baselines.values()])
    judged_by = f"{metric.words} (lower is better)" if metric.lower_is_better else metric.words
    names = [name.removeprefix("the ") for name in (judged_by, "95% interval", *baselines)]
    header = ["Site", "Rows", *(name[0].upper() + name[1:] for name in names)]
    return Grid(title, header, rows, marked=[mean_row], spans=spans, show=metric.show)
