"""The task, metric, folds and notices of a fit. They follow from the source domains alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import datasets
import numpy as np

from ...common.options import require_sensitivity
from ...common.recipe_files import Fields
from ...data.audit import SHORTCUT_THRESHOLD, Audit, audit
from ...data.given_splits import match_domains
from ...data.groups import Groups, recorded_groups
from ...data.sampling import rows_in_sample_order
from ...data.splits import splits_row_by_row, without_given_test_rows
from ...errors import first_few, require, unknown
from ...metrics.table import AUROC, AVERAGE_PRECISION, LOSS
from ...modalities import require_modality
from ...modalities.base import Modality
from ...modalities.pixels.verify import content_digest
from ...tables.columns import read_domains, undecoded
from ...tables.provenance import read_provenance
from ...tasks import task_of_data
from ...tasks.base import Task
from ...tasks.classification import rare_class, require_clear_positive

FEWEST_TO_LEAVE_OUT, MOST_LEFT_OUT_ALONE, GROUPS = 3, 6, 5
FEW_ROWS, MEASURED_IMAGES = 10, 15
FEWEST_ROWS, USEFUL_ROWS, ENOUGH_ROWS = (24, 2), (150, 20), (1500, 40)
"""Each in all, and for each class."""
VALIDATION_FRACTION = 0.2

Fold = tuple[str, ...]
"""The source domains that a run leaves out."""


@dataclass(frozen=True)
class Problem:
    dataset: datasets.Dataset
    modality: Modality
    task: Task
    metric: str
    outputs: int
    order: dict[str, np.ndarray]
    """Each source domain's rows, in the order in which they join a sample."""
    sizes: dict[str, int]
    """Their counts, before the user's `max_rows_per_domain`."""
    held_out: list[str]
    skipped: list[str]
    notices: list[str]
    groups: str | None
    """A digest of how `group_column` divides the rows."""
    needs_threshold: bool
    """Whether one of two classes is rare, and the metric only ranks: at 0.5, the model would then seldom name it."""
    can_validate: bool
    """Whether validation rows could hold both of them."""
    held_out_rows: int
    side: int | None
    """Of a typical image."""
    fields: Fields
    """What every candidate gets for this kind of input."""
    class_rows: dict[str, int]
    """In the source domains."""
    min_sensitivity: float | None
    positive_class: str | None
    sources: datasets.Dataset
    most_folds: int | None = None

    @property
    def has_probes(self) -> bool:
        return bool(self.task.row_losses and self.modality.has_backbones)

    @property
    def largest(self) -> int:
        return max(map(len, self.order.values()))

    def rows(self, per_domain: int, domains: Fold | None = None) -> int:
        return sum(min(per_domain, len(self.order[name])) for name in (self.order if domains is None else domains))

    def shape(self, per_domain: int, fold: Fold) -> tuple[int, int, int]:
        """Of a run without these domains: the rows that train, the rows that are scored, and the domains that train."""
        scored = self.rows(per_domain, fold)
        return self.rows(per_domain) - scored, scored, len(self.order) - len(fold)

    def sample(self, start: int, stop: int) -> list[int]:
        """The rows that a sample gains as it grows from `start` to `stop` of each domain."""
        return np.concatenate([rows[start:stop] for rows in self.order.values()]).tolist()

    def shuffled(self, count: int) -> list[int]:
        """Source rows, from all domains."""
        return np.random.default_rng(0).permutation(self.sample(0, self.largest))[:count].tolist()

    def balanced(self, count: int) -> list[int]:
        """Source rows in which rare classes are as frequent as they can be, so that a small sample says more."""
        rows = np.array(self.shuffled(10 * count))
        if (classes := self.task.label_matrix(self.dataset.select(rows, keep_in_memory=True))) is None:
            return rows[:count].tolist()
        place_in_class = np.where(classes, classes.cumsum(axis=0), len(rows)).min(axis=1)
        return np.random.default_rng(0).permutation(rows[place_in_class.argsort(kind="stable")[:count]]).tolist()

    @property
    def sample_sizes(self) -> list[int]:
        """In rows of each domain. Few and fixed, so that fits of the same data share their runs' features."""
        grid = (round(2 ** (half / 2)) for half in range(4, 64))
        return [*(size for size in grid if size < self.largest), self.largest]

    def size_with(self, wanted: tuple[int, int]) -> int:
        """The smallest sample with this many rows in all, and for each class."""
        rows = max(wanted[0], wanted[1] * self.outputs)
        return next((size for size in self.sample_sizes if self.rows(size) >= rows), self.largest)

    def size_within(self, rows: float) -> int:
        return max([self.size_with(FEWEST_ROWS), *(size for size in self.sample_sizes if self.rows(size) <= rows)])

    @property
    def folds(self) -> list[Fold]:
        """Each domain by itself or, of many or with little time, groups with about equal rows."""
        count = self.most_folds or (len(self.order) if len(self.order) <= MOST_LEFT_OUT_ALONE else GROUPS)
        if count >= len(self.order):
            return [(name,) for name in self.order]
        by_size = sorted(self.order, key=lambda name: len(self.order[name]))
        return [tuple(sorted(by_size[start::count])) for start in range(count)]

    @property
    def fewest_folds(self) -> int:
        """Two, unless a run would then train on a single domain."""
        return len(self.order) if len(self.order) <= FEWEST_TO_LEAVE_OUT else 2

    @property
    def chooses_by_leaving_out(self) -> bool:
        return len(self.order) >= FEWEST_TO_LEAVE_OUT

    @property
    def choosing_folds(self) -> list[Fold]:
        """A fold that leaves nothing out is scored on source validation."""
        return self.folds if self.chooses_by_leaving_out else [()]

    @property
    def inner_folds(self) -> list[Fold]:
        """A run without two folds serves the choice for either."""
        return [joined(*pair) for pair in combinations(self.folds, 2)] if self.folds[2:] else []


