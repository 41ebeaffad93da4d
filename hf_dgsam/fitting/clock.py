"""A fit's time limit, and its progress."""

import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from tqdm.auto import tqdm

from ..common.formatting import duration
from ..errors import UsageError

RUN_TOGETHER = re.compile(r"[\d.]\s+[\d.]|[\d.],|-.*[a-zA-Z]|_")
"""pandas would read `1 30m` and `1,30m` as 130 minutes, and `1h-30m` in its own way."""
LONGEST = timedelta(days=365).total_seconds()
DOWNLOAD_SHARE, LONGEST_LOAD = 0.05, 10
"""The most that one model's download counts for: a share of the limit or, if that is more, seconds."""
GRACE_SHARE = 0.06
"""Of the limit, by how much it may be passed for the sake of a true estimate or a better model."""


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
    def __init__(
        self, limit: float, started: float | None, quiet: bool, now: Callable[[], float] = time.monotonic
    ) -> None:
        """`limit` may be infinite. `started` is a reading of `now`."""
        self.limit, self.grace, self._quiet = limit, GRACE_SHARE * limit, quiet
        self._now, self._started = now, started or now()
        self._bar = tqdm(total=limit, bar_format="{desc} |{bar:20}|", leave=False, disable=quiet or None)
        self._activity = ""

    @property
    def spent(self) -> float:
        return self._now() - self._started

    @property
    def left(self) -> float:
        return self.limit - self.spent

    def charge(self, seconds: float) -> None:
        self._started -= seconds

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """A slow network must not cost the model its time."""
        end = self.spent + max(DOWNLOAD_SHARE * self.limit, LONGEST_LOAD)
        try:
            yield
        finally:
            self.charge(min(0.0, end - self.spent))

    def _reading(self) -> str:
        return f"{duration(self.left)} left" if self.limit < math.inf else duration(self.spent)

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(f"[{self._reading()}] {text}")
            sys.stdout.flush()

    def show(self, activity: str | None = None) -> None:
        """Move the bar, which only a terminal shows."""
        self._activity = activity or self._activity
        self._bar.n = min(self.limit, self.spent)
        self._bar.set_description_str(f"{self._reading()}: {self._activity}")

    def close(self) -> None:
        self._bar.close()
