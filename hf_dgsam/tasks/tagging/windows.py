"""Words as a model's input. A text that is too long for the model is read in windows that overlap."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from transformers import BatchEncoding, DataCollatorForTokenClassification

from ...common.options import MethodOptions
from ...common.types import Inputs, Row
from ...modalities.base import Collator, StoredBatch
from ...modalities.text import TextEncoder
from ..labels import NO_OUTPUT

CONTEXT_SHARE = 1 / 8
"""Of a window, what each end shares with its neighbour without being tagged there."""


class Window(NamedTuple):
    words: list[str]
    start: int
    """Its first word's place in the text."""
    tagged: range
    """The places of the words that get their tag from it."""


@dataclass(frozen=True)
class WordEncoder(TextEncoder):
    """A word's tag belongs to its first token."""

    columns: ClassVar[tuple[str, ...]] = ("words",)
    settings: ClassVar[tuple[str, ...]] = ("max_length", "sort_by_length")

    def _tokenized(self, texts: list[list[str]], **options: object) -> BatchEncoding:
        return self.tokenizer(texts, is_split_into_words=True, **options)

    def remarks_on(self, row: Callable[[], Row]) -> dict[str, bool]:
        """Windows cover a text of any length."""
        return {"blank": not "".join(row()["words"]).strip()}

    def windows(self, words: list[str]) -> list[Window]:
        owners = self._tokenized([words], add_special_tokens=False, verbose=False).word_ids(0)
        sizes = np.bincount(np.array(owners, dtype=int), minlength=len(words))
        # A word of characters that the tokenizer drops would have no token to hold its tag.
        words = [word if size else self.tokenizer.unk_token or "?" for word, size in zip(words, sizes, strict=True)]
        ends = np.concatenate([[0], sizes.clip(min=1).cumsum()])
        room = self.max_length - self.tokenizer.num_special_tokens_to_add() if self.max_length else int(ends[-1])
        context, windows, done = int(CONTEXT_SHARE * room), [], 0
        while done < len(words):
            start = int(np.searchsorted(ends, ends[done] - context))
            stop = max(done + 1, int(np.searchsorted(ends, ends[start] + room, "right")) - 1)
            last = stop if stop == len(words) else int(np.searchsorted(ends, ends[stop] - context, "right")) - 1
            windows.append(Window(words[start:stop], start, range(done, done := max(done + 1, last))))
        return windows

    def _encoded(self, windows: list[Window]) -> tuple[BatchEncoding, list[list[int]]]:
        """The tokens, and in each window the place of each tagged word's first token."""
        encoded = self._tokenized([each.words for each in windows], truncation=True, max_length=self.max_length)
        places = []
        for number, window in enumerate(windows):
            firsts = {word: place for place, word in reversed(list(enumerate(encoded.word_ids(number))))}
            places.append([firsts[word - window.start] for word in window.tagged])
        return encoded, places

    def encode(self, batch: StoredBatch, collator: Collator | None, arguments: Sequence[str]) -> Inputs:
        """A training row gives one of its windows, at random. Any other row gives them all."""
        windows: list[Window] = []
        rows: list[Row] = []
        for stored, row, rng in zip(batch.stored, batch.passed_on, batch.generators(), strict=True):
            own = self.windows(stored["words"])
            if rng is not None:
                own = [own[rng.integers(len(own))]]
            windows, rows = [*windows, *own], [*rows, *[row] * len(own)]
        encoded, places = self._encoded(windows)
        examples = []
        for number, (window, row) in enumerate(zip(windows, rows, strict=True)):
            examples.append({key: encoded[key][number] for key in set(encoded) & set(arguments)})
            if "label" in row:
                labels = np.full(len(encoded["input_ids"][number]), NO_OUTPUT)
                labels[places[number]] = row["label"][window.tagged.start : window.tagged.stop]
                examples[-1]["labels"] = labels.tolist()
        return (collator or self.default_collator())(examples)

    def first_tokens(self, texts: list[list[str]]) -> Iterator[tuple[list[int], list[int]]]:
        """For each text of a batch: where its words' logits are, as windows and places in them."""
        count = 0
        for words in texts:
            places = self._encoded(self.windows(words))[1]
            yield [count + n for n, own in enumerate(places) for _ in own], [place for own in places for place in own]
            count += len(places)

    def lengths(self, stored: list[Row]) -> list[int]:
        return list(map(len, self._tokenized([row["words"] for row in stored], verbose=False)["input_ids"]))

    def default_collator(self) -> Collator:
        return DataCollatorForTokenClassification(self.tokenizer, pad_to_multiple_of=self.length_step)

    def idle_settings(self) -> dict[str, str]:
        return {"pooling": "each word has a tag of its own"}

    def notices(self, args: MethodOptions) -> Iterator[str]:
        yield from ()
