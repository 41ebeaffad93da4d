"""The kind of Transformers model that does a task, and how its inputs are made."""

from collections.abc import Collection
from dataclasses import dataclass

from transformers import PreTrainedConfig

from ..modalities import MODALITIES
from ..modalities.base import Architecture, Modality, Preparer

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

    def preparer(self, modality: Modality) -> Preparer:
        return modality
