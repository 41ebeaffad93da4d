"""Model soups: the mean of the weights of runs that share their start and their classes."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import numpy as np

from ..callbacks.averaging import Mean
from ..common.files import explaining_failed_writes, read_json, write_json, write_text
from ..common.options import RunOptions
from ..common.recipe_files import read_recipe
from ..common.types import Fields
from ..config import DGConfig
from ..data.batching.loaders import scoring_batches
from ..data.contents import digest_of_contents, fingerprint
from ..data.groups import links_between_rows, remove_seen_rows, with_groups
from ..data.source_labels import as_settled, as_sources_define_it
from ..data.sources import load_data
from ..data.splits import leave_one_domain_out
from ..data.tables.columns import arrow_column, read_domains
from ..data.tables.provenance import read_provenance
from ..data.tables.raw import new_fingerprint
from ..errors import require
from ..metrics.summaries import require_finite
from ..models.batchnorm import batchnorm_layers, pool_statistics
from ..models.families import class_layers
from ..models.labels import label_names, mark_as_trained, store_thresholds, stored_thresholds
from ..models.loading import learnt_classes, load_config, load_trained
from ..models.vision import array_channels
from ..reports.description import domains_trained_on, read_description, write_description
from ..reports.hub.card import build_card
from ..reports.hub.redact import redact
from ..reports.record import RunRecord
from ..reports.reference import write_reference
from ..reports.selection import Criterion
from ..reports.store import FILE_NAME, Result, read_result
from ..tasks.setup import auto_class
from ..trainer.base import DGTrainer
from ..trainer.calibration import calibrate
from ..trainer.held_out import SPLIT_FIELDS, split_of
from ..trainer.output_dir import RunFolder
from ..trainer.profile import measure_sources
from ..trainer.resume import claimed
from ..trainer.runs.recipe import check_fields
from .model import SavedModel

CITATION = "Wortsman et al. Model Soups: Averaging Weights of Multiple Fine-Tuned Models Improves Accuracy. 2022."
CALIBRATION = ("calibrate", "choose_thresholds", "min_sensitivity")
BATCHNORM_ROWS, BATCHNORM_BATCH = 2048, 32
ROW = "hf_dgsam_row"


@dataclass(frozen=True)
class Ingredient:
    folder: Path
    result: Result
    recipe: Fields

    @classmethod
    def read(cls, folder: Path) -> "Ingredient":
        require((folder / FILE_NAME).is_file(), f"{folder} holds no finished run of `hf-dgsam train`.")
        require(any(folder.glob("*.safetensors")), f"{folder} holds no weights. In a sweep, set keep_weights.")
        return cls(folder, read_result(folder / FILE_NAME), read_recipe(folder / "recipe.yaml"))

    def facts(self) -> dict[str, object]:
        """What the runs of one soup must share."""
        config = read_json(self.folder / "config.json", "Train that run again.")
        start = self.result.get("start") or self.result.get("base_weights") or self.recipe["model_name_or_path"]
        sizes = [self.recipe.get(key) for key in ("image_size", "max_length")]
        return {
            "classes": config.get("id2label") or config.get("label_names"),
            "start": start,
            "data": self.result["data"],
            "input size": sizes,
            "architecture": [self.recipe.get(key) or None for key in ("center_crop", "drop_last_stage")],
            "pooling": config.get("text_pooling"),
            "arrays' statistics": config.get("array_format"),
        }

    def load_data(self, moved: Fields) -> datasets.Dataset:
        fields = {key: value for key, value in (self.recipe | moved).items() if hasattr(RunOptions, key)}
        options = RunOptions(**check_fields(fields))
        dataset = load_data(options, self.recipe.get("domain_column", "domain"))
        is_same_data = fingerprint(dataset, read_domains(dataset, "domain")) == self.result["data"]
        is_same_data &= self.result.get("contents") in (None, digest_of_contents(dataset))
        require(is_same_data, f"{options.dataset_name} is not the data that the runs had. Give that as --dataset_name.")
        return dataset


def make_soup(folders: Sequence[Path], output_dir: Path, greedy: bool, moved: Fields, batch_size: int) -> RunRecord:
    """`moved` has the fields that say where the runs' data is now, if it has moved."""
    runs = [Ingredient.read(folder) for folder in sorted({folder.resolve() for folder in folders})]
    _require_alike(runs)
    target = RunFolder(output_dir)
    with claimed(str(output_dir), rank=0), tempfile.TemporaryDirectory() as scratch:
        target.require_no_earlier_run()
        target.require_replaceable_run()
        dataset = runs[0].load_data(moved)
        saved, shared = SavedModel.load(str(runs[0].folder), dataset), _shared_recipe(runs)
        store_thresholds(saved.model, None)
        positive, *others = {getattr(load_config(str(run.folder)), "positive_class", None) for run in runs}
        mark_as_trained(saved.model, None if others else positive)
        outside = runs[0].recipe | {"domain_column": "domain"}
        rows = _rows_for_soup(runs, as_settled(as_sources_define_it(dataset, outside, lambda: saved.classes)))
        group_column = shared.get("worst_group_column")
        args = DGConfig(scratch, per_device_eval_batch_size=batch_size, worst_group_column=group_column)
        scorer = DGTrainer(saved.model, args, processing_class=saved.processor, eval_dataset=rows["train"])

        def validate(chosen: list[Ingredient]) -> float:
            _load_mean(saved, chosen, scorer, rows["train"])
            return Criterion.of(shared).score_of_domains(scorer.score(rows["validation"]))

        require(
            len(rows["validation"]) or not greedy,
            "No row validates in all the runs, so nothing can choose among them. Give them one seed.",
        )
        chosen = _choose_greedily(runs, validate) if greedy else runs
        _load_mean(saved, chosen, scorer, rows["train"])
        fitted = _calibrate(saved, chosen, scorer, rows["validation"])
        scored = {"eval": rows["validation"], "test": rows["test"]}
        scores = {prefix: require_finite(scorer.score(own)) for prefix, own in scored.items() if len(own)}
        record = replace(_record(runs, chosen, greedy, saved, rows), scores=scores, chosen=fitted)
        descriptions = [read_description(str(run.folder)) for run in runs]
        hide_names = any(each.hide_names for each in descriptions)
        with scorer.evaluator() as evaluator:
            sources = read_domains(rows["train"], "domain")
            reference = measure_sources(saved.model, evaluator, rows["train"], sources, scores.get("eval", {}))
        splits = [split_of(run.result) for run in chosen]
        split = splits[0] if splits.count(splits[0]) == len(splits) else {}
        summary = {"weights": record.weights, "held_out": record.held_out, "runs": [run.folder.name for run in chosen]}
        known = [*reference.domains, *(name for run in chosen for name in domains_trained_on(str(run.folder)))]
        with explaining_failed_writes(output_dir), target.publishing(guarded=True) as staging:
            scorer.export(staging)
            write_reference(staging, replace(reference, domains=list(dict.fromkeys(known))))
            write_description(staging, replace(descriptions[0], hide_names=hide_names))
            write_text(staging / "README.md", str(build_card(redact(record, hide_names), output_dir.absolute().name)))
            write_json(staging / "all_results.json", record.flat_scores() | summary | {"split": split})
    return record


