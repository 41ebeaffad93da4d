"""Holding domains out, and splitting the rest as DomainBed does."""

import hashlib
import logging
from collections.abc import Sequence

import datasets
import numpy as np

from ..common.names import match_name
from ..errors import first_few, require, unknown
from .columns import class_names, label_matrix, read_domains
from .groups import Groups
from .leaks import find_leaks
from .provenance import with_provenance
from .sampling import rows_in_sample_order

logger = logging.getLogger(__name__)

DOMAINBED_FRACTION = 0.2


def leave_one_domain_out(
    dataset: datasets.Dataset,
    test_domain: str | int | Sequence[str] | None,
    *,
    seed: int = 0,
    validation_fraction: float = 0.2,
    domain_column: str = "domain",
    group_column: str | None = None,
    held_out_rows: str = "all",
    stratify: bool | None = False,
    max_rows_per_domain: int | None = None,
    max_held_out_rows: int | None = None,
    skip_domain: str | Sequence[str] | None = None,
) -> datasets.DatasetDict:
    """Split into `train` and `validation` (both from the source domains) and `test`.

    Args:
        test_domain: One name, several, or None to hold nothing out.
        seed: DomainBed's trial seed: the same seed gives the same validation rows as there.
        group_column: Rows that share this value, such as a patient, stay on one side of the validation split.
        held_out_rows: "all"; "in" for the 80% that DomainBed scores; or "out" for the other 20%.
        stratify: Give every class with two rows, or groups, in a domain its share of that domain's validation.
        max_rows_per_domain: Split a sample of this many rows of each source domain, with classes in proportion.
        max_held_out_rows: Likewise for each held-out domain.
        skip_domain: Domains that go into no split.
    """
    require(
        0 <= validation_fraction < 1, f"validation_fraction must be at least 0 and below 1, not {validation_fraction}."
    )
    require(seed >= 0, f"seed must be 0 or more, not {seed}.")
    if held_out_rows not in ("all", "in", "out"):
        raise unknown("held_out_rows", held_out_rows, ["all", "in", "out"])
    rows_of = read_domains(dataset, domain_column).rows()
    held_out, skipped = (match_domains(asked, sorted(rows_of)) for asked in (test_domain, skip_domain))
    require(
        not held_out & skipped, f"{first_few(sorted(held_out & skipped))} is both held out and skipped. Choose one."
    )
    names = sorted(rows_of.keys() - skipped)
    if max_rows_per_domain is not None or max_held_out_rows is not None:
        for name, rows in rows_in_sample_order(dataset, domain_column, seed).items():
            size = max_held_out_rows if name in held_out else max_rows_per_domain
            require(size is None or size > 0, f"A sample must have 1 row or more, not {size}.")
            rows_of[name] = np.sort(rows[:size])
    require(len(held_out) < len(names), f"No domain is left to train on: the data has only {names}. Hold out fewer.")

    in_test, in_validation, in_source = np.zeros((3, len(dataset)), dtype=bool)
    groups = None if group_column is None else Groups(dataset, group_column)
    classes = label_matrix(dataset) if isinstance(dataset, datasets.Dataset) else None
    require(not stratify or classes is not None, "stratify needs a `label` column of classes. Leave it out.")
    groups = groups or (Groups(dataset, None) if stratify else None)
    too_small: list[str] = []
    incomplete: list[str] = []
    for index, name in enumerate(names):
        rows = rows_of[name][_domainbed_order(len(rows_of[name]), seed, index)]
        if name in held_out:
            cut = int(len(rows) * DOMAINBED_FRACTION)
            in_test[{"all": rows, "in": rows[cut:], "out": rows[:cut]}[held_out_rows]] = True
            continue
        in_source[rows], wanted = True, int(len(rows) * validation_fraction)
        if stratify and groups is not None and classes is not None:
            in_validation[groups.take_by_class(rows, classes[rows], validation_fraction)] = True
        else:
            in_validation[rows[:wanted] if groups is None else groups.take(rows, wanted)] = True
        require(
            not in_validation[rows].all(),
            f"All rows of {name!r} belong to groups that validate in other domains. Try another seed or a lower "
            "validation_fraction.",
        )
        if validation_fraction and not in_validation[rows].any():
            too_small.append(repr(name))
        elif validation_fraction and classes is not None:
            absent = classes[rows].any(axis=0) & ~classes[rows[in_validation[rows]]].any(axis=0)
            incomplete += [f"{name} ({first_few(np.array(class_names(dataset))[absent].tolist(), 3)})"] * bool(
                absent.any()
            )
    if too_small:
        logger.warning("%s: too few rows or groups to give any to validation.", first_few(too_small, 5))
    if incomplete and held_out_rows != "out":
        advice = "They have too few rows or groups." if stratify else "Set stratify to give each class its share."
        logger.warning(
            "The validation rows of %d domain(s) lack a class: %s. %s",
            len(incomplete),
            first_few(incomplete, 5),
            advice,
        )

    masks = {"train": in_source & ~in_validation, "validation": in_validation, "test": in_test}
    warnings = (
        []
        if held_out_rows == "out"
        else [*find_leaks(dataset, masks), *(groups.shared(in_source, in_test) if groups else [])]
    )
    for warning in warnings:
        logger.warning(warning)
    return datasets.DatasetDict(
        {
            split: with_provenance(
                _select(dataset, mask), held_out=sorted(held_out), is_held_out=split == "test", warnings=warnings
            )
            for split, mask in masks.items()
        }
    )


def match_domains(asked: str | int | Sequence[str] | None, names: list[str]) -> set[str]:
    listed = [] if asked is None else [asked] if isinstance(asked, str | int) else asked
    return {match_name(name, names, "domain") for name in listed}


def _select(dataset: datasets.Dataset, mask: np.ndarray) -> datasets.Dataset:
    return dataset.select(np.flatnonzero(mask), keep_in_memory=True)


def _domainbed_order(rows: int, seed: int, domain_index: int) -> np.ndarray:
    digest = hashlib.md5(f"({int(seed)}, {domain_index})".encode(), usedforsecurity=False).hexdigest()
    return np.random.RandomState(int(digest, 16) % 2**31).permutation(rows)
