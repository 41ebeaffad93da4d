"""The small model that every fit trains all the way through. Its runs are as long as the time allows."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from ...common.recipe_files import Fields
from ...data.site_spread import measure_spread
from ...evaluation import site_statistics
from ...models.last_stage import is_timm_resnet
from ...results.estimate import FEWEST_TELLING_UPDATES
from ...training import profile
from .clock import Clock
from .ladder import Candidate
from .machine import Backbone, Pace, bf16_is_faster, build_trainer, time_training
from .problem import USEFUL_ROWS, Problem
from .runs import rows_per_update, with_batch_for
from .state import State
from .views import PASSES, choose_view

FINAL_SHARE = 0.7
"""Of the time, what is kept for the final training, unless that needs less."""
FEWEST_UPDATES, FAIR_UPDATES, AMPLE_UPDATES = 3, 300, 2000
"""Of any run; of a run that shows what a recipe is worth; and of a final run before its images grow."""
SHORT_TRIALS_SHARE, AMPLE_TRIALS_SHARE = 0.65, 0.45
"""Of the time for comparing: the most for one recipe's runs of a fair length, and for all recipes' longer ones."""
SCORING_SHARE = 0.2
"""Of a compared run's time."""
VIEWS_SHARE, VIEW_ROWS = 0.07, (200, 1500)
SIZE_STEP, SMALLEST_SIZE_SHARE = 32, 2 / 7
"""A model that is made for 224 pixels works at 64."""
LARGEST_SMALL_SIZE = 96
"""Up to here, a ResNet's last stage sees at most 3 × 3 places."""
WORTHWHILE_PACE = 0.9
CHEAP_UPDATE_SHARE = 5e-4
"""Of the limit. Below it, a second timing takes about 1% of the time."""
COMPILING_PAYS_FROM = 1800
"""Seconds of final training. Compiling takes about a minute for each run."""


