import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..callbacks.base import DGCallback
from ..callbacks.own_weights import OwnWeights
from ..common.types import Inputs, Json
from ..engine.batches import Batches
from ..engine.part import Plan
from ..engine.passes import Passes
from ..errors import require
from ..models.batchnorm import evaluation_mode
from .base import Objective

FIRST_VARIANCE, VARIANCE_FLOOR = 0.1, 1e-5


@dataclass
class MIRO(Objective):
    """Keeps each block's output near that of the starting model, under a learned variance for each channel."""

    name = "miro"
    citation = "Cha et al. Domain Generalization by Mutual-Information Regularization with Pre-trained Models. 2022."
    runs_blocks_apart = True

    penalty_weight: float = 0.1
    variance_rate: float = 10.0

    def __post_init__(self) -> None:
        self.require_range("penalty_weight")
        self.require_range("variance_rate")
        self._keeper = StartingModel(self.variance_rate)

    def check(self, plan: Plan) -> None:
        super().check(plan)
        require(
            plan.trainable_blocks,
            "miro needs a model that is a stack of blocks, of which some train. Choose another objective.",
        )

    def callbacks(self) -> list[TrainerCallback]:
        return [self._keeper]

    def domain_loss(self, batches: Batches, domain: int) -> Tensor:
        keeper, block = self._keeper, batches.blocks[domain]
        references = keeper.outputs_for(domain, block)
        with keeper.block_outputs() as outputs:
            loss = batches.forward(domain, block, repeatable=True).loss
        mask = block.get("attention_mask")
        gaps = [_mean_square_by_channel(now - then, mask) for now, then in zip(outputs, references, strict=True)]
        if not batches.repeated:
            keeper.note([gap.detach() for gap in gaps])
        return loss + self.penalty_weight * _penalty(gaps, [each.detach() for each in keeper.raw_variances.tensors])


def _mean_square_by_channel(difference: Tensor, mask: Tensor | None) -> Tensor:
    squares = difference.to(torch.promote_types(difference.dtype, torch.float32)).square()
    if mask is not None and squares.shape[:-1] == mask.shape:  # padding does not count
        return (squares * mask[..., None]).sum(dim=(0, 1)) / mask.sum()
    return (squares.movedim(1, -1) if squares.ndim == 4 else squares).flatten(0, -2).mean(dim=0)


def _penalty(gaps: Sequence[Tensor], raw_variances: Sequence[Tensor]) -> Tensor:
    variances = (functional.softplus(raw.to(gaps[0].device)) + VARIANCE_FLOOR for raw in raw_variances)
    terms = [(gap / variance + variance.log()).mean() for gap, variance in zip(gaps, variances, strict=True)]
    return torch.stack(terms).sum() / 2


class StartingModel(DGCallback):
    """Holds the starting weights, and trains the variances by an Adam of their own on each update's first passes."""

    name = "miro_state"

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._weights: dict[str, Tensor] = {}
        self._outputs: dict[int, list[Tensor]] = {}
        self._gaps: list[list[Tensor]] = []
        self.raw_variances = OwnWeights()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        runner = self.engine.runner
        self._blocks = runner.stack.blocks[len(runner.stack.frozen_prefix(runner.model)) :]
        if state.global_step == 0:
            live = {id(each) for layer in runner.live_batchnorm for each in layer.buffers()}
            tensors = chain(runner.model.named_parameters(), runner.model.named_buffers())
            self._weights = {
                name: each.detach().clone() for name, each in tensors if each.requires_grad or id(each) in live
            }
            self.raw_variances = OwnWeights()
        self._weights = send_to_device(self._weights, args.device)
        self.raw_variances = self.raw_variances.to(args.device)

    def before_passes(self, passes: Passes) -> None:
        self._outputs = {}

    @contextmanager
    def block_outputs(self) -> Iterator[list[Tensor]]:
        outputs: list[Tensor] = []

        def keep(block: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            outputs.append((output[0] if isinstance(output, tuple) else output).clone())  # it may be changed in place

        with ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_hook(keep))
            yield outputs

    def outputs_for(self, domain: int, block: Inputs) -> list[Tensor]:
        if domain not in self._outputs:
            runner = self.engine.runner
            inputs = {key: value for key, value in block.items() if key != runner.label_key}
            with evaluation_mode(runner.model), torch.no_grad(), self.block_outputs() as self._outputs[domain]:
                torch.func.functional_call(runner.model, self._weights, kwargs=inputs)
        return self._outputs[domain]

    def note(self, gaps: list[Tensor]) -> None:
        self._gaps.append(gaps)
        first = math.log(math.expm1(FIRST_VARIANCE - VARIANCE_FLOOR))
        if not self.raw_variances.tensors:
            self.raw_variances = OwnWeights([torch.full_like(gap, first) for gap in gaps])

    def on_pre_optimizer_step(self, *_: object, optimizer: Optimizer, **__: object) -> None:
        noted, self._gaps = self._gaps, []
        gaps = [self.engine.mean_over_ranks(torch.stack(each).mean(dim=0)) for each in zip(*noted, strict=True)]
        rate = self._rate * float(optimizer.param_groups[0]["lr"])
        if self.engine.update_skipped:  # the next update's passes need the new variances, so this cannot wait
            return
        variances = self.raw_variances
        variances.step(torch.autograd.grad(_penalty(gaps, variances.tensors), variances.tensors), rate)

    def state_dict(self) -> Json:
        own = self.raw_variances.state_dict()
        return {"weights": self._weights, "raw_variances": own["tensors"], "moments": own["moments"]}

    def load_state_dict(self, state: Json) -> None:
        self._weights, self.raw_variances = state["weights"], OwnWeights(state["raw_variances"], state["moments"])
