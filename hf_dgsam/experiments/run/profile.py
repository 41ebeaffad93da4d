"""Measuring a finished model's source domains, so that new data can be compared with them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import datasets
import numpy as np
from torch import nn

from ...evaluation.head_inputs import with_head_inputs
from ...evaluation.loop import Evaluator
from ...evaluation.site_statistics import BatchNormModel, restoring_statistics
from ...metrics.details import details_of
from ...metrics.distance import FeatureProfile
from ...metrics.summaries import Scores
from ...modalities import require_modality
from ...models.batchnorm import batchnorm_layers
from ...results.reference import Reference, read_reference
from ...tables.columns import read_domains, undecoded
from ...tables.provenance import read_provenance
from ...tasks import task_of_data
from ...trainer import DGTrainer

MOST_DOMAINS, MOST_ROWS = 16, 256
ROWS_FOR_TRAITS = 15


class AdaptedScores(NamedTuple):
    """Each held-out domain's scores after `adapt` without labels, and what that did."""

    scores: Scores
    outcomes: dict[str, str]


def evenly_spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most), dtype=int).tolist()


def typical_traits(dataset: datasets.Dataset, rows: np.ndarray) -> dict[str, float]:
    """The medians, in a sample of the rows, of the inputs' plain properties."""
    modality, stored, facts = require_modality(dataset), undecoded(dataset), read_provenance(dataset)
    each = [modality.traits(stored[int(rows[place])], facts) for place in evenly_spaced(len(rows), ROWS_FOR_TRAITS)]
    return {name: median(own[name] for own in each) for name in each[0]}


def measure_sources(trainer: DGTrainer, train: datasets.Dataset, base_model: str) -> Reference:
    """With sets that are calibrated on the trainer's validation scores, if it has any."""
    domains, task = read_domains(train, "domain"), task_of_data(train)
    rows = domains.rows()
    sampled = [list(rows.values())[place] for place in evenly_spaced(len(rows), MOST_DOMAINS)]
    traits = [typical_traits(train, own) for own in sampled]
    rng, size = np.random.default_rng(0), MOST_ROWS // len(sampled)
    parts = [rng.permutation(own)[:size] for own in sampled]
    sample, sites = train.select(np.concatenate(parts), keep_in_memory=True), np.arange(len(parts))
    sites, features, batchnorm = np.repeat(sites, list(map(len, parts))), None, None
    if not trainer.args.prediction_loss_only:
        with trainer.evaluator(cached=not batchnorm_layers(trainer.model)) as evaluator:
            evaluator = replace(evaluator, task=task)
            features = _feature_profile(evaluator, trainer.model, sample, sites) if len(parts) > 1 else None
            batchnorm = BatchNormModel(trainer.model, evaluator).profile(sample, sites)
    counts = task.survey(train, domains).counts if task.has_row_classes else {}
    reference = Reference(
        features=features,
        traits={name: [bound(each[name] for each in traits) for bound in (min, max)] for name in traits[0]},
        domains=list(dict.fromkeys([*rows, *(read_reference(Path(base_model)) or Reference()).domains])),
        columns=read_provenance(train).get("source_columns", {}),
        batchnorm=batchnorm,
        class_shares={name: round(fmean(own[d] / len(rows[d]) for d in rows), 3) for name, own in counts.items()},
    )
    misfits = _misfits(trainer.scores.get("eval", {}))
    return reference.calibrated(misfits, "validation") if misfits else reference


def score_adapted(trainer: DGTrainer, test: datasets.Dataset, reference: Reference) -> AdaptedScores:
    """The model stays as it is."""
    scores, outcomes = dict(trainer.scores["test"]), dict[str, str]()
    with trainer.evaluator(cached=False) as evaluator:
        model = BatchNormModel(trainer.model, replace(evaluator, task=task_of_data(test)))
        for name, rows in read_domains(test, "domain").rows().items():
            with restoring_statistics(trainer.model):
                outcomes[name] = model.adapt(site := test.select(rows, keep_in_memory=True), reference.batchnorm).outcome
                scores |= evaluator.score(site).scores if outcomes[name] == "adapted" else {}
    return AdaptedScores(scores, outcomes)


def _misfits(scores: Mapping[str, Mapping[str, float]]) -> list[np.ndarray]:
    return [own.misfits for values in scores.values() if (own := details_of(values)) and own.misfits is not None]


def _feature_profile(
    evaluator: Evaluator, model: nn.Module, sample: datasets.Dataset, sites: np.ndarray
) -> FeatureProfile | None:
    features, classes = [], []
    for seen in with_head_inputs(evaluator, model, sample):
        if seen.features is None:
            return None
        features.append(seen.features)
        classes.append(seen.classes)
    return FeatureProfile.of(np.concatenate(features), np.concatenate(classes), sites)
