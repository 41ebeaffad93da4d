"""A report's table as text, as figures for a CSV file, or as a plot."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

from ..common.plotting import new_figure, plot_text, save_figure
from ..errors import first_few
from .grid import Grid
from .report import MeanAndError, Table, follows_domainbed
from .selection import SELECTION_RULES


def as_grid(table: Table) -> Grid:
    def figure(value: float | None, sign: str = "") -> str:
        if value is None:
            return "missing"
        if table.metric.is_percent:
            return f"{100 * value:{sign}.1f}"
        is_tiny_error = 0 < abs(value) < 0.01 and table.metric.lower_is_better
        return f"{value:{sign}.3g}" if is_tiny_error else f"{value:{sign}.3f}"

    def with_error(value: MeanAndError | None, expected: int, sign: str = "") -> str:
        if value is None:
            return "missing"
        error = "" if value.error is None else f" ± {figure(value.error)}"
        return figure(value.mean, sign) + error + ("" if value.count == expected else f" [{value.count}/{expected}]")

    seeds, rows = len(table.seeds), []
    header = ["method", *table.domains, "average ± standard error" if seeds > 1 else "average", "worst", "SD"]
    header += ["s/update", "vs", "difference ± 95% interval"] if table.has_baseline else ["s/update"]
    for line in table.lines:
        row = [line.name, *(with_error(each, seeds) for each in (*line.cells.values(), line.average))]
        speed = f"{line.seconds_per_update:.3f}" if line.seconds_per_update else "n/a"
        row += [figure(line.worst), figure(line.spread), speed]
        if table.has_baseline:
            difference = with_error(line.difference, seeds * len(table.domains), "+")
            row += [line.baseline, difference] if line.baseline else ["", ""]
        rows.append(row)
    title = f"Held-out {_metric_and_unit(table)}, {SELECTION_RULES[table.selection]}. {_protocol(table, ', ')}."
    return Grid(title, header, rows, [*_notes(table), *table.warnings])


def _metric_and_unit(table: Table) -> str:
    return f"{table.metric.name} (%)" if table.metric.is_percent else table.metric.name


def _protocol(table: Table, separator: str) -> str:
    return separator.join(f"{key}={value}" for key, value in table.protocol.items())


def _notes(table: Table) -> Iterator[str]:
    kind = ", as in DomainBed (population SD)" if follows_domainbed(table.protocol) else ""
    yield f"A score is the mean ± its standard error over {len(table.seeds)} seed(s){kind}. SD is across domains."
    if table.has_baseline:
        yield (
            "A difference is from the row named beside it, as the mean over pairs of domain and seed "
            "± half the width of its 95% interval."
        )
    if any(len(line.values) < len(table.domains) * len(table.seeds) for line in table.lines):
        yield "'missing' and [k/n] mark runs that are missing, among them any that the selection rule needs."
    if named := [f"{line.name} is {line.trained}" for line in table.lines if line.name != line.trained]:
        yield f"What the rows trained: {'; '.join(named)}."
    for line in table.lines:
        places: dict[str, list[str]] = defaultdict(list)
        for (domain, seed), choice in line.choices.items():
            places[choice].append(domain if len(table.seeds) == 1 else f"{domain}/{seed}")
        if set(places) - {"final weights"}:
            named = [f"{each} ({first_few(where, 4)})" if len(places) > 1 else each for each, where in places.items()]
            yield f"Chosen for {line.name}: {'; '.join(named[:8])}{'; and others' if len(named) > 8 else ''}."


def csv_rows(tables: list[Table]) -> Iterator[Sequence[object]]:
    """The header, and then one figure per row, unrounded and as a fraction. A missing one has an empty value."""
    header = ["protocol", "selection", "metric", "method", "statistic", "domain", "value", "error", "count", "trained"]
    yield [*header, "error_is", "vs"]
    for table in tables:
        of_table = _protocol(table, "; "), table.selection, table.metric.name
        for line in table.lines:
            figures: list[tuple[str, str, object]] = [("mean", *cell) for cell in line.cells.items()]
            figures += [("average", "", line.average), ("worst", "", line.worst), ("sd", "", line.spread)]
            figures += [("seconds_per_update", "", line.seconds_per_update), ("difference", "", line.difference)]
            for statistic, domain, figure in figures:
                value, error, count = astuple(figure) if isinstance(figure, MeanAndError) else (figure, None, None)
                is_difference = statistic == "difference"
                error_is = "half of the 95% interval" if is_difference else "standard error over seeds"
                row = [*of_table, line.name, statistic, domain, value, error, count, line.trained]
                yield [*row, None if error is None else error_is, line.baseline if is_difference else None]


def plot(tables: list[Table], path: Path) -> None:
    columns = max(len(table.domains) for table in tables) + 1
    figure = new_figure(2 + 2.2 * columns, sum(1.6 + 0.3 * len(table.lines) for table in tables))
    for table, panel in zip(tables, figure.subfigures(len(tables), 1, squeeze=False)[:, 0], strict=True):
        panel.suptitle(plot_text(_plot_title(table)), fontsize=11, wrap=True)
        axes, scale = panel.subplots(1, len(table.domains) + 1, sharey=True), 100 if table.metric.is_percent else 1
        for place, (name, axis) in enumerate(zip([*table.domains, "average"], axes, strict=True)):
            for depth, line in enumerate(table.lines):
                if value := [*line.cells.values(), line.average][place]:
                    axis.errorbar(value.mean * scale, -depth, xerr=(value.error or 0) * scale, fmt="o", capsize=3)
            axis.set(title=plot_text(name), xlabel=_metric_and_unit(table))
            axis.grid(alpha=0.3)
        axes[0].set_yticks(range(0, -len(table.lines), -1), [plot_text(line.name) for line in table.lines])
    save_figure(figure, path)


def _plot_title(table: Table) -> str:
    metric, rule = table.metric.title or table.metric.name.replace("_", " "), SELECTION_RULES[table.selection]
    model = str(table.protocol.get("model_name_or_path", "the model")).rpartition("/")[2]
    data = f" of {table.protocol['dataset']}" if table.protocol.get("dataset") else ""
    seeds = f"Mean and standard error over {len(table.seeds)} seeds" if len(table.seeds) > 1 else "One seed"
    return f"{metric[0].upper()}{metric[1:]} of {model} on each held-out domain{data}\n{seeds}; {rule}"
