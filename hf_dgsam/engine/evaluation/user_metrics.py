"""A user's `compute_metrics`, fed as `Trainer` would feed it, but for one domain at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor
from transformers import EvalPrediction, TrainingArguments
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import denumpify_detensorize


@dataclass(frozen=True)
class UserMetrics:
    function: Callable[..., dict[str, Any]] | None
    preprocess_logits: Callable[[Any, Any], Any] | None
    args: TrainingArguments
    main_input_name: str

    def keep(self, inputs: Mapping[str, Any], losses: Tensor, logits: Any, labels: Any) -> dict[str, Any]:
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

    def compute(self, batches: list[dict[str, Any]]) -> dict[str, Any]:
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
