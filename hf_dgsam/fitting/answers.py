"""The four questions about a fit, answered from `fit.json` alone. The page, the terminal and the card show them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from ..common.formatting import duration, number, percent
from ..common.types import Json
from ..metrics.table import metric_named
from ..reports.estimate import FEWEST_FOR_FIRM_INTERVAL, REPORTED_COVERAGE, Estimate, is_of_the_model
from ..reports.grid import Grid
from ..reports.score_table import MOST_DOMAINS, operating_table
from ..reports.verdict import site_table, verdict, worst_first
from .next_steps import Step, leading_estimate, mean_sensitivity, next_steps, weak_class

MOST_COLUMNS, MOST_CLASSES = 6, 8
OUTCOMES = {
    "adapted": "adapted",
    "near": "left: a near site",
    "skewed": "left: mostly one class",
    "few_rows": "left: too few rows",
    "no_profile": "left: too few source rows",
}
Fit = Json


class Answer(NamedTuple):
    question: str
    lead: str
    tables: Sequence[Grid] = ()
    warnings: Sequence[str] = ()
    steps: Sequence[Step] = ()


def fit_answers(fit: Fit, most: int | None = MOST_DOMAINS) -> list[Answer]:
    """Of more than `most` sites, a table has the worst."""
    held_out, estimate = fit["held_out_estimate"], fit["estimate"]
    scores = [held_out and site_table(held_out, "The delivered model at held-out sites", most)]
    scores += [_left_out_sites(estimate, most), _adapted_sites(fit, most)]
    weak_spots = [_operating(fit, most), _classes(fit), _sets(estimate, most) if is_of_the_model(estimate) else None]
    return [
        Answer("How well will it do at my next site?", verdict_of(fit), list(filter(None, scores)), fit["notices"]),
        Answer("Which model did I get, and why?", f"You got {fit['chosen']}. {fit['why']}", [_leaderboard(fit)]),
        Answer("Where is it weak?", " ".join(_weaknesses(fit)), list(filter(None, weak_spots))),
        Answer("What should I do next?", "", steps=list(next_steps(fit))),
    ]


def verdict_of(fit: Fit) -> str:
    """Held-out sites lead, if there are any."""
    held_out, estimate = fit["held_out_estimate"], fit["estimate"]
    if held_out and held_out["mean"] is not None:
        first, *others = held_out["domains"]
        return verdict(held_out, f"At {f'{len(others) + 1} sites that' if others else f'{first}, which'} took no part")
    if not is_of_the_model(estimate):
        needed = estimate.get("seconds_needed")
        cure = f"A time_limit of about {duration(needed)} would give one." if needed else "Fit it anew for one."
        return f"There is no figure for this model, since no run as long as its own left a site out. {cure}"
    if not estimate["left_out"]:
        found = verdict(estimate, "On validation rows of the sites that trained")
        return f"{found} No site was left out, so this says nothing about a new one, where it may be far worse."
    found = verdict(estimate, "At sites that were left out of training")
    return found + " Two sites cannot bound a new one." * (estimate["interval"] is None)


def _left_out_sites(estimate: Estimate, most: int | None) -> Grid | None:
    if not is_of_the_model(estimate):
        return None
    count, notes = len(estimate["domain_intervals"]), []
    if estimate["left_out"]:
        notes.append("The delivered model trained on all these sites. Copies that each left some out were scored.")
    if estimate["interval"] and count < FEWEST_FOR_FIRM_INTERVAL:
        notes.append(f"The range for a new site is a rough one, from only {count} sites.")
    if undefined := len(estimate["domains"]) - count:
        notes.append(f"The score is undefined at {undefined} of the sites, which the mean leaves out.")
    title = "What to expect at a new site" if estimate["left_out"] else "Validation rows"
    return replace(site_table(estimate, title, most), notes=notes)


def _adapted_sites(fit: Fit, most: int | None) -> Grid | None:
    metric, adapted = metric_named(fit["estimate"]["metric"]), fit["adapted"]
    if not adapted or "adapted" not in adapted["outcomes"].values():
        return None
    sides = {"held out": (fit["held_out"], "held_out"), "left out": (fit["estimate"]["domains"], "domains")}
    rows = [
        [f"{site} ({kind})", metric.show(before.get(site)), metric.show(score), OUTCOMES[adapted["outcomes"][site]]]
        for kind, (before, key) in sides.items()
        for site, score in adapted[key].items()
    ]
    return Grid("What adapting without labels is worth", ["Site", "As delivered", "After adapt", ""], rows[:most])


def _leaderboard(fit: Fit) -> Grid:
    entries, metric = fit["leaderboard"], metric_named(fit["estimate"]["metric"])
    sites = list(dict.fromkeys(site for entry in entries for site in entry["domains"]))
    sites = sites if 1 < len(sites) <= MOST_COLUMNS else []
    rows = [
        [
            entry["name"] + " (chosen)" * (entry["name"] == fit["chosen"]),
            *map(metric.show, (entry["mean"], entry["worst"], *map(entry["domains"].get, sites))),
            duration(entry["seconds"]) if entry["seconds"] else "",
            f"{rate:,.0f}" if (rate := entry.get("rows_per_second")) else "",
        ]
        for entry in entries
    ]
    header = ["Model", f"Mean {metric.words}", "Worst", *sites, "Time to try", "Rows a second"]
    return Grid("Leaderboard", header, rows, fit["findings"], [[e["name"] for e in entries].index(fit["chosen"])])


def _weaknesses(fit: Fit) -> Iterator[str]:
    if (estimate := leading_estimate(fit)) is None:
        yield "That is not known. Evaluate the model on labelled rows of a new site."
        return
    metric, scores = metric_named(estimate["metric"]), estimate["domains"]
    if (found := mean_sensitivity(fit)) is not None:
        yield f"It found {percent(found)}% of the positive rows{' on average' * (len(scores) > 1)}."
    elif weak := weak_class(fit):
        yield f"Its weakest class is {weak['name']}, of which it found {percent(weak['recall'])}%."
    if len(known := [site for site in worst_first(estimate) if scores[site] is not None]) > 1:
        worst, best = (f"{site} ({metric.show(scores[site])})" for site in (known[0], known[-1]))
        yield f"Its worst site was {worst}, and its best {best}."
    for each in fit["relabelled"][:MOST_CLASSES]:
        yield (
            f"At {each['domain']}, {each['share']:.0%} of the rows labelled {each['label']} look like "
            f"{each['taken_for']} at the other sites. That site may label the class differently, or show it otherwise."
        )


def _operating(fit: Fit, most: int | None) -> Grid | None:
    if not (points := (estimate := leading_estimate(fit) or {}).get("operating_points")):
        return None
    header, rows = operating_table(points, most)
    return Grid("Operating point", header, rows, [estimate["threshold"]], [len(rows) - 1] * (len(points) > 1))


def _classes(fit: Fit) -> Grid | None:
    estimate: Estimate = leading_estimate(fit) or {"classes": []}
    classes: Any = estimate.get("classes", fit["classes"])
    if len(classes) < 2 or "operating_points" in estimate:
        return None
    rows = [[each["name"], f"{percent(each['recall'])}%", f"{each['rows'] or 0:,}"] for each in classes[:MOST_CLASSES]]
    notes = [f"These are the weakest of {len(classes)}. fit.json has them all."] * (len(classes) > len(rows))
    where = "held-out" if "classes" in estimate else "left-out"
    return Grid(f"Classes at {where} sites, the weakest first", ["Class", "Recall", "Rows that have it"], rows, notes)


def _sets(estimate: Estimate, most: int | None) -> Grid | None:
    if not (sets := estimate.get("sets")):
        return None

    def cells(own: list[Json]) -> list[str]:
        sizes = [each["size"] for each in own]
        size = "unbounded" if None in sizes else number(round(fmean(sizes), 2))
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
