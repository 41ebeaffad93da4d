"""The commands and their flags."""

import argparse
import json
import textwrap
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from pathlib import Path

from ..common.field_groups import FIELD_GROUPS
from ..common.options import DataOptions, MethodOptions, RunOptions
from ..common.types import Fields
from ..common.version import VERSION
from ..errors import UsageError

# These take any recipe field as a flag, and the fields' types are known only once Transformers is imported.
TAKE_FIELDS = ("train", "sweep", "fit")
GROUP_HELP = "A column such as the patient, whose rows are not independent. Intervals are then over its groups."
SETS_HELP = "Such as 0.9: add a set of labels, or an interval, that is right that often."


def _describe(names: Iterable[str]) -> str:
    lines, known = [], {each.name: each for kind in (RunOptions, MethodOptions) for each in fields(kind)}
    for each in map(known.__getitem__, names):
        default = "" if each.default is None else f" Default: {str(each.default).lower()}."
        text = textwrap.fill(each.metadata["help"] + default, 100, initial_indent=" " * 26, subsequent_indent=" " * 26)
        lines.append(f"  --{each.name:<22}{text.lstrip()}")
    return "\n".join(lines)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("give true or false")
    return text.lower() == "true"


def _add_data_flags(parser: argparse.ArgumentParser, *, has_model: bool) -> None:
    """With a model, a flag that is None leaves the option to that."""
    group = parser.add_argument_group("data")
    for each in fields(DataOptions):
        add = partial(group.add_argument, default=None if has_model else each.default, help=each.metadata["help"])
        if each.name == "dataset_name" and not has_model:
            add(each.name, metavar="SOURCE")
        elif each.type in (bool, bool | None):
            add(f"--{each.name}", type=_boolean, nargs="?", const=True, metavar="BOOL")
        else:
            add(f"--{each.name}", required=each.name == "dataset_name", metavar="TEXT")
    text = "The column that holds the site. Several make one site together."
    group.add_argument("--domain_column", default=None if has_model else "domain", nargs="+", metavar="TEXT", help=text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-dgsam", description="Train models for domains that they never saw.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=text, parents=parents, allow_abbrev=False)
        own.formatter_class = argparse.RawDescriptionHelpFormatter
        return own

    model, batches = argparse.ArgumentParser(add_help=False), argparse.ArgumentParser(add_help=False)
    model.add_argument("--model_name_or_path", required=True, metavar="MODEL", help="A saved model or a Hub id.")
    batches.add_argument("--batch_size", type=int, default=32, help="Rows per forward pass.")
    rows = argparse.ArgumentParser(add_help=False, parents=[batches])
    rows.add_argument("--domains", nargs="+", metavar="NAME", help="Use only these domains.")
    _add_data_flags(rows, has_model=True)

    fit = command(
        "fit", "From labelled domains to one model, and an estimate for a new domain. Run it again to continue."
    )
    fit.usage = "hf-dgsam fit SOURCE --output_dir FOLDER [options] [--field value ...]"
    fit.epilog = (
        "SOURCE is a folder, zip, table, Hub id or benchmark. To read it:\n"
        f"{_describe(each.name for each in fields(DataOptions) if each.name != 'dataset_name')}"
        "\n\nAny other field of `train` wins over the rules. --max_steps is a budget: the updates of each run.\n"
        "--domain_column, --group_column, --test_domain, --seed, --push_to_hub, --hub_model_id, ..."
    )
    fit.add_argument("--time_limit", help="Such as 90s or 1h30m. Default: 30m or, with --max_steps, none.")
    fit.add_argument("--metric", help="What to judge by. Default: by the task and the class balance.")
    fit.add_argument("--models", nargs="+", metavar="MODEL", help="Hub ids or folders to try, the cheapest first.")
    fit.add_argument("--recipe", type=Path, help="A YAML file of fields that win over the rules.")
    fit.add_argument("--launcher", choices=["local", "slurm"], default="local", help="Where the runs go.")
    fit.add_argument("--workers", type=int, help="Runs at a time. Default: one for each local GPU.")
    fit.add_argument("--slurm", type=json.loads, metavar="JSON", help="submitit's settings, such as slurm_partition.")

    demo = command("demo", "Run `fit` on rotated digits, with no download.")
    demo.add_argument("--output_dir", type=Path, help="Default: runs/demo, or runs/demo-2 if that exists, and so on.")
    demo.add_argument("--max_steps", type=int, default=500, help="The updates of each run.")

    train = command("train", "Train one model from a recipe, from flags, or from both. Flags win.")
    train.usage = "hf-dgsam train [RECIPE.yaml] [--field value ...]"
    train.epilog = "".join(f"{title}:\n{_describe(names)}\n\n" for title, names in FIELD_GROUPS.items()) + (
        "Every field of transformers.TrainingArguments works too:\n"
        "--output_dir, --max_steps, --learning_rate, --bf16, --push_to_hub, ...\n"
        "--resume_from_checkpoint true continues a run, or starts it if there is nothing to resume."
    )

    evaluate = command("evaluate", "Score a model on each domain, matching labels by name.", model, rows)
    evaluate.add_argument("--output", type=Path, help="Also write the metrics to this JSON file.")
    evaluate.add_argument("--html", type=Path, help="Also write a page with plots and the worst mistakes.")
    evaluate.add_argument("--positive_class", help="For binary metrics. Default: the one that the model trained with.")
    evaluate.add_argument("--group_column", help=GROUP_HELP)
    evaluate.add_argument("--worst_group_column", help="Also score this column's groups, with the domains pooled.")
    evaluate.add_argument("--evaluate_modules", nargs="+", metavar="NAME", help="Further metrics, from `evaluate`.")
    evaluate.add_argument("--evaluate_kwargs", metavar="JSON", help="Their options, by the module's name.")

    predict = command("predict", "Write a prediction for each row. The data needs no labels or domains.", model, rows)
    predict.add_argument("--output", type=Path, default=Path("predictions.csv"), help="A new .csv or .jsonl file.")
    predict.add_argument("--coverage", type=float, help=SETS_HELP)
    predict.add_argument("--least_certain_first", action="store_true", help="Sort the rows for a person to review.")
    predict.add_argument(
        "--to_label", type=int, metavar="N", help="Put first N rows to label for `adapt`, with rare classes among them."
    )

    adapt = command(
        "adapt", "Adapt a model to a new site, from its rows without labels, with 10 to 1,000, or both.", model, rows
    )
    adapt.add_argument("--output_dir", type=Path, required=True, help="A new folder, for the model and adapt.json.")
    adapt.add_argument("--metric", help="What the labelled rows are scored by. Default: the model's own.")
    adapt.add_argument("--has_all_classes", action="store_true", help="Do not test the site's mix of classes.")
    adapt.add_argument("--group_column", help="A column such as the patient. Cross-validation keeps its groups whole.")
    adapt.add_argument("--overwrite_output_dir", action="store_true", help="Replace the model that the folder holds.")

    compare = command("compare", "Say which of two models is better on the same labelled rows, at each site.", rows)
    compare.add_argument("models", nargs=2, metavar="MODEL", help="Two saved models or Hub ids.")
    compare.add_argument("--metric", help="Default: the first model's own.")
    compare.add_argument("--positive_class", help="For binary metrics. Default: the first model's.")
    compare.add_argument("--group_column", help=GROUP_HELP)
    compare.add_argument("--output", type=Path, help="Also write the comparison to this JSON file.")

    export = command("export", "Write a model as ONNX, and check it in ONNX Runtime.", model)
    export.add_argument("--output", type=Path, default=Path("model.onnx"), help="A new .onnx file.")

    serve = command("serve", "Answer predictions over HTTP, with a page to try the model on.", model)
    serve.add_argument("--host", default="127.0.0.1", help="Default: this machine alone. There is no login.")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--coverage", type=float, help=f"{SETS_HELP} A request may say otherwise.")
    serve.add_argument("--max_mib", type=float, default=32, help="The largest body of a request. Default: 32.")
    serve.add_argument("--task", help="The .py file of a task of your own.")

    inspect = command("inspect", "Show what is in a data set, and what is wrong with it.")
    _add_data_flags(inspect, has_model=False)
    inspect.add_argument("--contact_sheet", type=Path, default="contact_sheet.png", help="Where to draw the samples.")
    inspect.add_argument("--image_size", type=int, default=224, help="Side of the images that the model would see.")
    inspect.add_argument("--recipe", type=Path, help="Draw the size, crop and augmentation of this recipe.")

    sweep = command("sweep", "Run methods x held-out domains x seeds x trials. Run it again to continue.")
    sweep.usage = "hf-dgsam sweep SWEEP.yaml [options] [--field value ...]"
    sweep.epilog = "Any other --field of `train` applies to every job. --output_dir moves the sweep."
    sweep.add_argument("--dry_run", action="store_true", help="List the jobs, and run none.")
    sweep.add_argument("--launcher", choices=["local", "slurm", "submitit-local"], default="local")
    sweep.add_argument("--workers", type=int, help="Jobs at a time. Default: one per local GPU, or as Slurm allows.")

    soup = command("soup", "Average the weights of runs that share their base model, data and classes.", batches)
    soup.add_argument("runs", type=Path, nargs="+", help="Folders of finished runs.")
    soup.add_argument("--output_dir", type=Path, required=True)
    soup.add_argument("--greedy", action="store_true", help="Keep a run only if source validation does not get worse.")
    soup.add_argument("--dataset_name", help="Where the runs' data is, if it has moved.")
    soup.add_argument("--data_dir", help="Likewise, for a benchmark or a table's images.")

    cache = command("cache", "List what the cache holds, or clear it.")
    cache.add_argument("--clear", action="store_true", help="Remove all that can be made again.")
    cache.add_argument("--all", action="store_true", help="With --clear: also remove what saved recipes may need.")

    report = command("report", "Make a table from the results of runs or sweeps.")
    report.add_argument("results", type=Path, nargs="+", help="Folders to search for results.json.")
    report.add_argument("--selection", choices=["validation", "leave_one_out", "oracle"], default="validation")
    report.add_argument("--metric", help="Default: accuracy, micro_f1, pearson or map, as the task has.")
    report.add_argument("--baseline", default="erm", help="The row to pair the others with, under their own averaging.")
    report.add_argument("--format", choices=["terminal", "markdown", "latex", "csv"], default="terminal")
    report.add_argument("--output", type=Path, help="Write the table to this file.")
    report.add_argument("--plot", type=Path, help="Also draw it to this image file.")

    sharpness = command("sharpness", "Measure how sharp one or more models' minima are in each domain.", rows)
    several = "Saved models or Hub ids, each as PATH or NAME=PATH."
    sharpness.add_argument("--model_name_or_path", required=True, nargs="+", metavar="MODEL", help=several)
    sharpness.add_argument("--rho", type=float, default=0.05, help="Radius for zeroth-order sharpness.")
    sharpness.add_argument("--max_rows", type=int, default=512, help="Rows sampled from each domain.")
    sharpness.add_argument("--probes", type=int, default=32, help="Random vectors for the trace.")
    sharpness.add_argument("--lanczos_steps", type=int, default=30, help="Iterations for the spectrum.")
    sharpness.add_argument("--ascent_steps", type=int, default=20, help="Iterations for zeroth-order sharpness.")
    sharpness.add_argument("--spectrum_probes", type=int, default=1, help="Random starts for the spectrum.")
    sharpness.add_argument("--seed", type=int, default=0)
    sharpness.add_argument("--output_dir", type=Path, help="Write sharpness.json, and the plots, here.")
    sharpness.add_argument("--plots", nargs="*", choices=["density", "surface", "perturbation"], help="No names: all.")
    sharpness.add_argument("--surface_points", type=int, default=11, help="Grid points along each direction.")
    sharpness.add_argument("--surface_radius", type=float, default=0.1, help="In units of each filter's own norm.")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command not in TAKE_FIELDS:
        return parser.parse_args(argv)
    arguments.source = rest.pop(0) if rest and not rest[0].startswith("--") else None
    arguments.file = arguments.source and Path(arguments.source)
    arguments.fields = _parse_fields(rest)
    return arguments


def _parse_fields(words: list[str]) -> Fields:
    """`--name value`, `--name=value`, `--name` for true, and `--name a b` for a list."""
    values: dict[str, list[str]] = {}
    current: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            current = values[name.replace("-", "_")] = [value] if has_value else []
        elif current is None:
            raise UsageError(f"Unexpected argument {word!r}. Give one file or source first, then --field value pairs.")
        else:
            current.append(word)
    return {name: True if not given else given[0] if len(given) == 1 else given for name, given in values.items()}
