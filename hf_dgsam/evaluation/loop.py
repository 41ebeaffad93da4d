"""Scoring a model on each domain.

Whole batches are dealt to the ranks, with no padding, so the result is the same for any number of ranks. Only one
domain's logits are held at a time.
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
from ..data.columns import class_names, domains_or_one, object_classes, read_groups
from ..data.rows import Rows, RowsByDomain
from ..errors import UsageError, not_finite_outputs, require
from ..inputs.boxes import BoxPipeline, ImageBoxes
from ..inputs.collate import RowReader
from ..inputs.loaders import chunks, scoring_batches, unfinished_batches
from ..models.facts import guess_task
from ..models.forward import find_logits
from ..models.labels import require_same_numbering
from .box_scores import score_boxes
from .details import Details, DomainScores
from .guessing import GuessingCheck
from .metrics import TASK_METRICS, Scores, ScoresWithGroups
from .outputs import Outputs
from .user_metrics import UserMetrics

Prediction = tuple[Tensor | None, Any, Any]
"""A batch's mean loss, logits and labels, as `Trainer.prediction_step` gives them."""


@dataclass
class BatchResult:
    number: int
    domain: str
    rows: list[int]
    task: str | None
    label_width: int
    values: Any
    """The loss and then, for a known task, each row's labels and logits: in one piece, to be moved at once."""
    for_user: dict[str, Any]
    boxes: list[ImageBoxes]


class DomainOutputs(NamedTuple):
    name: str
    rows: np.ndarray
    task: str | None
    losses: np.ndarray
    """Each row's, as the mean of its batch."""
    logits: np.ndarray
    labels: np.ndarray
    for_user: list[dict[str, Any]]
    boxes: list[ImageBoxes]
    """For detection, each row's true and found boxes."""
    groups: np.ndarray | None = None
    """Each row's value of `worst_group_column`."""


class Evaluation(NamedTuple):
    scores: Scores
    is_guessing: bool
    """Whether a constant prediction would do as well."""
    own_names: set[str]
    """Of the metrics that `compute_metrics` gave."""


@dataclass(frozen=True)
class Evaluator:
    """Scores whatever `predict` runs."""

    predict: Callable[[dict[str, Any]], Prediction]
    reader_for: Callable[[Rows], RowReader]
    args: TrainingArguments
    domain_column: str
    outputs: Outputs
    user_metrics: UserMetrics
    takes_unfinished: bool = False
    """Whether `predict` moves and normalises its inputs itself."""

    @property
    def _group_column(self) -> str | None:
        return getattr(self.args, "worst_group_column", None)

    def score(self, dataset: RowsByDomain) -> Evaluation:
        scores = ScoresWithGroups()
        own_names: set[str] = set()
        guessing, for_groups = GuessingCheck(), []
        for domain in self.run(dataset):
            if _is_partly_broken(domain):  # the largest of NaN logits would still name a class
                scores[domain.name] = dict.fromkeys([*TASK_METRICS.get(domain.task or "", ()), "loss"], math.nan)
                continue
            if domain.groups is not None:
                for_groups.append(domain._replace(logits=domain.logits.copy()))  # scoring overwrites them
            if domain.task:
                guessing.add(domain.task, domain.logits, domain.labels)
            values = self._task_scores(domain)
            with forked_random(self.args.device, seed=self.args.seed):
                own_names.update(own := self.user_metrics.compute(domain.for_user))
            values.details.intervals = {key: each for key, each in values.details.intervals.items() if key not in own}
            values.update(own, loss=float(domain.losses.mean()))
            scores[domain.name] = values
        if not self._group_column or len(for_groups) < len(scores):
            return Evaluation(dict(scores), guessing.verdict(), own_names)
        scores.groups = {group.name: self._task_scores(group) for group in _regrouped(for_groups)}
        return Evaluation(scores, guessing.verdict(), own_names)

    def _task_scores(self, outputs: DomainOutputs) -> DomainScores:
        from .domain_scores import score_domain  # `evaluate`, SciPy and scikit-learn are slow to import

        if outputs.task:
            return score_domain(outputs.task, outputs.logits, outputs.labels, outputs.rows, self.outputs)
        values = DomainScores(score_boxes(outputs.boxes) if outputs.boxes else {})
        values.details = Details(len(outputs.rows))
        return values

    def run(self, dataset: RowsByDomain) -> Iterator[DomainOutputs]:
        """Every rank gets each domain whole."""
        for name, part in dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]:
            require(len(part), "The data set to evaluate has no rows.")
            require_same_numbering(self.outputs.classes, class_names(part))
            rows = (
                domains_or_one(part, self.domain_column).rows() if name is None else {str(name): np.arange(len(part))}
            )
            groups = read_groups(part, self._group_column) if self._group_column else None
            with forked_random(self.args.device, seed=self.args.seed):
                own = groupby(self._run_batches(part, rows), lambda result: result.domain)
                upcoming = next(own, None)
                for domain in rows:
                    mine = []
                    if upcoming is not None and upcoming[0] == domain:
                        mine, upcoming = _on_host(list(upcoming[1])), next(own, None)
                    whole = _joined(sorted(gather_object(mine), key=lambda result: result.number))
                    yield whole._replace(groups=np.array(groups.names)[groups.ids[whole.rows]]) if groups else whole

    def _run_batches(self, dataset: Rows, rows: Mapping[str, np.ndarray]) -> Iterator[BatchResult]:
        """This rank's share, with its results on the device."""
        args = self.args
        batches = [
            (domain, chunk)
            for domain, indices in rows.items()
            for chunk in chunks(indices, args.per_device_eval_batch_size)
        ]
        numbers = range(args.process_index, len(batches), args.world_size)
        read = unfinished_batches if self.takes_unfinished else scoring_batches
        reader = self.reader_for(dataset)
        require_same_numbering(self.outputs.classes, object_classes(dataset))
        loader = read(reader, [batches[n][1] for n in numbers], args)
        progress = tqdm(
            loader,
            "Evaluating",
            len(numbers),
            leave=False,
            disable=args.disable_tqdm or args.process_index > 0,
            delay=1,
        )
        for number, inputs in zip(numbers, progress, strict=True):
            yield self._run_batch(number, *batches[number], inputs, reader)

    def _run_batch(
        self, number: int, domain: str, rows: list[int], inputs: dict[str, Any], reader: RowReader
    ) -> BatchResult:
        loss, logits, labels = self.predict(inputs)
        if loss is None:
            raise UsageError("No loss could be computed, since the rows lack their labels. Add the labels.")
        logits = convert_to_fp32(logits)
        main = find_logits(logits)
        task = guess_task(main, labels, self.outputs.multi_label)
        precision = torch.promote_types(loss.dtype, torch.float32)  # which holds class numbers up to 2**24
        values, label_width = [loss.reshape(1).to(precision)], 0
        if task and main is not None:
            columns = [each.reshape(len(rows), -1).to(precision) for each in (labels, main)]
            values, label_width = [*values, torch.cat(columns, dim=1).flatten()], columns[0].shape[1]
        for_user = self.user_metrics.keep(inputs, loss.repeat(len(rows)), logits, labels)
        boxes = reader.images.boxes_found(logits, labels) if isinstance(reader.images, BoxPipeline) else []
        return BatchResult(number, domain, rows, task, label_width, torch.cat(values), for_user, boxes)


