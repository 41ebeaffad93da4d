"""Planning for the machine and the time limit: which models, in what precision, and on how many rows."""

import io
import logging
from dataclasses import replace

import torch

from ...common.formatting import duration
from ...common.recipe_files import Fields
from ...errors import require
from ...evaluation import site_statistics
from ...inputs.prepare import base_weights_of
from ...metrics.table import BALANCED_ACCURACY, MACRO_F1
from ...training import profile
from ..run.recipe import build_recipe, override
from .clock import Clock
from .ladder import Candidate, Ladder
from .machine import Backbone, Costs, bf16_is_faster, build_trainer
from .problem import ENOUGH_ROWS, FEWEST_ROWS, USEFUL_ROWS, VALIDATION_FRACTION, Fold, Problem
from .runs import FAILURES, logging_to, needs_validation
from .state import State
from .timed import TimedRuns

logger = logging.getLogger(__name__)

PROBES_SHARE, PROBES_SHARE_BESIDE_TRAINING = 0.6, 0.3
"""Of the time for comparing, the most that the probes may take."""
SMALL_SHARE = 0.1
"""The most that they may take for rows beyond those that are enough."""
MOST_DOMAINS_PER_STEP = 6
TIMED_ROWS = 512
SMALL_PROBE_SIZE = 112
"""Patches of 14 and of 16 pixels both divide it."""
VALIDATION_PASSES = 3
"""A run with averaging scores its live weights, calibrates, and scores the result."""
TOO_LITTLE_TIME = "There is too little time for this model."


