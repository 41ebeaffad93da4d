import copy
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields

import torch
from transformers import TrainingArguments

from .common.options import THRESHOLD_FIELDS, MethodOptions, check_ranges, has_trait, require_sensitivity
from .common.recipe_files import convert
from .common.settings import UNRECORDED
from .common.types import Fields
from .errors import UsageError, require, require_known, unknown
from .metrics.table import known_to_be_error
from .models.checks import CHECKPOINTING
from .registry import GivenParts, build_parts, has_radius

logger = logging.getLogger(__name__)

SHARDED = (
    "shards the weights and gradients, so norms and perturbations would cover only a part. Use DDP, with LoRA or "
    f"{CHECKPOINTING} to save memory"
)
UNSUPPORTED = {
    "fsdp": f"FSDP {SHARDED}",
    "deepspeed": f"DeepSpeed {SHARDED}",
    "parallelism_config": f"Model parallelism {SHARDED}",
    "auto_find_batch_size": (
        "The batch size is part of the method. Set per_domain_batch_size and gradient_accumulation_steps"
    ),
    "ddp_static_graph": "Step rules run several different passes per update. Turn it off",
    "fp16_full_eval": "It stores the weights in half precision. Use fp16, which also applies to evaluation",
    "bf16_full_eval": "It stores the weights in half precision. Use bf16, which also applies to evaluation",
    "ignore_data_skip": "Skipping data on resume costs nothing here, and is needed for an exact resume. Turn it off",
}
COMPILER_GRAPH_CHOICES = ("reduce-overhead", "max-autotune", "cudagraphs")
LAUNCHER_SWITCHES = {"ACCELERATE_USE_FSDP": "fsdp", "ACCELERATE_USE_DEEPSPEED": "deepspeed"}


class StockDefault(int):
    """Marks a value that the user did not set."""


