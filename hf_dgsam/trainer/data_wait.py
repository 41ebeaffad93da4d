"""How much of the training time went into waiting for data."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

HIGH_FRACTION = 0.2
SHORTEST_RUN_SECONDS = 30
"""In a shorter run, starting the loader would be mistaken for a slow one."""


class DataWait:
    """Evaluating and saving count neither as waiting nor as working."""

    def __init__(self) -> None:
        self._waiting = self._working = self._work_began = 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._work_began = time.perf_counter()
        self._waiting += self._work_began - began

    def end_update(self) -> None:
        self._working += time.perf_counter() - self._work_began

    @property
    def fraction(self) -> float:
        return self._waiting / (self._waiting + self._working) if self._working else 0.0

    def advise(self, workers: int) -> None:
        if self.fraction > HIGH_FRACTION and self._waiting + self._working > SHORTEST_RUN_SECONDS:
            more = (
                "Raise dataloader_num_workers" if workers else "Set dataloader_num_workers to the number of free cores"
            )
            logger.warning(
                "%.0f%% of the training time went into waiting for data. %s, store smaller images on a local disk, "
                "or turn random_color off.",
                100 * self.fraction,
                more,
            )