class Planner:
    def __init__(self, problem: Problem, ladder: Ladder, flags: Fields, state: State, clock: Clock) -> None:
        """`flags` are the user's fields for every candidate."""
        self.problem, self.ladder, self.state, self.clock = problem, ladder, state, clock
        self._flags = flags
        self.costs = Costs(problem.outputs)
        self.timed = TimedRuns(problem, state, clock, self.completed)
        self.small: Candidate | None = None
        """The model that is trained all the way through."""
        self.not_tried: dict[str, str] = {}
        self.digests: dict[str, str] = {}
        """Of each model's weights, which a folder's name does not fix."""

    def completed(self, candidate: Candidate) -> Candidate:
        """With what follows from the data and the machine, and with the user's fields."""
        problem, on_gpu = self.problem, uses_gpu(self._flags)
        fields: Fields = {"per_device_eval_batch_size": 64 if on_gpu else 16 if candidate.is_timed else 8}
        fields |= problem.fields | ({"positive_class": problem.positive_class} if problem.positive_class else {})
        if not self._flags.keys() & {"bf16", "fp16"}:
            fields |= {"fp16": True} if on_gpu else {"bf16": True} if self.state.bf16 and not candidate.is_timed else {}
        counts_classes_alike = problem.metric in (BALANCED_ACCURACY.name, MACRO_F1.name)
        if problem.task.has_one_class_per_row and (
            counts_classes_alike or (problem.needs_threshold and candidate.is_timed)
        ):
            fields["class_balanced"] = True
        if len(problem.order) > MOST_DOMAINS_PER_STEP and not candidate.is_probe:
            fields["domains_per_step"] = MOST_DOMAINS_PER_STEP // 2
        return replace(candidate, fields=override(fields | candidate.fields, self._flags))

    def probes_of(self, model: str) -> list[Candidate]:
        probes = self.ladder.probes_of(model)
        return [self.completed(replace(each, fields=self._view_of_probes() | each.fields)) for each in probes]

    def _view_of_probes(self) -> Fields:
        """The small model's turns, flips and crop. On a CPU, the default models see small images at half their size."""
        suited = self.state.suited
        view: Fields = {key: suited[key] for key in ("random_turns", "random_flip", "center_crop") if key in suited}
        if (self.problem.side or 0) >= 1.5 * SMALL_PROBE_SIZE:
            view.pop("center_crop", None)  # here it may only make up for the small model's few pixels
        elif "image_size" in suited and "model_name_or_path" in self.ladder.training and not uses_gpu(self._flags):
            view["image_size"] = SMALL_PROBE_SIZE
        return view

    def check_candidates(self) -> None:
        """So that a bad value stops the fit before it starts."""
        ladder, candidates = self.ladder, []
        require(
            self.problem.has_probes or ladder.training,
            "This data has no probes. Give a ladder with a `training` recipe for it, or use the default one.",
        )
        if ladder.models:
            probes = ladder.probes_of(ladder.models[0])
            tuned = ladder.tuning_from(probes[0], blocks=10**6)
            candidates += [*probes, *tuned, *(ladder.finishing_of(tuned[0]) if tuned else [])]
        if ladder.training:
            small = ladder.training_of(ladder.small_models[0])
            candidates += [small, *ladder.variations_of(small)]
        with logging_to(io.StringIO()):
            for each in candidates:
                build_recipe(self.completed(each).fields | {"dataset_name": "given"})

    def backbone(self, model: str) -> Backbone:
        return Backbone(lambda: build_trainer(self.probes_of(model)[0].fields, self.problem), self.problem.dataset)

    # Forecasts

    def samples(self, candidate: Candidate, fold: Fold) -> tuple[int, int]:
        """Of each domain, the rows that train and that are scored in a compared run."""
        state, largest = self.state, self.problem.largest
        if not candidate.is_timed:
            return state.rows, state.rows
        return largest if fold else min(largest, round(state.scored / VALIDATION_FRACTION)), state.scored

    def seconds(self, candidate: Candidate, rows: int, folds: list[Fold]) -> float:
        if not candidate.is_timed:
            return sum(self.costs.run(candidate, *self.problem.shape(rows, fold)) for fold in folds)
        pace = self.timed.paces[candidate.name]
        training = pace.start + pace.update * candidate.fields["max_steps"]
        return sum(
            training + self.timed.scoring(candidate, self.problem.rows(self.state.scored, e or None)) for e in folds
        )

    def row_seconds(self, candidate: Candidate) -> float:
        """To score a row. Candidates of one model and size get the same figure."""
        if candidate.is_timed and ("image_size" in candidate.fields or candidate.model not in self.costs.speeds):
            return self.timed.paces[candidate.name].row
        return self.costs.extraction(candidate.model, 1)

    def final_scoring(self, candidate: Candidate) -> float:
        """Of the held-out rows, of a sample of the sources, and of any rows that validate the small model."""
        problem, rows = self.problem, float(self.problem.held_out_rows)
        if not candidate.is_probe:  # whose features are in the cache
            rows += min(profile.MOST_ROWS, problem.rows(problem.largest))
        if not candidate.is_timed:
            return rows * self.row_seconds(candidate)
        if needs_validation(candidate) or (problem.can_validate and not problem.chooses_by_leaving_out):
            rows += VALIDATION_PASSES * VALIDATION_FRACTION * problem.rows(problem.largest)
        if self.timed.has_batchnorm:
            adapted = min(problem.held_out_rows, site_statistics.MOST_ROWS * len(problem.held_out))
            rows += profile.ROWS_RUN_FOR_BATCHNORM + problem.held_out_rows + site_statistics.PASSES * adapted
        return rows * self.timed.paces[candidate.name].row

    # The plan

    def plan(self) -> None:
        """A fit that continues keeps its plan. A longer limit adds models, and rows unless that would waste tuning."""
        state, clock = self.state, self.clock
        self._plan_the_small_model()
        self.problem = replace(self.problem, most_folds=state.folds)
        scoring = self.final_scoring(self.small) if self.small else 0
        share = PROBES_SHARE_BESIDE_TRAINING if self.small else PROBES_SHARE
        self._time_the_models(share * (clock.left - state.final_seconds - scoring))
        models, room = list(self.costs.speeds), share * (clock.left - state.final_seconds - scoring)
        require(models or self.small, f"No model could be used. {' '.join(dict.fromkeys(self.not_tried.values()))}")
        if models and (clock.limit > state.planned_for or not set(state.models) & set(models)):
            useful = max(state.rows, self.problem.size_with(USEFUL_ROWS))
            while models[1:] and models[-1] not in state.models and not self._is_affordable(models, useful, room):
                models.pop()
            if self.small and self._held_out(models[0]) > max(clock.left, 2 * scoring):
                models = []
            elif not state.has_tuned:
                state.rows = max(state.rows, self._sample_size(models, room))
            state.models = models
        state.planned_for = max(state.planned_for, clock.limit)
        state.models = [model for model in self.costs.speeds if model in state.models]
        for model in self.costs.speeds.keys() - state.models:
            self.not_tried[self.ladder.label(model)] = TOO_LITTLE_TIME
        if (least := min([*map(self._held_out, state.models), *([scoring] if self.small else [])])) > clock.left:
            logger.warning(
                "Scoring the held-out rows takes about %s, so the limit will be passed. "
                "max_held_out_rows scores fewer.",
                duration(least),
            )

    def _plan_the_small_model(self) -> None:
        for model in self.ladder.small_models:
            try:
                self._download(model)
                self.small = self.timed.prepare(self.ladder.training_of(model), self._may_use_bf16)
            except FAILURES as error:
                self._skip(model, error)
                continue
            if self.clock.limit > self.state.planned_for or not self.state.scored:
                self.timed.plan(self.small, len(self.ladder.variations_of(self.small)))
            return

    @property
    def _may_use_bf16(self) -> bool:
        return not (uses_gpu(self._flags) or self._flags.keys() & {"bf16", "fp16"})

    def _skip(self, model: str, error: Exception) -> None:
        label = self.ladder.label(model)
        if label not in self.not_tried:
            logger.warning("Skipping %s. %s", model, error)
        self.not_tried[label] = f"It was skipped. {str(error).replace(model, label)}"

    def _time_the_models(self, room: float) -> None:
        problem, speeds = self.problem, self.costs.speeds
        rows, may_halve = problem.shuffled(TIMED_ROWS), self._may_use_bf16 and not self.state.planned_for
        for model in self.ladder.models if problem.has_probes else ():
            label = self.ladder.label(model)
            # The next model is taken to cost at least as much as those before it.
            is_hopeless = speeds and 2 * self._comparing(list(speeds), problem.size_with(USEFUL_ROWS)) > room
            if is_hopeless and model not in self.state.models:
                self.not_tried[label] = TOO_LITTLE_TIME
                continue
            self.clock.show(f"timing {label}")
            try:
                self._download(model)
                backbone = self.backbone(model)
                speeds[model] = backbone.time(rows, self.state.bf16)
            except FAILURES as error:
                self._skip(model, error)
                continue
            everything = problem.rows(problem.largest) + problem.held_out_rows
            if may_halve and sum(self.costs.extraction(each, everything) for each in speeds) > room:
                may_halve, self.state.bf16 = False, bf16_is_faster()
                factor = backbone.time(rows, bf16=True).forward / speeds[model].forward if self.state.bf16 else 1
                speeds |= {name: replace(each, forward=factor * each.forward) for name, each in speeds.items()}

    def _download(self, model: str) -> None:
        if model not in self.digests:
            with self.clock.downloading():
                self.digests[model] = base_weights_of(model, self.problem.dataset)

    def _held_out(self, model: str) -> float:
        return self.costs.extraction(model, self.problem.held_out_rows)

    def _is_affordable(self, models: list[str], rows: int, room: float) -> bool:
        return self._comparing(models, rows) <= room and self._held_out(models[-1]) <= self.clock.left - room

    def _comparing(self, models: list[str], rows: int) -> float:
        folds = [*self.problem.choosing_folds, ()]
        extraction = sum(self.costs.extraction(model, self.problem.rows(rows)) for model in models)
        return extraction + sum(self.seconds(probe, rows, folds) for model in models for probe in self.probes_of(model))

    def _sample_size(self, models: list[str], room: float) -> int:
        problem, clock, fewest = self.problem, self.clock, self.problem.size_with(FEWEST_ROWS)

        def largest_within(seconds: float) -> int:
            return max([fewest, *(size for size in problem.sample_sizes if self._comparing(models, size) <= seconds)])

        if (least := clock.spent + self._comparing(models, fewest)) > clock.limit:
            require(
                least < 2 * clock.limit + 60,
                f"The cheapest model takes about {duration(least)} here. Raise time_limit, or give a smaller model.",
            )
            logger.warning("The cheapest model takes about %s here, so the limit will be passed.", duration(least))
        enough, largest = problem.size_with(ENOUGH_ROWS), problem.largest
        enough = largest if problem.rows(largest) <= 2 * problem.rows(enough) else enough
        # Each run has a fixed cost, which is wasted on a handful of rows.
        cheap = problem.size_within(
            SMALL_SHARE / 2 * clock.left / sum(self.costs.extraction(each, 1) for each in models)
        )
        least_useful = min(cheap, problem.size_with(USEFUL_ROWS))
        return max(least_useful, largest_within(min(room, SMALL_SHARE * clock.left)), min(enough, largest_within(room)))


def uses_gpu(fields: Fields) -> bool:
    return torch.cuda.is_available() and not fields.get("use_cpu")
