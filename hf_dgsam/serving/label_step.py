"""What `adapt` does with labelled rows: it corrects the head, scores the result, and calibrates its sets."""

import math
from dataclasses import replace

import datasets
import numpy as np
from torch import nn

from ..data.groups import linked_rows
from ..data.tables.columns import ONE_DOMAIN, arrow_column
from ..engine.evaluation.head_inputs import linear_head_of
from ..engine.evaluation.rescoring import from_tables, paired_difference, part_of, rescore
from ..errors import UsageError, first_few, require
from ..metrics.coverage import weighted_cuts
from ..metrics.table import ACCURACY, Metric
from ..models.thresholds import logit_offsets
from ..reports.adaptation import Adaptation
from ..reports.estimate import REPORTED_COVERAGE, score_interval
from ..reports.reference import COVERAGES, Reference, stored_cuts
from ..reports.score_table import operating_points
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification
from ..tasks.outputs import DomainOutputs, Outputs
from .correction import FEW_ROWS, Correction, LocalRows
from .local_labels import WEIGHT_COLUMN, sampling_weights
from .model import SavedModel
from .new_data import sites_of

FEWEST_ROWS, MOST_ROWS, FEWEST_GROUPS = 10, 1000, 3
COPIES_OF_A_ROW = 20
"""On average, where rows are repeated by their weights."""


class LabelStep:
    """Constructing one checks the rows, and scores the model as it is."""

    def __init__(self, saved: SavedModel, rows: datasets.Dataset, batch_size: int, metric: str | None) -> None:
        require(len(rows) >= FEWEST_ROWS, f"adapt needs {FEWEST_ROWS} labelled rows or more, and has {len(rows)}.")
        require(
            len(rows) <= MOST_ROWS,
            f"adapt takes at most {MOST_ROWS:,} labelled rows, and has {len(rows):,}. With so many, add the site to "
            "the training data and run fit again.",
        )
        require(
            saved.reference.calibrated_on != "local",
            "This model has already learnt from local labels, so they cannot score it again. Adapt the model that it "
            "was made from, with all the labels.",
        )
        seen = saved.sites_trained_on(sites_of(rows).names)
        require(
            not seen,
            f"The model trained on {first_few(seen or [])}, whose rows cannot score it or calibrate its sets. Choose "
            "another site with --domains or, if these rows are new, give their site a new name.",
        )
        self._saved, self._rows, self._batch_size = saved, rows, batch_size
        self._local, self._head = local_rows(saved, rows, batch_size)
        has_one_class = isinstance(saved.task, Classification) and len(np.unique(self._local.labels)) == 1
        self._metric = ACCURACY if has_one_class and not metric else saved.metric_for(rows, metric)

    def correct(self, reference: Reference, has_new_statistics: bool) -> tuple[Adaptation, Reference]:
        saved, local, before = self._saved, self._local, self._local.logits
        if has_new_statistics:
            local = local_rows(saved, self._rows, self._batch_size)[0]
        found, logits, correction = find_correction(local, saved.outputs(), self._metric, before)
        if correction is not None:
            local.add_to_head(self._head, correction)
        cuts = local_cuts(local, logits, reference)
        sites = [name for name in sites_of(self._rows).names if name and name != ONE_DOMAIN]
        calibrated = replace(reference, cuts=cuts, calibrated_on="local", cuts_if_adapted=[], local_sites=sites)
        if (sets := local.task.sets) is None:
            return found, reference
        sizes = sets.sizes(logits, calibrated.cut_for(REPORTED_COVERAGE, at_source_sites=False))
        size = float(np.average(sizes, weights=local.weights))
        return found | {"set_size": size if math.isfinite(size) else None}, calibrated


