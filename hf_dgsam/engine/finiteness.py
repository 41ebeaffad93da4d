"""Finding out whether an update was finite and, if not, which domain was the cause."""

import torch
from torch import Tensor


class NanTracker:
    """One update's losses and gradient sums in order, each with its domains, to name the first that is not finite."""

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

    def first_bad_domains(self) -> list[int]:
        return next((domains for domains, value in self._values if not value.isfinite()), [])


class Readback:
    """Brings a flag from the device to the host. Where `can_lag`, starting the copy makes nothing wait."""

    @staticmethod
    def can_lag(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, flag: Tensor) -> None:
        self._on_host = flag.to("cpu", non_blocking=flag.is_cuda)
        self._arrival = torch.cuda.current_stream(flag.device).record_event() if flag.is_cuda else None

    def value(self) -> bool:
        if self._arrival is not None:
            self._arrival.synchronize()  # waits for this copy alone, and not for the work queued since
        return bool(self._on_host.numpy())


def can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Fused Adam leaves weights and moments alone if its `found_inf` is set, as it does for a `GradScaler`."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(group.get("fused") for group in optimizer.param_groups)
