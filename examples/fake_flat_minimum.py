"""Where SGD, SAM and DGSAM end up on a loss with one truly flat and one fake flat minimum.

    python examples/fake_flat_minimum.py [figure.png]

It is in the spirit of the DGSAM paper's Figure 2. The paper gives no formula, so this loss is ours. The pooled loss
has two identical wells. In the right-hand one the two domains slope steeply, in opposite directions, and cancel.
"""

import gc
import sys
import tempfile
from collections import Counter
from itertools import product

import torch
from matplotlib.figure import Figure
from transformers import PrinterCallback

from hf_dgsam import DGConfig, DGTrainer

MINIMA = {"truly flat": torch.tensor([-1.5, 0.0]), "fake flat": torch.tensor([1.5, 0.0])}
COLOURS = {"truly flat": "tab:blue", "fake flat": "tab:red", "neither": "tab:gray"}
METHODS = {"SGD": {"method": "erm"}}
METHODS |= {"SAM": {"method": "sam", "rho": 0.3}}
METHODS |= {"DGSAM": {"method": "dgsam", "rho": 0.3, "method_kwargs": {"scale": "mean"}}}


def loss(point: torch.Tensor, sign: torch.Tensor | float) -> torch.Tensor:
    """`sign` is +1 or -1 for the two domains, so 0 gives the pooled loss."""
    true_distance, fake_distance = ((point - centre).square().sum(-1) for centre in MINIMA.values())
    wells = 1 - torch.exp(-true_distance / 2) - torch.exp(-fake_distance / 2)
    return wells + sign * 3 * point[..., 1] * torch.exp(-2 * fake_distance)


class Point(torch.nn.Module):
    def __init__(self, start: tuple[float, float]) -> None:
        super().__init__()
        self.position = torch.nn.Parameter(torch.tensor(start))

    def forward(self, sign: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": loss(self.position, sign).mean()}


def descend(start: tuple[float, float], settings: dict, seed: int) -> torch.Tensor:
    rows = [{"sign": 1.0, "domain": "first"}, {"sign": -1.0, "domain": "second"}]
    plain_sgd = {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "linear", "max_grad_norm": 0}
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True}
        args = DGConfig(folder, per_domain_batch_size=1, max_steps=150, seed=seed, **plain_sgd, **quiet, **settings)
        trainer = DGTrainer(Point(start), args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer.model.position.detach().cpu()


def basin(point: torch.Tensor) -> str:
    return next((name for name, centre in MINIMA.items() if (point - centre).norm() < 0.5), "neither")


def main(path: str = "fake_flat_minimum.png", columns: int = 6, rows: int = 5) -> dict[str, Counter]:
    starts = list(product(torch.linspace(-2.5, 2.5, columns).tolist(), torch.linspace(-1.6, 1.6, rows).tolist()))
    x, y = torch.meshgrid(torch.linspace(-3, 3, 121), torch.linspace(-2, 2, 81), indexing="xy")
    grid = torch.stack([x, y], dim=-1)
    figure, counts = Figure(figsize=(12, 6), layout="constrained"), {}
    top, bottom = figure.subplots(2, 3, sharex=True, sharey=True)
    for axis, (title, sign) in zip(top, {"domain 1": 1, "domain 2": -1, "pooled": 0}.items(), strict=True):
        contours = axis.contourf(x, y, loss(grid, sign), levels=torch.linspace(-1, 1.2, 23))
        axis.set_title(f"Loss: {title}")
    figure.colorbar(contours, ax=top)

    for axis, (name, settings) in zip(bottom, METHODS.items(), strict=True):
        ends = [descend(start, settings, seed) for seed, start in enumerate(starts)]
        counts[name] = Counter(map(basin, ends))
        summary = ", ".join(f"{counts[name][where]} {where}" for where in COLOURS)
        print(f"{name}: {summary}")
        axis.contour(x, y, loss(grid, 0), colors="lightgray")
        for start, end in zip(starts, ends, strict=True):
            axis.plot(
                *zip(start, end.tolist(), strict=True), color=COLOURS[basin(end)], marker="o", markevery=[0], alpha=0.6
            )
        axis.set_title(f"{name}: {summary}", fontsize=10)
    figure.supxlabel("Dots are starts; each line leads straight to where that run ended.", fontsize=10)
    figure.savefig(path)
    return counts


if __name__ == "__main__":
    gc.freeze()  # each run collects garbage, which is slow with all of torch in view
    main(*sys.argv[1:2])
