"""Giving the head its first weights: a linear probe of the source rows, or the class names' embeddings."""

import logging
from collections.abc import Mapping

import datasets
import numpy as np
import torch
from torch import Tensor, nn

from ..data.batching.collate import RowReader
from ..data.sampling import rows_in_sample_order
from ..data.tables.columns import domains_or_one
from ..data.tables.rows import Rows
from ..models.labels import require_same_numbering
from ..models.linear_probe import Examples, Head, LinearProbe
from ..tasks import class_names
from .features import FeatureCache, extract_features, feature_cache
from .held_out import parts_of
from .plan import RunPlan
from .profile import evenly_spaced
from .resume import on_first_rank

logger = logging.getLogger(__name__)

OWN_VALIDATION_EVERY = 5
ZERO_SHOT_ROWS = 64


def initialize_head(run: RunPlan) -> dict[str, float]:
    """On every rank. Returns what a probe has chosen for itself."""
    if run.args.head_init == "probe":
        return _fit_probe(run)
    if run.args.head_init == "zeros":
        for parameter in run.runner.head.parameters():
            nn.init.zeros_(parameter)
    if run.prepared.zero_shot is not None:  # its scale comes from the features of some source rows, and no label
        sample = _selected(run.train_dataset, evenly_spaced(len(run.train_dataset), ZERO_SHOT_ROWS))
        features, _ = extract_features(run, RowReader(sample, run.pipeline), feature_cache(run))
        with torch.no_grad():
            run.runner.head.weight.copy_(run.prepared.zero_shot.weight(features))
            run.runner.head.bias.zero_()
    return {}


def _fit_probe(run: RunPlan) -> dict[str, float]:
    args, runner = run.args, run.runner
    cache = feature_cache(run)
    reader, domains = _probed_rows(run)
    features, labels = extract_features(run, reader, cache)
    validation = _validation_examples(run, cache) if args.probe_penalty is None else None

    def fit() -> tuple[float, Head]:
        def examples(kept: np.ndarray | None = None) -> Examples:
            return weighted_examples(run, on_device, labels, domains, kept)

        on_device = features.to(args.device) if args.device.type == "cuda" else features
        if validation is not None:
            return linear_probe(run, examples()).fit_best(validation)
        if (penalty := args.probe_penalty) is None:
            aside = np.random.default_rng(args.seed).permutation(len(labels)) % OWN_VALIDATION_EVERY == 0
            penalty, _ = linear_probe(run, examples(~aside)).fit_best(examples(aside))
        return penalty, linear_probe(run, examples()).fit(penalty)

    penalty, head = on_first_rank(fit, args.process_index)
    with torch.no_grad():
        runner.head.weight.copy_(head.weight.to(runner.head.weight.dtype))
        if runner.head.bias is not None:
            runner.head.bias.copy_(head.bias.to(runner.head.bias.dtype))
    logger.info("The head starts as a linear probe, with a penalty of %g.", penalty)
    return {"probe_penalty": penalty}


def linear_probe(run: RunPlan, examples: Examples) -> LinearProbe:
    head, task = run.runner.head, run.task
    assert task.row_losses
    has_classes, has_bias = task.labels.are_classes, head.bias is not None
    return LinearProbe(examples, head.out_features, task.row_losses, has_classes=has_classes, has_bias=has_bias)


def _probed_rows(run: RunPlan) -> tuple[RowReader, np.ndarray]:
    """And each one's domain."""
    dataset, args = run.train_dataset, run.args
    if args.probe_rows_per_domain is None:
        return run.reader, run.domains.ids
    orders = rows_in_sample_order(dataset, args.domain_column, args.seed).values()
    rows = np.sort(np.concatenate([each[: args.probe_rows_per_domain] for each in orders]))
    return RowReader(_selected(dataset, rows.tolist()), run.pipeline), run.domains.ids[rows]


def _selected(dataset: Rows, rows: list[int]) -> Rows:
    if isinstance(dataset, datasets.Dataset):
        return dataset.select(rows, keep_in_memory=True)
    return [dataset[row] for row in rows]


def weighted_examples(
    run: RunPlan, features: Tensor, labels: Tensor, domains: np.ndarray, kept: np.ndarray | None = None
) -> Examples:
    """Domains count alike and, with `class_balanced`, so do the classes within each. Only the `kept` rows count."""
    weights, classes = np.ones(len(labels)) if kept is None else kept.astype(np.float64), labels.long().numpy()
    for groups in [domains * (classes.max() + 1) + classes, domains] if run.args.class_balanced else [domains]:
        weights /= np.bincount(groups, weights).clip(min=1e-300)[groups]
    return Examples(features, labels, torch.from_numpy(weights / weights.sum()))


def _validation_examples(run: RunPlan, cache: FeatureCache) -> Examples | None:
    dataset = run.eval_dataset
    if dataset is None or not len(dataset):
        return None
    parts = parts_of(dataset)
    for part in parts:
        require_same_numbering(class_names(run.train_dataset), class_names(part))
    extracted = [extract_features(run, RowReader(part, run.pipeline), cache) for part in parts]
    features, labels = (torch.cat(each) if each[1:] else each[0] for each in zip(*extracted, strict=True))
    if isinstance(dataset, Mapping):
        return weighted_examples(run, features, labels, np.repeat(range(len(parts)), list(map(len, parts))))
    return weighted_examples(run, features, labels, domains_or_one(dataset, run.args.domain_column).ids)
