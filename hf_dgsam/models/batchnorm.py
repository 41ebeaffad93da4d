from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn

from ..common.compat import BatchNorm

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


def synchronize_statistics(layers: list[Any]) -> None:
    """Give every rank the first rank's statistics, which are the ones that get saved."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for layer in layers:
            for buffer in layer.buffers(recurse=False):
                torch.distributed.broadcast(buffer, src=0)


def reestimate_statistics(
    model: nn.Module, layers: list[Any], forward: Callable[[Any], object], batches: Iterable[Any]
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
