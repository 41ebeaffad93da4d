"""Weights that a method trains beside the model's. A checkpoint holds them, and the saved model does not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.types import Json


class OwnWeights:
    """Tensors with an Adam of their own. A callback keeps them, and returns `state_dict` as part of its own."""

    def __init__(self, tensors: Sequence[Tensor] = (), moments: Json | None = None) -> None:
        self.tensors = [each.detach().requires_grad_() for each in tensors]
        self.moments = moments or {}

    def to(self, device: torch.device) -> "OwnWeights":
        """A checkpoint's tensors arrive on the CPU."""
        return OwnWeights([each.to(device) for each in self.tensors], self.moments)

    def step(self, gradients: Sequence[Tensor | None], rate: float, weight_decay: float = 0.0) -> None:
        """`gradients` must be the same on every rank."""
        adam = torch.optim.Adam(self.tensors, lr=rate, weight_decay=weight_decay)
        adam.load_state_dict(adam.state_dict() | {"state": {int(place): each for place, each in self.moments.items()}})
        for tensor, gradient in zip(self.tensors, gradients, strict=True):
            tensor.grad = gradient
        adam.step()
        adam.zero_grad()
        self.moments = {str(place): each for place, each in adam.state_dict()["state"].items()}

    def state_dict(self) -> Json:
        """The constructor's arguments."""
        return {"tensors": [each.detach() for each in self.tensors], "moments": self.moments}
