"""From a saved model and rows of a new site, with or without labels, to an ordinary model for that site."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from ..common.files import explaining_failed_writes, write_json, write_text
from ..common.names import find_name
from ..data.sources import Source
from ..engine.evaluation.site_statistics import BatchNormModel, SiteStatistics
from ..errors import UsageError, require
from ..metrics.distance import FEWEST_IN_A_MEAN, FeatureProfile
from ..models.export import export_model
from ..reports.adaptation import NEEDS_LABELS, Adaptation, adaptation_card, without_labels
from ..reports.description import write_description
from ..reports.reference import Reference, write_reference
from ..trainer.output_dir import ADAPT_FILE, RunFolder
from ..trainer.profile import MOST_ROWS, evenly_spaced, typical_traits
from ..trainer.resume import claimed
from .label_step import LabelStep
from .local_labels import labelled_rows
from .model import SavedModel
from .new_data import sites_of
from .reading import load_for_model

FORMAT_VERSION = 1


def adapt(
    model: str | os.PathLike[str],
    data: Source,
    output_dir: str | os.PathLike[str],
    *,
    metric: str | None = None,
    has_all_classes: bool = False,
    batch_size: int = 32,
    overwrite_output_dir: bool = False,
    **reading: Any,
) -> Adaptation:
    """Adapt a model to one site: its BatchNorm to all the rows, and then its head to those that have a label.

    Args:
        model: A saved model's folder, or its Hub id.
        data: The site's rows, as a DataFrame or any source of `load_domain_dataset`. A label may be blank.
        output_dir: It gets an ordinary model, and `adapt.json`.
        metric: What the labelled rows are scored by. Default: the model's own.
        has_all_classes: You know that the site mixes its classes much as the sources do, so that is not tested.
        batch_size: Rows per forward pass.
        overwrite_output_dir: Replace the model that the folder holds.
        **reading: Options of `hf-dgsam adapt` for reading the data, such as `label_column` or `group_column`.

    Returns:
        The content of `adapt.json`.

    Example:
        ```python
        adapt("model", "new_site", output_dir="adapted")["statistics"]["outcome"]
        ```
    """
    name, folder = os.fspath(model), RunFolder(Path(output_dir))
    require(folder.path.resolve() != Path(name).resolve(), "output_dir is the model's own folder. Choose another.")
    with claimed(str(output_dir), rank=0):
        if not overwrite_output_dir:
            folder.require_no_earlier_run()
        folder.require_not_the_start(name)
        folder.require_replaceable_run()
        site = load_for_model(name, data, reading, needs_labels=False)
        saved = SavedModel.load(name, site)
        labelled = labelled_rows(saved, site, data, reading) if saved.task.row_losses else None
        labels = None if labelled is None else LabelStep(saved, labelled, batch_size, metric)
        statistics = take_site_statistics(saved, site, batch_size, has_all_classes)
        if labels is None and (cause := NEEDS_LABELS.get(statistics.outcome)):
            cure = "Label 30 rows or more; `predict --to_label 30` chooses them" if saved.task.row_losses else None
            raise UsageError(f"{cause} {cure or f'To learn from labels of {saved.task.name}, use `train`'}.")
        is_adapted = statistics.outcome == "adapted"
        reference = _after_statistics(saved.reference) if is_adapted else saved.reference
        found = without_labels(statistics._asdict())
        if labels is not None:
            report, reference = labels.correct(reference, is_adapted)
            found |= report | {"changed": is_adapted or report["changed"]}
        if is_adapted or labels is not None:
            reference = _with_site(reference, saved, site, batch_size, has_trained=labels is not None)
        found = {"format_version": FORMAT_VERSION, **found}
        stale = folder.earlier_checkpoints()
        with explaining_failed_writes(folder.path), folder.publishing(guarded=True, stale=stale) as staging:
            export_model(saved.model, saved.processor, staging, checkpoint=False, merge_adapter=True)
            write_reference(staging, replace(reference, weights=""))
            write_description(staging, saved.description)
            write_json(staging / ADAPT_FILE, found)
            write_text(staging / "README.md", adaptation_card(name, folder.path, found, saved.description.hide_names))
    return found


def take_site_statistics(
    saved: SavedModel, site: datasets.Dataset, batch_size: int, has_all_classes: bool = False
) -> SiteStatistics:
    """It changes the model if the outcome is `adapted`."""
    if saved.reference.batchnorm and len(sites_of(site).names) > 1:
        return SiteStatistics("several_sites", len(site))
    with saved.evaluator(batch_size) as evaluator:
        return BatchNormModel(saved.model, evaluator).adapt(
            saved.inputs_of(site), saved.reference.batchnorm, has_all_classes
        )


def _after_statistics(reference: Reference) -> Reference:
    """The earlier cuts were of the model as it was."""
    basis = reference.calibrated_on if reference.cuts_if_adapted else None
    return replace(reference, cuts=reference.cuts_if_adapted, calibrated_on=basis)


def _with_site(
    reference: Reference, saved: SavedModel, site: datasets.Dataset, batch_size: int, has_trained: bool
) -> Reference:
    """From now on, new rows are compared with these. They may lie as far off as the sources do from each other."""
    traits = {name: [value, value] for name, value in typical_traits(site, np.arange(len(site))).items()}
    new = [name for name in sites_of(site).names if has_trained and not find_name(name, reference.domains)]
    reference = replace(reference, traits=traits, domains=[*reference.domains, *filter(None, new)])
    if reference.features is None or len(site) < FEWEST_IN_A_MEAN:
        return reference
    seen = list(saved.run(site.select(evenly_spaced(len(site), MOST_ROWS), keep_in_memory=True), batch_size))
    features, classes = (np.concatenate([getattr(each, key) for each in seen]) for key in ("features", "classes"))
    return replace(
        reference, features=replace(FeatureProfile.around(features, classes), widest=reference.features.widest)
    )
