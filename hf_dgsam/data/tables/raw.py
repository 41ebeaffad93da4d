"""What every reader hands to `standardize`."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from ...common.names import find_name, hidden_name
from ...common.types import Fields, Json
from ...errors import require

FOLDER_GROUP, GIVEN_SPLIT = "folder_group", "given_split"
"""Columns for what a source's layout says of a row: its patient's folder, and the split that it came in."""
TABLE_OPTIONS = ("data_dir", "split", "decimal_mark")
"""Those that apply to rows and columns in any container."""
ARRAY_COLUMN = "array"
"""It is found by its name, and is no `image_column`."""


@dataclass(frozen=True)
class AsTrained:
    """How a saved model's training data was read."""

    columns: Mapping[str, str]
    """By role. A name may be a `hidden_name`."""
    flag_columns: tuple[str, ...]
    mask_colours: Mapping[str, str]
    inputs: str | None = None
    """The family of the model's kind of input."""

    def find(self, role: str, present: Sequence[str]) -> str | None:
        if (name := self.columns.get(role)) is None:
            return None
        return find_name(name, present) or next((each for each in present if hidden_name(each) == name), None)


@dataclass(frozen=True)
class ColumnNames:
    """The user's names for the columns. None: there is none, or it is to be found."""

    domain: str | None = "domain"
    label: str | None = "label"
    text: str | None = None
    image: str | None = None
    optional: bool = False
    """Whether the domain and the label may be absent, as for prediction."""
    flag_columns: tuple[str, ...] = ()
    """The 0/1 columns of multi-label data. `label` is then the first."""
    audio: str | None = None
    text_pair: str | None = None
    """Empty if there is none."""
    trained: AsTrained | None = None

    def as_trained(self, present: Sequence[str]) -> "ColumnNames":
        """With the columns that a saved model was trained on, where the user has named none and the table has them."""
        if (trained := self.trained) is None:
            return self
        usual, roles = ColumnNames(), ["domain", "label", "text_pair"]
        if trained.inputs and not (self.text or self.image or self.audio):
            roles.append(trained.inputs)
        found: Fields = {
            role: column
            for role in roles
            if getattr(self, role) == getattr(usual, role) and (column := trained.find(role, present))
            if column != ARRAY_COLUMN
        }
        if self.label == usual.label and not self.optional:
            flags = tuple(name for name in trained.flag_columns if find_name(name, present))
            found |= {"label": flags[0], "flag_columns": flags} if flags else {}
        return replace(self, **found)

    def named(self) -> list[str]:
        """The columns of the domain, the label and the input."""
        return [name for name in (*self.domain_parts(), self.label, self.text, self.image, self.audio) if name]

    def domain_parts(self) -> list[str]:
        """The column of the domain, and those that it names with commas between them."""
        own = self.trained.columns.get("domain") if self.trained and self.domain == "domain" else None
        return [part for name in filter(None, (self.domain, own)) for part in (name, *name.split(","))]

    def with_labels(self, given: str | Sequence[str] | None, may_be_several: bool) -> "ColumnNames":
        if isinstance(given, str) and may_be_several:
            given = [name.strip() for name in given.split(",")]
        columns = [given] if given is None or isinstance(given, str) else list(given)
        require(len(columns) == 1 or (columns and may_be_several), "Several label columns need task=multi_label.")
        return replace(self, label=columns[0], flag_columns=tuple(map(str, columns)) if columns[1:] else ())

    def chosen(self) -> list[str]:
        """The arguments by which the user has named a column."""
        usual = {"domain": "domain", "label": "label", "text": None, "image": None, "audio": None, "text_pair": None}
        unchosen = (None, "", "image", "audio")
        return [f"{role}_column" for role, name in usual.items() if getattr(self, role) not in (name, *unchosen)]


@dataclass(frozen=True)
class ReadingOptions:
    """The arguments of `load_domain_dataset` that are not column names."""

    task: str | None = None
    merge_names: bool = True
    check_images: bool = True
    skip_unreadable: bool = False
    data_dir: Path | None = None
    config_name: str | None = None
    split: str | None = None
    encoding: str | None = None
    decimal_mark: str | None = None
    layout: str | None = None
    as_arrays: bool | None = None
    channel_axis: str | None = None
    box_format: str | None = None
    allows_blanks: bool = False
    """Whether an input may be empty, as where every row must get a prediction."""

    def require_only(self, source: str, *used: str) -> None:
        """Refuse an argument that would mean nothing for this kind of source."""
        for name in ("data_dir", "config_name", "split", "encoding", "decimal_mark", "layout"):
            require(name in used or getattr(self, name) is None, f"{name} does not apply to {source}. Leave it out.")


@dataclass
class RawData:
    dataset: datasets.Dataset
    origin: str
    locate: Callable[[int], str] = "row {}".format
    """Where a user finds a row of the data set in their source."""
    folder: Path | None = None
    """What relative image paths start from."""
    excluded: list[dict[str, str]] = field(default_factory=list)
    comma_is_likely: bool = False
    """Whether the file's dialect suggests decimal commas."""
    from_folders: bool = False
    subfolders: Sequence[str] | None = None
    """Each row's own start for its path, below `folder`, if the rows come from tables in several folders."""
    allows_truncated: bool = False
    task: str | None = None
    """The one that the source's format shows."""
    is_untyped: bool = False
    """Whether its labels were read as text, though they may be numbers."""
    trained: AsTrained | None = None
    facts: Json = field(default_factory=dict)
    """For the provenance."""
    reasons: list[str] = field(default_factory=list)
    """What was decided about it, and why."""
    site_numbers: np.ndarray | None = None

    def sites(self) -> np.ndarray:
        return np.zeros(len(self.dataset), int) if self.site_numbers is None else self.site_numbers

    def where(self, row: int) -> str:
        return f"{self.origin}, {self.locate(int(row))}"

    def column_for(self, role: str, names: ColumnNames) -> str | None:
        """The column that `names` gives this role. None if it gives none, or if an optional one is absent."""
        if (given := getattr(names, role, None)) is None:
            return None
        column, present = find_name(given, self.dataset.column_names), self.dataset.column_names
        boxes = " For boxes, set task to detection." * (role == "label" and "objects" in present)
        require(
            column or (names.optional and role in ("domain", "label")) or given == role == "domain",
            f"{self.origin} has no column {given!r}, only {present}. Set {role}_column to the right one.{boxes}",
        )
        return column

    def keep_rows(self, rows: Sequence[int]) -> None:
        locate = self.locate
        self.dataset = dataset_from(self.dataset.with_format("arrow")[list(rows)], self.dataset.info)
        self.locate = lambda row: locate(rows[row])
        self.subfolders = self.subfolders and [self.subfolders[row] for row in rows]


def new_fingerprint() -> str:
    """A random fingerprint, so that `datasets` does not hash a large table."""
    return uuid.uuid4().hex[:16]


def dataset_from(table: pa.Table, info: datasets.DatasetInfo | None = None) -> datasets.Dataset:
    return datasets.Dataset(table, info, fingerprint=new_fingerprint())
