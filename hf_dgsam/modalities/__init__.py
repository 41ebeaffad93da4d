"""The kinds of input, one to a file. Nothing outside this package asks which kind it has."""

import transformers
from transformers import PreTrainedConfig

from ..data.tables.columns import first_row
from ..data.tables.rows import Rows
from ..errors import UsageError, require
from ..models.vision import stored_array_format
from .array import Arrays
from .audio import Audio
from .base import Encoder, Modality
from .image import Images
from .pixels.images import require_no_scans
from .text import Texts

IMAGES, ARRAYS, AUDIO, TEXTS = Images(), Arrays(), Audio(), Texts()
MODALITIES = {each.name: each for each in (IMAGES, ARRAYS, AUDIO, TEXTS)}
"""Where the data has several, the first is the input."""
SEARCH_ORDER = (IMAGES, TEXTS, ARRAYS, AUDIO)
"""For finding a column that nobody has named. Arrays and recordings are often only an addition to a table."""

__all__ = ["MODALITIES", "Encoder", "Modality", "modality_of", "require_modality"]


def modality_of(dataset: Rows) -> Modality | None:
    """The data's kind of input, raw or prepared."""
    row = first_row(dataset)
    raw = (each for each in MODALITIES.values() if each.holds(row, dataset))
    prepared = (each for each in MODALITIES.values() if each.is_prepared_in(row))
    by_name = (each for each in (IMAGES, TEXTS) if each.name in row)  # for a collator of the user's
    return next(prepared, None) or next(raw, None) or next(by_name, None)


def require_modality(dataset: Rows, advice: str = "") -> Modality:
    if (modality := modality_of(dataset)) is None:
        cells = [value for name, value in first_row(dataset).items() if name not in ("label", "domain")]
        require_no_scans((each for each in cells if isinstance(each, str)), "The data")
        require(
            not (cells and all(isinstance(each, int | float | None) for each in cells)),
            "The data has only columns of numbers, which no pretrained model reads. Use scikit-learn or XGBoost for "
            "such a table, or give DGTrainer a network of your own.",
        )
        raise UsageError(
            f"The data has no column of inputs. Name it with image_column, text_column or audio_column{advice}."
        )
    return modality


def modality_of_model(model: object) -> Modality | None:
    return next(
        (each for each in MODALITIES.values() if each.is_prepared_in([getattr(model, "main_input_name", None)])), None
    )


def modality_of_config(config: PreTrainedConfig) -> Modality:
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    kind = next(filter(None, named), None) or transformers.MODEL_MAPPING.get(type(config), None)
    found = ARRAYS if stored_array_format(config) else modality_of_model(kind)  # their class is that for images
    if found is None:
        raise UsageError(f"A {config.model_type} model takes no image, text, array or recording. Give another.")
    return found
