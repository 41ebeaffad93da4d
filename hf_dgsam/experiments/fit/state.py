"""What a fit remembers between calls, beside its finished runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ...common.files import check_format, write_json

FORMAT_VERSION = 1
WORK_FOLDER, STATE_FILE = "_fit", "state.json"


@dataclass
class State:
    data: str
    request: str
    """A digest of the settings and the ladder. With others the time starts anew, though equal runs are reused."""
    seconds: float = 0.0
    planned_for: float = 0.0
    """The time limit from which the next three follow."""
    rows: int = 0
    models: list[str] = field(default_factory=list)
    bf16: bool = False
    has_tuned: bool = False
    refitted: dict[str, int] = field(default_factory=dict)
    """The latest choice, and its refit's rows of each domain. A longer limit never gives it fewer."""

    def save(self, output_dir: Path) -> None:
        write_json(output_dir / WORK_FOLDER / STATE_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, output_dir: Path) -> "State | None":
        if not (path := output_dir / WORK_FOLDER / STATE_FILE).is_file():
            return None
        check_format(stored := json.loads(path.read_text(encoding="utf-8")), FORMAT_VERSION, path)
        return cls(**{key: value for key, value in stored.items() if key != "format_version"})
