"""The head's inputs for every row, through a cache that folds and runs share.

A row is known by the tensors that the model gets, so moved files, other splits and other labels all find it.
"""

import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor
from tqdm.auto import tqdm

from ..common.cache import keep_within_limit, use_entry
from ..common.files import file_digest, replacing
from ..common.randomness import forked_random
from ..common.types import Inputs
from ..data.batching.collate import RowReader
from ..data.batching.loaders import chunks, to_device, unfinished_batches
from ..engine.evaluation.loop import Prediction
from ..errors import not_finite_outputs
from ..models.batchnorm import evaluation_mode
from ..models.labels import TRAINED_KEY
from .plan import RunPlan

logger = logging.getLogger(__name__)

ROWS_PER_FILE = 4096
FLOAT32_TOLERANCE, MIXED_TOLERANCE = 1e-3, 0.1
"""For a stored row against a new one, as a share of its length."""
OF_THE_HEAD = (
    f"label|name_or_path|classes|problem_type|architectures|thresholds|positive_class|text_pairs|{TRAINED_KEY}"
)
"""Keys of a model's configuration that change no feature."""
_confirmed: set[Path] = set()
"""The folders that this process has begun, or in which it has compared a row with what the model gives now."""


class FeatureCache:
    """A folder of files that are written once, so that several processes can add to it at a time.

    A file is named by the digest of its content. One that no longer has it is dropped, and its rows are computed again.
    """

    def __init__(self, name: str) -> None:
        self._folder = use_entry("features", name)
        self._places: dict[bytes, tuple[Path, int]] = {}
        self._unsaved: dict[bytes, np.ndarray] = {}
        self._is_whole: dict[Path, bool] = {}
        for path in sorted(self._folder.glob("*.safetensors")):
            with self._dropping_if_damaged(path), safe_open(path, "np") as file:
                self._places |= {key.tobytes(): (path, row) for row, key in enumerate(file.get_tensor("keys"))}
        if not self._places:
            _confirmed.add(self._folder)

    def confirm(self, stored: np.ndarray, compute: Callable[[], np.ndarray], tolerance: float) -> bool:
        """Whether a stored row is still right. If not, all go: no digest covers the code of a model."""
        if self._folder in _confirmed:
            return True
        now = compute()
        _confirmed.add(self._folder)
        if np.linalg.norm(now - stored) <= tolerance * np.linalg.norm(now):
            return True
        self._places.clear()
        shutil.rmtree(self._folder, ignore_errors=True)
        return False

    @contextmanager
    def _dropping_if_damaged(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError):
            self._is_whole[path] = False
            with suppress(OSError):
                path.unlink()

    def get(self, key: bytes) -> np.ndarray | None:
        if key in self._places:
            path, row = self._places[key]
            if self._is_whole.get(path, True):
                with self._dropping_if_damaged(path):
                    if path not in self._is_whole and file_digest(path) != path.stem:
                        raise OSError
                    self._is_whole[path] = True
                    with safe_open(path, "np") as file:
                        return file.get_slice("features")[row : row + 1][0]
        return self._unsaved.get(key)

    def put(self, key: bytes, features: np.ndarray) -> None:
        self._unsaved[key] = features
        if len(self._unsaved) >= ROWS_PER_FILE:
            self.close()

    def close(self) -> None:
        """Write what is new. The cache stays usable."""
        unsaved, self._unsaved = self._unsaved, {}
        if not unsaved:
            return
        keys = np.stack([np.frombuffer(key, np.uint8) for key in unsaved])
        content = save({"keys": keys, "features": np.stack(list(unsaved.values()))})
        try:
            with replacing(self._folder / f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors") as temporary:
                temporary.write_bytes(content)
            keep_within_limit()
        except (OSError, SafetensorError) as error:
            logger.warning(
                "These features will be computed again next time (%s). Set HF_DGSAM_CACHE to a writable folder.", error
            )


def feature_cache(run: RunPlan) -> FeatureCache:
    """Changes with any weight below the head, with the model's configuration, and with how pixels are normalised."""
    runner, precision = run.runner, run.args.mixed_precision
    config = getattr(runner.model, "config", None)
    described = config.to_dict() if hasattr(config, "to_dict") else {"layers": repr(runner.model)}  # type: ignore[union-attr]
    settings = {key: value for key, value in described.items() if not re.search(OF_THE_HEAD, key)}
    images = run.pipeline.encoder and run.pipeline.encoder.image_format
    scales = [getattr(each, "scaling", None) for each in runner.model.modules()]  # such as an adapter's
    digest = hashlib.sha256(repr((type(runner.model), sorted(settings.items()), scales, images, precision)).encode())
    in_head = {tensor.data_ptr() for tensor in runner.head.parameters()}
    for name, tensor in runner.model.state_dict().items():
        if tensor.data_ptr() not in in_head and ".original_module." not in name:  # PEFT's unused copy of the head
            digest.update(_bytes(tensor))
    return FeatureCache(digest.hexdigest()[:24])


def _bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def _row_key(inputs: Mapping[str, Tensor], row: int) -> bytes:
    mask = inputs.get("attention_mask")
    digest = hashlib.sha256()
    for name, value in sorted(inputs.items()):
        # Padding depends on the rest of the batch, and changes no feature.
        own = value[row][mask[row].bool()] if mask is not None and value.shape == mask.shape else value[row]
        digest.update(repr((name, own.shape)).encode() + _bytes(own))
    return digest.digest()[:16]


def extract_features(run: RunPlan, reader: RowReader, cache: FeatureCache) -> tuple[Tensor, Tensor]:
    """The features and the label of each row, as it is evaluated. Every rank computes a share, and gets all."""
    runner, task, args, rows = run.runner, run.task, run.args, len(reader.dataset)
    order = reader.by_length(np.arange(rows)) if args.sort_by_length else np.arange(rows)
    size = reader.scored_at_once(args.per_device_eval_batch_size)
    batches = chunks(order, size)[args.process_index :: args.world_size]
    features = torch.zeros(rows, runner.head.in_features)
    labels = torch.zeros(rows, *task.labels.shape(runner.head.out_features))
    hidden = args.disable_tqdm or args.process_index > 0
    loader = unfinished_batches(reader, batches, args)
    progress = tqdm(loader, "Extracting features", len(batches), leave=False, disable=hidden, delay=1)
    with evaluation_mode(runner.model), forked_random(args.device, seed=args.seed), closing(cache):
        for indices, inputs in zip(batches, progress, strict=True):
            labels[indices] = inputs[runner.label_key].reshape(-1, *labels.shape[1:]).float()
            features[indices] = _features_of(inputs, run, cache)
    if args.world_size > 1:  # each row is zero on all ranks but one
        for piece in (*features.split(ROWS_PER_FILE), labels):
            torch.distributed.all_reduce(total := piece.to(args.device))
            piece.copy_(total)
    if not all(piece.isfinite().all() for piece in features.split(ROWS_PER_FILE)):
        raise not_finite_outputs("some rows of the probe")
    return features, labels


@torch.no_grad()
def _features_of(inputs: Inputs, run: RunPlan, cache: FeatureCache) -> Tensor:
    runner, args = run.runner, run.args
    unlabelled = {name: value for name, value in inputs.items() if name != runner.label_key}
    keys = [_row_key(unlabelled, row) for row in range(len(inputs[runner.label_key]))]
    found: list[Any] = [cache.get(key) for key in keys]

    def computed(rows: list[int]) -> np.ndarray:
        part, seen = {name: value[rows] for name, value in inputs.items()}, []
        with runner.head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            runner.forward(runner.model, run.pipeline.finish(to_device(part, args)))
        return _pooled(seen[-1], part).float().cpu().numpy()

    stored = [row for row, each in enumerate(found) if each is not None]
    tolerance = FLOAT32_TOLERANCE if args.mixed_precision == "no" else MIXED_TOLERANCE
    if stored and not cache.confirm(found[stored[0]], lambda: computed(stored[:1])[0], tolerance):
        found = [None] * len(found)
    if missing := [row for row, each in enumerate(found) if each is None]:
        for row, features in zip(missing, computed(missing), strict=True):
            found[row] = features
            cache.put(keys[row], features)
    return torch.from_numpy(np.stack(found))


@contextmanager
def predicting_from_cache(
    run: RunPlan, autocast: Callable[[], AbstractContextManager[None]]
) -> Iterator[Callable[[Inputs], Prediction]]:
    """Scores a pure probe without running its backbone on rows that it has seen. It takes unfinished inputs."""
    runner = run.runner

    @torch.no_grad()
    def predict(inputs: Inputs) -> Prediction:
        with autocast():  # but not the head, which is cheap, and is served in float32
            features = _features_of(inputs, run, cache)
        logits = runner.head(features.to(runner.head.weight))
        labels = inputs[runner.label_key].to(logits.device)
        return runner.loss_from_logits(logits, labels), logits, labels

    with closing(feature_cache(run)) as cache:
        yield predict


def _pooled(features: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """A decoder applies its head to every token, and keeps the last one's logits."""
    if features.ndim == 2:
        return features
    mask = inputs["attention_mask"].to(features.device)
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(dim=1)
    return features[torch.arange(len(features), device=features.device), last]
