"""Objectives: how batches become a loss."""

from .base import Objective
from .coral import CORAL
from .groupdro import GroupDRO
from .miro import MIRO
from .mixup import Mixup
from .penalties import IRM, VREx
from .rsc import RSC
from .sagnet import SagNet

OBJECTIVES: dict[str, type[Objective]] = {
    objective.name: objective for objective in (CORAL, Mixup, VREx, GroupDRO, IRM, RSC, MIRO, SagNet)
}

__all__ = ["OBJECTIVES", "Objective"]
