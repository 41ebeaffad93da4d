"""Three ways from the same fold runs to a delivered model, each with as many updates again on all sites.

`python -m benchmarks.fits.designs DATA_DIR NAME RECIPE`, where RECIPE is a fit's `_fit/recipe.yaml`.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from hf_dgsam import load_domain_dataset
from hf_dgsam.common.formatting import markdown_table
from hf_dgsam.common.recipe_files import read_mapping
from hf_dgsam.fitting.devices import with_batch_for
from hf_dgsam.fitting.problem import Problem
from hf_dgsam.fitting.rules import of_length
from hf_dgsam.modalities.pixels.decoded import keeping_decoded_images
from hf_dgsam.trainer.runs.experiment import Experiment
from hf_dgsam.trainer.runs.recipe import build_recipe

from .problems import PROBLEMS

RESULTS = Path(__file__).parents[2] / "results/fit_designs"
DESIGNS = {"equal": "A new run", "averaged": "The folds' mean, trained on", "continued": "The best fold, trained on"}


def average_weights(runs: list[Path], target: Path) -> None:
    shutil.copytree(runs[0], target)
    states = [load_file(each / "model.safetensors") for each in runs]
    mean = {key: torch.stack([own[key] for own in states]).double().mean(0).to(each) for key, each in states[0].items()}
    save_file(mean, target / "model.safetensors", {"format": "pt"})


def measure(name: str, data_dir: Path, recipe: dict[str, Any], updates: int, rows: int, folder: Path) -> dict[str, Any]:
    """`rows` of each site are scored."""
    known, dataset = PROBLEMS[name], load_domain_dataset(data_dir / PROBLEMS[name].source)
    problem = Problem(dataset, {"seed": 0, "test_domain": known.held_out, "max_held_out_rows": rows}, known.metric)

    def run(label: str, fold: tuple[str, ...] | None, **more: Any) -> dict[str, float]:
        fields = with_batch_for(of_length(recipe, updates), len(problem.order) - len(fold or ()))
        fields |= problem.split_fields(fold, scored=rows) | {"dataset_name": name, "output_dir": str(folder / label)}
        experiment = Experiment(build_recipe(fields | more | {"save_strategy": "no", "disable_tqdm": True}), dataset)
        experiment.run(keep_model=fold is not None)
        return {site: own[known.metric] for site, own in experiment.trainer.scores["test"].items()}

    folds = {f"fold{n}": run(f"fold{n}", fold) for n, fold in enumerate(problem.folds(problem.fold_counts[0]))}
    average_weights([folder / each for each in folds], folder / "mean")
    best = max(folds, key=lambda each: fmean(folds[each].values()))
    starts = {"equal": {}} | {
        design: {"model_name_or_path": str(folder / start), "head_init": "random"}  # which keeps a trained head
        for design, start in (("averaged", "mean"), ("continued", best))
    }
    left_out = {site: score for own in folds.values() for site, score in own.items()}
    held_out = {design: run(design, None, **more) for design, more in starts.items()}
    return {"updates": updates, "folds": len(folds), "rows": rows, "left_out": left_out, "held_out": held_out}


def table(folder: Path) -> str:
    rows = []
    for path in sorted(folder.glob("*.json")):
        found = json.loads(path.read_bytes())
        scores = [fmean(own.values()) for own in (found["left_out"], *map(found["held_out"].get, DESIGNS))]
        rows.append([path.stem, str(found["folds"]), str(found["updates"]), *(f"{100 * each:.1f}" for each in scores)])
    return markdown_table(["Data", "Folds", "Updates", "Estimate", *DESIGNS.values()], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("name", choices=PROBLEMS)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--updates", type=int, default=250)
    parser.add_argument("--rows", type=int, default=400, help="scored at each site")
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, keeping_decoded_images():
        result = measure(
            given.name, given.data_dir, read_mapping(given.recipe), given.updates, given.rows, Path(scratch)
        )
    given.results.mkdir(parents=True, exist_ok=True)
    (given.results / f"{given.name}.json").write_text(json.dumps(result, indent=1) + "\n")
    print(table(given.results))
