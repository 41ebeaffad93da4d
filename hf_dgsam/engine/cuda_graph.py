"""The few CUDA calls that replaying needs. Tests on a CPU put a stand-in in this class's place."""

from collections.abc import Callable

import torch

WARM_UP_RUNS = 3


class CudaGraph:
    """Records the device's work in `function`, which must read and write only tensors that stay where they are."""

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, function: Callable[[], None]) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_RUNS):  # lets libraries choose their kernels and allocate their workspaces
                function()
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # The loader's threads go on pinning memory, which would end a capture in the default mode.
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            function()

    def replay(self) -> None:
        self._graph.replay()
