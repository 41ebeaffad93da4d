from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainerState, TrainingArguments

from ..trainer.base import DGTrainer


def _short_line(step: int, logs: dict[str, Any]) -> str | None:
    """Per-domain values stay in the log history, and go to `report_to`."""
    shown = (
        "loss",
        "learning_rate",
        "masked_fraction",
        "eval_loss",
        "eval_accuracy",
        "eval_worst_accuracy",
        "eval_mse",
    )
    parts = [f"{key} {logs[key]:.4g}" for key in shown if key in logs]
    return f"update {step}: {', '.join(parts)}" if parts else None


class ShortProgress(ProgressCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **kwargs: Any
    ) -> None:
        if self.training_bar is not None and (line := _short_line(state.global_step, logs)):
            self.training_bar.write(line)


class ShortPrinter(PrinterCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero and (line := _short_line(state.global_step, logs)):
            print(line, flush=True)


def shorten_progress(trainer: DGTrainer) -> None:
    trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else ProgressCallback)
    trainer.add_callback(ShortPrinter if trainer.args.disable_tqdm else ShortProgress)
