"""What is in a data set, and what could make a result on it misleading."""

from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np

from ..common.plotting import new_figure, plot_text, save_figure
from ..data.columns import (
    arrow_column,
    class_names,
    group_rows,
    is_multi_label,
    label_matrix,
    named_values,
    read_domains,
    read_labels,
    undecoded,
)
from ..data.contents import content_ids
from ..data.images import read_image
from ..data.provenance import read_provenance
from ..inputs.transforms import ImagePipeline
from ..models.vision import ImageFormat

SHORTCUT_THRESHOLD = 0.25
SHEET_DOMAINS, SHEET_SAMPLES = 12, 4


@dataclass
class Audit:
    rows: dict[str, int]
    counts: dict[str, dict[str, int]]
    """Rows by class and domain. Empty for regression."""
    targets: dict[str, tuple[float, float]]
    """Mean and SD by domain, for regression."""
    excluded: list[dict[str, str]]
    duplicates: list[list[int]]
    missing_classes: dict[str, list[str]]
    domain_explains: float
    """The share of the errors (or of the variance) that knowing only the domain removes."""


def audit(dataset: datasets.Dataset) -> Audit:
    domains, labels, classes = read_domains(dataset, "domain"), read_labels(dataset), class_names(dataset)
    counts, targets, missing, explained = {}, {}, {}, 0.0
    if classes and (matrix := label_matrix(dataset)) is not None:
        table = np.stack([matrix[rows].sum(axis=0) for rows in domains.rows().values()])
        counts = {
            name: dict(zip(domains.names, column.tolist(), strict=True))
            for name, column in zip(classes, table.T, strict=True)
        }
        missing = {d: absent for d in domains.names if (absent := [name for name in classes if not counts[name][d]])}
        blind, informed = len(matrix) - table.sum(axis=0).max(), len(matrix) - table.max(axis=1).sum()
        if is_multi_label(dataset):  # each label is guessed by itself
            sizes, totals = np.bincount(domains.ids)[:, None], table.sum(axis=0)
            blind, informed = np.minimum(totals, len(matrix) - totals).sum(), np.minimum(table, sizes - table).sum()
        explained = 1 - informed / blind if blind else 0.0
    elif labels is not None:
        targets = {
            name: (float(labels[rows].mean()), float(labels[rows].std())) for name, rows in domains.rows().items()
        }
        within = sum(labels[rows].var() * len(rows) for rows in domains.rows().values()) / len(labels)
        explained = 1 - within / labels.var() if labels.var() else 0.0
    excluded = read_provenance(dataset).get("excluded", [])
    return Audit(domains.counts(), counts, targets, excluded, _duplicates(dataset), missing, float(explained))


def _duplicates(dataset: datasets.Dataset) -> list[list[int]]:
    """Groups of rows whose image files, or texts, are identical."""
    ids = content_ids(dataset)
    return [] if ids is None else [rows.tolist() for rows in group_rows(ids, 0) if len(rows) > 1]


def describe_rows(dataset: datasets.Dataset, groups: list[list[int]]) -> list[list[str]]:
    """Each row by its path where it has one, with its domain and label."""
    paths = arrow_column(dataset, "path") if "path" in dataset.column_names else None
    domains, labels = (
        read_domains(dataset, "domain"),
        named_values(dataset, "label") if "label" in dataset.column_names else None,
    )

    def describe(row: int) -> str:
        label = "" if labels is None else labels[row]
        return f"{f'row {row}' if paths is None else paths[row]} ({domains.names[domains.ids[row]]}, {label})"

    return [[describe(row) for row in rows] for rows in groups]


def draw_contact_sheet(dataset: datasets.Dataset, size: int, path: Path) -> None:
    """A few images of each domain, each as it is evaluated and as it may be augmented."""
    pipeline, rng = ImagePipeline(ImageFormat(size, (), ())), np.random.default_rng(0)
    shown = list(read_domains(dataset, "domain").rows().items())[:SHEET_DOMAINS]
    stored, labels = undecoded(dataset), named_values(dataset, "label") if "label" in dataset.column_names else None
    figure = new_figure(1.5 * 2 * SHEET_SAMPLES, 1.8 * len(shown))
    for (domain, rows), axes in zip(shown, figure.subplots(len(shown), 2 * SHEET_SAMPLES, squeeze=False), strict=True):
        for axis in axes:
            axis.set(xticks=[], yticks=[], frame_on=False)
        axes[0].set_ylabel(plot_text(domain))
        for place, index in enumerate(rng.permutation(rows)[:SHEET_SAMPLES]):
            row = stored[int(index)]
            image, label = (
                read_image(row["image"], allow_truncated=True),
                "" if labels is None else str(labels[index]),
            )
            views = ((label, pipeline.resize(image)), ("augmented", pipeline.augment(image, rng)))
            for axis, (caption, pixels) in zip(axes[2 * place :], views, strict=False):
                axis.imshow(pixels)
                axis.set_title(plot_text(caption)[:24], fontsize=9)
    save_figure(figure, path)
