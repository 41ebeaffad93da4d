"""A folder holds one run, whose files agree. Files that we did not write are never replaced or deleted."""

import filecmp
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from itertools import filterfalse
from pathlib import Path

from ..common.files import file_digest, read_json, remove, write_json
from ..common.outputs import lock
from ..common.version import SIGNATURE
from ..errors import UsageError, first_few, require
from ..reports.description import DESCRIPTION_FILE
from ..reports.reference import REFERENCE_FILE
from . import checkpoints

MANIFEST, LOCK, STAGING = ".hf_dgsam.json", ".hf_dgsam.lock", ".hf_dgsam-staging-"
FORMAT_VERSION = 1
WEIGHTS = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
    "pytorch_model.bin",
)
TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "merges.txt", "special_tokens_map.json", "*.jinja")
SCORES = ("results.json", "all_results.json")
DESCRIPTIONS = ("README.md", "recipe.yaml")
FIT_FILES = ("fit.json", "report.html", "suspect_labels.csv")
KEPT_OUTPUTS, ADAPT_FILE = "*_out_outputs.npz", "adapt.json"
FOR_NEW_SITES = (REFERENCE_FILE, DESCRIPTION_FILE)
ABOUT_THE_WEIGHTS = (SCORES[0], "*_results.json", *DESCRIPTIONS, *FIT_FILES, KEPT_OUTPUTS, *FOR_NEW_SITES, ADAPT_FILE)


