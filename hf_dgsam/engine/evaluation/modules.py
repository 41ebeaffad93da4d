"""Modules of the `evaluate` library as metrics for each domain."""

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import UsageError, require, unknown
from ...tasks.base import Task
from ...tasks.outputs import DomainOutputs, Outputs


@dataclass(frozen=True)
class ModuleMetrics:
    modules: Sequence[Any] = ()
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Further arguments of `compute`, by the module's name."""

    @classmethod
    def load(cls, given: Sequence[Any] | None, options: Any) -> "ModuleMetrics":
        """`given` are modules, or what `evaluate.load` takes."""
        modules = [_loaded(each) if isinstance(each, str | os.PathLike) else each for each in given or ()]
        for each in modules:
            require(hasattr(each, "compute"), f"evaluate_modules takes names or modules of `evaluate`, not {each!r}.")
        for name, own in (options or {}).items():
            if name not in (names := [each.name for each in modules]):
                raise unknown("module in evaluate_kwargs:", name, names)
            require(isinstance(own, Mapping), 'evaluate_kwargs must be like {"f1": {"average": "macro"}}.')
        return cls(modules, options or {})

    def compute(self, task: Task, found: DomainOutputs, outputs: Outputs) -> dict[str, float]:
        """The modules' results that are single numbers."""
        examples = task.examples(found, outputs) if self.modules else {}
        results: dict[str, Any] = {}
        for module in self.modules:
            features = module.features[0] if isinstance(module.features, list) else module.features
            try:
                values = module.compute(**{key: examples[key] for key in features}, **self.options.get(module.name, {}))
            except (KeyError, TypeError, ValueError) as error:
                raise UsageError(
                    f"The module {module.name} cannot score {found.name!r} ({error}). "
                    f"It is given {', '.join(examples)}. Set its options in evaluate_kwargs, or choose another."
                ) from error
            results |= values if isinstance(values, Mapping) else {module.name: values}
        return {name: float(value) for name, value in results.items() if isinstance(value, numbers.Real)}


def _loaded(name: str | os.PathLike[str]) -> Any:
    import evaluate

    try:
        return evaluate.load(os.fspath(name), keep_in_memory=True)  # so that ranks and jobs share no file
    except (OSError, ImportError) as error:
        raise UsageError(f"Could not load the `evaluate` module {name!r}: {error}") from error