def joined(first: Fold, second: Fold) -> Fold:
    return tuple(sorted((*first, *second)))


def look_at(dataset: datasets.Dataset, fields: Fields, metric: str | None) -> Problem:
    task, modality = task_of_data(dataset), require_modality(dataset)
    require(task.name, "fit needs labels. Set label_column, and for boxes, masks or tags also task.")
    order = rows_in_sample_order(dataset, "domain", fields["seed"])
    held_out, skipped = (match_domains(fields.get(key), list(order)) for key in ("test_domain", "skip_domain"))
    held_out_rows = sum(len(order[name][: fields.get("max_held_out_rows")]) for name in held_out)
    order = {name: rows for name, rows in sorted(order.items()) if name not in held_out | skipped}
    require(order, "No domain is left to train on. Hold out fewer.")
    is_independent = splits_row_by_row(dataset, fields.get("independent_rows"))
    order = order if is_independent else without_given_test_rows(dataset, order)
    source = dataset.select(np.sort(np.concatenate(list(order.values()))), keep_in_memory=True)
    found = audit(source)
    usual = task.metric_for(found.labels)
    metric = metric.lower().removeprefix("eval_") if metric else usual
    if metric not in (valid := [each.name for each in (*task.metrics_for(list(found.labels.counts)), LOSS)]):
        raise unknown(f"metric for {task.name}:", metric, valid)
    order = {name: rows[: fields.get("max_rows_per_domain")] for name, rows in order.items()}
    ids = (
        recorded_groups(source, fields.get("group_column"))
        if fields.get("group_column") or not is_independent
        else None
    )
    groups, notices = Groups(np.arange(len(source)) if ids is None else ids), list(_notices(found))
    if fields.get("min_sensitivity"):
        require_clear_positive(source, fields.get("positive_class"))
    digest = content_digest(groups.ids.astype("<i8").tobytes()) if fields.get("group_column") else None
    needs_threshold = usual == AUROC.name and metric in (usual, AVERAGE_PRECISION.name)
    return Problem(
        dataset,
        modality,
        task,
        metric,
        max(1, sum(any(by_domain.values()) for by_domain in found.labels.counts.values())),
        order,
        found.rows,
        sorted(held_out),
        sorted(skipped),
        notices,
        digest,
        needs_threshold,
        needs_threshold and _can_validate(source, task, groups),
        held_out_rows,
        _typical_side(source, modality),
        modality.fit_fields(source),
        {name: sum(by_domain.values()) for name, by_domain in found.labels.counts.items()},
        _checked_sensitivity(fields, task, len(found.labels.counts)),
        fields.get("positive_class") or (rare_class(source) if task.has_one_class_per_row else None),
        source,
    )


def _checked_sensitivity(fields: Fields, task: Task, classes: int) -> float | None:
    """Now, since only the last run would use it."""
    require_sensitivity(wanted := fields.get("min_sensitivity"))
    if wanted:
        require(task.has_one_class_per_row and classes == 2, "min_sensitivity needs two classes. Leave it out.")
        require(not fields.get("thresholds"), "min_sensitivity sets thresholds. Give only one of them.")
        require(fields.get("validation_fraction") != 0, "min_sensitivity may need validation rows. Allow some.")
    return wanted


def _typical_side(source: datasets.Dataset, modality: Modality) -> int | None:
    stored, facts = undecoded(source), read_provenance(source)
    sides = [
        modality.side(stored[row], facts)
        for row in np.linspace(0, len(source) - 1, MEASURED_IMAGES, dtype=int).tolist()
    ]
    return sorted(filter(None, sides))[len(sides) // 2] if all(sides) else None


def _can_validate(source: datasets.Dataset, task: Task, groups: Groups) -> bool:
    classes: Any = task.label_matrix(source)
    domains = read_domains(source, "domain").rows().values()
    return any(len(groups.take_by_class(rows, classes[rows], VALIDATION_FRACTION)) for rows in domains)


def _notices(found: Audit) -> Iterator[str]:
    """They go on the card, so they name no domain."""
    if found.excluded:
        yield f"{len(found.excluded)} file(s) were skipped. `hf-dgsam inspect` lists them."
    if tiny := sum(size < FEW_ROWS for size in found.rows.values()):
        yield f"{tiny} domain(s) have fewer than {FEW_ROWS} rows. Their noisy scores count in the mean like any other."
    if lacking := [
        classes
        for classes in found.missing_classes.values()
        if any(any(found.labels.counts[c].values()) for c in classes)
    ]:
        yield f"A class is missing at {len(lacking)} of the sites. `hf-dgsam inspect` lists them."
    lonely = [name for name, by_domain in found.labels.counts.items() if sum(map(bool, by_domain.values())) == 1]
    if lonely and len(found.rows) > 1:
        yield f"Only one domain has {first_few(lonely, 5)}, so a run that leaves that domain out cannot learn them."
    if found.labels.domain_explains >= SHORTCUT_THRESHOLD:
        yield (
            f"The domain alone predicts {found.labels.domain_explains:.0%} of the label, so a model can score well by "
            "recognising the domain, and then fail in a new one."
        )
