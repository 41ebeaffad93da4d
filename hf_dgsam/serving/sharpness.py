"""Measuring the sharpness of saved models, and the file `sharpness.json`."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from ..common.files import write_json
from ..common.outputs import writing
from ..errors import require
from ..sharpness.landscape import Landscape
from ..sharpness.measure import measure_landscape
from ..sharpness.plots import PLOTS, Records
from ..sharpness.slices import loss_surfaces, perturbation_paths
from ..tasks.structured import StructuredTask
from .model import SavedModel

FILE_NAME = "sharpness.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class SharpnessOptions:
    rho: float
    max_rows: int
    batch_size: int
    seed: int
    probes: int
    lanczos_steps: int
    spectrum_probes: int
    ascent_steps: int
    surface_points: int
    surface_radius: float


def measure_saved_models(
    models: Mapping[str, str],
    data_for: Callable[[str], datasets.Dataset],
    options: SharpnessOptions,
    plots: list[str],
    output_dir: Path | None,
) -> Records:
    """`models` are folders or Hub ids, by the names under which to show them."""
    require(output_dir or not plots, "Plots need a folder. Give --output_dir.")
    # Its plots may be from a release that left no receipts.
    is_ours = output_dir is not None and _is_stored_sharpness(output_dir / FILE_NAME)

    def is_earlier_output(path: Path) -> bool:
        return is_ours and (path.name == FILE_NAME or b"Matplotlib" in path.read_bytes()[:200])

    names = {plot: f"{plot}.png" for plot in plots}
    target = output_dir and writing(output_dir / FILE_NAME, list(names.values()), replaces=is_earlier_output)
    with target or nullcontext() as staged:
        data = {own: data_for(own) for own in models.values()}
        for own in list(data)[1:]:  # now, and not after hours with the first
            SavedModel.load(own, data[own]).with_own_labels(data[own])
        records = {
            name: _measure(SavedModel.load(own, data[own]), data[own], options, plots) for name, own in models.items()
        }
        if staged:
            write_json(staged, {"format_version": FORMAT_VERSION, "models": records})
            for plot, name in names.items():
                PLOTS[plot](records, staged.with_name(name))
    return records


def _is_stored_sharpness(path: Path) -> bool:
    try:
        return json.loads(path.read_text(encoding="utf-8")).keys() == {"format_version", "models"}
    except (OSError, ValueError, AttributeError):
        return False


def _measure(
    saved: SavedModel, dataset: datasets.Dataset, options: SharpnessOptions, plots: list[str]
) -> dict[str, Any]:
    sample = {"max_rows": options.max_rows, "batch_size": options.batch_size, "seed": options.seed}
    require(
        not isinstance(saved.task, StructuredTask),
        "This command takes a classifier or a regression model, not a detector or a model of masks or tags.",
    )
    landscape = Landscape(saved.model, saved.with_own_labels(dataset), reader_for=saved.reader_for, **sample)  # type: ignore[arg-type]
    steps = (options.probes, options.lanczos_steps, options.spectrum_probes, options.ascent_steps)
    record = measure_landscape(landscape, options.rho, *steps, progress=True).to_dict()
    if "surface" in plots:
        record["surface"] = loss_surfaces(landscape, options.surface_points, options.surface_radius)
    if "perturbation" in plots:
        record["perturbation"] = perturbation_paths(landscape, options.rho)
    return record
