"""Comparing and ordering the names of domains, classes and columns."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

from ..errors import UsageError, unknown


def tidy(name: str) -> str:
    """The name without invisible differences: outer or doubled spaces, and the Unicode form of accents."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").replace("\u200b", "").split())


def spelling_key(name: str) -> str:
    """Equal for two spellings of one name, such as `Cat` and `cat `."""
    return tidy(name).casefold()


def loose_key(name: str) -> str:
    """Also blind to separators, so that `real_world` finds `Real World`."""
    return re.sub(r"[\s_\-]+", "", spelling_key(name))


def hidden_name(name: str) -> str:
    """A digest that is equal for a name's spellings, and for the digest itself."""
    return name if name.startswith("sha256:") else f"sha256:{hashlib.sha256(loose_key(name).encode()).hexdigest()[:16]}"


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Orders by code point, but runs of digits by their value: 1, 2, 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def find_name(given: object, names: Sequence[str]) -> str | None:
    """The one name that `given` stands for, or None. Closer spellings win."""
    for key in (str, spelling_key, loose_key):
        matches = [name for name in names if key(name) == key(str(given))]
        if len(matches) > 1:
            raise UsageError(f"{given!r} could mean any of {matches}. Spell it exactly, or rename one of them.")
        if matches:
            return matches[0]
    return None


def match_name(given: object, names: Sequence[str], kind: str) -> str:
    found = find_name(given, names)
    if found is None:
        raise unknown(kind, given, names)
    return found


def comma_joined(columns: str | Sequence[str]) -> str:
    """Several columns as one setting."""
    return ",".join(map(str, columns)) if isinstance(columns, list | tuple) else columns  # type: ignore[return-value]
