"""Plots of one or more models, from the same records that go into `sharpness.json`."""

from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from ..common.plotting import new_figure, plot_text, save_figure
from ..common.types import Json

Records = dict[str, Json]
KERNEL_WIDTH = 0.01
"""Of the range of eigenvalues shown."""


def density(eigenvalues: list[float], weights: list[float], grid: np.ndarray, width: float) -> np.ndarray:
    distances = (grid[:, None] - np.array(eigenvalues)) / width
    return np.exp(-(distances**2) / 2) @ np.array(weights) / (width * np.sqrt(2 * np.pi))


def plot_density(records: Records, path: Path) -> None:
    values = [value for own in records.values() for each in own["domains"].values() for value in each["eigenvalues"]]
    span = (max(values) - min(values)) or 1.0
    grid = np.linspace(min(values) - 0.05 * span, max(values) + 0.05 * span, 1000)
    figure = new_figure(4.2 * len(records) + 0.5, 3.6)
    axes = figure.subplots(1, len(records), sharex=True, sharey=True, squeeze=False)[0]
    for axis, (model, record) in zip(axes, records.items(), strict=True):
        for name, each in [*record["domains"].items(), ("(aggregated)", record["aggregated"])]:
            style = {"color": "black", "linestyle": "--"} if each is record["aggregated"] else {}
            heights = density(each["eigenvalues"], each["weights"], grid, KERNEL_WIDTH * span)
            axis.semilogy(grid, heights.clip(min=1e-9 / span), label=plot_text(f" {name}"), linewidth=1, **style)
        axis.set(title=plot_text(model), xlabel="eigenvalue of the Hessian")
    axes[0].set_ylabel("density")
    axes[-1].legend(fontsize=8)
    save_figure(figure, path)


def plot_surfaces(records: Records, path: Path) -> None:
    grids = {}
    for model, record in records.items():
        rises = record["surface"]["rises"]
        grids[model] = [*rises.items(), ("(pooled)", np.mean(list(rises.values()), axis=0))]
    everything = np.array([grid for row in grids.values() for _, grid in row])
    levels = MaxNLocator(14).tick_values(everything.min(), everything.max() + 1e-12)
    columns = len(next(iter(grids.values())))
    figure = new_figure(2.7 * columns + 1, 2.6 * len(records) + 0.3)
    axes = figure.subplots(len(records), columns, sharex=True, sharey=True, squeeze=False)
    for row, (model, record) in zip(axes, records.items(), strict=True):
        steps = record["surface"]["steps"]
        for axis, (domain, grid) in zip(row, grids[model], strict=True):
            contours = axis.contourf(steps, steps, grid, levels=levels)
            axis.set_title(plot_text(f"{model}: {domain}"), fontsize=10)
    figure.supxlabel("random direction 1", fontsize=10)
    figure.supylabel("random direction 2", fontsize=10)
    figure.colorbar(contours, ax=axes, label="rise in loss")
    save_figure(figure, path)


def plot_perturbations(records: Records, path: Path) -> None:
    figure = new_figure(8.5, 2.7 * len(records) + 0.3)
    axes = figure.subplots(len(records), 2, sharex=True, sharey=True, squeeze=False)
    for row, (model, record) in zip(axes, records.items(), strict=True):
        for axis, (kind, rises) in zip(row, record["perturbation"].items(), strict=True):
            for domain, values in rises.items():
                axis.plot(values, marker="o", label=plot_text(f" {domain}"))
            axis.set_title(plot_text(f"{model}: {kind} ascents"), fontsize=10)
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        row[0].set_ylabel("rise in loss")
    figure.supxlabel("ascents of length ρ (domain-wise: in the legend's order)", fontsize=10)
    axes[0, 0].legend(fontsize=8)
    save_figure(figure, path)


PLOTS = {"density": plot_density, "surface": plot_surfaces, "perturbation": plot_perturbations}
