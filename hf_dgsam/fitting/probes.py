"""A linear probe as a contender. Its features are computed once, and serve every fold and the delivered model."""

import time

import numpy as np
import torch
from torch.nn import functional

from ..common.memory import keeping_freed_memory
from ..common.types import Fields
from ..data.batching.collate import RowReader
from ..data.tables.columns import read_domains
from ..trainer.features import extract_features, feature_cache
from ..trainer.head_init import linear_probe, weighted_examples
from .calibration import scores_of
from .devices import Pace, build_trainer, time_scoring, with_fallbacks
from .problem import Problem
from .schedule import LONGEST_LOAD, Clock, Contender, Costs

PENALTIES = (0.01, 1.0)
"""The range of the penalty, which is the number of features over that of rows."""
STEP_SECONDS, MOST_PER_STEP = 5, 8192
"""Features are saved, and the clock is read, after each step. A long one has more texts of like length to batch."""
FINISHING_SECONDS = 3
"""For the baseline, the files and the exit."""
SHORT_LIMIT = 60
"""Below it, even the folds of a probe and of the baseline take a good part of the time."""


class Probe:
    def __init__(self, name: str, fields: Fields, problem: Problem, clock: Clock) -> None:
        self._name, self._fields, self._problem, self._clock = name, dict(fields), problem, clock
        self._rows: list[int] = []
        self._features: list[torch.Tensor] = []
        self._solving = 0.0
        """Seconds for a row, in all folds together."""
        self.per_site = 0
        self.pace = with_fallbacks(self._load, self._fields)

    def _load(self, fields: Fields) -> Pace:
        with self._clock.downloading():
            started, self._trainer = time.monotonic(), build_trainer(fields, self._problem)
        return Pace(min(time.monotonic() - started, LONGEST_LOAD), 0, *time_scoring(self._trainer, self._problem))

    def final_seconds(self, per_site: int, held_out: int | None = None) -> float:
        """To deliver the probe of a sample whose features are at hand, after scoring its folds if it has grown."""
        rows = self._problem.rows(per_site)
        held_out = sum(self._problem.held_out.values()) if held_out is None else held_out
        per_row = 2 * self.pace.read + 1.5 * self._solving  # the baseline reads the rows too
        return FINISHING_SECONDS + 2 * self.pace.start + rows * per_row + held_out * (self.pace.row + self.pace.read)

    def grow(self, per_site: int, by_the_clock: bool = False) -> None:
        """Extend the sample to so many rows of each site or, `by_the_clock`, while it could still be delivered."""
        problem, clock, run = self._problem, self._clock, self._trainer.setup
        cache = feature_cache(run)
        while self.per_site < per_site:
            seconds = min(STEP_SECONDS, clock.limit / 30) if by_the_clock else STEP_SECONDS
            step = min(MOST_PER_STEP, seconds / self.pace.row)
            end = min(per_site, max(self.per_site + 1, problem.sample_of(len(self._rows) + step)))
            rows = problem.sample(self.per_site, end)
            if by_the_clock and len(rows) * self.pace.row + self.final_seconds(end) > clock.left:
                return
            clock.show(f"features for {self._name}, {problem.rows(end):,} rows")
            reader = RowReader(problem.dataset.select(rows, keep_in_memory=True), run.pipeline)
            with self._trainer.accelerator.autocast(), keeping_freed_memory():
                self._features.append(extract_features(run, reader, cache)[0])
            self._rows, self.per_site = self._rows + rows, end

    def contender(self) -> Contender:
        """With its scores at left-out sites, on the sample as it is."""
        problem, started, run = self._problem, time.monotonic(), self._trainer.setup
        features, places = torch.cat(self._features), np.zeros(len(problem.dataset), int)
        places[self._rows], sites = np.arange(len(self._rows)), read_domains(problem.dataset, "domain").ids
        penalty = float(f"{np.clip(features.shape[1] / len(features), *PENALTIES):.2g}")
        found = Contender(self._name, {"probe_penalty": penalty} | self._fields, Costs(0, 0, 0), 1 / self.pace.row)
        for fold in problem.folds(problem.fold_counts[0 if self._clock.limit < SHORT_LIMIT else -1]):
            found.splits.append(problem.split_fields(fold, self.per_site, self.per_site))
            trained, scored = problem.split(found.splits[-1])
            labels = torch.from_numpy(np.asarray(problem.labels)[trained]).float().squeeze(1)
            examples = weighted_examples(run, features[places[trained]], labels, sites[trained])
            weights_and_bias = linear_probe(run, examples).fit(found.fields["probe_penalty"])
            for site, rows in scored.items():
                rows = rows[np.isin(rows, self._rows)]  # a site's given test rows are in no sample
                logits = functional.linear(features[places[rows]].double(), *weights_and_bias).float().numpy()
                found.predicted |= {site: problem.predicted(site, rows, logits)} if len(rows) else {}
        found.scores = scores_of(problem, found.predicted)
        self._solving = (time.monotonic() - started) / len(self._rows)
        found.costs = Costs(0, 0, self.final_seconds(self.per_site))
        found.seconds = len(self._rows) * (self.pace.row + self._solving)
        return found
