import os
from argparse import Namespace
from typing import Any

from ..common.files import write_json
from ..common.formatting import number
from ..errors import require
from ..experiments.saved_model import SavedModel
from ..sharpness.landscape import Landscape
from ..sharpness.measure import FORMAT_VERSION, MEASURES, measure_landscape
from ..sharpness.plots import PLOTS
from ..sharpness.slices import loss_surfaces, perturbation_paths
from .data_flags import load_from_flags
from .printing import print_table


def run(arguments: Namespace) -> None:
    plots = list(PLOTS) if arguments.plots == [] else arguments.plots or []
    require(arguments.output_dir or not plots, "Plots need a folder. Give --output_dir.")
    models = dict(_named(entry) for entry in arguments.model_name_or_path)
    require(len(models) == len(arguments.model_name_or_path), "Two models have one name. Give each as NAME=PATH.")
    dataset = load_from_flags(arguments)
    records: dict[str, Any] = {}
    for name, source in models.items():
        records[name] = _measure(source, dataset, plots, arguments)
        if arguments.output_dir:  # after each model, since a later one may fail
            write_json(arguments.output_dir / "sharpness.json", {"format_version": FORMAT_VERSION, "models": records})
    print_table(
        ["model", "domain", "loss", "zeroth-order", "Hessian trace", "top eigenvalue"], _rows(records), text_columns=2
    )
    for plot in plots:
        PLOTS[plot](records, arguments.output_dir / f"{plot}.png")
    if arguments.output_dir:
        print(f"\nSaved in {arguments.output_dir}.")


def _named(entry: str) -> tuple[str, str]:
    name, given, source = entry.partition("=")
    return (name, source) if given and not os.path.exists(entry) else (entry, entry)


def _measure(source: str, dataset: Any, plots: list[str], arguments: Namespace) -> dict[str, Any]:
    saved = SavedModel.load(source, dataset)
    landscape = Landscape(
        saved.model,
        saved.with_own_labels(dataset),
        max_rows=arguments.max_rows,
        batch_size=arguments.batch_size,
        seed=arguments.seed,
        data_collator=saved.collate,
    )
    steps = (arguments.probes, arguments.lanczos_steps, arguments.spectrum_probes, arguments.ascent_steps)
    record = measure_landscape(landscape, arguments.rho, *steps, progress=True).to_dict()
    if "surface" in plots:
        record["surface"] = loss_surfaces(landscape, arguments.surface_points, arguments.surface_radius)
    if "perturbation" in plots:
        record["perturbation"] = perturbation_paths(landscape, arguments.rho)
    return record


def _rows(records: dict[str, Any]) -> list[list[str]]:
    def cells(each: dict[str, Any]) -> list[str]:
        trace = f"{number(each['hessian_trace'])} ± {number(each['hessian_trace_error'])}"
        return [number(each["loss"]), number(each["zeroth_order"]), trace, number(each["top_eigenvalue"])]

    rows = []
    for model, record in records.items():
        rows += [[model, domain, *cells(each)] for domain, each in record["domains"].items()]
        spreads = [f"{number(record['mean'][name])} ({number(record['std'][name])})" for name in MEASURES]
        rows += [[model, "(mean and SD)", "", *spreads], [model, "(aggregated)", *cells(record["aggregated"])]]
    return rows
