"""The DINOv2 table of docs/results.md: a probe, and from it ERM, DGSAM and SDT on the last block.

python examples/pacs_fine_tuning.py WORK_FOLDER [--data_dir PACS_FOLDER] [--test_domains A B]
python examples/pacs_fine_tuning.py --table results/pacs_fine_tuning

Settings are searched for each held-out domain with the first seed, on its source validation. Only the winners, and
the run with `rho: auto`, are scored on the held-out rows. The same command continues a stopped run.
"""

import argparse
import copy
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import datasets
import numpy as np
import torch
from scipy import stats
from torch import nn
from transformers import TrainerCallback

from hf_dgsam import DGConfig, DGTrainer, leave_one_domain_out, load_domain_dataset
from hf_dgsam.common.files import write_json

sys.path.insert(0, str(Path(__file__).parent))
from frozen_blocks import split_model

Settings = dict[str, Any]

SEEDS = (0, 1)
UPDATES = {"erm": 50, "dgsam": 50, "sdt": 80}  # SDT's paper makes 1.6 times the others' updates
RATES = (1e-5, 3e-5, 1e-4, 3e-4)
RADII = ("auto", 0.02, 0.1, 0.5)
COMMON = {"per_domain_batch_size": 8, "per_device_eval_batch_size": 8, "lr_scheduler_type": "constant"}
QUIET = {"use_cpu": True, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}


class KeepLiveWeights(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        if state.global_step == state.max_steps:
            self.weights = copy.deepcopy(model.state_dict())


class Fold:
    """One held-out domain and seed. Every run starts from its probe."""

    def __init__(
        self, top: nn.Module, rows: datasets.Dataset, tokens: np.ndarray, domain: str, seed: int, folder: Path
    ):
        self.splits = leave_one_domain_out(rows, domain, seed=seed, validation_fraction=0.1)
        self.tokens, self.seed, self.folder = tokens, seed, folder
        probe = self.trainer(top, method="erm", head_init="probe", trainable="none")
        self.penalty = probe.train().metrics["probe_penalty"]
        self.probe, self.start = probe, probe.model

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        tokens = torch.from_numpy(self.tokens[[row["row"] for row in rows]])
        return {"tokens": tokens, "labels": torch.tensor([row["label"] for row in rows])}

    def trainer(self, model: nn.Module, **settings: Any) -> DGTrainer:
        config = DGConfig(str(self.folder), seed=self.seed, **COMMON, **QUIET, **settings)
        validation = self.splits["validation"] if config.head_init == "probe" else None
        model = copy.deepcopy(model).requires_grad_(True)
        return DGTrainer(model, config, self.collate, self.splits["train"], validation, callbacks=[KeepLiveWeights])

    def scores(self, trainer: DGTrainer, split: str) -> dict[str, float]:
        scores = trainer.score(self.splits[split]).values()
        return {name: fmean(each[name] for each in scores) for name in ("accuracy", "loss")}

    def run(self, method: str, settings: Settings) -> tuple[Settings, DGTrainer]:
        trainer = self.trainer(self.start, method=method, averaging="swa", max_steps=UPDATES[method], **settings)
        metrics = trainer.train().metrics
        return {"settings": settings, "rho": metrics.get("rho", settings.get("rho"))}, trainer

    def method(self, method: str, trials: list[Settings]) -> Settings:
        """Each trial's validation scores, and the held-out scores of the best, with and without averaging."""
        runs = [self.run(method, settings) for settings in trials]
        for record, trainer in runs:
            record["validation"] = self.scores(trainer, "validation")
        best, winner = min(runs, key=lambda run: run[0]["validation"]["loss"])
        for record, trainer in runs:
            if record is best or record["settings"].get("rho") == "auto":
                record["averaged"] = self.scores(trainer, "test")
        winner.model.load_state_dict(winner.pop_callback(KeepLiveWeights).weights)
        return {"trials": [record for record, _ in runs], "chosen": best | {"live": self.scores(winner, "test")}}


def trials_of(method: str, done: Settings) -> list[Settings]:
    """Four for each method. DGSAM spends its on the radius, at ERM's rate, but not below 3e-5."""
    if method != "dgsam":
        return [{"learning_rate": rate} for rate in RATES]
    rate = max(done["erm"]["chosen"]["settings"]["learning_rate"], RATES[1])
    return [{"learning_rate": rate, "rho": radius} for radius in RADII]


def measure(model: str, dataset: datasets.Dataset, test_domains: list[str] | None, folder: Path) -> None:
    top, tokens = split_model(model, dataset, folder)
    rows = dataset.remove_columns("image").add_column("row", np.arange(len(dataset)))
    for seed in SEEDS:
        for domain in test_domains or dataset.features["domain"].names:
            path, first = (folder / "results" / f"{domain}-seed{each}.json" for each in (seed, SEEDS[0]))
            done = json.loads(path.read_text()) if path.exists() else {"test_domain": domain, "seed": seed}
            if not (waiting := [method for method in UPDATES if method not in done]):
                continue
            fold = Fold(top, rows, tokens, domain, seed, folder / f"run-{domain}")
            done["rows"] = {name: len(split) for name, split in fold.splits.items()}
            done["probe"] = {split: fold.scores(fold.probe, split) for split in ("validation", "test")}
            done["probe"]["penalty"] = fold.penalty
            for method in waiting:
                chosen = None if path == first else [json.loads(first.read_text())[method]["chosen"]["settings"]]
                done[method] = fold.method(method, chosen or trials_of(method, done))
                write_json(path, done)


def table(folder: Path) -> Iterator[str]:
    """Means over seeds, and the paired difference from the probe with Student's 95% interval."""
    folds = [json.loads(path.read_text()) for path in sorted(folder.glob("*-seed*.json"))]
    domains = np.array([fold["test_domain"] for fold in folds])
    lines = {"probe": [fold["probe"]["test"] for fold in folds]}
    for method in UPDATES:
        lines[method] = [fold[method]["chosen"]["live"] for fold in folds]
        lines[f"{method} + swa"] = [fold[method]["chosen"]["averaged"] for fold in folds]
    percent = {name: 100 * np.array([each["accuracy"] for each in scores]) for name, scores in lines.items()}
    yield f"| Method | {' | '.join(np.unique(domains))} | Mean | vs probe |"
    yield "|---|" + "---:|" * (len(set(domains)) + 2)
    for name, values in percent.items():
        means, gains = [values[domains == each].mean() for each in np.unique(domains)], values - percent["probe"]
        margin = stats.t.ppf(0.975, len(gains) - 1) * stdev(gains) / len(gains) ** 0.5
        gain = "" if name == "probe" else f"{gains.mean():+.1f} ± {margin:.1f} "
        yield f"| {name} | {' | '.join(f'{mean:.1f}' for mean in [*means, fmean(means)])} | {gain}|"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data_dir")
    parser.add_argument("--test_domains", nargs="+")
    parser.add_argument("--table", action="store_true")
    given = parser.parse_args()
    if given.table:
        print("\n".join(table(given.folder)))
    else:
        pacs = load_domain_dataset("pacs", data_dir=given.data_dir)
        measure("facebook/dinov2-small", pacs, given.test_domains, given.folder)
