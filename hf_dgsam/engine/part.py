"""What step rules, objectives and averaging have in common."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from transformers import TrainerCallback

from ..common.types import Fields, Json
from ..errors import require, unknown
from ..models.facts import ModelFacts


@dataclass(frozen=True)
class Plan:
    """What is known about a run before its first update."""

    domains: list[str]
    domains_per_step: int
    per_domain_batch_size: int
    updates: int
    model: ModelFacts
    evaluates: bool
    trained_per_step: int
    """The domains that train on one update: `domains_per_step`, or 1 for a rule that takes them in turn."""
    trainable_blocks: int
    """The model's blocks from the lowest one that trains upward."""
    rule_start: int = 0
    """The number of ERM updates that `method_start` puts before the step rule's."""
    domain_explains: Callable[[], float] = field(default=float, compare=False)
    """Measures the share of the errors, or of the variance, that knowing a row's domain removes."""


class Part:
    """A step rule, an objective or a callback of a method. Its constructor's arguments are its settings."""

    name: ClassVar[str] = ""
    citation: ClassVar[str] = ""

    @property
    def title(self) -> str:
        """The registered name. A subclass that sets none goes by its class name, not by its parent's."""
        return vars(type(self)).get("name") or type(self).__name__

    def settings(self) -> Fields:
        """The constructor's arguments by name. They are shown on the model card, and compared on resume."""
        values = {key: getattr(self, key) for key in _arguments(type(self)) if hasattr(self, key)}
        return {key: own for key, own in values.items() if isinstance(own, int | float | str | list | tuple | None)}

    def check(self, plan: Plan) -> None:
        """Raise a ValueError with the reason if this part cannot serve the run."""

    def callbacks(self) -> list[TrainerCallback]:
        """Trainer callbacks that belong to this part."""
        return []

    def state_dict(self) -> Json:
        """Tensors and JSON values, in lists and dictionaries, that a checkpoint must hold."""
        return {}

    def load_state_dict(self, state: Json) -> None:
        """Restore what `state_dict` returned. Tensors arrive on the CPU."""

    def require_range(self, key: str, low: float = 0, high: float = math.inf) -> None:
        value = getattr(self, key)
        bounds = f"{low} or more" if high == math.inf else f"between {low} and {high}"
        require(low <= value <= high and math.isfinite(value), f"{self.title}: {key} must be {bounds}, not {value}.")


PartT = TypeVar("PartT", bound=Part)


def _arguments(part: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(part).parameters.items()
    return {key: value for key, value in parameters if value.kind not in (value.VAR_KEYWORD, value.VAR_POSITIONAL)}


def build_part(kind: str, registry: Mapping[str, type[PartT]], name: str, options: Fields | None) -> PartT:
    """Construct a registered part, refusing unknown names, unknown keys and values of the wrong type."""
    if name not in registry:
        raise unknown(kind, name, registry)
    options = {} if options is None else options
    require(isinstance(options, Mapping), f'{kind}_kwargs must be a mapping like {{"key": 1}}, not {options!r}.')
    arguments = _arguments(registry[name])
    for key, value in options.items():
        if key not in arguments:
            raise unknown(f"option of {kind} {name!r}:", key, arguments)
        expected = arguments[key].annotation
        allowed = (int, float) if expected is float else expected
        if expected in (bool, int, float, str):
            fits = isinstance(value, allowed) and isinstance(value, bool) == (expected is bool)
            require(fits, f"{name}: {key} must be of type {expected.__name__}, not {value!r}.")
    return registry[name](**options)
