"""The model card."""

import math
import re
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ...common.formatting import markdown_table, markdown_text
from ...common.recipe_files import dump_yaml
from ...common.types import Json
from ...common.version import VERSION
from ...errors import first_few
from ...metrics.summaries import headline_metrics, summarize
from ...metrics.table import RECALL
from ...modalities import MODALITIES
from ...tasks import LOSS_ONLY, TASKS
from ...tasks.classes import describe_thresholds
from ...tasks.setup import auto_class
from ..record import RunRecord
from ..score_table import MOST_DOMAINS, SPLIT_TITLES, describe_threshold, operating_points, operating_table, score_table

TEMPLATE = Path(__file__).with_name("card_template.md")
BENCHMARKS_ON_THE_HUB = ("pacs", "office_home", "domain_net")
USER_FIELDS = {"language": "language", "license": "license", "finetuned_from": "base_model", "dataset_tags": "datasets"}


class CardData(ModelCardData):
    def to_yaml(self, *args: object, **kwargs: object) -> str:
        """PyYAML would leave a site such as `08` or `1e3` unquoted, where the Hub reads a number."""
        return dump_yaml(self.to_dict()).strip()


def build_card(run: RunRecord, repo_id: str, answers: str = "", **user: Any) -> ModelCard:
    """The card of a redacted record, with a fit's `answers`. `user` is as for `Trainer.create_model_card`."""
    recipe = run.recipe
    parts = [recipe[key] for key in ("method", "objective", "averaging") if recipe.get(key) not in (None, "none")]
    parts = parts[:-1] if run.averaging and not run.averaging["applied"] else parts
    parts = [recipe.get("head_init", "calibration")] if recipe.get("trainable") == "none" else parts
    parts += ["soup"] if run.ingredients else []
    extra_tags = [user["tags"]] if isinstance(user.get("tags"), str) else user.get("tags") or []
    title = user.get("model_name") or repo_id.rpartition("/")[2]
    metadata: Json = {"base_model": run.base_model, "datasets": run.dataset_id and [run.dataset_id]}
    metadata |= {} if user.get("license") else run.license
    metadata |= {key: user[name] for name, key in USER_FIELDS.items() if user.get(name)}
    data = CardData(
        **metadata,
        library_name="peft" if run.is_adapter else "transformers" if run.pipeline_tag else None,
        pipeline_tag=run.pipeline_tag,
        tags=list(dict.fromkeys(["domain-generalization", "hf_dgsam", *parts, *extra_tags])),
        model_name=title,
        eval_results=list(_eval_results(run)) or None,
    )
    base = markdown_text(recipe.get("model_name_or_path", "A model"))
    dataset = markdown_text(recipe.get("dataset_name", "a data set that is not named here"))
    held_out = f", with {first_few(list(map(markdown_text, run.held_out)))} held out" if run.held_out else ""
    methods = " + ".join(markdown_text(part.upper()) for part in parts)
    card = ModelCard.from_template(
        data,
        template_path=str(TEMPLATE),
        title=markdown_text(title),
        summary=f"{base}, trained with {methods} on {dataset}{held_out}.",
        results=_results_table(run),
        answers=answers,
        usage=_usage(run, repo_id),
        training=_training_table(run),
        weights=markdown_text(run.weights),
        reproduce=_reproduce(run),
        limits=_limits(run),
        citations=map(markdown_text, run.citations),
        versions=f"hf_dgsam {VERSION}, Transformers {version('transformers')} and PyTorch {version('torch')}",
    )
    card.data = data  # the card has parsed its own text into the stock class
    return card


def _split_name(run: RunRecord, prefix: str, domain: str) -> str:
    """How to label a score. A test score counts as held out only if its domain did not train."""
    seen = any(name in run.source_rows for name in ([domain] if domain in run.scores[prefix] else run.scores[prefix]))
    return "test, not held out" if prefix == "test" and seen else SPLIT_TITLES[prefix]


def _eval_results(run: RunRecord) -> Iterator[EvalResult]:
    dataset = run.recipe.get("dataset_name", "private")
    # The Hub rejects a card whose `dataset.type` could not be an id.
    dataset_id = run.dataset_id or re.sub(r"[^A-Za-z0-9_]+", "-", dataset).strip("-")[:96] or "private"
    for prefix, split in (("eval", "validation"), ("test", "test")):
        scores = run.scores.get(prefix, {})
        if len(scores) > MOST_DOMAINS:
            means = summarize(scores)
            scores = {"mean": {metric: means[metric] for metric in headline_metrics(next(iter(scores.values())))}}
        for domain, values in scores.items():
            yield from (
                EvalResult(
                    task_type=run.pipeline_tag or "other",
                    dataset_type=dataset_id,
                    dataset_name=f"{dataset}: {domain} ({_split_name(run, prefix, domain)})",
                    dataset_config=domain,
                    dataset_split=split,
                    metric_type=metric,
                    metric_value=round(value, 6),
                )
                for metric, value in values.items()
                if not metric.startswith(RECALL) and isinstance(value, float) and math.isfinite(value)
            )


