"""What the trainer asks of a data set."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias


class Rows(Protocol):
    """A `datasets.Dataset`, a torch `Dataset` or a list, whose rows are dictionaries."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


RowsByDomain: TypeAlias = Rows | Mapping[str, Rows]
"""One data set with a domain column, or a data set for each domain."""
