"""Planning for the machine and the time limit: which models, in what precision, and on how many rows."""

import io
import logging
import tempfile
from dataclasses import replace

import numpy as np
import torch

from ...common.formatting import duration
from ...common.recipe_files import Fields
from ...errors import require
from ...inputs.prepare import base_weights_of
from ...metrics.table import BALANCED_ACCURACY, MACRO_F1
from ...trainer import DGTrainer
from ..run.recipe import build_recipe, lora_config, override
from .clock import Clock
from .ladder import Candidate, Ladder
from .machine import Backbone, Costs, bf16_is_faster
from .problem import Fold, Problem
from .runs import FAILURES, logging_to
from .state import State

logger = logging.getLogger(__name__)

COMPARING_SHARE = 0.6
"""Of the time, the most that comparing the probes may take."""
SMALL_SHARE = 0.1
"""The most that it may take for rows beyond those that are enough."""
FEWEST_ROWS, USEFUL_ROWS, ENOUGH_ROWS = (24, 2), (150, 20), (1500, 40)
"""Each in all, and for each class."""
MOST_DOMAINS_PER_STEP = 6
TIMED_ROWS = 512


class Planner:
    def __init__(self, problem: Problem, ladder: Ladder, flags: Fields, state: State, clock: Clock) -> None:
        """`flags` are the user's fields for every candidate."""
        self.problem, self.ladder, self.state, self.clock = problem, ladder, state, clock
        self._flags = flags
        self.costs = Costs(problem.outputs)
        self.not_tried: dict[str, str] = {}
        self.digests: dict[str, str] = {}
        """Of each model's weights, which a folder's name does not fix."""

    def completed(self, candidate: Candidate) -> Candidate:
        """With what follows from the data and the machine, and with the user's fields."""
        problem, on_gpu = self.problem, uses_gpu(self._flags)
        fields: Fields = {"per_device_eval_batch_size": 64 if on_gpu else 8}
        if not self._flags.keys() & {"bf16", "fp16"}:
            fields |= {"fp16": True} if on_gpu else {"bf16": True} if self.state.bf16 else {}
        if problem.task.has_one_class_per_row and problem.metric in (BALANCED_ACCURACY.name, MACRO_F1.name):
            fields["class_balanced"] = True
        if len(problem.order) > MOST_DOMAINS_PER_STEP and not candidate.is_probe:
            fields["domains_per_step"] = MOST_DOMAINS_PER_STEP // 2
        return replace(candidate, fields=override(fields | candidate.fields, self._flags))

    def probes_of(self, model: str) -> list[Candidate]:
        return list(map(self.completed, self.ladder.probes_of(model)))

    def check_candidates(self) -> None:
        """So that a bad value stops the fit before it starts."""
        probes = self.ladder.probes_of(self.ladder.models[0])
        tuned = self.ladder.tuning_from(probes[0], blocks=10**6)
        with logging_to(io.StringIO()):
            for each in (*probes, *tuned, *(self.ladder.finishing_of(tuned[0]) if tuned else [])):
                build_recipe(self.completed(each).fields | {"dataset_name": "given"})

    def backbone(self, model: str) -> Backbone:
        def build() -> DGTrainer:
            with tempfile.TemporaryDirectory() as scratch, logging_to(io.StringIO()):
                own = {"dataset_name": "given", "output_dir": scratch, "disable_tqdm": True, "report_to": "none"}
                recipe = build_recipe(self.probes_of(model)[0].fields | own)
                rows = self.problem.dataset.select(self.problem.sample(0, 2), keep_in_memory=True)
                return DGTrainer(
                    model, recipe.config, train_dataset=rows, eval_dataset=rows, peft_config=lora_config(recipe.options)
                )

        return Backbone(build, self.problem.dataset)

    def seconds(self, candidate: Candidate, rows: int, folds: list[Fold]) -> float:
        return sum(self.costs.run(candidate, *self.problem.shape(rows, fold)) for fold in folds)

    def plan(self) -> None:
        """A fit that continues keeps its plan. A longer limit adds models, and rows unless that would waste tuning."""
        state, clock = self.state, self.clock
        self._time_the_models()
        models = list(self.costs.speeds)
        if clock.limit > state.planned_for or not set(state.models) & set(models):
            useful, room = max(state.rows, self._size_with(USEFUL_ROWS)), COMPARING_SHARE * clock.left
            while models[1:] and models[-1] not in state.models and self._comparing(models, useful) > room:
                models.pop()
            state.rows = state.rows if state.has_tuned else max(state.rows, self._sample_size(models, room))
            state.models, state.planned_for = models, clock.limit
        state.models = [model for model in self.costs.speeds if model in state.models]
        for model in self.costs.speeds.keys() - state.models:
            self.not_tried[self.ladder.label(model)] = "There is too little time for this model."

    def _time_the_models(self) -> None:
        problem, speeds = self.problem, self.costs.speeds
        everything = problem.sample(0, problem.largest)
        rows = np.random.default_rng(0).permutation(everything)[:TIMED_ROWS].tolist()
        may_halve = not (self.state.planned_for or uses_gpu(self._flags) or self._flags.keys() & {"bf16", "fp16"})
        for model in self.ladder.models:
            label = self.ladder.label(model)
            is_hopeless = speeds and 2 * self._comparing(list(speeds), self._size_with(USEFUL_ROWS)) > self.clock.left
            if is_hopeless and model not in self.state.models:
                self.not_tried[label] = "There is too little time for this model."
                continue
            self.clock.show(f"timing {label}")
            try:
                self._download(model)
                backbone = self.backbone(model)
                speeds[model] = backbone.time(rows, self.state.bf16)
            except FAILURES as error:
                self.not_tried[label] = f"It was skipped. {str(error).replace(model, label)}"
                logger.warning("Skipping %s. %s", model, error)
                continue
            needed = sum(self.costs.extraction(each, len(everything)) for each in speeds)
            if may_halve and needed > COMPARING_SHARE * self.clock.limit:
                may_halve, self.state.bf16 = False, bf16_is_faster()
                factor = backbone.time(rows, bf16=True).forward / speeds[model].forward if self.state.bf16 else 1
                speeds |= {name: replace(each, forward=factor * each.forward) for name, each in speeds.items()}
        require(speeds, f"No model could be used. {' '.join(dict.fromkeys(self.not_tried.values()))}")

    def _download(self, model: str) -> None:
        with self.clock.paused():
            self.digests[model] = base_weights_of(model, self.problem.dataset)

    def _comparing(self, models: list[str], rows: int) -> float:
        folds = [*self.problem.choosing_folds, ()]
        extraction = sum(self.costs.extraction(model, self.problem.rows(rows)) for model in models)
        return extraction + sum(self.seconds(probe, rows, folds) for model in models for probe in self.probes_of(model))

    def _sizes(self) -> list[int]:
        """Few and fixed, so that fits of the same data share their runs' features."""
        grid = (round(2 ** (half / 2)) for half in range(4, 64))
        return [*(size for size in grid if size < self.problem.largest), self.problem.largest]

    def _size_with(self, wanted: tuple[int, int]) -> int:
        rows = max(wanted[0], wanted[1] * self.problem.outputs)
        return next((size for size in self._sizes() if self.problem.rows(size) >= rows), self.problem.largest)

    @property
    def fewest(self) -> int:
        return self._size_with(FEWEST_ROWS)

    def _sample_size(self, models: list[str], room: float) -> int:
        def largest_within(seconds: float) -> int:
            return max([self.fewest, *(size for size in self._sizes() if self._comparing(models, size) <= seconds)])

        if (least := self.clock.spent + self._comparing(models, self.fewest)) > self.clock.limit:
            require(
                least < 2 * self.clock.limit + 60,
                f"The cheapest model takes about {duration(least)} here. Raise time_limit, or give a smaller model.",
            )
            logger.warning("The cheapest model takes about %s here, so the limit will be passed.", duration(least))
        enough, largest = self._size_with(ENOUGH_ROWS), self.problem.largest
        enough = largest if self.problem.rows(largest) <= 2 * self.problem.rows(enough) else enough
        return max(largest_within(SMALL_SHARE * self.clock.left), min(enough, largest_within(room)))


def uses_gpu(fields: Fields) -> bool:
    return torch.cuda.is_available() and not fields.get("use_cpu")
