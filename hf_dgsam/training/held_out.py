"""Keeping the held-out domain away from training and from every choice."""

from collections.abc import Mapping

from ..data.provenance import read_provenance
from ..data.rows import Rows, RowsByDomain
from ..errors import require


def require_not_held_out(dataset: RowsByDomain) -> None:
    parts = dataset.values() if isinstance(dataset, Mapping) else [dataset]
    require(
        not any(read_provenance(part).get("is_held_out") for part in parts),
        "This is the held-out split, which must influence no choice. Validate on splits['validation'], and score the "
        'held-out split with evaluate(splits["test"], metric_key_prefix="test").',
    )


def require_unseen(dataset: RowsByDomain, source_domains: list[str]) -> None:
    provenance = read_provenance(dataset)
    seen = [name for name in provenance["held_out"] if name in source_domains] if provenance.get("is_held_out") else []
    require(
        not seen,
        f"This is the held-out split, but {seen} is in train_dataset. Train on splits['train'] of the same split.",
    )


def require_clean_validation(train_dataset: Rows, domains: list[str]) -> None:
    leaked = [name for name in read_provenance(train_dataset).get("held_out", []) if name in domains]
    require(not leaked, f"eval_dataset has rows of the held-out {leaked}. Validate on splits['validation'].")
