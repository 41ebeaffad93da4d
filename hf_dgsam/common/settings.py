"""The properties that a setting can declare, and those of the stock `TrainingArguments`."""

import enum
import math
from dataclasses import dataclass

from ..errors import require


class Trait(enum.Flag):
    NONE = 0
    FIXED = enum.auto()
    """A checkpoint resumes only with the same value."""
    PREPARES = enum.auto()
    """It shapes the model or its inputs, so it cannot change once the trainer is built."""
    PROTOCOL = enum.auto()
    """Runs that differ in it go into separate tables of a report."""
    BOOKKEEPING = enum.auto()
    """Runs that differ only in it share a row of a report."""
    LOCAL = enum.auto()
    """It concerns one machine or account, and is never uploaded."""
    NAMES_DATA = enum.auto()
    """It names a domain, a column or the data set, so `hide_domain_names` keeps it out of uploads."""
    NAMES_FILE = enum.auto()
    """It may be a local path, of which at most the last part is uploaded."""
    UNRECORDED = enum.auto()
    """It is written to no file."""
    VERBATIM = enum.auto()
    """Its value is a name: text in YAML even if it looks like a number, and never cut like a path."""
    NEEDS_DEVICE = enum.auto()
    """It can be checked only on the machine that trains."""


FIXED, PREPARES, PROTOCOL, BOOKKEEPING, LOCAL, NAMES_DATA, NAMES_FILE, UNRECORDED, VERBATIM, NEEDS_DEVICE = Trait


@dataclass(frozen=True)
class Setting:
    """A setting's traits and, for a number, its range: from `low` up to but not including `below`."""

    traits: Trait = Trait.NONE
    low: float | None = None
    below: float = math.inf

    def check_range(self, name: str, value: object) -> None:
        if self.low is not None and isinstance(value, int | float):
            bounds = f"{self.low} or more" if self.below == math.inf else f"at least {self.low} and below {self.below}"
            require(self.low <= value < self.below, f"{name} must be {bounds}, not {value}.")


MAX_ROWS = 1_000_000

# A name that ends in * stands for a family, unless a member has an entry of its own.
STOCK_SETTINGS = {
    "seed": Setting(FIXED | BOOKKEEPING, low=0, below=2**32),
    "data_seed": Setting(FIXED | BOOKKEEPING, low=0),
    "per_device_train_batch_size": Setting(low=1, below=MAX_ROWS),
    "per_device_eval_batch_size": Setting(BOOKKEEPING, low=1),
    "gradient_accumulation_steps": Setting(FIXED, low=1, below=100_000),
    "learning_rate": Setting(FIXED, low=0),
    "weight_decay": Setting(FIXED, low=0),
    "max_grad_norm": Setting(FIXED),
    "lr_scheduler_type": Setting(FIXED),
    "warmup_steps": Setting(FIXED, low=0),
    "label_smoothing_factor": Setting(FIXED, low=0, below=1),
    "adam_beta1": Setting(FIXED, low=0, below=1),
    "adam_beta2": Setting(FIXED, low=0, below=1),
    "adam_epsilon": Setting(FIXED, low=0),
    "optim_args": Setting(FIXED),
    "optim_target_modules": Setting(FIXED),
    "neftune_noise_alpha": Setting(FIXED),
    "greater_is_better": Setting(FIXED),
    "tf32": Setting(FIXED | NEEDS_DEVICE),
    "bf16": Setting(NEEDS_DEVICE),
    "fp16": Setting(NEEDS_DEVICE),
    "ddp_backend": Setting(NEEDS_DEVICE),
    "dataloader_num_workers": Setting(BOOKKEEPING, low=0, below=1024),
    "eval_steps": Setting(low=0),
    "save_steps": Setting(BOOKKEEPING, low=0),
    "logging_steps": Setting(BOOKKEEPING, low=0),
    "metric_for_best_model": Setting(FIXED | NAMES_DATA),
    "output_dir": Setting(LOCAL | BOOKKEEPING),
    "push_to_hub": Setting(LOCAL | BOOKKEEPING),
    "hub_token": Setting(LOCAL | BOOKKEEPING | UNRECORDED),
    "hub_*": Setting(LOCAL | BOOKKEEPING),
    "run_name": Setting(LOCAL | BOOKKEEPING | VERBATIM),
    "project": Setting(LOCAL | BOOKKEEPING),
    "trackio_*": Setting(LOCAL | BOOKKEEPING),
    "report_to": Setting(LOCAL | BOOKKEEPING),
    "use_cpu": Setting(LOCAL | BOOKKEEPING),
    "disable_tqdm": Setting(LOCAL | BOOKKEEPING),
    "dataloader_*": Setting(BOOKKEEPING),
    "logging_*": Setting(BOOKKEEPING),
    "log_*": Setting(BOOKKEEPING),
    "save_*": Setting(BOOKKEEPING),
    "resume_from_checkpoint": Setting(UNRECORDED),
    "local_rank": Setting(UNRECORDED),
}
