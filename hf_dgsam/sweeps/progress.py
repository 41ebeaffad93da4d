"""What a running sweep can tell: each row's scores so far, and the time left."""

import time
from collections import defaultdict
from datetime import timedelta
from statistics import fmean

from ..common.formatting import number, percent
from ..metrics.summaries import summarize
from ..metrics.table import default_metric, metric_named
from ..reports.store import FILE_NAME, read_result
from .jobs import Job, Sweep


class SweepProgress:
    def __init__(self, sweep: Sweep) -> None:
        self._jobs, self._began = sweep.jobs, time.monotonic()
        self._waiting, self._ended = sum(not job.finished for job in sweep.jobs), 0
        self._scores: dict[str, list[float]] = defaultdict(list)
        for job in sweep.jobs:
            if job.finished:
                self._note_score(job)

    def counted(self) -> str:
        return f"{sum(job.finished for job in self._jobs)} of {len(self._jobs)} jobs are finished."

    def after(self, job: Job) -> str:
        """To be called once for each job that ends."""
        self._ended += 1
        seconds = (time.monotonic() - self._began) / self._ended * (self._waiting - self._ended)
        left = f" About {timedelta(seconds=round(seconds))} left." if self._ended < self._waiting else ""
        return (self._note_score(job) if job.finished else "") + self.counted() + left

    def _note_score(self, job: Job) -> str:
        final = read_result(job.folder / FILE_NAME)["final"]
        test = summarize(final["test"])
        metric = default_metric(test)
        show, own = percent if metric_named(metric).is_percent else number, self._scores[job.name]
        own.append(test[metric])
        validation = f"{show(final['validation'].get(metric))} on validation, " if final["validation"] else ""
        return (
            f"Final {metric}: {validation}{show(own[-1])} held out; {show(fmean(own))} over this row's {len(own)} "
            "job(s). "
        )
