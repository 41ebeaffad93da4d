"""What `adapt` gains, and whether it is safe at skewed sites and from 30 labels. It repeats stored fits' last runs."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd

from hf_dgsam import load_domain_dataset
from hf_dgsam.common.formatting import markdown_table
from hf_dgsam.data.tables.columns import read_domains
from hf_dgsam.engine.evaluation.site_statistics import restoring_statistics
from hf_dgsam.fitting.devices import with_batch_for
from hf_dgsam.metrics.table import BALANCED_ACCURACY
from hf_dgsam.modalities.pixels.decoded import keeping_decoded_images
from hf_dgsam.serving.adapt import take_site_statistics
from hf_dgsam.serving.correction import LocalRows
from hf_dgsam.serving.label_step import find_correction, local_rows
from hf_dgsam.serving.local_labels import WEIGHT_COLUMN, with_rows_to_label
from hf_dgsam.serving.model import SavedModel
from hf_dgsam.trainer.runs.experiment import Experiment
from hf_dgsam.trainer.runs.recipe import build_recipe

from ..fits.problems import PROBLEMS

Record = dict[str, Any]
RESULTS = Path(__file__).parents[2] / "results" / "far_site"
FITS = [name for name in PROBLEMS if name.startswith(("blood", "ami_br-c"))]
SKEWED_DRAWS, LABEL_DRAWS, LABELS, MOST_ROWS, BATCH = 3, 20, 30, 400, 64


def class_mixes(labels: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    yield "as it is", np.arange(len(labels))
    for _ in range(SKEWED_DRAWS):
        yield "skewed", np.flatnonzero((labels == np.bincount(labels).argmax()) | (rng.random(len(labels)) < 0.1))
    yield from (("one class", np.flatnonzero(labels == each)) for each in np.unique(labels))


def without_labels(saved: SavedModel, site: datasets.Dataset) -> Iterator[Record]:
    truth = np.array([site.features["label"].names[each] for each in site["label"]])

    def is_right(rows: np.ndarray) -> np.ndarray:
        return np.array([each["prediction"] for each in saved.predict(site.select(rows), BATCH)]) == truth[rows]

    before = is_right(np.arange(len(site)))
    for mix, rows in class_mixes(np.array(site["label"]), np.random.default_rng(0)):
        with restoring_statistics(saved.model):
            found = take_site_statistics(saved, site.select(rows), BATCH)
            after = is_right(rows) if found.outcome == "adapted" else before[rows]
        yield {"mix": mix, **found._asdict(), "before": before[rows].mean(), "after": after.mean()}


def _recalls(local: LocalRows, logits: np.ndarray, rows: np.ndarray, strata: np.ndarray) -> pd.Series:
    """Each of `rows` also stands for the labelled rows of its stratum."""
    labels, weights = local.labels[rows, 0], np.bincount(strata)[strata[rows]] / np.bincount(strata[rows])[strata[rows]]
    found = pd.Series(weights * ((logits + local.offsets).argmax(axis=1) == labels)).groupby(labels).sum()
    return found / pd.Series(weights).groupby(labels).sum()


def with_labels(saved: SavedModel, site: datasets.Dataset) -> Iterator[Record]:
    """The truth is the score of the rows that were not labelled."""
    delivered, head = local_rows(saved, site, BATCH)
    with restoring_statistics(saved.model):
        take_site_statistics(saved, site, BATCH)
        adapted, adapted_head = local_rows(saved, site, BATCH)[0], (head.weight.clone(), head.bias.clone())
    rng, own_head = np.random.default_rng(0), (head.weight.clone(), head.bias.clone())
    predicted = (delivered.logits + delivered.offsets).argmax(axis=1)
    records = [{"row": row, "prediction": str(each)} for row, each in enumerate(predicted)]
    for draw in range(2 * LABEL_DRAWS):
        order, is_chosen = rng.permutation(len(site)), draw >= LABEL_DRAWS
        weights = np.ones(LABELS)
        if is_chosen:
            chosen = with_rows_to_label(saved, [records[row] for row in order], LABELS)
            order = np.array([each["row"] for each in chosen])
            weights = np.array([each[WEIGHT_COLUMN] for each in chosen[:LABELS]])
        own, rest = np.split(order, [LABELS])
        whole, (weight, bias) = (adapted, adapted_head) if is_chosen else (delivered, own_head)
        tables = {key: getattr(whole, key)[own] for key in ("logits", "features", "labels", "groups")}
        local = replace(whole, weights=weights, **tables)
        found, _, correction = find_correction(local, saved.outputs(), BALANCED_ACCURACY, delivered.logits[own])
        head.load_state_dict({"weight": weight, "bias": bias})
        if correction is not None:
            local.add_to_head(head, correction)
        logits = whole.features[rest] @ head.weight.detach().double().numpy().T + head.bias.detach().numpy()
        before, after = (
            _recalls(whole, each, rest, predicted * is_chosen) for each in (delivered.logits[rest], logits)
        )
        yield {
            "rows": "chosen" if is_chosen else "random",
            **{"before": before.mean(), "true": after.mean(), "reported": found["after"]},
            **{f"recall {saved.classes[int(each)]}": change for each, change in (after - before).items()},
        }
    head.load_state_dict(dict(zip(("weight", "bias"), own_head, strict=True)))


def repeat_the_fit(name: str, dataset: datasets.Dataset, folder: Path) -> Record:
    """With its recipe and its number of updates, so that the model does not depend on this machine's speed."""
    problem = PROBLEMS[name]
    fit = json.loads((RESULTS.with_name("fits") / f"{name}-fit-{problem.minutes:g}m.json").read_bytes())["fit"]
    (recipe,) = (each["recipe"] for each in fit["leaderboard"] if each["name"] == fit["chosen"])
    fields = with_batch_for(recipe, len(fit["estimate"]["domains"])) | {"max_steps": fit["estimate"]["updates"][1]}
    fields |= {"dataset_name": name, "test_domain": list(problem.held_out), "validation_fraction": 0}
    fields |= {"output_dir": str(folder), "score_adapted": True, "save_strategy": "no", "disable_tqdm": True}
    if not (folder / "results.json").is_file():
        Experiment(build_recipe(fields), dataset).run()
    return json.loads((folder / "results.json").read_bytes())["final"]


