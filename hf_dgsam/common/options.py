"""Every setting that this package adds, with its help and properties. Free of torch, so that `--help` is quick."""

from dataclasses import dataclass, field, fields
from typing import TypeVar

from ..errors import require
from . import settings
from .settings import BOOKKEEPING, FIXED, LOCAL, NAMES_DATA, NAMES_FILE, PREPARES, PROTOCOL, UNRECORDED, VERBATIM
from .types import Fields

T = TypeVar("T")


class Help(str):
    """A help text that carries its setting. `HfArgumentParser` refuses a field with any further metadata."""

    setting: settings.Setting


def option(default: T, text: str, traits: settings.Trait = settings.Trait.NONE, **bounds: float) -> T:
    """A dataclass field with its help text and its properties. `bounds` are a `Setting`'s `low` and `below`."""
    described = Help(text)
    described.setting = settings.Setting(traits, **bounds)
    return field(default=default, metadata={"help": described})


@dataclass
class MethodOptions:
    """What `DGConfig` adds to `TrainingArguments`."""

    method: str = option(
        "dgsam",
        "The step rule: erm, sam, dgsam, sdt, asam, gsam, sagm, disam, gam, andmask, gga, gga_l, genie or lookbehind.",
    )
    method_kwargs: dict | str | None = option(None, "The step rule's options, as a mapping or JSON.")
    rho: float | str | None = option(None, "Radius of a sharpness-aware rule, or auto. Default: the rule's own.", low=0)
    objective: str | None = option(
        None, "coral, mixup, vrex, groupdro, irm, rsc, miro or sagnet. Default: the model's loss."
    )
    objective_kwargs: dict | str | None = option(None, "The objective's options.")
    averaging: str | None = option(None, "none, swa, swad or ema. Default: swa for sdt, otherwise none.")
    averaging_kwargs: dict | str | None = option(None, "The averaging's options.")
    domain_column: str = option(
        "domain", "The column of each row's site; or several, as a,b.", PREPARES | VERBATIM | NAMES_DATA
    )
    per_domain_batch_size: int | None = option(
        None,
        "Rows per domain, device and micro-batch. Default: per_device_train_batch_size split, if set, else 16.",
        low=1,
        below=settings.MAX_ROWS,
    )
    domains_per_step: int | None = option(None, "Domains drawn for each update. Default: all.", low=1)
    class_balanced: bool = option(False, "Draw every class of a domain equally often.", FIXED)
    freeze_batchnorm: bool | None = option(
        None, "Keep BatchNorm's statistics fixed. Default: if they are pretrained.", PREPARES
    )
    head_dropout: float = option(0.0, "Dropout on the features before the final linear layer.", FIXED, low=0, below=1)
    warm_start_steps: int = option(0, "Updates at the start that train only the final linear layer.", FIXED, low=0)
    coupled_weight_decay: bool = option(
        False, "Adam with L2 on all parameters, as in the papers, instead of AdamW.", FIXED
    )
    image_size: int | None = option(
        None,
        "Side of the images. Default: the processor's, else the model's.",
        PREPARES | PROTOCOL,
        low=1,
        below=16_384,
    )
    random_crop: bool = option(True, "Augment images with a random resized crop.", FIXED | PREPARES)
    random_flip: bool = option(True, "Augment images with a horizontal flip.", FIXED | PREPARES)
    random_color: bool = option(True, "Augment images with colour jitter and greyscale.", FIXED | PREPARES)
    max_length: int | None = option(
        None, "Tokens kept of each text. Default: as many as the model takes.", FIXED | PREPARES | PROTOCOL, low=1
    )
    tune_model: bool = option(
        True, "Run convolutions channels-last, fold frozen BatchNorm in, and keep freed CPU memory.", BOOKKEEPING
    )
    log_head_gradients: bool = option(
        False, "Log the variance and inner products of the domains' head gradients.", BOOKKEEPING
    )
    merge_adapter: bool = option(True, "Save a PEFT run as a whole model. False saves only the adapter.")
    hide_domain_names: bool = option(
        False, "Leave all names but the classes' out of uploads of this model, and of any made from it.", BOOKKEEPING
    )
    overwrite_output_dir: bool = option(False, "Replace an earlier run in output_dir.", UNRECORDED)
    join_domains: str = option(
        "auto",
        "Take a pooled gradient in one batch if the loss is the same. auto: on accelerators, or to pool BatchNorm.",
        FIXED,
    )
    cuda_graphs: bool = option(False, "Replay each pass as a CUDA graph. It has not yet run on a GPU.", BOOKKEEPING)
    head_init: str = option(
        "random", "random; zeros; probe, a linear model of the frozen features; or zero_shot.", FIXED | PREPARES
    )
    class_prompt: str = option("a photo of a {}.", "For zero_shot: the text around a class's name.", FIXED | PREPARES)
    trainable: str = option("all", "all, none, head, norms, attention or last:N blocks.", FIXED | PREPARES)
    head_learning_rate: float | None = option(None, "The head's own learning rate.", FIXED, low=0)
    layer_decay: float | None = option(
        None, "A factor on the learning rate for each block below the head.", FIXED, low=0
    )
    interpolate: float | None = option(
        None, "The trained weights' share in a final mix with the starting ones.", FIXED, low=0
    )
    positive_class: str | None = option(None, "For binary metrics. Default: the rare one, else the second.", VERBATIM)
    calibrate: bool = option(False, "Fit a temperature on source validation, and fold it into the head.")
    choose_thresholds: bool = option(
        False, "For two classes or multi-label data: store thresholds chosen on validation."
    )
    probe_penalty: float | None = option(
        None, "The probe's L2 penalty. Default: chosen on source validation.", FIXED, low=0
    )
    worst_group_column: str | None = option(
        None,
        "Also score the groups in this column, with the domains pooled, and give the worst.",
        VERBATIM | NAMES_DATA,
    )
    method_start: float = option(
        0.0, "The share of the run for which ERM updates come before the step rule's.", FIXED, low=0, below=1
    )
    random_turns: bool = option(
        False, "Augment images with quarter turns, where no side is up, as in microscopy.", FIXED | PREPARES
    )
    evaluate_modules: list[str] | None = option(
        None,
        "Modules of the `evaluate` library, by name or path, that score each domain too.",
        BOOKKEEPING | NAMES_FILE,
    )
    evaluate_kwargs: dict | str | None = option(None, "Their options, by the module's name.", BOOKKEEPING | NAMES_FILE)
    pooling: str = option(
        "model",
        "What a text classifier's head reads: model, the architecture's own; mean; or auto, as the model was trained.",
        FIXED | PREPARES,
    )
    center_crop: float | None = option(
        None, "The central share of an image's sides that the model sees. Default: all.", FIXED | PREPARES, low=0.1
    )
    random_stain: bool = option(
        False, "Augment images with a mild gain and offset for each colour, as scanners differ.", FIXED | PREPARES
    )
    sort_by_length: bool = option(False, "Batch texts of similar length, which saves time on padding.", FIXED)
    batchnorm_batches: int | None = option(
        None, "Batches that renew live BatchNorm's statistics after averaging. Default: two epochs, up to 500.", low=1
    )
    probe_rows_per_domain: int | None = option(
        None, "Fit the probe on a sample of this many rows of each domain. Default: all.", FIXED, low=1
    )
    temperature: float | None = option(None, "Divide the logits by this after training, within the head.", low=0.001)
    thresholds: dict | str | None = option(None, "Decision thresholds to store with the model, by class.")
    min_sensitivity: float | None = option(
        None, "For two classes: store the highest threshold that finds this share of the positive rows.", low=0
    )
    keep_outputs: bool = option(
        False, "Write the held-out, or else validation, rows' logits and labels to held_out_outputs.npz.", BOOKKEEPING
    )
    max_seconds: int | None = option(
        None,
        "Seconds of a recording that the model trains on. Default: enough for 99 in 100.",
        FIXED | PREPARES | PROTOCOL,
        low=1,
    )
    random_speed: bool = option(True, "Augment recordings with another speed, loudness and start.", FIXED | PREPARES)
    random_rotation: bool = option(False, "Augment images with any angle, where no side is up.", FIXED | PREPARES)
    zoom_strength: float = option(
        0.0, "Augment images by zooming in and out. 1 suits sites that lie far apart.", FIXED | PREPARES, low=0, below=3
    )
    stain_strength: float = option(
        0.0, "Augment images with other stains. 1 suits sites that lie far apart.", FIXED | PREPARES, low=0, below=3
    )
    drop_last_stage: bool = option(
        False,
        "For faster updates, leave out a timm ResNet's last stage or BERT's top quarter of layers.",
        FIXED | PREPARES,
    )
    normalize_by_domain: bool | None = option(
        None, "Give each domain's block its own statistics in live BatchNorm. Default: if the blocks allow it."
    )
    model_dropout: float | None = option(
        None, "The rate of the model's own dropout layers. Default: as they are.", FIXED, low=0, below=1
    )


