"""The commands that make models: `fit`, `demo`, `train`, `sweep` and `soup`."""

from argparse import Namespace
from itertools import count
from pathlib import Path

from transformers import PrinterCallback, ProgressCallback, TrainerState

from ..common.formatting import duration
from ..common.recipe_files import read_recipe
from ..common.types import Fields
from ..data.rotated_digits import HELD_OUT, rotated_digits, untrained_vit
from ..errors import first_few, require, unknown
from ..fitting.answers import fit_answers
from ..fitting.main import REFUSED, fit
from ..fitting.result import FitResult
from ..metrics.details import restored_scores
from ..metrics.summaries import Scores
from ..reports.record import RunRecord
from ..reports.score_table import SPLIT_TITLES
from ..serving.soup import make_soup
from ..sweeps import launching
from ..sweeps.jobs import Job, read_sweep
from ..sweeps.progress import SweepProgress
from ..trainer.runs.experiment import Experiment
from ..trainer.runs.recipe import FIELD_TYPES, build_recipe, check_fields, override
from .output import print_scores, print_table

FIT_OPTIONS = ("time_limit", "metric", "models", "recipe", "launcher", "workers", "slurm")
DEMO: Fields = {"random_crop": False, "random_flip": False, "random_color": False, "per_device_eval_batch_size": 128}
DEMO |= {"random_stain": False, "learning_rate": 3e-3, "head_learning_rate": 3e-3, "domains_per_step": 4}
DEMO |= {"per_device_train_batch_size": 48, "bf16": False, "join_domains": True}
SHOWN = ("loss", "learning_rate", "masked_fraction", "eval_loss", "eval_accuracy", "eval_worst_accuracy", "eval_mse")
"""While training. Per-domain values stay in the log history, and go to `report_to`."""


def run_fit(arguments: Namespace) -> None:
    for name in arguments.fields.keys() - FIELD_TYPES.keys():
        require(name not in REFUSED, f"fit does not take {name}. {REFUSED.get(name)}.")
        raise unknown("field", name, [*FIT_OPTIONS, *FIELD_TYPES])
    fields = check_fields(arguments.fields)
    source, output_dir = arguments.source or fields.pop("dataset_name", None), fields.pop("output_dir", None)
    require(source, "Give the data first: hf-dgsam fit SOURCE --output_dir FOLDER.")
    require(output_dir, "Give --output_dir, the folder for the model.")
    own = {name: getattr(arguments, name) for name in (*FIT_OPTIONS, "started")}
    _print_fit(fit(source, output_dir, **own, **fields), Path(output_dir))


def _print_fit(result: FitResult, output_dir: Path) -> None:
    for answer in fit_answers(result.summary):
        print(f"\n{answer.question}\n{'=' * len(answer.question)}")
        for line in filter(None, [answer.lead, *(f"Warning: {each}" for each in answer.warnings)]):
            print(line)
        for table in answer.tables:
            print_table(table)
        for step in answer.steps:
            print(f"{step.text}\n    {step.command}")
    print(
        f"\nThe fit took {duration(result.summary['seconds'])}. The model is in {output_dir}, with report.html, "
        "which also explains these words."
    )
    if result.hub_model_id:
        print(f"Pushed to {result.hub_model_id}.")


def run_demo(arguments: Namespace) -> None:
    folders = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    output_dir = arguments.output_dir or next(folder for folder in folders if not folder.exists())
    print(f"Fitting a small ViT to handwritten digits at ten angles. Another, {HELD_OUT}, is held out.", flush=True)
    own = {"models": [untrained_vit()], "max_steps": arguments.max_steps, "test_domain": HELD_OUT}
    _print_fit(fit(rotated_digits(), output_dir, **own, **DEMO), output_dir)
    print("On your own data: hf-dgsam fit my_images --output_dir model")


def run_train(arguments: Namespace) -> None:
    recipe = build_recipe(override(read_recipe(arguments.file) if arguments.file else {}, arguments.fields))
    experiment = Experiment(recipe)
    trainer = experiment.trainer
    if (stored := experiment.finished_before()) is not None:
        if trainer.is_world_process_zero():
            if test := stored["final"]["test"]:
                details = stored.get("details", {}).get("test", {})
                scores: Scores = {name: restored_scores(own, details.get(name)) for name, own in test.items()}
                print_scores({SPLIT_TITLES["test"]: scores}, None)
            print(f"\nThis run has already finished. {stored['weights']}\nSaved in {experiment.output_dir}.")
        return
    trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else ProgressCallback)
    trainer.add_callback(_ShortPrinter if trainer.args.disable_tqdm else _ShortProgress)
    if trainer.is_world_process_zero():
        _print_plan(experiment)
    metrics = experiment.run()
    if trainer.is_world_process_zero():
        _print_record(trainer.run_record())
        print(f"Saved in {experiment.output_dir}.")
        if "data_wait_fraction" in metrics:
            print(f"Waiting for data took {metrics['data_wait_fraction']:.0%} of the training time.")
        if trainer.args.push_to_hub:
            print(f"Pushed to {trainer.hub_model_id}.")


