"""Measuring a finished model's source domains, so that new data can be compared with them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median

import datasets
import numpy as np
from torch import nn

from ...evaluation.head_inputs import with_head_inputs
from ...evaluation.loop import Evaluator
from ...metrics.details import details_of
from ...metrics.distance import FeatureProfile
from ...modalities import require_modality
from ...results.reference import Reference, read_reference
from ...tables.columns import read_domains, undecoded
from ...tables.provenance import read_provenance
from ...tasks import task_of_data
from ...trainer import DGTrainer

MOST_DOMAINS, MOST_ROWS, MOST_ROWS_OF_A_DOMAIN = 16, 256, 64
ROWS_FOR_TRAITS = 15


def evenly_spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most), dtype=int).tolist()


def typical_traits(dataset: datasets.Dataset, rows: np.ndarray) -> dict[str, float]:
    """The medians, in a sample of the rows, of the inputs' plain properties."""
    modality, stored, facts = require_modality(dataset), undecoded(dataset), read_provenance(dataset)
    each = [modality.traits(stored[int(rows[place])], facts) for place in evenly_spaced(len(rows), ROWS_FOR_TRAITS)]
    return {name: median(own[name] for own in each) for name in each[0]}


def measure_sources(trainer: DGTrainer, train: datasets.Dataset, base_model: str) -> Reference:
    """With sets that are calibrated on the trainer's validation scores, if it has any."""
    rows = read_domains(train, "domain").rows()
    sampled = [list(rows.values())[place] for place in evenly_spaced(len(rows), MOST_DOMAINS)]
    traits = [typical_traits(train, own) for own in sampled]
    with trainer.evaluator() as evaluator:
        has_outputs = not trainer.args.prediction_loss_only and len(sampled) > 1
        features = _feature_profile(evaluator, trainer.model, train, sampled) if has_outputs else None
    reference = Reference(
        features=features,
        traits={name: [bound(each[name] for each in traits) for bound in (min, max)] for name in traits[0]},
        domains=list(dict.fromkeys([*rows, *(read_reference(Path(base_model)) or Reference()).domains])),
        columns=read_provenance(train).get("source_columns", {}),
    )
    misfits = _misfits(trainer.scores.get("eval", {}))
    return reference.calibrated(misfits, "validation") if misfits else reference


def _misfits(scores: Mapping[str, Mapping[str, float]]) -> list[np.ndarray]:
    return [own.misfits for values in scores.values() if (own := details_of(values)) and own.misfits is not None]


def _feature_profile(
    evaluator: Evaluator, model: nn.Module, train: datasets.Dataset, by_domain: list[np.ndarray]
) -> FeatureProfile | None:
    rng, size = np.random.default_rng(0), min(MOST_ROWS_OF_A_DOMAIN, MOST_ROWS // len(by_domain))
    parts, features, classes = [rng.permutation(rows)[:size] for rows in by_domain], [], []
    sample = train.select(np.concatenate(parts), keep_in_memory=True)
    for seen in with_head_inputs(replace(evaluator, task=task_of_data(train)), model, sample):
        if seen.features is None:
            return None
        features.append(seen.features)
        classes.append(seen.classes)
    domains = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    return FeatureProfile.of(np.concatenate(features), np.concatenate(classes), domains)
