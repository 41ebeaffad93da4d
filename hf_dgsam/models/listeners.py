"""Making an audio model suit short recordings."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

WHISPER_POSITIONS_PER_SECOND = 50


def fixed_seconds(extractor: Any) -> float | None:
    """The length to which a feature extractor pads or cuts every recording, if it does."""
    if hasattr(extractor, "chunk_length"):
        return extractor.chunk_length
    return (
        extractor.max_length / 100 if hasattr(extractor, "num_mel_bins") and hasattr(extractor, "max_length") else None
    )


def shorten_whisper(model: PreTrainedModel, extractor: Any, seconds: int) -> Any:
    """It pads every recording to 30 s, which for one of 1 s costs fifty times the work. Returns its new extractor."""
    positions, encoder = WHISPER_POSITIONS_PER_SECOND * seconds, model.encoder
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
    model.config.max_source_positions = encoder.max_source_positions = positions
    derived = ("n_samples", "nb_max_frames")
    settings = {key: value for key, value in extractor.to_dict().items() if key not in derived}
    return type(extractor).from_dict(settings | {"chunk_length": seconds})
