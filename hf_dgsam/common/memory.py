"""Memory: keeping what is freed while a CPU trains, and knowing when it has run out."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils.memory import should_reduce_batch_size

OTHER_WORDINGS = ("out of memory", "not enough memory", "CUDNN_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_ALLOC_FAILED")
# glibc's numbers for the settings of `mallopt`
TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3
MIB = 2**20


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA reports it by an error of its own."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and (
        should_reduce_batch_size(error) or any(words in str(error) for words in OTHER_WORDINGS)
    )


@contextmanager
def as_out_of_memory() -> Iterator[None]:
    """On any device, the block raises `torch.OutOfMemoryError`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error) and not isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(str(error)) from error
        raise


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc would hand each pass's activations back to the kernel, which then zeroes them again for the next pass."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting, value in {MMAP_THRESHOLD: 32 * MIB, TRIM_THRESHOLD: 2047 * MIB, TOP_PAD: 64 * MIB}.items():
        libc.mallopt(setting, value)
    try:
        yield
    finally:
        # The values that glibc settles on by itself once it has seen large tensors.
        libc.mallopt(TRIM_THRESHOLD, 64 * MIB)
        libc.mallopt(TOP_PAD, MIB // 8)
