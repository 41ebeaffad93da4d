"""Peak memory of one contender, in a fresh process."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from .contenders import Workload
from .timing import interleave


def _peak(workload: Workload, name: str) -> float:
    after_imports = psutil.Process().memory_info().rss
    # The second update is the first that has the optimizer's state beside the activations.
    interleave({name: workload.domainbed_erm if name == "domainbed_erm" else workload.ours(name)}, rounds=1)
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - after_imports) / 2**20


def peak_mebibytes(workload: Workload, name: str) -> float:
    """Allocated on the GPU or, on Linux without one, resident beyond what the imports take."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_peak, workload, name).result()
