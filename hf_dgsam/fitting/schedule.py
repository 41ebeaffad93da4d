"""A fit's time: its limit, and its division among the runs. It is given a function that makes runs, and knows no model.

A recipe gets a run for each fold and one on all sites, of equal length. So the folds speak for the delivered model.
"""

import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from tqdm.auto import tqdm

from ..common.files import read_json, write_json
from ..common.formatting import duration
from ..common.types import Fields
from ..errors import UsageError
from ..metrics.summaries import Scores
from ..reports.estimate import COMPARABLE_LENGTH, lead_over, make_estimate
from ..reports.store import WORK_FOLDER
from .problem import Fold, Predicted

RUN_TOGETHER = re.compile(r"[\d.]\s+[\d.]|[\d.],|-.*[a-zA-Z]|_")
"""pandas would read `1 30m` and `1,30m` as 130 minutes, and `1h-30m` in its own way."""
LONGEST = timedelta(days=365).total_seconds()
DOWNLOAD_SHARE, LONGEST_LOAD = 0.05, 10
"""The most that one model's download counts for: a share of the limit or, if that is more, seconds."""
GRACE_SHARE = 0.06
"""Of the limit, by how much it may be passed for the sake of a true estimate or a better model."""
STATE_VERSION = 2
STATE_FILE = Path(WORK_FOLDER, "state.json")
FEWEST_UPDATES, AMPLE_UPDATES = 100, 750
"""Of a run that has learnt something, and of one beyond which time is better spent on more folds or a larger model."""
FAR_BEHIND = 3
"""Times the noise."""
LONGEST_FINAL = 1.25
"""Times the folds' length."""

Outcome = Literal["finished", "behind", "slowed"]
Round = list[Fold | None]
"""Runs that go side by side. None is the one on all sites."""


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


@dataclass
class Plan:
    size: int
    """The recipe's place among those of growing cost."""
    folds: int
    """0 if there is no time for an estimate."""
    updates: int
    scored: int
    """Of each left-out site's rows."""
    seconds_for_an_estimate: float


@dataclass
class State:
    """What a fit remembers between calls, beside its finished runs."""

    data: str
    request: str
    """A digest of the settings. With others, or another limit, the time starts anew, though equal runs are reused."""
    time_limit: float | None = None
    seconds: float = 0.0
    probed: int = 0
    """Of each site's rows, in the sample on which probes are compared."""
    plan: Plan | None = None
    format_version: int = STATE_VERSION

    def save(self, output_dir: Path) -> None:
        write_json(output_dir / STATE_FILE, asdict(self))

    @classmethod
    def read(cls, output_dir: Path) -> "State | None":
        """Format 1 planned another kind of search, so only its data counts."""
        if not (path := output_dir / STATE_FILE).is_file():
            return None
        stored = read_json(
            path, "Add --overwrite_output_dir to start the fit again.", ("data", "request"), STATE_VERSION
        )
        if stored["format_version"] == 1:
            return cls(stored["data"], stored["request"], format_version=1)
        stored["plan"] = stored["plan"] and Plan(**stored["plan"])
        return cls(**stored)


class Costs(NamedTuple):
    """Seconds for an update, and for all the rest of a fold's run and of the final one."""

    update: float
    fold: float
    final: float

    def of(self, rounds: Sequence[Round], updates: float) -> float:
        return sum(self.fold for each in rounds if each != [None]) + self.final + len(rounds) * updates * self.update

    def updates_within(self, seconds: float, rounds: Sequence[Round]) -> float:
        return (seconds - self.of(rounds, 0)) / (max(1, len(rounds)) * self.update)


@dataclass
class Contender:
    name: str
    fields: Fields
    costs: Costs
    rows_per_second: float = 0.0
    scores: Scores = field(default_factory=dict)
    """At the sites that have been left out so far, as are the next three."""
    predicted: Predicted = field(default_factory=dict)
    adapted: dict[str, tuple[str, float | None]] = field(default_factory=dict)
    """What `adapt` without labels did, and the score after it."""
    predicted_if_adapted: Predicted = field(default_factory=dict)
    splits: list[Fields] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)
    """Like `splits`, of each run."""
    seconds: float = 0.0

    @property
    def is_probe(self) -> bool:
        return self.fields.get("trainable") == "none"

    def merits(self, metric: str) -> dict[str, float]:
        """A site may or may not be adapted to, so a model that can be counts midway between its two scores."""
        after = {site: score for site, (_, score) in self.adapted.items() if score is not None}
        return {site: (own[metric] + after.get(site, own[metric])) / 2 for site, own in self.scores.items()}

    def lead_over(self, other: "Contender", metric: str) -> tuple[float, float]:
        """And its noise."""
        own = make_estimate(self.scores, metric, left_out=False) | {"domains": self.merits(metric)}
        return lead_over(own, other.merits(metric))


Advance = Callable[[Contender, Round, float], None]
"""Makes a round's runs, which train for at most so many seconds. It adds their outcome, and corrects the costs."""


def in_rounds(folds: Sequence[Fold], workers: int) -> list[Round]:
    runs: Round = [*folds, None]
    return [runs[start : start + workers] for start in range(0, len(runs), workers)]


def choose_fold_count(counts: range, length_with: Callable[[int], float], full_length: int) -> int:
    """The most folds that leave runs ample length, or else the fewest. 0 if even those would be too short."""
    if ample := [count for count in counts if length_with(count) >= min(AMPLE_UPDATES, full_length)]:
        return ample[-1]
    best = max(counts, key=lambda count: (round(length_with(count)), count))  # on many devices, more may cost nothing
    return best if length_with(best) >= min(FEWEST_UPDATES, full_length) else 0


def run_rounds(
    contender: Contender,
    rounds: list[Round],
    clock: Clock,
    advance: Advance,
    has_finished: Callable[[Contender, Round], bool],
    rival: Contender | None,
    metric: str,
) -> Outcome:
    """Make all the runs but a last one on all sites alone, each in an equal share of the time."""
    for number, runs in enumerate(each for each in rounds if each != [None]):
        updates = contender.costs.updates_within(clock.left, rounds[number:])
        if contender.updates:
            if rival is not None and (found := rival.lead_over(contender, metric))[0] > FAR_BEHIND * found[1] > 0:
                return "behind"
            to_come = [updates] * sum(each is not None for later in rounds[number:] for each in later)
            are_too_short = updates * COMPARABLE_LENGTH < fmean([*contender.updates, *to_come])
            if are_too_short and not has_finished(contender, runs):
                return "slowed"
        advance(contender, runs, max(updates, 1) * contender.costs.update)
    return "finished"


def final_length(contender: Contender, clock: Clock, most: int) -> tuple[int, float]:
    """The most updates of the run on all sites, and its seconds of training. To equal the folds, it may end late."""
    costs = contender.costs
    seconds = max(clock.left - costs.final, costs.update)
    if not contender.updates:
        return most, seconds
    folds = fmean(contender.updates)
    return min(most, round(LONGEST_FINAL * folds)), max(seconds, min(folds * costs.update, seconds + clock.grace))
