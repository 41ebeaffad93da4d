"""Using a saved model on any data, through the model's own processor, as `pipeline` would."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedModel

from ..common.names import find_name, match_name
from ..config import DGConfig
from ..data.boxes import with_classes
from ..data.columns import (
    class_names,
    has_arrays,
    is_multi_label,
    label_matrix,
    object_classes,
    read_domains,
    read_labels,
)
from ..data.images import to_rgb
from ..data.provenance import read_provenance, with_provenance
from ..data.raw import new_fingerprint
from ..errors import UsageError, first_few, not_finite_outputs, require
from ..evaluation.box_scores import LEAST_SCORE
from ..evaluation.metrics import Scores, require_finite
from ..inputs.arrays import ArrayPipeline
from ..inputs.raw_columns import modality_of
from ..models.channels import stored_array_format
from ..models.labels import gives_several_labels, label_names, stored_thresholds
from ..models.loading import is_detector, load_processor, load_trained
from ..models.processors import Processor, longest_input, padding_tokenizer
from ..trainer import DGTrainer


@dataclass
class SavedModel:
    model: PreTrainedModel
    processor: Processor
    modality: str
    max_length: int | None
    facts: Mapping[str, Any]
    """The data's provenance."""

    @classmethod
    def load(cls, name: str, dataset: datasets.Dataset) -> "SavedModel":
        require(
            modality_of(dataset) and {"image", "text", "array"} & set(dataset.column_names),
            "The data has no image or text column. Set image_column or text_column.",
        )
        modality = "detection" if is_detector(name) else str(modality_of(dataset))
        model = load_trained(name, modality).to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        takes_arrays = stored_array_format(model) is not None
        require(
            takes_arrays == has_arrays(dataset),
            f"The model {'takes' if takes_arrays else 'was not trained on'} arrays at their own scale. "
            + ("Set as_arrays." if takes_arrays else "Give ordinary images."),
        )
        processor = None if takes_arrays else load_processor(name, modality)
        tokenizer = padding_tokenizer(model, processor, name) if modality == "text" else None
        return cls(model, processor, modality, longest_input(model, tokenizer), read_provenance(dataset))

    @property
    def is_multi_label(self) -> bool:
        return gives_several_labels(self.model)

    def describe_output(self, logits: Tensor) -> dict[str, Any]:
        """One row's prediction and scores."""
        outputs = self.outputs
        if len(outputs) == 1 and not self.is_multi_label:
            return {"prediction": logits.item()}
        if self.model.config.problem_type == "regression":
            return {f"prediction_{name}": value for name, value in zip(outputs, logits.tolist(), strict=True)}
        scores = dict(
            zip(outputs, (logits.sigmoid() if self.is_multi_label else logits.softmax(dim=0)).tolist(), strict=True)
        )
        best = outputs[int(logits.argmax())]
        thresholds = stored_thresholds(self.model) or {}
        above = [name for name, score in scores.items() if score > thresholds.get(name, 0.5)]
        if thresholds and not self.is_multi_label:
            best = next(name for name in outputs if (name in thresholds) == bool(thresholds.keys() & set(above)))
        prediction = "|".join(above) if self.is_multi_label else best
        return {
            "prediction": prediction,
            "score": scores[best],
            **{f"score_{name}": score for name, score in scores.items()},
        }

    @cached_property
    def outputs(self) -> list[str]:
        names = label_names(self.model) or [str(index) for index in range(self.model.config.num_labels)]
        repeated = {name for name, count in Counter(names).items() if count > 1}  # ImageNet has two cranes
        return [f"{name} ({index})" if name in repeated else name for index, name in enumerate(names)]

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        if arrays := stored_array_format(self.model):
            pipeline = ArrayPipeline(arrays)
            try:
                pixels = np.stack([pipeline.example(row, None, self.facts)[0] for row in rows])
            except (OSError, ValueError) as error:
                raise UsageError(
                    f"An array does not suit the model: {error}. Give arrays like those it trained on."
                ) from error
            inputs = {"pixel_values": pipeline.normalize(torch.from_numpy(pixels))}
        elif self.modality != "text":
            inputs = self.processor([to_rgb(row["image"]) for row in rows], return_tensors="pt")
        else:
            texts = [row["text"] for row in rows]
            inputs = self.processor(
                texts, truncation=True, max_length=self.max_length, padding=True, return_tensors="pt"
            )
        return {**inputs, **({"labels": torch.tensor([row["label"] for row in rows])} if "label" in rows[0] else {})}

    def predict(self, rows: list[dict[str, Any]], numbers: list[int]) -> Iterator[dict[str, Any]]:
        with torch.inference_mode():
            outputs = self.model(**send_to_device(self.collate(rows), self.model.device))
        for number, logits in zip(numbers, outputs.logits, strict=True):
            if not logits.isfinite().all():
                raise not_finite_outputs(f"row {number}")
        if self.modality != "detection":
            yield from map(self.describe_output, outputs.logits)
            return
        sizes = [to_rgb(row["image"]).size[::-1] for row in rows]
        for found in self.processor.post_process_object_detection(outputs, LEAST_SCORE, sizes):
            corners, names = found["boxes"].cpu(), [self.outputs[each] for each in found["labels"].tolist()]
            boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1)
            yield {"prediction": {"bbox": boxes.tolist(), "category": names, "score": found["scores"].tolist()}}

    def with_own_labels(self, dataset: datasets.Dataset) -> datasets.Dataset:
        """The data with each class numbered as the model numbers the class of that name."""
        require(self.modality != "detection", "This command takes a classifier or a regression model, not a detector.")
        classes, labels, outputs = class_names(dataset), read_labels(dataset), self.outputs
        require(
            self.is_multi_label == is_multi_label(dataset),
            f"The model gives {'several labels' if self.is_multi_label else 'one label'} to a row, "
            "and the data does not. "
            f"{'Set' if self.is_multi_label else 'Leave out'} --task multi_label.",
        )
        require(labels is not None or self.is_multi_label, "The data has no single label per row. Set label_column.")
        require(
            (classes is None) == (len(outputs) == 1),
            f"The model has {len(outputs)} output(s), but the labels were read as "
            f"{'classes' if classes else 'real numbers'}. "
            "Set task, or give another model.",
        )
        if classes is None or (matrix := label_matrix(dataset)) is None:
            return dataset
        matches = {int(number): find_name(classes[number], outputs) for number in np.flatnonzero(matrix.any(axis=0))}
        strangers = [classes[number] for number, match in matches.items() if match is None]
        require(
            not strangers,
            f"The model has no class named {first_few(strangers)}. It knows {first_few(outputs, 20)}. Rename "
            "or remove those classes.",
        )
        numbering = np.array([outputs.index(str(matches[n])) if n in matches else -1 for n in range(len(classes))])
        values: Any = (
            numbering[labels] if labels is not None else np.zeros((len(dataset), len(outputs)), dtype=np.float32)
        )
        if self.is_multi_label:
            values[:, numbering[list(matches)]] = matrix[:, list(matches)]
        # From here on, the labels are ready for the model.
        dataset = with_provenance(dataset.remove_columns("label"), multi_label=False)
        return dataset.add_column("label", values.tolist(), new_fingerprint=new_fingerprint())


def only_domains(dataset: datasets.Dataset, names: Sequence[str] | None) -> datasets.Dataset:
    if not names:
        return dataset
    rows = read_domains(dataset, "domain").rows()
    wanted = {match_name(name, list(rows), "domain") for name in names}
    return dataset.select(np.sort(np.concatenate([rows[name] for name in wanted])), keep_in_memory=True)


def evaluate_model(
    saved: SavedModel,
    dataset: datasets.Dataset,
    batch_size: int,
    positive_class: str | None,
    worst_group_column: str | None = None,
) -> Scores:
    with tempfile.TemporaryDirectory() as scratch:
        args = DGConfig(scratch, per_device_eval_batch_size=batch_size, positive_class=positive_class)
        args.worst_group_column = worst_group_column
        if saved.modality == "detection":
            require(
                object_classes(dataset), "The model is a detector, and the data has no boxes. Set task to detection."
            )
            trainer = DGTrainer(saved.model, args, processing_class=saved.processor)
            return require_finite(trainer.score(with_classes(dataset, saved.outputs)))
        trainer = DGTrainer(saved.model, args, data_collator=saved.collate)
        return require_finite(trainer.score(saved.with_own_labels(dataset)))
