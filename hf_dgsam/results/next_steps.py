"""What to do after a fit, each with its command."""

import math
import shlex
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from ..common.formatting import percent
from ..metrics.table import SENSITIVITY
from ..tasks import LOSS_ONLY, TASKS
from .estimate import FEWEST_FOR_FIRM_INTERVAL, FEWEST_FOR_INTERVAL, is_from_short_runs

LONGER, LOW_RECALL, RECALL_GAP, WANTED_SENSITIVITY = 4, 0.8, 0.1, 0.9
UNKNOWN_CALL: dict[str, Any] = {"data": "YOUR_DATA", "model": "MODEL", "flags": {}, "reading": []}


class Step(NamedTuple):
    text: str
    command: str


def weak_class(fit: Mapping[str, Any]) -> dict[str, Any] | None:
    """The class with the lowest recall, if that is low, and well below the others'."""
    weakest, *others = fit.get("classes") or [None]
    is_weak = others and weakest["recall"] < min(LOW_RECALL, fmean(each["recall"] for each in others) - RECALL_GAP)
    return weakest if is_weak else None


def mean_sensitivity(fit: Mapping[str, Any]) -> float | None:
    values = [each[SENSITIVITY.name][0] for each in fit["estimate"].get("operating_points", {}).values()]
    return fmean(known) if (known := [each for each in values if each is not None]) else None


def next_steps(fit: Mapping[str, Any]) -> Iterator[Step]:
    call, estimate = fit.get("call") or UNKNOWN_CALL, fit["estimate"]
    task, limit = TASKS.get(fit.get("task", ""), LOSS_ONLY), fit["time_limit"]

    def fit_again(**changes: str) -> str:
        if call["data"] is None:
            return f"fit(..., {', '.join(f'{key}={_as_python(value)}' for key, value in changes.items())})"
        flags = {"output_dir": [call["model"]], **call["flags"], "time_limit": [_as_limit(limit)]}
        return _command("fit", [call["data"]], flags | {key: [value] for key, value in changes.items()})

    def with_model(name: str, data: str, **flags: str) -> str:
        reading = {key: call["flags"][key] for key in call["reading"]}
        given = {"model_name_or_path": [call["model"]], "dataset_name": [data]} | reading
        return _command(name, [], given | {key: [value] for key, value in flags.items()})

    if not fit["finished"]:
        yield Step("Let the fit finish. It continues where it stopped.", fit_again(time_limit=_as_limit(limit)))
    elif reasons := list(_reasons_for_more_time(fit)):
        yield Step(f"Give it more time: {', and '.join(reasons)}.", fit_again(time_limit=_as_limit(LONGER * limit)))
    is_known = not is_from_short_runs(estimate)
    found = mean_sensitivity(fit) if is_known else None
    if found is not None and found < LOW_RECALL and "min_sensitivity" not in call["flags"]:
        positive = {key: value for key, value in estimate.items() if key == "positive_class"}
        yield Step(
            f"It finds {percent(found)}% of the positive rows. If a miss costs more than a false alarm, ask for more.",
            fit_again(min_sensitivity=str(WANTED_SENSITIVITY), **positive),
        )
    more_data = []
    if is_known and (weak := weak_class(fit)):
        more_data.append(f"Add rows of {weak['name']}, the class that it finds least often, and check their labels.")
    if (sites := len(estimate["domains"])) < FEWEST_FOR_FIRM_INTERVAL:
        effect = "too few to bound the score at a new one" if sites < FEWEST_FOR_INTERVAL else "a rough guide to others"
        more_data.append(f"Add sites, even with few rows each: {sites} {'is' if sites == 1 else 'are'} {effect}.")
    if more_data:
        yield Step(" ".join([*more_data, "Then fit anew."]), fit_again(output_dir=f"{call['model']}_2"))
    if fit.get("adapted"):
        yield Step(
            "At the new site, adapt the model to its rows. That needs no labels.",
            with_model("adapt", "NEW_ROWS", output_dir=f"{call['model']}_site"),
        )
    if task.row_losses or "task" not in fit:
        yield Step(
            "At the new site, label 30 rows or more. They measure the model, and correct it if they show a gain.",
            with_model("adapt", "LABELLED_ROWS", output_dir=f"{call['model']}_adapted"),
        )
    else:
        yield Step(
            "At the new site, label some rows, and look at the score and the mistakes there.",
            with_model("evaluate", "LABELLED_ROWS", html="new_site.html"),
        )
    has_sets = "sets" in estimate
    yield Step(
        f"Predict{', with prediction sets' * has_sets}. It warns if the rows are unlike your sites'.",
        with_model("predict", "NEW_ROWS", **({"coverage": "0.9"} if has_sets else {})),
    )


def _reasons_for_more_time(fit: Mapping[str, Any]) -> Iterator[str]:
    compared, delivered = fit["estimate"].get("updates") or (1, 1)
    if fit["seconds"] < fit["time_limit"] / LONGER:
        return
    if waiting := len(fit["not_tried"]):
        yield f"{waiting} of the candidates {'was' if waiting == 1 else 'were'} not tried"
    if fit["rows"]["refit"] < 0.75 * fit["rows"]["source"]:  # so not just for validation
        yield f"the model learnt from {fit['rows']['refit']:,} of your {fit['rows']['source']:,} rows"
    if delivered > 1.5 * compared:
        yield "the estimate is from runs that were shorter than the model's own"


def _as_limit(seconds: float) -> str:
    return f"{math.ceil(seconds)}s" if seconds % 60 else f"{seconds // 60:.0f}m"


def _as_python(value: str) -> str:
    return value if value == str(WANTED_SENSITIVITY) else repr(value)


def _command(name: str, first: list[str], flags: Mapping[str, list[str]]) -> str:
    words = ["hf-dgsam", name, *first]
    for key, values in flags.items():
        words += [f"--{key}={values[0]}", *values[1:]] if values[0].startswith("-") else [f"--{key}", *values]
    return shlex.join(words)
