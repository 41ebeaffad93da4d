"""Scoring a model on each domain.

Whole batches are dealt to the ranks, with no padding, so the result is the same for any number of ranks. Only one
domain's logits are held at a time.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import convert_to_fp32, gather_object, send_to_device
from torch import Tensor
from tqdm.auto import tqdm
from transformers import TrainingArguments

from ...common.randomness import forked_random
from ...common.types import Inputs
from ...data.batching.collate import RowReader
from ...data.batching.loaders import chunks, scoring_batches, unfinished_batches
from ...data.groups import recorded_groups
from ...data.tables.columns import Domains, domains_or_one, read_groups
from ...data.tables.rows import Rows, RowsByDomain
from ...errors import UsageError, not_finite_outputs, require
from ...metrics.details import DomainScores
from ...metrics.summaries import Scores, ScoresWithGroups
from ...models.forward import find_logits
from ...models.labels import require_same_numbering
from ...tasks import LOSS_ONLY, TASKS, declared_task, task_of_outputs
from ...tasks.base import Task
from ...tasks.classification import Classification
from ...tasks.guessing import GuessingCheck
from ...tasks.outputs import DomainOutputs, Outputs
from ...tasks.structured import StructuredTask
from .rescoring import part_of
from .user_metrics import ModuleMetrics, UserMetrics

Prediction = tuple[Tensor | None, Any, Any]
"""A batch's mean loss, logits and labels, as `Trainer.prediction_step` gives them."""


@dataclass
class BatchResult:
    number: int
    domain: str
    rows: list[int]
    task: str
    label_width: int
    values: Any
    """The loss and then, if they make a table, each row's labels and logits: in one piece, to be moved at once."""
    for_user: dict[str, object]
    items: list[Any]


class Domain(NamedTuple):
    found: DomainOutputs
    task: Task | None
    """None if there is only the loss."""
    for_user: list[dict[str, object]]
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

    predict: Callable[[Inputs], Prediction]
    reader_for: Callable[[Rows], RowReader]
    args: TrainingArguments
    """A `DGConfig`."""
    task: Task
    """As declared. Each batch's logits and labels must bear it out."""
    outputs: Outputs
    user_metrics: UserMetrics
    modules: ModuleMetrics
    takes_unfinished: bool = False
    """Whether `predict` moves and normalises its inputs itself."""

    def score(self, dataset: RowsByDomain) -> Evaluation:
        scores, for_groups = ScoresWithGroups(), []
        guessing = GuessingCheck()
        own_names: set[str] = set()
        for domain in self.run(dataset):
            found, task = domain.found, domain.task or LOSS_ONLY
            if _is_partly_broken(found):  # the largest of NaN logits would still name a class
                known = task.metrics_for(self.outputs.names(found.logits.shape[1]) or self.outputs.classes or [])
                scores[found.name] = dict.fromkeys([*(each.name for each in known), "loss"], math.nan)
                continue
            if domain.groups is not None:  # scoring overwrites the logits
                for_groups.append(domain._replace(found=found._replace(logits=found.logits.copy())))
            guessing.add(task, found, self.outputs)
            values = self._task_scores(domain.task, found)
            with forked_random(self.args.device, seed=self.args.seed):
                own_names.update(own := self.user_metrics.compute(domain.for_user))
            values.details.forget(own)
            losses = found.losses[found.labels[:, 0] >= 0] if isinstance(task, Classification) else found.losses
            values.update(own, loss=float(losses.mean()) if len(losses) else 0.0)
            scores[found.name] = values
        if not self.args.worst_group_column or len(for_groups) < len(scores):
            return Evaluation(dict(scores), guessing.is_guessing(), own_names)
        scores.groups = {group.name: self._task_scores(for_groups[0].task, group) for group in _by_group(for_groups)}
        return Evaluation(scores, guessing.is_guessing(), own_names)

    def _task_scores(self, task: Task | None, found: DomainOutputs) -> DomainScores:
        require(task or not self.modules.modules, "evaluate_modules needs a task with predictions. Leave it out.")
        values = DomainScores()
        values.details = details = found.new_details()
        if self.args.keep_outputs and found.logits.size:
            in_order = part_of(found, found.rows.argsort())
            details.outputs, details.group_ids = (in_order.logits, in_order.labels), in_order.group_ids
        if task is not None:
            if task.sets:
                details.nonconformity = task.sets.nonconformity_scores(found.logits, found.labels)
            of_modules = self.modules.compute(task, found, self.outputs)
            values.update(task.score(found, self.outputs, details) | of_modules)
            details.forget(of_modules)
        return values

    def logits_of(self, dataset: Rows) -> Iterator[tuple[list[int], Any]]:
        """Each batch's rows and the model's outputs, in the rows' order. The data needs no labels or domains."""
        reader = self.reader_for(dataset)
        batches = chunks(range(len(dataset)), reader.scored_at_once(self.args.per_device_eval_batch_size))
        for rows, inputs in zip(batches, self._inputs(reader, batches), strict=True):
            logits = send_to_device(convert_to_fp32(self.predict(inputs)[1]), "cpu")
            for place, own in enumerate(torch.as_tensor(find_logits(logits))):
                if not own.isfinite().all():  # a long text has several windows, so this may be a later row
                    raise not_finite_outputs(f"row {rows[min(place, len(rows) - 1)]}")
            yield rows, logits

    def _inputs(self, reader: RowReader, batches: list[list[int]]) -> Iterable[Inputs]:
        loader = (unfinished_batches if self.takes_unfinished else scoring_batches)(reader, batches, self.args)
        is_hidden = self.args.disable_tqdm or self.args.process_index > 0
        return tqdm(loader, "Evaluating", len(batches), leave=False, disable=is_hidden, delay=1)

    def run(self, dataset: RowsByDomain) -> Iterator[Domain]:
        """Every rank gets each domain whole."""
        for name, part in dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]:
            require(len(part), "The data set to evaluate has no rows.")
            require_same_numbering(self.outputs.classes, declared_task(part).labels.classes(part))
            if name is None:
                rows = domains_or_one(part, self.args.domain_column).rows()
            else:
                rows = {str(name): np.arange(len(part))}
            groups = read_groups(part, self.args.worst_group_column) if self.args.worst_group_column else None
            group_ids = recorded_groups(part)
            with forked_random(self.args.device, seed=self.args.seed):
                own = groupby(self._run_batches(part, rows), lambda result: result.domain)
                upcoming = next(own, None)
                for domain in rows:
                    mine = []
                    if upcoming is not None and upcoming[0] == domain:
                        mine, upcoming = _on_host(list(upcoming[1])), next(own, None)
                    results = sorted(gather_object(mine), key=lambda result: result.number)
                    yield _joined(results, self.task, group_ids, groups)

    def _run_batches(self, dataset: Rows, rows: Mapping[str, np.ndarray]) -> Iterator[BatchResult]:
        """This rank's share, with its results on the device."""
        args, reader = self.args, self.reader_for(dataset)
        size = reader.scored_at_once(args.per_device_eval_batch_size)
        ordered = {domain: reader.by_length(own) for domain, own in rows.items()} if args.sort_by_length else rows
        batches = [(domain, chunk) for domain, own in ordered.items() for chunk in chunks(own, size)]
        numbers = range(args.process_index, len(batches), args.world_size)
        for number, inputs in zip(numbers, self._inputs(reader, [batches[n][1] for n in numbers]), strict=True):
            yield self._run_batch(number, *batches[number], inputs, reader)

    def _run_batch(self, number: int, domain: str, rows: list[int], inputs: Inputs, reader: RowReader) -> BatchResult:
        loss, logits, labels = self.predict(inputs)
        if loss is None:
            raise UsageError("No loss could be computed, since the rows lack their labels. Add the labels.")
        logits = convert_to_fp32(logits)
        main = find_logits(logits)
        task = task_of_outputs(self.task, main, labels)
        task = None if isinstance(task, StructuredTask) else task
        if isinstance(task, Classification):  # a mean over no labelled row would be NaN
            loss = torch.where((labels < 0).all(), 0, loss)
        precision = torch.promote_types(loss.dtype, torch.float32)  # which holds class numbers up to 2**24
        values, label_width = [loss.reshape(1).to(precision)], 0
        if task and main is not None:
            columns = [each.reshape(len(rows), -1).to(precision) for each in (labels, main)]
            values, label_width = [*values, torch.cat(columns, dim=1).flatten()], columns[0].shape[1]
        for_user = self.user_metrics.keep(inputs, loss.repeat(len(rows)), logits, labels)
        items = self.task.row_outputs(logits, labels, reader.stored_rows(rows), reader.encoder)
        name = (self.task if items else task or LOSS_ONLY).name
        return BatchResult(number, domain, rows, name, label_width, torch.cat(values), for_user, items)


