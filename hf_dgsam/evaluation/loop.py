"""Scoring a model on each domain.

Whole batches are dealt to the ranks, with no padding, so the result is the same for any number of ranks.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from accelerate.utils import convert_to_fp32, gather_object
from torch import Tensor
from tqdm.auto import tqdm
from transformers import TrainingArguments

from ..common.randomness import forked_random
from ..data.columns import class_names, read_domains
from ..data.rows import Rows, RowsByDomain
from ..errors import UsageError, require
from ..inputs.collate import RowReader
from ..inputs.loaders import chunks, scoring_batches
from ..models.facts import guess_task
from ..models.forward import find_logits
from ..models.labels import require_same_numbering
from .metrics import Scores
from .user_metrics import UserMetrics

Prediction = tuple[Tensor | None, Any, Any]
"""A batch's mean loss, logits and labels, as `Trainer.prediction_step` gives them."""


@dataclass
class BatchResult:
    number: int
    domain: str
    rows: int
    task: str | None
    values: Any
    """The loss and then, for a known task, the predictions and the labels: in one piece, to be moved at once."""
    for_user: dict[str, Any]

    @property
    def loss(self) -> float:
        return float(self.values[0])


@dataclass(frozen=True)
class Evaluator:
    """Scores whatever `predict` runs. `classes` are the names of its outputs."""

    predict: Callable[[dict[str, Any]], Prediction]
    reader_for: Callable[[Rows], RowReader]
    args: TrainingArguments
    domain_column: str
    classes: list[str] | None
    user_metrics: UserMetrics

    def score(self, dataset: RowsByDomain) -> Scores:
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
            scores = _task_metrics(results)
            for domain, batches in by_domain.items():
                loss = sum(batch.loss * batch.rows for batch in batches) / sum(batch.rows for batch in batches)
                own_metrics = self.user_metrics.compute([batch.for_user for batch in batches])
                scores[domain] = {**scores.get(domain, {}), **own_metrics, "loss": loss}
        return scores

    def _run_batches(self, dataset: Rows, rows: Mapping[str, np.ndarray]) -> Iterator[BatchResult]:
        """This rank's share. Results stay on the device until a domain is complete."""
        args = self.args
        batches = [
            (domain, chunk)
            for domain, indices in rows.items()
            for chunk in chunks(indices, args.per_device_eval_batch_size)
        ]
        numbers = range(args.process_index, len(batches), args.world_size)
        loader = scoring_batches(self.reader_for(dataset), [batches[n][1] for n in numbers], args)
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
        task, values = guess_task(main, labels), [loss.reshape(1)]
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

    tasks = {result.task for result in results}
    if len(tasks) > 1 or (task := tasks.pop()) is None:
        return {}
    pairs = np.concatenate([result.values[1:].reshape(2, -1) for result in results], axis=1)
    predictions, references = pairs.astype(int) if task == "classification" else pairs
    domains = [result.domain for result in results for _ in range(result.rows)]
    return PerDomainMetric(task).compute(
        predictions=predictions.tolist(), references=references.tolist(), domains=domains
    )
