"""Timing this machine, and what follows for the length of a run."""

import io
import math
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import datasets
import numpy as np
import torch
from torch import Tensor
from transformers import TrainerCallback

from ...common.allocator import keeping_freed_memory
from ...common.memory import as_out_of_memory
from ...common.recipe_files import Fields
from ...inputs.collate import RowReader
from ...inputs.loaders import chunks, to_device
from ...models.batchnorm import evaluation_mode
from ...registry import has_radius
from ...trainer import DGTrainer
from ...training.features import FeatureCache, cache_name, extract_features
from ..run.recipe import build_recipe, lora_config
from .clock import OutOfTime
from .ladder import Candidate
from .problem import Problem
from .runs import logging_to
from .views import FeaturesOf, View

TIMING_SECONDS, MOST_TIMED_BATCHES, MOST_TIMED_UPDATES = 0.6, 8, 12
WARMING_UPDATES = 2
"""They also set the kernels up, and get memory from the system."""
BF16_GAIN = 1.4
RUN_SECONDS = 0.4
UPDATE_SECONDS = 0.01
SOLVER_SECONDS = 5e-10
"""For each row, feature and output, in one iteration of a probe."""
SOLVER_ITERATIONS = {"search": 900, "fixed": 150}
SOLVER_OVERHEAD_ROWS = 150

Result = TypeVar("Result")


@dataclass(frozen=True)
class Speed:
    """Seconds to load a model, to read a row, and to run a row through it; and the model's shape."""

    load: float
    read: float
    forward: float
    features: int
    blocks: int


@dataclass(frozen=True)
class Pace:
    """Seconds for a run without its updates and its scoring, for an update, and to score a row."""

    start: float
    update: float
    row: float


def build_trainer(fields: Fields, problem: Problem, per_domain: int = 2) -> DGTrainer:
    """On a few rows, to look at a model or to time it. It writes nothing."""
    with tempfile.TemporaryDirectory() as scratch, logging_to(io.StringIO()):
        own = {"dataset_name": "given", "output_dir": scratch, "disable_tqdm": True, "report_to": "none"}
        recipe = build_recipe(fields | own | {"save_strategy": "no", "eval_strategy": "no"})
        rows = problem.dataset.select(problem.sample(0, per_domain), keep_in_memory=True)
        peft_config = lora_config(recipe.options)
        return DGTrainer(
            recipe.options.model_name_or_path,
            recipe.config,
            train_dataset=rows,
            eval_dataset=rows,
            peft_config=peft_config,
        )


class _Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.monotonic())
        timed = self.ends[WARMING_UPDATES - 1 :]
        if timed and (len(timed) > MOST_TIMED_UPDATES or timed[-1] - timed[0] > 3 * TIMING_SECONDS):
            raise OutOfTime


def time_training(fields: Fields, problem: Problem) -> Pace:
    """From the first updates of a run."""
    started, watch = time.monotonic(), _Stopwatch()
    trainer = build_trainer(fields, problem, per_domain=32)
    trainer.add_callback(watch)
    with tempfile.TemporaryDirectory() as trainer.args.output_dir, logging_to(io.StringIO()):
        with suppress(OutOfTime):
            trainer.train()
        update = float(np.median(np.diff(watch.ends[WARMING_UPDATES - 1 :])))
        # About an update's time, and as one domain, so that the batches are full.
        count = min(2 * trainer.setup.rows_per_update * math.ceil(TIMING_SECONDS / max(update, 0.05)), 512)
        scoring, rows = time.monotonic(), problem.dataset.select(problem.shuffled(count), keep_in_memory=True)
        with trainer.evaluator() as evaluator, keeping_freed_memory():
            list(evaluator.run({"timed": rows}))
    return Pace(watch.ends[0] - started, max(update, 1e-4), max((time.monotonic() - scoring) / len(rows), 1e-6))