@dataclass
class DataOptions:
    """How the command line finds and reads a data set."""

    dataset_name: str | None = option(
        None, "A folder, zip, table, Hub id, or benchmark such as pacs.", BOOKKEEPING | NAMES_DATA | NAMES_FILE
    )
    data_dir: str | None = option(
        None, "Where a benchmark lies on disk, or where a table's image paths start.", BOOKKEEPING | LOCAL
    )
    dataset_config_name: str | None = option(None, "The configuration of a Hub data set.", BOOKKEEPING | NAMES_DATA)
    dataset_split: str | None = option(
        None, "Take one split of a source that has several. Default: all.", BOOKKEEPING | NAMES_DATA
    )
    label_column: str | list[str] = option(
        "label", "The column of the labels; or several 0/1 columns, as a,b,c.", VERBATIM | NAMES_DATA
    )
    text_column: str | None = option(None, "The column that holds the text. Default: text.", NAMES_DATA)
    image_column: str | None = option(
        None, "The column that holds the images or their paths. Default: found.", NAMES_DATA
    )
    task: str | None = option(
        None,
        "classification, regression, multi_label, detection, segmentation, token_classification, or a .py file.",
        NAMES_FILE,
    )
    skip_unreadable: bool = option(False, "Leave out, and record, images that cannot be read.")
    check_images: bool = option(True, "Decode each image file once when loading.", BOOKKEEPING)
    merge_names: bool = option(True, "Treat names that differ only in case, spacing or Unicode form as one.")
    encoding: str | None = option(None, "A text table's encoding, such as cp1251. Default: Unicode or Windows-1252.")
    decimal_mark: str | None = option(None, "A point or a comma, in a table's numbers. Default: what the column shows.")
    layout: str | None = option(
        None, "A folder's levels, such as domain/split/class or */class/domain. Default: found."
    )
    as_arrays: bool | None = option(
        None, "Read files as arrays at their own scale, not as RGB. Default: .npy, .npz and TIFF of over 4 bands."
    )
    channel_axis: str | None = option(None, "first or last, in an array. Default: what the shape shows.")
    box_format: str | None = option(None, "For detection: xywh, as in COCO and by default, or xyxy.")
    audio_column: str | None = option(
        None, "The column that holds the recordings or their paths. Default: found.", NAMES_DATA
    )
    text_pair_column: str | None = option(
        None, "The column of a pair's second text. Default: text_pair, if present.", NAMES_DATA
    )


