"""Names for the dictionaries that pass between the layers."""

from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]
"""A recipe's values, by the name of the setting."""
Json = dict[str, Any]
"""The content of a file that we store, or a part of it."""
Row = dict[str, Any]
"""A row of a data set, or of predictions, by column."""
Inputs = Mapping[str, Any]
"""A batch, as the arguments of a model's `forward`."""
