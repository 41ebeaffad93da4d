"""A model as a stack of blocks between its embeddings and its head, and choosing which of them train."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from ..common.compat import BatchNorm
from ..errors import require
from .adapters import without_adapter
from .families import head_prefixes
from .pooling import fixed_modules

NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, BatchNorm)
ATTENTION = re.compile(r"(^|\.)(\w*attention|\w*attn)\.")


def _find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost entries of a `ModuleList` or `Sequential` that hold two weight matrices or more, in order."""

    def matrices(module: nn.Module) -> int:
        return sum(each.ndim > 1 and "lora_" not in name for name, each in module.named_parameters())

    entries = {
        f"{path}.{name}".lstrip("."): child
        for path, container in model.named_modules()
        if isinstance(container, nn.ModuleList | nn.Sequential)
        for name, child in container.named_children()
        if matrices(child) > 1
    }
    innermost = {name for name in entries if not any(other.startswith(f"{name}.") for other in entries)}
    return {name: module for name, module in model.named_modules() if name in innermost}


@dataclass(frozen=True)
class Stack:
    blocks: list[nn.Module]
    depths: dict[str, int]
    """By parameter name: 0 above the blocks, 1 in the last one, and so on down to the embeddings."""
    head: set[str]
    """The final layer's parameters, and those of any other layer that the task has added to the backbone."""

    @classmethod
    def of(cls, model: nn.Module, head_name: str | None, new_modules: Collection[str]) -> "Stack":
        inner = without_adapter(model)
        prefix = next(f"{name}.".lstrip(".") for name, module in model.named_modules() if module is inner)
        has_task_head = re.search("Classification|ObjectDetection|SemanticSegmentation", type(inner).__name__)
        added = [*(head_prefixes(inner) if has_task_head else ()), *(f"{name}." for name in new_modules)]
        in_head = (*(prefix + name for name in added), *([f"{head_name}."] if head_name else []))
        below_head = [block for name, block in _find_blocks(model).items() if not f"{name}.".startswith(in_head)]
        blocks = [block for block in below_head if block not in fixed_modules(model)]
        place_of = {id(parameter): place for place, block in enumerate(blocks) for parameter in block.parameters()}
        depths, last_place = {}, None
        for name, parameter in model.named_parameters():
            last_place = place_of.get(id(parameter), last_place)
            # What lies between two blocks, such as a downsampling layer, goes with the upper one.
            place = -1 if last_place is None else last_place + (id(parameter) not in place_of)
            depths[name] = 0 if name.startswith(in_head) else len(blocks) - place
        return cls(blocks, depths, {name for name in depths if name.startswith(in_head)})

    def frozen_prefix(self, model: nn.Module) -> list[nn.Module]:
        """The blocks below the lowest parameter that trains."""
        lowest = max((self.depths[name] for name, each in model.named_parameters() if each.requires_grad), default=0)
        return self.blocks[: max(0, len(self.blocks) - lowest)]


def freeze_all_but(trainable: str, model: nn.Module, stack: Stack) -> None:
    """Nothing is unfrozen, so with an adapter this chooses among the adapter's weights."""
    if trainable == "all":
        return
    kind, _, count = trainable.partition(":")
    require(
        stack.head, f"trainable={trainable} needs a model that ends in an nn.Linear. Freeze its parameters yourself."
    )
    require(
        int(count or 0) <= len(stack.blocks),
        f"trainable={trainable}, but the model has {len(stack.blocks)} blocks. Choose fewer.",
    )
    in_norms = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, NORMS) or type(module).__name__.endswith("Norm")
        for parameter in module.parameters(recurse=False)
    }
    backbone = {name: each for name, each in model.named_parameters() if each.requires_grad and name not in stack.head}
    chosen = {
        "norms": {name for name, parameter in backbone.items() if id(parameter) in in_norms},
        "attention": {name for name in backbone if ATTENTION.search(name)},
        "last": {name for name in backbone if stack.depths[name] <= int(count or 0)},
    }.get(kind, set())
    require(
        chosen or kind in ("head", "none"),
        f"trainable={trainable} finds no such weights that could train in this model. Choose another.",
    )
    for name in backbone.keys() - chosen:
        backbone[name].requires_grad_(False)
