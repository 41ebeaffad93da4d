import os
from argparse import Namespace
from dataclasses import fields
from functools import partial
from typing import Any

from ..common.formatting import number
from ..errors import require
from ..serving.sharpness import SharpnessOptions, measure_saved_models
from ..sharpness.measure import MEASURES
from ..sharpness.plots import PLOTS
from .data_flags import load_from_flags
from .printing import print_table


def run(arguments: Namespace) -> None:
    plots = list(PLOTS) if arguments.plots == [] else arguments.plots or []
    models = dict(_named(entry) for entry in arguments.model_name_or_path)
    require(len(models) == len(arguments.model_name_or_path), "Two models have one name. Give each as NAME=PATH.")
    options = SharpnessOptions(**{each.name: getattr(arguments, each.name) for each in fields(SharpnessOptions)})
    records = measure_saved_models(models, partial(load_from_flags, arguments), options, plots, arguments.output_dir)
    print_table(
        ["model", "domain", "loss", "zeroth-order", "Hessian trace ± standard error", "top eigenvalue"],
        _rows(records),
        text_columns=2,
    )
    if arguments.output_dir:
        print(f"\nSaved in {arguments.output_dir}.")


def _named(entry: str) -> tuple[str, str]:
    name, given, source = entry.partition("=")
    return (name, source) if given and not os.path.exists(entry) else (entry, entry)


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
