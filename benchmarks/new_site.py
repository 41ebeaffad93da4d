"""Prediction sets, the check of new data and `adapt`, at sites that took no part in a fit. Finished fits are kept."""

import argparse
import copy
import json
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import numpy as np
import torch

from hf_dgsam import fit, load_domain_dataset
from hf_dgsam.evaluation.rescoring import from_tables, rescore
from hf_dgsam.experiments.saved.adapt import adapt, find_correction, local_rows, metric_for_adapting
from hf_dgsam.experiments.saved.model import SavedModel, only_domains
from hf_dgsam.experiments.saved.new_data import NewDataCheck

from .fits.problems import DISASTERS

COVERAGE, DRAWS, LABELS = 0.9, 20, (30, 100)
PROBES = Path(__file__).with_name("probes.yaml")
PROBED = {"ladder": PROBES, "max_rows_per_domain": 200, "max_held_out_rows": 500}
MITOSIS_FITS: dict[str, tuple[str, dict[str, Any]]] = {
    "probe": ("2h", {"ladder": PROBES, "models": ["facebook/dinov2-small"], "center_crop": 0.5, "image_size": 112}),
    "6m": ("6m", {}),
    "long": ("25m", {}),
}
FITS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "crisislex": (
        "crisislex.csv",
        "2h",
        {"test_domain": DISASTERS, "models": ["intfloat/e5-small-v2"], "metric": "accuracy", **PROBED},
    ),
    **{
        f"ami_br_{kind}-{each}": (
            "ami_br_whole.csv",
            limit,
            {"test_domain": [f"midog21_{each}", f"tupac16_{each}"], "positive_class": "atypical", **fields},
        )
        for kind, (limit, fields) in MITOSIS_FITS.items()
        for each in "abc"
    },
    "pacs": ("PACS", "2h", {"test_domain": ["sketch"], "models": ["timm/resnet18.a1_in1k"], **PROBED}),
}


def sets_and_check(saved: SavedModel, rows: datasets.Dataset) -> dict[str, Any]:
    check, names = NewDataCheck(saved.reference, rows), rows.features["label"].names
    sets = [each["prediction_set"] for each in saved.predict(rows, 32, COVERAGE, check.add)]
    return {
        "rows": len(rows),
        "coverage": fmean(names[label] in own for label, own in zip(rows["label"], sets, strict=True)),
        "size": fmean(map(len, sets)),
        "is_far": any("lie further" in each for each in check.warnings()),
    }


def adapted_scores(saved: SavedModel, rows: datasets.Dataset) -> dict[str, Any]:
    """For random draws of local labels: the score on the site's other rows, and what `adapt` reported."""
    metric, outputs, rng = metric_for_adapting(saved, rows, None), saved.outputs(), np.random.default_rng(0)
    (site, head), found = local_rows(saved, rows, 32, metric), {}
    for count in LABELS:
        found[str(count)] = draws = []
        while len(draws) < DRAWS:
            own, rest = np.split(rng.permutation(len(rows)), [count])
            if len(np.unique(site.labels[own])) == 1:  # adapt would leave the model as it is
                draws.append({"gain": 0.0, "changed": False, "reported_gain": 0.0})
                continue
            local = replace(
                site, **{key: getattr(site, key)[own] for key in ("logits", "features", "labels", "groups")}
            )
            (report, _, weights), changed = find_correction(local, outputs, metric), copy.deepcopy(head)
            if weights is not None:
                local.add_to_head(changed, weights)
            with torch.no_grad():
                logits = (each(torch.from_numpy(site.features[rest]).float()).numpy() for each in (head, changed))
                scores = [rescore(saved.task, from_tables(each, site.labels[rest]), outputs) for each in logits]
            gain = scores[1][metric.name] - scores[0][metric.name]
            draws.append(
                {"gain": gain, "changed": report["changed"], "reported_gain": report["after"] - report["before"]}
            )
    before = rescore(saved.task, from_tables(site.logits, site.labels), outputs)[metric.name]
    means = {count: {key: fmean(each[key] for each in own) for key in own[0]} for count, own in found.items()}
    return {"metric": metric.name, "before": before, "adapted": means}


def measure(name: str, data_dir: Path, folder: Path) -> dict[str, Any]:
    source, limit, fields = FITS[name]
    result = fit(data_dir / source, folder, limit, **fields | {"max_held_out_rows": 50})  # they are scored below
    dataset = load_domain_dataset(data_dir / source)
    saved, sites = SavedModel.load(str(folder), dataset), {}
    for site in fields["test_domain"]:
        rows = only_domains(dataset, [site]).shuffle(seed=0)
        rows = rows.select(range(min(len(rows), fields.get("max_held_out_rows", len(rows)))))
        sites[site] = sets_and_check(saved, rows) | adapted_scores(saved, rows)
    started = time.monotonic()
    adapt(str(folder), rows.select(range(200)), folder.with_name(f"{name}-adapted"), overwrite=True)
    return {
        "chosen": result.chosen,
        "calibrated_on": saved.reference.calibrated_on,
        "left_out": result.estimate.get("sets", {}),
        "seconds_to_adapt_200": round(time.monotonic() - started, 1),
        "sites": sites,
    }


def table(results: Path) -> str:
    lines = [
        "| Data | Held-out sites | Coverage of 90% sets (range) | Classes in a set | Said to be far | Score | "
        + " | ".join(f"Gain from {count} labels (range)" for count in LABELS)
        + " |",
        "|---" * (6 + len(LABELS)) + "|",
    ]
    for name in dict.fromkeys(each.partition("-")[0] for each in FITS):
        fits = [json.loads(path.read_text()) for path in sorted(results.glob(f"{name}[-.]*"))]
        if sites := [site for each in fits for site in each["sites"].values()]:
            cells = [
                f"`{name}`",
                str(len(sites)),
                _with_range([each["coverage"] for each in sites], ".1f"),
                f"{fmean(each['size'] for each in sites):.1f}",
                str(sum(each["is_far"] for each in sites)),
                f"{100 * fmean(each['before'] for each in sites):.1f}",
                *(_with_range([each["adapted"][str(count)]["gain"] for each in sites], "+.1f") for count in LABELS),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _with_range(shares: list[float], style: str) -> str:
    mean, low, high = (format(100 * each(shares), style) for each in (fmean, min, max))
    return mean + f" ({low} to {high})" * (len(shares) > 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.new_site", description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder that the converters of benchmarks/shifts wrote")
    parser.add_argument("--fits", nargs="*", choices=FITS, default=list(FITS))
    parser.add_argument("--results", type=Path, default=Path("results/new_site"))
    parser.add_argument("--runs", type=Path, default=Path("runs/new_site"), help="the folder for the models")
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    for name in given.fits:
        if not (path := given.results / f"{name}.json").exists():
            path.write_text(json.dumps(measure(name, given.data_dir, given.runs / name), indent=1) + "\n")
    print(table(given.results))


if __name__ == "__main__":
    main()
