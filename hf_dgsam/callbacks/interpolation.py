import torch
from torch import Tensor
from transformers import TrainerState, TrainingArguments

from ..errors import require
from .base import DGCallback


class InterpolationCallback(DGCallback):
    """WiSE-FT: when training ends, the weights become (1 - share) * start + share * trained."""

    name = "interpolate"
    citation = "Wortsman et al. Robust Fine-Tuning of Zero-Shot Models. 2022."

    def __init__(self, share: float) -> None:
        self.share = share
        self._start: dict[str, Tensor] = {}

    def _moving(self) -> dict[str, Tensor]:
        """LoRA's product is linear in its B alone, which starts at zero. So A stays as trained."""
        runner = self.engine.runner
        parameters = runner.model.named_parameters()
        tensors = {name: each for name, each in parameters if each.requires_grad and ".lora_A." not in name}
        statistics = {id(each) for layer in runner.live_batchnorm for each in (layer.running_mean, layer.running_var)}
        return tensors | {name: each for name, each in runner.model.named_buffers() if id(each) in statistics}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step == 0:
            self._start = {name: each.detach().to("cpu", copy=True) for name, each in self._moving().items()}
        adapter = getattr(self.engine.runner.model, "peft_config", {})
        require(
            all(each.peft_type == "LORA" and not each.use_dora for each in adapter.values())
            and not any(each.any() for name, each in self._start.items() if ".lora_B." in name),
            "interpolate needs whole weights, or a plain LoRA adapter that starts at zero. Leave it out.",
        )

    @torch.no_grad()
    def on_train_end(self, *_: object, **__: object) -> None:
        for name, each in self._moving().items():
            each.copy_(torch.lerp(self._start[name].to(each), each, self.share))

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._start)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._start = state
