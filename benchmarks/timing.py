"""Interleaved timing: contenders take turns, so that a drift of the machine hits them all alike."""

import statistics
import threading
import time
from collections.abc import Callable

import torch

Contender = Callable[[Callable[[], None]], None]
"""Works without end, and calls its argument after each unit of work."""


class _Stop(BaseException):
    pass


class _Turns:
    """Runs a contender in a thread of its own, one unit at a time, since `Trainer.train` cannot be stepped."""

    def __init__(self, contender: Contender) -> None:
        self._go, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self._stopping, self._error = False, None
        self._thread = threading.Thread(target=self._run, args=(contender,), daemon=True)
        self._thread.start()

    def _run(self, contender: Contender) -> None:
        self._go.acquire()
        try:
            contender(self._pause)
        except _Stop:
            pass
        except Exception as error:
            self._error = error
            self._done.release()

    def _pause(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._done.release()
        self._go.acquire()
        if self._stopping:
            raise _Stop

    def take(self) -> float:
        started = time.perf_counter()
        self._go.release()
        self._done.acquire()
        if self._error:
            raise self._error
        return time.perf_counter() - started

    def stop(self) -> None:
        self._stopping = True
        self._go.release()
        self._thread.join()


def interleave(contenders: dict[str, Contender], rounds: int, warm_up: int = 1) -> dict[str, list[float]]:
    turns = {name: _Turns(contender) for name, contender in contenders.items()}
    seconds = {name: [] for name in turns}
    for number in range(warm_up + rounds):
        for name in list(turns)[:: 1 if number % 2 else -1]:
            seconds[name].append(turns[name].take())
    for turn in turns.values():
        turn.stop()
    return {name: values[warm_up:] for name, values in seconds.items()}


def report(title: str, seconds: dict[str, list[float]], ratios: list[tuple[str, str]]) -> None:
    print(f"\n{title}: median seconds (lowest to highest)")
    for name, values in seconds.items():
        print(f"  {name:<28}{statistics.median(values):8.3f}  ({min(values):.3f} to {max(values):.3f})")
    for top, bottom in ratios:
        per_round = [a / b for a, b in zip(seconds[top], seconds[bottom], strict=True)]
        print(
            f"  {top} / {bottom}: {statistics.median(per_round):.2f}  ({min(per_round):.2f} to {max(per_round):.2f})",
            flush=True,
        )
