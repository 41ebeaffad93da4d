"""Metrics of generated text."""

import re
from statistics import fmean

import numpy as np
from transformers import EvalPrediction, PreTrainedTokenizerBase


def generation_metrics(tokenizer: PreTrainedTokenizerBase, prediction: EvalPrediction) -> dict[str, float]:
    """`rouge_l` is the F1 of the longest common subsequence of lower-case words, with no stemming."""
    generated, expected = (
        tokenizer.batch_decode(
            [[token for token in row if token >= 0] for row in np.asarray(each).tolist()], skip_special_tokens=True
        )
        for each in (prediction.predictions, prediction.label_ids)
    )
    pairs = list(zip(generated, expected, strict=True))
    return {
        "exact_match": fmean(first.split() == second.split() for first, second in pairs),
        "rouge_l": fmean(_rouge_l(*(re.findall(r"\w+", text.lower()) for text in pair)) for pair in pairs),
    }


def _rouge_l(first: list[str], second: list[str]) -> float:
    lengths = [0] * (len(second) + 1)
    for word in first:
        above = list(lengths)
        for place, other in enumerate(second):
            lengths[place + 1] = above[place] + 1 if word == other else max(above[place + 1], lengths[place])
    return 2 * lengths[-1] / (len(first) + len(second)) if lengths[-1] else 0.0
