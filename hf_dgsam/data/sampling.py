"""Samples of a domain's rows."""

import zlib

import datasets
import numpy as np

from ..errors import require
from ..tasks import class_names
from .tables.columns import group_rows, read_domains, read_labels


def sample_order(rows: np.ndarray, labels: np.ndarray | None, domain: str, seed: int) -> np.ndarray:
    """The rows in an order of which every beginning is a sample: one row of each class, then all in proportion.

    So a larger sample holds the smaller ones, whose features are then in the cache.
    """
    shuffled = np.random.default_rng([seed, zlib.crc32(domain.encode(errors="replace"))]).permutation(rows)
    if labels is None:
        return shuffled
    _, classes, sizes = np.unique(labels[shuffled], return_inverse=True, return_counts=True)
    shares = np.empty(len(rows))
    for members in group_rows(classes, len(sizes)):
        shares[members] = np.arange(len(members)) / len(members)
    return shuffled[np.argsort(shares, kind="stable")]


def rows_in_sample_order(dataset: datasets.Dataset, domain_column: str, seed: int) -> dict[str, np.ndarray]:
    labels = read_labels(dataset) if class_names(dataset) else None
    rows_of = read_domains(dataset, domain_column).rows()
    return {name: sample_order(rows, labels, name, seed) for name, rows in rows_of.items()}


def sizes_with_ratio(sizes: dict[str, int], ratio: float) -> dict[str, int]:
    """Sizes whose largest is `ratio` times the smallest, by thinning alone.

    Each domain keeps its place between the two on a log scale. Domains that are all alike spread evenly, by name.
    """
    names = sorted(sizes)
    counts = np.array([sizes[name] for name in names])
    require(len(names) > 1 or ratio == 1, "domain_ratio needs two source domains or more. Leave it out.")
    present = counts.max() / counts.min()
    places = np.log(counts.max() / counts) / np.log(present) if present > 1 else np.linspace(0, 1, len(names))
    largest = min(counts.max(), counts.min() * ratio)
    require(
        largest >= ratio, f"domain_ratio={ratio:g} would leave a domain no row. Lower it to {counts.max()} or less."
    )
    return dict(zip(names, np.rint(largest * ratio**-places).astype(int).tolist(), strict=True))


def rare_classes_first(rows: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """The rows in an order of which every beginning has the classes as evenly as it can."""
    if classes is None:
        return rows
    place_in_class = np.where(classes[rows], classes[rows].cumsum(axis=0), len(rows)).min(axis=1)
    return rows[place_in_class.argsort(kind="stable")]
