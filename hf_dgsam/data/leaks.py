"""What makes a split's scores misleading: the same input on two sides, or a class that training never sees."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import first_few
from .columns import arrow_column, class_names, read_labels, undecoded
from .provenance import read_provenance
from .verify import content_digest, known_verdicts

MOST_UNCHECKED_FILES = 50_000
"""Files that `check_images` has not read are read here to compare them, but only up to this many."""


def find_leaks(dataset: datasets.Dataset, masks: Mapping[str, np.ndarray]) -> Iterator[str]:
    """`masks` mark the rows of `train`, `validation` and `test`."""
    if (ids := content_ids(dataset)) is not None:
        kind = "images" if "image" in dataset.column_names else "texts"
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
        yield (
            f"{np.isin(labels[masks['test']], unseen).sum()} held-out rows are of a class with no training row "
            f"({first_few([classes[number] for number in unseen], 5)}), so the model cannot get them right."
        )


def content_ids(dataset: datasets.Dataset) -> np.ndarray | None:
    """A number for each row, equal where the image files or the texts are identical."""
    if isinstance(dataset.features.get("image"), datasets.Image):
        contents = _image_digests(dataset)
    elif getattr(dataset.features.get("text"), "dtype", None) in ("string", "large_string"):
        contents = arrow_column(dataset, "text")
    else:
        return None
    return None if contents is None else contents.dictionary_encode(null_encoding="encode").indices.to_numpy()


def _image_digests(dataset: datasets.Dataset) -> pa.Array | None:
    stored = dataset.data.column("image")
    if pc.struct_field(stored, "bytes").null_count < len(stored):
        cells = (cell for batch in undecoded(dataset.select_columns(["image"])).iter(256) for cell in batch["image"])
        return pa.array(
            [content_digest(cell["bytes"] or str(cell["path"]).encode()) if cell else None for cell in cells]
        )
    paths = arrow_column(dataset, "image", "path").dictionary_encode()
    verdicts = known_verdicts(read_provenance(dataset).get("checked", ""))
    digests = {verdict.converted or path: verdict.digest for path, verdict in verdicts.items()}
    distinct = paths.dictionary.to_pylist()
    unknown_files = [path for path in distinct if path not in digests]
    if len(unknown_files) > MOST_UNCHECKED_FILES:
        return None
    digests |= {
        path: content_digest(Path(path).read_bytes()) if os.path.isfile(path) else path for path in unknown_files
    }
    return pa.array([digests[path] for path in distinct], pa.string()).take(paths.indices)
