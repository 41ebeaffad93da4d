"""Uploading a run. Files are written afresh into a staging folder, so nothing else in `output_dir` can leave."""

import itertools
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, ModelCard, get_token
from huggingface_hub.errors import HfHubHTTPError
from transformers import TrainingArguments

from ...common.files import write_json, write_text
from ...common.recipe_files import dump_yaml
from ...errors import PushError
from ..description import DESCRIPTION_FILE, read_description, write_description
from ..record import RunRecord
from ..reference import REFERENCE_FILE, read_reference, write_reference
from .redact import cut_paths, redact

STAGING = "_upload"
# Those of an earlier push, which `from_pretrained` could load in place of the new ones.
WEIGHT_FILES = ["adapter_config.json", "adapter_model.safetensors", "model.safetensors*", "model-*-of-*.safetensors"]


@contextmanager
def _talking_to_hub(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own errors, its HTTP library's and ValueError
        status = getattr(getattr(error, "response", None), "status_code", None)
        causes = {401: "the Hub does not accept the token (401)", 403: "the token has no right to write there (403)"}
        said = getattr(error, "server_message", None) or str(error) or type(error).__name__
        cause = causes.get(status or 0) or " ".join(said.split())[:1000]
        raise PushError(f"Could not {action}: {cause}. {advice}") from error


@dataclass(frozen=True)
class Destination:
    name: str
    token: str | None = field(repr=False)
    private: bool | None
    revision: str | None

    @classmethod
    def of(
        cls, args: TrainingArguments, token: str | None = None, private: bool | None = None, revision: str | None = None
    ) -> "Destination":
        """What the settings say, unless an argument says otherwise."""
        return cls(
            args.hub_model_id or Path(args.output_dir).absolute().name,
            token or args.hub_token,
            args.hub_private_repo if private is None else private,
            revision or args.hub_revision,
        )


def open_repository(destination: Destination, advice: str = "") -> str:
    """Create the repository, private by default; check the right to write to it; and return its full id."""
    name, token = destination.name, destination.token or get_token()
    if not token:
        raise PushError(f"Pushing to {name} needs a token. Run `hf auth login`, or set HF_TOKEN. {advice}".strip())
    api = HfApi(token=token)
    cure = f"Check hub_model_id, and log in with a token that may write to it. {advice}".strip()
    with _talking_to_hub(f"open {name}", cure):
        repo_id = api.create_repo(name, private=destination.private is not False, exist_ok=True).repo_id
        # `create_repo` accepts a repository that we may only read. This asks to upload, and sends nothing.
        api.preupload_lfs_files(repo_id, [CommitOperationAdd("README.md", b"# Model card")])
        is_private = None if destination.private is None else _is_private(api, repo_id)
    # `create_repo` leaves a repository that exists as it is.
    if is_private is not None and is_private != destination.private:
        found, wanted = ("private", "public") if is_private else ("public", "private")
        raise PushError(
            f"{repo_id} is {found}, but a {wanted} push was asked for. "
            f"Make it {wanted} on the Hub, or choose another hub_model_id. {advice}".strip()
        )
    return repo_id


def _is_private(api: HfApi, repo_id: str) -> bool | None:
    try:
        return bool(api.repo_info(repo_id).private)
    except HfHubHTTPError as error:
        if error.response.status_code == 404:
            return None  # so it did not exist before, and is as we asked
        raise


def stage(
    output_dir: Path,
    save_model: Callable[[Path], None],
    record: RunRecord,
    card: Callable[[RunRecord], ModelCard],
    hide_names: bool,
) -> Path:
    """A new folder with all that is uploaded: the model with its processor, and five files about it."""
    folders = (output_dir / (f"{STAGING}-{number}" if number else STAGING) for number in itertools.count())
    folder = next(each for each in folders if not each.exists() or _is_staged_upload(each))
    shutil.rmtree(folder, ignore_errors=True)
    record = redact(record, hide_names)
    save_model(folder)
    for path in folder.rglob("*config.json"):
        cut_paths(path, hide_names)
    if reference := read_reference(output_dir, weights=folder):
        features = reference.features if reference.features and reference.features.fewest_rows else None
        reference = replace(reference, domains=[], local_sites=[]) if hide_names else reference
        write_reference(folder, replace(reference, features=features))
    if reference or (output_dir / DESCRIPTION_FILE).is_file():
        description = read_description(str(output_dir))
        write_description(folder, description.without_names() if hide_names else description)
    write_text(folder / "README.md", str(card(record)))
    write_text(folder / "recipe.yaml", dump_yaml(record.recipe))
    summary = {"updates": record.updates, "weights": record.weights}
    write_json(folder / "all_results.json", record.flat_scores() | summary)
    return folder


def _is_staged_upload(folder: Path) -> bool:
    card = folder / "README.md"
    return (folder / "recipe.yaml").is_file() and card.is_file() and b"hf_dgsam" in card.read_bytes()


def upload(folder: Path, repo_id: str, destination: Destination, message: str | None) -> CommitInfo:
    """Upload a staged folder, and remove it."""
    revision = destination.revision
    retry = shlex.join(["hf", "upload", repo_id, str(folder), ".", *(["--revision", revision] if revision else [])])
    retry += " --private" * (destination.private is not False)
    advice = f"The model is saved in {folder.parent}. To push it again, call push_to_hub(), or run: {retry}"
    with _talking_to_hub(f"push to {repo_id}", advice):
        api = HfApi(token=destination.token)
        if revision and revision != "main" and not revision.startswith("refs/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        message = message or "End of training"
        send = partial(
            api.upload_folder, repo_id=repo_id, folder_path=folder, commit_message=message, revision=revision
        )
        try:
            commit = send(delete_patterns=[*WEIGHT_FILES, REFERENCE_FILE, DESCRIPTION_FILE])
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            commit = send()  # a repository with no list of files has none to delete
    shutil.rmtree(folder)
    return commit
