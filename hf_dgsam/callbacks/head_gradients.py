"""What SDT does with the domains' gradients in the final linear layer: masking, and two diagnostics."""

from functools import partial

import torch
from torch import Tensor, nn

from ..engine.part import Plan
from ..engine.passes import Passes
from ..errors import require
from .base import DGCallback

OTHER_DOMAINS_GRADIENT = "other_domains_head_gradient"
PREFIX = "head_gradient/"


class GradientMaskingCallback(DGCallback):
    """SDT's masking: head weights on whose gradient the domains disagree may only move toward zero.

    `method="sdt"` adds it, and supplies the other domains' gradient. It takes no arguments.

    Attributes:
        run: What the `DGTrainer` shares with it during training, and otherwise None.

    Example:
        ```python
        args = DGConfig(output_dir="run", method="sdt", method_kwargs={"masking": True})
        ```
    """

    def __init__(self) -> None:
        self._before_step: list[tuple[nn.Parameter, Tensor, Tensor]] = []

    def check(self, plan: Plan) -> None:
        plan.model.require_own_head("SDT's masking", 'set method_kwargs={"masking": false}')

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        engine = self.engine
        self._before_step = []
        if len(engine.domains) == 1 or not self.rule_is_active:
            return
        require(OTHER_DOMAINS_GRADIENT in engine.averages, 'GradientMaskingCallback needs method="sdt" with masking.')
        head = engine.runner.head_parameters
        for parameter, others in zip(head, engine.averages[OTHER_DOMAINS_GRADIENT], strict=True):
            gradient, weight = parameter.grad, parameter.detach()
            if gradient is None:
                continue
            # By signs, since the product of two tiny gradients can round to zero.
            spurious = gradient.sign() * others.sign() <= 0
            # What is not finite stays so, and the optimizer then skips the update.
            gradient.copy_(torch.where(spurious, weight.sign() * gradient.abs(), gradient))
            self._before_step.append((parameter, weight.clone(), spurious))
        masks = torch.cat([spurious.flatten() for _, _, spurious in self._before_step])
        engine.if_finite(partial(engine.log, "masked_fraction", masks.float().mean()))

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        # Momentum or a long step could still grow a weight, or carry it past zero.
        for parameter, previous, spurious in self._before_step:
            weight = parameter.detach()
            weight.copy_(torch.where(spurious, weight.clamp(previous.clamp(max=0), previous.clamp(min=0)), weight))


class HeadGradientCallback(DGCallback):
    """Logs the variance and inner products of the domains' gradients in the final linear layer (SDT, section 4.3)."""

    def check(self, plan: Plan) -> None:
        plan.model.require_own_head("log_head_gradients", "turn it off")

    def before_passes(self, passes: Passes) -> None:
        for domain in (*passes.domains, *passes.other_domains):
            passes.average(f"{PREFIX}{domain}", passes.head_gradient(domain))

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        per_domain = [tensors for key, tensors in self.engine.averages.items() if key.startswith(PREFIX)]
        gradients = torch.stack([torch.cat([tensor.flatten() for tensor in tensors]) for tensors in per_domain])
        products = gradients @ gradients.T
        values = {
            "variance": gradients.var(dim=0, correction=0).sum(),
            "inner_product": products.sum() - products.trace(),
        }
        for name, value in values.items():
            self.engine.if_finite(partial(self.engine.log, f"head_gradient_{name}", value))
