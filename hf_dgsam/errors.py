"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Collection, Iterable, Sequence

LONGEST_LIST = 300
OUT_OF_MEMORY = "The device ran out of memory."


class UsageError(ValueError):
    """A mistake in the settings or the data. The message names the cause and the fix."""


class NonFiniteError(FloatingPointError):
    """A loss, a gradient or a model's output was NaN or infinite."""


class PushError(OSError):
    """The Hub refused a request, or could not be reached."""


class SaveError(OSError):
    """A model or a checkpoint could not be written."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def not_finite_outputs(rows: str) -> NonFiniteError:
    return NonFiniteError(
        f"The model gives no finite output or loss for {rows}, so a score or a prediction would mean nothing. Look for "
        "NaN in the inputs, or train again with a lower learning_rate or rho."
    )


def unknown(kind: str, given: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that is not among the valid ones. Of a long list it gives the nearest."""
    names = list(valid)
    closest = difflib.get_close_matches(str(given), names, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    if len(listed := ", ".join(names)) > LONGEST_LIST:
        nearest = difflib.get_close_matches(str(given), names, n=8, cutoff=0)
        return UsageError(f"Unknown {kind} {given!r}.{hint} The nearest of {len(names)}: {', '.join(nearest)}.")
    return UsageError(f"Unknown {kind} {given!r}.{hint} Valid: {listed or '(there are none)'}.")


def require_known(kind: str, given: object, valid: Collection[str]) -> None:
    if given not in valid:
        raise unknown(kind, given, valid)


def first_few(items: Sequence[object], limit: int = 10) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more