def local_rows(saved: SavedModel, dataset: datasets.Dataset, batch_size: int) -> tuple[LocalRows, nn.Linear]:
    labels = np.array(arrow_column(saved.with_own_labels(dataset), saved.task.labels.column).to_pylist(), float)
    groups = linked_rows(dataset)
    require(
        len(set(groups)) >= FEWEST_GROUPS,
        f"Cross-validation needs {FEWEST_GROUPS} groups or more, and the rows have {len(set(groups))}. Label others.",
    )
    weights = np.ones(len(dataset)) if (given := sampling_weights(dataset)) is None else given
    require(
        (weights > 0).all(),
        f"{np.sum(~(weights > 0))} labelled rows have no {WEIGHT_COLUMN}, so the score cannot be weighted. Label only "
        "the rows that have one or, if you drew the rows at random, remove that column.",
    )
    with saved.evaluator(batch_size) as evaluator:
        found = linear_head_of(evaluator, saved.model, saved.inputs_of(dataset))
    if found is None:
        raise UsageError("adapt needs a model whose logits are the output of a final nn.Linear. Train it further.")
    head, tables = found.layer, (found.logits, found.features, labels.reshape(len(labels), -1))
    offsets = np.array(logit_offsets(saved.classes, saved.outputs().thresholds))
    offsets = offsets if isinstance(saved.task, Classification) else np.zeros_like(offsets)
    return LocalRows(saved.task, *tables, groups, weights, offsets, head.bias is not None), head


def find_correction(
    local: LocalRows, outputs: Outputs, metric: Metric, original: np.ndarray
) -> tuple[Adaptation, np.ndarray, Correction | None]:
    """The report, the cross-validated logits of the model that results, and the correction if there is to be one.

    `original` are the logits from before any change of statistics. The loss decides, within each fold too, and the
    metric only reports.
    """
    task, rows, is_weighted = local.task, np.arange(len(local.logits)), bool(np.ptp(local.weights))
    penalty, tried = local.choose_penalty(rows), local.cross_validated()
    after = local.logits if penalty is None else tried
    copies = np.maximum(1, np.round(COPIES_OF_A_ROW * local.weights / local.weights.mean())) if is_weighted else 1

    def as_site(logits: np.ndarray) -> DomainOutputs:
        return part_of(from_tables(logits, local.labels, local.groups), np.repeat(rows, np.array(copies, int)))

    sides = {"before": original, "after": after}
    scores = {name: rescore(task, as_site(logits), outputs) for name, logits in sides.items()}
    require(not math.isnan(scores["before"][metric.name]), f"{metric.name} is undefined for these rows. Give another.")
    gain = paired_difference(task, metric, (as_site(original), outputs), (as_site(tried), outputs))

    def interval(name: str) -> list[float]:
        """That of the rows as they are, round the weighted score, and widened by Kish's design effect."""
        plain = rescore(task, from_tables(sides[name], local.labels, local.groups), outputs)
        widening = math.sqrt(np.mean(local.weights**2)) / local.weights.mean()
        ends = scores[name][metric.name] + widening * (
            np.array(score_interval(plain, metric.name)) - plain[metric.name]
        )
        return (ends.clip(0, 1) if metric.is_percent else ends).tolist()

    names, recalls = outputs.classes or [], {when: own.details.recall for when, own in scores.items()}
    found = {
        "metric": metric.name,
        **{name: values[metric.name] for name, values in scores.items()},
        "changed": penalty is not None,
        "intervals": {name: interval(name) for name in scores},
        "gain": gain.value,
        "gain_interval": gain.interval,
        "penalty": penalty,
        "rows": len(rows),
        "is_weighted": is_weighted,
        "recall": {
            name: {"rows": int(count), **{when: own[name] for when, own in recalls.items()}}
            for name, count in zip(names, local.class_sizes(rows), strict=False)
            if name in recalls["before"]
        },
        "missing_classes": [name for name in names if name not in recalls["before"]] * isinstance(task, RowClasses),
        "operating_points": operating_points(dict(scores)),
    }
    return found, after, None if penalty is None else local.fit(rows, penalty)


def local_cuts(local: LocalRows, logits: np.ndarray, earlier: Reference) -> list[float | None]:
    """For the site's own mix of classes, and for an even one, so that the commonest class does not decide alone."""
    if local.task.sets is None:
        return []
    nonconformity = local.task.sets.nonconformity_scores(logits, local.labels)
    cuts = np.array(weighted_cuts(nonconformity, local.weights, COVERAGES))
    if isinstance(local.task, Classification):
        sizes = local.class_sizes(np.arange(len(logits)))
        even = weighted_cuts(nonconformity, 1 / sizes[local.labels[:, 0].astype(int)], COVERAGES)
        cuts = np.maximum(cuts, np.minimum(even, nonconformity.max()))
        if sizes.min() < FEW_ROWS and earlier.cuts:  # such a class cannot show that it would be covered by less
            cuts = np.maximum(cuts, [math.inf if cut is None else cut for cut in earlier.cuts])
    return stored_cuts(cuts)