class Backbone:
    """A loaded model, which fills the feature cache that its probes will read."""

    def __init__(self, build: Callable[[], DGTrainer], dataset: datasets.Dataset) -> None:
        started = time.monotonic()
        self._trainer, self._dataset = build(), dataset
        self._runner, self._pipeline = self._trainer.setup.runner, self._trainer.preparation
        self._task = self._trainer.setup.task
        self._cache = FeatureCache(cache_name(self._runner, self._pipeline, self._trainer.args.mixed_precision))
        self._load = time.monotonic() - started

    def _in_memory(self, work: Callable[[], Result]) -> Result:
        """With ever smaller batches, until they fit."""
        while (args := self._trainer.args).per_device_eval_batch_size > 1:
            with suppress(torch.OutOfMemoryError), as_out_of_memory():
                return work()
            args.per_device_eval_batch_size //= 2
        return work()

    def extract(self, rows: list[int]) -> None:
        self._in_memory(lambda: self._extract(rows))

    def time(self, rows: list[int], bf16: bool = False) -> Speed:
        """On batches of these rows, past the cache."""
        return self._in_memory(lambda: self._time(rows, bf16))

    @property
    def outputs(self) -> int:
        return self._runner.head.out_features

    def viewer(self, rows: list[int]) -> tuple[FeaturesOf, Tensor]:
        """What gives these images' features under a view, and their labels."""
        args, runner, reader = self._trainer.args, self._runner, self._trainer.reader_for(self._dataset)
        batches = [reader.read(batch) for batch in chunks(rows, args.per_device_eval_batch_size)]

        def features_of(view: View) -> Tensor:
            seen: list[Tensor] = []
            hook = runner.head.register_forward_pre_hook(lambda _, given: seen.append(given[0].float().cpu()))
            with hook, torch.no_grad(), evaluation_mode(runner.model), keeping_freed_memory():
                for batch in batches:
                    inputs = self._pipeline.finish(to_device(batch, args))
                    runner.forward(runner.model, inputs | {"pixel_values": view(inputs["pixel_values"])})
            return torch.cat(seen)

        return features_of, torch.cat([batch[runner.label_key] for batch in batches]).float()

    def _extract(self, rows: list[int]) -> None:
        reader = RowReader(self._dataset.select(rows, keep_in_memory=True), self._pipeline)
        with self._trainer.accelerator.autocast(), keeping_freed_memory():
            extract_features(self._runner, self._task, reader, self._trainer.args, self._cache)

    def _time(self, rows: list[int], bf16: bool) -> Speed:
        args, runner = self._trainer.args, self._runner
        size = (reader := self._trainer.reader_for(self._dataset)).scored_at_once(args.per_device_eval_batch_size)
        autocast = torch.autocast("cpu", torch.bfloat16) if bf16 else self._trainer.accelerator.autocast()

        def run(batch: list[int]) -> tuple[float, float]:
            started = time.monotonic()
            inputs, read = reader.read(batch), time.monotonic()
            runner.forward(runner.model, self._pipeline.finish(to_device(inputs, args))).loss.item()
            return read - started, time.monotonic() - read

        reading = running = count = 0.0
        with torch.no_grad(), evaluation_mode(runner.model), autocast, keeping_freed_memory():
            run(rows[: 1 if args.device.type == "cpu" else size])  # the first pass also sets the kernels up
            batches = chunks(reader.by_length(np.array(rows)) if args.sort_by_length else rows, size)
            # From the middle, where sorted rows have their usual length.
            for batch in batches[len(batches) // 2 * args.sort_by_length :][:MOST_TIMED_BATCHES]:
                read, ran = run(batch)
                reading, running, count = reading + read, running + ran, count + len(batch)
                if running > TIMING_SECONDS:
                    break
        return Speed(self._load, reading / count, running / count, runner.head.in_features, len(runner.stack.blocks))


def bf16_is_faster() -> bool:
    """On this CPU. Without instructions for it, it is several times slower."""

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(512, 512, dtype=dtype)
        return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=7))

    return BF16_GAIN * seconds(torch.bfloat16) < seconds(torch.float32)


@dataclass
class Costs:
    """Seconds that work should take. Each run that ends corrects the forecast for the next ones of its kind."""

    outputs: int
    speeds: dict[str, Speed] = field(default_factory=dict)
    _corrections: dict[object, float] = field(default_factory=dict)

    def extraction(self, model: str, rows: int) -> float:
        return rows * (self.speeds[model].read + self.speeds[model].forward)

    def run(self, candidate: Candidate, trained: int, scored: int, domains: int) -> float:
        """With the features in the cache."""
        correction = next((self._corrections[key] for key in _kinds(candidate) if key in self._corrections), 1.0)
        return correction * self._forecast(candidate, trained, scored, domains)

    def learn(self, candidate: Candidate, trained: int, scored: int, domains: int, seconds: float) -> None:
        ratio = seconds / self._forecast(candidate, trained, scored, domains)
        for key in _kinds(candidate):
            self._corrections[key] = (ratio + self._corrections.get(key, ratio)) / 2

    def _forecast(self, candidate: Candidate, trained: int, scored: int, domains: int) -> float:
        speed, fields = self.speeds[candidate.model], candidate.fields
        iterations = SOLVER_ITERATIONS["fixed" if "probe_penalty" in fields else "search"]
        solving = iterations * SOLVER_SECONDS * (trained + SOLVER_OVERHEAD_ROWS) * speed.features * (self.outputs + 4)
        probe = RUN_SECONDS + 1.5 * speed.load + (trained + scored) * speed.read + solving
        if candidate.is_probe:
            return probe
        kind, _, count = fields["trainable"].partition(":")
        share = {"last": int(count or 0) / max(1, speed.blocks), "head": 0.0}.get(kind, 1.0)
        # In forward passes: the frozen blocks once, and the others with a backward pass that costs two.
        passes = 1 - share + 3 * share * (1.5 if has_radius(fields["method"]) else 1)
        rows = min(domains, fields.get("domains_per_step", domains)) * fields.get("per_domain_batch_size", 16)
        updates = fields.get("max_steps") or fields.get("num_train_epochs", 3) * trained / rows
        rows *= fields.get("gradient_accumulation_steps", 1)
        return (
            probe + updates * (UPDATE_SECONDS + rows * (speed.read + passes * speed.forward)) + scored * speed.forward
        )


def _kinds(candidate: Candidate) -> list[object]:
    """From the narrowest."""
    return [candidate.name, (candidate.model, candidate.is_probe), candidate.is_probe]
