"""A model together with its loss: the one place where training runs a forward pass."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from .adapters import without_adapter
from .batchnorm import batchnorm_layers, evaluation_mode
from .blocks import Stack
from .families import pipeline_tag_of
from .prefix_cache import PrefixCache


@dataclass
class Output:
    loss: Tensor
    logits: Any
    features: Any = None
    """The input of the final linear layer, if the objective says that it needs features."""


def find_logits(outputs: Any, loss: Tensor | None = None) -> Tensor | None:
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        outputs = [outputs["logits"]] if "logits" in outputs else [v for k, v in outputs.items() if k != "loss"]
    if not isinstance(outputs, list | tuple):
        return None
    return next((item for item in outputs if isinstance(item, Tensor) and item.ndim and item is not loss), None)


@dataclass
class ModelRunner:
    model: nn.Module
    compute_loss: Callable[[nn.Module, dict[str, Any]], tuple[Tensor, Any]]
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

    def forward(self, model: nn.Module, inputs: Mapping[str, Any], rows: tuple[object, ...] | None = None) -> Output:
        """The loss and logits of one batch. `model` is the runner's model, possibly inside DDP or `torch.compile`.

        Within a micro-batch, calls with equal `rows` must have equal inputs: they share the frozen blocks' outputs.
        """
        with (
            torch.no_grad()
            if self._graph_starts_at_head
            else self.prefix_cache.on_rows(rows)
            if rows
            else nullcontext()
        ):
            loss, outputs = self.compute_loss(model, dict(inputs))  # a copy, because Trainer pops the labels
        features, self._features = self._features, None
        if features is not None:
            features = features.to(torch.promote_types(features.dtype, torch.float32))
        return Output(loss.mean() if loss.ndim else loss, find_logits(outputs, loss), features)

    def loss_from_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.loss_func is not None:
            outputs = SequenceClassifierOutput(logits=logits)
            return self.loss_func(outputs, labels, num_items_in_batch=len(labels))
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
