"""The tasks, one to a file. Nothing outside this package asks which task it has."""

import importlib.util
import inspect
import logging
import sys
from pathlib import Path

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig

from ..data.tables.columns import read_labels
from ..data.tables.labels import holds_fractions
from ..data.tables.provenance import read_provenance
from ..data.tables.raw import RawData, ReadingOptions
from ..data.tables.rows import Rows
from ..errors import UsageError, require, unknown
from ..metrics.table import BUILT_IN_METRICS, METRICS, Metric, Role, Scale
from .base import Task
from .classification import Classification
from .detection.task import Detection
from .labels import Labels
from .models import CUSTOM_TASK_KEY, ModelKind
from .multi_label import MultiLabel
from .regression import Regression
from .segmentation.task import Segmentation
from .structured import StructuredTask
from .tagging.task import Tagging

logger = logging.getLogger(__name__)

__all__ = ["TASKS", "Classification", "Metric", "Regression", "Role", "Scale", "Task"]


class NamedOutputs(Labels):
    are_classes = True  # if the model names them


class LossOnly(Task):
    """Any other task. Its labels are the business of the model, or of the user's code."""

    name = ""
    labels = NamedOutputs()
    model = ModelKind()

    def output_names(self, dataset: Rows) -> list[str]:
        raise UsageError(
            "The data has no `label` column of classes or numbers. Load it with load_domain_dataset. "
            "If a row has a list of labels, set task to multi_label."
        )

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return False


CLASSIFICATION, REGRESSION, LOSS_ONLY = Classification(), Regression(), LossOnly()
INFERRED = (CLASSIFICATION, REGRESSION)
"""These follow from the labels, whatever a script has done to them since loading. Others must be declared."""
DETECTION, SEGMENTATION, TAGGING = Detection(), Segmentation(), Tagging()
TASKS: dict[str, Task] = {each.name: each for each in (*INFERRED, MultiLabel(), DETECTION, SEGMENTATION, TAGGING)}


def find_task(given: "str | Task") -> Task:
    """By its name, as an object, or as a Python file that defines one. The last two register it."""
    if isinstance(given, str) and not given.endswith(".py"):
        if given not in TASKS:
            raise unknown("task", given, TASKS)
        return TASKS[given]
    task = _task_in_file(Path(given)) if isinstance(given, str) else given
    require(isinstance(task, Task), f"task must be a name, a Python file or an instance of Task, not {task!r}.")
    name = vars(type(task)).get("name")
    require(
        name and (task.is_built_in or name not in TASKS or not TASKS[name].is_built_in),
        f"Give {type(task).__name__} a `name` of its own.",
    )
    TASKS[task.name] = task
    METRICS.update({each.name: each for each in task.metrics if each.name not in BUILT_IN_METRICS})
    return task


def _task_in_file(path: Path) -> Task:
    require(path.is_file(), f"There is no file {path}. Give a task's name, or the Python file that defines it.")
    spec = importlib.util.spec_from_file_location(f"task_in_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    own = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == spec.name]
    tasks = [kind for kind in own if issubclass(kind, Task)]
    require(len(tasks) == 1, f"{path} must define one subclass of Task, and defines {len(tasks)}.")
    return tasks[0]()


def task_of_labels(raw: RawData, column: str, options: ReadingOptions) -> Task:
    """While loading, if the user has named none."""
    is_regression = holds_fractions(raw, column, options)
    task = REGRESSION if is_regression else CLASSIFICATION
    reason = "has fractional values" if is_regression else "holds names or whole numbers"
    raw.reasons.append(f"{column!r} {reason}, so the task is {task.name}.")
    logger.info("%s Set task to choose otherwise.", raw.reasons[-1])
    return task


def declared_task(dataset: object, config: object = None) -> Task:
    """The task that the data was loaded for, or that the model was made for, unless the labels alone show it."""
    name = read_provenance(dataset).get("task") or getattr(config, CUSTOM_TASK_KEY, None)
    require(not name or name in TASKS, f"The task {name!r} is not built in. Give the file that defines it as task.")
    declared = [each for each in reversed(TASKS.values()) if each not in INFERRED]
    of_data = (each for each in declared if _is_declared_for(each, dataset))
    stored = getattr(config, CUSTOM_TASK_KEY, None)
    of_model = (each for each in declared if each.name == stored or each.model.is_stored_in(config))
    return next(of_data, None) or next(of_model, LOSS_ONLY)


def _is_declared_for(task: Task, dataset: object) -> bool:
    facts = read_provenance(dataset)
    is_named = facts["task"] == task.name if "task" in facts else facts.get(task.name)  # as earlier releases wrote it
    return bool(is_named and {task.labels.column, "labels"} & set(getattr(dataset, "column_names", ())))


def task_of_data(dataset: Rows) -> Task:
    if (task := declared_task(dataset)) is not LOSS_ONLY:
        return task
    if (labels := read_labels(dataset)) is None:
        return LOSS_ONLY
    return CLASSIFICATION if np.issubdtype(labels.dtype, np.integer) else REGRESSION


def task_of_config(config: PreTrainedConfig) -> Task:
    """Of a saved model."""
    if (task := declared_task(None, config)) is not LOSS_ONLY:
        return task
    if made_for := next((each for each in (SEGMENTATION, TAGGING) if each.model.is_class_of(config)), None):
        return made_for
    is_regression = config.num_labels == 1 or config.problem_type == REGRESSION.model.problem_type
    return REGRESSION if is_regression else CLASSIFICATION


def task_of_outputs(declared: Task, logits: object, labels: object) -> Task | None:
    """The task whose loss takes a batch's logits and labels, if there is one."""
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor) or labels.ndim == 0:
        return None
    return next((each for each in (declared, *INFERRED) if each.suits(logits, labels)), None)


def label_table(dataset: Rows) -> np.ndarray | None:
    """Each row's label, or its 0 or 1 for each of several, as `Task.score` takes them. None for masks and the like."""
    task = task_of_data(dataset)
    if isinstance(task, MultiLabel):
        return np.asarray(task.labels.matrix(dataset), float)
    labels = None if isinstance(task, StructuredTask) else read_labels(dataset)
    return None if labels is None else labels[:, None].astype(float)


def class_names(dataset: Rows) -> list[str] | None:
    """Of the classes that the `label` column numbers."""
    return declared_task(dataset).labels.row_classes(dataset)
