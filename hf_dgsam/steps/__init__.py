"""Step rules: at which weights gradients are taken, and how they combine."""

from .andmask import ANDMask
from .base import ERM, StepRule
from .dgsam import DGSAM
from .genie import GENIE
from .gga import GGA, GGAL
from .lookbehind import Lookbehind
from .sam import ASAM, DISAM, GAM, GSAM, SAGM, SAM
from .sdt import SDT

STEP_RULES: dict[str, type[StepRule]] = {
    rule.name: rule
    for rule in (ERM, SAM, DGSAM, SDT, ASAM, GSAM, SAGM, DISAM, GAM, ANDMask, GGA, GGAL, GENIE, Lookbehind)
}

__all__ = ["STEP_RULES", "StepRule"]
