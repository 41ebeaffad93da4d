"""The four questions about a fit, answered from `fit.json` alone. The page, the terminal and the card show them."""

import json
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..common.formatting import duration, number, percent
from ..common.options import has_trait
from ..common.settings import VERBATIM
from ..common.types import Fields, Json
from ..metrics.table import SENSITIVITY, metric_named
from ..reports.estimate import FEWEST_FOR_FIRM_INTERVAL, FEWEST_FOR_INTERVAL, REPORTED_COVERAGE, is_of_the_model
from ..reports.grid import Grid
from ..reports.score_table import MOST_DOMAINS, operating_table
from ..reports.verdict import site_table, verdict, worst_first
from ..tasks import CLASSIFICATION, LOSS_ONLY, TASKS

LONGER, LOW_RECALL, RECALL_GAP, WANTED_SENSITIVITY = 4, 0.8, 0.1, 0.9
UNKNOWN_CALL: Json = {"data": "YOUR_DATA", "model": "MODEL", "flags": {}}
MOST_COLUMNS, MOST_CLASSES = 6, 8
OUTCOMES = {
    "adapted": "adapted",
    "near": "left: a near site",
    "skewed": "left: mostly one class",
    "few_rows": "left: too few rows",
    "no_profile": "left: too few source rows",
}


class Step(NamedTuple):
    text: str
    command: str


def _leading_estimate(fit: Json) -> Json:
    """Empty if there is no figure for the delivered model."""
    return next((own for own in (fit["held_out_estimate"], fit["estimate"]) if own and is_of_the_model(own)), {})


def _class_recalls(fit: Json) -> list[Json]:
    estimate = _leading_estimate(fit)
    return (estimate["classes"] if "classes" in estimate else fit["classes"]) if estimate else []


def _weak_class(fit: Json) -> Json | None:
    """The class with the lowest recall, if that is low, and well below the others'."""
    weakest, *others = _class_recalls(fit) or [{}]
    is_weak = others and weakest["recall"] < min(LOW_RECALL, fmean(each["recall"] for each in others) - RECALL_GAP)
    return weakest if is_weak else None


def _mean_sensitivity(fit: Json) -> float | None:
    values = [each[SENSITIVITY.name][0] for each in _leading_estimate(fit).get("operating_points", {}).values()]
    return fmean(known) if (known := [each for each in values if each is not None]) else None


def _fit_command(fit: Json, **changes: object) -> str:
    call, limit = fit["call"] or UNKNOWN_CALL, fit["time_limit"]
    changes = {"output_dir": call["model"], **({"time_limit": _as_limit(limit)} if limit else {}), **changes}
    if call["data"] is None:
        given = ", ".join(f"{key}={value!r}" for key, value in (call.get("arguments", {}) | changes).items())
        return f"hf_dgsam.fit(YOUR_DATA, {given})"
    return _command("fit", [call["data"]], call["flags"] | {key: [str(value)] for key, value in changes.items()})


def _model_command(call: Json, name: str, data: str, **flags: object) -> str:
    if call["data"] is not None:
        given = {"model_name_or_path": call["model"], "dataset_name": data} | flags
        return _command(name, [], {key: [str(value)] for key, value in given.items()})
    arguments = ", ".join([data, *(f"{key}={value!r}" for key, value in flags.items())])
    if name == "adapt":
        return f"hf_dgsam.adapt({call['model']!r}, {arguments})"
    return f"hf_dgsam.Predictor.from_pretrained({call['model']!r}).predict({arguments})"


def next_steps(fit: Json) -> Iterator[Step]:
    """All as shell commands or, if the data was given as an object, all in Python."""
    estimate, task = fit["estimate"], TASKS.get(fit["task"] or CLASSIFICATION.name, LOSS_ONLY)
    call, limit = fit["call"] or UNKNOWN_CALL, fit["time_limit"]
    if not fit["finished"]:
        yield Step("Let the fit finish. It continues where it stopped.", _fit_command(fit))
    elif needed := estimate.get("seconds_needed"):
        yield Step("Give it time for an estimate.", _fit_command(fit, time_limit=f"{math.ceil(needed / 60)}m"))
    elif limit and not fit["max_steps"] and fit["seconds"] > limit / 2:
        text = "Give it more time, for longer training, more rows or a larger model."
        yield Step(text, _fit_command(fit, time_limit=_as_limit(LONGER * limit)))
    if (found := _mean_sensitivity(fit)) is not None and found < LOW_RECALL and "min_sensitivity" not in call["flags"]:
        positive = {key: value for key, value in _leading_estimate(fit).items() if key == "positive_class"}
        yield Step(
            f"It finds {percent(found)}% of the positive rows. If a miss costs more than a false alarm, ask for more.",
            _fit_command(fit, min_sensitivity=WANTED_SENSITIVITY, **positive),
        )
    more_data = []
    if weak := _weak_class(fit):
        more_data.append(f"Add rows of {weak['name']}, the class that it finds least often, and check their labels.")
    if 0 < (sites := len(estimate["domains"])) < FEWEST_FOR_FIRM_INTERVAL:
        effect = "too few to bound the score at a new one" if sites < FEWEST_FOR_INTERVAL else "a rough guide to others"
        more_data.append(f"Add sites, even with few rows each: {sites} {'is' if sites == 1 else 'are'} {effect}.")
    if more_data:
        yield Step(" ".join([*more_data, "Then fit anew."]), _fit_command(fit, output_dir=f"{call['model']}_2"))
    if fit["adapted"]:
        text = "At the new site, adapt the model to its rows. That needs no labels."
        yield Step(text, _model_command(call, "adapt", "NEW_ROWS", output_dir=f"{call['model']}_site"))
    if task.row_losses:
        text = "At the new site, label 30 rows or more. They measure the model, and correct it if they show a gain."
        yield Step(text, _model_command(call, "adapt", "LABELLED_ROWS", output_dir=f"{call['model']}_adapted"))
    elif call["data"] is not None:
        text = "At the new site, label some rows, and look at the score and the mistakes there."
        yield Step(text, _model_command(call, "evaluate", "LABELLED_ROWS", html="new_site.html"))
    sets = {"coverage": 0.9} if "sets" in estimate else {}
    text = f"Predict{', with prediction sets' * bool(sets)}. It warns if the rows are unlike your sites'."
    yield Step(text, _model_command(call, "predict", "NEW_ROWS", **sets))


