"""The files of a run in `output_dir`, and keeping a new run from overwriting them."""

from pathlib import Path

from ..common.files import remove
from ..errors import UsageError, first_few, require
from .checkpoints import list_checkpoints

RUN_FILES = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
    "pytorch_model.bin",
    "all_results.json",
    "results.json",
)


def earlier_run(output_dir: Path) -> list[Path]:
    return [*list_checkpoints(output_dir), *(path for pattern in RUN_FILES for path in output_dir.glob(pattern))]


def require_no_earlier_run(output_dir: Path) -> None:
    require(not output_dir.is_file(), f"output_dir {output_dir} is a file. Give a folder.")
    if found := earlier_run(output_dir):
        raise UsageError(
            f"{output_dir} holds an earlier run ({first_few([path.name for path in found], 3)}). Choose another "
            "output_dir, continue with resume_from_checkpoint, or replace it with overwrite_output_dir."
        )


def remove_earlier_run(output_dir: Path) -> None:
    remove(earlier_run(output_dir))


def make_way(output_dir: Path, overwrite: bool, base_model: str | None) -> None:
    """Refuse a folder that holds a run, or with `overwrite` clear that run away."""
    if overwrite:
        base = Path(base_model or "no base model").resolve()
        doomed = [path.resolve() for path in earlier_run(output_dir)]
        require(
            not any(base == path or (base == path.parent and path.suffix != ".json") for path in doomed),
            f"overwrite_output_dir would delete {base}, the model that this run starts from. Use a new output_dir.",
        )
        remove_earlier_run(output_dir)
    require_no_earlier_run(output_dir)
