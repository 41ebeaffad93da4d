import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from transformers import TrainingArguments

from ..common.randomness import seeded_generator
from ..common.types import Fields, Json
from ..errors import require
from .base import ERM

logger = logging.getLogger(__name__)

TINY = 1e-8
LOWEST_USUAL_RATE = 1e-3


@dataclass
class GENIE(ERM):
    """The plain gradient, through an optimizer that scales each weight's step by its signal-to-noise ratio."""

    name = "genie"
    citation = "Cho et al. One-Step Generalization Ratio Guided Optimization for Domain Generalization. 2025."

    beta: float = 0.95
    drop: float = 0.4

    def __post_init__(self) -> None:
        for key, value in {"beta": self.beta, "drop": self.drop}.items():
            require(0 <= value < 1, f"genie: {key} must be at least 0 and below 1, not {value}.")

    def optimizer(self, args: TrainingArguments) -> tuple[type[torch.optim.Optimizer], Fields]:
        return GENIEOptimizer, {"lr": args.learning_rate, "beta": self.beta, "drop": self.drop, "seed": args.seed}


class GENIEOptimizer(torch.optim.Optimizer):
    """Its draws follow from the seed and the step, so ranks agree and a checkpoint needs only the moments."""

    def __init__(self, params: ParamsT, lr: float, beta: float, drop: float, seed: int) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "drop": drop, "seed": seed, "weight_decay": 0.0})
        if lr < LOWEST_USUAL_RATE:
            logger.warning("genie steps like SGD, so learning_rate=%g will hardly train. Its authors use 0.015.", lr)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        members = ((group, parameter) for group in self.param_groups for parameter in group["params"])
        for place, (group, parameter) in enumerate(members):
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state |= {"step": 0, "mean": torch.zeros_like(parameter), "square": torch.zeros_like(parameter)}
            gradient = parameter.grad.add(parameter, alpha=group["weight_decay"])
            state["step"] += 1
            state["mean"].lerp_(gradient, 1 - group["beta"])
            state["square"].lerp_(gradient.square(), 1 - group["beta"])
            generator = seeded_generator(parameter.device, group["seed"], state["step"], place)
            parameter.sub_(_direction(state, group["beta"], group["drop"], generator), alpha=group["lr"])


def _direction(state: Json, beta: float, drop: float, generator: torch.Generator) -> Tensor:
    decayed = beta ** state["step"]
    mean, square = state["mean"] / (1 - decayed), state["square"] / (1 - decayed)
    share = (1 - beta) * (1 + decayed) / ((1 + beta) * (1 - decayed))  # of a gradient's variance, that of their mean
    has_variance = state["step"] > 1 and beta > 0
    variance = (square - mean.square()) / (1 - share) if has_variance else torch.zeros_like(mean)
    variance = torch.where(variance > 0, variance, TINY)
    trust = variance.reciprocal().clamp(max=10).tanh()
    signal = trust * mean / (1 + share * variance / (mean.square() + TINY))
    draw = {"generator": generator, "dtype": mean.dtype, "device": mean.device}
    noise = (1 - trust) * (signal.abs().sum() / trust.sum()) * torch.randn(mean.shape, **draw)
    return (torch.rand(mean.shape, **draw) >= drop) * (signal + noise) / (1 - drop)
