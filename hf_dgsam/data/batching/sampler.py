"""Batches that hold one equal block of rows per domain."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np
from torch.utils.data import Sampler

from ...errors import UsageError, first_few, require
from ..tables.columns import group_rows

# Separate random streams. Rows for comparison have their own, so that loading them changes no training row.
ORDER, TRAINING, COMPARISON = 1, 2, 3
BLOCKS_PER_SORTED_RUN = 8


class Block(NamedTuple):
    domain: int
    trains: bool
    position: int
    """Where its rows start in the domain's endless stream of rows."""
    size: int


class GroupedBatch(list[int]):
    """Row indices, one block after another."""

    update: int
    blocks: list[Block]


def epoch_length(rows: int, rows_per_update: int) -> int:
    """An epoch is the number of updates that train on as many rows as the data set has."""
    return math.ceil(rows / rows_per_update)


class DomainGroupedBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold `per_domain_batch_size` rows of each domain, in a random domain order.

    Within a domain, rows are drawn without replacement and reshuffled when they run out. Batches depend only on
    the seed, the update and the rank. Call `set_epoch` before each epoch, as with a `DistributedSampler`.

    Args:
        domains: Each row's domain.
        per_domain_batch_size: The rows of each domain in a batch.
        seed: It decides the order of domains and of rows.
        rank: This process, of `world_size`. Ranks get the same domains, and different rows.
        gradient_accumulation_steps: The batches in one update, which share their domains.
        domains_per_step: Draw this many domains for each update, instead of all.
        labels: Each row's class. If given, every class of a domain is drawn equally often.
        intervals: Train one domain at a time, in turn, for this many updates; or `[from_update, length]` pairs.
        load_other_domains: With `intervals`, follow the active domain's block with those of the others.
        intervals_start: The update from which `intervals` count. Before it, the domains train together.
        full_batches: With `intervals`, the active domain's block has as many rows as all domains' would together.
        by_length: Sorts row numbers by the rows' length. If given, a block holds rows of similar length.

    Example:
        ```python
        sampler = DomainGroupedBatchSampler(dataset["domain"], per_domain_batch_size=16)
        loader = DataLoader(dataset, batch_sampler=sampler)
        ```
    """

    def __init__(
        self,
        domains: Sequence[object] | np.ndarray,
        per_domain_batch_size: int = 16,
        *,
        domains_per_step: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        gradient_accumulation_steps: int = 1,
        labels: Sequence[object] | np.ndarray | None = None,
        intervals: int | Sequence[Sequence[int]] | None = None,
        load_other_domains: bool = False,
        intervals_start: int = 0,
        by_length: Callable[[np.ndarray], np.ndarray] | None = None,
        full_batches: bool = False,
    ) -> None:
        require(len(domains) > 0, "There are no rows to sample from.")
        require(per_domain_batch_size >= 1, f"per_domain_batch_size must be 1 or more, not {per_domain_batch_size}.")
        require(0 <= rank < world_size, f"rank must lie between 0 and {world_size - 1}, not {rank}.")
        names, ids = np.unique(np.asarray(domains[:]), return_inverse=True)
        self.domains = names.tolist()
        self.domains_per_step = len(names) if domains_per_step is None else domains_per_step
        require(
            1 <= self.domains_per_step <= len(names),
            f"domains_per_step={domains_per_step}, but there are {len(names)} source domains. Choose 1 to "
            f"{len(names)}.",
        )
        self.per_domain_batch_size = per_domain_batch_size
        self.seed = seed
        self.rank, self.world_size = rank, world_size
        self.gradient_accumulation_steps = gradient_accumulation_steps
        self.intervals = None if intervals is None else _checked_intervals(intervals)
        self.load_other_domains, self.intervals_start = load_other_domains, intervals_start
        self.epoch, self._by_length, self._full_batches = 0, by_length, full_batches

        # A pool is a set of rows that is shuffled and dealt out: a domain, or one class of it.
        self._pools = [[rows] for rows in group_rows(ids, len(names))]
        if labels is not None:
            classes = np.asarray(labels[:])
            self._pools = [[rows[classes[rows] == c] for c in np.unique(classes[rows])] for (rows,) in self._pools]
        self.forget_position()
        self._rows_per_visit = per_domain_batch_size * world_size * gradient_accumulation_steps
        trained = self.domains_per_step if self.intervals is None or full_batches else 1
        self.updates_per_epoch = epoch_length(len(ids), trained * self._rows_per_visit)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose batches the next iteration gives.

        Args:
            epoch: Counted from 0.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        return self.updates_per_epoch * self.gradient_accumulation_steps

    def __iter__(self) -> Iterator[list[int]]:
        return islice(self.batches_from(self.epoch * self.updates_per_epoch), len(self))

    def batches_from(self, first_update: int) -> Iterator[GroupedBatch]:
        """This rank's micro-batches from an update on, without end."""
        visits = self._visits_before(first_update)
        for update in count(first_update):
            sizes = {entry: times * self.per_domain_batch_size for entry, times in self._visits_of(update).items()}
            for micro_batch in range(self.gradient_accumulation_steps):
                earlier = micro_batch * self.world_size + self.rank
                blocks = [
                    Block(*entry, visits[entry] * self._rows_per_visit + earlier * size, size)
                    for entry, size in sizes.items()
                ]
                batch = GroupedBatch(self._row(block, step) for block in blocks for step in range(block.size))
                batch.update, batch.blocks = update, blocks
                yield batch
            visits.update(self._visits_of(update))

    def _visits_of(self, update: int) -> dict[tuple[int, bool], int]:
        """The update's `schedule`, where a full batch counts as several visits."""
        is_full = self._full_batches and self.intervals is not None and update >= self.intervals_start
        return {entry: self.domains_per_step if is_full and entry[1] else 1 for entry in self.schedule(update)}

    def schedule(self, update: int) -> list[tuple[int, bool]]:
        """An update's domains, each with whether it trains. The same on every rank."""
        order = np.random.default_rng([self.seed, ORDER, update]).permutation(len(self.domains)).tolist()
        if self.intervals is None or update < self.intervals_start:
            return [(domain, True) for domain in order[: self.domains_per_step]]
        active = self._interval_number(update) % len(self.domains)
        others = [domain for domain in order if domain != active][: self.domains_per_step - 1]
        return [(active, True), *((domain, False) for domain in others if self.load_other_domains)]

    def pooled(self) -> "DomainGroupedBatchSampler":
        """The same rows without intervals, so that every batch mixes the domains."""
        sampler = copy.deepcopy(self)
        sampler.intervals = None
        sampler.forget_position()
        return sampler

    def forget_position(self) -> None:
        self._shuffled: dict[tuple[int, int, int], tuple[int, np.ndarray]] = {}
        self._sorted: dict[tuple[int, int, int], tuple[tuple[int, int], np.ndarray]] = {}
        self._counted: tuple[int, Counter[tuple[int, bool]]] = (0, Counter())

    def require_every_domain_trains(self, updates: int, names: Sequence[str]) -> None:
        if self.intervals is not None and (idle := names[self._interval_number(updates - 1) + 1 :]):
            raise UsageError(
                f"With intervals {self.intervals}, {first_few(idle)} would never train in "
                f"{updates - self.intervals_start} updates. Shorten the intervals in method_kwargs, or train for "
                "longer."
            )

    def _interval_number(self, update: int) -> int:
        number, update = 0, update - self.intervals_start
        for (start, length), (end, _) in pairwise([*(self.intervals or []), [update + 1, 1]]):
            number += max(0, math.ceil((min(end, update + 1) - start) / length))
        return number - 1

    def _visits_before(self, update: int) -> Counter[tuple[int, bool]]:
        known, visits = self._counted if self._counted[0] <= update else (0, Counter())
        for earlier in range(known, update):
            visits.update(self._visits_of(earlier))
        self._counted = (update, visits)
        return visits.copy()

    def _row(self, block: Block, step: int) -> int:
        pools = self._pools[block.domain]
        place, pool = divmod(block.position + step, len(pools))
        cycle, index = divmod(place, len(pools[pool]))
        key = (TRAINING if block.trains else COMPARISON, block.domain, pool)
        if key not in self._shuffled or self._shuffled[key][0] != cycle:
            self._shuffled[key] = (cycle, np.random.default_rng([self.seed, *key, cycle]).permutation(pools[pool]))
        rows = self._shuffled[key][1]
        if self._by_length is None:
            return int(rows[index])
        # Each domain starts at another length. Runs of rows rise and fall by turns, so that no block has both ends.
        size = self.per_domain_batch_size
        run, index = divmod((index + 3 * size * block.domain) % len(rows), span := BLOCKS_PER_SORTED_RUN * size)
        if key not in self._sorted or self._sorted[key][0] != (cycle, run):
            self._sorted[key] = ((cycle, run), self._by_length(rows[run * span : (run + 1) * span])[:: (-1) ** run])
        return int(self._sorted[key][1][index])


def _checked_intervals(intervals: int | Sequence[Sequence[int]]) -> list[list[int]]:
    pairs: Sequence[Sequence[int]] = [[0, intervals]] if isinstance(intervals, int) else intervals
    require(
        isinstance(pairs, list | tuple)
        and pairs
        and all(isinstance(p, list | tuple) and len(p) == 2 and all(type(n) is int for n in p) for p in pairs)
        and pairs[0][0] == 0
        and all(length >= 1 for _, length in pairs)
        and all(earlier[0] < later[0] for earlier, later in pairwise(pairs)),
        "intervals must be a number of updates above 0, or [from_update, length] pairs that start at update 0 and "
        f"rise, such as [[0, 100], [1000, 200]]; not {intervals!r}.",
    )
    return [list(pair) for pair in pairs]
