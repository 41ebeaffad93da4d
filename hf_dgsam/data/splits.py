"""Holding domains out, and splitting the rest as DomainBed does."""

import hashlib
import logging
from collections.abc import Sequence

import datasets
import numpy as np

from ..common.names import match_name
from ..errors import first_few, require, unknown
from ..tables.columns import read_domains
from ..tables.provenance import with_provenance
from ..tasks import class_names, declared_task
from .given_splits import given_masks, held_out_by
from .groups import Groups, with_groups
from .leaks import find_leaks
from .sampling import rows_in_sample_order, sizes_with_ratio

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
    domain_ratio: float | None = None,
    split_column: str | None = None,
) -> datasets.DatasetDict:
    """Split into `train` and `validation` (both from the source domains) and `test`.

    Args:
        dataset: Rows with a domain column, such as those from `load_domain_dataset`.
        test_domain: One name, several, or None to hold nothing out.
        seed: DomainBed's trial seed: the same seed gives the same validation rows as there.
        validation_fraction: The share of each source domain that validates.
        domain_column: The column that holds the domain.
        group_column: Rows that share this value, such as a patient, stay on one side of the validation split.
        held_out_rows: "all"; "in" for the 80% that DomainBed scores; or "out" for the other 20%.
        stratify: Give every class with two rows, or groups, in a domain its share of that domain's validation.
        max_rows_per_domain: Split a sample of this many rows of each source domain, with classes in proportion.
        max_held_out_rows: Likewise for each held-out domain.
        skip_domain: Domains that go into no split.
        domain_ratio: Thin the source domains until the largest has this many times the rows of the smallest.
        split_column: A column that says train, val or test, which then decides in the place of `test_domain` and
            `validation_fraction`. Rows with any other value go into no split.

    Returns:
        The three splits. The trainer refuses `test` as validation data.

    Example:
        ```python
        splits = leave_one_domain_out(dataset, test_domain="sketch", seed=0)
        ```
    """
    require(
        0 <= validation_fraction < 1, f"validation_fraction must be at least 0 and below 1, not {validation_fraction}."
    )
    require(seed >= 0, f"seed must be 0 or more, not {seed}.")
    if held_out_rows not in ("all", "in", "out"):
        raise unknown("held_out_rows", held_out_rows, ["all", "in", "out"])
    require(domain_ratio is None or domain_ratio >= 1, f"domain_ratio must be 1 or more, not {domain_ratio}.")
    domains = read_domains(dataset, domain_column)
    held_out, skipped = (match_domains(asked, sorted(domains.names)) for asked in (test_domain, skip_domain))
    given = None if split_column is None else given_masks(dataset, split_column)
    if given is not None:
        asked, held_out = held_out, held_out_by(given, domains, str(split_column)) - skipped
        require(asked in (set(), held_out), "split_column decides what is held out. Leave test_domain out.")
        require(held_out_rows == "all", "split_column decides which rows are scored. Leave held_out_rows out.")
    require(
        not held_out & skipped, f"{first_few(sorted(held_out & skipped))} is both held out and skipped. Choose one."
    )
    rows_of = {name: rows for name, rows in domains.rows().items() if name not in skipped}
    require(
        rows_of.keys() - held_out,
        f"No domain is left to train on: the data has only {sorted(rows_of)}. Hold out fewer.",
    )
    is_sampled = (max_rows_per_domain, max_held_out_rows, domain_ratio) != (None, None, None)
    order = rows_in_sample_order(dataset, domain_column, seed) if is_sampled else rows_of
    groups = None if group_column is None else Groups(dataset, group_column)
    if given is None:
        sources, tested = ({name: order[name] for name in names} for names in (rows_of.keys() - held_out, held_out))
        rows_of = _sampled(sources, max_rows_per_domain, domain_ratio) | _sampled(tested, max_held_out_rows)
        masks = _drawn_masks(dataset, rows_of, held_out, groups, seed, validation_fraction, held_out_rows, stratify)
    else:
        masks = {}
        for split, mask in given.items():
            own = {name: order[name][mask[order[name]]] for name in rows_of if mask[order[name]].any()}
            size = max_held_out_rows if split == "test" else max_rows_per_domain
            kept = _sampled(own, size, domain_ratio if split == "train" else None).values()
            masks[split] = np.isin(np.arange(len(dataset)), np.concatenate([[], *kept]))
    warnings = (
        [] if held_out_rows == "out" else [*find_leaks(dataset, masks), *(groups.shared(masks) if groups else [])]
    )
    for warning in warnings:
        logger.warning(warning)
    dataset = with_groups(dataset, group_column)
    return datasets.DatasetDict(
        {
            split: with_provenance(
                _select(dataset, mask), held_out=sorted(held_out), is_held_out=split == "test", warnings=warnings
            )
            for split, mask in masks.items()
        }
    )


def _sampled(order: dict[str, np.ndarray], most: int | None, ratio: float | None = None) -> dict[str, np.ndarray]:
    require(most is None or most > 0, "A sample must have 1 row or more.")
    sizes = {name: len(rows[:most]) for name, rows in order.items()}
    sizes = sizes if ratio is None else sizes_with_ratio(sizes, ratio)
    return {name: np.sort(order[name][:size]) for name, size in sizes.items()}


def _drawn_masks(
    dataset: datasets.Dataset,
    rows_of: dict[str, np.ndarray],
    held_out: set[str],
    groups: Groups | None,
    seed: int,
    validation_fraction: float,
    held_out_rows: str,
    stratify: bool | None,
) -> dict[str, np.ndarray]:
    in_test, in_validation, in_source = np.zeros((3, len(dataset)), dtype=bool)
    classes = declared_task(dataset).label_matrix(dataset) if isinstance(dataset, datasets.Dataset) else None
    require(not stratify or classes is not None, "stratify needs a `label` column of classes. Leave it out.")
    groups = groups or (Groups(dataset, None) if stratify else None)
    too_small: list[str] = []
    incomplete: list[str] = []
    for index, name in enumerate(sorted(rows_of)):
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

    return {"train": in_source & ~in_validation, "validation": in_validation, "test": in_test}


def match_domains(asked: str | int | Sequence[str] | None, names: list[str]) -> set[str]:
    listed = [] if asked is None else [asked] if isinstance(asked, str | int) else asked
    return {match_name(name, names, "domain") for name in listed}


def _select(dataset: datasets.Dataset, mask: np.ndarray) -> datasets.Dataset:
    return dataset.select(np.flatnonzero(mask), keep_in_memory=True)


def _domainbed_order(rows: int, seed: int, domain_index: int) -> np.ndarray:
    digest = hashlib.md5(f"({int(seed)}, {domain_index})".encode(), usedforsecurity=False).hexdigest()
    return np.random.RandomState(int(digest, 16) % 2**31).permutation(rows)
