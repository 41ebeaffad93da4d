"""Prediction sets and the check of new data, at sites that took no part in a fit. Finished fits are kept."""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets

from hf_dgsam import fit, load_domain_dataset
from hf_dgsam.common.formatting import markdown_table
from hf_dgsam.serving.model import SavedModel
from hf_dgsam.serving.new_data import NewDataCheck
from hf_dgsam.serving.reading import only_domains

from .fits.problems import DISASTERS

COVERAGE = 0.9
PROBED = {"trainable": "none", "max_rows_per_domain": 200, "max_held_out_rows": 500}
MITOSIS = {"trainable": "none", "models": ["facebook/dinov2-small"], "center_crop": 0.5, "image_size": 112}
FITS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "crisislex": (
        "crisislex.csv",
        "2h",
        {"test_domain": DISASTERS[0], "models": ["intfloat/e5-small-v2"], "metric": "accuracy", **PROBED},
    ),
    **{
        f"ami_br-{each}": (
            "ami_br_whole.csv",
            "2h",
            {"test_domain": [f"midog21_{each}", f"tupac16_{each}"], "positive_class": "atypical", **MITOSIS},
        )
        for each in "abc"
    },
    "pacs": ("PACS", "2h", {"test_domain": ["sketch"], "models": ["timm/resnet18.a1_in1k"], **PROBED}),
}


def sets_and_check(saved: SavedModel, rows: datasets.Dataset) -> dict[str, Any]:
    check, names = NewDataCheck(saved, rows), rows.features["label"].names
    sets = [each["prediction_set"] for each in check.predict(32, COVERAGE)]
    return {
        "rows": len(rows),
        "coverage": fmean(names[label] in own for label, own in zip(rows["label"], sets, strict=True)),
        "size": fmean(map(len, sets)),
        "is_far": any(each.startswith("These rows lie") for each in check.warnings()),
    }


def measure(name: str, data_dir: Path, folder: Path) -> dict[str, Any]:
    source, limit, fields = FITS[name]
    result = fit(data_dir / source, folder, limit, **fields | {"max_held_out_rows": 50})  # they are scored below
    dataset = load_domain_dataset(data_dir / source)
    saved, sites = SavedModel.load(str(folder), dataset), {}
    for site in fields["test_domain"]:
        rows = only_domains(dataset, [site]).shuffle(seed=0)
        rows = rows.select(range(min(len(rows), fields.get("max_held_out_rows", len(rows)))))
        sites[site] = sets_and_check(saved, rows)
    return {"chosen": result.chosen, "left_out": result.estimate.get("sets", {}), "sites": sites}


def table(results: Path) -> str:
    rows = []
    for name in dict.fromkeys(each.partition("-")[0] for each in FITS):
        fits = [json.loads(path.read_text()) for path in sorted(results.glob(f"{name}[-.]*"))]
        if sites := [site for each in fits for site in each["sites"].values()]:
            cells = [
                name,
                str(len(sites)),
                _with_range([each["coverage"] for each in sites], ".1f"),
                f"{fmean(each['size'] for each in sites):.1f}",
                str(sum(each["is_far"] for each in sites)),
            ]
            rows.append(cells)
    header = ["Data", "Held-out sites", "Coverage of 90% sets (range)", "Classes in a set", "Said to be far"]
    return markdown_table(header, rows)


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
