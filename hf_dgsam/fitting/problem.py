"""The task, metric and folds of a fit. They follow from the source sites alone."""

import io
from collections.abc import Iterator
from functools import cached_property

import datasets
import numpy as np

from ..common.options import require_sensitivity
from ..common.printing import logging_to
from ..common.types import Fields
from ..data.audit import SHORTCUT_THRESHOLD, Audit, audit
from ..data.given_splits import match_domains, without_given_test_rows
from ..data.groups import recorded_groups
from ..data.sampling import rows_in_sample_order
from ..data.source_labels import as_sources_define_it
from ..data.splits import leave_one_domain_out, splits_row_by_row
from ..data.tables.columns import read_domains
from ..errors import first_few, require, unknown
from ..metrics.table import AUROC, AVERAGE_PRECISION, LOSS
from ..modalities import require_modality
from ..tasks import label_table, task_of_data
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification, rare_class, require_clear_positive
from ..tasks.outputs import DomainOutputs

FEW_ROWS, MOST_FOLDS, SITES_FOR_HALVES = 10, 5, 10
USEFUL_ROWS = 200
VALIDATION_FRACTION = 0.2
SPLIT_SETTINGS = ("seed", "group_column", "independent_rows", "validation_fraction", "stratify")
ROW_NUMBER = "_row_number"

Fold = tuple[str, ...]
"""The source sites that a run leaves out. If there is only one site, a run leaves out none, and validates."""
Predicted = dict[str, DomainOutputs]
"""By site. Their `rows` are places in the whole data set."""


