"""A CPU that claims to be a CUDA device, so that the code for GPUs runs in the suite.

Tensors that are moved to it say so, pass that on to their results, and refuse to mix with those on the host or to
become NumPy arrays. Autocast is the CPU's. It has no streams, graphs or CUDA kernels, and says nothing about speed.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
MAY_MIX = {"__getitem__", "__setitem__", "copy_", "_has_compatible_shallow_copy_type", "type_as", "index_put_"}
NORMS = {"layer_norm", "batch_norm"}


def is_on_device(value):
    return isinstance(value, Tensor) and vars(value).get("on_stand_in", False)


def _place(result, on_device):
    for each in tree_leaves(result):
        if isinstance(each, Tensor):
            each.on_stand_in = on_device
    return result


def _device_type(value):
    kind = str(value).partition(":")[0] if isinstance(value, str | torch.device) else None
    return kind if kind in ("cpu", "cuda") else None


class StandInGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        """Of pinned tensors, of moves that did not wait, and of the dtypes that linear layers gave."""
        self.has_room = lambda rows, layer: True
        """Whether a normalisation layer can take a batch."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if name == "__get__" and is_on_device(args[0]) and attribute in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[attribute]
        if name == "__set__":
            _place(args[0] if attribute == "data" else None, is_on_device(args[1]))
            return function(*args)
        if name in ("to", "cpu"):
            return self._move(args[0], args[1:] if name == "to" else [CPU], kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        on_device = any(map(is_on_device, tensors))
        if on_device:
            self._check(name, tensors)
        if kind := _device_type(kwargs.get("device")):
            on_device, kwargs = kind == "cuda", kwargs | {"device": CPU}
        result = function(*args, **kwargs)
        if name == "linear" and on_device:
            self.counts[result.dtype] += 1
        return _place(result, True) if on_device and not (tensors and result is tensors[0]) else result

    def _check(self, name, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name not in MAY_MIX and any(each.ndim and not is_on_device(each) for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name in NORMS and not self.has_room(len(tensors[0]), name):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def _move(self, tensor, args, kwargs):
        given = [*args, *kwargs.values()]
        kinds = [("cuda" if is_on_device(v) else "cpu") if isinstance(v, Tensor) else _device_type(v) for v in given]
        to_device = next((kind == "cuda" for kind in kinds if kind), is_on_device(tensor))
        self.counts["non_blocking"] += bool(to_device and kwargs.get("non_blocking"))
        args, kwargs = tree_map(lambda each: CPU if _device_type(each) else each, (tuple(args), kwargs))
        result = tensor.to(*args, **kwargs)
        return _place(result.clone() if result is tensor and to_device != is_on_device(tensor) else result, to_device)


def _forget_devices():
    AcceleratorState._reset_state(reset_partial_state=True)
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for each in vars(sys.modules[name]).values():
            if hasattr(each, "cache_clear") and any(word in each.__name__ for word in ("cuda", "gpu", "tf32")):
                each.cache_clear()


@contextmanager
def standing_in():
    gpu, start_autocast, generator = StandInGpu(), torch.autocast.__init__, torch.Generator

    def pin(tensor, device=None):
        gpu.counts["pinned"] += 1
        return Tensor.clone(tensor)

    def on_cpu(self, device_type, dtype=None, *args, **kwargs):
        start_autocast(self, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    class Generator(generator):
        def __new__(cls, device="cpu"):
            return generator()

    event = SimpleNamespace(synchronize=lambda: None)
    stream = SimpleNamespace(record_event=lambda: event, is_capturing=lambda: False)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "is_bf16_supported": True}
    answers |= {"get_device_capability": (9, 0), "get_device_name": "stand-in", "is_current_stream_capturing": False}
    answers |= {"current_stream": stream, "device": nullcontext()}
    answers |= dict.fromkeys(("set_device", "synchronize", "empty_cache", "manual_seed_all", "_lazy_init"))
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
        for module in (torch.cuda, torch.cuda.random):
            patch.setattr(module, "get_rng_state", lambda device=None: torch.get_rng_state())
            patch.setattr(module, "set_rng_state", lambda state, device=None: torch.set_rng_state(state))
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: CUDA)
        patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        patch.setattr(torch.accelerator, "set_device_index", lambda index: None)
        patch.setattr(torch.accelerator, "current_stream", lambda device=None: stream)
        patch.setattr(Tensor, "pin_memory", pin)
        patch.setattr(torch.autocast, "__init__", on_cpu)
        patch.setattr(torch, "Generator", Generator)
        _forget_devices()
        try:
            with gpu:
                yield gpu
        finally:
            patch.undo()
            _forget_devices()
