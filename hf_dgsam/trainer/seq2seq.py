"""`Seq2SeqDGTrainer` and its settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerBase,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)
from transformers.trainer_utils import PredictionOutput

from ..common.types import Fields
from ..config import DGConfig
from ..data.tables.rows import Rows, RowsByDomain
from ..engine.evaluation.loop import Prediction
from ..errors import require
from ..modalities.base import Collator
from ..models.loading import load_processor, load_whole
from ..models.processors import Processor
from ..tasks.base import Task
from ..tasks.generation import Generation
from .base import DGTrainer


@dataclass(repr=False)
class Seq2SeqDGConfig(DGConfig, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments`, plus all that `DGConfig` adds.

    Example:
        ```python
        args = Seq2SeqDGConfig(output_dir="summaries", method="sdt", generation_max_length=64)
        ```
    """


class Seq2SeqDGTrainer(DGTrainer, Seq2SeqTrainer):
    """A `DGTrainer` for tokenized rows with `input_ids` and `labels`, which can generate when it evaluates.

    With `predict_with_generate`, `compute_metrics` gets each domain's generated tokens. Without one of yours, the
    metrics are `exact_match` and `rouge_l`. With a tokenizer, the default collator pads the labels too.

    Example:
        ```python
        args = Seq2SeqDGConfig(output_dir="summaries", predict_with_generate=True)
        trainer = Seq2SeqDGTrainer("google-t5/t5-small", args, train_dataset=tokenized)
        ```
    """

    def __init__(
        self,
        model: nn.Module | str | Path | None = None,
        args: Seq2SeqDGConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: RowsByDomain | None = None,
        processing_class: Processor | None = None,
        *stock_arguments: object,
        **keywords: Any,
    ) -> None:
        args = Seq2SeqDGConfig() if args is None else args
        require(isinstance(args, Seq2SeqDGConfig), "args must be a Seq2SeqDGConfig.")
        if isinstance(model, str | Path):
            processing_class = processing_class or load_processor(model, AutoTokenizer)
            model = load_whole(str(model), AutoModelForSeq2SeqLM)
        has_tokenizer = isinstance(processing_class, PreTrainedTokenizerBase)
        if data_collator is None and has_tokenizer:
            # A model that is not given the labels cannot make its decoder's inputs from them.
            withholds_labels = args.label_smoothing_factor or keywords.get("compute_loss_func")
            data_collator = DataCollatorForSeq2Seq(processing_class, model if withholds_labels else None)
        self._generation_options: Fields = {}
        self._generation = Generation(processing_class) if args.predict_with_generate and has_tokenizer else None
        if self._generation and not stock_arguments and not keywords.get("compute_metrics"):
            keywords["compute_metrics"] = self._generation.compute_metrics
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, *stock_arguments, **keywords
        )

    def _declared_task(self) -> Task:
        return self._generation or super()._declared_task()

    def evaluate(
        self,
        eval_dataset: RowsByDomain | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation_options: object,
    ) -> dict[str, float]:
        """As in `DGTrainer`. Further arguments go to `generate`."""
        with self._generating_with(generation_options):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Rows,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **generation_options: object,
    ) -> PredictionOutput:
        with self._generating_with(generation_options):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    @contextmanager
    def _generating_with(self, options: dict[str, object]) -> Iterator[None]:
        self._generation_options = options
        try:
            yield
        finally:
            self._generation_options = {}

    def prediction_step(self, *args: Any, **kwargs: Any) -> Prediction:
        configured = {"max_length": self.args.generation_max_length, "num_beams": self.args.generation_num_beams}
        if "max_new_tokens" in self._generation_options:
            del configured["max_length"]
        return super().prediction_step(*args, **configured | self._generation_options | kwargs)