def _require_alike(runs: list[Ingredient]) -> None:
    require(len(runs) > 1, "A soup needs two runs or more.")
    first = runs[0].facts()
    for run in runs[1:]:
        for name, value in run.facts().items():
            require(
                value == first[name],
                f"{run.folder} and {runs[0].folder} differ in their {name}, so their weights cannot be averaged.",
            )
    heads = {(init := run.recipe.get("head_init", "random"), init == "random" and run.recipe["seed"]) for run in runs}
    base, classes = str(runs[0].recipe["model_name_or_path"]), label_names(load_config(str(runs[0].folder)))
    require(
        len(heads) == 1 or ({init for init, _ in heads} == {"random"} and learnt_classes(base) == classes),
        "The runs started from different heads, whose mean means nothing. Give them one seed, or head_init: probe.",
    )


def _rows_for_soup(runs: list[Ingredient], dataset: datasets.Dataset) -> dict[str, datasets.Dataset]:
    """A row trains if it did in any run, and is held out only if it was in all. Others that a run used validate."""
    numbered = dataset.add_column(ROW, np.arange(len(dataset)), new_fingerprint=new_fingerprint())
    trained, tested = np.zeros(len(dataset), dtype=bool), np.ones(len(dataset), dtype=bool)
    used, validated = trained.copy(), tested.copy()
    for run in runs:
        own = {key: run.recipe[key] for key in SPLIT_FIELDS if key in run.recipe}
        splits = leave_one_domain_out(numbered, run.recipe.get("test_domain"), seed=run.recipe["seed"], **own)
        trained[arrow_column(splits["train"], ROW).to_numpy()] = True
        for split in splits.values():
            used[arrow_column(split, ROW).to_numpy()] = True
        validated &= np.isin(np.arange(len(dataset)), arrow_column(splits["validation"], ROW).to_numpy())
        tested &= np.isin(np.arange(len(dataset)), arrow_column(splits["test"], ROW).to_numpy())
    domains = read_domains(dataset, "domain")
    in_source = np.isin(domains.ids, domains.ids[trained])
    masks = {"train": trained, "validation": validated | (in_source & used & ~trained), "test": tested}
    dataset = with_groups(dataset, runs[0].recipe.get("group_column"))
    if not all(run.recipe["independent_rows"] for run in runs):  # what one run left out may be a copy of another's rows
        remove_seen_rows(masks, links_between_rows(dataset), domains)
    return {name: dataset.select(np.flatnonzero(mask), keep_in_memory=True) for name, mask in masks.items()}


