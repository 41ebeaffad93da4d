"""Finding a model's BatchNorm layers, and renewing their statistics."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ..common.compat import BatchNorm
from ..common.types import Inputs

REESTIMATION_BATCHES = 500


def batchnorm_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BatchNorm) and module.running_mean is not None]


def has_pretrained_statistics(model: nn.Module) -> bool:
    return any(layer.running_mean.any() or (layer.running_var != 1).any() for layer in batchnorm_layers(model))


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Evaluation mode inside the block. Afterwards each module has its earlier mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # for modules whose own `train` undoes what their `eval` did
        for module, mode in modes:
            module.training = mode


def synchronize_statistics(layers: list[BatchNorm]) -> None:
    """Give every rank the first rank's statistics, which are the ones that get saved."""
    if _has_ranks():
        for layer in layers:
            for buffer in layer.buffers(recurse=False):
                torch.distributed.broadcast(buffer, src=0)


def reestimate_statistics(
    model: nn.Module, layers: list[BatchNorm], forward: Callable[[Inputs], object], batches: Iterable[Inputs]
) -> None:
    """Replace the layers' statistics with a plain mean over `batches`."""
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    with evaluation_mode(model), torch.no_grad():
        try:
            for layer in layers:
                layer.reset_running_stats()
                layer.momentum, layer.training = None, True
            for batch in islice(batches, REESTIMATION_BATCHES):
                forward(batch)
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.momentum = momentum
    synchronize_statistics(layers)


def pool_statistics(
    model: nn.Module, layers: list[BatchNorm], forward: Callable[[Inputs], object], batches: Iterable[Inputs]
) -> None:
    """Replace the layers' statistics with those of all `batches` together, on all ranks.

    Unlike a mean over batches, the variance then has the differences between domains that no batch shared.
    """
    sums = {layer: layer.get_buffer("running_mean").new_zeros(4, layer.num_features) for layer in layers}

    def add(layer: BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(by_channel(inputs[0]), dim=(0, 2), correction=0)
        sums[layer] += torch.stack([torch.ones_like(mean), mean, mean.square(), variance])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(add))
        reestimate_statistics(model, layers, forward, batches)
    for layer, own in sums.items():
        if _has_ranks():
            torch.distributed.all_reduce(own)
        if own[0, 0]:  # else the layer never ran
            _, mean, square, variance = own / own[0]
            layer.get_buffer("running_mean").copy_(mean)
            layer.get_buffer("running_var").copy_(variance + (square - mean.square()).clamp(min=0))


def by_channel(inputs: Tensor) -> Tensor:
    """A BatchNorm's input as [rows, channels, places], in float32 or better."""
    return inputs.reshape(*inputs.shape[:2], -1).to(torch.promote_types(inputs.dtype, torch.float32))


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
