"""Preparing the next batches in threads while the model works. Decoding and augmenting release the GIL."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import TrainingArguments

from .collate import RowReader

MAX_THREADS = 8
"""Beyond this, the threads' Python takes too much of the GIL from the one that feeds the device."""


def free_cores(device: torch.device) -> int:
    """This process's cores, less those that the model needs."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    busy = torch.get_num_threads() if device.type == "cpu" else 1
    return cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - busy


class BlockThreads:
    """Reads blocks of rows in the background, into pinned memory if they are bound for a GPU."""

    def __init__(self, reader: RowReader, args: TrainingArguments) -> None:
        is_shared = reader.encoder is not None and reader.encoder.shares_threads
        self.count = min(MAX_THREADS, max(1, free_cores(args.device))) if is_shared else 1
        self._reader = reader.for_another_thread()
        self._pins = args.dataloader_pin_memory and args.device.type == "cuda"
        choose_device = partial(torch.cuda.set_device, args.device) if self._pins else None
        self._pool = ThreadPoolExecutor(self.count, "hf_dgsam-loader", choose_device)

    def submit(self, rows: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Future[dict[str, Any]]:
        return self._pool.submit(self._read, rows, seeds)

    def _read(self, rows: Sequence[int], seeds: Sequence[Sequence[int]] | None) -> dict[str, Any]:
        block = dict(self._reader.read(rows, seeds))
        return recursively_apply(torch.Tensor.pin_memory, block) if self._pins else block

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def read_ahead(
    reader: RowReader, batches: Sequence[Sequence[int]], args: TrainingArguments
) -> Iterator[dict[str, Any]]:
    """The batches in order, each read while those before it are in use."""
    with closing(BlockThreads(reader, args)) as threads:
        waiting: deque[Future[dict[str, Any]]] = deque()
        for rows in batches:
            waiting.append(threads.submit(rows))
            if len(waiting) > threads.count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