@dataclass(repr=False)
class DGConfig(MethodOptions, TrainingArguments):
    """`TrainingArguments`, plus the method and the handling of domains. The manual lists all the fields.

    Attributes:
        method: The step rule's name. Its options go in `method_kwargs`, and its radius in `rho`.
        objective: The objective's name, or None for the model's own loss. Its options go in `objective_kwargs`.
        averaging: `none`, `swa`, `swad` or `ema`. Its options go in `averaging_kwargs`.
        domain_column: The column of each row's domain.
        per_domain_batch_size: Rows per domain, device and micro-batch.

    Example:
        ```python
        args = DGConfig(output_dir="run", method="dgsam", rho="auto", averaging="swa", max_steps=2000)
        ```
    """

    per_device_train_batch_size: int = field(
        default=StockDefault(8), metadata={"help": "Split over the domains, unless per_domain_batch_size is set."}
    )
    hub_strategy: str = field(default="end", metadata={"help": "Only the finished model is pushed."})

    def __post_init__(self) -> None:
        self._given = {each.name for each in fields(self) if each.init and _is_given(getattr(self, each.name), each)}
        self._parse_text()
        self._check_fine_tuning()
        self._check_decisions()
        self._check_ranges()
        self._refuse_unsupported()
        build_parts(self, GivenParts())  # so that a misspelt option fails before any data is loaded
        if self.rho is not None and isinstance(self.method, str) and not has_radius(self.method):
            logger.warning("%s has no radius, so rho has no effect.", self.method)
        self._correct_stock_defaults()
        super().__post_init__()
        require(
            not (self.accelerator_config.split_batches or self.accelerator_config.dispatch_batches),
            "split_batches and dispatch_batches would cut through the domains' blocks. Turn them off: "
            "per_domain_batch_size is already per device.",
        )
        self._initial = copy.deepcopy(self.to_dict())

    __repr__ = TrainingArguments.__str__  # which hides the token

    @property
    def device(self) -> torch.device:
        """Some releases give CPU ranks the device `cpu:0`, onto which `torch.load` cannot restore a checkpoint."""
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def n_gpu(self) -> int:
        """Never above 1: `DataParallel` would split each domain's block over replicas."""
        return min(super().n_gpu, 1)

    def changed_fields(self) -> Fields:
        """The fields that the user set, then or later, as plain values. Never the token."""
        return {
            name: value
            for name, value in self.to_dict().items()
            if not has_trait(name, UNRECORDED) and (name in self._given or value != self._initial[name])
        }

    def precision_fields(self) -> dict[str, bool]:
        """The mixed precision in effect as a recipe's field, since the launcher may have set it."""
        in_effect = self.mixed_precision == "bf16" or (self.mixed_precision == "fp16" and not self.use_cpu)
        return {self.mixed_precision: True} if in_effect else {}

    @property
    def calibrating_fields(self) -> list[str]:
        """Those that are set, of the fields that change a trained classifier's probabilities or decisions."""
        return [name for name in ("calibrate", "temperature", *THRESHOLD_FIELDS) if getattr(self, name)]

    @property
    def has_layer_rates(self) -> bool:
        return self.layer_decay is not None or self.head_learning_rate is not None

    def rows_per_domain(self, domains_per_step: int) -> int:
        if self.per_domain_batch_size is not None:
            return self.per_domain_batch_size
        total = self.per_device_train_batch_size
        return 16 if isinstance(total, StockDefault) else max(1, total // domains_per_step)

    def _parse_text(self) -> None:
        """`HfArgumentParser` leaves mappings as text, and all that may be `auto`."""
        for name in ("method_kwargs", "objective_kwargs", "averaging_kwargs", "evaluate_kwargs", "thresholds"):
            if isinstance(text := getattr(self, name), str):
                try:
                    setattr(self, name, json.loads(text))
                except ValueError:
                    raise UsageError(f'{name} must be JSON such as {{"key": 1}}, not {text!r}.') from None
            value = getattr(self, name)
            require(isinstance(value, Mapping | None), f'{name} must be a mapping like {{"key": 1}}, not {value!r}.')
        choices: Fields = {"auto": "auto", "true": True, "false": False}
        if (word := str(self.join_domains).lower()) not in choices:
            raise unknown("join_domains", self.join_domains, choices)
        self.join_domains = choices[word]
        if isinstance(self.rho, str) and self.rho != "auto":
            self.rho = convert("rho", self.rho, float)

    def _check_fine_tuning(self) -> None:
        require_known("head_init", self.head_init, ["random", "zeros", "probe", "zero_shot"])
        require_known("pooling", self.pooling, ["model", "mean", "auto"])
        require("{}" in self.class_prompt, "class_prompt must hold {} where the class's name goes.")
        if not re.fullmatch(r"all|none|head|norms|attention|last:[1-9][0-9]{0,4}", str(self.trainable)):
            raise unknown("trainable", self.trainable, ["all", "none", "head", "norms", "attention", "last:N"])
        require(
            self.trainable != "none"
            or self.head_init in ("probe", "zero_shot")
            or (self.head_init == "random" and self.calibrating_fields),
            "With trainable=none, the head would stay as it starts. Set head_init to probe or zero_shot.",
        )

    def _check_decisions(self) -> None:
        require(not (self.calibrate and self.temperature), "calibrate fits the temperature. Give only one of the two.")
        for name in ("choose_thresholds", "min_sensitivity"):
            require(not (getattr(self, name) and self.thresholds), f"{name} sets thresholds. Give only one of them.")
        require_sensitivity(self.min_sensitivity)
        if isinstance(self.thresholds, Mapping):  # YAML reads the class 1 as a number
            self.thresholds = {str(name): value for name, value in self.thresholds.items()}
            for name, value in self.thresholds.items():
                is_share = isinstance(value, int | float) and 0 <= value <= 1
                require(is_share, f"The threshold of {name!r} must be between 0 and 1, not {value!r}.")

    def _check_ranges(self) -> None:
        check_ranges(self)
        for name in ("layer_decay", "interpolate", "center_crop"):
            require((getattr(self, name) or 0) <= 1, f"{name} must be between 0 and 1, not {getattr(self, name)}.")
        require(
            self.trainable == "none" or self.max_steps > 0 or (self.max_steps < 0 and self.num_train_epochs > 0),
            "The run would make no update. Set max_steps or num_train_epochs above 0, or trainable to none.",
        )
        require(
            not (self.metric_for_best_model or "").startswith("test_"),
            "metric_for_best_model must not be a held-out score. Use a validation metric, such as eval_accuracy.",
        )

    def _refuse_unsupported(self) -> None:
        launched = [name for key, name in LAUNCHER_SWITCHES.items() if os.environ.get(key, "").lower() in ("1", "true")]
        for name, reason in UNSUPPORTED.items():
            require(not getattr(self, name, None) and name not in launched, f"{name} is not supported. {reason}.")
        compiler = (
            self.torch_compile_mode or os.environ.get("ACCELERATE_DYNAMO_MODE"),
            self.torch_compile_backend or os.environ.get("ACCELERATE_DYNAMO_BACKEND"),
        )
        for choice in filter(None, compiler):
            require(
                choice.lower() not in COMPILER_GRAPH_CHOICES,
                f"torch.compile's {choice!r} replays CUDA graphs that overwrite the gradients which a step rule keeps. "
                "Use torch_compile_mode default or max-autotune-no-cudagraphs with Inductor, and set cuda_graphs.",
            )
        optimizer = str(getattr(self.optim, "value", self.optim))
        require(
            "lomo" not in optimizer and "layerwise" not in optimizer,
            f"optim={optimizer} steps during the backward pass, before a step rule has finished. Choose another.",
        )
        if self.coupled_weight_decay:
            require_known("optim for coupled_weight_decay:", optimizer, ["adamw_torch", "adamw_torch_fused", "sgd"])

    def _correct_stock_defaults(self) -> None:
        # Without this, bf16 is refused on a CPU, and CPU ranks train as unrelated runs.
        if not torch.accelerator.is_available() and "PJRT_DEVICE" not in os.environ:
            self.use_cpu = True
        if self.use_cpu and self.fp16:
            logger.warning("fp16 has no effect on a CPU, so this run is in float32. bf16 works on CPUs.")
        self.max_grad_norm: float = self.max_grad_norm or 0.0
        # Each block's loss is its own mean, whatever the number of ranks.
        self.average_tokens_across_devices = False
        # It reads the loss twice per micro-batch, to hide a fault that we report.
        self.logging_nan_inf_filter = False
        is_error = known_to_be_error(self.metric_for_best_model or "")
        if is_error is not None and self.greater_is_better is None:  # type: ignore[has-type]
            self.greater_is_better = not is_error
        if self.hub_strategy != "end":
            logger.warning(
                "hub_strategy is set to 'end': a push during training would upload the token and live weights."
            )
            self.hub_strategy = "end"


def _is_given(value: object, setting: Field[object]) -> bool:
    default = setting.default if setting.default_factory is MISSING else setting.default_factory()
    return not isinstance(value, StockDefault) if isinstance(default, StockDefault) else value != default
