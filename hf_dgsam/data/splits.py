"""Holding domains out, and splitting the rest as DomainBed does."""

import hashlib
import logging
from collections.abc import Iterable, Sequence

import datasets
import numpy as np

from ..errors import first_few, require, unknown
from ..tasks import class_names, declared_task
from .given_splits import given_masks, held_out_by, match_domains, without_given_test_rows
from .groups import Groups, describe_seen_rows, group_column_of, links_between_rows, remove_seen_rows
from .sampling import rows_in_sample_order, sizes_with_ratio
from .source_labels import as_sources_define_it, describe_unseen_classes
from .tables.columns import read_domains
from .tables.provenance import read_provenance, with_provenance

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
    independent_rows: bool | None = None,
) -> datasets.DatasetDict:
    """Split into `train` and `validation` (both from the source domains) and `test`.

    Args:
        dataset: Rows with a domain column, such as those from `load_domain_dataset`.
        test_domain: One name, several, or None to hold nothing out.
        seed: DomainBed's trial seed: the same seed gives the same validation rows as there.
        validation_fraction: The share of each source domain that validates.
        domain_column: The column that holds the domain.
        group_column: Rows that share this value, such as a patient, stay on one side of every split. By default, a
            column such as `patient_id`, or a further level of folders.
        held_out_rows: "all"; "in" for the 80% that DomainBed scores; or "out" for the other 20%.
        stratify: Give every class with two rows, or groups, in a domain its share of that domain's validation.
        max_rows_per_domain: Split a sample of this many rows of each source domain, with classes in proportion.
        max_held_out_rows: Likewise for each held-out domain.
        skip_domain: Domains that go into no split.
        domain_ratio: Thin the source domains until the largest has this many times the rows of the smallest.
        split_column: A column that says train, val or test, which then decides in the place of `test_domain` and
            `validation_fraction`. Rows with any other value go into no split.
        independent_rows: Split row by row, as DomainBed does. That is the default for a benchmark. Otherwise copies
            and groups stay on one side, and a source domain's own test rows are left out.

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
    is_independent = splits_row_by_row(dataset, independent_rows, held_out_rows)
    group_column = group_column if is_independent else group_column_of(dataset, group_column)
    dataset = with_provenance(dataset, group_column=group_column and group_column_of(dataset, group_column))
    links = links_between_rows(dataset)
    together = links.get("group", None if is_independent else links.get("copy"))
    groups = Groups(together) if together is not None and (group_column or np.bincount(together).max() > 1) else None
    warns = held_out_rows != "out"
    if given is None:
        sources = {name: order[name] for name in rows_of.keys() - held_out}
        sources = sources if is_independent else without_given_test_rows(dataset, sources)
        sources = _sampled(sources, max_rows_per_domain, domain_ratio)
        tested = _sampled({name: order[name] for name in held_out}, max_held_out_rows)
        shuffled = _shuffled_as_in_domainbed(sources | tested, seed)
        in_test = _mask(dataset, [_scored_part(shuffled[name], held_out_rows) for name in tested])
        sources = {name: shuffled[name] for name in sorted(sources)}
        in_validation = _validation_mask(dataset, sources, groups, validation_fraction, stratify, warns)
        in_training = _mask(dataset, sources.values()) & ~in_validation
        masks = {"train": in_training, "validation": in_validation, "test": in_test}
    else:
        masks = {}
        for split, mask in given.items():
            own = {name: order[name][mask[order[name]]] for name in rows_of if mask[order[name]].any()}
            size = max_held_out_rows if split == "test" else max_rows_per_domain
            masks[split] = _mask(dataset, _sampled(own, size, domain_ratio if split == "train" else None).values())
    for remark in [] if is_independent else remove_seen_rows(masks, links, domains):
        logger.warning(remark)
    outside = {"test_domain": sorted(held_out), "skip_domain": sorted(skipped), "split_column": split_column}
    dataset = as_sources_define_it(dataset, outside | {"domain_column": domain_column})
    warnings = [*describe_seen_rows(masks, links), *describe_unseen_classes(dataset, masks)] if warns else []
    for warning in warnings:
        logger.warning(warning)
    splits = datasets.DatasetDict()
    for split, mask in masks.items():
        rows = dataset.select(np.flatnonzero(mask), keep_in_memory=True)
        splits[split] = with_provenance(rows, held_out=sorted(held_out), is_held_out=split == "test", warnings=warnings)
    return splits


def splits_row_by_row(dataset: object, independent_rows: bool | None, held_out_rows: str = "all") -> bool:
    is_protocol = read_provenance(dataset).get("is_benchmark", False) or held_out_rows != "all"
    return is_protocol if independent_rows is None else independent_rows


def _sampled(order: dict[str, np.ndarray], most: int | None, ratio: float | None = None) -> dict[str, np.ndarray]:
    require(most is None or most > 0, "A sample must have 1 row or more.")
    sizes = {name: len(rows[:most]) for name, rows in order.items()}
    sizes = sizes if ratio is None else sizes_with_ratio(sizes, ratio)
    return {name: np.sort(order[name][:size]) for name, size in sizes.items()}


def _mask(dataset: datasets.Dataset, parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.isin(np.arange(len(dataset)), np.concatenate([np.zeros(0, int), *parts]))


def _shuffled_as_in_domainbed(rows_of: dict[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    shuffled = {}
    for index, name in enumerate(sorted(rows_of)):
        digest = hashlib.md5(f"({int(seed)}, {index})".encode(), usedforsecurity=False).hexdigest()
        shuffled[name] = np.random.RandomState(int(digest, 16) % 2**31).permutation(rows_of[name])
    return shuffled


def _scored_part(rows: np.ndarray, held_out_rows: str) -> np.ndarray:
    cut = int(len(rows) * DOMAINBED_FRACTION)
    return {"all": rows, "in": rows[cut:], "out": rows[:cut]}[held_out_rows]


def _validation_mask(
    dataset: datasets.Dataset,
    sources: dict[str, np.ndarray],
    groups: Groups | None,
    fraction: float,
    stratify: bool | None,
    warns_of_classes: bool,
) -> np.ndarray:
    """Each domain's rows join in their order."""
    classes, mask = declared_task(dataset).labels.matrix(dataset), np.zeros(len(dataset), dtype=bool)
    require(not stratify or classes is not None, "stratify needs a `label` column of classes. Leave it out.")
    groups = groups or (Groups(np.arange(len(dataset))) if stratify else None)
    too_small, incomplete = [], []
    for name, rows in sources.items():
        if stratify and groups is not None and classes is not None:
            taken = groups.take_by_class(rows, classes[rows], fraction)
        else:
            wanted = int(len(rows) * fraction)
            taken = rows[:wanted] if groups is None else groups.take(rows, wanted)
        require(
            len(taken) < len(rows),
            f"All rows of {name!r} belong to groups that validate in other domains. Try another seed or a lower "
            "validation_fraction.",
        )
        mask[taken] = True
        if fraction and not len(taken):
            too_small.append(repr(name))
        elif fraction and classes is not None and warns_of_classes:
            absent = np.array(class_names(dataset))[classes[rows].any(axis=0) & ~classes[taken].any(axis=0)]
            if len(absent):
                incomplete.append(f"{name} ({first_few(absent.tolist(), 3)})")
    if too_small:
        logger.warning("%s: too few rows or groups to give any to validation.", first_few(too_small, 5))
    if incomplete:
        advice = "They have too few rows or groups." if stratify else "Set stratify to give each class its share."
        shown = first_few(incomplete, 5)
        logger.warning("The validation rows of %d domain(s) lack a class: %s. %s", len(incomplete), shown, advice)
    return mask
