"""Keeping the held-out domain away from training, from every choice, and from the model that a run starts from."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import datasets
from transformers import TrainingArguments

from ..common.files import read_json
from ..common.names import find_name
from ..common.options import RunOptions
from ..common.types import Fields
from ..data.contents import fingerprint
from ..data.groups import linked_rows
from ..data.tables.columns import domains_or_one, read_domains
from ..data.tables.provenance import read_provenance
from ..data.tables.rows import Rows, RowsByDomain
from ..errors import UsageError, first_few, require
from ..reports import store
from ..reports.description import domains_trained_on

ADVICE = """Validate on splits['validation'], and score splits['test'] with evaluate(..., metric_key_prefix="test")."""
SPLIT_FIELDS = (
    *("validation_fraction", "group_column", "held_out_rows", "stratify"),
    *("max_rows_per_domain", "max_held_out_rows", "skip_domain", "domain_ratio", "split_column", "independent_rows"),
)
SOURCE_SPLIT_FIELDS = sorted({"seed", *SPLIT_FIELDS} - {"held_out_rows", "max_held_out_rows", "skip_domain"})


def parts_of(dataset: RowsByDomain) -> list[Rows]:
    return list(dataset.values()) if isinstance(dataset, Mapping) else [dataset]


def require_not_held_out(dataset: RowsByDomain, train_dataset: Rows | None, domain_column: str) -> None:
    """Refuse rows of a held-out domain as validation, however they were selected or concatenated."""
    for name, part in dataset.items() if isinstance(dataset, Mapping) else [(None, dataset)]:
        own = read_provenance(part)
        held_out = {*own.get("held_out", []), *read_provenance(train_dataset).get("held_out", [])}
        columns = getattr(part, "column_names", [domain_column] if name is None else [])
        if held_out and {domain_column, "domain"} & set(columns):
            leaked = sorted(held_out.intersection(domains_or_one(part, domain_column).names))
            if leaked and not own.get("is_held_out"):
                raise UsageError(f"The data to validate on has rows of the held-out {leaked}. {ADVICE}")
        else:
            leaked = sorted(held_out) if own.get("is_held_out") else []
        require(not leaked, f"This is, or holds, the held-out split, which must influence no choice. {ADVICE}")


def require_unseen(dataset: RowsByDomain, source_domains: Callable[[], list[str]], base_model: str | None) -> None:
    for provenance in map(read_provenance, parts_of(dataset)):
        if provenance.get("is_held_out"):
            seen = [name for name in provenance["held_out"] if name in source_domains()]
            advice = "Train on splits['train'] of the same split."
            require(not seen, f"This is the held-out split, but {seen} is in train_dataset. {advice}")
            _require_new_to(base_model, provenance["held_out"])


def _require_new_to(base_model: str | None, held_out: Collection[str]) -> None:
    known = domains_trained_on(base_model) if base_model and held_out else []
    seen = [name for name in held_out if find_name(name, known)]
    require(
        not seen,
        f"The base model trained on {first_few(seen)}, so a score there would not be a held-out one. Start from a "
        "model that did not or, if these are other sites of the same names, rename them.",
    )


def require_unseen_by(options: RunOptions, data: datasets.Dataset, splits: datasets.DatasetDict, seed: int) -> None:
    """Refuse a base model that has already trained on the rows that will score this run."""
    base = str(options.model_name_or_path)
    _require_new_to(base, read_domains(splits["test"], "domain").names)
    known = domains_trained_on(base)
    shared = [name for name in read_domains(splits["validation"], "domain").counts() if find_name(name, known)]
    require(
        not shared or _repeats_the_split(options, data, seed),
        f"The base model trained on {first_few(shared)}, perhaps on rows that would now validate. Give this run the "
        "same data, seed and split as that one, or set validation_fraction to 0.",
    )


def split_of(result: store.Result) -> Fields:
    """What decides a run's validation rows."""
    recipe = vars(RunOptions()) | {"seed": TrainingArguments.seed} | result["recipe"]
    return {"data": result["data"], **{key: recipe[key] or None for key in SOURCE_SPLIT_FIELDS}}


def _repeats_the_split(options: RunOptions, data: datasets.Dataset, seed: int) -> bool:
    base = Path(str(options.model_name_or_path))
    try:
        if (base / store.FILE_NAME).exists():
            earlier = split_of(store.read_result(base / store.FILE_NAME))
        else:  # a soup
            earlier = read_json(base / "all_results.json", "", ["split"])["split"]
    except UsageError:  # there is none, or it is another program's
        return False
    now = split_of({"data": fingerprint(data, read_domains(data, "domain")), "recipe": vars(options) | {"seed": seed}})
    differing = {key for key in now if earlier.get(key) != now[key]}
    return not differing or (differing == {"independent_rows"} and linked_rows(data).max() == len(data) - 1)
