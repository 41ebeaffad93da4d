"""Using a saved model on any data, through the model's own processor, as `pipeline` would."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import PreTrainedModel

from ...common.names import match_name
from ...config import DGConfig
from ...errors import require
from ...evaluation.head_inputs import Seen, with_head_inputs
from ...evaluation.loop import Evaluator
from ...inputs.collate import InputPipeline, RowReader
from ...metrics.summaries import Scores, require_finite
from ...modalities import MODALITIES, require_modality
from ...modalities.base import Encoder, Modality
from ...models.forward import find_logits, forward_arguments
from ...models.labels import label_names, stored_positive_class, stored_thresholds
from ...models.loading import load_config, load_trained
from ...models.processors import Processor
from ...results.reference import REFERENCE_FILE, Reference, read_reference
from ...tables.columns import read_domains
from ...tasks import find_task, task_of_config, task_of_data
from ...tasks.base import Task
from ...tasks.outputs import Outputs
from ...trainer.base import DGTrainer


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
        modality, task = require_modality(dataset), task_of_config(load_config(name))
        require(
            modality.name in dataset.column_names,
            f"The data has no raw {modality.plural}. Set {modality.family}_column.",
        )
        model = load_trained(name, task.auto_class(modality))
        encoder, processor, _ = task.as_served(modality, model, name, dataset)
        model = model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return cls(model, task, modality, encoder, processor, name)

    def for_data(self, dataset: datasets.Dataset) -> "SavedModel":
        """Itself, checked and prepared for other data, without loading the weights again."""
        modality = require_modality(dataset)
        require(modality is self.modality, f"The model takes {self.modality.name} data, not {modality.name} data.")
        self.encoder = self.task.as_served(modality, self.model, self.name, dataset).encoder
        return self

    @cached_property
    def classes(self) -> list[str]:
        names = label_names(self.model) or [str(index) for index in range(self.model.config.num_labels)]
        repeated = {name for name, count in Counter(names).items() if count > 1}  # ImageNet has two cranes
        return [f"{name} ({index})" if name in repeated else name for index, name in enumerate(names)]

    @cached_property
    def reference(self) -> Reference:
        return stored_reference(self.name)

    def outputs(self, positive_class: str | None = None) -> Outputs:
        return Outputs(self.classes, positive_class or stored_positive_class(self.model), stored_thresholds(self.model))

    @property
    def _input_columns(self) -> list[str]:
        return list(dict.fromkeys([self.modality.name, *self.encoder.columns]))

    def reader_for(self, dataset: datasets.Dataset) -> RowReader:
        """It reads the inputs and, if the data has them, the labels."""
        labels, encoder = [self.task.column] * (self.task.column in dataset.column_names), self.encoder
        if labels and self.task.has_own_encoder:
            encoder = self.task.for_scoring(self.modality, self.model, dataset, self.processor)
        return RowReader(
            dataset.select_columns([*self._input_columns, *labels]),
            InputPipeline(forward_arguments(self.model), encoder),
        )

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
        return self.task.for_model(dataset, self.classes)

    @contextmanager
    def evaluator(self, batch_size: int, **settings: Any) -> Iterator[Evaluator]:
        """The trainer's own, with this model's processor. `settings` are fields of `DGConfig`."""
        require(batch_size > 0, f"batch_size must be 1 or more, not {batch_size}.")
        with tempfile.TemporaryDirectory() as scratch:
            args = DGConfig(scratch, per_device_eval_batch_size=batch_size, **settings)
            with DGTrainer(self.model, args).evaluator() as evaluator:
                yield replace(evaluator, reader_for=self.reader_for, task=self.task)

    def score(self, dataset: datasets.Dataset, batch_size: int, **settings: Any) -> Scores:
        with self.evaluator(batch_size, **settings) as evaluator:
            return require_finite(evaluator.score(self.with_own_labels(dataset)).scores)

    def run(self, dataset: datasets.Dataset, batch_size: int) -> Iterator[Seen]:
        """On the inputs alone."""
        with self.evaluator(batch_size) as evaluator:
            yield from with_head_inputs(evaluator, self.model, dataset.select_columns(self._input_columns))

    def predict(
        self,
        dataset: datasets.Dataset,
        batch_size: int,
        coverage: float | None = None,
        watch: Callable[[Seen], None] = lambda seen: None,
    ) -> Iterator[dict[str, Any]]:
        """Row for row."""
        inputs, outputs, cut = dataset.select_columns(self._input_columns), self.outputs(), self._cut_for(coverage)
        for seen in self.run(dataset, batch_size):
            watch(seen)
            found = self.task.predictions(seen.logits, map(inputs.__getitem__, seen.rows), outputs, self.encoder)
            for place, each in enumerate(found):
                own = {} if cut is None else self.task.prediction_set(find_logits(seen.logits)[place], cut, outputs)  # type: ignore[index]
                yield each | own

    def _cut_for(self, coverage: float | None) -> float | None:
        if coverage is None:
            return None
        require(self.task.has_sets, f"There are no prediction sets for {self.task.name}. Leave out coverage.")
        return self.reference.cut_for(coverage)


def stored_reference(name: str) -> Reference:
    """Of a folder, or of a Hub model whose weights have been fetched. Empty if it has none."""
    if Path(name).is_dir():
        return read_reference(Path(name)) or Reference()
    try:
        return read_reference(Path(hf_hub_download(name, REFERENCE_FILE)).parent) or Reference()
    except (EntryNotFoundError, OSError):
        return Reference()


def reading_options(name: str, given_task: str | None, needs_labels: bool) -> dict[str, Any]:
    """Those that a saved model's training implies."""
    if given_task is not None:
        find_task(given_task)  # a task of the user's must be known before the model names it
    config = load_config(name)
    own = task_of_config(config)
    task = {"task": own.name} if needs_labels or own.shapes_unlabelled_rows else {}
    return task | {name: value for each in MODALITIES.values() for name, value in each.reading_options(config).items()}


def only_domains(dataset: datasets.Dataset, names: Sequence[str] | None) -> datasets.Dataset:
    if not names:
        return dataset
    rows = read_domains(dataset, "domain").rows()
    wanted = {match_name(name, list(rows), "domain") for name in names}
    return dataset.select(np.sort(np.concatenate([rows[name] for name in wanted])), keep_in_memory=True)
