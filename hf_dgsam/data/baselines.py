"""Cheap models that a network must beat, and that show shortcuts: of words or length, or of colour and size."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache

import datasets
import numpy as np

from ..modalities import IMAGES, TEXTS, modality_of, require_modality
from ..tasks import label_table, task_of_data
from ..tasks.classification import Classification
from .sampling import rare_classes_first
from .site_spread import colour_and_size
from .tables.columns import read_domains, read_labels, undecoded

MOST_PICTURES, MOST_TEXTS, MOST_TEXTS_TIMES_CLASSES = 1500, 20_000, 400_000
"""To train on."""
NEVER = -20.0
"""The score of a class that no training row has."""
MOST_SITES, MOST_ROWS, FEWEST_ROWS, PARTS = 12, 200, 20, 4
"""For finding shortcuts. The rows are of one site."""
TELLING, CARRIED_OVER = 0.5, 0.5
"""The share of the way from guessing to perfect that a shortcut goes; and of that, the most that holds elsewhere."""

Measure = Callable[[list[int]], np.ndarray]
"""From rows to a table of one trait's values."""


def plain_traits(dataset: datasets.Dataset) -> dict[str, Measure]:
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
        "colour": lambda rows: np.array([measured(row)[0] for row in rows]),
        "size": lambda rows: np.array([measured(row)[1] for row in rows]),
    }


class Baseline:
    """`name` is None if the data has none."""

    def __init__(self, dataset: datasets.Dataset, balanced: bool, traits: dict[str, Measure] | None = None) -> None:
        """By default TF-IDF for texts, and all plain traits for pictures."""
        task, self._dataset, self._balanced = task_of_data(dataset), dataset, balanced
        labels = label_table(dataset) if task.row_losses else None
        self._labels = np.zeros((0, 0)) if labels is None else labels
        self._classes = len(task.output_names(dataset)) if isinstance(task, Classification) else None
        self._reads_words = traits is None and require_modality(dataset) is TEXTS
        self._traits = plain_traits(dataset) if traits is None else traits
        name = "TF-IDF" if self._reads_words else f"{' and '.join(self._traits)} alone"
        self.name = name if self._traits and labels is not None else None

    def fit(self, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Returns what gives other rows a linear model's scores, in the place of logits."""
        from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
        from sklearn.linear_model import Ridge
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        from sklearn.svm import LinearSVC

        most, steps, outputs = MOST_PICTURES, [StandardScaler()], self._classes or self._labels.shape[1]
        if self._reads_words:
            most = min(MOST_TEXTS, MOST_TEXTS_TIMES_CLASSES // outputs)
            words = HashingVectorizer(token_pattern=r"\w+", n_features=2**16, alternate_sign=False, norm=None)
            steps = [words, TfidfTransformer(sublinear_tf=True)]
        rows = np.random.default_rng(0).permutation(rows)[:most]
        labels = self._labels[rows]
        if self._classes is None:
            ridge = make_pipeline(*steps, Ridge()).fit(self._read(rows), 2 * labels - 1 if outputs > 1 else labels)
            return lambda others: ridge.predict(self._read(others)).reshape(-1, outputs)
        present, weights = np.unique(labels).astype(int), "balanced" if self._balanced else None
        machine = make_pipeline(*steps, LinearSVC(C=0.3, tol=0.01, class_weight=weights, random_state=0))
        if len(present) > 1:
            with warnings.catch_warnings(action="ignore"):  # a baseline need not converge
                machine.fit(self._read(rows), labels[:, 0].astype(int))

        def scores(others: np.ndarray) -> np.ndarray:
            found = np.full((len(others), outputs), NEVER)
            own = machine.decision_function(self._read(others)) if len(present) > 1 else 0
            found[:, present] = np.column_stack([-own, own]) if len(present) == 2 else own
            return found

        return scores

    def _read(self, rows: np.ndarray) -> list[str] | np.ndarray:
        if self._reads_words:
            return TEXTS.texts(self._dataset, rows.tolist())
        return np.hstack([measure(rows.tolist()) for measure in self._traits.values()])


def _skill(guesses: np.ndarray, labels: np.ndarray) -> float:
    """Balanced accuracy, where guessing is 0 and perfect is 1."""
    recalls = [np.mean(guesses[labels == each] == each) for each in np.unique(labels)]
    return float((sum(recalls) - 1) / (len(recalls) - 1))


def find_shortcuts(dataset: datasets.Dataset) -> Iterator[str]:
    """Traits that give the class away within each site, but in another way from site to site. No site is named."""
    if not (isinstance((task := task_of_data(dataset)), Classification) and modality_of(dataset)):
        return
    labels, classes, rng = np.asarray(read_labels(dataset)), task.labels.matrix(dataset), np.random.default_rng(0)
    by_site = list(read_domains(dataset, "domain").rows().values())[:MOST_SITES]
    sites = [rare_classes_first(rng.permutation(rows), classes)[:MOST_ROWS] for rows in by_site]
    sites = [own for own in sites if len(own) >= FEWEST_ROWS and np.ptp(labels[own])]
    sites = [own[labels[own].argsort(kind="stable")] for own in sites]
    for name, trait in plain_traits(dataset).items() if sites[1:] else ():
        model, within, across = Baseline(dataset, balanced=True, traits={name: trait}), [], []
        for rows in sites:
            parts, guesses = np.arange(len(rows)) % PARTS, np.zeros(len(rows))
            for part in range(PARTS):
                guesses[parts == part] = model.fit(rows[parts != part])(rows[parts == part]).argmax(axis=1)
            within.append(_skill(guesses, labels[rows]))
            others = np.concatenate([own for own in sites if own is not rows])
            across.append(_skill(model.fit(others)(rows).argmax(axis=1), labels[rows]))
        # A trait that holds at most sites and fails at one is a shortcut too.
        telling = [own for own in within if own >= TELLING]
        if 2 * len(telling) >= len(sites) and min(across) < CARRIED_OVER * np.mean(telling):
            yield (
                f"{name} alone gives the class away within {len(telling)} of {len(sites)} sites, where it removes "
                f"{np.mean(telling):.0%} of a guess's errors. Learnt from the other sites, it removes only "
                f"{max(0, min(across)):.0%} at one. A model may take this shortcut, and fail at a new site."
            )
