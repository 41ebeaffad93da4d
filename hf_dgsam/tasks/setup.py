"""Setting a model up for its task, and the loss that it trains by."""

import transformers
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from ..data.tables.rows import Rows
from ..errors import UsageError, require
from ..modalities.base import Modality
from ..models.forward import find_logits
from ..models.labels import name_outputs, require_outputs_for
from . import CLASSIFICATION, LOSS_ONLY, REGRESSION, declared_task
from .base import Task
from .classes import RowClasses
from .classification import Classification
from .generation import Generation
from .models import CUSTOM_TASK_KEY
from .segmentation.task import Segmentation
from .structured import StructuredTask
from .tagging.task import Tagging


def smoothed_loss(task: Task, logits: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    if task is LOSS_ONLY:
        task = REGRESSION if labels.is_floating_point() else CLASSIFICATION
    if label_smoothing and isinstance(task, Classification):
        return functional.cross_entropy(logits, labels, label_smoothing=label_smoothing)
    return task.loss(logits, labels)


def needs_float32(task: Task, labels: object) -> bool:
    """Whether its outputs are amounts, which half precision would round: near 2005, bf16 has steps of 8."""
    if task is LOSS_ONLY:
        return isinstance(labels, Tensor) and labels.is_floating_point()
    return not isinstance(task, RowClasses | Segmentation | Tagging | Generation)


def require_pair(task: Task, modality: Modality) -> None:
    names = ", ".join(each.name for each in task.model.modalities)
    require(modality in task.model.modalities, f"The task {task.name} takes {names} data, not {modality.name} data.")


def auto_class(task: Task, modality: Modality) -> type[PreTrainedModel]:
    require_pair(task, modality)
    return getattr(transformers, f"AutoModel{task.model.architecture(modality).suffix}")


def store_task(task: Task, config: PreTrainedConfig) -> None:
    """In the configuration of a model that is about to train."""
    task.model.configure(config)
    vars(config).pop(CUSTOM_TASK_KEY, None)
    vars(config).update({} if task.is_built_in else {CUSTOM_TASK_KEY: task.name})


def name_outputs_for(model: PreTrainedModel, dataset: Rows) -> None:
    """Give a user's model object the data's class names, and its task."""
    if isinstance(task := declared_task(dataset), StructuredTask):
        return require_outputs_for(model, task.output_names(dataset))
    if classes := task.labels.classes(dataset):
        name_outputs(model, classes)
    if task is not LOSS_ONLY and hasattr(model, "config"):
        store_task(task, model.config)


def usual_loss(declared: Task, outputs: object, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """For a model that computes none itself."""
    if (logits := find_logits(outputs)) is None:
        raise UsageError("The model takes no labels and returned no logits. Let its forward method return them.")
    return smoothed_loss(declared, logits, labels, label_smoothing)
