"""Step rules: at which weights gradients are taken, and how they combine."""

from .andmask import ANDMask
from .asam import ASAM
from .base import StepRule
from .dgsam import DGSAM
from .disam import DISAM
from .erm import ERM
from .gam import GAM
from .genie import GENIE
from .gga import GGA, GGAL
from .gsam import GSAM
from .lookbehind import Lookbehind
from .sagm import SAGM
from .sam import SAM
from .sdt import SDT

STEP_RULES: dict[str, type[StepRule]] = {
    rule.name: rule
    for rule in (ERM, SAM, DGSAM, SDT, ASAM, GSAM, SAGM, DISAM, GAM, ANDMask, GGA, GGAL, GENIE, Lookbehind)
}

__all__ = ["STEP_RULES", "StepRule"]
