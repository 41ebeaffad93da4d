"""What makes a split's scores misleading: the same input on two sides, or a class that training never sees."""

from collections.abc import Iterator, Mapping

import datasets
import numpy as np

from ..errors import first_few
from ..modalities import require_modality
from ..tables.columns import read_labels
from ..tasks import class_names
from .contents import content_ids


def find_leaks(dataset: datasets.Dataset, masks: Mapping[str, np.ndarray]) -> Iterator[str]:
    """`masks` mark the rows of `train`, `validation` and `test`."""
    if (ids := content_ids(dataset)) is not None:
        kind = require_modality(dataset).plural
        sides = {
            "held-out": ("test", masks["train"] | masks["validation"], "in a source domain"),
            "validation": ("validation", masks["train"], "among the training rows"),
        }
        for name, (split, others, where) in sides.items():
            if count := int(np.isin(ids[masks[split]], ids[others]).sum()):
                yield (
                    f"{count} of the {masks[split].sum()} {name} {kind} are also {where}, which flatters the {name} "
                    "score. `hf-dgsam inspect` lists them."
                )
    labels, classes = read_labels(dataset), class_names(dataset)
    if labels is not None and classes and len(unseen := np.setdiff1d(labels[masks["test"]], labels[masks["train"]])):
        names = [classes[number] if number >= 0 else "one that the model lacks" for number in unseen]
        yield (
            f"{np.isin(labels[masks['test']], unseen).sum()} held-out rows are of a class with no training row "
            f"({first_few(names, 5)}), so the model cannot get them right."
        )
