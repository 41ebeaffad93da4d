"""A fit's time limit, and its progress."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from tqdm.auto import tqdm

from ...common.formatting import duration
from ...errors import UsageError

RUN_TOGETHER = re.compile(r"[\d.]\s+[\d.]|[\d.],|-.*[a-zA-Z]|_")
"""pandas would read `1 30m` and `1,30m` as 130 minutes, and `1h-30m` in its own way."""
LONGEST = timedelta(days=365).total_seconds()
DOWNLOAD_SHARE = 0.05
"""Of the limit, the most that one model's download counts for."""


class OutOfTime(Exception):
    """A run was stopped, since it would have ended too late."""


def parse_time_limit(limit: str | float | timedelta) -> float:
    """In seconds, which is also what a bare number means."""
    import pandas

    written = str(limit.total_seconds() if isinstance(limit, timedelta) else limit).lower()
    for read in (float, lambda text: pandas.Timedelta(text).total_seconds()):
        with suppress(ValueError, OverflowError):
            if not RUN_TOGETHER.search(written) and 0 < (seconds := read(written)) <= LONGEST:
                return seconds
    raise UsageError(f"time_limit cannot be {limit!r}. Give a time above 0 and up to a year: 90s, 30m, 1.5h or 1h30m.")


class Clock:
    def __init__(self, limit: float, started: float | None, quiet: bool) -> None:
        """`started` is a reading of `time.monotonic`."""
        self.limit, self._started, self._quiet = limit, started or time.monotonic(), quiet
        self._bar = tqdm(total=limit, bar_format="{desc} |{bar:20}|", leave=False, disable=quiet or None)
        self._activity = ""

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.limit - self.spent

    def charge(self, seconds: float) -> None:
        self._started -= seconds

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """A slow network must not cost the model its time."""
        end = self.spent + DOWNLOAD_SHARE * self.limit
        try:
            yield
        finally:
            self.charge(min(0.0, end - self.spent))

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(f"[{duration(self.left)} left] {text}")
            sys.stdout.flush()

    def show(self, activity: str | None = None) -> None:
        """Move the bar, which only a terminal shows."""
        self._activity = activity or self._activity
        self._bar.n = min(self.limit, self.spent)
        self._bar.set_description_str(f"{duration(self.left)} left: {self._activity}")

    def close(self) -> None:
        self._bar.close()
