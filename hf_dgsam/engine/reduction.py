"""Averaging tensors over the ranks."""

from collections.abc import Sequence

import torch
from accelerate import Accelerator
from torch import Tensor

from ..common.compat import foreach_copy_


class Ranks:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.count: int = accelerator.num_processes

    def mean(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor.detach()
        return self._accelerator.reduce(tensor.detach(), "sum") / self.count

    def average_in_place(self, tensors: list[Tensor]) -> None:
        if self.count > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).div_(self.count)
            torch.distributed.all_reduce(flat)
            pieces = flat.split([tensor.numel() for tensor in tensors])
            foreach_copy_(tensors, [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)])

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """A parameter keeps no gradient only if no rank has one for it."""
        if self.count == 1:
            return
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        used = torch.ones(len(parameters), device=self._accelerator.device)
        if unused := [place for place, parameter in enumerate(parameters) if parameter.grad is None]:
            used[unused] = 0
        self.average_in_place([*gradients, used])
        for place, share in zip(unused, used[unused].tolist() if unused else [], strict=True):
            parameters[place].grad = gradients[place] if share else None
