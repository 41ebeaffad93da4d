"""Running the model once before training, to learn what it is and to refuse early what cannot work."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from accelerate.utils import send_to_device

from ..common.memory import as_out_of_memory
from ..common.randomness import forked_random
from ..common.types import Inputs
from ..data.batching.collate import RowReader
from ..data.tables.columns import read_labels
from ..data.tables.rows import Rows
from ..errors import UsageError
from ..models.facts import ModelFacts, find_facts, joining_keeps_the_loss
from ..models.forward import ModelRunner
from ..tasks import TASKS, task_of_outputs
from ..tasks.base import Task
from ..tasks.classification import Classification

TRIAL_ROWS = 4


@dataclass(frozen=True)
class TrialBatch:
    inputs: Inputs
    rows: int
    facts: ModelFacts
    can_join: bool
    """Whether joining the domains was asked for, and gives the loss that it should."""
    subjects: tuple[object, ...]
    """The objects that the facts are about."""


def run_trial_batch(
    runner: ModelRunner,
    declared: Task,
    reader: RowReader,
    dataset: Rows,
    device: torch.device,
    wants_to_join: bool,
    earlier: TrialBatch | None,
) -> TrialBatch:
    """The model does not run again if the `earlier` trial was of the very same objects."""
    collator = reader.pipeline.collator
    subjects = (runner.model, dataset, collator, runner.loss_func, runner.label_smoothing, wants_to_join)
    if earlier is not None and all(now is then for now, then in zip(subjects, earlier.subjects, strict=True)):
        return replace(earlier, facts=earlier.facts.as_of_now(runner.model))
    rows = _varied_rows(len(dataset), read_labels(dataset))
    with forked_random(device):
        try:
            with as_out_of_memory():
                inputs = send_to_device(dict(reader.read_finished(rows)), device)
                facts = find_facts(
                    runner, inputs, lambda *given: getattr(task_of_outputs(declared, *given), "name", None)
                )
                facts = replace(facts, has_one_class_per_row=isinstance(TASKS.get(facts.task or ""), Classification))
                joins = wants_to_join and facts.loss_follows_from_logits
                joins = joins and (bool(runner.live_batchnorm) or joining_keeps_the_loss(runner, inputs))
            return TrialBatch(inputs, len(rows), facts, joins, subjects)
        except (UsageError, torch.OutOfMemoryError):
            raise
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"The model could not compute a loss on {len(rows)} training rows ({type(error).__name__}: {error}). "
                "Check that the columns, the collator and image_size suit its forward method."
            ) from error


def _varied_rows(rows: int, labels: np.ndarray | None) -> list[int]:
    """A few rows of different classes. On a single class, a class-weighted loss would look like a plain one."""
    if labels is None or len(firsts := np.unique(labels, return_index=True)[1]) < 2:
        firsts = np.arange(rows)
    return firsts[np.unique(np.linspace(0, len(firsts) - 1, TRIAL_ROWS, dtype=int))].tolist()
