"""Data sets for `DataLoader` that read a whole batch in one go."""

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from ..common.randomness import forked_random
from .collate import RowReader
from .sampler import DomainGroupedBatchSampler, GroupedBatch

AUGMENTATION = 4


class MicroBatch(TypedDict):
    """What the training loader yields."""

    blocks: dict[int, dict[str, Any]]
    domains: list[int]
    """Those of the blocks that train, in the update's order."""
    update: int


class PlainRows(Dataset[Any]):
    """Rows as they are evaluated."""

    def __init__(self, reader: RowReader) -> None:
        self.reader = reader

    def __len__(self) -> int:
        return len(self.reader.dataset)

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self.reader.read_finished(indices)


class TrainingRows(PlainRows):
    """Reads one micro-batch as separately collated blocks, with their domains in a separate entry."""

    def __init__(self, reader: RowReader, seed: int) -> None:
        super().__init__(reader)
        self.seed = seed

    def __getitems__(self, batch: GroupedBatch) -> MicroBatch:  # type: ignore[override]
        size = len(batch) // len(batch.blocks)
        blocks = {}
        for number, block in enumerate(batch.blocks):
            seeds = [
                [self.seed, AUGMENTATION, block.domain, block.trains, block.position + step] for step in range(size)
            ]
            # The user's transform and collator draw from the global generators.
            with forked_random(seed=int(np.random.SeedSequence(seeds[0]).generate_state(1)[0])):
                blocks[block.domain] = dict(self.reader.read(batch[number * size : (number + 1) * size], seeds))
        return {
            "blocks": blocks,
            "domains": [block.domain for block in batch.blocks if block.trains],
            "update": batch.update,
        }


def _already_collated(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    import cv2

    cv2.setNumThreads(0)  # the workers already fill the cores


def make_loader(
    rows: PlainRows, batch_sampler: Iterable[list[int]], args: TrainingArguments, *, persistent: bool = False
) -> DataLoader[Any]:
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


def training_loader(reader: RowReader, sampler: DomainGroupedBatchSampler, args: TrainingArguments) -> DataLoader[Any]:
    loader = make_loader(
        TrainingRows(reader, sampler.seed), sampler, args, persistent=args.dataloader_persistent_workers
    )
    loader.generator = torch.Generator()  # or each epoch would draw from the stream that dropout uses
    return loader


def chunks(rows: Sequence[int] | np.ndarray, size: int) -> list[list[int]]:
    return [np.asarray(rows[start : start + size]).tolist() for start in range(0, len(rows), size)]
