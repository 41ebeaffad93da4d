"""Cheap models that a network must beat, and that show shortcuts: of words or length, or of colour and size."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import datasets
import numpy as np

from ..modalities import IMAGES, TEXTS, require_modality
from ..tasks import label_table, task_of_data
from ..tasks.classification import Classification
from .site_spread import colour_and_size
from .tables.columns import undecoded

MOST_PICTURES, MOST_TEXTS, MOST_TEXTS_TIMES_CLASSES = 1500, 20_000, 400_000
"""To train on."""
NEVER = -20.0
"""The score of a class that no training row has."""

Features = Callable[[Sequence[int]], Any]
"""From rows to what a scikit-learn pipeline takes."""


def linear_scores(
    features: Any, labels: np.ndarray, classes: int | None, balanced: bool
) -> Callable[[Any], np.ndarray]:
    """A linear model's scores, in the place of logits. `classes` is their number, if a row has one."""
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC

    if classes is None:
        ridge = Ridge().fit(features, 2 * labels - 1 if labels.shape[1] > 1 else labels)
        return lambda new: ridge.predict(new).reshape(-1, labels.shape[1])
    present, machine = np.unique(labels).astype(int), LinearSVC(C=0.3, tol=0.01, random_state=0)
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore"):  # a baseline need not converge
            machine.set_params(class_weight="balanced" if balanced else None).fit(features, labels[:, 0].astype(int))

    def scores(new: Any) -> np.ndarray:
        found, own = np.full((new.shape[0], classes), NEVER), machine.decision_function(new) if present[1:].size else 0
        found[:, present] = np.column_stack([-own, own]) if len(present) == 2 else own
        return found

    return scores


def plain_traits(dataset: datasets.Dataset) -> dict[str, Features]:
    """Colour and size for pictures, and length for texts. Each row is measured once."""
    modality, stored = require_modality(dataset), undecoded(dataset)
    if modality is TEXTS:
        return {"length": lambda rows: np.log1p([[len(text)] for text in TEXTS.texts(dataset, rows)])}
    if modality is not IMAGES:
        return {}

    @cache
    def measured(row: int) -> tuple[np.ndarray, np.ndarray]:
        colour, size = colour_and_size(picture := IMAGES.picture(stored[row]))
        return colour, np.append(size, np.log(picture.size))

    return {
        "colour": lambda rows: np.array([measured(int(row))[0] for row in rows]),
        "size": lambda rows: np.array([measured(int(row))[1] for row in rows]),
    }


class Baseline:
    """`name` is None if the data has none."""

    def __init__(self, dataset: datasets.Dataset, balanced: bool, traits: dict[str, Features] | None = None) -> None:
        """By default TF-IDF for texts, and all plain traits for pictures."""
        task, self._dataset, self._balanced = task_of_data(dataset), dataset, balanced
        self._labels: Any = label_table(dataset) if task.row_losses else None
        self._classes = len(task.output_names(dataset)) if isinstance(task, Classification) else None
        self._reads_words = traits is None and require_modality(dataset) is TEXTS
        self._traits = plain_traits(dataset) if traits is None else traits
        name = "TF-IDF" if self._reads_words else f"{' and '.join(self._traits)} alone"
        self.name = name if self._traits and self._labels is not None else None

    def fit(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Returns what scores other rows."""
        from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        most, steps = MOST_PICTURES, [StandardScaler()]
        if self._reads_words:
            most = min(MOST_TEXTS, MOST_TEXTS_TIMES_CLASSES // (self._classes or self._labels.shape[1]))
            words = HashingVectorizer(token_pattern=r"\w+", n_features=2**16, alternate_sign=False, norm=None)
            steps = [words, TfidfTransformer(sublinear_tf=True)]
        rows, pipeline = np.random.default_rng(0).permutation(rows)[:most], make_pipeline(*steps)
        scores = linear_scores(
            pipeline.fit_transform(self._read(rows)), self._labels[rows], self._classes, self._balanced
        )
        return lambda others: scores(pipeline.transform(self._read(others)))

    def _read(self, rows: Any) -> Any:
        if self._reads_words:
            return TEXTS.texts(self._dataset, rows)
        return np.hstack([measure(rows) for measure in self._traits.values()])