class TimedRuns:
    def __init__(
        self, problem: Problem, state: State, clock: Clock, completed: Callable[[Candidate], Candidate]
    ) -> None:
        self._problem, self._state, self._clock, self._completed = problem, state, clock, completed
        self.paces: dict[str, Pace] = {}
        self._longest: dict[str, int] = {}

    @property
    def has_batchnorm(self) -> bool:
        """If so, its runs also score their left-out sites after `adapt` without labels."""
        return self._state.has_batchnorm

    def scoring(self, candidate: Candidate, rows: float) -> float:
        """Seconds for a compared run to score so many rows."""
        both_ways = profile.MOST_ROWS + profile.ROWS_RUN_FOR_BATCHNORM + (2 + site_statistics.PASSES) * rows
        return self.paces[candidate.name].row * (both_ways if self.has_batchnorm else rows)

    def prepare(self, candidate: Candidate, may_use_bf16: bool) -> Candidate:
        """The candidate with the view, the size and the settings that suit the data and the machine, and timed."""
        state = self._state
        if state.planned_for < self._clock.limit or not state.suited:
            state.suited = {}
            self._suit(candidate, may_use_bf16)
        else:
            self.time(self._suited(candidate))
        return self._suited(candidate)

    def _suited(self, candidate: Candidate) -> Candidate:
        return self._completed(replace(candidate, fields=candidate.fields | self._state.suited))

    def _suit(self, candidate: Candidate, may_use_bf16: bool) -> None:
        suited, sizes = self._state.suited, self._sizes_and_view(candidate)
        suited |= {"image_size": sizes[0]} if sizes else {}
        suited |= {"bf16": True} if may_use_bf16 and bf16_is_faster() else {}
        self.time(self._suited(candidate))
        # Matrix products are faster in bf16 here, which not every architecture is.
        if "bf16" in suited and self.paces[candidate.name].update < CHEAP_UPDATE_SHARE * self._clock.limit:
            self._keep_if_faster(candidate, {"bf16": False})
        now = self._suited(candidate)
        wanted = self.paces[now.name].update * min(AMPLE_UPDATES, self.most_updates(now))
        affordable = [size for size in sizes[1:] if wanted * (size / sizes[0]) ** 2 < FINAL_SHARE * self._clock.left]
        if affordable:
            suited["image_size"] = affordable[-1]
            if affordable[-1] > LARGEST_SMALL_SIZE:
                suited.pop("drop_last_stage", None)
            self.time(self._suited(candidate))

    def _sizes_and_view(self, candidate: Candidate) -> list[int]:
        """The sizes of image that suit the model and the data, from the smallest. The view goes into the state."""
        problem, clock, fields = self._problem, self._clock, self._completed(candidate).fields
        if problem.side is None:
            return []
        trainer = build_trainer(fields | {"image_size": None} if "image_size" in candidate.fields else fields, problem)
        largest = trainer.setup.image_size
        self._state.has_batchnorm = bool(trainer.setup.runner.live_batchnorm)
        if not (largest and _is_convolutional(trainer.model)):
            return []
        smallest = min(largest, SIZE_STEP * max(1, round(SMALLEST_SIZE_SHARE * largest / SIZE_STEP)))
        smallest = candidate.fields.get("image_size", smallest)
        suited, spread = self._state.suited, measure_spread(problem.sources)
        suited |= spread.augmentation() if spread else {}
        self._state.spread = spread.describe() if spread else ""
        if problem.task.row_losses and problem.rows(problem.largest) >= VIEW_ROWS[0]:
            clock.show("choosing the crop and the augmentation")
            # Where sites differ in size, no crop suits them all.
            suited |= self._view(fields, smallest, problem.modality.has_pictures and "zoom_strength" not in suited)
            suited |= {"random_rotation": True} if spread and spread.strength and suited.get("random_turns") else {}
        if problem.task.row_losses and smallest <= LARGEST_SMALL_SIZE and is_timm_resnet(trainer.model):
            suited["drop_last_stage"] = True
        side = problem.side * suited.get("center_crop", 1)
        return [smallest, *range(smallest + SIZE_STEP, round(min(largest, side)) + 1, SIZE_STEP)]

    def _view(self, fields: Fields, size: int, crops: bool) -> Fields:
        problem, whole = self._problem, {"image_size": 2 * size, "center_crop": None, "per_device_eval_batch_size": 32}
        backbone = Backbone(lambda: build_trainer(fields | whole, problem), problem.dataset)
        speed = backbone.time(problem.shuffled(32))  # of four times the pixels
        affordable = VIEWS_SHARE * self._clock.left / (speed.read + PASSES * speed.forward / 4)
        features_of, labels = backbone.viewer(problem.balanced(round(min(max(affordable, VIEW_ROWS[0]), VIEW_ROWS[1]))))
        return choose_view(features_of, labels, problem.task, backbone.outputs, size, crops)

    def _keep_if_faster(self, candidate: Candidate, settings: Fields) -> None:
        now = self._suited(candidate)
        pace = time_training(self._for_timing(now) | settings, self._problem)
        if pace.update < WORTHWHILE_PACE * self.paces[now.name].update:
            self.paces[now.name] = pace
            self._state.suited |= settings

    def time(self, candidate: Candidate) -> None:
        self._clock.show(f"timing {candidate.name}")
        pace = time_training(self._for_timing(candidate), self._problem)
        if candidate.parent and (late := candidate.fields.get("method_start")):
            pace = replace(pace, update=late * self.paces[candidate.parent].update + (1 - late) * pace.update)
        self.paces[candidate.name] = pace
        self._note_length(candidate)

    def learn(self, candidate: Candidate, update: float, most_per_row: float) -> None:
        """From a real run. Scoring is taken to differ from its timing as the updates did."""
        pace = self.paces[candidate.name]
        self.paces[candidate.name] = Pace(pace.start, update, min(pace.row * update / pace.update, most_per_row))

    def _for_timing(self, candidate: Candidate) -> Fields:
        fields = with_batch_for(candidate.fields, len(self._problem.order))
        fields |= {"max_steps": 10**6, "method_start": 0, "head_init": "random"}
        return fields | ({"rho": 0.05} if fields.get("rho") == "auto" else {})

    def compiled_if_faster(self, candidate: Candidate) -> Candidate:
        """For the final training."""
        pace = self.paces[candidate.name]
        seconds = min(self._clock.left, pace.update * self.most_updates(candidate))
        if seconds < COMPILING_PAYS_FROM or "torch_compile" in candidate.fields:
            return candidate
        self._clock.show(f"compiling {candidate.name}")
        compiled = replace(candidate, fields=candidate.fields | {"torch_compile": True})
        try:
            own = time_training(self._for_timing(compiled), self._problem)
        except RuntimeError:  # such as on a machine without a compiler
            return candidate
        if own.update > WORTHWHILE_PACE * pace.update:
            return candidate
        self.paces[candidate.name] = replace(own, row=pace.row)
        return compiled

    # The length of runs

    def most_updates(self, candidate: Candidate) -> int:
        """The recipe's own length, beyond which more is not expected to help."""
        return self._longest[candidate.name]

    def _note_length(self, candidate: Candidate) -> None:
        problem, fields = self._problem, candidate.fields
        epoch = problem.rows(problem.largest) / rows_per_update(fields, len(problem.order))
        by_epochs = max(FAIR_UPDATES // 3, math.ceil(fields.get("num_train_epochs", 3) * epoch))
        self._longest[candidate.name] = fields.get("max_steps") or by_epochs

    def updates_within(self, candidate: Candidate, seconds: float) -> int:
        pace = self.paces[candidate.name]
        return min(self.most_updates(candidate), max(FEWEST_UPDATES, int((seconds - pace.start) / pace.update)))

    def plan(self, candidate: Candidate, variations: int) -> None:
        """Keep time for the final training, and divide the rest. Runs of a fair length come before more of them."""
        problem, state, pace = self._problem, self._state, self.paces[candidate.name]
        usable = max(0.0, self._clock.left - pace.row * problem.held_out_rows)
        state.final_seconds = min(FINAL_SHARE * usable, pace.start + pace.update * self.most_updates(candidate))
        comparing = usable - state.final_seconds
        fair = (pace.start + pace.update * min(FAIR_UPDATES, self.most_updates(candidate))) / (1 - SCORING_SHARE)
        ample = AMPLE_TRIALS_SHARE * comparing / (1 + variations)
        state.folds = max(problem.fewest_folds, min(len(problem.folds), int(ample / fair)))
        runs = state.folds if problem.chooses_by_leaving_out else 2 * len(problem.order) - 1
        seconds = max(ample / runs, min(fair, SHORT_TRIALS_SHARE * comparing / runs))
        per_row = self.scoring(candidate, 1) - self.scoring(candidate, 0)
        state.scored = problem.size_within(SCORING_SHARE * seconds * runs / per_row)
        state.scored = max(state.scored, min(problem.largest, site_statistics.FEWEST_ROWS * self.has_batchnorm))
        state.trial_seconds = seconds - self.scoring(candidate, problem.rows(state.scored) / runs)
        lengths = [self.updates_within(candidate, each) for each in (state.final_seconds, state.trial_seconds)]
        state.is_brief = lengths[0] < min(FEWEST_TELLING_UPDATES, self.most_updates(candidate))
        state.updates, state.growth = {}, 1.0 if state.is_brief else max(1.0, lengths[0] / lengths[1])

    def trial(self, candidate: Candidate) -> Candidate:
        """As it is compared. Every recipe gets the same time."""
        updates = self.updates_within(candidate, self._state.trial_seconds)
        if candidate.fields.get("head_init") == "probe":  # whose features are in the cache
            rows = self._state.rows or self._problem.size_with(USEFUL_ROWS)
            candidate = replace(candidate, fields={"probe_rows_per_domain": rows} | candidate.fields)
        return of_length(candidate, self._state.updates.setdefault(candidate.name, updates))


def of_length(candidate: Candidate, updates: int) -> Candidate:
    fields = {key: value for key, value in candidate.fields.items() if key != "num_train_epochs"}
    if fields.get("freeze_batchnorm") is False:
        fields["batchnorm_batches"] = min(max(10, updates // 20), 100)
    return replace(candidate, fields=fields | {"max_steps": updates})


def _is_convolutional(model: nn.Module) -> bool:
    """Such a model works on smaller images than it was made for. A ViT has one convolution, and does not."""
    return sum(isinstance(module, nn.Conv2d) for module in model.modules()) > 2
