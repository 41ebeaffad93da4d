"""Scoring outputs that are already at hand."""

import numpy as np

from ...metrics.details import DomainScores
from ...tasks.base import Task
from ...tasks.outputs import DomainOutputs, Outputs


def from_tables(logits: np.ndarray, labels: np.ndarray, group_ids: np.ndarray | None = None) -> DomainOutputs:
    return DomainOutputs("", np.arange(len(logits)), np.zeros(len(logits)), logits, labels, [], group_ids)


def part_of(found: DomainOutputs, places: np.ndarray) -> DomainOutputs:
    """A copy."""
    tables = (table[places] for table in (found.rows, found.losses, found.logits, found.labels))
    rows, losses, logits, labels = tables
    items = [found.items[place] for place in places] if found.items else []
    group_ids = None if found.group_ids is None else found.group_ids[places]
    return DomainOutputs(found.name, rows, losses, logits, labels, items, group_ids)


def rescore(task: Task, found: DomainOutputs, outputs: Outputs) -> DomainScores:
    """It leaves the logits as they are."""
    details = found.new_details()
    values = DomainScores(task.score(found._replace(logits=found.logits.copy()), outputs, details))
    values.details = details
    return values
