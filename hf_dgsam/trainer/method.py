"""A method is a step rule, an objective and a kind of averaging. This combines them, and checks that they fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from transformers import TrainerCallback, TrainingArguments

from ..callbacks import AveragingCallback, GradientMaskingCallback
from ..callbacks.head_gradients import HeadGradientCallback
from ..callbacks.interpolation import InterpolationCallback
from ..callbacks.warm_start import WarmStartCallback
from ..common.options import MethodOptions
from ..common.types import Fields
from ..engine.part import Part, Plan
from ..errors import require
from ..objectives import Objective
from ..registry import GivenParts, build_parts
from ..steps import ERM, StepRule


@dataclass
class Method:
    rule: StepRule
    objective: Objective
    averaging: AveragingCallback | None
    extras: list[Part]
    interpolation: InterpolationCallback | None
    radius_is_auto: bool
    as_built: list[object] = field(default_factory=list)

    @property
    def parts(self) -> list[Part]:
        return [self.rule, self.objective, *self.extras, *filter(None, (self.averaging, self.interpolation))]

    def callbacks(self) -> list[TrainerCallback]:
        return [*self.parts[2:], *(callback for part in self.parts for callback in part.callbacks())]

    def describe(self) -> Fields:
        """The parts' names and settings, as the fields of a recipe."""
        return {
            "method": self.rule.title,
            "method_kwargs": self.rule.settings() | ({"rho": "auto"} if self.radius_is_auto else {}),
            "objective": None if self.objective.is_plain else self.objective.title,
            "objective_kwargs": self.objective.settings(),
            "averaging": self.averaging.title if self.averaging else "none",
            "averaging_kwargs": self.averaging.settings() if self.averaging else {},
        }

    def check(self, plan: Plan, args: TrainingArguments, user_callbacks: Sequence[Part]) -> None:
        rule, objective = self.rule, self.objective
        pair = f"{rule.title} cannot be combined with {objective.title}"
        require(
            not (rule.one_domain_at_a_time and objective.compares_domains),
            f"{pair}: it trains one domain per update, and the objective compares several. Change one of them.",
        )
        require(
            {"joint": True, "separate": objective.separable, "sequential": objective.has_domain_loss}[rule.asks_for],
            f"{pair}: it needs each domain's loss by itself, and the objective exists only for all domains together. "
            "Use the objective with erm or sam.",
        )
        own = self.callbacks()
        masks = any(isinstance(callback, GradientMaskingCallback) for callback in own)
        require(
            masks or not any(isinstance(callback, GradientMaskingCallback) for callback in user_callbacks),
            'GradientMaskingCallback needs a gradient that only method="sdt" with masking supplies.',
        )
        for part in (rule, objective, *own, *user_callbacks):
            if isinstance(part, Part):
                part.check(plan)
        if self.averaging:
            self.averaging.check_arguments(args)


def build_method(
    options: MethodOptions, given: GivenParts, user_callbacks: Sequence[Part], earlier: Method | None
) -> Method:
    """The method that the settings describe. If that is the `earlier` one, its objects are kept."""
    averagers = [each for each in user_callbacks if isinstance(each, AveragingCallback)]
    require(
        len(averagers) + ((given.averaging or options.averaging) is not None) <= 1,
        "Averaging is set twice. Give it in one place: as `averaging`, or as a callback.",
    )
    given = given._replace(averaging=averagers[0]) if averagers else given
    extras: list[Part] = [WarmStartCallback(options.warm_start_steps)] if options.warm_start_steps else []
    extras += [HeadGradientCallback()] if options.log_head_gradients else []
    rule, objective, averaging = build_parts(options, given)
    interpolation = None if options.interpolate is None else InterpolationCallback(options.interpolate)
    method = Method(rule, objective, averaging, extras, interpolation, options.rho == "auto" and hasattr(rule, "rho"))
    if options.trainable == "none":  # no update is made, so no method has a part in the result
        method = Method(ERM(), Objective(), None, [], None, False)
    method.as_built = [given, method.radius_is_auto, *((part.title, part.settings()) for part in method.parts)]
    return earlier if earlier is not None and earlier.as_built == method.as_built else method
