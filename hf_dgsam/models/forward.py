"""A model together with its loss: the one place where training runs a forward pass."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from ..common.compat import without_accelerates_state
from ..common.types import Inputs
from .adapters import without_adapter
from .batchnorm import batchnorm_layers, evaluation_mode
from .blocks import Stack
from .families import pipeline_tag_of


@dataclass
class Output:
    loss: Tensor
    logits: Any
    features: Any = None
    """The input of the final linear layer, if the objective says that it needs features."""


def find_logits(outputs: object, loss: Tensor | None = None) -> Tensor | None:
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        outputs = [outputs["logits"]] if "logits" in outputs else [v for k, v in outputs.items() if k != "loss"]
    if not isinstance(outputs, list | tuple):
        return None
    return next((item for item in outputs if isinstance(item, Tensor) and item.ndim and item is not loss), None)


class PrefixCache:
    """Runs the frozen blocks at the bottom of a model once for each block of rows, however many passes a rule takes."""

    def __init__(self) -> None:
        self._outputs: dict[tuple[Hashable, int], object] = {}
        self._rows: Hashable | None = None
        self._calls = 0

    def install(self, blocks: Sequence[nn.Module], stack: ExitStack) -> None:
        for block in blocks:
            if "forward" not in vars(block):
                vars(block)["forward"] = partial(self._forward, block.forward)
                stack.callback(delattr, block, "forward")
        stack.callback(self.clear)

    def clear(self) -> None:
        self._outputs = {}

    @contextmanager
    def on_rows(self, rows: Hashable | None) -> Iterator[None]:
        """`rows` names the inputs of the forward pass inside. With None, nothing is kept or reused."""
        self._rows, self._calls = rows, 0
        try:
            yield
        finally:
            self._rows = None

    def _forward(self, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._rows is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._calls += 1
        if (key := (self._rows, self._calls)) not in self._outputs:
            output = forward(*args, **kwargs)
            parts = output if isinstance(output, tuple) else (output,)
            if any(isinstance(each, Tensor) and each.requires_grad for each in parts):
                return output  # something that trains does feed it after all
            self._outputs[key] = output
        return recursively_apply(torch.clone, self._outputs[key])  # the next layer may work in place


@dataclass
class ModelRunner:
    model: nn.Module
    compute_loss: Callable[[nn.Module, dict[str, Any]], tuple[Tensor, object]]
    usual_loss: Callable[[Tensor, Tensor, float], Tensor]
    """The task's, from logits, labels and the label smoothing."""
    label_key: str = "labels"
    loss_func: Callable[..., Tensor] | None = None
    label_smoothing: float = 0.0
    freeze_batchnorm: bool = True
    joins_domains: bool = False
    normalizes_by_domain: bool = False
    head: Any = None
    """The final `nn.Linear`, or None if the model ends otherwise."""
    stack: Stack = field(default_factory=lambda: Stack([], {}, set()))
    prefix_cache: PrefixCache = field(default_factory=PrefixCache)
    _features: Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        layers = batchnorm_layers(self.model)
        self.frozen_batchnorm, self.live_batchnorm = (layers, []) if self.freeze_batchnorm else ([], layers)
        # The modules' own attribute dictionaries, through which a mode is read or set without a walk.
        self._module_states = [vars(module) for module in self.model.modules()]
        self._graph_starts_at_head = False
        self._training_modes: list[bool] = []
        self._evaluation_modes: list[bool] = []

    @property
    def head_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.head.parameters() if parameter.requires_grad]

    def train(self) -> None:
        """Training mode, but for frozen BatchNorm. The model is walked only if a module's mode has changed."""
        if self._modes() != self._training_modes:
            self.model.train()
            for layer in self.frozen_batchnorm:
                layer.training = False  # not eval(): timm's BatchNorm layers hold dropout
            self._training_modes = self._modes()

    def _modes(self) -> list[bool]:
        return [state["training"] for state in self._module_states]

    def _set_modes(self, modes: list[bool]) -> None:
        for state, mode in zip(self._module_states, modes, strict=True):
            state["training"] = mode

    def forward(self, model: nn.Module, inputs: Inputs, rows: tuple[object, ...] | None = None) -> Output:
        """The loss and logits of one batch. `model` is the runner's model, possibly inside DDP or `torch.compile`.

        Within a micro-batch, calls with equal `rows` must have equal inputs: they share the frozen blocks' outputs.
        """
        with torch.no_grad() if self._graph_starts_at_head else self.prefix_cache.on_rows(rows):
            loss, outputs = self.compute_loss(model, dict(inputs))  # a copy, because Trainer pops the labels
        features, self._features = self._features, None
        if features is not None:
            features = features.to(torch.promote_types(features.dtype, torch.float32))
        return Output(loss.mean() if loss.ndim else loss, find_logits(outputs, loss), features)

    def loss_from_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.loss_func is not None:
            return self.loss_func(SequenceClassifierOutput(logits=logits), labels, num_items_in_batch=len(labels))
        return self.usual_loss(logits, labels, self.label_smoothing)

    def hook_head(self, stack: ExitStack, dropout: float, keep_features: bool) -> None:
        """Apply dropout to the head's input, or keep that input. A hook leaves the model's tensor names unchanged."""

        def before_head(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            features = functional.dropout(inputs[0], dropout, head.training) if dropout else inputs[0]
            if keep_features and head.training:
                self._features = features
            return (features, *inputs[1:])

        if dropout or keep_features:
            stack.enter_context(self.head.register_forward_pre_hook(before_head))

    def keep_head_in_float32(self, stack: ExitStack) -> None:
        def after_head(head: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if output.dtype == head.weight.dtype:
                return output
            with torch.autocast(output.device.type, enabled=False):
                return head.forward(inputs[0].to(head.weight.dtype))

        stack.enter_context(self.head.register_forward_hook(after_head))

    @contextmanager
    def statistics_paused(self, paused: bool) -> Iterator[None]:
        """While `paused`, live BatchNorm normalises with batch statistics but does not update its running ones."""
        layers = self.live_batchnorm if paused else []
        for layer in layers:
            layer.track_running_stats = False
        try:
            yield
        finally:
            for layer in layers:
                layer.track_running_stats = True

    @contextmanager
    def head_only(self) -> Iterator[list[nn.Parameter]]:
        """Evaluation mode, in which `forward` builds a graph from the head on, and none below it."""
        if not self._evaluation_modes:
            with evaluation_mode(self.model):
                self._evaluation_modes = self._modes()
        modes = self._modes()

        def start_graph(*_: object) -> None:
            torch.set_grad_enabled(True)

        with self.head.register_forward_pre_hook(start_graph), self.statistics_paused(True):
            self._set_modes(self._evaluation_modes)
            for layer in self.live_batchnorm:  # or a block would get the statistics of the domain that trains
                layer.training = self.normalizes_by_domain
            self._graph_starts_at_head = True
            try:
                yield self.head_parameters
            finally:
                self._graph_starts_at_head = False
                self._set_modes(modes)


def takes_labels(model: nn.Module) -> bool:
    """Whether `forward` can be given labels, as that of a Transformers model can, and so computes its own loss."""
    parameters = inspect.signature(without_adapter(model).forward).parameters.values()
    return any("label" in each.name or each.kind is each.VAR_KEYWORD for each in parameters)


def ignores_problem_type(model: nn.Module) -> bool:
    """Audio classifiers compute cross-entropy, whatever their task."""
    problem_type = getattr(getattr(model, "config", None), "problem_type", None)
    is_other = problem_type not in (None, "single_label_classification")
    return is_other and pipeline_tag_of(without_adapter(model)) == "audio-classification"


def forward_arguments(model: PreTrainedModel) -> list[str]:
    parameters = inspect.signature(without_adapter(model).forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def use_local_box_count(model: PreTrainedModel) -> None:
    """DETR's loss sums the count of boxes over the ranks, and so would wait for ever where one has a batch fewer."""
    inner = without_adapter(model)
    if getattr(inner.loss_function, "func", None) is not _local_loss:
        inner.loss_function = partial(_local_loss, inner.loss_function)


def _local_loss(loss_function: Callable[..., object], *args: object, **kwargs: object) -> object:
    try:
        with without_accelerates_state():
            return loss_function(*args, **kwargs)
    except ValueError:  # the matcher's, if the outputs have overflowed
        outputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point()]
        if all(each.isfinite().all() for each in outputs):
            raise
        return sum(each.float().sum() for each in outputs) * math.nan, {}, None
