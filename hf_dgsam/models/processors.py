"""Finding a model's image processor or tokenizer, and the limits that a processor sets."""

import logging
from typing import Any, TypeAlias

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase, SequenceFeatureExtractor

from ..errors import UsageError, require
from .families import position_limit
from .loading import load_processor
from .vision import ImageFormat, image_format

logger = logging.getLogger(__name__)

Processor: TypeAlias = transformers.BaseImageProcessor | PreTrainedTokenizerBase | SequenceFeatureExtractor


def base_model_name(model: PreTrainedModel) -> str | None:
    return getattr(getattr(model, "config", None), "name_or_path", None) or None


def processor_of(model: PreTrainedModel, given: Processor | None) -> Any:
    """For images."""
    if own := given or getattr(model, "dg_processor", None):
        return own
    base_model = base_model_name(model)
    try:
        return load_processor(base_model, transformers.AutoImageProcessor) if base_model else None
    except UsageError:
        logger.warning(
            "%s has no image processor, so ImageNet's normalisation is used. Pass processing_class if that is wrong.",
            base_model,
        )
        return None


def image_format_of(model: PreTrainedModel, processor: Processor | None, size: int | None) -> ImageFormat:
    return image_format(model, processor_of(model, processor), size)


def tokenizer_of(given: Processor | None, base_model: str | None) -> PreTrainedTokenizerBase:
    require(given or base_model, "The data holds raw text. Pass the model's tokenizer as processing_class.")
    return given or load_processor(str(base_model), transformers.AutoTokenizer)


def padding_tokenizer(
    model: PreTrainedModel, given: Processor | None, base_model: str | None
) -> PreTrainedTokenizerBase:
    tokenizer = tokenizer_of(given, base_model)
    if tokenizer.pad_token is None:
        require(tokenizer.eos_token, "The tokenizer has no token to pad with. Set its pad_token.")
        tokenizer.pad_token = tokenizer.eos_token
    if hasattr(model, "config") and getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def longest_input(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, asked: int | None = None) -> int | None:
    """Where to cut a text: at `asked`, if the model can take that, or else at its own limit."""
    positions, is_firm = position_limit(model)
    if asked:
        return min(asked, positions) if positions and is_firm else asked
    return min(positions, tokenizer.model_max_length) if positions else None


def fixed_seconds(extractor: SequenceFeatureExtractor) -> float | None:
    """The length to which a feature extractor pads or cuts every recording, if it does."""
    if hasattr(extractor, "chunk_length"):
        return extractor.chunk_length
    counts_frames = hasattr(extractor, "num_mel_bins") and hasattr(extractor, "max_length")
    return extractor.max_length / 100 if counts_frames else None
