"""What each ingredient of training is worth at a held-out site. Several copies of this command share the work."""

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from hf_dgsam import load_domain_dataset
from hf_dgsam.common.formatting import markdown_table
from hf_dgsam.serving.adapt import take_site_statistics
from hf_dgsam.serving.model import SavedModel
from hf_dgsam.serving.reading import only_domains
from hf_dgsam.trainer.runs.experiment import Experiment
from hf_dgsam.trainer.runs.recipe import build_recipe

from ..shifts.verdict import over_units

Fields = dict[str, Any]
RESULTS = Path(__file__).parents[2] / "results" / "far_site" / "ingredients.jsonl"
SEEDS = 1

MILD: Fields = {
    "model_name_or_path": "timm/resnet18.a1_in1k",
    "drop_last_stage": True,
    "image_size": 64,
    "method": "erm",
    "max_steps": 200,
    "per_device_train_batch_size": 32,
    "class_balanced": True,
    "learning_rate": 1e-3,
    "weight_decay": 0.05,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 20,
    "averaging": "swa",
    "averaging_kwargs": {"start": 0.6},
    "freeze_batchnorm": False,
    "normalize_by_domain": False,
    "batchnorm_batches": 10,
    "random_color": False,
    "random_stain": True,
    "random_turns": True,
    "validation_fraction": 0,
}
GEOMETRY = MILD | {"random_rotation": True, "zoom_strength": 1}
STAIN = GEOMETRY | {"stain_strength": 1}
BY_SITE = STAIN | {"normalize_by_domain": True}
ARMS: dict[str, tuple[str, str | None, Fields]] = {
    "mild": ("Quarter turns, flips and a mild stain", None, MILD),
    "geometry": ("+ any angle, and zoom", "mild", GEOMETRY),
    "stain": ("+ strong stain", "geometry", STAIN),
    "by_site": ("+ normalised by site", "stain", BY_SITE),
    "dgsam": ("That, with DGSAM", "by_site", BY_SITE | {"method": "dgsam", "method_kwargs": {"scale": "mean"}}),
    "sdt": ("That, with SDT", "by_site", BY_SITE | {"method": "sdt"}),
}
"""Each has its title, the arm that it is compared with, and its recipe."""
SITES = ("bccd", "cellavision", "jtsc", "pbc")


def planned_runs(arms: list[str]) -> Iterator[tuple[str, str, int]]:
    for seed in range(SEEDS):
        yield from ((arm, site, seed) for arm in arms for site in SITES)


def read_results(path: Path) -> pd.DataFrame:
    rows = map(json.loads, path.read_text().splitlines()) if path.is_file() else []
    return pd.DataFrame(rows, columns=["arm", "site", "seed", "delivered", "all_classes"])


def measure(arm: str, site: str, seed: int, data_dir: Path, folder: Path) -> Fields:
    own = {"dataset_name": str(data_dir / "blood"), "test_domain": site, "seed": seed, "output_dir": str(folder)}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "overwrite_output_dir": True}
    Experiment(build_recipe(ARMS[arm][2] | own | quiet | {"per_device_eval_batch_size": 32})).run()
    delivered = json.loads((folder / "results.json").read_bytes())["final"]["test"][site]["balanced_accuracy"]
    return {"delivered": round(delivered, 4), "all_classes": score_with_all_classes(folder, site, data_dir)}


def score_with_all_classes(folder: Path, site: str, data_dir: Path) -> float:
    rows = only_domains(load_domain_dataset(data_dir / "blood"), [site])
    take_site_statistics(saved := SavedModel.load(str(folder), rows), rows, 32, has_all_classes=True)
    return round(saved.score(rows, 32)[site]["balanced_accuracy"], 4)


def table(results: pd.DataFrame) -> str:
    """Differences are paired by site and seed, and the site is the unit of their interval."""
    scores = 100 * results.set_index(["arm", "site", "seed"])

    def gain(differences: pd.Series) -> str:
        return str(over_units(np.asarray(differences.dropna().groupby("site").mean())))

    rows = []
    for arm, (title, baseline, _) in ARMS.items():
        own = scores.loc[arm]
        change = gain(own["delivered"] - scores.loc[baseline]["delivered"]) if baseline else ""
        adapted = f"{own['all_classes'].mean():.1f}", gain(own["all_classes"] - own["delivered"])
        rows.append([title, f"{own['delivered'].mean():.1f}", change, *adapted])
    return markdown_table(["Training", "As delivered", "Its gain", "With the site's statistics", "Their gain"], rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.far_site.ingredients", description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder that the converters of benchmarks/shifts wrote")
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS))
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=Path("runs/ingredients"), help="the folder for the models")
    given = parser.parse_args(arguments)
    given.results.parent.mkdir(parents=True, exist_ok=True)
    for arm, site, seed in planned_runs(given.arms):
        folder = given.runs / f"{arm}-{site}-{seed}"
        with suppress(Timeout), FileLock(f"{folder}.lock", timeout=0):
            if (arm, site, seed) not in read_results(given.results).set_index(["arm", "site", "seed"]).index:
                found = {"arm": arm, "site": site, "seed": seed} | measure(arm, site, seed, given.data_dir, folder)
                with given.results.open("a") as file:
                    file.write(json.dumps(found) + "\n")
    if set(ARMS) <= set((results := read_results(given.results))["arm"]):
        print(table(results))


if __name__ == "__main__":
    main()
