"""What a kind of input, such as images or text, must know."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedConfig, PreTrainedModel, default_data_collator

from ..common.options import MethodOptions
from ..common.types import Fields, Inputs, Json, Row
from ..data.tables.categories import Encoded
from ..data.tables.raw import ColumnNames, RawData, ReadingOptions
from ..data.tables.rows import Rows
from ..models.processors import Processor
from ..models.vision import ImageFormat

Collator = Callable[[list[Row]], Any]


class Architecture(NamedTuple):
    """A kind of Transformers model."""

    suffix: str
    """How the names of its classes end, such as `ForImageClassification`."""
    pipeline_tag: str


@dataclass
class StoredInputs:
    """A source's column of inputs, after its check."""

    name: str
    """The column's standard name."""
    encoded: Encoded | None = None
    """Its new values, if they change."""
    paths: list[str] | None = None
    readable: np.ndarray | None = None
    facts: Json = field(default_factory=dict)
    """For the provenance."""
    keeps_source: bool = False
    """Whether the source's column stays beside the new one."""
    files: list[str] | None = None
    """What the rows really read, if a path alone does not say."""


class StoredBatch(NamedTuple):
    """Rows on their way to the model."""

    numbers: Sequence[int]
    stored: list[Row]
    """As they are in the data set."""
    passed_on: list[Row]
    """The labels, and other columns that the model takes as they are."""
    seeds: Sequence[Sequence[int]] | None
    """One for each row, if it is to be augmented."""
    facts: Json
    """The data's provenance."""

    def generators(self) -> Sequence[np.random.Generator | None]:
        return [None] * len(self.stored) if self.seeds is None else [np.random.default_rng(each) for each in self.seeds]


class Encoder:
    """Turns stored rows into one model's inputs."""

    columns: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]] = ()
    """The fields of `DGConfig` that shape it."""
    fixes_shape: ClassVar[bool] = True
    """Whether all batches of one size have one shape."""
    shares_threads: ClassVar[bool] = True
    """Whether several threads may use it at once."""

    @property
    def scores_rows_alone(self) -> bool:
        """Whether padding would change a row's outputs."""
        return False

    def encode(self, batch: StoredBatch, collator: Collator | None, arguments: Sequence[str]) -> Inputs:
        """`collator` is the user's, if there is one. `arguments` are those of the model's `forward`."""
        raise NotImplementedError

    def finish(self, inputs: Inputs, arguments: Sequence[str]) -> Inputs:
        """The last step, which runs on the model's device."""
        return inputs

    def lengths(self, stored: list[Row]) -> list[int]:
        """Each row's, for an encoder that does not fix the shape."""
        raise NotImplementedError

    def remarks_on(self, row: Callable[[], Row]) -> dict[str, bool]:
        """Of a stored row, which is read only on demand: whether it is `blank`, and whether it is `truncated`."""
        return {}

    def default_collator(self) -> Collator:
        return default_data_collator

    def for_another_thread(self) -> Self:
        return self

    @property
    def image_format(self) -> ImageFormat | None:
        """All that `finish` depends on."""
        return None

    @property
    def image_size(self) -> int | None:
        return (self.image_format.size or None) if self.image_format else None

    def idle_settings(self) -> dict[str, str]:
        """The settings of its kind of input that it ignores, each with the cause."""
        return {}

    def notices(self, args: MethodOptions) -> Iterator[str]:
        yield from ()


class Prepared(NamedTuple):
    encoder: Encoder
    processor: Processor | None
    """The stock processor that is saved with the model."""
    reshaped: bool = False
    """Whether one of the model's tensors has changed its shape."""


