"""What a fit remembers between calls, beside its finished runs."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ..common.files import read_json, write_json
from ..reports.store import WORK_FOLDER

FORMAT_VERSION = 2
STATE_FILE = "state.json"
START_AGAIN = "Add --overwrite_output_dir to start the fit again."


@dataclass
class Plan:
    size: int
    """The recipe's place among those of growing cost."""
    folds: int
    """0 if there is no time for an estimate."""
    updates: int
    scored: int
    """Of each left-out site's rows."""
    seconds_for_an_estimate: float


@dataclass
class State:
    data: str
    request: str
    """A digest of the settings. With others, or another limit, the time starts anew, though equal runs are reused."""
    time_limit: float | None = None
    seconds: float = 0.0
    probed: int = 0
    """Of each site's rows, in the sample on which probes are compared."""
    plan: Plan | None = None
    format_version: int = FORMAT_VERSION

    def save(self, output_dir: Path) -> None:
        write_json(output_dir / WORK_FOLDER / STATE_FILE, asdict(self))

    @classmethod
    def read(cls, output_dir: Path) -> "State | None":
        """Format 1 planned another kind of search, so only its data counts."""
        if not (path := output_dir / WORK_FOLDER / STATE_FILE).is_file():
            return None
        stored = read_json(path, START_AGAIN, ("data", "request"), FORMAT_VERSION)
        if stored["format_version"] == 1:
            return cls(stored["data"], stored["request"], format_version=1)
        stored["plan"] = stored["plan"] and Plan(**stored["plan"])
        return cls(**stored)