def _as_limit(seconds: float) -> str:
    return f"{math.ceil(seconds)}s" if seconds % 60 else f"{seconds // 60:.0f}m"


def _command(name: str, first: list[str], flags: Mapping[str, list[str]]) -> str:
    words = ["hf-dgsam", name, *first]
    for key, values in flags.items():
        words += [f"--{key}={values[0]}", *values[1:]] if values[0].startswith("-") else [f"--{key}", *values]
    return shlex.join(words)


def describe_call(source: object, output_dir: Path, fields: Fields) -> Json:
    """A fit's arguments as a command's words, with no token or absolute path. `data` is None if it was an object."""
    given = {key: _without_paths(key, value) for key, value in fields.items() if value not in (None, [])}
    return {
        "data": _from_here(os.fspath(source), "YOUR_DATA") if isinstance(source, str | os.PathLike) else None,
        "model": _from_here(str(output_dir), "MODEL"),
        "flags": {key: _words(value) for key, value in given.items()},
        "arguments": given,
    }


def _words(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [json.dumps(each) if isinstance(each, dict | bool) else str(each) for each in values]


def _without_paths(key: str, value: object) -> object:
    if isinstance(value, list):
        return [_without_paths(key, each) for each in value]
    value = getattr(value, "name", value)  # of a task
    return _from_here(value, key.upper()) if isinstance(value, str) and not has_trait(key, VERBATIM) else value


def _from_here(text: str, placeholder: str) -> str:
    path = Path(text)
    if not path.is_absolute():
        return text
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else placeholder


class Answer(NamedTuple):
    question: str
    lead: str
    tables: Sequence[Grid] = ()
    warnings: Sequence[str] = ()
    steps: Sequence[Step] = ()


def fit_answers(fit: Json, most: int | None = MOST_DOMAINS) -> list[Answer]:
    """Of more than `most` sites, a table has the worst."""
    held_out, estimate, leading = fit["held_out_estimate"], fit["estimate"], _leading_estimate(fit)
    scores = [held_out and site_table(held_out, "The delivered model at held-out sites", most)]
    scores += [_left_out_sites(estimate, most), _adapted_sites(fit, most)]
    points = leading.get("operating_points")
    operating = replace(operating_table(points, most), notes=[leading["threshold"]]) if points else None
    weak_spots = [operating, _classes(fit), _sets(estimate, most) if is_of_the_model(estimate) else None]
    return [
        Answer("How well will it do at my next site?", verdict_of(fit), list(filter(None, scores)), fit["notices"]),
        Answer("Which model did I get, and why?", f"You got {fit['chosen']}. {fit['why']}", [_leaderboard(fit)]),
        Answer("Where is it weak?", " ".join(_weaknesses(fit)), list(filter(None, weak_spots))),
        Answer("What should I do next?", "", steps=list(next_steps(fit))),
    ]


def verdict_of(fit: Json) -> str:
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


def _left_out_sites(estimate: Json, most: int | None) -> Grid | None:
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


def _adapted_sites(fit: Json, most: int | None) -> Grid | None:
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


def _leaderboard(fit: Json) -> Grid:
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


def _weaknesses(fit: Json) -> Iterator[str]:
    if not (estimate := _leading_estimate(fit)):
        yield "That is not known. Evaluate the model on labelled rows of a new site."
        return
    metric, scores = metric_named(estimate["metric"]), estimate["domains"]
    if (found := _mean_sensitivity(fit)) is not None:
        yield f"It found {percent(found)}% of the positive rows{' on average' * (len(scores) > 1)}."
    elif weak := _weak_class(fit):
        yield f"Its weakest class is {weak['name']}, of which it found {percent(weak['recall'])}%."
    if len(known := [site for site in worst_first(estimate) if scores[site] is not None]) > 1:
        worst, best = (f"{site} ({metric.show(scores[site])})" for site in (known[0], known[-1]))
        yield f"Its worst site was {worst}, and its best {best}."
    for each in fit["relabelled"][:MOST_CLASSES]:
        yield (
            f"At {each['domain']}, {each['share']:.0%} of the rows labelled {each['label']} look like "
            f"{each['taken_for']} at the other sites. That site may label the class differently, or show it otherwise."
        )


def _classes(fit: Json) -> Grid | None:
    estimate, classes = _leading_estimate(fit), _class_recalls(fit)
    if len(classes) < 2 or "operating_points" in estimate:
        return None
    rows = [[each["name"], f"{percent(each['recall'])}%", f"{each['rows'] or 0:,}"] for each in classes[:MOST_CLASSES]]
    notes = [f"These are the weakest of {len(classes)}. fit.json has them all."] * (len(classes) > len(rows))
    where = "held-out" if "classes" in estimate else "left-out"
    return Grid(f"Classes at {where} sites, the weakest first", ["Class", "Recall", "Rows that have it"], rows, notes)


def _sets(estimate: Json, most: int | None) -> Grid | None:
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
