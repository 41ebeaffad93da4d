"""The file that lists a fit's candidates."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...common.files import without_local_paths
from ...common.options import DataOptions
from ...common.recipe_files import Fields, convert_fields, read_mapping
from ...errors import require, unknown
from ..run.recipe import SPLIT_FIELDS, check_fields, override
from ..sweeps.rows import require_true_name
from ..sweeps.search import SET_PER_JOB

DEFAULT_LADDER = Path(__file__).with_name("ladder.yaml")
MODEL_LISTS, STAGES = ("models", "gpu_models"), ("probes", "tuning", "finishing")
TIMED_KEYS = ("training", "training_of_given_models", "variations")
PROBE = {"head_init": "probe", "trainable": "none"}
NOT_PER_CANDIDATE = (*SET_PER_JOB, *SPLIT_FIELDS, "model_name_or_path", "push_to_hub", "resume_from_checkpoint")


@dataclass(frozen=True)
class Candidate:
    name: str
    fields: Fields
    stage: Literal["probes", "tuning", "finishing", "training", "variations"]
    entry: str
    """Its name in the ladder."""
    parent: str | None = None
    """The candidate that it builds on."""

    @property
    def model(self) -> str:
        return self.fields["model_name_or_path"]

    @property
    def is_probe(self) -> bool:
        return self.stage == "probes"

    @property
    def is_tuned(self) -> bool:
        """Whether it starts from a probe."""
        return self.stage in ("tuning", "finishing")

    @property
    def is_timed(self) -> bool:
        """Whether the time decides the length of its runs."""
        return self.stage in ("training", "variations")


@dataclass(frozen=True)
class Ladder:
    models: list[str]
    probes: dict[str, Fields]
    tuning: dict[str, Fields]
    finishing: dict[str, Fields]
    # A fit's digest holds the repr, which must stay as it was for ladders without these.
    training: Fields = field(default_factory=dict, repr=False)
    variations: dict[str, Fields] = field(default_factory=dict, repr=False)

    @property
    def small_models(self) -> list[str]:
        """The first that loads is trained all the way through."""
        own = self.training.get("model_name_or_path")
        return [own] if own else self.models if self.training else []

    def label(self, model: str) -> str:
        """Folders can share their last part, and their whole paths must not reach a card."""
        models = list(dict.fromkeys([*self.models, *self.small_models]))
        shown = [Path(each).resolve().name if os.path.exists(each) else without_local_paths(each) for each in models]
        place = models.index(model)
        return shown[place] + f" ({place + 1})" * (shown.count(shown[place]) > 1)

    def probes_of(self, model: str) -> list[Candidate]:
        return [
            Candidate(f"{self.label(model)}: {entry}", {"model_name_or_path": model} | PROBE | fields, "probes", entry)
            for entry, fields in self.probes.items()
        ]

    def training_of(self, model: str) -> Candidate:
        fields = self.training | {"model_name_or_path": model}
        return Candidate(f"{self.label(model)}: fine-tuned", fields, "training", "fine-tuned")

    def variations_of(self, base: Candidate) -> list[Candidate]:
        """Those that change something. Sizes and augmentations are only for a model whose size the fit has chosen."""

        def applies(fields: Fields) -> bool:
            if any(key.startswith(("random_", "image_size")) for key in fields):
                return fields.get("image_size", math.inf) > base.fields.get("image_size", math.inf)
            return True

        return [
            Candidate(f"{base.name}, {entry}", changed, "variations", entry, base.name)
            for entry, fields in self.variations.items()
            if applies(fields) and (changed := override(base.fields, fields)) != base.fields
        ]

    def tuning_from(self, probe: Candidate, blocks: int) -> list[Candidate]:
        start = probe.fields | {"trainable": "all"}
        return [
            Candidate(f"{probe.name}, then {entry}", _suited(start | fields, blocks), "tuning", entry, probe.name)
            for entry, fields in self.tuning.items()
        ]

    def finishing_of(self, tuned: Candidate) -> list[Candidate]:
        return [
            Candidate(f"{tuned.name}, {entry}", override(tuned.fields, fields), "finishing", entry, tuned.name)
            for entry, fields in self.finishing.items()
        ]


def _suited(fields: Fields, blocks: int) -> Fields:
    """A model with too few blocks trains whole."""
    kind, _, count = fields["trainable"].partition(":")
    fields = fields | {"trainable": "all"} if kind == "last" and count.isdigit() and int(count) > blocks else fields
    return {key: value for key, value in fields.items() if blocks or key != "layer_decay"}


def read_ladder(path: Path, modality: str, has_gpu: bool, models: list[str] | None, task: str = "") -> Ladder:
    """`models` replace the file's."""
    spec = read_mapping(path)
    for key in spec:
        if key not in (keys := (*MODEL_LISTS, *STAGES, *TIMED_KEYS)):
            raise unknown(f"key in {path}:", key, keys)
    listed = [name for key in MODEL_LISTS[: 1 + has_gpu] for name in _models(spec.get(key), modality)]
    recipes, variations = (_stage(spec.get(key) or {}, key, path) for key in ("training", "variations"))
    training = recipes.get(task) or recipes.get(modality) or {}
    require(not training or "method" in training, f"{path}: `training` needs a `method` field for each kind of data.")
    if training and models:
        own = _stage({"given": spec.get(TIMED_KEYS[1])}, TIMED_KEYS[1], path)["given"]
        training = {key: value for key, value in (training | own).items() if key != "model_name_or_path"}
    require(
        models or listed or "model_name_or_path" in training,
        f"{path} lists no model for {modality} data. Add some, or give --models.",
    )
    probes, tuning, finishing = (_stage(spec.get(stage) or {}, stage, path) for stage in STAGES)
    for name, fields in probes.items():
        require(fields.get("trainable", "none") == "none", f"{path}: {name} trains, so it belongs under `tuning`.")
    for name, fields in tuning.items():
        require("method" in fields, f"{path}: {name} needs a `method` field that says which step rule to use.")
        require_true_name(name, fields)
    return Ladder(
        list(dict.fromkeys(models or listed)), probes or {"probe": {}}, tuning, finishing, training, variations
    )


def _models(listed: Any, modality: str) -> list[str]:
    """One list for any data, or a list for each kind."""
    own = listed.get(modality) if isinstance(listed, dict) else listed
    names = convert_fields({"models": own}, {"models": list[str] | None})["models"]
    return [names] if isinstance(names, str) else names or []


def _stage(entries: Any, stage: str, path: Path) -> dict[str, Fields]:
    require(
        isinstance(entries, dict) and all(isinstance(fields, dict | None) for fields in entries.values()),
        f"{path}: `{stage}` must map each candidate's name to recipe fields.",
    )
    for name, fields in entries.items():
        for key in set(fields or ()) - ({"model_name_or_path"} if stage == "training" else set()):
            require(
                key not in NOT_PER_CANDIDATE and not hasattr(DataOptions, key),
                f"{path}: {name} cannot have its own {key}, since candidates are compared on the same rows. Remove it.",
            )
    return {str(name): check_fields(fields or {}) for name, fields in entries.items()}
