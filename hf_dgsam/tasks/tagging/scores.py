"""Accuracy per word, and the F1 of whole entities."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...metrics.details import Details, Mistake, resampled_interval
from ..curves import LISTED_ROWS, frequent_confusions, largest
from ..outputs import DomainOutputs
from ..structured import worst_rows

PREFIXED = re.compile(r"([BIMESLU])(?:[-_](.+))?")
UNKNOWN_TAG = "S-?"
"""For one that the model lacks: an entity that is never found."""


class Tagged(NamedTuple):
    """One text's tags, by number."""

    predicted: np.ndarray
    true: np.ndarray


def is_entity_tag(tag: str) -> bool:
    return tag == "O" or bool(PREFIXED.fullmatch(tag))


def marks_entities(tags: Sequence[str]) -> bool:
    """Whether these are tags of BIO, IOBES, BMES or BILOU."""
    return len(tags) > 1 and all(map(is_entity_tag, tags)) and any(tag[0] in "OB" for tag in tags)


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each one's kind, first word and last word. As in CoNLL's script, `I-` may start one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = match.groups("") if (match := PREFIXED.fullmatch(tag)) else ("O", "")
        if is_open and prefix in "IMEL" and kind == found[-1][0]:
            found[-1] = (kind, found[-1][1], place)
        elif prefix != "O":
            found.append((kind, place, place))
        is_open = prefix in "BIM"
    return set(found)


def score_tags(found: DomainOutputs, names: list[str], details: Details) -> dict[str, float]:
    texts: Sequence[Tagged] = found.items
    predicted, true = (np.concatenate(each) for each in zip(*texts, strict=True))
    details.confusion = sorted(
        (*cell, n) for cell, n in Counter(zip(true.tolist(), predicted.tolist(), strict=True)).items() if cell[0] >= 0
    )
    details.recall = {names[tag]: float(np.mean(predicted[true == tag] == tag)) for tag in np.unique(true[true >= 0])}
    details.constant = {"accuracy": float(np.unique(true, return_counts=True)[1].max() / len(true))}
    # Each score is a ratio of two sums over the texts.
    ratios = {"accuracy": np.array([[np.sum(each.predicted == each.true), len(each.true)] for each in texts])}
    if marks_entities(names):
        spans = [
            [entities([names[tag] if tag >= 0 else UNKNOWN_TAG for tag in tags]) for tags in each] for each in texts
        ]
        ratios["entity_f1"] = np.array([[2 * len(own & real), len(own) + len(real)] for own, real in spans])
        details.constant["entity_f1"] = 0.0
    scores = {}
    for name, counts in ratios.items():
        scores[name] = float(counts[:, 0].sum() / counts[:, 1].sum()) if counts[:, 1].any() else np.nan
        if len(texts) > 1 and counts[:, 1].any():
            details.intervals[name] = resampled_interval(partial(_ratio, counts), len(texts), found.group_ids)
    details.mistakes = worst_rows(found, ratios["accuracy"][:, 1] - ratios["accuracy"][:, 0])
    owners = np.repeat(np.arange(len(texts)), [len(each.true) for each in texts])
    for real, own in frequent_confusions(details):
        counts = np.bincount(owners[(true == real) & (predicted == own)], minlength=len(texts))
        # Short texts show a confusion best.
        shortest = largest(-ratios["accuracy"][:, 1], counts > 0, LISTED_ROWS)
        details.confused[real, own] = [
            Mistake(int(found.rows[i]), names[own], names[real], counts[i]) for i in shortest
        ]
    return scores


def _ratio(counts: np.ndarray, weights: np.ndarray) -> float:
    above, below = weights @ counts
    return float(above / below) if below else np.nan
