"""The layer of `DGTrainer` that evaluates, domain by domain."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from transformers import TrainerControl
from transformers.trainer_utils import speed_metrics

from ..common.compat import without_accelerates_autocast
from ..common.memory import as_out_of_memory
from ..common.types import Inputs
from ..data.batching.loaders import PlainRows, make_loader
from ..data.tables.rows import Rows, RowsByDomain
from ..engine.evaluation.loop import Evaluator, Prediction
from ..engine.evaluation.user_metrics import UserMetrics
from ..errors import require
from ..metrics.summaries import Scores, flatten, remarks_on, stated_direction
from ..models.batchnorm import evaluation_mode, synchronize_statistics
from ..tasks.setup import needs_float32
from .features import predicting_from_cache
from .held_out import parts_of, require_not_held_out, require_unseen
from .planning import PlanningTrainer
from .recording import guessing_warning


class ScoringTrainer(PlanningTrainer):
    _own_metric_names: Collection[str] = ()

    def get_eval_dataloader(self, eval_dataset: Rows | str | None = None) -> DataLoader:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if dataset is None else dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader:
        rows = PlainRows(reader := self.reader_for(test_dataset))
        size = reader.scored_at_once(self.args.per_device_eval_batch_size)
        batches = BatchSampler(SequentialSampler(rows), size, drop_last=False)
        return self.accelerator.prepare(make_loader(rows, batches, self.args))

    def prediction_step(self, model: nn.Module, inputs: Inputs, *args: object, **kwargs: object) -> Prediction:
        with ExitStack() as stack:
            if self.args.mixed_precision != "no" and needs_float32(self._task, inputs.get("labels")):
                stack.enter_context(without_accelerates_autocast(self.model))
                stack.enter_context(torch.autocast(self.args.device.type, enabled=False))
            return super().prediction_step(model, inputs, *args, **kwargs)

    @contextmanager
    def evaluator(self, ignore_keys: list[str] | None = None, *, cached: bool = True) -> Iterator[Evaluator]:
        """The one path from rows to the model's outputs. If `cached`, a frozen model's stored features may serve."""

        def predict(inputs: Inputs) -> Prediction:
            with self.accelerator.autocast():
                return self.prediction_step(self.model, inputs, self.args.prediction_loss_only, ignore_keys)

        main_input = getattr(self.model, "main_input_name", "input_ids")
        own = UserMetrics(self.compute_metrics, self.preprocess_logits_for_metrics, self.args, main_input)
        evaluator = Evaluator(predict, self.reader_for, self.args, self._task, self._outputs(), own, self._modules)
        with evaluation_mode(self.model), as_out_of_memory(), ExitStack() as stack:
            is_frozen = self.train_dataset is not None and self.args.trainable == "none"
            if cached and is_frozen and self.setup.scores_from_features:
                stored = predicting_from_cache(self.setup, self.accelerator.autocast)
                evaluator = replace(evaluator, predict=stack.enter_context(stored), takes_unfinished=True)
            yield evaluator

    def score(self, dataset: RowsByDomain, ignore_keys: list[str] | None = None) -> Scores:
        """Each domain's metrics. Unlike `evaluate`, this logs nothing and tells no callback.

        Args:
            dataset: Rows with a domain column, or a dictionary of data sets by domain.
            ignore_keys: Outputs of the model to leave out, as in `Trainer`.

        Returns:
            The metrics by domain and name, as in `trainer.score(splits["test"])["sketch"]["accuracy"]`.
        """
        with self.evaluator(ignore_keys) as evaluator:
            return evaluator.score(dataset).scores

    def evaluate(
        self,
        eval_dataset: RowsByDomain | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Metrics for each domain, and their unweighted means.

        Args:
            eval_dataset: Rows with a domain column, or a dictionary of data sets by domain.
            ignore_keys: Outputs of the model to leave out, as in `Trainer`.
            metric_key_prefix: Use `"test"` for the held-out split, which is refused under `"eval"`.

        Returns:
            Keys such as `eval_photo_accuracy`, `eval_accuracy` (the mean) and `eval_worst_accuracy`.

        Example:
            ```python
            trainer.evaluate(splits["test"], metric_key_prefix="test")["test_accuracy"]
            ```
        """
        if isinstance(eval_dataset, str):
            eval_dataset = {eval_dataset: self.eval_dataset[eval_dataset]}
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        require(
            dataset is not None, "There is nothing to evaluate. Pass a data set, or give the trainer an eval_dataset."
        )
        if metric_key_prefix.startswith("eval"):
            require_not_held_out(dataset, self.train_dataset, self.args.domain_column)
        elif self.train_dataset is not None:
            require_unseen(dataset, lambda: self.setup.plan.domains, self.prepared.base_model)
        started = time.time()
        if self._hooks is not None:
            self._hooks.shared.engine.settle()
            synchronize_statistics(self.setup.runner.live_batchnorm)
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with self.evaluator(ignore_keys) as evaluator:
            scores, is_guessing, self._own_metric_names = evaluator.score(dataset)
        stated = stated_direction(self.args.metric_for_best_model, self.args.changed_fields().get("greater_is_better"))
        self._tell(remarks_on(scores, stated))
        if self._hooks is None:
            self.scores[metric_key_prefix] = scores
            self._guessing.discard(metric_key_prefix)
            if is_guessing and (self.state.global_step or self.args.head_init != "random"):
                self._guessing.add(metric_key_prefix)
                self._tell([guessing_warning(metric_key_prefix)])
        else:
            validates = dataset is self.eval_dataset and metric_key_prefix == "eval"
            self._hooks.shared.validation = scores if validates else {}

        rows = sum(map(len, parts_of(dataset)))
        steps = math.ceil(rows / (self.args.per_device_eval_batch_size * self.args.world_size))
        metrics = self._flat(scores, metric_key_prefix) | speed_metrics(metric_key_prefix, started, rows, steps)
        self.log(metrics)
        self.control: TrainerControl = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _flat(self, scores: Scores, prefix: str) -> dict[str, float]:
        return flatten(scores, prefix, stated_direction(self.args.metric_for_best_model, self.args.greater_is_better))
