"""From the names in the settings to a step rule, an objective and a kind of averaging."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from .callbacks import AVERAGING, AveragingCallback
from .common.options import MethodOptions
from .engine.part import Part, build_part
from .errors import UsageError, require, require_known
from .objectives import OBJECTIVES, Objective
from .steps import STEP_RULES, StepRule

REGISTRIES: dict[str, Mapping[str, type[Part]]] = {
    "method": STEP_RULES,
    "objective": OBJECTIVES,
    "averaging": AVERAGING,
}


class GivenParts(NamedTuple):
    """Objects, or names, that take the place of those in the settings."""

    rule: StepRule | str | None = None
    objective: Objective | str | None = None
    averaging: AveragingCallback | str | None = None


def options_of(kind: str, name: object) -> dict[str, object]:
    """The types of a registered part's options, by name. Empty for any other name."""
    part = REGISTRIES[kind].get(str(name))
    return {} if part is None else {key: each.annotation for key, each in inspect.signature(part).parameters.items()}


def has_radius(name: str) -> bool:
    return "rho" in options_of("method", name)


def build_parts(options: MethodOptions, given: GivenParts) -> tuple[StepRule, Objective, AveragingCallback | None]:
    chosen_rule = options.method if given.rule is None else given.rule
    rule_options: Any = options.method_kwargs or {}
    two_radii = "rho and method_kwargs give different radii. Set only one of them."
    if options.rho == "auto":
        require("rho" not in rule_options, two_radii)
    elif options.rho is not None and isinstance(chosen_rule, str) and has_radius(chosen_rule):
        require(rule_options.get("rho", options.rho) == options.rho, two_radii)
        rule_options = {**rule_options, "rho": options.rho}
    rule = _part("method", StepRule, chosen_rule, rule_options)
    require(
        options.rho in (None, "auto") or getattr(rule, "rho", options.rho) == options.rho,
        f"rho={options.rho} differs from that of the {rule.title} object. Set it on the object only.",
    )
    chosen_objective = options.objective if given.objective is None else given.objective
    chosen_averaging = given.averaging or options.averaging or rule.default_averaging
    objective = _part("objective", Objective, chosen_objective, options.objective_kwargs) or Objective()
    return rule, objective, _part("averaging", AveragingCallback, chosen_averaging, options.averaging_kwargs)


def _part(kind: str, base: type[Part], chosen: object, options: Any) -> Any:
    optional, registry = kind != "method", REGISTRIES[kind]
    if isinstance(chosen, base) or (optional and chosen in (None, "none")):
        require(not options, f"{kind}_kwargs is set, but {kind} is not the name of anything that takes it. Name one.")
        return chosen if isinstance(chosen, base) else None
    if not isinstance(chosen, str):
        raise UsageError(f"{kind} must be a name or an instance of {base.__name__}, not {chosen!r}.")
    require_known(kind, chosen, ["none", *registry] if optional else registry)
    return build_part(kind, registry, chosen, options)
