from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..callbacks.base import DGCallback
from ..callbacks.own_weights import OwnWeights
from ..common.randomness import forked_random
from ..common.types import Json
from ..engine.batches import Batches
from ..engine.passes import Passes
from .base import Objective

EPSILON = 1e-5
CONTENT, STYLE, ADVERSARY = range(3)


@dataclass
class SagNet(Objective):
    """Trains on features with another row's mean and variance, and adversarially against a classifier of those two."""

    name = "sagnet"
    citation = "Nam et al. Reducing Domain Gap by Reducing Style Bias. 2021."
    needs_features = True
    needs_classes = True
    applies_head = True
    recomputes_loss = True

    adversarial_weight: float = 0.1

    def __post_init__(self) -> None:
        self.require_range("adversarial_weight")
        self._style_updates = StyleUpdates(self.adversarial_weight)

    def callbacks(self) -> list[TrainerCallback]:
        return [self._style_updates]

    def joint_loss(self, batches: Batches) -> Tensor:
        (content, mean, variance), labels = _content_and_style(batches), _labels(batches)
        partners, shares = _draws(batches, CONTENT, content)
        mean, variance = (shares * each + (1 - shares) * each[partners] for each in (mean, variance))
        head = batches.runner.head
        return batches.loss(linear(_styled(content, mean, variance), head.weight, head.bias), labels)


def _content_and_style(batches: Batches) -> tuple[Tensor, Tensor, Tensor]:
    features = torch.cat([batches.forward(domain).features for domain in batches.domains])
    variance, mean = torch.var_mean(features, dim=1, keepdim=True)
    return (features - mean) / (variance + EPSILON).sqrt(), mean, variance


def _styled(content: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return content * (variance + EPSILON).sqrt() + mean


def _labels(batches: Batches) -> Tensor:
    return torch.cat([batches.labels(domain) for domain in batches.domains])


def _draws(batches: Batches, stage: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's partner, and the share of its own style."""
    rng = batches.random(stage)
    partners = torch.from_numpy(rng.permutation(len(like))).to(like.device)
    return partners, torch.from_numpy(rng.random((len(like), 1))).to(like)


class StyleUpdates(DGCallback):
    """After the trainer's step, on the same rows: one of the style head, and then one of the backbone against it."""

    name = "sagnet_state"

    def __init__(self, weight: float) -> None:
        self._weight = weight
        self._micro_batches: list[Batches] = []
        self.style_head = OwnWeights()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step == 0:
            head = self.engine.runner.head
            with forked_random(seed=args.seed):
                layer = nn.Linear(head.in_features, head.out_features, dtype=head.weight.dtype)
            self.style_head = OwnWeights([layer.weight, layer.bias])

    def before_passes(self, passes: Passes) -> None:
        earlier = [] if passes.is_first_micro_batch else self._micro_batches
        self._micro_batches = [*earlier, passes.for_later()]
        in_backbone = zip(passes.parameters, passes.in_head, strict=True)
        self._backbone = [parameter for parameter, in_head in in_backbone if not in_head]

    def _style_logits(self, batches: Batches, stage: int) -> Tensor:
        with torch.set_grad_enabled(stage == ADVERSARY):
            content, mean, variance = _content_and_style(batches)
            swapped = _styled(content[_draws(batches, stage, content)[0]].detach(), mean, variance)
        return linear(swapped, *(each if stage == STYLE else each.detach() for each in self.style_head.tensors))

    def on_optimizer_step(self, args: TrainingArguments, *_: object, optimizer: Optimizer, **__: object) -> None:
        engine, micro_batches, self._micro_batches = self.engine, self._micro_batches, []
        if engine.update_skipped:
            return

        def style_loss(batches: Batches) -> Tensor:
            return cross_entropy(self._style_logits(batches, STYLE), _labels(batches))

        def adversarial_loss(batches: Batches) -> Tensor:
            return -self._weight * self._style_logits(batches, ADVERSARY).log_softmax(dim=1).mean()

        self.style_head = head = self.style_head.to(args.device)
        if gradients := engine.extra_gradient(micro_batches, style_loss, head.tensors):
            head.step(gradients, float(optimizer.param_groups[0]["lr"]), args.weight_decay)
        if self._backbone and (gradients := engine.extra_gradient(micro_batches, adversarial_loss, self._backbone)):
            engine.extra_step(dict(zip(self._backbone, gradients, strict=True)), args.max_grad_norm)

    def state_dict(self) -> Json:
        return self.style_head.state_dict()

    def load_state_dict(self, state: Json) -> None:
        self.style_head = OwnWeights(**state)