def _on_host(results: list[BatchResult]) -> list[BatchResult]:
    together = torch.cat([result.values for result in results]).cpu().numpy()
    pieces = np.split(together, np.cumsum([len(result.values) for result in results])[:-1])
    return [replace(result, values=values) for result, values in zip(results, pieces, strict=True)]


def _joined(results: list[BatchResult], declared: Task, group_ids: np.ndarray | None, groups: Domains | None) -> Domain:
    first, rows = results[0], np.concatenate([result.rows for result in results])
    is_known = first.task and all(result.task == first.task for result in results)
    task = (TASKS | {declared.name: declared})[first.task] if is_known else None
    table = np.concatenate([result.values[1:] if task else [] for result in results]).reshape(len(rows), -1)
    losses = np.repeat([float(result.values[0]) for result in results], [len(result.rows) for result in results])
    labels, logits = np.split(table, [first.label_width], axis=1)
    items = [each for result in results for each in result.items]
    own_ids = None if group_ids is None else group_ids[rows]
    found = DomainOutputs(first.domain, rows, losses, logits, labels, items, own_ids)
    own_groups = None if groups is None else np.array(groups.names)[groups.ids[rows]]
    return Domain(found, task, [each.for_user for each in results], own_groups)


def _by_group(domains: list[Domain]) -> Iterator[DomainOutputs]:
    """The rows of all domains, by their value of `worst_group_column`."""
    keys = ("rows", "losses", "logits", "labels")
    rows, losses, logits, labels = (np.concatenate([getattr(each.found, key) for each in domains]) for key in keys)
    items = [each for domain in domains for each in domain.found.items]
    ids = [each.found.group_ids for each in domains if each.found.group_ids is not None]
    group_ids = np.concatenate(ids) if len(ids) == len(domains) else None
    pooled = DomainOutputs("", rows, losses, logits, labels, items, group_ids)
    groups = np.concatenate([np.asarray(each.groups) for each in domains])
    for name in np.unique(groups):
        yield part_of(pooled, np.flatnonzero(groups == name))._replace(name=str(name))


def _is_partly_broken(domain: DomainOutputs) -> bool:
    """A few bad rows make their domain's scores NaN. If no row is sound, there is nothing to report."""
    bad_outputs = ~np.isfinite(domain.logits.max(axis=1)) if domain.logits.size else np.zeros(len(domain.rows), bool)
    if bad_outputs.all() or (np.isnan(domain.losses).all() and not bad_outputs.any()):
        raise not_finite_outputs(f"any row of {domain.name!r}")
    return bool(bad_outputs.any() or np.isnan(domain.losses).any())
