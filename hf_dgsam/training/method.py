"""A method is a step rule, an objective and a kind of averaging. This puts them together, or says why not."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..callbacks import AVERAGING, AveragingCallback, GradientMaskingCallback
from ..callbacks.diagnostics import HeadGradientCallback
from ..callbacks.warm_start import WarmStartCallback
from ..common.options import MethodOptions
from ..engine.part import Part, Plan, build_part
from ..errors import require, unknown
from ..objectives import OBJECTIVES, Objective
from ..steps import STEP_RULES, StepRule

logger = logging.getLogger(__name__)


@dataclass
class Method:
    rule: StepRule
    objective: Objective
    averaging: AveragingCallback | None
    extras: list[Part]

    @property
    def parts(self) -> list[Part]:
        return [self.rule, self.objective, *self.extras, *([self.averaging] if self.averaging else [])]

    def callbacks(self) -> list[Any]:
        return [*self.parts[2:], *(callback for part in self.parts for callback in part.callbacks())]

    def describe(self) -> dict[str, Any]:
        """As the fields of a recipe."""
        return {
            "method": self.rule.title,
            "method_kwargs": self.rule.settings(),
            "objective": None if self.objective.is_plain else self.objective.title,
            "objective_kwargs": self.objective.settings(),
            "averaging": self.averaging.title if self.averaging else "none",
            "averaging_kwargs": self.averaging.settings() if self.averaging else {},
        }

    def check(self, plan: Plan, args: Any, user_callbacks: Sequence[Any]) -> None:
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
        if len(plan.domains) == 1:
            logger.warning("There is one source domain, %r, so %s has nothing to compare.", plan.domains[0], rule.title)


def build_method(options: MethodOptions, method: Any = None, objective: Any = None, averaging: Any = None) -> Method:
    """Parts that are given as objects take the place of those named in `options`."""
    chosen_rule = options.method if method is None else method
    rule_options: Any = options.method_kwargs
    if options.rho is not None and isinstance(chosen_rule, str) and chosen_rule in STEP_RULES:
        if "rho" in STEP_RULES[chosen_rule]().settings():
            require(
                (rule_options or {}).get("rho", options.rho) == options.rho,
                "rho and method_kwargs give different radii. Set only one of them.",
            )
            rule_options = {**(rule_options or {}), "rho": options.rho}
        elif method is None and not getattr(options, "_told_about_rho", False):
            options._told_about_rho = True  # type: ignore[attr-defined]
            logger.warning("%s has no radius, so rho has no effect.", chosen_rule)
    rule = _part("method", STEP_RULES, StepRule, chosen_rule, rule_options)
    require(
        options.rho is None or getattr(rule, "rho", options.rho) == options.rho,
        f"rho={options.rho} differs from that of the {rule.title} object. Set it on the object only.",
    )

    chosen_objective = options.objective if objective is None else objective
    chosen_averaging = averaging or options.averaging or rule.default_averaging
    extras: list[Part] = [WarmStartCallback(options.warm_start_steps)] if options.warm_start_steps else []
    extras += [HeadGradientCallback()] if options.log_head_gradients else []
    return Method(
        rule,
        _part("objective", OBJECTIVES, Objective, chosen_objective, options.objective_kwargs) or Objective(),
        _part("averaging", AVERAGING, AveragingCallback, chosen_averaging, options.averaging_kwargs),
        extras,
    )


def _part(kind: str, registry: dict[str, Any], base: type, chosen: Any, options: Any) -> Any:
    optional = kind != "method"
    if isinstance(chosen, base) or (optional and chosen in (None, "none")):
        require(not options, f"{kind}_kwargs is set, but {kind} is not the name of anything that takes it. Name one.")
        return chosen if isinstance(chosen, base) else None
    require(isinstance(chosen, str), f"{kind} must be a name or an instance of {base.__name__}, not {chosen!r}.")
    if chosen not in registry:
        raise unknown(kind, chosen, ["none"] * optional + list(registry))
    return build_part(kind, registry, chosen, options)
