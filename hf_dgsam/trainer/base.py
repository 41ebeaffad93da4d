"""`DGTrainer`, and its overrides that train. The stock `Trainer` keeps the loop, clipping and the optimizer step."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import BestRun, TrainOutput

from ..common.compat import CountsTokensOfBlocks
from ..common.files import write_failure
from ..common.memory import as_out_of_memory
from ..common.types import Inputs
from ..config import DGConfig
from ..data.batching.loaders import MicroBatch, training_loader
from .calibration import apply_calibration, calibrate
from .hooks import TrainingHooks
from .notices import unfinished_fitting
from .optimizer import learning_rate_fraction, set_layer_rates
from .resume import choose_start, on_first_rank, settings_kept_on_resume
from .saving import SavingTrainer


class DGTrainer(CountsTokensOfBlocks, SavingTrainer):
    """A `Trainer` for data with a domain column. It takes the stock arguments, and these:

    Args:
        model: A model, or a Hub id or folder from which to load one with a head for the data.
        args: The settings, with the method among them.
        method: A step rule, in the place of the one named in `args`.
        objective: An objective, likewise.
        averaging: An averaging callback, likewise.
        peft_config: Train this PEFT adapter instead of the whole model.
        evaluate_modules: Modules of the `evaluate` library, beside those named in `args`, that score each domain.

    Example:
        ```python
        trainer = DGTrainer(
            model="google/vit-base-patch16-224",
            args=DGConfig(output_dir="vit-pacs", method="dgsam", averaging="swa"),
            train_dataset=splits["train"],
            eval_dataset=splits["validation"],
        )
        trainer.train()
        ```
    """

    _operations_per_input: int | None = None
    _make_hooks: Callable[[], TrainingHooks] | None = None

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        if is_new and self.args.has_layer_rates:
            set_layer_rates(optimizer, self.setup.runner, self.args)
        return optimizer

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self.args.coupled_weight_decay:
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    def get_train_dataloader(self) -> DataLoader:
        """Not passed through Accelerate, which would deal different domains to different ranks."""
        run = self.setup if self._make_hooks else self._replan()
        return training_loader(run.reader, run.sampler, self.args)

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[MicroBatch], int | None]:
        with self._hooks.data_wait.waiting() if self._hooks else nullcontext():
            return super().get_batch_samples(*args, **kwargs)

    def get_total_train_batch_size(self, args: DGConfig) -> int:
        return self.setup.rows_per_update

    def train(
        self, resume_from_checkpoint: bool | str | None = None, trial: object = None, **kwargs: object
    ) -> TrainOutput:
        """Train, as in `Trainer`. With averaging, the model is afterwards the average.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest complete one.
            trial: Of a hyperparameter search, which passes it.
            **kwargs: As for `Trainer.train`.

        Returns:
            The stock output. Its metrics also have what the run chose for itself, such as an automatic `rho`.
        """
        self.scores, self._plan_is_stale, self._operations_per_input = {}, True, None
        self._files_about_model.clear()
        in_search = trial is not None and not resume_from_checkpoint  # each trial gets a folder of its own
        if self.model is None and not in_search:  # a search has released it
            self.model = self.model_wrapped = self.call_model_init(trial).to(self.args.device)
        with ExitStack() as stack:
            stack.enter_context(nullcontext() if in_search else self.holding_output_dir())
            if resume_from_checkpoint:
                find_kept = partial(settings_kept_on_resume, self.setup, resume_from_checkpoint)
                for name, value in (kept := on_first_rank(find_kept, self.args.process_index)).items():
                    setattr(self.args, name, value)
                self._plan_is_stale = bool(kept)
            checkpoint = None
            if not in_search:
                choose = partial(choose_start, self.setup, resume_from_checkpoint, self.processor_to_save)
                checkpoint = on_first_rank(choose, self.args.process_index)
            self._make_hooks = lambda: TrainingHooks(
                self.setup, self.accelerator, self.callback_handler.callbacks, self.score, checkpoint, stack
            )
            try:
                with nullcontext() if in_search else self._replacing_earlier_run(checkpoint), as_out_of_memory():
                    output = super().train(checkpoint and str(checkpoint), trial, **kwargs)
            except (OSError, RuntimeError, SafetensorError) as error:
                if self._hooks and self._hooks.checkpoint_being_saved:
                    raise write_failure(self._hooks.checkpoint_being_saved, error) from error
                raise
            finally:
                hooks, self._hooks, self._make_hooks = self._hooks, None, None
                self.pop_callback(TrainingHooks)
        self._tell(unfinished_fitting(self.args, self.state))
        self._chosen = hooks.chosen if hooks else {}
        if self.args.temperature or self.args.thresholds:
            apply_calibration(self.model, self.setup.runner.head, self.args.temperature, self.args.thresholds)
        if any(wanted := (self.args.calibrate, self.args.choose_thresholds, self.args.min_sensitivity)):
            with self.evaluator() as evaluator:
                run = self.setup
                self._chosen |= calibrate(self.model, run.runner.head, run.task, evaluator, self.eval_dataset, *wanted)
        output.metrics.update(self._chosen)
        if hooks and hooks.live_scores:
            self.scores["live_eval"] = hooks.live_scores
            output.metrics.update(self._flat(hooks.live_scores, "live_eval"))
        if self.method.averaging:
            output.metrics["averaging_applied"] = self.method.averaging.outcome["applied"]
        if hooks and hooks.finished:
            del output.metrics["train_loss"]  # no update was made, so it would read 0
        elif hooks:
            output.metrics["data_wait_fraction"] = hooks.data_wait.fraction
        if self.args.push_to_hub and not self.is_run_by_command and trial is None:
            self._validate_for_card()
            self.push_to_hub()
        return output

    def hyperparameter_search(
        self, hp_space: object = None, compute_objective: object = None, *args: object, **kwargs: object
    ) -> BestRun | list[BestRun]:
        """As in `Trainer`: by default the objective is `eval_loss` or, with `compute_metrics`, the sum of its means."""

        def usual_objective(metrics: dict[str, float]) -> float:
            own = [metrics[f"eval_{name}"] for name in self._own_metric_names if f"eval_{name}" in metrics]
            return sum(own) if own else metrics["eval_loss"]

        return super().hyperparameter_search(hp_space, compute_objective or usual_objective, *args, **kwargs)

    def set_initial_training_values(self, *args: object, **kwargs: object) -> tuple[object, ...]:
        epochs, *rest = super().set_initial_training_values(*args, **kwargs)
        if self._make_hooks:  # by now `model_init` and a search have set the model and the settings
            self._hooks = self._make_hooks()
            self.callback_handler.callbacks.insert(1, self._hooks)
        # Trainer would make one more update after the checkpoint of a finished run.
        return (0 if self._hooks and self._hooks.finished else epochs, *rest)

    def training_step(self, model: nn.Module, inputs: MicroBatch, num_items_in_batch: int | None = None) -> Tensor:
        if self._hooks is None:
            raise RuntimeError("training_step runs only inside train().")
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        fraction = learning_rate_fraction(self.optimizer, self.args.learning_rate)
        return self._hooks.step(model, inputs, self.current_gradient_accumulation_steps, fraction)

    def floating_point_ops(self, inputs: Inputs) -> int:
        if "blocks" not in inputs:
            return super().floating_point_ops(inputs)
        name, blocks = getattr(self.model, "main_input_name", "input_ids"), map(inputs["blocks"].get, inputs["domains"])
        if self._operations_per_input is None:  # once, because Trainer walks the model to count its weights
            self._operations_per_input = super().floating_point_ops({name: torch.empty(1)})
        return self._operations_per_input * sum(
            block[name].numel() for block in blocks if isinstance(block.get(name), Tensor)
        )

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if self._hooks is not None and "loss" in logs:
            logs = logs | self._hooks.shared.engine.take_logs()
        super().log(logs, *args, **kwargs)
