"""Running the frozen blocks at the bottom of a model once for each block of rows, however many passes a rule takes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn


class PrefixCache:
    def __init__(self) -> None:
        self._outputs: dict[tuple[Hashable, int], Any] = {}
        self._rows: Hashable | None = None
        self._calls = 0

    def install(self, blocks: Sequence[nn.Module], stack: ExitStack) -> None:
        for block in blocks:
            if "forward" not in vars(block):
                vars(block)["forward"] = partial(self._forward, block.forward)
                stack.callback(delattr, block, "forward")
        stack.callback(self.clear)

    def clear(self) -> None:
        self._outputs = {}

    @contextmanager
    def on_rows(self, rows: Hashable | None) -> Iterator[None]:
        """`rows` names the inputs of the forward pass inside. With None, nothing is kept or reused."""
        self._rows, self._calls = rows, 0
        try:
            yield
        finally:
            self._rows = None

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._rows is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._calls += 1
        if (key := (self._rows, self._calls)) not in self._outputs:
            output = forward(*args, **kwargs)
            if any(
                isinstance(each, Tensor) and each.requires_grad
                for each in (output if isinstance(output, tuple) else [output])
            ):
                return output  # something that trains does feed it after all
            self._outputs[key] = output
        return recursively_apply(torch.clone, self._outputs[key])  # the next layer may work in place
