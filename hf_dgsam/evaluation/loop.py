"""Scoring a model on each domain.

Whole batches are dealt to the ranks, with no padding, so the result is the same for any number of ranks.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import convert_to_fp32, gather_object
from torch import Tensor
from tqdm.auto import tqdm
from transformers import TrainingArguments

from ..common.randomness import forked_random
from ..data.columns import class_names, read_domains
from ..data.rows import Rows, RowsByDomain
from ..errors import UsageError, not_finite_outputs, require
from ..inputs.collate import RowReader
from ..inputs.loaders import chunks, scoring_batches, unfinished_batches
from ..models.facts import guess_task
from ..models.forward import find_logits
from ..models.labels import require_same_numbering
from .metrics import Scores
from .user_metrics import UserMetrics

GUESSING_MARGIN = 0.05
"""A score within this share of a constant prediction's is no better than it."""

Prediction = tuple[Tensor | None, Any, Any]
"""A batch's mean loss, logits and labels, as `Trainer.prediction_step` gives them."""


@dataclass
class BatchResult:
    number: int
    domain: str
    rows: int
    task: str | None
    values: Any
    """The loss, the number of rows with broken outputs and, for a known task, the predictions and the labels."""
    for_user: dict[str, Any]

    @property
    def loss(self) -> float:
        return float(self.values[0])


class Evaluation(NamedTuple):
    scores: Scores
    is_guessing: bool
    """Whether a constant prediction would do as well."""
    own_names: set[str]
    """Of the metrics that `compute_metrics` gave."""


@dataclass(frozen=True)
class Evaluator:
    """Scores whatever `predict` runs. `classes` are the names of its outputs."""

    predict: Callable[[dict[str, Any]], Prediction]
    reader_for: Callable[[Rows], RowReader]
    args: TrainingArguments
    domain_column: str
    classes: list[str] | None
    user_metrics: UserMetrics
    takes_unfinished: bool = False
    """Whether `predict` moves and normalises its inputs itself."""

    def score(self, dataset: RowsByDomain) -> Evaluation:
        results: list[BatchResult] = []
        parts = dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]
        with forked_random(self.args.device, seed=self.args.seed):
            for name, part in parts:
                require(len(part), "The data set to evaluate has no rows.")
                require_same_numbering(self.classes, class_names(part))
                rows = (
                    read_domains(part, self.domain_column).rows() if name is None else {str(name): np.arange(len(part))}
                )
                own = list(self._run_batches(part, rows))
                results += sorted(gather_object(own), key=lambda result: result.number)

            by_domain: dict[str, list[BatchResult]] = {}
            for result in results:
                by_domain.setdefault(result.domain, []).append(result)
            own_names: set[str] = set()
            broken = _domains_with_broken_outputs(by_domain)
            scores = _task_metrics(results)
            for domain, batches in by_domain.items():
                loss = sum(batch.loss * batch.rows for batch in batches) / sum(batch.rows for batch in batches)
                if domain in broken:  # the largest of NaN logits would still name a class
                    scores[domain] = dict.fromkeys([*scores.get(domain, {}), "loss"], math.nan)
                    continue
                own_metrics = self.user_metrics.compute([batch.for_user for batch in batches])
                own_names.update(own_metrics)
                scores[domain] = {**scores.get(domain, {}), **own_metrics, "loss": loss}
        return Evaluation(scores, not broken and _is_no_better_than_guessing(results), own_names)

    def _run_batches(self, dataset: Rows, rows: Mapping[str, np.ndarray]) -> Iterator[BatchResult]:
        """This rank's share. Results stay on the device until a domain is complete."""
        args = self.args
        batches = [
            (domain, chunk)
            for domain, indices in rows.items()
            for chunk in chunks(indices, args.per_device_eval_batch_size)
        ]
        numbers = range(args.process_index, len(batches), args.world_size)
        read = unfinished_batches if self.takes_unfinished else scoring_batches
        loader = read(self.reader_for(dataset), [batches[n][1] for n in numbers], args)
        progress = tqdm(
            loader,
            "Evaluating",
            len(numbers),
            leave=False,
            disable=args.disable_tqdm or args.process_index > 0,
            delay=1,
        )
        results = (
            self._run_batch(number, *batches[number], inputs) for number, inputs in zip(numbers, progress, strict=True)
        )
        for _, of_domain in groupby(results, lambda result: result.domain):
            yield from _on_host(list(of_domain))

    def _run_batch(self, number: int, domain: str, rows: list[int], inputs: dict[str, Any]) -> BatchResult:
        loss, logits, labels = self.predict(inputs)
        if loss is None:
            raise UsageError("No loss could be computed, since the rows lack their labels. Add the labels.")
        logits = convert_to_fp32(logits)
        main = find_logits(logits)
        task = guess_task(main, labels)
        # Of other tasks' logits, some may be minus infinity on purpose.
        broken_rows = (
            (~main.reshape(len(main), -1).amax(dim=1).isfinite()).sum()
            if task and main is not None
            else loss.new_zeros(())
        )
        values = [loss.reshape(1), broken_rows.reshape(1)]
        if task and main is not None:
            values += [main.argmax(dim=1) if task == "classification" else main.flatten(), labels.flatten()]
        for_user = self.user_metrics.keep(inputs, loss.repeat(len(rows)), logits, labels)
        precision = torch.promote_types(loss.dtype, torch.float32)  # which holds class numbers up to 2**24
        return BatchResult(
            number, domain, len(rows), task, torch.cat([each.to(precision) for each in values]), for_user
        )