def measure(name: str, data_dir: Path, runs: Path) -> Iterator[Record]:
    problem = PROBLEMS[name]
    dataset = load_domain_dataset(data_dir / problem.source)
    final, saved = repeat_the_fit(name, dataset, runs / name), SavedModel.load(str(runs / name), dataset)
    for site in problem.held_out:
        rows = np.random.default_rng(0).permutation(read_domains(dataset, "domain").rows()[site])[:MOST_ROWS]
        own = dataset.select(rows)
        found = {"data": name.partition("-")[0], "site": site, "outcome": final["adapt_outcomes"][site]}
        found |= {key: final[key][site][problem.metric] for key in ("test", "test_adapted")}
        found["without_labels"] = list(without_labels(saved, own))
        if found["data"] == "blood":
            found["with_labels"] = pd.DataFrame(with_labels(saved, own)).groupby("rows").mean().to_dict("index")
        yield found


def read_results(folder: Path) -> list[Record]:
    return [site for name in FITS for site in json.loads((folder / f"adapting-{name}.json").read_bytes())]


def gain_table(results: list[Record]) -> str:
    sites = pd.DataFrame(results).query("data == 'blood'").set_index("site")
    scores = 100 * sites[["test", "test_adapted"]]
    scores.loc["Mean"] = scores.mean()
    rows = [[site, *(f"{each:.1f}" for each in own), sites["outcome"].get(site, "")] for site, own in scores.iterrows()]
    return markdown_table(["Laboratory", "As delivered", "After adapt", "Outcome"], rows)


def skew_table(results: list[Record]) -> str:
    cases = pd.json_normalize(results, "without_labels", "data")
    cases["change"], rows = 100 * (cases["after"] - cases["before"]), []
    for (data, mix), own in cases.groupby(["data", "mix"], sort=False):
        changed = f"{(own['outcome'] == 'adapted').sum()} of {len(own)}"
        scores = f"{100 * own['before'].mean():.1f}", f"{own['change'].mean():+.1f}", f"{own['change'].min():+.1f}"
        rows.append([data, mix, changed, *scores])
    return markdown_table(["Data", "Classes", "Adapted", "Accuracy before", "Mean change", "Worst"], rows, 2)


def label_table(results: list[Record]) -> str:
    rows = []
    for kind in ("random", "chosen"):
        for each in filter(lambda each: "with_labels" in each, results):
            own = each["with_labels"][kind]
            worst = min(value for key, value in own.items() if key.startswith("recall"))
            scores = (f"{100 * own[key]:.1f}" for key in ("before", "true", "reported"))
            rows.append([kind, each["site"], *scores, f"{100 * worst:+.1f}"])
    return markdown_table(["Rows", "Laboratory", "Before", "After", "Reported", "Worst class's recall"], rows, 2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.far_site.adapting", description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder that the converters of benchmarks/shifts wrote")
    parser.add_argument("--fits", nargs="*", choices=FITS, default=FITS)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=Path("runs/adapting"), help="the folder for the models")
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    for name in given.fits:
        if not (path := given.results / f"adapting-{name}.json").exists():
            with keeping_decoded_images():
                path.write_text(json.dumps(list(measure(name, given.data_dir, given.runs)), indent=1) + "\n")
    if given.fits == FITS:
        print(gain_table(results := read_results(given.results)), skew_table(results), label_table(results), sep="\n\n")


if __name__ == "__main__":
    main()