class Preparer:
    """Chooses how rows reach a model. A kind of input does, unless the task's labels move with the inputs."""

    def prepare(
        self, model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Processor | None, trains: bool
    ) -> Prepared:
        """Make the model suit the data, and choose its encoder and its processor."""
        raise NotImplementedError

    def for_scoring(self, model: PreTrainedModel, dataset: Rows, processor: Processor | None) -> Encoder:
        """Like `prepare`, for a model that must stay as it is."""
        raise NotImplementedError

    def as_served(self, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        """For the saved model of this name: an encoder that does what `pipeline` does."""
        raise NotImplementedError


class Modality(Preparer):
    """A kind of input. `name` is also its column in a loaded data set."""

    name: ClassVar[str]
    plural: ClassVar[str]
    family: ClassVar[str]
    """The name under which `fit` keeps its recipe."""
    model_inputs: ClassVar[tuple[str, ...]]
    """What models call their argument for it."""
    classifier: ClassVar[Architecture]
    processor_argument: ClassVar[str]
    """How `pipeline` is given its processor."""
    example: ClassVar[str]
    """An input for `pipeline`, as Python."""
    pipeline_options: ClassVar[tuple[str, ...]] = ()
    settings: ClassVar[tuple[str, ...]] = ()
    """Those that mean nothing without it."""

    # Loading

    def named_column(self, raw: RawData, names: ColumnNames, options: ReadingOptions) -> str | None:
        """The column that the user has asked for."""
        return raw.column_for(self.name, names)

    def find_column(self, raw: RawData, candidates: list[str], options: ReadingOptions) -> str | None:
        """Its column, if the user has named no input."""
        raise NotImplementedError

    def further_columns(self, raw: RawData, names: ColumnNames) -> dict[str, str]:
        """Those that go with its column, by their standard names."""
        return {}

    def read(self, raw: RawData, column: str, options: ReadingOptions) -> StoredInputs:
        raise NotImplementedError

    def reading_options(self, config: PreTrainedConfig) -> Fields:
        """Those that data needs for a saved model with this configuration."""
        return {}

    def passed_over(self, raw: RawData, used: str | None, names: ColumnNames, options: ReadingOptions) -> None:
        """Called if another column is the input, to warn or refuse."""

    # Rows

    def is_prepared_in(self, names: Collection[object]) -> bool:
        return any(each in names for each in self.model_inputs)

    def holds(self, row: Row, dataset: Rows) -> bool:
        """Whether the data, of which `row` is one, has this input in raw form."""
        raise NotImplementedError

    def is_read_as_stored(self, row: Row, arguments: Sequence[str]) -> bool:
        """Whether a model with these arguments takes a column of the row instead."""
        return False

    def contents(self, dataset: datasets.Dataset, decoded: bool = False) -> pa.Array | None:
        """A value for each row that changes with its input. None if the data has no such inputs.

        If `decoded`, it is also equal where one input is stored in two ways.
        """
        raise NotImplementedError

    def is_in_files(self, dataset: datasets.Dataset) -> bool:
        """Whether its column holds paths, which must not count in the data's fingerprint."""
        return False

    def traits(self, row: Row, facts: Json) -> dict[str, float]:
        """Plain properties of a stored row, by which new data may differ from the sources."""
        return {}

    def show(self, row: Row) -> dict[str, str | None]:
        """An `image`, as a data URL, and a `caption` for a page."""
        raise NotImplementedError

    # Models

    def fit_fields(self, sources: datasets.Dataset) -> Fields:
        """What every model of `fit` gets."""
        return {}

    def stand_in(self, config: PreTrainedConfig, path: Path, size: int, rng: np.random.Generator) -> dict[str, str]:
        """A table's row with a made-up input, which grows with `size` from 1. A file is `path` with a suffix."""
        raise NotImplementedError

    def row_from(self, value: object, model: str, scratch: Path) -> Row:
        """A table's row for one input as `pipeline` takes it. Any file that it needs is `scratch` with a suffix."""
        raise NotImplementedError

    def preprocessing(self, model: PreTrainedModel, processor: Processor) -> Json:
        """What code of another language must do to an input."""
        return json.loads(processor.to_json_string())

    def usage(self, repo_id: str, channels: int | None) -> str | None:
        """For the model card, if `pipeline` cannot serve the model."""
        return None
