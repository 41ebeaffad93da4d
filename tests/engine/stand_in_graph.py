"""What a CUDA graph does, on a CPU: it repeats the recorded operators on the recorded tensors, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, result))
        return result


class StandInGraph:
    replays = 0

    @staticmethod
    def works_on(device):
        return True

    def __init__(self, function):
        function()
        with _Recorder() as self._recorder:
            function()

    @torch.no_grad()
    def replay(self):
        StandInGraph.replays += 1
        for function, args, kwargs, recorded in self._recorder.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and new is not old:
                    old.copy_(new)
