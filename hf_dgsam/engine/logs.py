"""Values that wait on the device for the next log line."""

import torch
from torch import Tensor

from .reduction import Ranks


class RunningLogs:
    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, key: str, value: Tensor | float, *, latest: bool = False) -> None:
        """Add a value to the next log line, which shows the mean since the last one (or only the `latest`)."""
        # A plain number stays on the host, since copying it to the device would wait.
        value = value.detach().float() if isinstance(value, Tensor) else float(value)
        total, count = (0.0, 0) if latest else self._sums.get(key, (0.0, 0))
        self._sums[key] = (value + total, count + 1)

    def take(self) -> dict[str, float]:
        sums, self._sums = dict(sorted(self._sums.items())), {}
        if not sums:
            return {}
        means = [torch.as_tensor(total / count, device=self._device) for total, count in sums.values()]
        return dict(zip(sums, self._ranks.mean(torch.stack(means)).tolist(), strict=True))
