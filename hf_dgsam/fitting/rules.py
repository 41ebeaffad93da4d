"""From a fingerprint of the data and the device to a recipe. No rule depends on a trial run, or on the time."""

import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import nn

from ..common.recipe_files import read_mapping
from ..common.types import Fields
from ..data.site_spread import measure_spread
from ..errors import UsageError, require
from ..metrics.table import BALANCED_ACCURACY, MACRO_F1
from ..modalities import ARRAYS, IMAGES
from ..modalities.image import LONGER_SIDE
from ..models.last_stage import is_timm_resnet
from ..tasks.classes import RowClasses
from ..tasks.classification import Classification
from ..trainer.profile import typical_traits
from ..trainer.runs.recipe import check_fields, override
from .devices import accelerator, build_trainer, precision, with_batch_for, with_fallbacks
from .problem import SPLIT_SETTINGS, Problem
from .schedule import FEWEST_UPDATES
from .views import find_view

MOST_ENLARGEMENT = 2
SMALL_PROBE_SIZE = 112
"""Patches of 14 and of 16 pixels both divide it."""
ROWS_FOR_A_FIRST_HEAD = 256
OF_THE_DEFAULT_MODEL = ("trainable", "drop_last_stage", "model_dropout")
OF_A_FIRST_HEAD = ("head_init", "probe_rows_per_domain")
OF_FINE_TUNING = ("drop_last_stage", "method", "objective", "averaging", "freeze_batchnorm", "lora_")
CALIBRATION = ("calibrate", "temperature", "thresholds", "choose_thresholds", "min_sensitivity")
NOT_OF_A_RECIPE = (
    *("test_domain", "skip_domain", "max_rows_per_domain", "max_held_out_rows", *CALIBRATION),
    *(name for name in SPLIT_SETTINGS if name != "seed"),
)


@dataclass
class Recipes:
    sizes: list[Fields] = field(default_factory=list)
    """For fine-tuning, from the cheapest."""
    probes: list[Fields] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    failures: dict[str, Exception] = field(default_factory=dict)
    """By model."""

    def describe(self, recipe: Fields) -> list[str]:
        """What the rules made of the images, and why."""
        if "image_size" not in recipe:
            return self.reasons
        crop = recipe.get("center_crop")
        part = f"the central {crop:.0%} of each side of an image" if crop else "images"
        turns = "turns by any angle" if recipe.get("random_rotation") else "quarter turns"
        moves = [turns] * bool(recipe.get("random_turns")) + ["flips"] * recipe.get("random_flip", True)
        trains = " and ".join(moves) or "no turns or flips"
        return [f"It sees {part} at {recipe['image_size']} pixels, and trains with {trains}.", *self.reasons]


@cache
def fixed_parts() -> Fields:
    return read_mapping(Path(__file__).with_name("recipes.yaml"))


def parts_for(task: str, family: str) -> Fields:
    return fixed_parts().get(task) or fixed_parts()[family]


def users_fields(problem: Problem) -> Fields:
    return {key: value for key, value in problem.given.items() if key not in NOT_OF_A_RECIPE}


def derive_recipes(problem: Problem, models: list[str]) -> Recipes:
    """`models` take the place of the default ones. The user's fields win over every rule."""
    parts, given, found = parts_for(problem.task.name, problem.modality.family), users_fields(problem), Recipes()
    shared, view = _for_every_model(problem), Fields()
    defaults = {each.get("model_name_or_path") for each in (parts["recipe"], *parts.get("larger", []))}
    named = "" if given.get("model_name_or_path") in defaults else given.get("model_name_or_path", "")
    require(
        (given.get("trainable"), given.get("head_init")) != ("none", "zero_shot"),
        "fit has nothing to learn for a frozen zero_shot head. Make it with train, or leave head_init out for probes.",
    )
    tuned = ["" if each == parts["recipe"]["model_name_or_path"] else each for each in models]  # it keeps its recipe
    for model in [] if given.get("trainable") == "none" else [named] if named else tuned or [""]:
        try:
            view = _add_sizes(found, problem, parts, shared, model)
            break
        except (UsageError, torch.OutOfMemoryError) as error:
            found.failures[model or parts["recipe"]["model_name_or_path"]] = error
    if problem.task.row_losses and problem.modality is not ARRAYS:
        probe = shared | {"head_init": "probe"} | _view_of_probes(problem, view, is_default=not models)
        # A recipe that names its model says nothing of the probes' size.
        skipped = (*OF_FINE_TUNING, *["image_size"] * ("model_name_or_path" in given)) if found.sizes else ()
        kept = {key: value for key, value in given.items() if not key.startswith((*skipped, *OF_A_FIRST_HEAD))}
        names = models or parts.get("probes", [])
        found.probes = [probe | kept | {"model_name_or_path": name, "trainable": "none"} for name in names]
    return found


def _add_sizes(found: Recipes, problem: Problem, parts: Fields, shared: Fields, model: str) -> Fields:
    """Of a given model, or of the default one. Returns the view of images."""
    recipe, larger = check_fields(fixed_parts()["shared"] | parts["recipe"]), parts.get("larger", [])
    given, view = users_fields(problem), Fields()
    if model:
        recipe = {key: value for key, value in recipe.items() if key not in OF_THE_DEFAULT_MODEL}
        recipe |= check_fields(fixed_parts()["given_model"]) | {"model_name_or_path": model}
        larger = [{"image_size": each["image_size"]} for each in larger if "image_size" in each]
    recipe |= shared | _for_training(problem, override(recipe, given))
    if "image_size" in recipe:
        view, larger = _suit_images(problem, recipe, larger, found.reasons)
    elif model:
        build_trainer(override(recipe, given), problem)  # so that the next takes the place of one that does not load
    for changes in [Fields(), *larger]:
        recipe |= check_fields(changes)
        if (own := override(recipe, given)) not in found.sizes:
            found.sizes.append(own)
    return view


