"""Each row's logits and labels in a file, by domain. It holds no input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

HELD_OUT_OUTPUTS, LEFT_OUT_OUTPUTS = "held_out_outputs.npz", "left_out_outputs.npz"
"""Of a run's held-out domains, and of the source domains that a fit's runs left out."""
ADAPTED_OUTPUTS = "adapted_held_out_outputs.npz"
"""Like the first, after `adapt` without labels."""

OutputsByDomain = dict[str, tuple[np.ndarray, np.ndarray]]


def write_outputs(path: Path, outputs: OutputsByDomain, groups: Sequence[np.ndarray] = ()) -> None:
    logits, labels = (np.concatenate(each) for each in zip(*outputs.values(), strict=True))
    domains = np.repeat(list(outputs), [len(own) for own, _ in outputs.values()])
    numbers: dict[str, Any] = {"groups": np.concatenate(groups)} if groups else {}
    np.savez_compressed(path, logits=logits, labels=labels, domains=domains, **numbers)


def read_outputs(path: Path) -> OutputsByDomain:
    with np.load(path) as file:
        logits, labels, domains = (file[key] for key in ("logits", "labels", "domains"))
    return {str(name): (logits[domains == name], labels[domains == name]) for name in np.unique(domains)}


def read_group_ids(path: Path) -> dict[str, np.ndarray]:
    """By domain. Empty without a `group_column`."""
    with np.load(path) as file:
        domains, groups = file["domains"], file.get("groups")
    return {} if groups is None else {str(name): groups[domains == name] for name in np.unique(domains)}
