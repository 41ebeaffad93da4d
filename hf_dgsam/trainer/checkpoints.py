"""What a checkpoint holds beside the stock files, and which checkpoint may be resumed."""

import json
import logging
import re
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from ..common.compat import keys_left_unsaved
from ..common.recipe_files import with_added_options
from ..common.state_files import read_outline
from ..common.types import Json
from ..errors import first_few, require
from ..models.adapters import is_peft_model

logger = logging.getLogger(__name__)

SHARED_STATE = "dg_state"
MARKER = ".hf_dgsam"


def rank_state(rank: int) -> str:
    return f"dg_state_rank{rank}"


ADDED_SETTINGS = {
    "method_start": 0,
    "pooling": "model",
    "center_crop": None,
    "max_seconds": None,
    "random_speed": True,
    "probe_rows_per_domain": None,
    "zoom_strength": 0,
    "stain_strength": 0,
    "drop_last_stage": False,
    "model_dropout": None,
} | dict.fromkeys(("random_turns", "random_stain", "sort_by_length", "random_rotation", "normalize_by_domain"), False)
"""What the runs of earlier releases did, whose checkpoints do not name these settings."""


def read_header(folder: Path) -> Json:
    """The run's `signature`, the `step`, and whether the run had `stopped` early."""
    return read_outline(folder / SHARED_STATE)


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Newest first."""
    folders = output_dir.iterdir() if output_dir.is_dir() else []
    found = [folder for folder in folders if re.fullmatch(r"checkpoint-\d+", folder.name) and folder.is_dir()]
    return sorted(found, key=lambda folder: -int(folder.name.partition("-")[2]))


def begin(folder: Path) -> None:
    """Mark a checkpoint as ours before anything else is in it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()


def is_ours(folder: Path) -> bool:
    """The first release left no marker, but unlike a stock `Trainer` it wrote no `training_args.bin`."""
    names = {path.name for path in folder.iterdir()}
    looks_saved = all(Path(name).suffix in (".json", ".safetensors", ".partial", ".txt", ".md") for name in names)
    has_weights = any(name.endswith("model.safetensors") for name in names)
    return (
        not names
        or MARKER in names
        or f"{rank_state(0)}.json" in names
        or (looks_saved and has_weights and "trainer_state.json" in names)
    )


def _weight_files(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").is_file():
        return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    adapters = [*folder.glob("adapter_model.safetensors"), *folder.glob("*/adapter_model.safetensors")]
    return adapters or [folder / "model.safetensors"]


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_text(encoding="utf-8"))
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
        else:
            return zipfile.is_zipfile(path)  # whose directory is written last
    except (OSError, ValueError, SafetensorError):
        return False
    return True


def was_saved_to_the_end(folder: Path) -> bool:
    return _is_whole(folder / "trainer_state.json")  # Trainer writes it last


def find_fault(folder: Path) -> str | None:
    """Why a checkpoint cannot be resumed, or None if it is complete."""
    for name in ("trainer_state.json", f"{SHARED_STATE}.json"):
        if not _is_whole(folder / name):
            return f"{name} is missing or cut short"
    outline = read_outline(folder / SHARED_STATE)
    ranks = range(outline["signature"]["world_size"])
    names = [
        "optimizer.pt",
        "scheduler.pt",
        f"{SHARED_STATE}.safetensors",
        *(["scaler.pt"] if outline["scaler"] else []),
        *(path.name for path in folder.glob("*config.json")),
    ]
    names += [f"rng_state_{rank}.pth" for rank in ranks] if len(ranks) > 1 else ["rng_state.pth"]
    names += [rank_state(rank) + suffix for rank in ranks for suffix in (".json", ".safetensors")]
    broken = (path for path in (*(folder / name for name in names), *_weight_files(folder)) if not _is_whole(path))
    return next((f"{path.name} is missing or cut short" for path in broken), None)


def newest_complete(output_dir: Path, *, quiet: bool = False) -> tuple[Path | None, list[Path]]:
    """The checkpoint to resume, if any, and the newer ones that were skipped."""
    skipped: list[Path] = []
    for folder in list_checkpoints(output_dir):
        if (fault := find_fault(folder)) is None:
            return folder, skipped
        if not quiet:
            logger.warning("Skipping %s: %s.", folder, fault)
        skipped.append(folder)
    return None, skipped


def set_aside(folders: list[Path]) -> None:
    """Rename broken checkpoints, so that `save_total_limit` does not count them and no save writes into them."""
    for folder in folders:
        target = folder.with_name(f"_incomplete-{folder.name}")
        while target.exists():
            target = target.with_name(f"_{target.name}")
        folder.rename(target)


def stored_signature(folder: Path) -> Json:
    stored = ADDED_SETTINGS | read_header(folder)["signature"]
    return stored | {"method_kwargs": with_added_options(stored["method"], stored["method_kwargs"])}


def require_same_run(folder: Path, signature: Json, model: PreTrainedModel) -> None:
    signature = json.loads(json.dumps(signature))
    differences = [
        f"{key} was {was!r} and is now {signature.get(key)!r}"
        for key, was in stored_signature(folder).items()
        # Arrays, which a user's own transform once read, then had no digest.
        if was != signature.get(key) and (key, was) != ("training images or texts", None)
    ]
    require(
        not differences,
        f"{folder} belongs to another run: {'; '.join(differences)}. Restore those settings, or use a new output_dir.",
    )
    _require_every_tensor(folder, model)


def _require_every_tensor(folder: Path, model: PreTrainedModel) -> None:
    """Refuse a checkpoint that lacks one of the model's tensors, which `Trainer` would skip with a warning."""
    stored: dict[str, list[int]] = {}
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
            stored |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    if is_peft_model(model):
        from peft import get_peft_model_state_dict

        live = get_peft_model_state_dict(model, adapter_name=model.active_adapters[0], save_embedding_layers=False)
    else:
        live = model.state_dict()
    # A tied tensor is stored under only one of its names.
    loaded = {tensor.data_ptr() for name, tensor in live.items() if stored.get(name) == list(tensor.shape)}
    ignored = keys_left_unsaved(model)
    missed = [name for name, tensor in live.items() if tensor.data_ptr() not in loaded and name not in ignored]
    require(
        not missed,
        f"{folder} is of another model: it has no matching {first_few(missed, 5)}. Use the model it was trained with.",
    )
