"""The four questions about a fit, answered from `fit.json` alone. The page, the terminal and the card show them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ..common.formatting import duration, number, percent
from ..metrics.table import MSE, OPERATING_POINT, metric_named
from .estimate import FEWEST_FOR_FIRM_INTERVAL, REPORTED_COVERAGE, Estimate, is_from_short_runs
from .grid import Grid
from .next_steps import Step, mean_sensitivity, next_steps, weak_class
from .score_table import CONSTANT, MOST_DOMAINS, operating_table
from .terms import terms_in

MOST_COLUMNS, MOST_CLASSES = 6, 8
OUTCOMES = {
    "adapted": "adapted",
    "near": "left: a near site",
    "skewed": "left: mostly one class",
    "few_rows": "left: too few rows",
    "no_profile": "left: too few source rows",
}
Fit = Mapping[str, Any]


class Answer(NamedTuple):
    question: str
    lead: str
    tables: Sequence[Grid] = ()
    warnings: Sequence[str] = ()
    steps: Sequence[Step] = ()


def fit_answers(fit: Fit, most: int | None = MOST_DOMAINS) -> list[Answer]:
    """Of more than `most` sites, a table has the worst."""
    estimate = fit["estimate"]
    expectation = " ".join([*_held_out(fit), *_expectation(estimate), *_adapting(fit)])
    scores = filter(None, [_estimate(estimate, most), _held_out_sites(fit), _adapted_sites(fit, most)])
    weak_spots = filter(None, [_operating(estimate, most), _classes(fit), _sets(estimate, most)])
    return [
        Answer("How well will it do at my next site?", expectation, list(scores), fit["notices"]),
        Answer("Which model did I get, and why?", f"You got {fit['chosen']}. {_why(fit)}", [_leaderboard(fit)]),
        Answer("Where is it weak?", " ".join(_weaknesses(fit)), list(weak_spots)),
        Answer("What should I do next?", "", steps=list(next_steps(fit))),
    ]


def terms_of(fit: Fit, answers: Sequence[Answer]) -> dict[str, str]:
    grids = [grid for answer in answers for grid in answer.tables]
    texts = [text for grid in grids for text in (grid.title, *grid.header, *grid.notes)]
    texts += [each["name"] for each in fit["leaderboard"]] + [answer.lead for answer in answers]
    texts += ["averaging"] * any(each["recipe"].get("averaging") == "swa" for each in fit["leaderboard"])
    metrics = [fit["estimate"]["metric"], *OPERATING_POINT * ("operating_points" in fit["estimate"])]
    return terms_in(texts, metrics)


def _held_out(fit: Fit) -> Iterator[str]:
    metric = metric_named(fit["estimate"]["metric"])
    scores = {name: score for name, score in fit["held_out"].items() if score is not None}
    if scores:
        where = f"{len(scores)} sites that were" if len(scores) > 1 else f"{next(iter(scores))}, which was"
        mean = metric.show(fmean(scores.values())) + " on average" * (len(scores) > 1)
        yield f"At {where} held out from everything, the delivered model's {metric.name} is {mean}."
        for most in (fit.get("call") or {}).get("flags", {}).get("max_held_out_rows", ()):
            yield f"That is from at most {most} rows a site."


def _held_out_sites(fit: Fit) -> Grid | None:
    metric = metric_named(fit["estimate"]["metric"])
    rows = [[site, metric.show(score)] for site, score in fit["held_out"].items()]
    return Grid("The delivered model at held-out sites", ["Site", metric.name], rows) if len(rows) > 1 else None


def _adapting(fit: Fit) -> Iterator[str]:
    metric, adapted = metric_named(fit["estimate"]["metric"]), fit.get("adapted")
    if not adapted:
        return
    if "adapted" not in adapted["outcomes"].values():
        yield "`adapt` without labels left the model as it was at every site."
        return
    held_out = [score for score in adapted["held_out"].values() if score is not None]
    parts = [f"{metric.show(fmean(held_out))} at the held-out site{'s' * (len(held_out) > 1)}"] if held_out else []
    parts += [f"{metric.show(adapted['mean'])} in the trial runs"] * (adapted["mean"] is not None)
    yield f"After `adapt`, which needs no labels, it was {' and '.join(parts)}."


def _adapted_sites(fit: Fit, most: int | None) -> Grid | None:
    metric, adapted = metric_named(fit["estimate"]["metric"]), fit.get("adapted")
    if not adapted or "adapted" not in adapted["outcomes"].values():
        return None
    sides = {
        "held out": (fit["held_out"], adapted["held_out"]),
        "trial run": (fit["estimate"]["domains"], adapted["domains"]),
    }
    rows = [
        [f"{site} ({kind})", metric.show(before.get(site)), metric.show(score), OUTCOMES[adapted["outcomes"][site]]]
        for kind, (before, after) in sides.items()
        for site, score in after.items()
    ]
    return Grid("What adapting without labels is worth", ["Site", "As delivered", "After adapt", ""], rows[:most])


def _expectation(estimate: Estimate) -> Iterator[str]:
    metric, count = metric_named(estimate["metric"]), len(estimate["domain_intervals"])
    mean, worst = (metric.show(estimate[key]) for key in ("mean", "worst"))
    if not estimate["left_out"]:
        yield f"On validation rows of the sites that trained, {metric.name} was {mean}."
    else:
        yield f"At sites that trial runs left out, {metric.name} was {mean} on average and {worst} at worst."
    if (constant := estimate.get("constant")) is not None:
        yield f"As a baseline, always giving a site's best constant answer would score {metric.show(constant)}."
    if not estimate["left_out"]:
        yield "No site was left out, so this says nothing about a new one, where it may be far worse."
    elif is_from_short_runs(estimate):
        yield "These runs were too short to bound the delivered model's score at a new site."
    elif estimate["interval"] is None:
        yield f"{count} sites are too few to bound a new one: it may well score outside their range."
    else:
        low, high = map(metric.show, estimate["interval"])
        rough = f", a rough one from only {count} sites" if count < FEWEST_FOR_FIRM_INTERVAL else ""
        yield f"At a new site like these, expect {low} to {high} (a 95% interval{rough})."


def _doubts(estimate: Estimate) -> Iterator[str]:
    metric = metric_named(estimate["metric"])
    if metric.lower_is_better:
        yield f"A lower {metric.name} is better."
    if metric is MSE:
        yield f"Its root, {number(math.sqrt(estimate['mean']))}, is a typical error in the unit of your labels."
    if not estimate["left_out"]:
        return
    if undefined := len(estimate["domains"]) - len(estimate["domain_intervals"]):
        yield f"It is undefined in {undefined} of the sites, which the mean leaves out."
    yield "These runs had the delivered model's recipe. It trained on all these sites, so it was not tested on them."
    compared, delivered = estimate.get("updates") or (1, 1)
    if delivered > 1.5 * compared:
        doubt = "may do far better" if is_from_short_runs(estimate) else "may well do better"
        yield (
            f"They had {compared:,} updates each, and the delivered model {delivered:,}, so it {doubt}. "
            "A test_domain measures that, and a longer time_limit narrows the gap."
        )
    if not estimate["nested"]:
        yield (
            "These sites also chose the candidate, which may flatter it. There was too little time, or there are "
            "too few sites, to measure by how much."
        )
    elif "nested_mean" not in estimate:  # as an earlier release wrote it
        yield "For each site the candidate was chosen again without it, so the choice does not flatter the scores."
    else:
        mean = metric.show(estimate["nested_mean"])
        yield f"Corrected for the choice, by choosing again without each site (nested), the mean is {mean}."


def _worst_first(estimate: Estimate) -> list[str]:
    scores, sign = estimate["domains"], metric_named(estimate["metric"]).sign
    return sorted(scores, key=lambda site: math.inf if scores[site] is None else sign * scores[site])


def _estimate(estimate: Estimate, most: int | None) -> Grid:
    metric, order = metric_named(estimate["metric"]), _worst_first(estimate)
    lines = [
        (site, f"{estimate['rows'][site]:,}", estimate["domains"][site], estimate["domain_intervals"].get(site))
        for site in order[:most]
    ]
    mean = "(mean)" if len(lines) == len(order) else f"(mean of {len(order)}; the worst stand above)"
    marked = [len(lines)]
    lines.append((mean + ", and a new site" * bool(estimate["interval"]), "", estimate["mean"], estimate["interval"]))
    lines += [(CONSTANT, "", estimate["constant"], None)] if estimate.get("constant") is not None else []
    return Grid(
        "What to expect at a new site",
        ["Left-out site" if estimate["left_out"] else "Validation of", "Rows", metric.name, "95% interval"],
        [
            [name, rows, metric.show(score), " to ".join(map(metric.show, ends or ()))]
            for name, rows, score, ends in lines
        ],
        list(_doubts(estimate)),
        marked,
        spans=[None if score is None else [score, *(ends or ())] for _, _, score, ends in lines],
        show=metric.show,
    )


def _why(fit: Fit) -> str:
    if fit["leaderboard"][0]["name"] == fit["chosen"]:
        return fit.get("why", "It has the best mean.")
    return fit.get("why", "Those above it lead by too little to pay for a slower or costlier model.")


def _leaderboard(fit: Fit) -> Grid:
    estimate, entries, metric = fit["estimate"], fit["leaderboard"], metric_named(fit["estimate"]["metric"])
    sites = list(entries[0]["domains"]) if 1 < len(entries[0]["domains"]) <= MOST_COLUMNS else []
    rows = [
        [
            entry["name"] + " (chosen)" * (entry["name"] == fit["chosen"]),
            *map(metric.show, (entry["mean"], entry["worst"], *(entry["domains"][site] for site in sites))),
            duration(entry["seconds"]),
            f"{entry['rows_per_second']:,.0f}" if "rows_per_second" in entry else "",
        ]
        for entry in entries
    ]
    place, notes = [each["name"] for each in entries].index(fit["chosen"]), fit["findings"]
    if metric.show(entries[place]["mean"]) != metric.show(estimate["mean"]):
        own = "validation rows of the sites that trained" if len(estimate["domains"]) < 3 else "the runs that chose"
        notes = [f"These scores, of {own}, only rank the candidates. Go by the estimate above.", *notes]
    header = ["Candidate", f"Mean {metric.name}", "Worst", *sites, "Time to try", "Rows a second"]
    return Grid("Leaderboard", header, rows, notes, [place])


def _weaknesses(fit: Fit) -> Iterator[str]:
    estimate, metric = fit["estimate"], metric_named(fit["estimate"]["metric"])
    if is_from_short_runs(estimate):
        yield "The trial runs were too short to show that. Evaluate the model on labelled rows of a new site."
        return
    if len(known := [site for site in _worst_first(estimate) if estimate["domains"][site] is not None]) > 1:
        worst, best = (f"{site} ({metric.show(estimate['domains'][site])})" for site in (known[0], known[-1]))
        yield f"Its worst site was {worst}, and its best {best}."
    else:
        yield "One site cannot show how it varies between sites."
    if (constant := estimate.get("constant")) is not None and metric.sign * (estimate["mean"] - constant) <= 0:
        yield "In those runs it did no better than a constant answer."
    if (found := mean_sensitivity(fit)) is not None:
        yield f"On average it found {percent(found)}% of the positive rows."
    elif weak := weak_class(fit):
        yield f"Its weakest class is {weak['name']}, of which it found {percent(weak['recall'])}%."


def _operating(estimate: Estimate, most: int | None) -> Grid | None:
    if not (points := estimate.get("operating_points")):
        return None
    header, rows = operating_table(points, most)
    doubts = ["These are the short trial runs' figures. The delivered model's may be far from them."]
    notes = [estimate["threshold"], *doubts * is_from_short_runs(estimate)]
    return Grid("Operating point", header, rows, notes, [len(rows) - 1] * (len(points) > 1))


def _classes(fit: Fit) -> Grid | None:
    classes, estimate = fit.get("classes", []), fit["estimate"]
    if len(classes) < 2 or "operating_points" in estimate or is_from_short_runs(estimate):
        return None
    rows = [[each["name"], f"{percent(each['recall'])}%", f"{each['rows'] or 0:,}"] for each in classes[:MOST_CLASSES]]
    notes = [f"These are the weakest of {len(classes)}. fit.json has them all."] * (len(classes) > len(rows))
    return Grid(
        "Classes, the weakest first", ["Class", "Recall, as a mean over sites", "Rows that have it"], rows, notes
    )


def _sets(estimate: Estimate, most: int | None) -> Grid | None:
    if not (sets := estimate.get("sets")):
        return None

    def cells(own: list[dict[str, Any]]) -> list[str]:
        sizes = [each["size"] for each in own]
        size = "unbounded" if None in sizes else number(fmean(sizes))
        return [f"{percent(fmean(each['coverage'] for each in own))}%", size]

    order = sorted(sets, key=lambda site: sets[site]["coverage"])
    rows = [[site, *cells([sets[site]])] for site in order[:most]]
    rows.append([f"(mean of {len(sets)})", *cells(list(sets.values()))])
    note = (
        "Each site's sets were calibrated on the other sites alone. The coverage is promised on average over sites "
        "like these, and not at each one."
    )
    header = ["Left-out site", "Rows whose set holds the truth", "Mean size of a set"]
    return Grid(f"Prediction sets for {REPORTED_COVERAGE:.0%}", header, rows, [note], [len(rows) - 1])
