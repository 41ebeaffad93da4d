"""Contenders take turns, so that a drift of the machine hits all alike. Each has its own process and heap."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil
import torch

from .counts import Counts
from .workload import DEVICE, Workload

WARM_UP_TURNS = 2


class Clock:
    """Lives in a contender's process, and holds it back between its turns."""

    def __init__(self, connection: Connection, updates_per_turn: int) -> None:
        self._connection, self._updates_per_turn = connection, updates_per_turn
        self._memory_at_start = psutil.Process().memory_info().rss
        self._begin_turn()

    def _begin_turn(self) -> None:
        order = self._connection.recv()
        if order == "stop":
            sys.exit()
        self._counts = Counts().__enter__() if order == "count" else None
        self._updates, self._waited, self._began = 0, 0.0, time.perf_counter()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def end_update(self) -> None:
        self._updates += 1
        if self._counts is not None:
            self._counts.__exit__(None, None, None)
            self._connection.send((self._counts.operators, self._counts.reads))
        elif self._updates == self._updates_per_turn:
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - self._began
            self._connection.send((seconds / self._updates, self._waited / seconds, self._peak_bytes() / 2**30))
        else:
            return
        self._begin_turn()

    def _peak_bytes(self) -> int:
        """Allocated on the GPU or, on Linux without one, resident beyond what the imports take."""
        if DEVICE == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - self._memory_at_start


Contender = Callable[[Workload, Clock], None]
"""Trains without end, and tells the clock of each update."""


@dataclass
class Measured:
    seconds: list[float]
    waiting: float
    gibibytes: float
    operators: int | None
    reads: int | None


def _contend(contender: Contender, work: Workload, connection: Connection, updates_per_turn: int) -> None:
    multiprocessing.set_start_method("fork", force=True)  # as for a user's loader on Linux
    if work.threads:
        torch.set_num_threads(work.threads)
    contender(work, Clock(connection, updates_per_turn))


def take_turns(
    entries: dict[str, tuple[Contender, Workload]], rounds: int, updates_per_turn: int
) -> dict[str, Measured]:
    context, pipes, processes = multiprocessing.get_context("forkserver"), {}, []
    context.set_forkserver_preload(["benchmarks.contenders"])
    for name, (contender, work) in entries.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_contend, args=(contender, work, theirs, updates_per_turn)))
        processes[-1].start()
        theirs.close()

    def ask(name: str, order: str) -> tuple:
        pipes[name].send(order)
        return pipes[name].recv()

    try:
        turns = {name: [] for name in entries}
        for number in range(WARM_UP_TURNS + rounds):
            for name in list(entries)[:: 1 if number % 2 else -1]:
                turns[name].append(ask(name, "time"))
                time.sleep(0.2)  # for its loader to come to rest
        measured = {}
        for name, own in turns.items():
            seconds, waiting, memory = zip(*own[WARM_UP_TURNS:], strict=True)
            counts = (None, None) if "compiled" in name else ask(name, "count")  # counting would undo the compiling
            measured[name] = Measured(list(seconds), statistics.median(waiting), memory[-1], *counts)
            pipes[name].send("stop")
        return measured
    finally:
        for process in processes:
            process.join(10)
            process.kill()


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def ratio(top: list[float], bottom: list[float]) -> str:
    """Taken round by round."""
    return spread([a / b for a, b in zip(top, bottom, strict=True)])
