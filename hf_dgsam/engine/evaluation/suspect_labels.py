"""Labels that a model disagrees with, though it never saw their site."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...common.types import Json
from ...tasks.base import Task
from ...tasks.classification import Classification
from ...tasks.outputs import DomainOutputs

ROWS_PER_CLASS, MOST_CLASSES, PARTS = 10, 20, 5
"""For a site's own correction of the logits."""
FEWEST_IN_A_CLASS, MOSTLY = 10, 0.7


class Suspects(NamedTuple):
    """The likeliest errors first."""

    rows: np.ndarray
    logits: np.ndarray
    doubts: np.ndarray
    """Minus the logarithm of the label's probability or, for a number, the size of the error."""


def rank_labels(task: Task, predicted: Mapping[str, DomainOutputs]) -> Suspects | None:
    """None for a task that cannot say how badly a label fits."""
    if task.sets is None:
        return None
    parts = []
    for found in predicted.values():
        logits = found.logits
        if isinstance(task, Classification):
            logits = _corrected(logits, found.labels[:, 0].astype(int))
        doubts = task.sets.nonconformity_scores(logits, found.labels)
        parts.append((found.rows, logits, doubts.reshape(len(logits), -1).max(axis=1)))
    rows, logits, doubts = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-doubts, kind="stable")
    return Suspects(rows[order], logits[order], doubts[order])


def _corrected(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A model's habitual mistakes at a far site are no errors of its labels, so the site's other rows correct them."""
    from scipy.special import log_softmax
    from sklearn.linear_model import LogisticRegression

    classes = logits.shape[1]
    if classes > MOST_CLASSES or len(labels) < ROWS_PER_CLASS * classes:
        return logits
    features, corrected = logits - logits.mean(axis=1, keepdims=True), log_softmax(logits, axis=1)
    features = (features - features.mean(axis=0)) / (features.std() or 1)
    parts = labels.argsort(kind="stable").argsort() % PARTS
    for part in range(PARTS):
        if len(known := np.unique(labels[parts != part])) > 1:
            model = LogisticRegression().fit(features[parts != part], labels[parts != part])
            corrected[np.ix_(parts == part, known)] = model.predict_log_proba(features[parts == part])
    return np.asarray(corrected)


def relabelled_classes(predicted: Mapping[str, DomainOutputs], classes: list[str]) -> Iterator[Json]:
    """Those that are mostly taken for one other class at one site, and mostly found at the others."""
    pairs = {site: (found.labels[:, 0].astype(int), found.logits.argmax(axis=1)) for site, found in predicted.items()}
    for site, (labels, guesses) in pairs.items():
        for label in np.flatnonzero(np.bincount(labels) >= FEWEST_IN_A_CLASS):
            shares = np.bincount(guesses[labels == label]) / (labels == label).sum()
            elsewhere = [(own[true == label] == label) for other, (true, own) in pairs.items() if other != site]
            recalls = [each.mean() for each in elsewhere if len(each)]
            if shares.argmax() != label and shares.max() >= MOSTLY and recalls and np.mean(recalls) > 0.5:
                taken_for = classes[shares.argmax()]
                yield {"domain": site, "label": classes[label], "taken_for": taken_for, "share": float(shares.max())}
