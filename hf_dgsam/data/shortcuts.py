"""Plain traits that give the class away within each site, but in another way from site to site."""

from collections.abc import Iterator

import datasets
import numpy as np

from ..modalities import modality_of
from ..tasks import task_of_data
from ..tasks.classification import Classification
from .baselines import Baseline, plain_traits
from .sampling import rare_classes_first
from .tables.columns import read_domains, read_labels

MOST_SITES, MOST_ROWS, FEWEST_ROWS, PARTS = 12, 200, 20, 4
"""The rows are of one site."""
TELLING, CARRIED_OVER = 0.5, 0.5
"""The share of the way from guessing to perfect that a shortcut goes; and of that, the most that holds elsewhere."""


def _skill(guesses: np.ndarray, labels: np.ndarray) -> float:
    """Balanced accuracy, where guessing is 0 and perfect is 1."""
    recalls = [np.mean(guesses[labels == each] == each) for each in np.unique(labels)]
    return float((sum(recalls) - 1) / (len(recalls) - 1))


def find_shortcuts(dataset: datasets.Dataset) -> Iterator[str]:
    """They name no site."""
    if not (isinstance((task := task_of_data(dataset)), Classification) and modality_of(dataset)):
        return
    labels, classes, rng = np.asarray(read_labels(dataset)), task.labels.matrix(dataset), np.random.default_rng(0)
    by_site = list(read_domains(dataset, "domain").rows().values())[:MOST_SITES]
    sites = [rare_classes_first(rng.permutation(rows), classes)[:MOST_ROWS] for rows in by_site]
    sites = [
        own[labels[own].argsort(kind="stable")] for own in sites if len(own) >= FEWEST_ROWS and np.ptp(labels[own])
    ]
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