def _on_host(results: list[BatchResult]) -> Iterator[BatchResult]:
    together = torch.cat([result.values for result in results]).cpu().numpy()
    pieces = np.split(together, np.cumsum([len(result.values) for result in results])[:-1])
    return (replace(result, values=values) for result, values in zip(results, pieces, strict=True))


def _task_metrics(results: list[BatchResult]) -> Scores:
    from .task_metrics import PerDomainMetric  # `evaluate` and scikit-learn are slow to import

    task, predictions, references = _predictions(results)
    if task is None:
        return {}
    domains = [result.domain for result in results for _ in range(result.rows)]
    return PerDomainMetric(task).compute(
        predictions=predictions.tolist(), references=references.tolist(), domains=domains
    )


def _predictions(results: list[BatchResult]) -> tuple[str | None, np.ndarray, np.ndarray]:
    tasks = {result.task for result in results}
    task = tasks.pop() if len(tasks) == 1 else None
    pairs = np.concatenate([result.values[2:].reshape(2, -1) for result in results], axis=1)
    predictions, references = pairs.astype(int) if task == "classification" else pairs
    return task, predictions, references


def _domains_with_broken_outputs(by_domain: Mapping[str, list[BatchResult]]) -> list[str]:
    """A few bad rows make their domain's scores NaN. If no row of a domain is sound, there is nothing to report."""
    broken = []
    for domain, batches in by_domain.items():
        bad_rows = sum(int(batch.values[1]) for batch in batches)
        if bad_rows == sum(batch.rows for batch in batches) or (
            not bad_rows and all(math.isnan(b.loss) for b in batches)
        ):
            raise not_finite_outputs(f"any row of {domain!r}")
        if bad_rows or any(math.isnan(batch.loss) for batch in batches):
            broken.append(domain)
    return broken


def _is_no_better_than_guessing(results: list[BatchResult]) -> bool:
    task, predictions, references = _predictions(results)
    if task is None or len(classes := np.unique(references)) < 2:
        return False
    if task == "regression":
        return bool(np.mean((predictions - references) ** 2) >= (1 - GUESSING_MARGIN) * references.var())
    recall = np.bincount(references[(predictions == references)], minlength=classes.max() + 1)[classes[classes >= 0]]
    counts = np.bincount(references[references >= 0])[classes[classes >= 0]]
    return bool(np.mean(recall / counts) <= (1 + GUESSING_MARGIN) / len(counts))
