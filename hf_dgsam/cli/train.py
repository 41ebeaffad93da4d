from argparse import Namespace

from ..common.recipe_files import read_recipe
from ..errors import first_few
from ..metrics.details import restored_scores
from ..metrics.summaries import Scores
from ..trainer.method import Method
from ..trainer.runs.experiment import Experiment
from ..trainer.runs.recipe import build_recipe, override
from .printing import SPLIT_NAMES, print_scores, quiet_libraries
from .progress import shorten_progress


def run(arguments: Namespace) -> None:
    quiet_libraries()
    recipe = build_recipe(override(read_recipe(arguments.file) if arguments.file else {}, arguments.fields))
    experiment = Experiment(recipe)
    trainer = experiment.trainer
    if (stored := experiment.finished_before()) is not None:
        if trainer.is_world_process_zero():
            if stored["final"]["test"]:
                details = stored.get("details", {}).get("test", {})
                scores: Scores = {
                    name: restored_scores(own, details.get(name)) for name, own in stored["final"]["test"].items()
                }
                print_scores({SPLIT_NAMES["test"]: scores}, None)
            print(f"\nThis run has already finished. {stored['weights']}\nSaved in {experiment.output_dir}.")
        return
    shorten_progress(trainer)
    if trainer.is_world_process_zero():
        _print_plan(experiment)
    metrics = experiment.run()
    if trainer.is_world_process_zero():
        if trainer.scores:
            print_scores(
                {SPLIT_NAMES[prefix]: scores for prefix, scores in trainer.scores.items()},
                trainer.run_record().outputs(),
            )
        print(f"\n{trainer.run_record().weights}\nSaved in {experiment.output_dir}.")
        if "data_wait_fraction" in metrics:
            print(f"Waiting for data took {metrics['data_wait_fraction']:.0%} of the training time.")
        if trainer.args.push_to_hub:
            print(f"Pushed to {trainer.hub_model_id}.")


def _print_plan(experiment: Experiment) -> None:
    trainer, rows = experiment.trainer, experiment.rows()
    args, plan, sampler = trainer.args, trainer.setup.plan, trainer.setup.sampler

    def counted(split: str) -> str:
        listed = first_few([f"{name} {count}" for name, count in rows[split].items()])
        return f"{sum(rows[split].values())} rows ({listed})" if listed else "none"

    lines = {
        "Model": f"{experiment.options.model_name_or_path} on {args.device}, mixed precision: {args.mixed_precision}",
        "Method": _describe_method(trainer.method) if plan.updates else "none",
        "Weights": f"head_init={args.head_init}, trainable={args.trainable}",
        "Source domains": counted("train"),
        "Validation": counted("validation"),
        "Held out": counted("test"),
        "Batch": f"{trainer.setup.rows_per_update} rows = {plan.per_domain_batch_size} x {plan.trained_per_step} "
        f"domains x {args.gradient_accumulation_steps} micro-batches x {args.world_size} devices",
        "Updates": f"{plan.updates} ({plan.updates / sampler.updates_per_epoch:.1f} epochs)",
    }
    print("\n".join(f"{name:<16}{text}" for name, text in lines.items()), flush=True)


def _describe_method(method: Method) -> str:
    settings = {part.title: part.settings() for part in method.parts if part.name} | {
        method.rule.title: method.describe()["method_kwargs"]
    }
    return " + ".join(
        f"{title}({', '.join(f'{key}={value}' for key, value in own.items())})" for title, own in settings.items()
    )
