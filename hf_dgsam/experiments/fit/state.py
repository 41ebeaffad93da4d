"""What a fit remembers between calls, beside its finished runs."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ...common.files import read_json, write_json
from ...results.store import WORK_FOLDER

FORMAT_VERSION = 1
STATE_FILE = "state.json"
START_AGAIN = "Add --overwrite_output_dir to start the fit again."


@dataclass
class State:
    data: str
    request: str
    """A digest of the settings and the ladder. With others the time starts anew, though equal runs are reused."""
    base_settings: dict[str, str] = field(default_factory=dict)
    """A digest for each local model. The runs' own digests cover only its weights."""
    seconds: float = 0.0
    planned_for: float = 0.0
    """The time limit from which the next three follow."""
    rows: int = 0
    models: list[str] = field(default_factory=list)
    bf16: bool = False
    has_tuned: bool = False
    refitted: dict[str, int] = field(default_factory=dict)
    """The latest choice, and its refit's rows of each domain. A longer limit never gives it fewer."""
    suited: dict[str, Any] = field(default_factory=dict)
    """The small model's fields that follow from the data and the machine. The rest is about that model too."""
    has_batchnorm: bool = False
    spread: str = ""
    """How far the source sites lie from each other, in words."""
    folds: int | None = None
    scored: int = 0
    """Of each left-out domain's rows."""
    trial_seconds: float = 0.0
    final_seconds: float = 0.0
    growth: float = 1.0
    """The updates that the final training is planned to have, over those of a compared run."""
    is_brief: bool = False
    """Whether the final training would be too short to learn much."""
    updates: dict[str, int] = field(default_factory=dict)
    """By candidate, of each compared run."""
    final: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of the final training that was last finished, by candidate. A longer limit never shortens it."""
    final_updates: int = 0
    """Those that it made."""

    def save(self, output_dir: Path) -> None:
        write_json(output_dir / WORK_FOLDER / STATE_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, output_dir: Path) -> "State | None":
        if not (path := output_dir / WORK_FOLDER / STATE_FILE).is_file():
            return None
        stored = read_json(path, START_AGAIN, ("data", "request"), FORMAT_VERSION)
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
