"""Step rules: at which weights gradients are taken, and how they combine."""

from .andmask import ANDMask
from .asam import ASAM
from .base import StepRule
from .dgsam import DGSAM
from .disam import DISAM
from .erm import ERM
from .gam import GAM
from .gsam import GSAM
from .sagm import SAGM
from .sam import SAM
from .sdt import SDT

STEP_RULES: dict[str, type[StepRule]] = {
    rule.name: rule for rule in (ERM, SAM, DGSAM, SDT, ASAM, GSAM, SAGM, DISAM, GAM, ANDMask)
}

__all__ = ["STEP_RULES", "StepRule"]
