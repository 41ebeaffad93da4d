"""Comparing data sets, and rows, by their content."""

import hashlib
import json
from collections.abc import Iterable

import datasets
import numpy as np
import pyarrow as pa

from ..modalities import MODALITIES
from ..modalities.pixels.images import file_bytes
from ..modalities.pixels.verify import content_digest
from ..tasks import class_names, task_of_data
from .tables.columns import Domains, undecoded
from .tables.raw import FOLDER_GROUP, GIVEN_SPLIT
from .tables.rows import Rows

FINGERPRINT_ROWS = 64


def fingerprint(dataset: Rows, domains: Domains) -> str:
    """A hash of every row's domain and label and of a sample of the inputs. It does not depend on paths."""
    digest = hashlib.sha256(repr((domains.names, class_names(dataset))).encode() + domains.ids.astype("<i4").tobytes())
    digest.update((task := task_of_data(dataset)).labels.to_bytes(dataset))
    if isinstance(dataset, datasets.Dataset) and len(dataset):
        sample = np.linspace(0, len(dataset) - 1, FINGERPRINT_ROWS, dtype=int).tolist()
        columns = undecoded(dataset)[sample]
        in_files = [name for name, modality in MODALITIES.items() if modality.is_in_files(dataset)]
        in_files += task.labels.file_columns  # `digest_of_contents` covers those files
        for name in sorted(set(columns) - {"path", FOLDER_GROUP, GIVEN_SPLIT, *in_files}):
            is_image = isinstance(dataset.features[name], datasets.Image)
            for cell in columns[name]:
                digest.update(file_bytes(cell) if is_image else repr(cell).encode())
    return digest.hexdigest()[:16]


def _first(columns: Iterable[pa.Array | None]) -> pa.Array | None:
    return next((each for each in columns if each is not None), None)


def content_ids(dataset: datasets.Dataset) -> np.ndarray | None:
    """A number for each row, equal where the inputs are the same, however they are stored."""
    contents = _first(each.contents(dataset, decoded=True) for each in MODALITIES.values())
    return None if contents is None else contents.dictionary_encode(null_encoding="encode").indices.to_numpy()


def digest_of_contents(dataset: object) -> str | None:
    """Changes with any image or text, of which `fingerprint` takes only a sample."""
    contents = _first(each.contents(dataset) for each in MODALITIES.values() if isinstance(dataset, datasets.Dataset))
    return None if contents is None else content_digest(json.dumps(contents.to_pylist()).encode())
