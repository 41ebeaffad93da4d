"""Choosing the rows of a new site that a person should label, and finding those that have been."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import datasets
import numpy as np

from ..common.names import find_name
from ..common.types import Fields, Row
from ..data.sources import Source
from ..data.tables.columns import arrow_column, group_rows, named_values
from ..data.tables.numbers import MISSING, parse_column
from ..data.tables.raw import new_fingerprint
from ..errors import first_few, require
from ..tasks.classification import Classification
from ..tasks.multi_label import MultiLabel
from .model import SavedModel
from .reading import load_for_model

WEIGHT_COLUMN = "sampling_weight"
"""How many of the site's rows a row that was chosen for labelling stands for."""
UNLABELLED_FOLDER = re.compile(r"(un|not?[ _\-]?)label.*|unknown", re.I)


def with_rows_to_label(saved: SavedModel, records: Sequence[Row], count: int, column: str = "label") -> list[Row]:
    """The chosen rows first. Each predicted class gets as many as the others, so that rare classes are among them."""
    rng, usable = np.random.default_rng(0), [row for row, each in enumerate(records) if each["prediction"] is not None]
    require(0 < count <= len(usable), f"to_label must be between 1 and the {len(usable)} rows, not {count}.")
    keys = [records[row]["prediction"] if isinstance(saved.task, Classification) else "" for row in usable]
    strata = [rng.permutation(rows) for rows in group_rows(np.unique(keys, return_inverse=True)[1], 0)]
    if len(strata) > count:  # a stratum with no row in the sample would be missing from the score
        strata = [rng.permutation(len(usable))]
    turns = sorted((turn, stratum) for stratum, rows in enumerate(strata) for turn in range(len(rows)))
    sizes = np.bincount([stratum for _, stratum in turns[:count]])
    weights = {
        usable[place]: round(len(rows) / size, 3)
        for rows, size in zip(strata, sizes, strict=True)
        for place in rows[:size]
    }
    order = [*rng.permutation(list(weights)).tolist(), *(row for row in range(len(records)) if row not in weights)]
    return [records[row] | {column: records[row].get(column), WEIGHT_COLUMN: weights.get(row)} for row in order]


def labelled_rows(
    saved: SavedModel, site: datasets.Dataset, source: Source | None, reading: Fields
) -> datasets.Dataset | None:
    """`site` is the `source`, read with no need for labels."""
    labels, is_flags = _label_cells(saved, site, source, reading)
    if labels is None or not (given := [row for row, cell in enumerate(labels) if cell is not None]):
        return None
    if saved.description.flag_columns and not is_flags:
        reading = {"label_column": "label", **reading}
    if len(given) == len(site) and ("label" in site.column_names or is_flags):
        return load_for_model(saved.name, source, reading)
    kept = {key: own for key, own in reading.items() if key in ("merge_names", "decimal_mark", "group_column", "task")}
    # The columns have their standard names by now, so those that the model knows must not be looked for again.
    kept |= {f"{role}_column": role for role in ("domain", saved.modality.family) if role in site.column_names}
    kept |= {"label_column": reading.get("label_column") if is_flags else "label"}
    if not is_flags:
        site = site.remove_columns(["label"] * ("label" in site.column_names))
        site = site.add_column("label", labels, new_fingerprint=new_fingerprint())
    rows = site.select(given, keep_in_memory=True).flatten_indices(keep_in_memory=True)
    return load_for_model(saved.name, rows, kept)


def _label_cells(
    saved: SavedModel, site: datasets.Dataset, source: Source | None, reading: Fields
) -> tuple[Sequence[object] | None, bool]:
    """Each row's label, or None where it has none; and whether the labels are in several 0/1 columns."""
    named = reading.get("label_column") or saved.description.flag_columns
    named = named.split(",") if isinstance(named, str) and isinstance(saved.task, MultiLabel) else named
    flags = [] if isinstance(named, str) else [own for each in named if (own := find_name(each, site.column_names))]
    filled = [not all(map(_is_blank, row)) or None for row in zip(*(named_values(site, e) for e in flags), strict=True)]
    if any(filled):  # the reader refuses a row that has only some
        return filled, True
    if "label" not in site.column_names:
        require(
            not reading.get("label_column"), f"The data has no column {named!r}. Set label_column, or leave it out."
        )
        is_folder = isinstance(origin := source if source is not None else reading["dataset_name"], str | os.PathLike)
        return _labels_from_folders(saved, site) if is_folder and os.path.isdir(origin) else None, False  # type: ignore[arg-type]
    cells = named_values(site, "label")
    is_blank = [_is_blank(cell) and not find_name(str(cell), saved.classes) for cell in cells]
    if isinstance(saved.task, MultiLabel) and not all(is_blank):  # a blank is a row with none of the labels
        weights = sampling_weights(site)
        is_blank = [own and weights is not None and math.isnan(weights[row]) for row, own in enumerate(is_blank)]
        cells = ["" if cell is None else cell for cell in cells]
    return [None if own else cell for cell, own in zip(cells, is_blank, strict=True)], False


def _is_blank(cell: object) -> bool:
    return cell is None or cell == [] or str(cell).strip().lower() in ("", *MISSING)


def _labels_from_folders(saved: SavedModel, site: datasets.Dataset) -> list[str | None] | None:
    """Of files that lie in folders named after the model's classes, beside loose ones."""
    if not isinstance(saved.task, Classification) or "path" not in site.column_names:
        return None
    folders = [PurePosixPath(path).parent.name for path in arrow_column(site, "path").to_pylist()]
    classes = {name: find_name(name, saved.classes) if name else None for name in set(folders)}
    strangers = sorted(name for name, own in classes.items() if name and not (own or UNLABELLED_FOLDER.fullmatch(name)))
    require(
        not (strangers and any(classes.values())),
        f"The model has no class named {first_few(strangers)}. Rename that folder, or call it `unlabelled`.",
    )
    return [classes[name] for name in folders]


def sampling_weights(rows: datasets.Dataset) -> np.ndarray | None:
    """NaN for a row that was not chosen."""
    if WEIGHT_COLUMN not in rows.column_names:
        return None
    cells = ["" if _is_blank(cell) else str(cell) for cell in arrow_column(rows, WEIGHT_COLUMN).to_pylist()]
    return np.array(parse_column(cells, None, False), float)