def _results_table(run: RunRecord) -> str:
    if not (shown := {prefix: run.scores[prefix] for prefix in ("eval", "test") if prefix in run.scores}):
        return ""
    live = {"live_eval": {"(mean)": summarize(run.scores["live_eval"])}} if "live_eval" in run.scores else {}
    table = score_table(shown | live, percentages=False)
    rows = [[_split_name(run, prefix, domain), domain, *cells] for prefix, domain, *cells in table.rows]
    parts = [markdown_table(["Split", "Domain", *table.header[2:]], rows, text_columns=2)]
    for prefix, scores in shown.items():
        if points := operating_points(scores):
            threshold = markdown_text(describe_threshold(run.outputs()))
            parts.append(f"**Operating point, {_split_name(run, prefix, '')}.** {threshold}")
            parts.append(operating_table(points, MOST_DOMAINS).markdown_cells())
    return "\n\n".join(parts)


def _training_table(run: RunRecord) -> str:
    sources = [f"{name} ({count})" for name, count in run.source_rows.items()]
    rows = [
        ["Source domains (rows)", first_few(sources, MOST_DOMAINS)],
        ["Held-out domains", first_few(run.held_out, MOST_DOMAINS) or "none"],
        ["Updates", str(run.updates)],
        ["Devices", str(run.devices)],
        *([f"{key}, as chosen", f"{value:g}"] for key, value in run.chosen.items()),
    ]
    if run.labels:
        rows.append(["Labels", first_few(run.labels, 100)])
    for key, value in run.recipe.items():
        if key not in ("test_domain", "dataset_name", "model_name_or_path"):
            text = ", ".join(f"{name}={own}" for name, own in value.items()) if isinstance(value, dict) else str(value)
            rows.append([key, text])
    return markdown_table(["Setting", "Value"], rows, text_columns=2)


def _usage(run: RunRecord, repo_id: str) -> str:
    opening = "```python\nfrom transformers import pipeline\n"
    if run.pipeline_tag and run.modality is None and not run.is_adapter:
        return f"{opening}\nmodel = pipeline({run.pipeline_tag!r}, {repo_id!r})\n```"
    if run.pipeline_tag is None or run.modality is None:
        return "Build the model's class as it was built for training, and load the weights from `model.safetensors`."
    task, modality = TASKS.get(run.task, LOSS_ONLY), MODALITIES[run.modality]
    if own := modality.usage(repo_id, run.channels):
        return own
    options = ", ".join([f"model={'model' if run.is_adapter else repr(repo_id)}", *modality.pipeline_options])
    lines = [opening, f"classifier = pipeline({run.pipeline_tag!r}, {options})"]
    if run.is_adapter:
        auto = auto_class(task, modality).__name__
        lines = [
            "```python\nfrom peft import PeftModel",
            f"from transformers import AutoConfig, {auto}, pipeline",
            "",
            f"repo = {repo_id!r}",
            f"base = {auto}.from_pretrained(",
            f"    {run.recipe.get('model_name_or_path')!r}, config=AutoConfig.from_pretrained(repo), "
            "ignore_mismatched_sizes=True",
            ")",
            "model = PeftModel.from_pretrained(base, repo).merge_and_unload()",
            f"classifier = pipeline({run.pipeline_tag!r}, {options}, {modality.processor_argument}=repo)",
        ]
    arguments = [modality.example, *task.model.pipeline_arguments]
    return "\n".join([*lines, f"print(classifier({', '.join(arguments)}))", "```"])


def _reproduce(run: RunRecord) -> str:
    if run.ingredients:
        return "Train the runs, whose shared settings stand above, and average them with `hf-dgsam soup`."
    launcher = "hf-dgsam" if run.devices == 1 else f"accelerate launch --num_processes {run.devices} -m hf_dgsam"
    words = ["train", "recipe.yaml", "--output_dir", "reproduction"]
    if run.recipe.get("dataset_name", "") not in (run.dataset_id, *BENCHMARKS_ON_THE_HUB):
        words += ["--dataset_name", "PATH_TO_THE_DATA"]
    if run.base_model is None:
        words += ["--model_name_or_path", "PATH_TO_THE_BASE_MODEL"]
    if run.held_out and "test_domain" not in run.recipe:
        words += ["--test_domain", "HELD_OUT_DOMAIN"]
    command = f"With `recipe.yaml` from this repository:\n\n```bash\n{launcher} {shlex.join(words)}\n```"
    caveat = "\n\nThe model was trained from Python. The recipe does not hold that script's own objects or its split."
    return command + ("" if run.made_by_recipe else caveat)


def _limits(run: RunRecord) -> Iterator[str]:
    if not run.fit and set(run.scores.get("test", {})) <= set(run.source_rows):
        yield "It was scored on no held-out domain, so its generalization is unmeasured."
    if (size := run.recipe.get("image_size")) and not run.channels:
        crop = run.recipe.get("center_crop")
        part = f"the central {crop:.0%} of each side of an image" if crop else "each whole image"
        yield f"It sees {part} as 8-bit RGB, resized to {size} × {size} pixels."
    if run.labels and (run.recipe.get("bf16") or run.recipe.get("fp16")):
        yield "It was scored in mixed precision. In float32, predictions that are near a tie can differ."
    if run.thresholds:
        chosen = markdown_text(describe_thresholds(run.thresholds))
        yield (
            f"It decides by thresholds ({chosen}). `pipeline`'s scores go with the `decision_thresholds` in "
            "`config.json`, which are 0.5 where the head's bias carries them. `predict` gives calibrated scores."
        )
    yield from map(markdown_text, run.warnings)
