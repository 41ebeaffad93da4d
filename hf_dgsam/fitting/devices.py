"""What the machine can do: its precision, its pace, and what to change when a run is too much for it."""

import gc
import io
import math
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from transformers import TrainerCallback

from ..common.compat import cpu_has_bf16
from ..common.memory import as_out_of_memory, keeping_freed_memory
from ..common.printing import logging_to
from ..common.types import Fields
from ..errors import NonFiniteError
from ..trainer.base import DGTrainer
from ..trainer.runs.recipe import build_recipe, lora_config
from .problem import Problem

TIMING_SECONDS, MOST_TIMED_UPDATES, MOST_TIMED_ROWS = 0.5, 12, 512
WARMING_UPDATES = 2
"""They also set the kernels up, and get memory from the system."""
FIRST_CUDA_WITH_BF16 = (8, 0)

Value = TypeVar("Value")


class Pace(NamedTuple):
    """Seconds to set a run up, to make an update, to score a row, and of that, to read it."""

    start: float
    update: float
    row: float
    read: float


def accelerator(given: Fields) -> str | None:
    """Such as cuda or mps."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None or given.get("use_cpu") else device.type


def precision(given: Fields) -> Fields:
    if given.keys() & {"bf16", "fp16"}:
        return {}
    if (kind := accelerator(given)) == "cuda":
        return {"bf16" if torch.cuda.get_device_capability() >= FIRST_CUDA_WITH_BF16 else "fp16": True}
    return {"bf16": True} if kind is None and cpu_has_bf16() else {}


def with_batch_for(fields: Fields, sites: int) -> Fields:
    """A batch of the same size, however many sites train."""
    own = dict(fields)
    own["domains_per_step"] = drawn = min(sites, fields.get("domains_per_step", sites))
    own.setdefault("per_domain_batch_size", max(1, round(own.pop("per_device_train_batch_size", 16) / drawn)))
    return own


def with_fallbacks(work: Callable[[Fields], Value], fields: Fields) -> Value:
    """Repeat the work in smaller batches while it lacks memory, and in float32 if fp16 overflows. `fields` change."""
    while True:
        try:
            with as_out_of_memory():
                return work(fields)
        except torch.OutOfMemoryError:
            if not (changes := _halved(fields)):
                raise
        except NonFiniteError:
            if not (changes := {"fp16": False} if fields.get("fp16") else {}):
                raise
        fields |= changes
        gc.collect()


def _halved(fields: Fields) -> Fields:
    """An update keeps its rows, in more micro-batches. Empty if nothing can shrink."""
    scored = fields.get("per_device_eval_batch_size", 8)
    smaller = {"per_device_eval_batch_size": scored // 2} if scored > 1 else {}
    key = "per_domain_batch_size" if "per_domain_batch_size" in fields else "per_device_train_batch_size"
    fewest = 1 if key == "per_domain_batch_size" else fields.get("domains_per_step", 1)
    if fields.get(key, 1) <= fewest or fields[key] < scored:  # scoring gives way first, since it changes no result
        return smaller
    accumulated = 2 * fields.get("gradient_accumulation_steps", 1)
    return smaller | {key: math.ceil(fields[key] / 2), "gradient_accumulation_steps": accumulated}


def build_trainer(fields: Fields, problem: Problem, per_site: int = 2) -> DGTrainer:
    """On a few rows, to look at a model or to time it. It writes nothing."""
    with tempfile.TemporaryDirectory() as scratch, logging_to(io.StringIO()):
        own = {"dataset_name": "given", "output_dir": scratch, "disable_tqdm": True, "report_to": "none"}
        own |= {"save_strategy": "no", "eval_strategy": "no", "max_steps": 10**6, "method_start": 0}
        recipe = build_recipe(with_batch_for(fields, len(problem.order)) | own)
        rows = problem.dataset.select(problem.sample(0, per_site), keep_in_memory=True)
        model, adapter = recipe.options.model_name_or_path, lora_config(recipe.options)
        return DGTrainer(model, recipe.config, train_dataset=rows, eval_dataset=rows, peft_config=adapter)


class AfterEachUpdate(TrainerCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_step_end(self, *_: object, **__: object) -> None:
        self._call()


def time_training(fields: Fields, problem: Problem) -> Pace:
    """From the first updates of a run."""
    started, ends = time.monotonic(), list[float]()

    def note_the_time() -> None:
        ends.append(time.monotonic())
        timed = ends[WARMING_UPDATES - 1 :]
        if timed and (len(timed) > MOST_TIMED_UPDATES or timed[-1] - timed[0] > 3 * TIMING_SECONDS):
            raise TimeoutError

    quick = {"head_init": "random"} | ({"rho": 0.05} if fields.get("rho") == "auto" else {})
    trainer = build_trainer(fields | quick, problem, per_site=32)
    trainer.add_callback(AfterEachUpdate(note_the_time))
    with tempfile.TemporaryDirectory() as trainer.args.output_dir, logging_to(io.StringIO()), suppress(TimeoutError):
        trainer.train()
    update = float(np.median(np.diff(ends[WARMING_UPDATES - 1 :])))
    return Pace(ends[0] - started, max(update, 1e-4), *time_scoring(trainer, problem))


def time_scoring(trainer: DGTrainer, problem: Problem) -> tuple[float, float]:
    """Seconds to score a row, past the cache, and to read one. Batches are added until they take a while."""
    count, rows = trainer.args.per_device_eval_batch_size, problem.shuffled(MOST_TIMED_ROWS)
    if trainer.args.sort_by_length:  # a few rows at random would be padded far more than a whole site's
        lengths = trainer.reader_for(problem.dataset).lengths(np.array(rows))
        rows = [rows[place] for place in abs(lengths - lengths.mean()).argsort(kind="stable")]

    def seconds_for(count: int) -> float:
        """The first try also gets its memory from the system. `timeit` keeps the garbage collector out."""
        part = {"timed": problem.dataset.select(rows[:count], keep_in_memory=True)}
        return min(timeit.repeat(lambda: list(evaluator.run(part)), repeat=2, number=1))

    with trainer.evaluator(cached=False) as evaluator, keeping_freed_memory(), logging_to(io.StringIO()):
        while (seconds := seconds_for(count)) < TIMING_SECONDS / 4 and count < len(rows):
            count *= 4
    reader, read = trainer.reader_for(problem.dataset), rows[:32]
    return seconds / len(rows[:count]), timeit.timeit(lambda: reader.read(read), number=1) / len(read)
