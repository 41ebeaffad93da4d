from typing import ClassVar

import torch
from torch import Tensor

from ..engine.batches import Batches
from ..engine.part import Part, Plan
from ..errors import require


class Objective(Part):
    """Turns batches into a loss. By itself it is the model's own loss, with every domain weighted alike.

    A subclass writes `domain_loss` if its loss is a mean of one term per domain, and otherwise `joint_loss`.
    One that writes both says with `domain_loss` what a rule that visits the domains in turn should see.

    Attributes:
        compares_domains: Whether each update needs two or more domains.
        needs_features: Whether `batches.forward` must give `features`, the input of the final linear layer.
        needs_classes: Whether it needs class logits, and one class per row.
        applies_head: Whether it applies the final linear layer itself, whose output must then be the logits.
        recomputes_loss: Whether it calls `batches.loss`.
        runs_blocks_apart: Whether it runs the model on one domain's block at a time, never on joined blocks.
        min_rows_per_domain: The lowest `per_domain_batch_size` that it can work with.

    Example:
        ```python
        class SmallLogits(Objective):
            def domain_loss(self, batches, domain):
                output = batches.forward(domain)
                return output.loss + 0.01 * output.logits.square().mean()
        ```
    """

    compares_domains: ClassVar[bool] = False
    needs_features: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = False
    applies_head: ClassVar[bool] = False
    recomputes_loss: ClassVar[bool] = False
    runs_blocks_apart: ClassVar[bool] = False
    min_rows_per_domain: ClassVar[int] = 1

    def domain_loss(self, batches: Batches, domain: int) -> Tensor:
        """One domain's term of the loss."""
        return batches.forward(domain).loss

    def joint_loss(self, batches: Batches) -> Tensor:
        """The loss of all the update's domains. By default, the mean of `domain_loss`."""
        return torch.stack([self.domain_loss(batches, domain) for domain in batches.domains]).mean()

    @property
    def separable(self) -> bool:
        return type(self).joint_loss is Objective.joint_loss

    @property
    def has_domain_loss(self) -> bool:
        return self.separable or type(self).domain_loss is not Objective.domain_loss

    @property
    def is_plain(self) -> bool:
        return type(self) is Objective

    def check(self, plan: Plan) -> None:
        model, title = plan.model, self.title
        require(
            not self.compares_domains or plan.domains_per_step > 1,
            f"{title} compares domains, but each update has only one. Give it two or more, or drop the objective.",
        )
        require(
            plan.per_domain_batch_size >= self.min_rows_per_domain,
            f"{title} needs per_domain_batch_size of {self.min_rows_per_domain} or more.",
        )
        require(
            not self.needs_features or model.has_row_features,
            f"{title} needs one feature vector per row, as the input of a final nn.Linear; this model has none. "
            "Use a model that ends in such a layer, or another objective.",
        )
        require(
            not self.needs_classes or model.has_one_class_per_row,
            f"{title} needs class logits and one class per row. Choose another objective for this task.",
        )
        require(
            not self.recomputes_loss or model.loss_follows_from_logits,
            f"{title} computes the loss again from the logits, but this model's loss is neither cross-entropy nor "
            "squared error on them. Give your loss as compute_loss_func, or choose another objective.",
        )
        require(
            not self.applies_head or model.head_gives_logits,
            f"{title} needs a model whose logits are its final nn.Linear's own output.",
        )