def _for_every_model(problem: Problem) -> Fields:
    fields = {"per_device_eval_batch_size": 64 if accelerator(problem.given) else 16} | precision(problem.given)
    fields |= problem.modality.fit_fields(problem.sources)
    if isinstance(problem.task, Classification) and problem.metric in (BALANCED_ACCURACY.name, MACRO_F1.name):
        fields["class_balanced"] = True
    return fields | ({"positive_class": problem.positive_class} if problem.positive_class else {})


def _for_training(problem: Problem, recipe: Fields) -> Fields:
    """Few sites to an update, since large blocks are faster and give BatchNorm better statistics."""
    sites, rows = len(problem.order), recipe.get("per_device_train_batch_size", 16)
    fewest_updates = min(recipe.get("max_steps", FEWEST_UPDATES), FEWEST_UPDATES)
    small_sites = min(rows, math.ceil(rows / median(map(len, problem.order.values()))))
    fields: Fields = {"domains_per_step": min(sites, max(2, small_sites, math.ceil(sites / fewest_updates)))}
    if isinstance(problem.task, RowClasses) and recipe.get("head_init") != "probe":
        fields["head_init"] = "zeros"
    elif problem.task.row_losses:  # a text model has few updates, and targets may lie far from 0
        fields |= {"head_init": "probe", "probe_rows_per_domain": math.ceil(ROWS_FOR_A_FIRST_HEAD / sites)}
    return fields | ({"class_balanced": True} if problem.needs_threshold else {})


def _suit_images(
    problem: Problem, recipe: Fields, larger: list[Fields], reasons: list[str]
) -> tuple[Fields, list[Fields]]:
    """It changes `recipe`. Returns the view, and the larger recipes that the images have the pixels for."""
    smallest, given = recipe.pop("image_size"), users_fields(problem)
    as_made = override(recipe, given) | {"drop_last_stage": False, "image_size": None, "head_init": "random"}
    native = with_fallbacks(lambda own: build_trainer(own, problem), as_made)
    if not (is_timm_resnet(native.model) and problem.task.row_losses):
        recipe.pop("drop_last_stage", None)
    if not native.setup.runner.head:
        recipe.pop("head_init", None)
    if spread := measure_spread(problem.sources):
        recipe |= spread.augmentation()
        reasons.append(spread.describe())
    # A convolutional model works on smaller images than it was made for. A ViT has one convolution, and does not.
    is_convolutional = sum(isinstance(module, nn.Conv2d) for module in native.model.modules()) > 2
    if not (is_convolutional and (largest := native.setup.image_size) and (side := _typical_side(problem))):
        return {}, []
    recipe["image_size"] = size = min(smallest, largest)
    crops = problem.modality is IMAGES and "zoom_strength" not in recipe  # no crop suits sites that differ in size
    view = with_fallbacks(lambda own: find_view(own, problem, size, crops), override(recipe, given))
    recipe |= view | ({"random_rotation": True} if spread and spread.strength and view.get("random_turns") else {})
    most = min(largest, MOST_ENLARGEMENT * side * view.get("center_crop", 1))
    too_large = [place for place, each in enumerate(larger) if each.get("image_size", 0) > most]
    return view, larger[: min(too_large, default=None)]


def _view_of_probes(problem: Problem, view: Fields, is_default: bool) -> Fields:
    """Small images share the crop. On a CPU, the default models see them at half their size."""
    if not view or (_typical_side(problem) or 0) >= 1.5 * SMALL_PROBE_SIZE:
        return {}
    size = {"image_size": SMALL_PROBE_SIZE} if is_default and not accelerator(problem.given) else {}
    return size | {key: value for key, value in view.items() if key == "center_crop"}


def _typical_side(problem: Problem) -> float | None:
    return typical_traits(problem.sources, np.arange(len(problem.sources))).get(LONGER_SIDE)


def rows_per_update(recipe: Fields, problem: Problem) -> int:
    own = with_batch_for(recipe, len(problem.order))
    return own["domains_per_step"] * own["per_domain_batch_size"] * own.get("gradient_accumulation_steps", 1)


def full_length(recipe: Fields, problem: Problem) -> int:
    """The updates beyond which more are not expected to help."""
    by_epochs = recipe.get("num_train_epochs", 3) * problem.rows() / rows_per_update(recipe, problem)
    return recipe.get("max_steps") or max(FEWEST_UPDATES, math.ceil(by_epochs))


def can_end_at_any_update(recipe: Fields) -> bool:
    """Whether such a run, ended early, equals a shorter one."""
    shares = [recipe.get("warmup_steps", 0), recipe.get("method_start", 0)]
    is_constant = str(recipe.get("lr_scheduler_type")).startswith("constant") and not any(0 < s < 1 for s in shares)
    return is_constant and recipe.get("averaging") in ("ema", "none") and recipe["method"] not in ("sdt", "gga")


def of_length(recipe: Fields, updates: int) -> Fields:
    """The average is of about the last two fifths of such a run."""
    fields = {key: value for key, value in recipe.items() if key != "num_train_epochs"} | {"max_steps": updates}
    if "averaging" not in fields:
        fields |= {"averaging": "ema", "averaging_kwargs": {"decay": round(max(0, 1 - 5 / updates), 6)}}
    if fields.get("freeze_batchnorm") is False:
        # With ten batches, another draw of them moved a far site's score by up to five points.
        fields.setdefault("batchnorm_batches", min(updates, max(30, updates // 30), 100))
    return fields
