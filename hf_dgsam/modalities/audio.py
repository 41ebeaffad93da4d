"""Recordings, as one channel at the model's own rate."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, SequenceFeatureExtractor, default_data_collator

from ..common.compat import with_feature
from ..common.files import without_local_paths
from ..common.names import find_name
from ..common.options import MethodOptions
from ..common.types import Fields, Inputs, Json, Row
from ..data.tables.columns import arrow_column, holds_strings
from ..data.tables.provenance import read_provenance
from ..data.tables.raw import ColumnNames, RawData, ReadingOptions
from ..data.tables.rows import Rows
from ..errors import UsageError, require
from ..models.loading import load_processor
from ..models.processors import Processor, base_model_name, fixed_seconds
from ..models.resizing import shorten_whisper
from . import recordings
from .base import Architecture, Collator, Encoder, Modality, Prepared, StoredBatch, StoredInputs
from .pixels import image_files
from .pixels.image_files import accept_verdicts, column_of_files, stored_cells
from .pixels.images import file_bytes
from .pixels.verify import check_key, content_digest, verify_images
from .recordings import Cell, check_recording, decode, is_audio_name, resampled, seconds_of, write_wav

AS_AUDIO = " as audio"
HEARD_WHOLE = 0.99
"""By default, the share of the training recordings that are not cut."""
SHORTEST_SECONDS = 0.5
"""Of a waveform in training, where wav2vec 2.0 masks spans of it."""
FEWEST_SAMPLES = 400
"""The width of wav2vec 2.0's convolutions."""
MOST_DELAY_SECONDS = 0.15


@dataclass(frozen=True)
class AudioEncoder(Encoder):
    columns: ClassVar[tuple[str, ...]] = ("audio",)
    settings: ClassVar[tuple[str, ...]] = ("max_seconds", "random_speed")

    extractor: SequenceFeatureExtractor
    seconds: float
    """The most of a training recording that the model hears at a time."""
    varies_speed: bool = True

    @property
    def scores_rows_alone(self) -> bool:
        return fixed_seconds(self.extractor) is None

    @property
    def fixes_shape(self) -> bool:  # type: ignore[override]
        return not self.scores_rows_alone

    def lengths(self, stored: list[Row]) -> list[int]:
        return [round(1000 * seconds_of(row["audio"])) for row in stored]

    def remarks_on(self, row: Callable[[], Row]) -> dict[str, bool]:
        limit = fixed_seconds(self.extractor)
        return {} if limit is None else {"truncated": seconds_of(row()["audio"]) > limit}

    def waveform(self, cell: Cell, rng: np.random.Generator | None = None) -> np.ndarray:
        (samples, own_rate), rate = decode(file_bytes(cell)), self.extractor.sampling_rate
        samples = resampled(samples, Fraction(rate, own_rate))
        if rng is not None and self.varies_speed:
            samples = resampled(samples, Fraction(20, int(rng.integers(17, 24)))) * np.float32(2 ** rng.uniform(-2, 1))
            samples = np.pad(samples, (int(rng.uniform(0, MOST_DELAY_SECONDS) * rate), 0))
        if rng is not None and (spare := len(samples) - round(self.seconds * rate)) > 0:
            samples = samples[(start := int(rng.integers(spare + 1))) : len(samples) - spare + start]
        return np.pad(samples, (0, max(0, FEWEST_SAMPLES - len(samples))))

    def encode(self, batch: StoredBatch, collator: Collator | None, arguments: Sequence[str]) -> Inputs:
        waves, rate = [], self.extractor.sampling_rate
        for index, row, rng in zip(batch.numbers, batch.stored, batch.generators(), strict=True):
            try:
                waves.append(self.waveform(row["audio"], rng))
            except (OSError, TypeError) as error:
                raise UsageError(f"Cannot read the recording in row {index}: {error}. Repair or remove it.") from error
        if self.scores_rows_alone and (batch.seeds is not None or waves[1:]):
            # Repeated, since silence would shift the mean over time, even with a mask.
            longest = max(*map(len, waves), round(SHORTEST_SECONDS * rate))
            waves = [np.resize(each, longest) for each in waves]
        encoded = self.extractor(waves, sampling_rate=rate, return_tensors="pt")
        rows = [
            row | {key: encoded[key][place] for key in set(encoded) & set(arguments)}
            for place, row in enumerate(batch.passed_on)
        ]
        return (collator or default_data_collator)(rows)


