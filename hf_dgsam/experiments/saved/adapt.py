"""From a saved model and a few labelled rows of a new site to an ordinary model for that site."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from huggingface_hub import ModelCardData
from torch import nn

from ...common.files import explaining_failed_writes, write_json, write_text
from ...common.formatting import markdown_text
from ...common.version import SIGNATURE, VERSION
from ...data.groups import recorded_groups
from ...errors import UsageError, first_few, require
from ...evaluation.differences import paired_difference
from ...evaluation.rescoring import from_tables, rescore
from ...metrics.distance import FeatureProfile
from ...metrics.table import ACCURACY, BALANCED_ACCURACY, Metric, metric_named
from ...models.export import export_model
from ...models.forward import find_logits
from ...results.estimate import score_interval
from ...results.reference import Reference, write_reference
from ...results.score_table import operating_points
from ...tables.columns import arrow_column, domains_or_one
from ...tasks.outputs import Outputs
from ...training.output_dir import ADAPT_FILE, RunFolder
from ...training.resume import claimed
from ..run.profile import typical_traits
from .compare import metric_to_judge_by
from .correction import LocalRows
from .model import SavedModel

FORMAT_VERSION = 1
FEWEST_ROWS, MOST_ROWS, FEWEST_GROUPS = 10, 1000, 3
Adaptation = dict[str, Any]
"""The content of `adapt.json`."""


def adapt(
    name: str,
    dataset: datasets.Dataset,
    output_dir: Path,
    batch_size: int = 32,
    metric_name: str | None = None,
    overwrite: bool = False,
) -> Adaptation:
    require(len(dataset) >= FEWEST_ROWS, f"adapt needs {FEWEST_ROWS} labelled rows or more, and has {len(dataset)}.")
    require(
        len(dataset) <= MOST_ROWS,
        f"adapt takes at most {MOST_ROWS:,} rows, and has {len(dataset):,}. With so many, add the site to the "
        "training data and run fit again.",
    )
    require(output_dir.resolve() != Path(name).resolve(), "output_dir is the model's own folder. Choose another.")
    folder = RunFolder(output_dir)
    with claimed(str(output_dir), rank=0):
        if not overwrite:
            folder.require_no_earlier_run()
        saved = SavedModel.load(name, dataset)
        require(saved.task.row_losses, f"adapt needs a class, labels or a number for each row, not {saved.task.name}.")
        metric = metric_for_adapting(saved, dataset, metric_name)
        local, head = local_rows(saved, dataset, batch_size, metric)
        found, logits, weights = find_correction(local, saved.outputs(), metric)
        if weights is not None:
            local.add_to_head(head, weights)
        reference = _with_site(saved.reference, dataset, local, head)
        if (misfits := saved.task.misfits(logits, local.labels)) is not None:
            reference = reference.calibrated([misfits], "local")
        with explaining_failed_writes(output_dir), folder.publishing(guarded=True) as staging:
            export_model(saved.model, saved.processor, staging, checkpoint=False, merge_adapter=True)
            write_reference(staging, reference)
            write_json(staging / ADAPT_FILE, found)
            write_text(staging / "README.md", _card(name, output_dir, found))
            folder.remove_earlier_run(name)
    return found


def _with_site(reference: Reference, dataset: datasets.Dataset, local: LocalRows, head: nn.Linear) -> Reference:
    """From now on, new rows are compared with these. They may lie as far off as the sources do from each other."""
    traits = {name: [value, value] for name, value in typical_traits(dataset, np.arange(len(dataset))).items()}
    with torch.no_grad():
        classes = head(torch.from_numpy(local.features).to(head.weight)).argmax(dim=1).cpu().numpy()
    profile = FeatureProfile.around(local.features, classes * local.task.has_one_class_per_row)
    features = reference.features and replace(profile, widest=reference.features.widest)
    sites = [*reference.domains, *domains_or_one(dataset, "domain").names]
    return replace(reference, weights="", traits=traits, features=features, domains=list(dict.fromkeys(sites)))


def metric_for_adapting(saved: SavedModel, dataset: datasets.Dataset, wanted: str | None) -> Metric:
    """One of decisions. A few rows' classes say less of the balance than the model's training does."""
    metric = metric_to_judge_by(saved.task, dataset, saved.classes, wanted)
    if wanted or not saved.task.has_one_class_per_row:
        return metric
    is_rare = saved.outputs().thresholds or metric_named(saved.reference.metric or ACCURACY.name).averages_classes
    has_two_classes = len(set(arrow_column(dataset, saved.task.column).to_pylist())) > 1
    return BALANCED_ACCURACY if is_rare and has_two_classes else ACCURACY


def local_rows(
    saved: SavedModel, dataset: datasets.Dataset, batch_size: int, metric: Metric
) -> tuple[LocalRows, nn.Linear]:
    labels = np.array(arrow_column(saved.with_own_labels(dataset), saved.task.column).to_pylist(), float)
    groups = np.arange(len(dataset)) if (given := recorded_groups(dataset)) is None else given
    require(
        len(set(groups)) >= FEWEST_GROUPS,
        f"Cross-validation needs {FEWEST_GROUPS} groups or more, and the rows have {len(set(groups))}. Label others.",
    )
    logits, features = [], []
    for seen in saved.run(dataset, batch_size):
        own, head = find_logits(seen.logits), seen.head.layer if seen.head else None
        if own is None or seen.features is None or not _gives(head, seen.features, own):
            raise UsageError("adapt needs a model whose logits are the output of a final nn.Linear. Train it further.")
        logits.append(own.double().numpy())
        features.append(seen.features)
    # A stored threshold already allows for a rare class.
    balances = metric.averages_classes and not saved.outputs().thresholds
    tables = np.concatenate(logits), np.concatenate(features), labels.reshape(len(labels), -1)
    return LocalRows(saved.task, *tables, groups, balances, head.bias is not None), head  # type: ignore[union-attr, return-value]


@torch.no_grad()
def _gives(head: nn.Module | None, features: np.ndarray, logits: torch.Tensor) -> bool:
    if not isinstance(head, nn.Linear) or head.out_features != logits.shape[1]:
        return False
    return torch.allclose(head(torch.from_numpy(features).to(head.weight)).to(logits), logits, rtol=1e-2, atol=1e-2)


def find_correction(
    local: LocalRows, outputs: Outputs, metric: Metric
) -> tuple[Adaptation, np.ndarray, np.ndarray | None]:
    """The report, the cross-validated logits of the model that results, and the correction if it is to be made."""
    task, rows = local.task, np.arange(len(local.logits))
    before, tried = (from_tables(each, local.labels, local.groups) for each in (local.logits, local.cross_validated()))
    gain, penalty = paired_difference(task, metric, (before, outputs), (tried, outputs)), local.choose_penalty(rows)
    require(not math.isnan(gain.value), f"{metric.name} is undefined for these rows. Give another --metric.")
    changed = penalty is not None and metric.sign * gain.value > math.sqrt(gain.variance)
    after = tried if changed else before
    scores = {"before": rescore(task, before, outputs), "after": rescore(task, after, outputs)}
    has_class = scores["before"].details.recall
    found = {
        "format_version": FORMAT_VERSION,
        "metric": metric.name,
        **{name: values[metric.name] for name, values in scores.items()},
        "changed": changed,
        "intervals": {name: score_interval(values, metric.name) for name, values in scores.items()},
        "gain": gain.value,
        "gain_interval": gain.interval,
        "penalty": penalty if changed else None,
        "rows": len(rows),
        "missing_classes": [name for name in outputs.classes or () if name not in has_class] * task.has_row_classes,
        "operating_points": operating_points(dict(scores)),
    }
    return found, after.logits, local.fit(rows, penalty) if changed else None


def describe_adaptation(found: Adaptation) -> Iterator[str]:
    metric = metric_named(found["metric"])

    def score(name: str) -> str:
        return f"{metric.show(found[name])} (95% interval: {' to '.join(map(metric.show, found['intervals'][name]))})"

    ends = " to ".join(map(metric.show_change, found["gain_interval"] or ())) or "unknown"
    change = f"{metric.show_change(found['gain'])}{' points' * metric.is_percent} (95% interval: {ends})"
    yield f"Before: on these {found['rows']} rows, {metric.name} was {score('before')}."
    if found["changed"]:
        yield f"After: by cross-validation it is {score('after')}, a change of {change}. The model was corrected."
        yield (
            "A correction is kept only when it scores well on these rows, so expect less from it on others, "
            "and with few labels much less. `hf-dgsam compare` measures it on other labelled rows."
        )
    else:
        yield (
            f"After: the same, since the model was left unchanged. By cross-validation, a correction gave {change}, "
            "which shows no clear gain. More labels may."
        )
    if found["missing_classes"]:
        yield f"No row has {first_few(found['missing_classes'])}. The model still predicts such classes, untested here."
    yield "Its prediction sets are now calibrated on these rows, and hold for rows that are drawn as these were."


def _card(name: str, output_dir: Path, found: Adaptation) -> str:
    is_local = Path(name).exists()
    data = ModelCardData(base_model=None if is_local else name, library_name="transformers", tags=["hf_dgsam"])
    parts = [
        f"# {markdown_text(output_dir.absolute().name)}",
        f"{markdown_text(Path(name).resolve().name if is_local else name)}, adapted to one site with `hf-dgsam adapt`. "
        "That model's card gives its training, use, limits and licence. Its scores at other sites may no longer hold.",
        " ".join(map(markdown_text, describe_adaptation(found))),
        f"{SIGNATURE} {VERSION}.\n",
    ]
    return "\n\n".join([f"---\n{data.to_yaml()}\n---", *parts])
