"""The host's work in an update, counted. On an accelerator, this is what keeps the device waiting."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

READING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "allclose"}


class _Reads(TorchFunctionMode):
    """Reads that are no operator on a CPU."""

    def __init__(self, counts: "Counts") -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self._counts.reads += function in (torch.Tensor.tolist, torch.Tensor.cpu)
        return function(*args, **(kwargs or {}))


class Counts(TorchDispatchMode):
    """Counts operator calls, and reads of a tensor's value, in this thread and in its backward passes."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = self.reads = 0
        self._other_reads = _Reads(self)

    def __enter__(self) -> "Counts":
        self._other_reads.__enter__()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._other_reads.__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operators += 1
        self.reads += function.overloadpacket.__name__ in READING_OPERATORS
        return function(*args, **(kwargs or {}))