def _load_mean(saved: SavedModel, runs: list[Ingredient], scorer: DGTrainer, train: datasets.Dataset) -> None:
    mean = Mean()
    for run in runs:
        weights = load_trained(str(run.folder), auto_class(saved.task, saved.modality)).state_dict()
        averaged = {name: tensor for name, tensor in weights.items() if tensor.is_floating_point()}
        mean.add(list(averaged.values()))
    saved.model.load_state_dict(weights | dict(zip(averaged, mean.tensors, strict=True)))
    if runs[1:] and any(run.recipe.get("freeze_batchnorm") is False for run in runs):
        rows = np.random.default_rng(0).permutation(len(train))[:BATCHNORM_ROWS]
        batches = [each.tolist() for each in np.array_split(rows, max(1, len(rows) // BATCHNORM_BATCH))]
        inputs = scoring_batches(scorer.reader_for(train), batches, scorer.args)
        pool_statistics(saved.model, batchnorm_layers(saved.model), lambda batch: saved.model(**batch), inputs)


def _calibrate(
    saved: SavedModel, runs: list[Ingredient], scorer: DGTrainer, rows: datasets.Dataset
) -> dict[str, float]:
    """What was fitted to any of the runs is fitted again to their mean."""
    wanted: Fields = {name: max(run.recipe.get(name) or 0 for run in runs) for name in CALIBRATION}
    given = [run.recipe.get("thresholds") for run in runs]
    require(given.count(given[0]) == len(runs), "The runs were given different thresholds. Give them the same.")
    store_thresholds(saved.model, given[0])
    if not any(wanted.values()):
        return {}
    require(len(rows), "No row validates in all the runs, so the soup cannot be calibrated. Give them one seed.")
    head = saved.model.get_submodule(class_layers(saved.model, len(saved.classes))[-1])
    with scorer.evaluator() as evaluator:
        return calibrate(saved.model, head, saved.task, evaluator, rows, *wanted.values())


def _shared_recipe(runs: list[Ingredient]) -> Fields:
    return {key: value for key, value in runs[0].recipe.items() if all(run.recipe.get(key) == value for run in runs)}


def _choose_greedily(runs: list[Ingredient], validate: Callable[[list[Ingredient]], float]) -> list[Ingredient]:
    """From the best run down, each joins unless it lowers the validation score."""
    (best, first), *rest = sorted(((validate([run]), run) for run in runs), key=lambda pair: -pair[0])
    chosen = [first]
    for _, run in rest:
        if (score := validate([*chosen, run])) >= best:
            best, chosen = score, [*chosen, run]
    return chosen


def _record(
    runs: list[Ingredient], chosen: list[Ingredient], greedy: bool, saved: SavedModel, rows: dict[str, datasets.Dataset]
) -> RunRecord:
    held_out, provenance = read_domains(rows["test"], "domain").names, read_provenance(rows["train"])
    how = f", chosen greedily from {len(runs)} on the validation rows, which flatters their score" if greedy else ""
    return RunRecord(
        recipe=_shared_recipe(chosen) | {"test_domain": held_out},
        source_rows=read_domains(rows["train"], "domain").counts(),
        held_out=held_out,
        updates=sum(run.result["updates"] for run in chosen),
        devices=chosen[0].result["world_size"],
        weights=f"The mean of the weights of {len(chosen)} run(s){how}.",
        citations=[CITATION],
        labels=label_names(saved.model) if saved.task.labels.are_classes else None,
        pipeline_tag=saved.task.model.architecture(saved.modality).pipeline_tag,
        channels=array_channels(saved.model),
        task=saved.task.name,
        modality=saved.modality.name,
        base_model=runs[0].recipe["model_name_or_path"],
        base_weights=runs[0].result.get("start"),
        dataset_source=provenance.get("source"),
        dataset_id=provenance.get("hub_id"),
        warnings=list(dict.fromkeys(warning for run in chosen for warning in run.result.get("warnings", []))),
        thresholds=stored_thresholds(saved.model),
        positive_class=saved.outputs().positive_class,
        ingredients=len(chosen),
    )
