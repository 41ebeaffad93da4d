"""Using a saved model on any data, through the model's own processor, as `pipeline` would."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import datasets
import numpy as np
import torch
from transformers import PreTrainedModel

from ..common.names import find_name, spelling_key
from ..common.types import Fields, Row
from ..config import DGConfig
from ..data.batching.collate import InputPipeline, RowReader
from ..data.groups import links_between_rows, remove_seen_rows
from ..data.splits import splits_row_by_row
from ..data.tables.columns import ONE_DOMAIN, domains_or_one, read_domains, undecoded
from ..engine.evaluation.head_inputs import Seen, with_head_inputs
from ..engine.evaluation.loop import Evaluator
from ..errors import first_few, require, unknown
from ..metrics.summaries import Scores, require_finite
from ..metrics.table import Metric, default_metric, metric_named
from ..modalities import MODALITIES, require_modality
from ..modalities.base import Encoder, Modality
from ..models.forward import forward_arguments
from ..models.labels import label_names, stored_positive_class, stored_thresholds
from ..models.loading import load_config, load_trained
from ..models.processors import Processor
from ..reports.description import DataDescription, domains_trained_on, model_file, read_description
from ..reports.reference import REFERENCE_FILE, Reference, read_reference
from ..tasks import task_of_config, task_of_data
from ..tasks.base import Task
from ..tasks.outputs import Outputs, main_logits
from ..tasks.setup import auto_class
from ..tasks.structured import StructuredTask
from ..trainer.base import DGTrainer

logger = logging.getLogger(__name__)


@dataclass
class SavedModel:
    model: PreTrainedModel
    task: Task
    modality: Modality
    encoder: Encoder
    processor: Processor | None
    name: str

    @classmethod
    def load(cls, name: str, dataset: datasets.Dataset) -> "SavedModel":
        """The data says what kind of input the model takes."""
        trained = [column for role, column in read_description(name).columns.items() if role in MODALITIES]
        advice = f", as the model's own, {trained[0]!r}, is not there" if trained else ""
        modality, task = require_modality(dataset, advice), task_of_config(load_config(name))
        is_raw = modality.name in dataset.column_names
        require(is_raw, f"The data has no raw {modality.plural}. Set {modality.family}_column.")
        model = load_trained(name, auto_class(task, modality))
        encoder, processor, _ = task.model.preparer(modality).as_served(model, name, dataset)
        model = model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return cls(model, task, modality, encoder, processor, name)

    def for_data(self, dataset: datasets.Dataset) -> "SavedModel":
        """Itself, checked and prepared for other data, without loading the weights again."""
        modality = require_modality(dataset)
        require(modality is self.modality, f"The model takes {self.modality.name} data, not {modality.name} data.")
        self.encoder = self.task.model.preparer(modality).as_served(self.model, self.name, dataset).encoder
        return self

    @cached_property
    def classes(self) -> list[str]:
        names = label_names(self.model) or [str(index) for index in range(self.model.config.num_labels)]
        repeated = {name for name, count in Counter(names).items() if count > 1}  # ImageNet has two cranes
        return [f"{name} ({index})" if name in repeated else name for index, name in enumerate(names)]

    @cached_property
    def reference(self) -> Reference:
        return stored_reference(self.name)

    @cached_property
    def description(self) -> DataDescription:
        return read_description(self.name)

    def outputs(self, positive_class: str | None = None) -> Outputs:
        positive, colours = positive_class or stored_positive_class(self.model), self.description.mask_colours
        return Outputs(self.classes, positive, stored_thresholds(self.model), mask_colours=colours)

    @property
    def _input_columns(self) -> list[str]:
        return list(dict.fromkeys([self.modality.name, *self.encoder.columns]))

    def reader_for(self, dataset: datasets.Dataset) -> RowReader:
        """It reads the inputs and, if the data has them, the labels."""
        columns, encoder = self._input_columns, self.encoder
        if self.task.labels.column in dataset.column_names:
            columns.append(self.task.labels.column)
            if isinstance(self.task, StructuredTask):
                encoder = self.task.model.preparer(self.modality).for_scoring(self.model, dataset, self.processor)
        return RowReader(dataset.select_columns(columns), InputPipeline(forward_arguments(self.model), encoder))

    def with_own_labels(self, dataset: datasets.Dataset) -> datasets.Dataset:
        """The data with each class numbered as the model numbers the class of that name."""
        read_as = task_of_data(dataset)
        require(
            read_as.name, f"The data has no labels for the model's task, {self.task.name}. Set label_column or task."
        )
        require(
            read_as.name == self.task.name,
            f"The model's task is {self.task.name}, but the labels were read for {read_as.name}. "
            "Set task, or give another model.",
        )
        return self.task.labels.for_model(dataset, self.classes)

    @contextmanager
    def evaluator(self, batch_size: int, settings: Fields | None = None) -> Iterator[Evaluator]:
        """The trainer's own, with this model's processor. `settings` are fields of `DGConfig`."""
        require(batch_size > 0, f"batch_size must be 1 or more, not {batch_size}.")
        with tempfile.TemporaryDirectory() as scratch:
            args = DGConfig(scratch, per_device_eval_batch_size=batch_size, **(settings or {}))
            with DGTrainer(self.model, args).evaluator() as evaluator:
                yield replace(evaluator, reader_for=self.reader_for, task=self.task)

    def score(self, dataset: datasets.Dataset, batch_size: int, settings: Fields | None = None) -> Scores:
        with self.evaluator(batch_size, settings) as evaluator:
            return require_finite(evaluator.score(self.with_own_labels(dataset)).scores)

    def inputs_of(self, dataset: datasets.Dataset) -> datasets.Dataset:
        return dataset.select_columns(self._input_columns)

    def run(self, dataset: datasets.Dataset, batch_size: int) -> Iterator[Seen]:
        """On the inputs alone."""
        with self.evaluator(batch_size) as evaluator:
            yield from with_head_inputs(evaluator, self.model, self.inputs_of(dataset))

    def predict(
        self,
        dataset: datasets.Dataset,
        batch_size: int,
        coverage: float | None = None,
        watch: Callable[[Seen], None] = lambda seen: None,
    ) -> Iterator[Row]:
        """Row for row. A row with no input gets no prediction."""
        inputs, outputs, cut = self.inputs_of(dataset), self.outputs(), self._cut_for(coverage, dataset)
        stored = undecoded(inputs)
        for seen in self.run(dataset, batch_size):
            watch(seen)
            found = self.task.predictions(seen.logits, map(inputs.__getitem__, seen.rows), outputs, self.encoder)
            for place, each in enumerate(found):
                if cut is not None and self.task.sets:
                    each |= self.task.sets.columns(main_logits(seen.logits)[place], cut, outputs)
                remarks = self.encoder.remarks_on(partial(stored.__getitem__, seen.rows[place]))
                yield (dict.fromkeys(each) if remarks.pop("blank", False) else each) | remarks

    def _cut_for(self, coverage: float | None, dataset: datasets.Dataset) -> float | None:
        if coverage is None:
            return None
        require(self.task.sets, f"There are no prediction sets for {self.task.name}. Leave out coverage.")
        has_sites, local = hasattr(dataset.features.get("domain"), "names"), self.reference.local_sites
        sites = read_domains(dataset, "domain").names if has_sites else [ONE_DOMAIN]
        others = [site for site in sites if local and site != ONE_DOMAIN and not find_name(site, local)]
        require(
            not others,
            f"The model's sets are calibrated for {first_few(local)}, and may cover too little at {first_few(others)}. "
            "Adapt the original model to each site, or use that model itself.",
        )
        return self.reference.cut_for(coverage, self.has_trained_on(sites))

    def sites_trained_on(self, sites: list[str]) -> list[str] | None:
        """Those of `sites`. None if the model does not say, or if these rows or some that it learnt from name none."""
        known = self.reference.domains
        if not known or ONE_DOMAIN in (*known, *sites):
            return None
        keys = set(map(spelling_key, known))
        return [site for site in sites if spelling_key(site) in keys]

    def has_trained_on(self, sites: list[str]) -> bool:
        return self.sites_trained_on(sites) == sites

    def without_seen_rows(self, dataset: datasets.Dataset) -> datasets.Dataset:
        """Without a new site's rows that have a copy, or their group, at a site here that the model trained on."""
        sites = domains_or_one(dataset, "domain")
        is_source = np.isin(sites.names, self.sites_trained_on(sites.names) or [])[sites.ids]
        if is_source.all() or not is_source.any() or splits_row_by_row(dataset, None):
            return dataset
        masks = {"train": is_source, "validation": np.zeros_like(is_source), "test": ~is_source}
        for remark in remove_seen_rows(masks, links_between_rows(dataset), sites, "score them alone, with --domains"):
            logger.warning(remark)
        return dataset.select(np.flatnonzero(is_source | masks["test"]), keep_in_memory=True)

    def metric_for(self, dataset: datasets.Dataset, wanted: str | None) -> Metric:
        """By default the model's own or, if it has none, what `fit` would judge these rows by."""
        valid = [each.name for each in self.task.metrics_for(self.classes)]
        if wanted is not None and wanted not in valid:
            raise unknown(f"metric for {self.task.name}:", wanted, valid)
        survey = self.task.labels.survey(dataset, domains_or_one(dataset, "domain"))
        if not wanted and sum(any(each.values()) for each in survey.counts.values()) == 1:  # a single class
            return metric_named(default_metric(valid))
        own = self.description.metric
        return metric_named(wanted or (own if own and own in valid else self.task.metric_for(survey)))


def stored_reference(name: str) -> Reference:
    """Of a folder, or of a Hub model whose weights have been fetched. Empty if it has none."""
    path = model_file(name, REFERENCE_FILE)
    return (path and read_reference(path.parent)) or Reference(domains=domains_trained_on(name))
