"""The optimizer that the papers use, and what a step rule may know of any."""

from typing import Any

import torch

from ..config import DGConfig
from ..errors import require


def coupled_adam(args: DGConfig, user_gave_one: bool) -> tuple[type[torch.optim.Optimizer], dict[str, Any]] | None:
    """Adam with L2 and its arguments, if the settings ask for it."""
    if not args.coupled_weight_decay or args.optim == "sgd":
        return None
    require(
        not user_gave_one, "coupled_weight_decay chooses the optimizer, but you gave your own. Drop one of the two."
    )
    options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return torch.optim.Adam, options | {"fused": args.optim == "adamw_torch_fused"}


def learning_rate_fraction(optimizer: torch.optim.Optimizer, configured_rate: float) -> float:
    """The present learning rate as a share of its peak."""
    group = optimizer.param_groups[0]
    peak = float(group.get("initial_lr", configured_rate))
    return float(group["lr"]) / peak if peak else 1.0
