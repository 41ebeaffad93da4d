"""Uploading a run. Files are written afresh into a staging folder, so nothing else in `output_dir` can leave."""

import json
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from ..common.files import without_local_paths, write_json, write_text
from ..common.recipe_files import dump_yaml
from ..errors import PushError
from ..models.export import export_model
from ..results.record import flat_results
from .card import PublicRun, build_card
from .redact import public_run

if TYPE_CHECKING:
    from ..trainer import DGTrainer

STAGING = "_upload"
WEIGHT_FILE = re.compile(r"adapter_config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
PATH_KEYS = ("_name_or_path", "name_or_path", "base_model_name_or_path")


@contextmanager
def _talking_to_hub(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own errors, its HTTP library's and ValueError
        status = getattr(getattr(error, "response", None), "status_code", None)
        causes = {401: "the Hub does not accept the token (401)", 403: "the token has no right to write there (403)"}
        cause = causes.get(status or 0) or (str(error).strip() or type(error).__name__).splitlines()[0]
        raise PushError(f"Could not {action}: {cause}. {advice}") from error


def _repo_name(args: Any) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name


def open_repository(args: Any, token: str | None, private: bool | None, advice: str = "") -> str:
    name, token = _repo_name(args), token or args.hub_token or get_token()
    if not token:
        raise PushError(f"Pushing to {name} needs a token. Run `hf auth login`, or set HF_TOKEN. {advice}".strip())
    api = HfApi(token=token)
    with _talking_to_hub(
        f"open {name}", f"Check hub_model_id, and log in with a token that may write to it. {advice}".strip()
    ):
        repo_id = api.create_repo(
            name, private=args.hub_private_repo if private is None else private, exist_ok=True
        ).repo_id
        # `create_repo` accepts a repository that we may only read. This asks to upload, and sends nothing.
        api.preupload_lfs_files(repo_id, [CommitOperationAdd("README.md", b"# Model card")])
    return repo_id


def write_card(trainer: "DGTrainer", folder: Path, **card_fields: Any) -> PublicRun:
    run = public_run(trainer, trainer.hub_model_id or _repo_name(trainer.args))
    write_text(folder / "README.md", str(build_card(run, **card_fields)))
    return run


def stage(trainer: "DGTrainer", card_fields: dict[str, Any]) -> Path:
    folder = Path(trainer.args.output_dir, STAGING)
    shutil.rmtree(folder, ignore_errors=True)
    export_model(
        trainer.model, trainer.processor_to_save, folder, checkpoint=False, merge_adapter=trainer.args.merge_adapter
    )
    for path in folder.rglob("*config.json"):
        content = json.loads(path.read_text(encoding="utf-8"))
        paths = {
            key: without_local_paths(value)
            for key, value in content.items()
            if key in PATH_KEYS or key.endswith("_file")
        }
        if content != content | paths:
            write_text(path, json.dumps(content | paths, indent=2))
    run = write_card(trainer, folder, **card_fields)
    write_text(folder / "recipe.yaml", dump_yaml(run.recipe))
    write_json(folder / "all_results.json", flat_results(run.scores) | {"updates": run.updates, "weights": run.weights})
    return folder


def _stale_weights(api: HfApi, repo_id: str, revision: str | None, new: set[str]) -> list[CommitOperationDelete]:
    """Weights from an earlier push that `from_pretrained` could load in place of the new ones."""
    try:
        present = api.list_repo_files(repo_id, revision=revision)
    except HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise
        present = []
    return [CommitOperationDelete(name) for name in present if name not in new and WEIGHT_FILE.fullmatch(name)]


def push(
    trainer: "DGTrainer",
    message: str | None,
    token: str | None,
    revision: str | None,
    private: bool | None,
    card_fields: dict[str, Any],
) -> Any:
    args = trainer.args
    kept = f"The model is saved in {args.output_dir}."
    if trainer.hub_model_id is None:
        trainer.hub_model_id = open_repository(args, token, private, f"{kept} Then call push_to_hub() again.")
    repo_id, revision = trainer.hub_model_id, revision or args.hub_revision
    folder = stage(trainer, card_fields)
    retry = shlex.join(["hf", "upload", repo_id, str(folder), ".", *(["--revision", revision] if revision else [])])
    with _talking_to_hub(f"push to {repo_id}", f"{kept} To push it again, call push_to_hub(), or run: {retry}"):
        api = HfApi(token=token or args.hub_token)
        if revision and revision != "main" and not revision.startswith("refs/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        additions = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in files]
        stale = _stale_weights(api, repo_id, revision, {each.path_in_repo for each in additions})
        commit = api.create_commit(
            repo_id, [*additions, *stale], commit_message=message or "End of training", revision=revision
        )
    shutil.rmtree(folder)
    return commit
