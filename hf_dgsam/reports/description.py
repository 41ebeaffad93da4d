"""`data_description.json`: how a model's data is read and judged, and whether its names may be published."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import datasets
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from ..common.files import read_json, write_json
from ..common.names import hidden_name
from ..common.recipe_files import read_mapping
from ..common.types import Fields
from ..data.tables.columns import domains_or_one
from ..data.tables.provenance import read_provenance
from ..data.tables.raw import AsTrained
from ..errors import UsageError
from ..modalities import MODALITIES
from ..tasks import task_of_data
from ..tasks.multi_label import MultiLabel
from .reference import REFERENCE_FILE, read_reference
from .store import FILE_NAME, FIT_FILE, read_result

DESCRIPTION_FILE = "data_description.json"
FORMAT_VERSION = 1
ROLES = ("domain", "label", "text", "text_pair", "image", "audio", "group")
TABLES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".jsonl", ".ndjson", ".json", ".parquet", ".arrow")


@dataclass(frozen=True)
class DataDescription:
    columns: dict[str, str] = field(default_factory=dict)
    """By role."""
    flag_columns: list[str] = field(default_factory=list)
    """The 0/1 columns of multi-label data."""
    labels_are_text: bool = True
    """If not, classes that look like integers or booleans were such."""
    mask_colours: dict[str, str] = field(default_factory=dict)
    """By class, as `#rrggbb`."""
    reading: Fields = field(default_factory=dict)
    """The options of `load_domain_dataset` that the data's meaning depends on."""
    metric: str | None = None
    hide_names: bool = False

    @classmethod
    def of(cls, train: object, hide_names: bool) -> "DataDescription":
        if not isinstance(train, datasets.Dataset):
            return cls(hide_names=hide_names)
        facts, task, metric = read_provenance(train), task_of_data(train), None
        given = facts.get("source_columns", {})
        columns = given | {"label": given.get(task.labels.column), "group": facts.get("group_column")}
        with suppress(UsageError):  # a single class
            metric = task.metric_for(task.labels.survey(train, domains_or_one(train, "domain"))) if task.name else None
        return cls(
            {role: columns[role] for role in ROLES if columns.get(role)},
            facts.get("flag_columns", []),
            facts.get("labels_are_text", False),
            facts.get("mask_colours", {}),
            facts.get("reading", {}),
            metric,
            hide_names,
        )

    def for_further_training(self) -> AsTrained:
        """The input and the groups stay. The labels may be new ones."""
        inputs = next((role for role in self.columns if role in MODALITIES), None)
        return AsTrained({role: own for role, own in self.columns.items() if role in (inputs, "group")}, (), {}, inputs)

    def without_names(self) -> "DataDescription":
        """A digest of a column's name still finds that column."""
        return replace(self, columns={role: hidden_name(name) for role, name in self.columns.items()}, hide_names=True)


def write_description(folder: Path, description: DataDescription) -> None:
    write_json(folder / DESCRIPTION_FILE, {"format_version": FORMAT_VERSION, **asdict(description)})


def model_file(model: str, name: str) -> Path | None:
    """A file of a folder or of a Hub model, if it has one."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    try:
        return Path(hf_hub_download(model, name))
    except (EntryNotFoundError, HFValidationError, OSError):
        return None


def read_description(model: str) -> DataDescription:
    """Of a folder or a Hub id. That of an earlier release's model follows from its other files."""
    if (path := model_file(model, DESCRIPTION_FILE)) is None:
        return _derived(model)
    keys = list(vars(DataDescription()))
    stored = read_json(path, "Restore it, or delete it.", keys, FORMAT_VERSION)
    return DataDescription(**{key: stored[key] for key in keys})


def _derived(model: str) -> DataDescription:
    files = [model_file(model, name) for name in ("recipe.yaml", REFERENCE_FILE, FIT_FILE, "README.md")]
    recipe = read_mapping(files[0]) if files[0] else {}
    reference, fit = (read_json(path, "Restore it, or delete it.") if path else {} for path in files[1:3])
    columns = reference.get("columns", {}) | {role: own for role in ROLES if (own := recipe.get(f"{role}_column"))}
    labels, is_multi = columns.get("label", ""), recipe.get("task") == MultiLabel.name
    flags = labels if isinstance(labels, list) else labels.split(",") if is_multi else []
    card = files[3].read_text(encoding="utf-8", errors="replace") if files[3] else ""
    return DataDescription(
        {role: columns[role] for role in ROLES if role in columns and not (role == "label" and flags)}
        | ({"label": flags[0]} if len(flags) == 1 else {}),
        [name.strip() for name in flags] if flags[1:] else [],
        not str(recipe.get("dataset_name", "")).lower().endswith(TABLES),
        reading={key: recipe[key] for key in ("box_format", "merge_names") if key in recipe},
        metric=reference.get("metric") or fit.get("estimate", {}).get("metric"),
        # A fit's recipe does not name the choice, but its card shows it.
        hide_names=bool(recipe.get("hide_domain_names")) or "| Source domains (rows) | domain_1 (" in card,
    )


def domains_trained_on(model: str) -> list[str]:
    """Of a folder or a Hub id. Empty if it does not say."""
    if not Path(model).is_dir() and (path := model_file(model, REFERENCE_FILE)):
        return list(read_json(path, "Use a copy of the model without it.", ["domains"])["domains"])
    if reference := read_reference(Path(model)):
        return reference.domains
    with suppress(UsageError):  # an earlier release wrote no reference
        return list(read_result(Path(model, FILE_NAME))["rows"]["train"])
    return []