def _on_host(results: list[BatchResult]) -> list[BatchResult]:
    together = torch.cat([result.values for result in results]).cpu().numpy()
    pieces = np.split(together, np.cumsum([len(result.values) for result in results])[:-1])
    return [replace(result, values=values) for result, values in zip(results, pieces, strict=True)]


def _joined(results: list[BatchResult]) -> DomainOutputs:
    first, rows = results[0], np.concatenate([result.rows for result in results])
    task = first.task if len({result.task for result in results}) == 1 else None
    table = (
        np.concatenate([result.values[1:] for result in results]).reshape(len(rows), -1)
        if task
        else np.zeros((len(rows), 0))
    )
    losses = np.repeat([float(result.values[0]) for result in results], [len(result.rows) for result in results])
    labels, logits = np.split(table, [first.label_width], axis=1)
    for_user, boxes = [result.for_user for result in results], [each for result in results for each in result.boxes]
    return DomainOutputs(first.domain, rows, task, losses, logits, labels, for_user, boxes)


def _regrouped(domains: list[DomainOutputs]) -> Iterator[DomainOutputs]:
    """The rows of all domains, by group."""
    keys = ("groups", "rows", "losses", "logits", "labels")
    groups, rows, losses, logits, labels = (np.concatenate([getattr(each, key) for each in domains]) for key in keys)
    boxes = [each for domain in domains for each in domain.boxes]
    for name in np.unique(groups):
        own = np.flatnonzero(groups == name)
        own_boxes = [boxes[row] for row in own] if boxes else []
        yield DomainOutputs(str(name), rows[own], domains[0].task, losses[own], logits[own], labels[own], [], own_boxes)


def _is_partly_broken(domain: DomainOutputs) -> bool:
    """A few bad rows make their domain's scores NaN. If no row is sound, there is nothing to report."""
    bad_outputs = ~np.isfinite(domain.logits.max(axis=1)) if domain.task else np.zeros(len(domain.rows), dtype=bool)
    if bad_outputs.all() or (np.isnan(domain.losses).all() and not bad_outputs.any()):
        raise not_finite_outputs(f"any row of {domain.name!r}")
    return bool(bad_outputs.any() or np.isnan(domain.losses).any())
