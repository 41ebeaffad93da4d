"""Giving any source the same shape: the inputs, the labels, `domain`, and whatever else it had."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..common.names import find_name
from ..common.types import Json
from ..errors import UsageError, first_few, require
from ..modalities import IMAGES, MODALITIES, SEARCH_ORDER
from ..modalities.base import StoredInputs
from ..modalities.pixels.verify import check_key
from ..tasks import LOSS_ONLY, find_task, task_of_labels
from ..tasks.base import Task
from ..tasks.setup import require_pair
from .tables.categories import Encoded, encode_domains
from .tables.columns import ONE_DOMAIN
from .tables.provenance import read_provenance, with_provenance
from .tables.raw import ColumnNames, RawData, ReadingOptions, dataset_from, new_fingerprint

logger = logging.getLogger(__name__)

SITE_COLUMN = re.compile(
    r"(\b|_)(site|domain|hospital|clinic|cent(er|re)|institut\w+|lab|laboratory|scanner|camera|device|source|speaker|"
    r"country|region|location|cohort|study|vendor|manufacturer)(\b|_|id|name)",
    re.I,
)


def standardize(raw: RawData, names: ColumnNames, options: ReadingOptions) -> datasets.Dataset:
    require(len(raw.dataset), f"{raw.origin} has no rows.")
    raw.dataset = raw.dataset.with_format(None)
    options = replace(options, task=options.task or raw.task, allows_blanks=names.optional)
    task = find_task(options.task) if options.task else LOSS_ONLY
    raw.trained = names.trained
    _join_domain_columns(raw, names)
    names = task.labels.arrange(raw, names.as_trained(raw.dataset.column_names))
    domain, label = raw.column_for("domain", names), task.labels.find(raw, names)
    input_columns = _find_inputs(raw, names, options, [column for column in (domain, label) if column])
    found = {role: column for role, column in (("domain", domain), (task.labels.column, label)) if column}
    encoded: dict[str, Encoded] = {}
    # Where they are not needed, as in a hidden test split, those that cannot be read stay as they were written.
    tolerated = [UsageError] if names.optional else []
    with suppress(*tolerated):
        if domain:
            encoded["domain"] = encode_domains(raw, domain, options.merge_names)
            raw.site_numbers = encoded["domain"][0].to_numpy()
    has_given_classes = label and _has_class_names(raw, label)
    with suppress(*tolerated):
        if label and task.labels.can_encode(raw, label):
            task = task if options.task else task_of_labels(raw, label, options)
            encoded[task.labels.column] = task.encode(raw, label, options)
    has_labels = task.labels.column in encoded

    inputs, (kind, column) = StoredInputs(""), next(iter(input_columns.items()), ("", ""))
    if kind:
        inputs = MODALITIES[kind].read(raw, column, options)
        require_pair(task, MODALITIES[inputs.name])
        found |= {name: each for name, each in input_columns.items() if name != kind}
        found |= {} if inputs.keeps_source else {inputs.name: column}
    further = MODALITIES[kind].further_columns(raw, names) if kind else {}
    require(further or not names.text_pair, "text_pair_column is set, but the input is no text. Set text_column.")
    require(
        not set(further.values()) & set(found.values()), f"One column cannot play two roles: {further}. Name another."
    )
    found |= further
    encoded |= {name: own for name in further if (own := MODALITIES[kind].read(raw, further[name], options).encoded)}
    for other in (each for each in MODALITIES.values() if each.name != inputs.name):
        other.passed_over(raw, column, names, options)
    encoded |= {inputs.name: inputs.encoded} if inputs.encoded else {}
    if inputs.paths:
        if has_labels and not names.optional:
            _check_repeated_files(raw, inputs.paths, inputs.files or inputs.paths, task, encoded[task.labels.column][0])
        encoded |= {} if inputs.keeps_source else {"path": (pa.array(inputs.paths), datasets.Value("string"))}
    is_relocated = options.data_dir is None or inputs.paths or raw.allows_truncated
    require(is_relocated, f"data_dir is set, but {raw.origin} holds no image paths to start there. Leave it out.")

    if not (domain or names.optional):
        _say_that_it_is_one_site(raw, found.values())
        encoded["domain"] = (pa.array(np.zeros(len(raw.dataset), int)), datasets.ClassLabel(names=[ONE_DOMAIN]))
    dataset = _assemble(raw.dataset, found, encoded)
    kept = np.arange(len(dataset)) if inputs.readable is None else np.flatnonzero(inputs.readable)
    if len(kept) < len(dataset):
        dataset = dataset.select(kept, keep_in_memory=True)
    if raw.excluded:
        examples = first_few([f"{entry['path']} ({entry['reason']})" for entry in raw.excluded], 5)
        logger.warning("Skipped %d files in %s: %s.", len(raw.excluded), raw.origin, examples)
    dataset = IMAGES.with_decoding(dataset)
    if has_labels and not names.optional:
        task.labels.check_loaded(raw, dataset, kept)

    earlier = read_provenance(dataset)
    facts: Json = {"checked": check_key(raw.origin), "excluded": raw.excluded, "allows_truncated": raw.allows_truncated}
    facts |= {"reasons": raw.reasons, "task_is_given": bool(options.task), "classes_are_given": bool(has_given_classes)}
    facts |= inputs.facts | {"task": task.name if has_labels else None}
    facts |= {"further_columns": list(further)} if further or earlier.get("further_columns") else {}
    facts |= {"source_columns": found | earlier.get("source_columns", {})}
    reading: Json = {"box_format": options.box_format} if options.box_format else {}
    how: Json = {"reading": reading if options.merge_names else reading | {"merge_names": False}}
    how |= {"flag_columns": list(names.flag_columns), "labels_are_text": _holds_names(raw, label)}
    facts |= {key: value for key, value in how.items() if key not in earlier} | raw.facts
    facts |= {} if options.check_images else {"checked": ""}  # an earlier load's verdicts may be out of date
    return with_provenance(dataset, domain_column=names.domain, is_held_out=False, held_out=[], warnings=[], **facts)


def _join_domain_columns(raw: RawData, names: ColumnNames) -> None:
    """Several columns, named as `hospital,scanner`, make one of that name."""
    present = raw.dataset.column_names
    for name in names.domain_parts():
        parts = [find_name(part, present) for part in name.split(",")]
        if parts[1:] and all(parts) and not find_name(name, present):
            encoded = [encode_domains(raw, str(part), merge=True) for part in parts]
            values = [pa.array(feature.names).take(numbers) for numbers, feature in encoded]
            joined = pc.binary_join_element_wise(*values, " / ")
            raw.dataset = raw.dataset.add_column(name, joined, new_fingerprint=new_fingerprint())


def _say_that_it_is_one_site(raw: RawData, used: Collection[str]) -> None:
    likely = [name for name in raw.dataset.column_names if name not in used and SITE_COLUMN.search(name)]
    raw.reasons.append("No column or folder names a site, so all rows are one site.")
    if likely and not (raw.trained and raw.trained.inputs):
        raw.reasons[-1] += f" If {likely[0]!r} does, set domain_column to it."
        logger.warning(raw.reasons[-1])


def _find_inputs(raw: RawData, names: ColumnNames, options: ReadingOptions, taken: list[str]) -> dict[str, str]:
    """The columns of the inputs, by the name of their kind. The model gets the first."""
    inputs = {name: column for name, each in MODALITIES.items() if (column := each.named_column(raw, names, options))}
    used = [*taken, *inputs.values()]
    require(len(set(used)) == len(used), f"One column cannot play two roles: {used}. Name another.")
    rest = [column for column in raw.dataset.column_names if column not in used]
    wanted = names.trained and names.trained.inputs
    for modality in sorted(SEARCH_ORDER, key=lambda each: each.family != wanted):
        if not inputs and (column := modality.find_column(raw, rest, options)):
            inputs = {modality.name: column}
    return inputs


def _holds_names(raw: RawData, column: str | None) -> bool:
    """Whether the source itself says that its labels are text."""
    if column is None or raw.is_untyped:
        return False
    return _has_class_names(raw, column) or "string" in str(raw.dataset.data.schema.field(column).type)


def _has_class_names(raw: RawData, column: str) -> bool:
    feature = raw.dataset.features[column]
    return hasattr(getattr(feature, "feature", feature), "names")


def _check_repeated_files(raw: RawData, paths: list[str], files: list[str], task: Task, labels: pa.Array) -> None:
    first: dict[str, int] = {}
    for row, path in enumerate(paths):
        if (earlier := first.setdefault(os.path.normpath(files[row]), row)) != row:
            task.labels.check_repeated_file(raw, path, (earlier, row), labels)


def _assemble(dataset: datasets.Dataset, found: dict[str, str], encoded: dict[str, Encoded]) -> datasets.Dataset:
    """Put each column under its standard name. Another column of that name gets the suffix `_original`."""
    replaced = [found[role] for role in encoded if role in found]
    renames = {column: role for role, column in found.items() if role not in encoded and column != role}
    for column in dataset.column_names:
        if column in (*found, *encoded) and column not in found.values():
            renames[column] = f"{column}_original"
    table = pa.table({role: array for role, (array, _) in encoded.items()})
    features = datasets.Features({role: feature for role, (_, feature) in encoded.items()})
    added = dataset_from(table, datasets.DatasetInfo(features=features))
    if len(replaced) == dataset.num_columns:
        return added
    kept = dataset.remove_columns(replaced).rename_columns(renames)
    return datasets.concatenate_datasets([kept, added], axis=1) if encoded else kept
