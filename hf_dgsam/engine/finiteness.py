"""Finding out whether an update was finite and, if not, which domain was the cause."""

import torch
from torch import Tensor


class Witnesses:
    """One update's losses and gradient sums, in the order in which they arose, each with its domains."""

    def __init__(self) -> None:
        self._values: list[tuple[list[int], Tensor]] = []

    def add(self, domains: list[int], value: Tensor) -> None:
        self._values.append((domains, value))

    def one_or_nan(self) -> Tensor | float:
        """NaN if any value is not finite. As a factor on the gradient, it tells the scaler and the other ranks."""
        if not self._values:
            return 1.0
        finite = torch.stack([value.float() for _, value in self._values]).isfinite().all()
        return torch.where(finite, 1.0, torch.nan)

    def first_suspects(self) -> list[int]:
        return next((domains for domains, value in self._values if not value.isfinite()), [])
