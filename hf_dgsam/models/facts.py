"""Finding a model's head, task and kind of loss from one forward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..common.randomness import forked_random
from ..errors import require
from .batchnorm import evaluation_mode
from .forward import Output, Task


@dataclass(frozen=True)
class ModelFacts:
    head_name: str | None
    head_is_tied: bool
    head_is_trainable: bool
    head_gives_logits: bool
    has_row_features: bool
    task: str | None
    loss_follows_from_logits: bool
    discrete_inputs: list[str]
    needs_two_rows: bool = False
    """Whether a live BatchNorm layer gets a single value per row and channel."""

    def as_of_now(self, model: nn.Module) -> "ModelFacts":
        """A script may freeze or unfreeze the head at any time."""
        trainable = self.head_name is not None and model.get_parameter(f"{self.head_name}.weight").requires_grad
        return replace(self, head_is_trainable=trainable)

    def require_own_head(self, user: str, way_out: str) -> None:
        require(self.head_name is not None, f"{user} needs a model that ends in an nn.Linear. Use one, or {way_out}.")
        layer = f"{user} acts on the final linear layer ({self.head_name})"
        require(not self.head_is_tied, f"{layer}, whose weight is tied to another layer. Untie it, or {way_out}.")
        require(self.head_is_trainable, f"{layer}, which is frozen. Let it train, or {way_out}.")


@dataclass
class HeadCall:
    name: str
    layer: nn.Linear
    features: Tensor
    output: Tensor


@contextmanager
def watching_for_head(model: nn.Module) -> Iterator[Callable[[], HeadCall | None]]:
    """The head is the last `nn.Linear` called, unless another layer with weights runs after it."""
    names = {module: name for name, module in model.named_modules()}
    last: list[HeadCall | None] = [None]

    def record(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        is_head = isinstance(module, nn.Linear) and inputs
        last[0] = HeadCall(names[module], module, inputs[0], output) if is_head else None  # type: ignore[arg-type]

    with ExitStack() as stack:
        for module in names:
            is_leaf_with_weights = not list(module.children()) and list(module.parameters(recurse=False))
            if isinstance(module, nn.Linear) or is_leaf_with_weights:
                stack.enter_context(module.register_forward_hook(record))
        yield lambda: last[0]


def guess_task(logits: Any, labels: Any, multi_label: bool) -> str | None:
    """Classification, regression, multi_label, or None for a task that has only its loss."""
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor) or labels.ndim == 0:
        return None
    if multi_label and logits.ndim == 2 and logits.shape == labels.shape:
        return "multi_label"
    if not logits.is_floating_point() or labels.numel() != len(labels) or len(logits) != len(labels):
        return None
    if labels.is_floating_point():
        return "regression" if logits.numel() == len(labels) else None
    return "classification" if logits.ndim == 2 and logits.shape[1] > 1 else None


def find_facts(task: Task, inputs: Mapping[str, Any]) -> ModelFacts:
    model = task.model
    values_per_row: list[int] = []
    with evaluation_mode(model), torch.no_grad(), watching_for_head(model) as find_head, ExitStack() as hooks:
        for layer in task.live_batchnorm:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, given: values_per_row.append(given[0][:, 0].numel()))
            )
        output = task.forward(model, inputs)
    head, labels = find_head(), inputs.get(task.label_key)
    kind = guess_task(output.logits, labels, task.multi_label)
    uses = 0 if head is None else sum(p is head.layer.weight for _, p in model.named_parameters(remove_duplicate=False))
    return ModelFacts(
        head_name=head.name if head else None,
        head_is_tied=uses > 1,
        head_is_trainable=head is not None and head.layer.weight.requires_grad,
        head_gives_logits=head is not None and kind is not None and _same(head.output, output.logits),
        has_row_features=head is not None and head.features.ndim == 2,
        task=kind,
        needs_two_rows=isinstance(labels, Tensor) and labels.ndim > 0 and len(labels) in values_per_row,
        loss_follows_from_logits=kind is not None and _loss_follows(task, output, labels),
        discrete_inputs=[
            key
            for key, value in inputs.items()
            if key != task.label_key and not (isinstance(value, Tensor) and value.is_floating_point())
        ],
    )


def _same(first: Tensor, second: Tensor) -> bool:
    # Not in float64, which Apple's GPUs lack.
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), 1e-5, 1e-6, equal_nan=True)


def _loss_follows(task: Task, output: Output, labels: Any) -> bool:
    try:
        return _same(task.loss_from_logits(output.logits, labels), output.loss)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError):
        return False  # the user's loss function reads more than the logits


def joining_keeps_the_loss(task: Task, inputs: Mapping[str, Any]) -> bool:
    """Whether, in training mode too, a row's logits ignore the other rows and the loss follows from the logits."""
    if not all(isinstance(value, Tensor) and value.ndim and len(value) > 1 for value in inputs.values()):
        return False
    with_other_last_row = {key: torch.cat([value[:-1], value[:1]]) for key, value in inputs.items()}
    outputs = []
    with evaluation_mode(task.model), torch.no_grad():
        task.train()
        for each in (inputs, with_other_last_row):
            with forked_random(inputs[task.label_key].device):  # the same dropout both times
                outputs.append(task.forward(task.model, each))
    first, second = outputs
    return _loss_follows(task, first, inputs[task.label_key]) and _same(first.logits[:-1], second.logits[:-1])
