"""Loaders that read a whole batch in one go, and ahead in threads, since decoding and augmenting release the GIL."""

import copy
import math
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import dropwhile, islice
from typing import TypedDict, TypeVar

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from ...common.randomness import forked_random
from ...common.types import Inputs
from .collate import RowReader
from .sampler import DomainGroupedBatchSampler, GroupedBatch

AUGMENTATION = 4
"""The number of its random stream, beside the sampler's."""
MAX_THREADS = 8
"""Beyond this, the threads' Python takes too much of the GIL from the one that feeds the device."""

T = TypeVar("T")


class MicroBatch(TypedDict):
    """What the training loader yields."""

    blocks: dict[int, Inputs]
    domains: list[int]
    """Those of the blocks that train, in the update's order."""
    update: int


class PlainRows(Dataset[object]):
    """Rows as they are evaluated. Unless it `finishes` them, their pixels are still 8-bit."""

    def __init__(self, reader: RowReader, finishes: bool = True) -> None:
        self.reader, self._finishes = reader, finishes

    def __len__(self) -> int:
        return len(self.reader.dataset)

    def __getitems__(self, indices: Sequence[int]) -> Inputs:
        return self.reader.read_finished(indices) if self._finishes else self.reader.read(indices)


class TrainingRows(PlainRows):
    """Reads one micro-batch as separately collated blocks, with their domains in a separate entry."""

    def __init__(self, reader: RowReader, seed: int) -> None:
        super().__init__(reader)
        self.seed = seed

    def __getitems__(self, batch: GroupedBatch) -> MicroBatch:  # type: ignore[override]
        return {
            "blocks": dict(zip((block.domain for block in batch.blocks), self._read_blocks(batch), strict=True)),
            "domains": [block.domain for block in batch.blocks if block.trains],
            "update": batch.update,
        }

    def _read_blocks(self, batch: GroupedBatch) -> list[Inputs]:
        blocks: list[Inputs] = []
        for rows, seeds in self._rows_and_seeds(batch):
            # The user's transform and collator draw from the global generators.
            with forked_random(seed=int(np.random.SeedSequence(seeds[0]).generate_state(1)[0])):
                blocks.append(dict(self.reader.read(rows, seeds)))
        return blocks

    def _rows_and_seeds(self, batch: GroupedBatch) -> Iterator[tuple[list[int], list[list[int]]]]:
        rows = iter(batch)
        for domain, trains, position, size in batch.blocks:
            seeds = [[self.seed, AUGMENTATION, domain, trains, position + step] for step in range(size)]
            yield list(islice(rows, size)), seeds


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

    def submit(self, rows: Sequence[int], seeds: Sequence[Sequence[int]] | None = None) -> Future[Inputs]:
        return self._pool.submit(self._read, rows, seeds)

    def _read(self, rows: Sequence[int], seeds: Sequence[Sequence[int]] | None) -> Inputs:
        block = dict(self._reader.read(rows, seeds))
        return recursively_apply(torch.Tensor.pin_memory, block) if self._pins else block

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class PrefetchedRows(TrainingRows):
    """Knows from the sampler which micro-batches come next, across epochs too, and has threads read them early."""

    def __init__(self, reader: RowReader, sampler: DomainGroupedBatchSampler, args: TrainingArguments) -> None:
        super().__init__(reader, sampler.seed)
        self._sampler, self._args = copy.copy(sampler), args
        self._sampler.forget_position()
        self._threads: BlockThreads | None = None
        self._upcoming: Iterator[GroupedBatch] = iter(())
        self._waiting: deque[tuple[GroupedBatch, list[Future[Inputs]]]] = deque()

    def _read_blocks(self, batch: GroupedBatch) -> list[Inputs]:
        def is_another(other: GroupedBatch) -> bool:
            return (other.update, other.blocks) != (batch.update, batch.blocks)

        if self._threads is None or is_another(self._waiting[0][0]):  # the start of a run, or a jump
            self.close()
            self._threads = BlockThreads(self.reader, self._args)
            self._upcoming = dropwhile(is_another, self._sampler.batches_from(batch.update))
        ahead = self._sampler.gradient_accumulation_steps + math.ceil(self._threads.count / len(batch.blocks))
        while len(self._waiting) <= ahead:
            upcoming = next(self._upcoming)
            self._waiting.append((upcoming, [self._threads.submit(*each) for each in self._rows_and_seeds(upcoming)]))
        return [future.result() for future in self._waiting.popleft()[1]]

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
        self._threads = None
        self._waiting.clear()


def _already_collated(batch: T) -> T:
    return batch


def _start_worker(_: int) -> None:
    import cv2

    cv2.setNumThreads(0)  # the workers already fill the cores


def make_loader(
    rows: PlainRows, batch_sampler: Iterable[list[int]], args: TrainingArguments, *, persistent: bool = False
) -> DataLoader[object]:
    workers = args.dataloader_num_workers
    return DataLoader(
        rows,
        batch_sampler=batch_sampler,
        collate_fn=_already_collated,
        num_workers=workers,
        worker_init_fn=_start_worker,
        pin_memory=args.dataloader_pin_memory,
        persistent_workers=persistent and workers > 0,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None) if workers else None,
    )


def _uses_threads(reader: RowReader, args: TrainingArguments) -> bool:
    return args.dataloader_num_workers == 0 and reader.runs_only_our_code


def training_loader(
    reader: RowReader, sampler: DomainGroupedBatchSampler, args: TrainingArguments
) -> DataLoader[object]:
    rows = PrefetchedRows(reader, sampler, args) if _uses_threads(reader, args) else TrainingRows(reader, sampler.seed)
    loader = make_loader(rows, sampler, args, persistent=args.dataloader_persistent_workers)
    loader.generator = torch.Generator()  # or each epoch would draw from the stream that dropout uses
    return loader


def unfinished_batches(reader: RowReader, batches: list[list[int]], args: TrainingArguments) -> Iterator[Inputs]:
    """Rows as they are evaluated, on the CPU and with 8-bit pixels. They are read while earlier ones are in use."""
    if not _uses_threads(reader, args):
        yield from make_loader(PlainRows(reader, finishes=False), batches, args)
        return
    with closing(BlockThreads(reader, args)) as threads:
        waiting: deque[Future[Inputs]] = deque()
        for rows in batches:
            waiting.append(threads.submit(rows))
            if len(waiting) > threads.count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def scoring_batches(reader: RowReader, batches: list[list[int]], args: TrainingArguments) -> Iterator[Inputs]:
    """The model's inputs on the device, to which pixels travel as bytes."""
    for inputs in unfinished_batches(reader, batches, args):
        yield reader.pipeline.finish(to_device(inputs, args))


def to_device(inputs: T, args: TrainingArguments) -> T:
    return send_to_device(inputs, args.device, non_blocking=args.dataloader_pin_memory and args.device.type == "cuda")


def chunks(rows: Sequence[int] | np.ndarray, size: int) -> list[list[int]]:
    return [np.asarray(rows[start : start + size]).tolist() for start in range(0, len(rows), size)]
