"""Reading data for a saved model: as its training data was read, unless the user says otherwise."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import datasets
import numpy as np

from ..common.names import comma_joined, match_name
from ..common.options import DataOptions
from ..common.types import Fields
from ..data.groups import with_groups
from ..data.sources import Source, load_data
from ..data.tables.columns import read_domains
from ..data.tables.provenance import read_provenance, with_provenance
from ..data.tables.raw import AsTrained
from ..errors import UsageError, unknown
from ..modalities import MODALITIES, modality_of_config
from ..models.labels import label_names
from ..models.loading import load_config
from ..reports.description import read_description
from ..tasks import SEGMENTATION, TAGGING, find_task, task_of_config

READING_OPTIONS = (*vars(DataOptions()), "domain_column", "group_column", "domains")


def load_for_model(
    name: str, source: Source | None, given: Mapping[str, object], *, needs_labels: bool = True
) -> datasets.Dataset:
    """`given` holds any of `READING_OPTIONS`, where None leaves one open. `source` may be among them instead."""
    for key in given.keys() - set(READING_OPTIONS):
        raise unknown("option", key, sorted(READING_OPTIONS))
    options: Fields = {key: value for key, value in given.items() if value is not None}
    domain_column, group, domains = (options.pop(key, None) for key in READING_OPTIONS[-3:])
    if "task" in options:
        find_task(options["task"])  # a task of the user's must be known before the model names it
    config, description = load_config(name), read_description(name)
    task = task_of_config(config)
    stored = {key: value for each in MODALITIES.values() for key, value in each.reading_options(config).items()}
    stored |= {"task": task.name} if needs_labels or task in (SEGMENTATION, TAGGING) else {}
    unused = () if needs_labels else task.labels.reading_options
    stored |= {key: own for key, own in description.reading.items() if key not in unused}
    colours = description.mask_colours or {each: each for each in label_names(config) or () if each.startswith("#")}
    columns = {role: own for role, own in description.columns.items() if given.get(f"{role}_column") is None}
    flag_columns = () if given.get("label_column") == "label" else tuple(description.flag_columns)
    trained = AsTrained(columns, flag_columns, colours)
    with suppress(UsageError):  # a model that does not show its kind of input
        trained = replace(trained, inputs=modality_of_config(config).family)
    reading, domain_column = DataOptions(**stored | options), comma_joined(domain_column or "domain")
    dataset = load_data(reading, domain_column, optional_columns=not needs_labels, source=source, trained=trained)
    read_from = read_provenance(dataset).get("source_columns", {})
    kept = {role: own for role in ("domain", "label") if (own := read_from.get(role)) and trained.find(role, [own])}
    dataset = with_provenance(dataset, names_in_output=kept)
    return only_domains(with_groups(dataset, group or trained.find("group", dataset.column_names)), domains)


def only_domains(dataset: datasets.Dataset, names: Sequence[str] | None) -> datasets.Dataset:
    if not names:
        return dataset
    rows = read_domains(dataset, "domain").rows()
    wanted = {match_name(name, list(rows), "domain") for name in ([names] if isinstance(names, str) else names)}
    return dataset.select(np.sort(np.concatenate([rows[name] for name in wanted])), keep_in_memory=True)