@dataclass
class RunOptions(DataOptions):
    """What a recipe has beside the fields of `DGConfig`."""

    model_name_or_path: str | None = option(None, "A Hub id or a folder.", PROTOCOL | NAMES_FILE)
    test_domain: list[str] | None = option(
        None, "The domains to hold out. Default: train on every domain.", BOOKKEEPING | NAMES_DATA | VERBATIM
    )
    validation_fraction: float = option(
        0.2, "The share of each source domain that validates. 0 trains on all rows.", PROTOCOL
    )
    group_column: str | None = option(
        None,
        "Rows that share this value stay on one side of every split. Default: a patient's column or folder.",
        PROTOCOL | VERBATIM | NAMES_DATA,
    )
    held_out_rows: str = option(
        "all", "all, or in: only the 80 percent of a held-out domain that DomainBed scores.", PROTOCOL
    )
    score_checkpoints: str = option(
        "none",
        "Also record held-out scores during training, for reports: none, improved (on validation) or all.",
        BOOKKEEPING,
    )
    lora_r: int | None = option(
        None, "Train a LoRA adapter of this rank instead of the whole model.", low=1, below=65_536
    )
    lora_alpha: float | None = option(None, "LoRA's scale. Default: lora_r.", low=0)
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.", low=0, below=1)
    lora_target_modules: list[str] | None = option(
        None, "The layers to adapt. Default: every linear one, or else every convolution."
    )
    sweep_job: dict | None = option(
        None, "Set by `hf-dgsam sweep`: this run's place in the sweep.", BOOKKEEPING | LOCAL
    )
    stratify: bool | None = option(None, "Give every class its share of each domain's validation rows.", PROTOCOL)
    max_rows_per_domain: int | None = option(
        None, "Use a sample of this many rows of each source domain. Default: all.", PROTOCOL, low=1
    )
    max_held_out_rows: int | None = option(
        None, "Score a sample of this many rows of each held-out domain. Default: all.", PROTOCOL, low=1
    )
    skip_domain: list[str] | None = option(
        None, "Domains that neither train nor are scored.", PROTOCOL | NAMES_DATA | VERBATIM
    )
    domain_ratio: float | None = option(
        None, "Thin the source domains to this ratio of the largest to the smallest.", PROTOCOL, low=1
    )
    split_column: str | None = option(
        None, "A column that says train, val or test, in the place of test_domain.", BOOKKEEPING | VERBATIM | NAMES_DATA
    )
    independent_rows: bool | None = option(
        None, "Split row by row, ignoring copies, patients and given test rows. Default: for benchmarks.", BOOKKEEPING
    )
    score_adapted: bool = option(
        False, "Also score each held-out domain as `adapt` without labels would leave the model.", BOOKKEEPING
    )
    max_train_seconds: float | None = option(
        None, "End training after this time, on one device. The recipe then has the updates made.", UNRECORDED, low=0
    )


SETTINGS: dict[str, settings.Setting] = settings.STOCK_SETTINGS | {
    each.name: each.metadata["help"].setting for kind in (RunOptions, MethodOptions) for each in fields(kind)
}


def has_trait(name: str, trait: settings.Trait) -> bool:
    setting = SETTINGS.get(name) or SETTINGS.get(f"{name.partition('_')[0]}_*") or settings.Setting()
    return trait in setting.traits


def values_with_trait(options: object, trait: settings.Trait) -> Fields:
    """The values in `options` of the settings that have `trait`."""
    return {name: getattr(options, name) for name in SETTINGS if has_trait(name, trait) and hasattr(options, name)}


def check_ranges(options: object) -> None:
    for name, setting in SETTINGS.items():
        setting.check_range(name, getattr(options, name, None))


THRESHOLD_FIELDS = ("thresholds", "min_sensitivity", "choose_thresholds")


def require_sensitivity(wanted: float | None) -> None:
    require(wanted is None or 0 < wanted <= 1, f"min_sensitivity is a share above 0, such as 0.9, and not {wanted}.")
