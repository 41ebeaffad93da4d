"""Measuring a finished model's source domains, so that new data can be compared with them."""

from dataclasses import replace
from statistics import fmean, median

import datasets
import numpy as np
from torch import nn

from ..common.types import Json
from ..data.tables.columns import Domains, read_domains, undecoded
from ..data.tables.provenance import read_provenance
from ..engine.evaluation import site_statistics
from ..engine.evaluation.head_inputs import with_head_inputs
from ..engine.evaluation.loop import Evaluator
from ..engine.evaluation.site_statistics import BatchNormModel, restoring_statistics
from ..metrics.details import details_of
from ..metrics.distance import FEWEST_IN_A_MEAN, FeatureProfile
from ..metrics.summaries import Scores
from ..modalities import require_modality
from ..reports.reference import Reference
from ..tasks import task_of_data
from ..tasks.classes import RowClasses

MOST_DOMAINS, MOST_ROWS = 16, 256
ROWS_FOR_TRAITS = 15


def rows_run_to_score(sites: list[int], adapts: bool, keeps_model: bool) -> int:
    """About how many rows go through a trained model, if it is scored at sites of these sizes."""
    adapted = sum(size + site_statistics.PASSES * min(size, site_statistics.MOST_ROWS) for size in sites)
    return sum(sites) + (2 * MOST_ROWS + adapted if adapts else MOST_ROWS * keeps_model)


def evenly_spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most), dtype=int).tolist()


def typical_traits(dataset: datasets.Dataset, rows: np.ndarray) -> dict[str, float]:
    """The medians, in a sample of the rows, of the inputs' plain properties."""
    modality, stored, facts = require_modality(dataset), undecoded(dataset), read_provenance(dataset)
    each = [modality.traits(stored[int(rows[place])], facts) for place in evenly_spaced(len(rows), ROWS_FOR_TRAITS)]
    return {name: median(own[name] for own in each) for name in each[0]}


def measure_sources(
    model: nn.Module, evaluator: Evaluator, train: datasets.Dataset, domains: Domains, validation: Scores
) -> Reference:
    """With sets that are calibrated on the `validation` scores, if there are any."""
    task, rows = task_of_data(train), domains.rows()
    details = filter(None, map(details_of, validation.values()))
    nonconformity = [own.nonconformity for own in details if own.nonconformity is not None]
    counts = task.labels.survey(train, domains).counts if isinstance(task, RowClasses) else {}
    shares = {name: round(fmean(own[each] / len(rows[each]) for each in rows), 3) for name, own in counts.items()}
    reference = Reference(domains=domains.names, class_shares=shares)
    reference = reference.calibrated(nonconformity, "validation") if nonconformity else reference
    # No statistic may be of a handful of rows, so small domains count only together.
    large = [own for own in rows.values() if len(own) >= FEWEST_IN_A_MEAN] or [np.arange(len(train))]
    if len(large[0]) < FEWEST_IN_A_MEAN:
        return reference
    sampled = [large[place] for place in evenly_spaced(len(large), MOST_DOMAINS)]
    traits = [typical_traits(train, own) for own in sampled]
    reference = replace(
        reference, traits={name: [bound(each[name] for each in traits) for bound in (min, max)] for name in traits[0]}
    )
    if evaluator.args.prediction_loss_only:
        return reference
    rng, evaluator = np.random.default_rng(0), replace(evaluator, task=task)
    parts = [rng.permutation(own)[: MOST_ROWS // len(sampled)] for own in sampled]
    sample = train.select(np.concatenate(parts), keep_in_memory=True)
    sites = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    features = _feature_profile(evaluator, model, sample, sites) if len(parts) > 1 else None
    return replace(reference, features=features, batchnorm=BatchNormModel(model, evaluator).profile(sample, sites))


def score_adapted(
    model: nn.Module, evaluator: Evaluator, test: datasets.Dataset, as_delivered: Scores, reference: Reference
) -> Json:
    """Each held-out domain's scores after `adapt` without labels, and what that did. The model stays as it is."""
    scores, outcomes = dict(as_delivered), dict[str, str]()
    adaptable = BatchNormModel(model, replace(evaluator, task=task_of_data(test)))
    for name, rows in read_domains(test, "domain").rows().items():
        site = test.select(rows, keep_in_memory=True)
        with restoring_statistics(model):
            outcomes[name] = adaptable.adapt(site, reference.batchnorm).outcome
            scores |= evaluator.score(site).scores if outcomes[name] == "adapted" else {}
    return {"test_adapted": scores, "adapt_outcomes": outcomes}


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
