"""Two saved models on the same labelled rows."""

import math
from collections.abc import Iterator, Sequence

import datasets

from ..common.types import Json
from ..engine.evaluation.rescoring import Difference, mean_difference, paired_difference
from ..errors import first_few, require
from ..metrics.table import Metric, metric_named
from ..reports.grid import Grid
from ..tasks.classification import Classification
from .model import SavedModel

FORMAT_VERSION = 1


def compare(
    models: Sequence[SavedModel],
    data: Sequence[datasets.Dataset],
    batch_size: int,
    metric_name: str | None,
    positive_class: str | None,
) -> Json:
    """`data` holds the same rows twice, each time read as that model needs them."""
    (first, second), task = models, models[0].task
    require(
        second.task.name == task.name,
        f"The first model's task is {task.name}, and the second's {second.task.name}. Give two for the same task.",
    )
    require(
        len(data[0]) == len(data[1]), "The two models read different rows of this data. Remove the unreadable ones."
    )
    metric = first.metric_for(data[0], metric_name)
    if isinstance(task, Classification) and len(first.classes) == len(second.classes) == 2:  # which may differ in order
        positive_class = first.classes[first.outputs(positive_class).positive]
    domains, differences = {}, dict[str, Difference]()
    with first.evaluator(batch_size) as one, second.evaluator(batch_size) as other:
        runs = one.run(first.with_own_labels(data[0])), other.run(second.with_own_labels(data[1]))
        for pair in zip(*runs, strict=True):
            groups = next((each.found.group_ids for each in pair if each.found.group_ids is not None), None)
            sides = [
                (each.found._replace(group_ids=groups), model.outputs(positive_class))
                for each, model in zip(pair, models, strict=True)
            ]
            found, name = paired_difference(task, metric, *sides), pair[0].found.name
            trained = [side for side, model in zip("AB", models, strict=True) if model.has_trained_on([name])]
            domains[name] = {"rows": len(pair[0].found.rows), **_described(found, metric), "trained": trained}
            differences |= {} if math.isnan(found.value) else {name: found}
    require(differences, f"{metric.name} is undefined at every site, as with a single class. Give another --metric.")
    counted = [name for name in differences if not domains[name]["trained"]] or list(differences)
    mean = _described(mean_difference([differences[name] for name in counted]), metric) | {"sites": counted}
    return {"format_version": FORMAT_VERSION, "metric": metric.name, "domains": domains, "mean": mean}


def _described(found: Difference, metric: Metric) -> Json:
    low, high = sorted(metric.sign * end for end in found.interval or (0, 0))
    return {
        "a": found.first,
        "b": found.second,
        "difference": found.value,
        "interval": None if math.isnan(found.value) else found.interval,
        "better": "B" if low > 0 else "A" if high < 0 else None,
    }


def comparison_table(comparison: Json, names: Sequence[str]) -> Grid:
    metric, domains = metric_named(comparison["metric"]), comparison["domains"]

    def cells(found: Json) -> list[str]:
        return [
            *(metric.show(found[side]) for side in "ab"),
            metric.show_change(found["difference"]),
            " to ".join(map(metric.show_change, found["interval"] or ())),
            f"{found['better']} is better" if found["better"] else "no clear difference",
        ]

    rows = [[name, str(each["rows"]), *cells(each)] for name, each in domains.items()]
    mean = [["(mean)", "", *cells(comparison["mean"])]] if len(rows) > 1 else []
    header = ["Site", "Rows", f"{metric.name} of A", "of B", "B - A", "95% interval", "Verdict"]
    return Grid("", header, rows + mean, list(_verdict(comparison, names)))


def _verdict(comparison: Json, names: Sequence[str]) -> Iterator[str]:
    named, better, domains = dict(zip("AB", names, strict=True)), comparison["mean"]["better"], comparison["domains"]
    yield f"A is {named['A']}, and B is {named['B']}."
    counted = comparison["mean"]["sites"]
    where = "on average over these sites" if len(domains) > 1 else "on these rows"
    if len(counted) < len(domains):
        where = f"at {first_few(counted)}, which the mean is of"
    if better:
        yield f"{named[better]} is better {where}."
    else:
        yield f"Neither model is clearly better {where}. Any difference within the interval is possible."
    for side, name in named.items():
        wins = [each for each in domains if domains[each]["better"] == side]
        if wins and side != better and len(domains) > 1:
            yield f"But {name} is better at {first_few(wins)}. About one site in 20 shows a difference by chance."
        if seen := [each for each in domains if side in domains[each]["trained"]]:
            yield f"{name} has trained on rows of {first_few(seen)}. If these are among them, they flatter it."
