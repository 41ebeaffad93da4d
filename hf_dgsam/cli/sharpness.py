"""The command `sharpness`, and the file `sharpness.json`."""

import json
import os
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import datasets

from ..common.files import write_json
from ..common.formatting import number
from ..common.outputs import writing
from ..common.types import Json
from ..errors import require
from ..reports.grid import Grid
from ..serving.model import SavedModel
from ..sharpness.landscape import Landscape
from ..sharpness.measure import MEASURES, measure_landscape
from ..sharpness.plots import PLOTS
from ..sharpness.slices import loss_surfaces, perturbation_paths
from ..tasks.structured import StructuredTask
from .output import print_table
from .saved_model import load_from_flags

FILE_NAME = "sharpness.json"
FORMAT_VERSION = 1


def run_sharpness(arguments: Namespace) -> None:
    plots, folder = list(PLOTS) if arguments.plots == [] else arguments.plots or [], arguments.output_dir
    models = dict(_named(entry) for entry in arguments.model_name_or_path)
    require(len(models) == len(arguments.model_name_or_path), "Two models have one name. Give each as NAME=PATH.")
    require(folder or not plots, "Plots need a folder. Give --output_dir.")
    # Its plots may be from a release that left no receipts.
    is_ours = folder is not None and _is_stored_sharpness(folder / FILE_NAME)

    def is_earlier_output(path: Path) -> bool:
        return is_ours and (path.name == FILE_NAME or b"Matplotlib" in path.read_bytes()[:200])

    names = {plot: f"{plot}.png" for plot in plots}
    target = folder and writing(folder / FILE_NAME, list(names.values()), replaces=is_earlier_output)
    with target or nullcontext() as staged:
        data = {own: load_from_flags(arguments, own) for own in models.values()}
        for own in list(data)[1:]:  # now, and not after hours with the first
            SavedModel.load(own, data[own]).with_own_labels(data[own])
        records = {name: _measure(own, data[own], arguments, plots) for name, own in models.items()}
        if staged:
            write_json(staged, {"format_version": FORMAT_VERSION, "models": records})
            for plot, name in names.items():
                PLOTS[plot](records, staged.with_name(name))
    print_table(_table(records))
    if folder:
        print(f"\nSaved in {folder}.")


def _is_stored_sharpness(path: Path) -> bool:
    try:
        return json.loads(path.read_text(encoding="utf-8")).keys() == {"format_version", "models"}
    except (OSError, ValueError, AttributeError):
        return False


def _measure(model: str, dataset: datasets.Dataset, flags: Namespace, plots: list[str]) -> Json:
    saved = SavedModel.load(model, dataset)
    require(
        not isinstance(saved.task, StructuredTask),
        "This command takes a classifier or a regression model, not a detector or a model of masks or tags.",
    )
    sample = {"max_rows": flags.max_rows, "batch_size": flags.batch_size, "seed": flags.seed}
    landscape = Landscape(saved.model, saved.with_own_labels(dataset), reader_for=saved.reader_for, **sample)
    steps = (flags.probes, flags.lanczos_steps, flags.spectrum_probes, flags.ascent_steps)
    record = measure_landscape(landscape, flags.rho, *steps, progress=True).to_dict()
    if "surface" in plots:
        record["surface"] = loss_surfaces(landscape, flags.surface_points, flags.surface_radius)
    if "perturbation" in plots:
        record["perturbation"] = perturbation_paths(landscape, flags.rho)
    return record


def _named(entry: str) -> tuple[str, str]:
    name, given, source = entry.partition("=")
    return (name, source) if given and not os.path.exists(entry) else (entry, entry)


def _table(records: dict[str, Json]) -> Grid:
    def cells(each: Json) -> list[str]:
        trace = f"{number(each['hessian_trace'])} ± {number(each['hessian_trace_error'])}"
        return [number(each["loss"]), number(each["zeroth_order"]), trace, number(each["top_eigenvalue"])]

    rows = []
    for model, record in records.items():
        rows += [[model, domain, *cells(each)] for domain, each in record["domains"].items()]
        spreads = [f"{number(record['mean'][name])} ({number(record['std'][name])})" for name in MEASURES]
        rows += [[model, "(mean and SD)", "", *spreads], [model, "(aggregated)", *cells(record["aggregated"])]]
    header = ["model", "domain", "loss", "zeroth-order", "Hessian trace ± standard error", "top eigenvalue"]
    return Grid("", header, rows, text_columns=2)
