"""Finding a model's head, task and kind of loss from one forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..common.randomness import forked_random
from ..common.types import Inputs
from ..errors import require
from .batchnorm import evaluation_mode
from .forward import ModelRunner, Output


@dataclass(frozen=True)
class ModelFacts:
    head_name: str | None
    head_is_tied: bool
    head_is_trainable: bool
    head_gives_logits: bool
    has_row_features: bool
    task: str | None
    """The name of the task, if the logits and labels have the shapes of one."""
    loss_follows_from_logits: bool
    discrete_inputs: list[str]
    needs_two_rows: bool = False
    """Whether a live BatchNorm layer gets a single value per row and channel."""
    has_one_class_per_row: bool = False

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
def watching_for_head(model: nn.Module, of_pixels: bool = False) -> Iterator[Callable[[], HeadCall | None]]:
    """The head is the last `nn.Linear` called, unless another layer with weights runs after it.

    For a class at each pixel, a 1 × 1 convolution is such a layer.
    """
    names = {module: name for name, module in model.named_modules() if "auxiliary_head" not in name}
    last: list[HeadCall | None] = [None]

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        is_pointwise = of_pixels and isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1)
        is_head = (isinstance(module, nn.Linear) or is_pointwise) and inputs
        last[0] = HeadCall(names[module], module, inputs[0], output) if is_head else None  # type: ignore[arg-type]

    with ExitStack() as stack:
        for module in names:
            is_leaf_with_weights = not list(module.children()) and list(module.parameters(recurse=False))
            if isinstance(module, nn.Linear) or is_leaf_with_weights:
                stack.enter_context(module.register_forward_hook(record))
        yield lambda: last[0]


def find_facts(runner: ModelRunner, inputs: Inputs, task_for: Callable[[Tensor, object], str | None]) -> ModelFacts:
    """`task_for` names the task that logits and labels suit."""
    model = runner.model
    values_per_row: list[int] = []
    labels = inputs.get(runner.label_key)
    has_masks = isinstance(labels, Tensor) and labels.ndim == 3
    with evaluation_mode(model), torch.no_grad(), ExitStack() as hooks:
        find_head = hooks.enter_context(watching_for_head(model, has_masks))
        for layer in runner.live_batchnorm:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, given: values_per_row.append(given[0][:, 0].numel()))
            )
        output = runner.forward(model, inputs)
    head = find_head()
    kind = task_for(output.logits, labels)
    uses = 0 if head is None else sum(p is head.layer.weight for _, p in model.named_parameters(remove_duplicate=False))
    continuous = [key for key, value in inputs.items() if isinstance(value, Tensor) and value.is_floating_point()]
    return ModelFacts(
        head_name=head.name if head else None,
        head_is_tied=uses > 1,
        head_is_trainable=head is not None and head.layer.weight.requires_grad,
        head_gives_logits=head is not None and kind is not None and _same(head.output, output.logits),
        has_row_features=head is not None and head.features.ndim == 2,
        task=kind,
        needs_two_rows=isinstance(labels, Tensor) and labels.ndim > 0 and len(labels) in values_per_row,
        loss_follows_from_logits=kind is not None and _loss_follows(runner, inputs, output),
        discrete_inputs=[key for key in inputs if key != runner.label_key and key not in continuous],
    )


def _same(first: Tensor, second: Tensor) -> bool:
    # Not in float64, which Apple's GPUs lack.
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), 1e-5, 1e-6, equal_nan=True)


def _loss_follows(runner: ModelRunner, inputs: Inputs, output: Output) -> bool:
    try:
        return _same(runner.loss_from_logits(output.logits, inputs[runner.label_key]), output.loss)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError):
        return False  # the user's loss function reads more than the logits


def joining_keeps_the_loss(runner: ModelRunner, inputs: Inputs) -> bool:
    """Whether, in training mode too, a row's logits ignore the other rows and the loss follows from the logits."""
    if not all(isinstance(value, Tensor) and value.ndim and len(value) > 1 for value in inputs.values()):
        return False
    with_other_last_row = {key: torch.cat([value[:-1], value[:1]]) for key, value in inputs.items()}
    outputs = []
    with evaluation_mode(runner.model), torch.no_grad():
        runner.train()
        for each in (inputs, with_other_last_row):
            with forked_random(inputs[runner.label_key].device):  # the same dropout both times
                outputs.append(runner.forward(runner.model, each))
    first, second = outputs
    return _loss_follows(runner, inputs, first) and _same(first.logits[:-1], second.logits[:-1])
