"""One run of the study, through the package's public interface."""

import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import datasets
from transformers import PrinterCallback, TrainerCallback, set_seed

from hf_dgsam import DGConfig, DGTrainer, leave_one_domain_out, load_domain_dataset, measure_sharpness

from .networks import SignalNetwork
from .plan import SHIFTS, Run
from .remedies import Remedy

CURVE_POINTS = 6
WITH_SHARPNESS = ("erm", "sam", "dgsam", "late_dgsam")


class UpdateTimer(TrainerCallback):
    """The processor time of the updates with their data loading, without evaluations."""

    def __init__(self) -> None:
        self.seconds = self._last = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._last = time.process_time()

    on_evaluate = on_train_begin

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        now = time.process_time()
        self.seconds, self._last = self.seconds + now - self._last, now


@cache
def load(path: Path) -> datasets.Dataset:
    return load_domain_dataset(path)


def build_trainer(run: Run, data_dir: Path, output_dir: str) -> tuple[DGTrainer, datasets.DatasetDict]:
    shift, fields = SHIFTS[run.data], run.fields
    dataset = load(data_dir / shift.file)
    names = sorted(dataset.features["domain"].names)
    held_out = [names[place] for place in run.held_out]
    splits = leave_one_domain_out(
        dataset, held_out, seed=run.seed, validation_fraction=0.15, group_column=shift.group_column
    )
    fields["domains_per_step"] = min(fields["domains_per_step"], len(names) - len(held_out))
    if run.seed == 0 and run.held_out in shift.folds:
        fields |= {"eval_strategy": "steps", "eval_steps": max(1, fields["max_steps"] // CURVE_POINTS)}
    set_seed(run.seed)
    model = shift.model or SignalNetwork(splits["train"], fields.pop("batchnorm", False))
    rule = Remedy(fields.pop("remedy"), fields.pop("rho")) if "remedy" in fields else None
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    config = DGConfig(output_dir, seed=run.seed, per_device_eval_batch_size=128, **quiet, **fields)
    trainer = DGTrainer(model, config, train_dataset=splits["train"], eval_dataset=splits["validation"], method=rule)
    trainer.remove_callback(PrinterCallback)
    return trainer, splits


def train_and_score(run: Run, data_dir: Path) -> dict[str, Any]:
    shift, timer = SHIFTS[run.data], UpdateTimer()
    with tempfile.TemporaryDirectory() as output_dir:
        trainer, splits = build_trainer(run, data_dir, output_dir)
        trainer.add_callback(timer)
        training = trainer.train().metrics
    curve = [
        [entry["step"], round(entry[f"eval_{shift.metric}"], 4), round(entry["eval_loss"], 4)]
        for entry in trainer.state.log_history
        if "eval_loss" in entry
    ]
    validation, test = trainer.evaluate(), trainer.score(splits["test"])
    measured = {
        "test": {name: round(test[name][shift.metric], 5) for name in sorted(test)},
        "validation": round(validation[f"eval_{shift.metric}"], 5),
        "validation_loss": round(validation["eval_loss"], 5),
        "seconds": round(timer.seconds, 2),
        "curve": curve,
        "rho": training.get("rho"),
        "sharpness": _sharpness(trainer) if run.held_out in shift.inner_folds and run.arm in WITH_SHARPNESS else None,
    }
    return {key: value for key, value in measured.items() if value not in (None, [])}


def _sharpness(trainer: DGTrainer) -> dict[str, float]:
    """Of the averaged weights on training rows: the mean over domains, and that of the pooled loss."""
    sizes = {"max_rows": 128, "batch_size": 128, "probes": 1, "lanczos_steps": 8, "ascent_steps": 5}
    report = measure_sharpness(trainer.model, trainer.train_dataset, **sizes, progress=False)
    names = ("zeroth_order", "top_eigenvalue")
    return {name: round(report.mean[name], 5) for name in names} | {
        f"pooled_{name}": round(getattr(report.aggregated, name), 5) for name in names
    }
