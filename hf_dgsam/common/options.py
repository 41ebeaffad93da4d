"""Every setting that this package adds, with its help. Free of torch, so that `--help` is quick."""

from dataclasses import dataclass, field
from typing import Any


def option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class MethodOptions:
    """What `DGConfig` adds to `TrainingArguments`."""

    method: str = option("dgsam", "The step rule: erm, sam, dgsam, sdt, asam, gsam, sagm, disam, gam or andmask.")
    method_kwargs: dict | str | None = option(None, "The step rule's options, as a mapping or JSON.")
    rho: float | None = option(None, "Radius of a sharpness-aware rule. Default: the rule's own.")
    objective: str | None = option(None, "coral, mixup, vrex, groupdro, irm or rsc. Default: the model's loss.")
    objective_kwargs: dict | str | None = option(None, "The objective's options.")
    averaging: str | None = option(None, "none, swa, swad or ema. Default: swa for sdt, otherwise none.")
    averaging_kwargs: dict | str | None = option(None, "The averaging's options.")
    domain_column: str = option("domain", "The column that holds each row's domain.")
    per_domain_batch_size: int | None = option(
        None, "Rows per domain, device and micro-batch. Default: per_device_train_batch_size split, if set, else 16."
    )
    domains_per_step: int | None = option(None, "Domains drawn for each update. Default: all.")
    class_balanced: bool = option(False, "Draw every class of a domain equally often.")
    freeze_batchnorm: bool | None = option(None, "Keep BatchNorm's statistics fixed. Default: if they are pretrained.")
    head_dropout: float = option(0.0, "Dropout on the features before the final linear layer.")
    warm_start_steps: int = option(0, "Updates at the start that train only the final linear layer.")
    coupled_weight_decay: bool = option(False, "Adam with L2 on all parameters, as in the papers, instead of AdamW.")
    image_size: int | None = option(None, "Side of the images. Default: the processor's, else the model's.")
    random_crop: bool = option(True, "Augment images with a random resized crop.")
    random_flip: bool = option(True, "Augment images with a horizontal flip.")
    random_color: bool = option(True, "Augment images with colour jitter and greyscale.")
    max_length: int | None = option(None, "Tokens kept of each text. Default: as many as the model takes.")
    tune_model: bool = option(True, "Run convolutions channels-last, with frozen BatchNorm folded in.")
    log_head_gradients: bool = option(False, "Log the variance and inner products of the domains' head gradients.")
    merge_adapter: bool = option(True, "Save a PEFT run as a whole model. False saves only the adapter.")
    hide_domain_names: bool = option(False, "Leave the names of the domains and the data out of all uploads.")
    overwrite_output_dir: bool = option(False, "Replace an earlier run in output_dir.")


@dataclass
class DataOptions:
    """How the command line finds and reads a data set."""

    dataset_name: str | None = option(None, "A folder, zip, table, Hub id, or benchmark such as pacs.")
    data_dir: str | None = option(None, "Where a benchmark lies on disk, or where a table's image paths start.")
    dataset_config_name: str | None = option(None, "The configuration of a Hub data set.")
    dataset_split: str | None = option(None, "Take one split of a source that has several. Default: all.")
    label_column: str = option("label", "The column that holds the labels.")
    text_column: str | None = option(None, "The column that holds the text. Default: text.")
    image_column: str | None = option(None, "The column that holds the images or their paths. Default: found.")
    task: str | None = option(None, "classification or regression. Default: regression if labels are fractional.")
    skip_unreadable: bool = option(False, "Leave out, and record, images that cannot be read.")
    check_images: bool = option(True, "Decode each image file once when loading.")
    merge_names: bool = option(True, "Treat names that differ only in case, spacing or Unicode form as one.")


@dataclass
class RunOptions(DataOptions):
    """What a recipe has beside the fields of `DGConfig`."""

    model_name_or_path: str | None = option(None, "A Hub id or a folder.")
    test_domain: list[str] | None = option(None, "The domains to hold out. Default: train on every domain.")
    validation_fraction: float = option(0.2, "The share of each source domain that validates. 0 trains on all rows.")
    group_column: str | None = option(None, "Rows that share this value never straddle training and validation.")
    held_out_rows: str = option("all", "all, or in: only the 80 percent of a held-out domain that DomainBed scores.")
    score_checkpoints: str = option(
        "none", "Also record held-out scores during training, for reports: none, improved (on validation) or all."
    )
    lora_r: int | None = option(None, "Train a LoRA adapter of this rank instead of the whole model.")
    lora_alpha: float | None = option(None, "LoRA's scale. Default: lora_r.")
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | None = option(None, "The layers to adapt. Default: every linear one.")
    sweep_job: dict | None = option(None, "Set by `hf-dgsam sweep`: this run's place in the sweep.")
