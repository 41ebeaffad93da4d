"""Comparing rows by their image files or texts."""

import json
import os
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import arrow_column, has_array_files, undecoded
from .provenance import read_provenance
from .verify import content_digest, known_verdicts

MOST_UNCHECKED_FILES = 50_000
"""Files that `check_images` has not read are read here to compare them, but only up to this many."""


def _contents(dataset: datasets.Dataset) -> pa.Array | None:
    if isinstance(dataset.features.get("image"), datasets.Image):
        return _image_digests(dataset)
    if has_array_files(dataset):
        return _file_digests(dataset, arrow_column(dataset, "array"))
    is_text = getattr(dataset.features.get("text"), "dtype", None) in ("string", "large_string")
    return arrow_column(dataset, "text") if is_text else None


def content_ids(dataset: datasets.Dataset) -> np.ndarray | None:
    """A number for each row, equal where the image files or the texts are identical."""
    contents = _contents(dataset)
    return None if contents is None else contents.dictionary_encode(null_encoding="encode").indices.to_numpy()


def digest_of_contents(dataset: object) -> str | None:
    """Changes with any image or text, of which `fingerprint` takes only a sample."""
    contents = _contents(dataset) if isinstance(dataset, datasets.Dataset) else None
    return None if contents is None else content_digest(json.dumps(contents.to_pylist()).encode())


def _image_digests(dataset: datasets.Dataset) -> pa.Array | None:
    stored = dataset.data.column("image")
    if pc.struct_field(stored, "bytes").null_count < len(stored):
        cells = (cell for batch in undecoded(dataset.select_columns(["image"])).iter(256) for cell in batch["image"])
        return pa.array(
            [content_digest(cell["bytes"] or str(cell["path"]).encode()) if cell else None for cell in cells]
        )
    return _file_digests(dataset, arrow_column(dataset, "image", "path"))


def _file_digests(dataset: datasets.Dataset, files: pa.Array) -> pa.Array | None:
    paths = files.dictionary_encode()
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
