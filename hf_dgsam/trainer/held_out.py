"""Keeping the held-out domain away from training and from every choice."""

from collections.abc import Callable, Collection, Mapping

from ..common.names import find_name
from ..data.tables.columns import domains_or_one
from ..data.tables.provenance import read_provenance
from ..data.tables.rows import Rows, RowsByDomain
from ..errors import UsageError, first_few, require
from ..reports.description import domains_trained_on

ADVICE = """Validate on splits['validation'], and score splits['test'] with evaluate(..., metric_key_prefix="test")."""


def require_not_held_out(dataset: RowsByDomain, train_dataset: Rows | None, domain_column: str) -> None:
    """Refuse rows of a held-out domain as validation, however they were selected or concatenated."""
    for name, part in dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]:
        own = read_provenance(part)
        held_out = {*own.get("held_out", []), *read_provenance(train_dataset).get("held_out", [])}
        if held_out and {domain_column, "domain"} & set(
            getattr(part, "column_names", [domain_column] * (name is None))
        ):
            leaked = sorted(held_out.intersection(domains_or_one(part, domain_column).names))
            if leaked and not own.get("is_held_out"):
                raise UsageError(f"The data to validate on has rows of the held-out {leaked}. {ADVICE}")
        else:
            leaked = sorted(held_out) if own.get("is_held_out") else []
        require(not leaked, f"This is, or holds, the held-out split, which must influence no choice. {ADVICE}")


def require_unseen(dataset: RowsByDomain, source_domains: Callable[[], list[str]], base_model: str | None) -> None:
    for part in dataset.values() if isinstance(dataset, Mapping) else [dataset]:
        provenance = read_provenance(part)
        seen = (
            [name for name in provenance["held_out"] if name in source_domains()]
            if provenance.get("is_held_out")
            else []
        )
        require(
            not seen,
            f"This is the held-out split, but {seen} is in train_dataset. Train on splits['train'] of the same split.",
        )
        if provenance.get("is_held_out"):
            require_new_to(base_model, provenance["held_out"])


def require_new_to(base_model: str | None, held_out: Collection[str]) -> None:
    known = domains_trained_on(base_model) if base_model and held_out else []
    seen = [name for name in held_out if find_name(name, known)]
    require(
        not seen,
        f"The base model trained on {first_few(seen)}, so a score there would not be a held-out one. Start from a "
        "model that did not or, if these are other sites of the same names, rename them.",
    )
