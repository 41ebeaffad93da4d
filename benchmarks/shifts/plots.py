"""The study's two figures."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .plan import FURTHER_TRIALS, SHIFTS, TITLES, Results
from .verdict import Comparison, finished_seeds

COLOURS = {arm: f"C{place}" for place, arm in enumerate(TITLES)}


def draw_differences(gains: Mapping[str, Mapping[str, Comparison | None]], path: Path) -> None:
    """A dot for each held-out domain, and the mean with its interval."""
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (data, by_arm) in zip(figure.subplots(1, len(gains), sharey=True), gains.items(), strict=True):
        axes.axvline(0, color="0.6", linewidth=1)
        for place, (arm, each) in enumerate(by_arm.items()):
            if each:
                by_domain = (each.scores - each.baseline).mean(axis=0)
                axes.plot(by_domain, np.full(len(by_domain), place + 0.22), ".", color=COLOURS[arm], alpha=0.45)
                axes.errorbar(each.mean.mean, place, xerr=each.mean.half_width, fmt="o", color=COLOURS[arm], capsize=3)
        axes.set_yticks(range(len(by_arm)), [TITLES[arm].replace("`", "") for arm in by_arm])
        axes.set(title=data, ylim=(len(by_arm) - 0.4, -0.6))
    figure.supxlabel("Difference from ERM, in points: the mean with its 95% interval, and each domain", size="medium")
    figure.savefig(path, dpi=100)


def draw_curves(results: Results, path: Path) -> None:
    """Source validation of the live weights in the first seed, as the mean over folds."""
    figure = Figure(figsize=(11, 5), layout="constrained")
    grid = figure.subplots(2, len(SHIFTS), sharex="col")
    lines = {}
    for (scores, losses), (data, shift) in zip(grid.T, SHIFTS.items(), strict=True):
        for arm in (arm for arm in (*shift.trials, "longer_erm") if arm not in FURTHER_TRIALS):
            if runs := finished_seeds(data, arm, results).get(0):
                steps, score, loss = np.mean([run["curve"] for run in runs], axis=0).T
                (lines[TITLES[arm].replace("`", "")],) = scores.plot(steps, 100 * score, ".-", color=COLOURS[arm])
                losses.plot(steps, loss, ".-", color=COLOURS[arm])
        scores.set(title=data, ylabel=f"Validation {shift.metric}")
        losses.set(xlabel="Updates", ylabel="Validation loss", ylim=(0, None))
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
