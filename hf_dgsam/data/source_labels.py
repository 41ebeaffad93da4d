"""Letting the source domains alone decide the task and the classes, which loading takes from all rows."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping

import datasets
import numpy as np

from ..common.types import Fields
from ..errors import first_few
from ..tasks import CLASSIFICATION, REGRESSION, TAGGING, class_names, task_of_data
from ..tasks.regression import as_classes_if_whole
from .given_splits import given_masks, match_domains
from .tables.columns import Domains, read_domains, read_labels
from .tables.provenance import read_provenance, with_provenance

logger = logging.getLogger(__name__)


def as_sources_define_it(
    dataset: datasets.Dataset, recipe: Fields, also_known: Callable[[], Collection[str]] = tuple
) -> datasets.Dataset:
    """The data without what only the rows outside the recipe's source domains gave it.

    A task or classes that the user has given stay, and so do the classes that the base model has as `also_known`.
    """
    facts, is_source = read_provenance(dataset), _source_rows(dataset, recipe)
    if is_source.all() or not is_source.any():
        return dataset
    # In a sweep, every domain is a source in its turn, and all jobs must have one task.
    is_settled = facts.get("task_is_given", True) or recipe.get("task") or recipe.get("sweep_job")
    if not is_settled and task_of_data(dataset) is REGRESSION:
        dataset = as_classes_if_whole(dataset, is_source)
    if facts.get("classes_are_given", True) or recipe.get("head_init") == "zero_shot":
        return dataset
    task = task_of_data(dataset)
    sources = dataset.select(np.flatnonzero(is_source), keep_in_memory=True)
    counts = task.labels.survey(sources, Domains([""], np.zeros(len(sources), int))).counts
    if (is_kept := np.array([own[""] > 0 for own in counts.values()], bool)).all():
        return dataset
    classes = np.array(task.labels.classes(dataset))
    if (is_kept := is_kept | np.isin(classes, list(also_known()))).all() or is_kept.sum() < task.labels.fewest_classes:
        return dataset
    lacking, is_scored = first_few(classes[~is_kept].tolist(), 5), task in (CLASSIFICATION, TAGGING)
    effect = "Such held-out rows count as mistakes." if is_scored else "It is left out of the scores."
    logger.warning("No source domain has %s, so the model gets no output for that. %s", lacking, effect)
    return task.labels.with_only_classes(dataset, is_kept)


def describe_unseen_classes(dataset: datasets.Dataset, masks: Mapping[str, np.ndarray]) -> Iterator[str]:
    labels, classes = read_labels(dataset), class_names(dataset)
    if labels is not None and classes and len(unseen := np.setdiff1d(labels[masks["test"]], labels[masks["train"]])):
        names = [classes[number] if number >= 0 else "one that the model lacks" for number in unseen]
        yield (
            f"{np.isin(labels[masks['test']], unseen).sum()} held-out rows are of a class with no training row "
            f"({first_few(names, 5)}), so the model cannot get them right."
        )


def as_settled(dataset: datasets.Dataset) -> datasets.Dataset:
    """So that no later split decides its task or classes anew."""
    return with_provenance(dataset, task_is_given=True, classes_are_given=True)


def _source_rows(dataset: datasets.Dataset, recipe: Fields) -> np.ndarray:
    domains = read_domains(dataset, recipe.get("domain_column", "domain"))
    others = {name for key in ("test_domain", "skip_domain") for name in match_domains(recipe.get(key), domains.names)}
    is_source = ~np.isin(domains.names, list(others))[domains.ids]
    if column := recipe.get("split_column"):
        masks = given_masks(dataset, column, quiet=True)
        return is_source & (masks["train"] | masks["validation"])
    return is_source
