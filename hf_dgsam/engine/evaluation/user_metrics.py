"""Metrics that the user brings, computed for one domain at a time."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from accelerate.utils import send_to_device
from torch import Tensor
from transformers import EvalPrediction, TrainingArguments
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import denumpify_detensorize

from ...common.types import Fields, Inputs
from ...errors import UsageError, require, unknown
from ...tasks.base import Task
from ...tasks.outputs import DomainOutputs, Outputs

if TYPE_CHECKING:
    from evaluate import EvaluationModule


@dataclass(frozen=True)
class UserMetrics:
    """`compute_metrics`, fed as `Trainer` would feed it."""

    function: Callable[..., Mapping[str, float]] | None
    preprocess_logits: Callable[..., object] | None
    args: TrainingArguments
    main_input_name: str

    def keep(self, inputs: Inputs, losses: Tensor, logits: object, labels: object) -> dict[str, object]:
        """What the function will need of one batch, on the CPU."""
        if self.function is None or logits is None or labels is None:
            return {}
        if self.preprocess_logits is not None:
            logits = self.preprocess_logits(logits, labels)
        kept = {"predictions": logits, "label_ids": labels}
        if "loss" in self.args.include_for_metrics:
            kept["losses"] = losses
        if "inputs" in self.args.include_for_metrics:
            kept["inputs"] = inputs if self.args.batch_eval_metrics else inputs[self.main_input_name]
        # The copy has arrived by the time that the domain's own results have.
        return send_to_device(kept, "cpu", non_blocking=losses.is_cuda)

    def compute(self, batches: list[dict[str, object]]) -> dict[str, float]:
        """One domain's metrics, from what `keep` gave for its batches."""
        if self.function is None or not batches[0]:
            return {}
        if self.args.batch_eval_metrics:
            for batch in batches:
                metrics = self.function(EvalPrediction(**batch), compute_result=batch is batches[-1])
        else:
            containers = {key: EvalLoopContainer(self.args.eval_do_concat_batches, -100) for key in batches[0]}
            for batch in batches:
                for key, container in containers.items():
                    container.add(batch[key])
            metrics = self.function(EvalPrediction(**{key: each.get_arrays() for key, each in containers.items()}))
        return {key.removeprefix("eval_"): value for key, value in denumpify_detensorize(metrics).items()}


@dataclass(frozen=True)
class ModuleMetrics:
    """Modules of the `evaluate` library."""

    modules: Sequence["EvaluationModule"] = ()
    options: Mapping[str, Fields] = field(default_factory=dict)
    """Further arguments of `compute`, by the module's name."""

    @classmethod
    def load(cls, given: Sequence["EvaluationModule | str"] | None, options: Any) -> "ModuleMetrics":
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
        results: dict[str, object] = {}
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


def _loaded(name: str | os.PathLike[str]) -> "EvaluationModule":
    import evaluate

    try:
        return evaluate.load(os.fspath(name), keep_in_memory=True)  # so that ranks and jobs share no file
    except (OSError, ImportError) as error:
        raise UsageError(f"Could not load the `evaluate` module {name!r}: {error}") from error