class RunFolder:
    """The manifest in it lists the files that we wrote, each with the digests that it may have."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def lock(self) -> Callable[[], None]:
        """Keep other runs out, until the returned function is called or the process dies."""
        require(not self.path.is_file(), f"output_dir {self.path} is a file. Give a folder.")
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        unlock = lock(self.path / LOCK, f"Another run is using {self.path}. Wait for it, or choose another output_dir.")
        remove(self.path.glob(f"{STAGING}*"))

        def release() -> None:
            unlock()
            with suppress(OSError):  # unless something was written
                for folder in missing:
                    folder.rmdir()

        return release

    def _matching(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]

    def holds_a_model(self) -> bool:
        return bool(self._matching(WEIGHTS))

    def earlier_checkpoints(self) -> list[Path]:
        return checkpoints.list_checkpoints(self.path)

    def earlier_run(self) -> list[Path]:
        return [*self.earlier_checkpoints(), *self._matching((*WEIGHTS, *SCORES))]

    def _manifest(self) -> dict[str, list[str]]:
        if not (path := self.path / MANIFEST).is_file():
            return self._manifest_of_format_1()
        return read_json(path, "Delete it.", ["files"], FORMAT_VERSION)["files"]

    def _manifest_of_format_1(self) -> dict[str, list[str]]:
        """The first release kept no list. Its results or checkpoints show that the model beside them is ours."""
        results = self.path / SCORES[0]
        has_results = results.is_file() and b'"package_version"' in results.read_bytes()[:200]
        has_checkpoints = any(any(each.glob("dg_state*")) for each in self.earlier_checkpoints())
        if not (has_results or (has_checkpoints and self._matching(WEIGHTS))):
            return {}
        saved = (*WEIGHTS, *(SCORES if has_results else SCORES[1:]), "config.json", "*_config.json", *TOKENIZER_FILES)
        signed = [path for path in self._matching(DESCRIPTIONS) if SIGNATURE.encode() in path.read_bytes()]
        return {path.name: [file_digest(path)] for path in (*self._matching(saved), *signed) if path.is_file()}

    def _write_manifest(self, files: Mapping[str, list[str]]) -> None:
        if files:
            write_json(self.path / MANIFEST, {"format_version": FORMAT_VERSION, "files": files})
        else:
            (self.path / MANIFEST).unlink(missing_ok=True)

    def foreign(self, paths: Iterable[Path]) -> list[Path]:
        """Those of the paths that exist, and that we did not write or that have been changed since."""
        paths = [path for path in paths if os.path.lexists(path)]
        manifest = self._manifest() if paths else {}

        def is_ours(path: Path) -> bool:
            if path.is_dir():
                return checkpoints.is_ours(path)
            return path.is_file() and file_digest(path) in manifest.get(path.relative_to(self.path).as_posix(), ())

        return [path for path in paths if not is_ours(path)]

    def _is_emptied(self, path: Path) -> bool:
        """As a full disk or a crash leaves one of our files. Replacing it loses nothing."""
        return path.is_file() and not path.stat().st_size and path.relative_to(self.path).as_posix() in self._manifest()

    def has_whole_model(self) -> bool:
        """Whether the weights are as we wrote them, and no other file of the model has been lost or emptied."""
        names = [name for name in self._manifest() if name not in (*DESCRIPTIONS, *FIT_FILES[1:])]
        files = [self.path / name for name in names if not fnmatch(name, KEPT_OUTPUTS)]
        weights = self._matching(WEIGHTS)
        has_our_weights = bool(weights) and not self.foreign(weights)
        return has_our_weights and all(each.is_file() and each.stat().st_size for each in files)

    def require_ours(self, paths: Iterable[Path]) -> None:
        for path in filterfalse(self._is_emptied, self.foreign(paths)):
            raise UsageError(
                f"The run would overwrite your {path}, which it did not write. Choose another output_dir, "
                "or move that away."
            )

    def require_replaceable_run(self) -> None:
        self.require_ours([*self.earlier_run(), *self._matching(ABOUT_THE_WEIGHTS)])

    def require_room_for(self, write_files: Callable[[Path], None]) -> None:
        """Refuse, before training, a file of the user's that differs from one that `write_files` will write."""
        if not any(path.is_file() and path.name != LOCK for path in self.path.glob("*")):
            return
        with tempfile.TemporaryDirectory() as scratch:
            write_files(Path(scratch))
            self.require_ours(self._differing(Path(scratch), os.listdir(scratch)))

    def _differing(self, source: Path, names: Iterable[str]) -> list[Path]:
        """The paths here that do not hold what the files of the same names in `source` do."""
        pairs = [(source / name, self.path / name) for name in names]
        return [old for new, old in pairs if not (old.is_file() and filecmp.cmp(new, old, shallow=False))]

    def require_no_earlier_run(self) -> None:
        require(not self.path.is_file(), f"output_dir {self.path} is a file. Give a folder.")
        if found := self.earlier_run():
            resume = ", continue with resume_from_checkpoint," if self.earlier_checkpoints() else ","
            raise UsageError(
                f"{self.path} holds an earlier run ({first_few([path.name for path in found], 3)}). Choose another "
                f"output_dir{resume} or replace it with overwrite_output_dir."
            )

    def require_not_the_start(self, base_model: str | None) -> None:
        doomed, base = map(Path.resolve, self.earlier_run()), Path(base_model or "no base model").resolve()
        require(
            not any(base == path or (base == path.parent and path.suffix != ".json") for path in doomed),
            f"overwrite_output_dir would delete {base}, the model that this run starts from. Use a new output_dir.",
        )

    def remove_earlier_model(self) -> None:
        """Whoever wrote it: a script may have saved the model by itself. Commands first check that it is ours."""
        self._remove_ours([*self._matching((*SCORES, *DESCRIPTIONS)), *(self.path / name for name in self._manifest())])
        remove(self._matching((*WEIGHTS, *SCORES)))

    def remove_weights(self) -> None:
        set_aside = self.path.glob("_*incomplete-checkpoint-*")
        self._remove_ours([*self.earlier_checkpoints(), *set_aside, *self._matching(WEIGHTS)])

    def _remove_ours(self, paths: Iterable[Path]) -> None:
        paths = [path for path in dict.fromkeys(paths) if path.exists()]
        foreign = list(filterfalse(self._is_emptied, self.foreign(paths)))
        if ours := [path for path in paths if path not in foreign]:
            manifest = self._manifest()
            self._write_manifest(manifest)  # first, since a format 1 folder is known by files that are about to go
            remove(ours)
            self._write_manifest({name: digests for name, digests in manifest.items() if (self.path / name).exists()})

    def was_cut_short(self) -> bool:
        """Whether a run was stopped while it was putting its finished files in place."""
        lists_results = (self.path / MANIFEST).is_file() and SCORES[0] in self._manifest()
        return lists_results and not (self.path / SCORES[0]).exists()

    def was_written_by_fit(self) -> bool:
        return FIT_FILES[0] in self._manifest() or self.was_cut_short()

    def adopt(self, name: str) -> None:
        """Record a file that `Trainer` has written for us."""
        self._write_manifest(self._manifest() | {name: [file_digest(self.path / name)]})

    @contextmanager
    def publishing(
        self, *, guarded: bool, current: Collection[str] = (), stale: Collection[Path] | None = None
    ) -> Iterator[Path]:
        """Yield a folder whose files then move here together. Scores of the earlier weights are removed.

        Unless `guarded`, files of the same names are replaced whoever wrote them, as by `save_pretrained`.
        `current` names files here that describe the new weights already. With `stale`, the files are a whole run:
        once they are in place, all others that we wrote go, and so do those checkpoints.
        """
        staging = self.path / f"{STAGING}{uuid.uuid4().hex}"
        staging.mkdir(parents=True)
        try:
            yield staging
            new = {path.relative_to(staging).as_posix() for path in staging.rglob("*")}
            self._move_in(staging, guarded, current)
            if stale is not None:
                self._remove_ours([*stale, *(self.path / name for name in self._manifest() if name not in new)])
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _move_in(self, staging: Path, guarded: bool, current: Collection[str]) -> None:
        new = {path.relative_to(staging).as_posix(): file_digest(path) for path in staging.rglob("*") if path.is_file()}
        differing = self._differing(staging, new)
        if guarded:
            self.require_ours(differing)
        stale = [path for path in self._matching(WEIGHTS) if path in differing or path.name not in new]
        if stale and any(staging.glob("*.safetensors")):
            scores = [path for path in self._matching(ABOUT_THE_WEIGHTS) if path.name not in current]
            self._remove_ours([*scores, *(path for path in stale if path.name not in new)])
        old = self._manifest()
        self._write_manifest(old | {name: [*old.get(name, []), digest] for name, digest in new.items()})
        for name in sorted(new, key=lambda name: (name == SCORES[0], name in (*SCORES, *DESCRIPTIONS))):
            (self.path / name).parent.mkdir(exist_ok=True)
            os.replace(staging / name, self.path / name)  # results.json goes last, and marks the run as finished
        self._write_manifest(old | {name: [digest] for name, digest in new.items()})
