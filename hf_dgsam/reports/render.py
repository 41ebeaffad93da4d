"""A report as text, CSV or a plot."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..common.formatting import csv_cell, latex_text, markdown_table, markdown_text
from ..common.plotting import new_figure, plot_text, save_figure
from ..errors import first_few
from ..metrics.table import metric_named
from .report import Estimate, Table, follows_domainbed
from .selection import SELECTION_RULES

CSV_COLUMNS = (
    *("protocol", "selection", "metric", "method", "statistic", "domain", "value", "error", "count", "trained"),
    *("error_is", "vs"),
)


def _scale(table: Table) -> int:
    return 100 if metric_named(table.metric).is_percent else 1


def title(table: Table) -> str:
    protocol = ", ".join(f"{key}={value}" for key, value in table.protocol.items())
    unit = " (%)" if _scale(table) == 100 else ""
    return f"Held-out {table.metric}{unit}, {SELECTION_RULES[table.selection]}. {protocol}."


def plot_title(table: Table) -> str:
    metric = metric_named(table.metric).title or table.metric.replace("_", " ")
    model = str(table.protocol.get("model_name_or_path", "the model")).rpartition("/")[2]
    data = f" of {table.protocol['dataset']}" if table.protocol.get("dataset") else ""
    seeds = f"Mean and standard error over {len(table.seeds)} seeds" if len(table.seeds) > 1 else "One seed"
    return (
        f"{metric[0].upper()}{metric[1:]} of {model} on each held-out domain{data}\n{seeds}; "
        f"{SELECTION_RULES[table.selection]}"
    )


def cells(table: Table) -> tuple[list[str], list[list[str]]]:
    def figure(value: float | None, sign: str = "") -> str:
        if value is None:
            return "missing"
        is_tiny_error = 0 < abs(value) < 0.01 and metric_named(table.metric).lower_is_better
        return format(
            value * _scale(table), sign + (".1f" if _scale(table) == 100 else ".3g" if is_tiny_error else ".3f")
        )

    def estimate(value: Estimate | None, expected: int, sign: str = "") -> str:
        if value is None:
            return "missing"
        error = "" if value.error is None else f" ± {figure(value.error)}"
        return figure(value.mean, sign) + error + ("" if value.count == expected else f" [{value.count}/{expected}]")

    seeds = len(table.seeds)
    header = [
        "method",
        *table.domains,
        "average ± standard error" if seeds > 1 else "average",
        "worst",
        "SD",
        "s/update",
        *(["vs", "difference ± 95% interval"] if table.baseline else []),
    ]
    rows = []
    for line in table.lines:
        row = [line.name, *(estimate(each, seeds) for each in (*line.cells.values(), line.average))]
        row += [
            figure(line.worst),
            figure(line.spread),
            f"{line.seconds_per_update:.3f}" if line.seconds_per_update else "n/a",
        ]
        if table.baseline:
            difference = estimate(line.difference, seeds * len(table.domains), "+")
            row += [line.baseline, difference] if line.baseline else ["", ""]
        rows.append(row)
    return header, rows


def notes(table: Table) -> list[str]:
    kind = ", as in DomainBed (population SD)" * follows_domainbed(table.protocol)
    lines = [f"A score is the mean ± its standard error over {len(table.seeds)} seed(s){kind}. SD is across domains."]
    if table.baseline:
        lines.append(
            "A difference is from the row named beside it, as the mean over pairs of domain and seed "
            "± half the width of its 95% interval."
        )
    if any(len(line.values) < len(table.domains) * len(table.seeds) for line in table.lines):
        lines.append("'missing' and [k/n] mark runs that are missing, among them any that the selection rule needs.")
    if named := [f"{line.name} is {line.trained}" for line in table.lines if line.name != line.trained]:
        lines.append(f"What the rows trained: {'; '.join(named)}.")
    for line in table.lines:
        places: dict[str, list[str]] = defaultdict(list)
        for (domain, seed), choice in line.choices.items():
            places[choice].append(domain if len(table.seeds) == 1 else f"{domain}/{seed}")
        if set(places) - {"final weights"}:
            named = [
                f"{choice} ({first_few(where, 4)})" if len(places) > 1 else choice for choice, where in places.items()
            ]
            lines.append(f"Chosen for {line.name}: {'; '.join(named[:8])}{'; and others' * (len(named) > 8)}.")
    return lines + table.warnings


class Printed(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    @classmethod
    def of(cls, table: "Table | Printed") -> "Printed":
        return table if isinstance(table, Printed) else cls(title(table), *cells(table), list(notes(table)))


def to_markdown(tables: Sequence[Table | Printed]) -> str:
    parts = [
        f"{markdown_text(t.title)}\n\n{markdown_table(t.header, t.rows)}\n\n{markdown_text(' '.join(t.notes))}\n"
        for t in map(Printed.of, tables)
    ]
    return "\n".join(parts)


def to_latex(tables: Sequence[Table | Printed]) -> str:
    lines = []
    for heading, header, rows, remarks in map(Printed.of, tables):
        first, *rest = (" & ".join(map(latex_text, row)) + r" \\" for row in (header, *rows))
        lines += [r"\begin{table}", rf"\caption{{{latex_text(' '.join([heading, *remarks]))}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\hline", first, r"\hline", *rest, r"\hline"]
        lines += [r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def to_csv(tables: list[Table]) -> str:
    """One figure per row, unrounded and as a fraction. A missing one has an empty value."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    for table in tables:
        protocol = "; ".join(f"{key}={value}" for key, value in table.protocol.items())
        for line in table.lines:
            figures: list[tuple[str, str, Estimate | float | None]] = [("mean", *cell) for cell in line.cells.items()]
            figures += [("average", "", line.average), ("worst", "", line.worst), ("sd", "", line.spread)]
            figures += [("seconds_per_update", "", line.seconds_per_update), ("difference", "", line.difference)]
            for statistic, domain, value in figures:
                numbers = (value.mean, value.error, value.count) if isinstance(value, Estimate) else (value, None, None)
                is_difference = statistic == "difference"
                error = "half of the 95% interval" if is_difference else "standard error over seeds"
                row = [protocol, table.selection, table.metric, line.name, statistic, domain, *numbers, line.trained]
                row += [None if numbers[1] is None else error, line.baseline if is_difference else None]
                writer.writerow(map(csv_cell, row))
    return text.getvalue()


def plot(tables: list[Table], path: Path) -> None:
    columns = max(len(table.domains) for table in tables) + 1
    height = sum(1.6 + 0.3 * len(table.lines) for table in tables)
    figure = new_figure(2 + 2.2 * columns, height)
    for table, panel in zip(tables, figure.subfigures(len(tables), 1, squeeze=False)[:, 0], strict=True):
        panel.suptitle(plot_text(plot_title(table)), fontsize=11, wrap=True)
        axes = panel.subplots(1, len(table.domains) + 1, sharey=True)
        for place, (name, axis) in enumerate(zip([*table.domains, "average"], axes, strict=True)):
            for height, line in enumerate(table.lines):
                if value := [*line.cells.values(), line.average][place]:
                    axis.errorbar(
                        value.mean * _scale(table), -height, xerr=(value.error or 0) * _scale(table), fmt="o", capsize=3
                    )
            axis.set(title=plot_text(name), xlabel=table.metric + " (%)" * (_scale(table) == 100))
            axis.grid(alpha=0.3)
        axes[0].set_yticks(
            [-height for height in range(len(table.lines))], [plot_text(line.name) for line in table.lines]
        )
    save_figure(figure, path)
