"""The figures of a report: means over seeds, and paired differences."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median, pstdev, stdev

from ..common.names import find_name
from ..common.types import Fields, Json
from ..errors import require, unknown
from ..metrics.details import restored_scores
from ..metrics.summaries import WORST_GROUP, Scores, worst_of_groups
from ..metrics.table import Metric, Role, default_metric, metric_named
from .grouping import Group, Row, group_results
from .selection import Candidate, select
from .store import Result


@dataclass(frozen=True)
class MeanAndError:
    mean: float
    error: float | None
    count: int


@dataclass
class Line:
    name: str
    values: dict[tuple[str, int], float]
    """By held-out domain and seed."""
    cells: dict[str, MeanAndError | None]
    average: MeanAndError | None
    worst: float | None
    spread: float | None
    seconds_per_update: float | None
    trained: str
    choices: dict[tuple[str, int], str]
    """The searched settings and the step that were chosen."""
    baseline: str | None = None
    """The line that `difference` is from."""
    difference: MeanAndError | None = None


@dataclass
class Table:
    protocol: Fields
    metric: Metric
    selection: str
    domains: list[str]
    seeds: list[int]
    has_baseline: bool
    lines: list[Line]
    warnings: list[str]


def build_report(
    results: list[Result], selection: str = "validation", metric: str | None = None, baseline: str = "erm"
) -> list[Table]:
    """One table for each protocol among the results."""
    tables = [_table(group, selection, metric, baseline) for group in group_results(results)]
    if baseline != "erm" and not any(table.has_baseline for table in tables):
        raise unknown("baseline", baseline, [line.name for table in tables for line in table.lines])
    return tables


def _table(group: Group, selection: str, name: str | None, baseline: str) -> Table:
    available = list(_held_out(next(each for each in group.rows[0].runs[0].checkpoints if each.get("test")))[0])
    metric = metric_named(name or default_metric(available, Role.REPORTS))
    if metric.name not in available:
        raise unknown("metric", metric.name, available)
    lines, unlike = [_line(row, group, selection, metric) for row in group.rows], []
    for line, row in zip(lines, group.rows, strict=True):
        if (own := _baseline_of(row, group.rows, baseline)) is not None:
            line.baseline, line.difference = own.name, _paired(line, lines[group.rows.index(own)])
            if own.finish != row.finish and not row.trained.startswith(own.trained):
                unlike.append(row.name)
    has_baseline = any(line.baseline for line in lines) or bool(find_name(baseline, [line.name for line in lines]))
    warnings = [*_warnings(group.rows, unlike), *group.warnings]
    return Table(group.protocol, metric, selection, group.columns, group.seeds, has_baseline, lines, warnings)


def _warnings(rows: list[Row], unlike_baseline: list[str]) -> Iterator[str]:
    for row in rows:
        if row.unaveraged:
            yield f"{row.name}: {row.unaveraged} runs averaged nothing, and count with their live weights."
    if unlike_baseline:
        yield f"The baseline of {', '.join(unlike_baseline)} differs in averaging or finishing too, not just in method."
    if chosen_by := {run.criterion.metric for row in rows for run in row.runs if run.criterion.metric} - {"accuracy"}:
        yield f"Choices went by {', '.join(sorted(chosen_by))}."


def _baseline_of(row: Row, rows: list[Row], baseline: str) -> Row | None:
    """The baseline with this row's averaging or, failing that, the plain one."""
    others = [each for each in rows if each is not row]
    by_name, alike = {each.name: each for each in others}, f"{baseline} + {row.finish}"
    if (name := find_name(alike, list(by_name))) and row.finish:
        return by_name[name]
    if row.trained != alike and len(renamed := [each for each in others if each.trained == alike]) == 1:
        return renamed[0]
    return by_name.get(find_name(baseline, list(by_name)) or "")


def _held_out(checkpoint: Json) -> list[Json]:
    """Each held-out domain's scores, with the worst group's, which are of them all together."""
    groups: Scores = {name: restored_scores(values, None) for name, values in checkpoint.get("test_groups", {}).items()}
    worst = {WORST_GROUP + metric: value for metric, value in worst_of_groups(groups).items() if not math.isnan(value)}
    return [values | worst for values in checkpoint["test"].values()]


def _line(row: Row, group: Group, selection: str, metric: Metric) -> Line:
    require(
        selection != "oracle" or row.serves_oracle,
        f"The runs of {row.name} did not record what the oracle rule needs. Train with score_checkpoints, as "
        "sweeps do.",
    )
    values, seconds, choices = {}, [], {}
    for held_out in group.held_out:
        for seed in group.seeds:
            choice = select(selection, [run for run in row.runs if run.seed == seed], held_out, row.trials)
            scores = _held_out(choice[1]) if choice else []
            if choice and all(each.get(metric.name) is not None for each in scores):
                values["+".join(held_out), seed] = fmean(each[metric.name] for each in scores)
                choices["+".join(held_out), seed] = _describe_choice(*choice)
                seconds += [choice[0].seconds_per_update] if choice[0].seconds_per_update else []

    domains = group.columns
    over_seeds = partial(_mean_and_error, pstdev if follows_domainbed(group.protocol) else stdev)
    cells = {d: over_seeds([values[d, seed] for seed in group.seeds if (d, seed) in values]) for d in domains}
    whole_seeds = [seed for seed in group.seeds if all((domain, seed) in values for domain in domains)]
    average = over_seeds([fmean(values[domain, seed] for domain in domains) for seed in whole_seeds])
    means = [cell.mean for cell in cells.values() if cell]
    worst = min(means, key=lambda mean: metric.sign * mean) if len(means) == len(domains) else None
    spread = None if worst is None else pstdev(means)
    speed = median(seconds) if seconds else None
    return Line(row.name, values, cells, average, worst, spread, speed, row.trained, choices)


def _describe_choice(run: Candidate, checkpoint: Json) -> str:
    settings = [f"{key}={'default' if value is None else value}" for key, value in json.loads(run.trial).items()]
    return ", ".join([*settings, f"step {checkpoint['step']}" if "step" in checkpoint else "final weights"])


def follows_domainbed(protocol: Fields) -> bool:
    """Its standard errors are from the population SD, so that they can stand beside published ones."""
    return protocol.get("held_out_rows") == "in"


def _mean_and_error(deviation: Callable[[list[float]], float], values: list[float]) -> MeanAndError | None:
    if not values:
        return None
    error = deviation(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return MeanAndError(fmean(values), error, len(values))


def _paired(line: Line, baseline: Line) -> MeanAndError | None:
    """The error is the half-width of Student's 95% interval."""
    from scipy import stats

    differences = [value - baseline.values[key] for key, value in line.values.items() if key in baseline.values]
    return _mean_and_error(lambda values: stats.t.ppf(0.975, len(values) - 1) * stdev(values), differences)
