"""Faster convolutions while training: channels-last activations, and frozen BatchNorm folded into the weights.

Only `forward` methods are replaced, and only for the run. Parameters keep their values and their layout.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..common.compat import has_forward_hooks
from ..common.randomness import forked_random
from ..common.types import Inputs
from .forward import ModelRunner

logger = logging.getLogger(__name__)

# Folding trades work on the activations for work on the weights, so it pays only where the former are larger.
MIN_ACTIVATIONS_PER_WEIGHT = 1.0
# Likewise on a CPU, where channels-last costs a transposition of the weight and of its gradient.
MIN_INPUTS_PER_WEIGHT = 0.2


def speed_up_convolutions(
    runner: ModelRunner, inputs: Inputs, batch_multiple: float, stack: ExitStack, fold: bool
) -> None:
    """Tune the model until `stack` closes. A training batch is `batch_multiple` times as large as `inputs`."""
    convolutions = [each for each in runner.model.modules() if type(each) is nn.Conv2d and _is_plain(each)]
    if len(convolutions) < 2:
        return
    device = convolutions[0].weight.device
    runner.train()
    with runner.statistics_paused(True), ExitStack() as patches:
        with forked_random(device):
            expected, folds = _find_folds(runner, inputs, convolutions, batch_multiple)
        for convolution in convolutions:
            norm = folds.get(convolution) if fold else None
            _replace_forward(patches, convolution, partial(_convolve, convolution, norm))
            if norm is not None:
                _replace_forward(patches, norm, partial(_normalize_unless_folded, norm))
        # The patched model may fail, as with `.view` on a channels-last tensor.
        with suppress(RuntimeError), forked_random(device):
            loss = runner.forward(runner.model, inputs).loss.detach()
            if torch.allclose(loss, expected, rtol=0.05, atol=0.01):  # loose enough for half precision
                stack.enter_context(patches.pop_all())
                return
    logger.info("This model depends on its memory layout, so it runs untuned.")


def _is_plain(module: nn.Module) -> bool:
    """Whether a module has no hook, no custom `forward` and no unusual padding."""
    hooked = has_forward_hooks(module) or "forward" in vars(module)
    return not hooked and getattr(module, "padding_mode", "zeros") == "zeros"


def _find_folds(
    runner: ModelRunner, inputs: Inputs, convolutions: Sequence[nn.Module], batch_multiple: float
) -> tuple[Tensor, dict[nn.Module, nn.BatchNorm2d]]:
    """The loss, and the convolutions whose output goes into one frozen BatchNorm and nowhere else."""
    norms = [bn for bn in runner.frozen_batchnorm if type(bn) is nn.BatchNorm2d and _is_plain(bn) and bn.affine]
    calls: Counter[nn.Module] = Counter()
    made_by: dict[object, nn.Module] = {}
    candidates: list[tuple[object, nn.BatchNorm2d]] = []

    def record(module: nn.Conv2d | nn.BatchNorm2d, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.BatchNorm2d):
            candidates.append((arguments[0].grad_fn, module))
        elif output.grad_fn and output.numel() * batch_multiple >= MIN_ACTIVATIONS_PER_WEIGHT * module.weight.numel():
            made_by[output.grad_fn] = module

    with ExitStack() as hooks:
        for module in (*convolutions, *norms):
            hooks.enter_context(module.register_forward_hook(record))
        loss = runner.forward(runner.model, inputs).loss
    consumers = _count_consumers(loss)
    pairs = [(made_by[node], norm) for node, norm in candidates if node in made_by and consumers[node] == 1]
    return loss.detach(), {conv: norm for conv, norm in pairs if calls[conv] == calls[norm] == 1}


def _count_consumers(loss: Tensor) -> Counter[object]:
    consumers: Counter[object] = Counter()
    waiting = [loss.grad_fn] if loss.grad_fn else []
    while waiting:
        for node, _ in waiting.pop().next_functions:
            consumers[node] += 1
            if node is not None and consumers[node] == 1:
                waiting.append(node)
    return consumers


def _replace_forward(stack: ExitStack, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
    vars(module)["forward"] = forward
    stack.callback(delattr, module, "forward")


def _convolve(conv: nn.Conv2d, norm: Any, inputs: Tensor) -> Tensor:
    weight, bias = conv.weight, conv.bias
    if norm is not None and not norm.training:
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        weight = weight * scale[:, None, None, None]
        bias = norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
    if inputs.ndim == 4:
        is_small = inputs.numel() < MIN_INPUTS_PER_WEIGHT * weight.numel()
        # With few channels, oneDNN's AVX2 kernel for these dies of a segmentation fault in channels-last.
        is_strided_pointwise = conv.kernel_size == (1, 1) and conv.stride != (1, 1)
        stays = inputs.device.type == "cpu" and (is_small or is_strided_pointwise)
        inputs = inputs.contiguous(memory_format=torch.contiguous_format if stays else torch.channels_last)
    return functional.conv2d(inputs, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _normalize_unless_folded(norm: nn.BatchNorm2d, inputs: Tensor) -> Tensor:
    return nn.BatchNorm2d.forward(norm, inputs) if norm.training else inputs
