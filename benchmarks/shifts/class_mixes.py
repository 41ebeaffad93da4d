"""SDT against ERM at twelve synthetic sites, as their mixes of three classes grow apart."""

import tempfile
from statistics import fmean

import datasets
import numpy as np
import torch
from torch import Tensor, nn
from transformers import PrinterCallback, set_seed

from hf_dgsam import DGConfig, DGTrainer
from hf_dgsam.common.formatting import markdown_table
from hf_dgsam.errors import UsageError

from .plan import ARMS, COMMON, TITLES

SITES, ROWS, CLASSES, SEEDS = 12, 100, 3, 3
CONCENTRATIONS = (5.0, 1.0, 0.2)
"""Of the Dirichlet distribution that each site's mix is drawn from. At the last, one class fills most of a site."""
FIELDS = {"learning_rate": 3e-3, "max_steps": 200, "per_domain_batch_size": 8, "save_strategy": "no"}


class Network(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)


def sites(seed: int, concentration: float) -> datasets.Dataset:
    rng, domains = np.random.default_rng(seed), np.repeat(range(SITES), ROWS)
    labels = np.concatenate(
        [rng.choice(CLASSES, ROWS, p=mix) for mix in rng.dirichlet([concentration] * CLASSES, SITES)]
    )
    x = rng.normal(size=(len(labels), 4)) + 1.5 * np.eye(4)[labels] + 0.3 * rng.normal(size=(SITES, 4))[domains]
    return datasets.Dataset.from_dict({"x": x.astype(np.float32), "label": labels, "domain": domains.astype(str)})


def accuracy(arm: str, seed: int, concentration: float) -> float:
    """At twelve new sites with even mixes."""
    set_seed(seed)
    model, new = (
        Network(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, CLASSES)),
        sites(SEEDS + seed, 50).with_format("torch")[:],
    )
    with tempfile.TemporaryDirectory() as folder:
        config = DGConfig(folder, seed=seed, disable_tqdm=True, use_cpu=True, **COMMON | FIELDS | ARMS[arm])
        trainer = DGTrainer(model, config, train_dataset=sites(seed, concentration))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return float(torch.mean(1.0 * (model(new["x"]).argmax(dim=1) == new["label"])))


def mean_accuracy(arm: str, concentration: float) -> str:
    try:
        return f"{100 * fmean(accuracy(arm, seed, concentration) for seed in range(SEEDS)):.1f}"
    except UsageError:
        return "refused"


if __name__ == "__main__":
    rows = [
        [TITLES[arm], *(mean_accuracy(arm, each) for each in CONCENTRATIONS)] for arm in ("erm", "sdt", "paper_sdt")
    ]
    print(markdown_table(["Concentration", *map(str, CONCENTRATIONS)], rows))
