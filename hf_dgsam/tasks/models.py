"""The kind of Transformers model that does a task, and how its inputs are made."""

from collections.abc import Collection
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedModel

from ..common.options import MethodOptions
from ..data.tables.rows import Rows
from ..modalities import MODALITIES
from ..modalities.base import Architecture, Encoder, Modality, Prepared
from ..models.processors import Processor

CUSTOM_TASK_KEY = "custom_problem_type"
"""In `config.json`: the name of a task that is not built in."""


@dataclass(frozen=True)
class ModelKind:
    """By itself: a classifier of whole rows, whose inputs the modality makes."""

    problem_type: str | None = None
    """What Transformers calls the task."""
    pipeline_arguments: tuple[str, ...] = ()
    modalities: Collection[Modality] = tuple(MODALITIES.values())

    def architecture(self, modality: Modality) -> Architecture:
        return modality.classifier

    def is_stored_in(self, config: object) -> bool:
        """Whether a model with this configuration has the task, whatever its data."""
        return False

    def configure(self, config: PreTrainedConfig) -> None:
        config.problem_type = self.problem_type

    def prepare(
        self,
        modality: Modality,
        model: PreTrainedModel,
        dataset: Rows,
        args: MethodOptions,
        processor: Processor | None,
        trains: bool,
    ) -> Prepared:
        return modality.prepare(model, dataset, args, processor, trains)

    def for_scoring(
        self, modality: Modality, model: PreTrainedModel, dataset: Rows, processor: Processor | None
    ) -> Encoder:
        return modality.for_scoring(model, dataset, processor)

    def as_served(self, modality: Modality, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        return modality.as_served(model, name, dataset)