class Problem:
    def __init__(self, dataset: datasets.Dataset, given: Fields, metric: str | None) -> None:
        """`given` are the user's fields."""
        self.dataset, self.given = dataset, given
        self.task, self.modality = task_of_data(dataset), require_modality(dataset)
        require(self.task.name, "fit needs labels. Set label_column, and for boxes, masks or tags also task.")
        order = rows_in_sample_order(dataset, "domain", given["seed"])
        tested, skipped = (match_domains(given.get(key), list(order)) for key in ("test_domain", "skip_domain"))
        self.skipped = sorted(skipped)
        self.held_out = {name: len(order[name][: given.get("max_held_out_rows")]) for name in sorted(tested)}
        """The rows that are scored at each site."""
        order = {name: rows for name, rows in sorted(order.items()) if name not in tested | skipped}
        require(order, "No domain is left to train on. Hold out fewer.")
        is_independent = splits_row_by_row(dataset, given.get("independent_rows"))
        order = order if is_independent else without_given_test_rows(dataset, order)
        self.order = {name: rows[: given.get("max_rows_per_domain")] for name, rows in order.items()}
        """Each source site's rows, in the order in which they join a sample."""
        self.largest = max(map(len, self.order.values()))
        self.source_rows = np.sort(np.concatenate(list(order.values())))
        self.sources = dataset.select(self.source_rows, keep_in_memory=True)

        found, is_classification = audit(self.sources), isinstance(self.task, Classification)
        usual, classes = self.task.metric_for(found.labels), found.labels.counts
        self.class_rows = {name: sum(by_site.values()) for name, by_site in classes.items()}
        self.metric = metric.lower().removeprefix("eval_") if metric else usual
        if self.metric not in (valid := [each.name for each in (*self.task.metrics_for(list(classes)), LOSS)]):
            raise unknown(f"metric for {self.task.name}:", self.metric, valid)
        self.needs_threshold = usual == AUROC.name and self.metric in (usual, AVERAGE_PRECISION.name)
        """One of two classes is rare, and the metric only ranks: at 0.5, the model would seldom name that class."""
        require_sensitivity(given.get("min_sensitivity"))  # now, since only the last run would use it
        if given.get("min_sensitivity"):
            require(is_classification and len(classes) == 2, "min_sensitivity needs two classes. Leave it out.")
            require_clear_positive(self.sources, given.get("positive_class"))
        has_groups = given.get("group_column") or not is_independent
        self.group_ids = recorded_groups(dataset, given.get("group_column")) if has_groups else None
        self.positive_class = given.get("positive_class") or (rare_class(self.sources) if is_classification else None)
        self.notices = list(_notices(found))

    @cached_property
    def labels(self) -> np.ndarray | None:
        return label_table(self.dataset)

    def rows(self, per_site: int | None = None) -> int:
        return sum(len(rows[:per_site]) for rows in self.order.values())

    def sample(self, start: int, stop: int) -> list[int]:
        """The rows that a sample gains as it grows from `start` to `stop` of each site."""
        return np.concatenate([rows[start:stop] for rows in self.order.values()]).tolist()

    def shuffled(self, count: int) -> list[int]:
        return np.random.default_rng(0).permutation(self.sample(0, self.largest))[:count].tolist()

    def sample_of(self, rows: float) -> int:
        """The rows of each site in a sample of about this size, but at least of a size that can tell something."""
        wanted = max(rows, USEFUL_ROWS, len(self.class_rows))
        totals = sum(np.arange(1, self.largest + 1).clip(max=len(own)) for own in self.order.values())
        return min(self.largest, 1 + int(np.searchsorted(totals, wanted)))

    @property
    def fold_counts(self) -> range:
        """Of a few sites, a run must keep most, or it would not be like the run on all."""
        sites = len(self.order)
        fewest = sites if sites < MOST_FOLDS else 3 if sites < SITES_FOR_HALVES else 2
        return range(fewest, min(sites, MOST_FOLDS) + 1)

    def folds(self, count: int) -> list[Fold]:
        """Groups of sites with about equal rows."""
        by_size = sorted(self.order, key=lambda name: len(self.order[name]))
        return [tuple(sorted(by_size[start::count])) if by_size[1:] else () for start in range(count)]

    def split_fields(self, fold: Fold | None, trained: int | None = None, scored: int | None = None) -> Fields:
        """Of a fold's run or, for None, of the run on all source sites. The two sizes are rows of each site."""
        most = self.given.get("max_rows_per_domain")
        fields: Fields = {"validation_fraction": 0} | {k: v for k, v in self.given.items() if k in SPLIT_SETTINGS}
        fields["max_rows_per_domain"] = trained if trained and trained < self.largest else most
        if fold is None:
            fields |= {"test_domain": list(self.held_out), "skip_domain": self.skipped}
            fields["max_held_out_rows"] = self.given.get("max_held_out_rows")
        else:
            fields |= {"test_domain": list(fold), "skip_domain": [*self.held_out, *self.skipped]}
            fields["max_held_out_rows"] = (scored if scored and scored < self.largest else most) if fold else None
        if fold == ():
            share = min(VALIDATION_FRACTION, (scored or self.largest) / (trained or self.largest))
            fields |= {"validation_fraction": self.given.get("validation_fraction", share)}
            fields.setdefault("stratify", isinstance(self.task, RowClasses) or None)
        return {key: value for key, value in fields.items() if value not in (None, [])}

    @cached_property
    def _numbered(self) -> datasets.Dataset:
        return self.dataset.add_column(ROW_NUMBER, np.arange(len(self.dataset)), new_fingerprint=ROW_NUMBER)

    def split(self, fields: Fields) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The rows that train in a run with these `split_fields`, and each site's rows that are scored."""
        with logging_to(io.StringIO()):
            # The classes decide a sample.
            known = as_sources_define_it(self._numbered, fields | {"task": self.task.name})
            splits = leave_one_domain_out(known, **Fields(test_domain=None) | fields)
        scored = splits["test" if "test_domain" in fields else "validation"]
        trained, rows = (np.array(each.with_format("arrow")[ROW_NUMBER][:]) for each in (splits["train"], scored))
        return trained, {name: rows[own] for name, own in read_domains(scored, "domain").rows().items() if len(own)}

    def predicted(self, site: str, rows: np.ndarray, logits: np.ndarray) -> DomainOutputs:
        labels, groups = np.asarray(self.labels)[rows], None if self.group_ids is None else self.group_ids[rows]
        return DomainOutputs(site, rows, np.zeros(len(rows)), logits, labels, [], groups)


def _notices(found: Audit) -> Iterator[str]:
    """They go on the card, so they name no site."""
    counts = found.labels.counts
    if found.excluded:
        yield f"{len(found.excluded)} file(s) were skipped. `hf-dgsam inspect` lists them."
    if tiny := sum(size < FEW_ROWS for size in found.rows.values()):
        yield f"{tiny} domain(s) have fewer than {FEW_ROWS} rows. Their noisy scores count in the mean like any other."
    if lacking := sum(any(any(counts[each].values()) for each in own) for own in found.missing_classes.values()):
        yield f"A class is missing at {lacking} of the sites. `hf-dgsam inspect` lists them."
    lonely = [name for name, by_site in counts.items() if sum(map(bool, by_site.values())) == 1]
    if lonely and len(found.rows) > 1:
        yield f"Only one domain has {first_few(lonely, 5)}, so a run that leaves that domain out cannot learn them."
    if found.labels.domain_explains >= SHORTCUT_THRESHOLD:
        yield (
            f"The domain alone predicts {found.labels.domain_explains:.0%} of the label, so a model can score well by "
            "recognising the domain, and then fail in a new one."
        )