def _short_line(step: int, logs: dict[str, float]) -> str | None:
    parts = [f"{key} {logs[key]:.4g}" for key in SHOWN if key in logs]
    return f"update {step}: {', '.join(parts)}" if parts else None


class _ShortProgress(ProgressCallback):
    def on_log(self, args: object, state: TrainerState, control: object, logs: dict[str, float], **_: object) -> None:
        if self.training_bar is not None and (line := _short_line(state.global_step, logs)):
            self.training_bar.write(line)


class _ShortPrinter(PrinterCallback):
    def on_log(self, args: object, state: TrainerState, control: object, logs: dict[str, float], **_: object) -> None:
        if state.is_world_process_zero and (line := _short_line(state.global_step, logs)):
            print(line, flush=True)


def _print_record(record: RunRecord) -> None:
    if record.scores:
        print_scores({SPLIT_TITLES[prefix]: scores for prefix, scores in record.scores.items()}, record.outputs())
    print(f"\n{record.weights}")


def _print_plan(experiment: Experiment) -> None:
    trainer, rows = experiment.trainer, experiment.rows()
    args, plan, sampler = trainer.args, trainer.setup.plan, trainer.setup.sampler

    def counted(split: str) -> str:
        listed = first_few([f"{name} {count}" for name, count in rows[split].items()])
        return f"{sum(rows[split].values())} rows ({listed})" if listed else "none"

    settings = {part.title: part.settings() for part in trainer.method.parts if part.name}
    settings[trainer.method.rule.title] = trainer.method.describe()["method_kwargs"]
    calls = [f"{title}({', '.join(f'{key}={own[key]}' for key in own)})" for title, own in settings.items()]
    lines = {
        "Model": f"{experiment.options.model_name_or_path} on {args.device}, mixed precision: {args.mixed_precision}",
        "Method": " + ".join(calls) if plan.updates else "none",
        "Weights": f"head_init={args.head_init}, trainable={args.trainable}",
        "Source domains": counted("train"),
        "Validation": counted("validation"),
        "Held out": counted("test"),
        "Batch": f"{trainer.setup.rows_per_update} rows = {plan.per_domain_batch_size} x {plan.trained_per_step} "
        f"domains x {args.gradient_accumulation_steps} micro-batches x {args.world_size} devices",
        "Updates": f"{plan.updates} ({plan.updates / sampler.updates_per_epoch:.1f} epochs)",
    }
    print("\n".join(f"{name:<16}{text}" for name, text in lines.items()), flush=True)


def run_sweep(arguments: Namespace) -> int:
    require(arguments.file, "Give the sweep's YAML file first: hf-dgsam sweep SWEEP.yaml.")
    sweep = read_sweep(arguments.file, arguments.fields)
    progress = SweepProgress(sweep)

    def report(job: Job, failure: str | None) -> None:
        failed = f"FAILED: {failure}" if failure else f"FAILED, see {job.folder / launching.LOG_NAME}"
        print(f"{job.describe()}: {'finished' if job.finished else failed}. {progress.after(job)}", flush=True)

    if arguments.dry_run:
        for job in sweep.jobs:
            print(f"{'finished' if job.finished else 'waiting '}  {job.describe()}  {job.folder}")
    print(progress.counted(), flush=True)
    if arguments.dry_run:
        return 0
    if failed := launching.run_sweep(sweep, arguments.launcher, arguments.workers, report):
        print(f"{len(failed)} jobs failed. Run the same command to retry them.")
        return 1
    print(f"Next: hf-dgsam report {sweep.output_dir}")
    return 0


def run_soup(arguments: Namespace) -> None:
    moved = {key: value for key in ("dataset_name", "data_dir") if (value := getattr(arguments, key))}
    record = make_soup(arguments.runs, arguments.output_dir, arguments.greedy, moved, arguments.batch_size)
    _print_record(record)
    print(f"Held out in every run: {', '.join(record.held_out) or 'no domain'}.\nSaved in {arguments.output_dir}.")
