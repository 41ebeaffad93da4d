"""Samples of a domain's rows."""

import zlib

import datasets
import numpy as np

from .columns import class_names, group_rows, read_domains, read_labels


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
