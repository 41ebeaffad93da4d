"""What every reader hands to `standardize`."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import pyarrow as pa


@dataclass(frozen=True)
class ColumnNames:
    """The user's names for the columns. None: there is none, or it is to be found."""

    domain: str | None = "domain"
    label: str | None = "label"
    text: str | None = None
    image: str | None = None
    optional: bool = False
    """Whether the domain and the label may be absent, as for prediction."""


@dataclass
class RawData:
    dataset: datasets.Dataset
    origin: str
    locate: Callable[[int], str] = "row {}".format
    """Where a user finds a row of the data set in their source."""
    folder: Path | None = None
    """What relative image paths start from."""
    excluded: list[dict[str, str]] = field(default_factory=list)
    decimal_comma: bool = False
    """Whether a comma in a number is surely a decimal mark."""
    from_folders: bool = False

    def where(self, row: int) -> str:
        return f"{self.origin}, {self.locate(int(row))}"


def new_fingerprint() -> str:
    """A random fingerprint, so that `datasets` does not hash a large table."""
    return uuid.uuid4().hex[:16]


def dataset_from(table: pa.Table) -> datasets.Dataset:
    return datasets.Dataset(table, fingerprint=new_fingerprint())
