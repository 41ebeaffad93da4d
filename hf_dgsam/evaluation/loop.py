"""Scoring a model on each domain.

Whole batches are dealt to the ranks, with no padding, so the result is the same for any number of ranks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import convert_to_fp32, gather_object, send_to_device
from tqdm.auto import tqdm
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import denumpify_detensorize

from ..common.randomness import forked_random
from ..data.columns import class_names, read_domains
from ..errors import require
from ..inputs.loaders import PlainRows, chunks, make_loader
from ..models.batchnorm import evaluation_mode
from ..models.facts import guess_task
from ..models.forward import find_logits
from ..models.loading import label_names, require_same_numbering
from .metrics import PerDomainMetric, Scores

if TYPE_CHECKING:
    from ..trainer import DGTrainer


@dataclass
class BatchResult:
    number: int
    domain: str
    rows: int
    loss: float
    task: str | None
    predictions: np.ndarray | None
    references: np.ndarray | None
    for_user: dict[str, Any]


def score_domains(trainer: "DGTrainer", dataset: Any, ignore_keys: list[str] | None = None) -> tuple[Scores, int]:
    """Each domain's metrics, and the number of rows. In a dictionary of data sets, each entry is a domain."""
    results: list[BatchResult] = []
    parts = dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]
    with forked_random(trainer.args.device, seed=trainer.args.seed), evaluation_mode(trainer.model):
        for name, part in parts:
            require(len(part), "The data set to evaluate has no rows.")
            require_same_numbering(class_names(trainer.train_dataset) or label_names(trainer.model), class_names(part))
            rows = (
                read_domains(part, trainer.args.domain_column).rows() if name is None else {str(name): range(len(part))}
            )
            own = list(_run_batches(trainer, part, rows, ignore_keys))
            results += sorted(gather_object(own), key=lambda result: result.number)

        by_domain: dict[str, list[BatchResult]] = {}
        for result in results:
            by_domain.setdefault(result.domain, []).append(result)
        scores = _task_metrics(results)
        for domain, batches in by_domain.items():
            loss = sum(batch.loss * batch.rows for batch in batches) / sum(batch.rows for batch in batches)
            scores[domain] = {**scores.get(domain, {}), **_user_metrics(trainer, batches), "loss": loss}
    return scores, sum(result.rows for result in results)


def _run_batches(
    trainer: "DGTrainer", dataset: Any, rows: Mapping[str, Any], ignore_keys: list[str] | None
) -> Iterator[BatchResult]:
    args = trainer.args
    batches = [
        (domain, chunk)
        for domain, indices in rows.items()
        for chunk in chunks(indices, args.per_device_eval_batch_size)
    ]
    numbers = range(args.process_index, len(batches), args.world_size)
    loader = make_loader(PlainRows(trainer.reader_for(dataset)), [batches[n][1] for n in numbers], args)
    hidden = args.disable_tqdm or not trainer.is_world_process_zero()
    for number, inputs in zip(numbers, tqdm(loader, "Evaluating", leave=False, disable=hidden, delay=1), strict=True):
        with trainer.accelerator.autocast():
            loss, logits, labels = trainer.prediction_step(
                trainer.model, inputs, args.prediction_loss_only, ignore_keys
            )
        require(
            loss is not None, f"No loss could be computed, since the rows lack {trainer.label_names}. Add the labels."
        )
        logits = convert_to_fp32(logits)
        main = find_logits(logits)
        task = guess_task(main, labels)
        predictions = references = None
        if task and main is not None:
            predictions = (main.argmax(dim=1) if task == "classification" else main.flatten()).cpu().numpy()
            references = labels.flatten().cpu().numpy()
        domain, indices = batches[number]
        for_user = _kept_for_user(trainer, inputs, loss.repeat(len(indices)), logits, labels)
        yield BatchResult(number, domain, len(indices), loss.item(), task, predictions, references, for_user)


def _kept_for_user(trainer: "DGTrainer", inputs: Any, losses: torch.Tensor, logits: Any, labels: Any) -> dict[str, Any]:
    if trainer.compute_metrics is None or logits is None or labels is None:
        return {}
    if trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    kept = {"predictions": logits, "label_ids": labels}
    if "loss" in trainer.args.include_for_metrics:
        kept["losses"] = losses
    if "inputs" in trainer.args.include_for_metrics:
        main_input = getattr(trainer.model, "main_input_name", "input_ids")
        kept["inputs"] = inputs if trainer.args.batch_eval_metrics else inputs[main_input]
    return send_to_device(kept, "cpu")


def _task_metrics(results: list[BatchResult]) -> Scores:
    tasks = {result.task for result in results}
    if len(tasks) > 1 or (task := tasks.pop()) is None:
        return {}
    predictions, references = (
        np.concatenate([getattr(r, key) for r in results]) for key in ("predictions", "references")
    )
    domains = [result.domain for result in results for _ in range(result.rows)]
    return PerDomainMetric(task).compute(
        predictions=predictions.tolist(), references=references.tolist(), domains=domains
    )


def _user_metrics(trainer: "DGTrainer", batches: list[BatchResult]) -> dict[str, Any]:
    if not batches[0].for_user:
        return {}
    if trainer.args.batch_eval_metrics:
        for batch in batches:
            metrics = trainer.compute_metrics(EvalPrediction(**batch.for_user), compute_result=batch is batches[-1])
    else:
        containers = {key: EvalLoopContainer(trainer.args.eval_do_concat_batches, -100) for key in batches[0].for_user}
        for batch in batches:
            for key, container in containers.items():
                container.add(batch.for_user[key])
        metrics = trainer.compute_metrics(
            EvalPrediction(**{key: each.get_arrays() for key, each in containers.items()})
        )
    return {key.removeprefix("eval_"): value for key, value in denumpify_detensorize(metrics).items()}