class Audio(Modality):
    name = family = "audio"
    plural = "recordings"
    model_inputs = ("input_features", "input_values")
    classifier = Architecture("ForAudioClassification", "audio-classification")
    processor_argument = "feature_extractor"
    example = "'recording.wav'"
    settings = AudioEncoder.settings

    def find_column(self, raw: RawData, candidates: list[str], options: ReadingOptions) -> str | None:
        return column_of_files(raw, candidates, "audio", datasets.Audio, is_audio_name, "columns of recordings")

    def read(self, raw: RawData, column: str, options: ReadingOptions) -> StoredInputs:
        facts = {"has_audio": True, "checked": check_key(raw.origin + AS_AUDIO)}
        if not holds_strings(raw.dataset, column):
            require(
                isinstance(raw.dataset.features[column], datasets.Audio),
                f"{raw.origin}: {column!r} holds neither recordings nor their paths. Set audio_column.",
            )
            raw.dataset = with_feature(raw.dataset, column, datasets.Audio(decode=False))  # which needs no FFmpeg
            verdicts = list(map(check_recording, stored_cells(raw.dataset, column))) if options.check_images else []
            readable = accept_verdicts(raw, list(map(raw.locate, range(len(verdicts)))), verdicts, options, self.plural)
            return StoredInputs(self.name, readable=readable, facts=facts)
        paths = image_files.image_paths(raw, column) or []
        files = image_files.absolute_paths(raw, paths)
        if (parts := recordings.declared_parts(raw, files)) is not None:
            files = recordings.cut_parts(raw, files, parts)
        verdicts = verify_images(files, raw.origin + AS_AUDIO, False, check_recording) if options.check_images else []
        readable = accept_verdicts(raw, paths, verdicts, options, self.plural)
        return StoredInputs(self.name, (pa.array(files), datasets.Value("string")), paths, readable, facts, files=files)

    def passed_over(self, raw: RawData, used: str | None, names: ColumnNames, options: ReadingOptions) -> None:
        is_chosen = names.text or names.image or raw.from_folders or (raw.trained and raw.trained.inputs)
        if used and not is_chosen and (column := self.find_column(raw, raw.dataset.column_names, options)):
            flag = "text_column" if find_name("text", [used]) else "image_column"
            raise UsageError(f"{raw.origin} has two inputs. Set audio_column to {column}, or {flag} to {used}.")

    def holds(self, row: Row, dataset: Rows) -> bool:
        """Only if `load_domain_dataset` has taken recordings for the input."""
        return "audio" in row and bool(read_provenance(dataset).get("has_audio"))

    def contents(self, dataset: datasets.Dataset, decoded: bool = False) -> pa.Array | None:
        if self.is_in_files(dataset):
            return image_files.file_digests(dataset, arrow_column(dataset, "audio"), decoded)
        if self.holds(dataset.features, dataset):
            return pa.array([content_digest(file_bytes(cell)) for cell in stored_cells(dataset, "audio")])
        return None

    def is_in_files(self, dataset: datasets.Dataset) -> bool:
        return self.holds(dataset.features, dataset) and holds_strings(dataset, "audio")

    def traits(self, row: Row, facts: Json) -> dict[str, float]:
        samples, rate = decode(file_bytes(row["audio"]))
        return {"length in seconds": len(samples) / rate, "sampling rate": rate}

    def show(self, row: Row) -> dict[str, str | None]:
        name = without_local_paths(row.get("path")) or "A recording"
        return {"image": None, "caption": f"{name} ({seconds_of(row['audio']):.1f} s)"}

    def fit_fields(self, sources: datasets.Dataset) -> Fields:
        return {"max_seconds": _usual_seconds(sources)}

    def prepare(
        self, model: PreTrainedModel, dataset: Rows, args: MethodOptions, processor: Processor | None, trains: bool
    ) -> Prepared:
        extractor, seconds = _extractor_of(model, processor), args.max_seconds or _usual_seconds(dataset)
        is_whisper = getattr(getattr(model, "config", None), "model_type", None) == "whisper"
        if shortens := bool(trains and is_whisper and seconds < extractor.chunk_length):
            model.dg_processor = extractor = shorten_whisper(model, extractor, seconds)
        heard = min(seconds, fixed_seconds(extractor) or math.inf)
        return Prepared(AudioEncoder(extractor, heard, args.random_speed), extractor, shortens)

    def for_scoring(self, model: PreTrainedModel, dataset: Rows, processor: Processor | None) -> Encoder:
        return AudioEncoder(_extractor_of(model, processor), math.inf)

    def as_served(self, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        extractor = load_processor(name, transformers.AutoFeatureExtractor)
        return Prepared(AudioEncoder(extractor, math.inf), extractor)

    def stand_in(self, config: PreTrainedConfig, path: Path, size: int, rng: np.random.Generator) -> dict[str, str]:
        write_wav(file := path.with_suffix(".wav"), rng.uniform(-0.5, 0.5, 4000 + 1000 * size), 16_000)
        return {self.name: str(file)}

    def row_from(self, value: Any, model: str, scratch: Path) -> Row:
        """Bare samples are at the model's own rate."""
        path = scratch.with_suffix(".wav")
        if isinstance(value, np.ndarray):
            extractor = load_processor(model, transformers.AutoFeatureExtractor)
            value = {"raw": value, "sampling_rate": extractor.sampling_rate}
        if isinstance(value, Mapping):
            samples = np.asarray(value["raw" if "raw" in value else "array"])
            if samples.ndim != 1 or samples.dtype.kind != "f":
                raise TypeError("samples are one channel of floats")
            write_wav(path, samples, int(value["sampling_rate"]))
        else:
            write_wav(path, *decode(value if isinstance(value, bytes) else Path(value).read_bytes()))
        return {self.name: str(path)}


def _usual_seconds(dataset: Rows) -> int:
    durations = [seconds_of(cell) for cell in stored_cells(dataset, "audio")]
    return max(1, math.ceil(np.quantile(durations, HEARD_WHOLE)))


def _extractor_of(model: PreTrainedModel, given: Processor | None) -> SequenceFeatureExtractor:
    given = getattr(model, "dg_processor", None) or getattr(given, "feature_extractor", given)
    require(
        given or base_model_name(model), "The data holds recordings. Pass the feature extractor as processing_class."
    )
    return given or load_processor(str(base_model_name(model)), transformers.AutoFeatureExtractor)
