"""Holding domains out, and splitting the rest as DomainBed does."""

import hashlib
import logging
from collections.abc import Sequence

import datasets
import numpy as np

from ..errors import first_few, require, unknown
from ..tasks import class_names, declared_task
from .given_splits import given_masks, given_test_rows, held_out_by, match_domains
from .groups import Groups, group_column_of, links_between_rows
from .leaks import describe_seen_rows, describe_unseen_classes, remove_seen_rows
from .sampling import rows_in_sample_order, sizes_with_ratio
from .source_labels import as_sources_define_it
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
    if given is None:
        sources, tested = ({name: order[name] for name in names} for names in (rows_of.keys() - held_out, held_out))
        sources = sources if is_independent else without_given_test_rows(dataset, sources)
        rows_of = _sampled(sources, max_rows_per_domain, domain_ratio) | _sampled(tested, max_held_out_rows)
        masks = _drawn_masks(dataset, rows_of, held_out, groups, seed, validation_fraction, held_out_rows, stratify)
    else:
        masks = {}
        for split, mask in given.items():
            own = {name: order[name][mask[order[name]]] for name in rows_of if mask[order[name]].any()}
            size = max_held_out_rows if split == "test" else max_rows_per_domain
            kept = _sampled(own, size, domain_ratio if split == "train" else None).values()
            masks[split] = np.isin(np.arange(len(dataset)), np.concatenate([[], *kept]))
    for remark in [] if is_independent else remove_seen_rows(masks, links, domains):
        logger.warning(remark)
    outside = {"test_domain": sorted(held_out), "skip_domain": sorted(skipped), "split_column": split_column}
    dataset = as_sources_define_it(dataset, outside | {"domain_column": domain_column})
    doubts = [*describe_seen_rows(masks, links), *describe_unseen_classes(dataset, masks)]
    for warning in (warnings := [] if held_out_rows == "out" else doubts):
        logger.warning(warning)
    return datasets.DatasetDict(
        {
            split: with_provenance(
                _select(dataset, mask), held_out=sorted(held_out), is_held_out=split == "test", warnings=warnings
            )
            for split, mask in masks.items()
        }
    )


def splits_row_by_row(dataset: object, independent_rows: bool | None, held_out_rows: str = "all") -> bool:
    is_protocol = read_provenance(dataset).get("is_benchmark", False) or held_out_rows != "all"
    return is_protocol if independent_rows is None else independent_rows


def without_given_test_rows(dataset: datasets.Dataset, sources: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if (is_test := given_test_rows(dataset)) is None:
        return sources
    kept = {name: rows[~is_test[rows]] for name, rows in sources.items() if not is_test[rows].all()}
    require(kept, "All rows of the source domains came as test rows. To train on them, set independent_rows.")
    if count := sum(map(len, sources.values())) - sum(map(len, kept.values())):
        logger.info("%d rows of the source domains came as test rows, so they neither train nor validate.", count)
    return kept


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
    classes = declared_task(dataset).labels.matrix(dataset) if isinstance(dataset, datasets.Dataset) else None
    require(not stratify or classes is not None, "stratify needs a `label` column of classes. Leave it out.")
    groups = groups or (Groups(np.arange(len(dataset))) if stratify else None)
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


def _select(dataset: datasets.Dataset, mask: np.ndarray) -> datasets.Dataset:
    return dataset.select(np.flatnonzero(mask), keep_in_memory=True)


def _domainbed_order(rows: int, seed: int, domain_index: int) -> np.ndarray:
    digest = hashlib.md5(f"({int(seed)}, {domain_index})".encode(), usedforsecurity=False).hexdigest()
    return np.random.RandomState(int(digest, 16) % 2**31).permutation(rows)
