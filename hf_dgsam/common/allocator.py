"""Keeping freed memory in the process while a CPU trains."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's numbers for the settings of `mallopt`
TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3
MIB = 2**20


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
