"""Keeping what a model has trained on out of its scores."""

from collections.abc import Iterator, Mapping

import datasets
import numpy as np

from ..errors import first_few, require
from ..tasks import class_names
from .tables.columns import Domains, read_labels

SEEN_IN = {"validation": ("train",), "test": ("train", "validation")}
SPLIT_NAMES = {"validation": "validation", "test": "held-out"}
CURES = {
    "copy": "`hf-dgsam inspect` lists the copies",
    "group": "If each site numbers its own patients, put the site's name before the numbers",
}


def seen_rows(masks: Mapping[str, np.ndarray], split: str, ids: np.ndarray) -> np.ndarray:
    """Marks the rows of `split` whose id is also on an earlier side."""
    return masks[split] & np.isin(ids, ids[np.any([masks[each] for each in SEEN_IN[split]], axis=0)])


def remove_seen_rows(
    masks: dict[str, np.ndarray],
    links: Mapping[str, np.ndarray],
    domains: Domains,
    way_out: str = "set independent_rows",
) -> list[str]:
    """`links` are each row's number as a `copy` and in a `group`. The scored side gives way, so it decides nothing."""
    remarks = []
    for split, (kind, ids) in ((split, link) for split in SEEN_IN for link in links.items()):
        seen, sizes = seen_rows(masks, split, ids), np.bincount(domains.ids, masks[split], len(domains.names))
        shares = np.bincount(domains.ids, seen, len(sizes)) / sizes.clip(min=1)
        # So many shared groups are more likely shared numbers.
        lost = np.array(domains.names)[shares > 0.5 if kind == "group" else shares == 1].tolist()
        require(
            split != "test" or not lost,
            f"Most rows of the held-out {first_few(lost, 5)} have a {kind} in a source domain, so they cannot test "
            f"the model. {CURES[kind]}; or {way_out}.",
        )
        if seen.any():
            remarks += [f"{seen.sum()} {SPLIT_NAMES[split]} rows are not scored, since each has a {kind} in training."]
        masks[split] = masks[split] & ~seen
    return remarks


def describe_seen_rows(masks: Mapping[str, np.ndarray], links: Mapping[str, np.ndarray]) -> Iterator[str]:
    """For a protocol that keeps them."""
    for split, (kind, ids) in ((split, link) for split in SEEN_IN for link in links.items()):
        if count := seen_rows(masks, split, ids).sum():
            yield (
                f"{count} of the {masks[split].sum()} {SPLIT_NAMES[split]} rows have a {kind} in a source domain's "
                "training. Rows are split independently, as in a benchmark's protocol, which flatters that score."
            )


def describe_unseen_classes(dataset: datasets.Dataset, masks: Mapping[str, np.ndarray]) -> Iterator[str]:
    labels, classes = read_labels(dataset), class_names(dataset)
    if labels is not None and classes and len(unseen := np.setdiff1d(labels[masks["test"]], labels[masks["train"]])):
        names = [classes[number] if number >= 0 else "one that the model lacks" for number in unseen]
        yield (
            f"{np.isin(labels[masks['test']], unseen).sum()} held-out rows are of a class with no training row "
            f"({first_few(names, 5)}), so the model cannot get them right."
        )
