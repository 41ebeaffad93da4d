"""Generated text."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import regex
import torch
from torch import Tensor
from transformers import EvalPrediction, PreTrainedTokenizerBase

from ..common.types import Row
from ..metrics.table import EXACT_MATCH, ROUGE_L
from ..modalities.base import Encoder
from .base import Task
from .outputs import DomainOutputs, Outputs

SPACELESS = "".join(rf"\p{{scx={name}}}" for name in ("Han", "Hira", "Kana", "Thai", "Lao", "Khmr", "Mymr", "Tibt"))
WORD = regex.compile(rf"(?=[\w&&[{SPACELESS}]])\X|[\w--[{SPACELESS}]]+", regex.V1)
"""In a script without spaces, each character counts as a word, together with its marks."""


@dataclass(frozen=True)
class Generation(Task):
    """Tokens that a model generates, against those of a target text."""

    name = "generation"
    metrics = (EXACT_MATCH, ROUGE_L)

    tokenizer: PreTrainedTokenizerBase

    def _texts(self, tokens: object) -> list[str]:
        rows = [[token for token in row if token >= 0] for row in torch.as_tensor(tokens).tolist()]
        texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [unicodedata.normalize("NFC", each) for each in texts]

    def compute_metrics(self, prediction: EvalPrediction) -> dict[str, float]:
        """In the form that `Trainer.predict` needs too. Words are compared in lower case, with no stemming."""
        pairs = self.row_outputs(prediction.predictions, prediction.label_ids, (), None)
        return {
            "exact_match": fmean(first.split() == second.split() for first, second in pairs),
            "rouge_l": fmean(_rouge_l(*(WORD.findall(text.lower()) for text in pair)) for pair in pairs),
        }

    def suits(self, logits: Tensor, labels: Tensor) -> bool:
        return False

    def row_outputs(
        self, logits: object, labels: object, rows: Iterable[Row], encoder: Encoder | None
    ) -> list[tuple[str, str]]:
        return [] if logits is None else list(zip(self._texts(logits), self._texts(labels), strict=True))

    def examples(self, found: DomainOutputs, outputs: Outputs) -> Row:
        return dict(zip(("predictions", "references"), map(list, zip(*found.items, strict=True)), strict=True))


def _rouge_l(first: list[str], second: list[str]) -> float:
    lengths = [0] * (len(second) + 1)
    for word in first:
        above = list(lengths)
        for place, other in enumerate(second):
            lengths[place + 1] = above[place] + 1 if word == other else max(above[place + 1], lengths[place])
    return 2 * lengths[-1] / (len(first) + len(second)) if lengths[-1] else 0.0
