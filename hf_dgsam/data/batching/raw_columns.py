"""Telling whether a data set holds raw inputs that are ours to prepare."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...common.randomness import forked_random
from ...modalities import MODALITIES
from ...modalities.base import Collator, Modality
from ..tables.columns import first_row
from ..tables.rows import Rows

LABEL_KEYS = ("label", "labels", "label_ids")


def raw_modality(dataset: Rows, collator: Collator | None, arguments: Sequence[str]) -> Modality | None:
    """The kind of raw input in the rows, unless the user's own code prepares it. `arguments` are the model's."""
    row = first_row(dataset)
    if any(each.is_prepared_in(row) for each in MODALITIES.values()):
        return None
    kind = next((each for each in MODALITIES.values() if each.holds(row, dataset)), None)
    if kind is not None and kind.is_read_as_stored(row, arguments):
        return None
    if kind is None or collator is None or getattr(collator, "__module__", "").startswith("transformers."):
        return kind
    passed_on = {key: row[key] for key in (*arguments, *LABEL_KEYS) if key in row and key != kind.name}
    has_main_input = bool(arguments) and arguments[0] in passed_on
    return None if has_main_input or _asks_for_other_columns(collator, row, passed_on) else kind


class _WatchedRow(dict[str, Any]):
    """Shows the columns that go with prepared inputs, and notes a request for any other."""

    def __init__(self, shown: Mapping[str, Any], whole: Mapping[str, Any]) -> None:
        super().__init__(shown)
        self.hidden = {key: value for key, value in whole.items() if key not in shown}
        self.asked = False

    def __contains__(self, key: object) -> bool:
        self.asked |= key in self.hidden
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked |= key in self.hidden
        return super().get(key, default)


def _asks_for_other_columns(collator: Collator, row: Mapping[str, Any], passed_on: Mapping[str, Any]) -> bool:
    """A collator that reads a column which preparing would remove must be meant to get the rows as they are."""
    watched = _WatchedRow(passed_on, row)
    with forked_random():
        try:
            collator([watched, watched])
        except KeyError as error:
            return watched.asked or any(key in watched.hidden for key in error.args)
        except Exception:  # says nothing about the columns; the trial batch reports any that is real
            pass
    return watched.asked
