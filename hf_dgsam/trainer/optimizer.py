"""The optimizer that the papers use, and what a step rule may know of any."""

import torch

from ..common.types import Fields
from ..config import DGConfig
from ..errors import require
from ..models.forward import ModelRunner
from ..steps.base import StepRule


def chosen_optimizer(
    args: DGConfig, rule: StepRule, user_gave_one: bool
) -> tuple[type[torch.optim.Optimizer], Fields] | None:
    """The class and arguments of the rule's own optimizer, or of Adam with L2, if the settings ask for either."""
    chooser, chosen = rule.title, rule.optimizer(args)
    require(
        chosen is None or not args.method_start,
        f"{chooser} is an optimizer, which cannot be changed during a run. Leave method_start out.",
    )
    if chosen is None and args.coupled_weight_decay and args.optim != "sgd":
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        chooser = "coupled_weight_decay"
        chosen = (torch.optim.Adam, options | {"fused": args.optim == "adamw_torch_fused"})
    if user_gave_one:
        require(not chosen, f"{chooser} chooses the optimizer, but you gave your own. Drop one of the two.")
    return chosen


def learning_rate_fraction(optimizer: torch.optim.Optimizer, configured_rate: float) -> float:
    """The present learning rate as a share of its peak."""
    group = optimizer.param_groups[0]
    peak = float(group.get("initial_lr", configured_rate))
    return float(group["lr"]) / peak if peak else 1.0


def set_layer_rates(optimizer: torch.optim.Optimizer, runner: ModelRunner, args: DGConfig) -> None:
    """Split a new optimizer's groups by learning rate. The first, which gets logged, is the backbone's top."""
    names = {id(parameter): name for name, parameter in runner.model.named_parameters()}
    decay = 1.0 if args.layer_decay is None else args.layer_decay
    groups: dict[tuple[bool, int, int], Fields] = {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            name = names[id(parameter)]
            has_own_rate = args.head_learning_rate is not None and name in runner.stack.head
            depth = 0 if decay == 1 else runner.stack.depths[name]
            rate = args.head_learning_rate if has_own_rate else group["lr"] * decay**depth
            new_group = groups.setdefault((has_own_rate, depth, number), {**group, "lr": rate, "params": []})
            new_group["params"].append(parameter)
    optimizer.param_groups = [groups[key] for key in sorted(groups)]
