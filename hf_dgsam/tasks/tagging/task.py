"""A tag for each word."""

import math
from collections.abc import Iterable

import numpy as np
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from ...common.options import MethodOptions
from ...common.types import Row
from ...data.tables.rows import Rows
from ...errors import require
from ...metrics.details import Details, Mistake
from ...metrics.table import ACCURACY, ENTITY_F1, Metric
from ...modalities import TEXTS
from ...modalities.base import Architecture, Encoder, Modality, Prepared
from ...modalities.text import LENGTH_STEP
from ...models.processors import Processor, base_model_name, longest_input, padding_tokenizer
from ..labels import LabelSurvey
from ..outputs import DomainOutputs, Logits, Outputs, main_logits
from ..page import Page
from ..structured import PartModel, StructuredTask
from .labels import Tags
from .scores import Tagged, marks_entities, score_tags
from .windows import WordEncoder

MOST_SHOWN_WORDS = 80


class Tagger(PartModel):
    own_architecture = Architecture("ForTokenClassification", "token-classification")

    def encoder(self, model: PreTrainedModel, args: MethodOptions, processor: Processor | None) -> Prepared:
        tokenizer = padding_tokenizer(model, processor, base_model_name(model))
        require(tokenizer.is_fast, "Tags need a tokenizer of the `tokenizers` library, which knows each token's word.")
        if getattr(tokenizer, "add_prefix_space", True) is False:  # or each word would lose its space
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer.name_or_path, add_prefix_space=True)
            tokenizer = padding_tokenizer(model, tokenizer, None)
        tokenizer.padding_side = "right"
        tokenizer.model_max_length = longest_input(model, tokenizer, args.max_length) or tokenizer.model_max_length
        longest = longest_input(model, tokenizer, args.max_length)
        require(not longest or longest >= 8, "Tags need a max_length of 8 or more.")
        step = math.gcd(LENGTH_STEP, longest or 0) if args.sort_by_length else None
        return Prepared(WordEncoder(tokenizer, longest, (), step), tokenizer)

    def as_served(self, model: PreTrainedModel, name: str, dataset: Rows) -> Prepared:
        return self.encoder(model, MethodOptions(), padding_tokenizer(model, None, name))


class TagPage(Page):
    def show(self, modality: Modality, row: Row, prediction: list[str] | None, outputs: Outputs) -> Row:
        """From shortly before the first wrong word: each word, with both tags where they differ."""
        true = [(outputs.classes or [])[tag] for tag in row["label"]]
        if prediction is None:
            return {"caption": " ".join(map("/".join, zip(row["words"][:MOST_SHOWN_WORDS], true, strict=False)))}
        tagged = zip(row["words"], prediction, true, strict=True)
        words: list[tuple[str, ...]] = [(word,) if own == real else (word, own, real) for word, own, real in tagged]
        start = max(0, next((place for place, each in enumerate(words) if each[1:]), 0) - 10)
        after = [("…",)] * (len(words) > start + MOST_SHOWN_WORDS)
        return {"words": [("…",)] * bool(start) + words[start : start + MOST_SHOWN_WORDS] + after}

    def caption(self, mistake: Mistake) -> dict[str, str]:
        return {"Words like this" if mistake.true else "Wrong words": f"{mistake.confidence:.0f}"}


class Tagging(StructuredTask):
    """A tag for each word, with cross-entropy over the words as the loss."""

    name = "token_classification"
    metrics = (ACCURACY, ENTITY_F1)
    labels = Tags()
    model = Tagger(modalities=(TEXTS,))
    page = TagPage("Texts with most wrong words", "Accuracy and the confusions count words.", "words")

    def metrics_for(self, classes: list[str]) -> tuple[Metric, ...]:
        return self.metrics if marks_entities(classes) else (ACCURACY,)

    def metric_for(self, survey: LabelSurvey) -> str:
        return self.metrics_for(list(survey.counts))[-1].name

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return logits.ndim == 3 and logits.shape[:2] == labels.shape

    def _word_logits(self, logits: Logits, rows: list[Row], encoder: Encoder) -> list[Tensor]:
        assert isinstance(encoder, WordEncoder)
        on_host = main_logits(logits).cpu()
        return [on_host[places] for places in encoder.first_tokens([row["words"] for row in rows])]

    def row_outputs(self, logits: Logits, labels: object, rows: Iterable[Row], encoder: Encoder | None) -> list[Tagged]:
        if not isinstance(encoder, WordEncoder) or logits is None:
            return []
        rows = list(rows)
        return [
            Tagged(own.argmax(dim=1).numpy().astype(np.int32), np.array(row["label"], dtype=np.int32))
            for own, row in zip(self._word_logits(logits, rows, encoder), rows, strict=True)
        ]

    def score(self, found: DomainOutputs, outputs: Outputs, details: Details) -> dict[str, float]:
        return score_tags(found, outputs.classes or [], details)

    def examples(self, found: DomainOutputs, outputs: Outputs) -> Row:
        """Lists of the tags' names, as `seqeval` takes them."""
        names = np.array(outputs.classes)
        return {
            "predictions": [names[each.predicted].tolist() for each in found.items],
            "references": [names[each.true].tolist() for each in found.items],
        }

    def predictions(self, logits: Logits, rows: Iterable[Row], outputs: Outputs, encoder: Encoder) -> list[Row]:
        described, rows = [], list(rows)
        for own, row in zip(self._word_logits(logits, rows, encoder), rows, strict=True):
            scores, tags = own[: 0 if row["words"] == [""] else None].softmax(dim=1).max(dim=1)
            names = outputs.names(own.shape[1])
            described.append({"prediction": [names[tag] for tag in tags.tolist()], "score": scores.tolist()})
        return described
