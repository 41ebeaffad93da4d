"""One run from a recipe: load, split, train, score, save."""

import logging
from functools import partial
from pathlib import Path

import datasets

from ...common.files import explaining_failed_writes, write_json, write_text
from ...common.recipe_files import dump_yaml, with_added_settings
from ...common.types import Fields, Json
from ...common.version import SIGNATURE, VERSION
from ...config import DGConfig
from ...data.contents import digest_of_contents, fingerprint
from ...data.source_labels import as_settled, as_sources_define_it
from ...data.sources import load_data
from ...data.splits import leave_one_domain_out, splits_row_by_row
from ...data.tables.columns import read_domains, read_groups
from ...data.tables.provenance import read_provenance
from ...errors import UsageError, require
from ...metrics.details import details_of, stored_details
from ...metrics.summaries import Scores, groups_of, require_finite, summarize
from ...metrics.table import BUILT_IN_METRICS, default_metric, metric_named
from ...models.batchnorm import batchnorm_layers
from ...models.export import export_small_files
from ...models.labels import label_names
from ...models.loading import learnt_classes, load_config, settings_digest
from ...reports import store
from ...reports.description import read_description
from ...reports.record import public_recipe
from ...reports.selection import Criterion
from ...reports.store import ADAPTED_OUTPUTS, HELD_OUT_OUTPUTS, Result, write_outputs
from ...tasks import task_of_data
from .. import checkpoints
from ..base import DGTrainer
from ..held_out import SPLIT_FIELDS, require_unseen_by
from ..output_dir import DESCRIPTIONS, FOR_NEW_SITES, SCORES, RunFolder
from ..profile import score_adapted
from ..resume import on_first_rank
from .callbacks import HistoryCallback, TimeLimit
from .recipe import Recipe, idle_options, lora_config

logger = logging.getLogger(__name__)


class Experiment:
    """Constructing one loads and checks everything, and changes nothing on disk but to create `output_dir`."""

    def __init__(self, recipe: Recipe, dataset: datasets.Dataset | None = None) -> None:
        """`dataset` is the recipe's data, if that has been loaded already."""
        self.options, config = recipe.options, recipe.config
        self.output_dir = Path(config.output_dir)
        self.resume = _resume_point(config)
        self._folder = RunFolder(self.output_dir)
        self._on_first_rank = partial(on_first_rank, rank=config.process_index)
        self._on_first_rank(lambda: self._check_folder(bool(self.resume or config.overwrite_output_dir)))
        for notice in idle_options(recipe):
            logger.warning(notice)

        trained = read_description(str(self.options.model_name_or_path)).for_further_training()
        with config.main_process_first(desc="loading data"):
            if dataset is None:
                dataset = load_data(self.options, config.domain_column, trained=trained)
        self.dataset: datasets.Dataset = dataset
        self.options.group_column = self.options.group_column or trained.find("group", self.dataset.column_names)
        fields = vars(self.options) | {"head_init": config.head_init}
        self._rows = as_settled(as_sources_define_it(self.dataset, fields, self._known_classes))
        independent = self.options.independent_rows
        independent = True if independent is None and self._continues_a_row_by_row_split() else independent
        self.options.independent_rows = splits_row_by_row(self._rows, independent, self.options.held_out_rows)
        self.splits = self._split(config.seed, self.options.held_out_rows)
        require_unseen_by(self.options, self.dataset, self.splits, config.seed)
        scores_in_split = self.options.held_out_rows == "in" and self.options.score_checkpoints != "none"
        self._oracle_rows = self._split(config.seed, "out")["test"] if scores_in_split else []
        validation = self.splits["validation"] if len(self.splits["validation"]) else None
        require(
            validation is not None or config.eval_strategy == "no",
            "There are no validation rows to evaluate. Raise validation_fraction, or set eval_strategy to no.",
        )

        if config.worst_group_column:  # now, though perhaps only the held-out rows are scored
            read_groups(self.splits["test"], config.worst_group_column)
        self._criterion = Criterion.of(config.changed_fields())
        self.history = HistoryCallback(
            self._score_held_out, self.options.score_checkpoints, validation is not None, self._criterion
        )
        self.trainer = DGTrainer(
            model=self.options.model_name_or_path,
            args=config,
            train_dataset=self.splits["train"],
            eval_dataset=validation,
            callbacks=[self.history],
            peft_config=lora_config(self.options),
        )
        held_out = read_provenance(self.splits["test"])["held_out"]
        resolved = {"test_domain": held_out, "independent_rows": self.options.independent_rows}
        self.trainer.run_fields = recipe.run_fields | resolved
        if (seconds := self.trainer.run_fields.pop("max_train_seconds", None)) is not None:
            require(config.world_size == 1, "max_train_seconds works on one device. Set max_steps.")
            self.trainer.add_callback(TimeLimit(seconds, self.trainer.run_fields))
        self.trainer.is_run_by_command = True

    def _check_folder(self, may_hold_a_run: bool) -> None:
        """Before the data is loaded. `train` looks again, once it holds the folder."""
        self._folder.require_ours([self.output_dir / name for name in (*DESCRIPTIONS, *SCORES, *FOR_NEW_SITES)])
        # Resuming moves a broken checkpoint aside, and deletes none.
        self._folder.require_ours(path for path in self._folder.earlier_run() if not (self.resume and path.is_dir()))
        if not may_hold_a_run:
            self._folder.require_no_earlier_run()

    def _continues_a_row_by_row_split(self) -> bool:
        """Such as any run's of the first releases."""
        if self.resume is True and (path := self.output_dir / store.FILE_NAME).is_file():
            return bool(store.read_result(path)["recipe"]["independent_rows"])
        newest = self._checkpoints()[:1]
        return any("normalize_by_domain" not in checkpoints.read_header(each)["signature"] for each in newest)

    def _checkpoints(self) -> list[Path]:
        """Those that the run may resume from, the newest first."""
        given = [Path(self.resume)] if isinstance(self.resume, str) else checkpoints.list_checkpoints(self.output_dir)
        return [each for each in given if self.resume and checkpoints.find_fault(each) is None]

    def _known_classes(self) -> list[str]:
        """Of the base model, and of the checkpoints to resume from."""
        stored = [load_config(str(each)) for each in self._checkpoints() if (each / "config.json").is_file()]
        resumed = [name for each in stored for name in label_names(each) or ()]
        return [*learnt_classes(str(self.options.model_name_or_path)), *resumed]

    def _split(self, seed: int, held_out_rows: str) -> datasets.DatasetDict:
        settings: Fields = {name: getattr(self.options, name) for name in SPLIT_FIELDS}
        settings["held_out_rows"] = held_out_rows
        return leave_one_domain_out(self._rows, self.options.test_domain, seed=seed, **settings)

    def rows(self) -> dict[str, dict[str, int]]:
        return {name: read_domains(split, "domain").counts() for name, split in self.splits.items()}

    def _score_held_out(self) -> Json:
        parts = {"test": self.splits["test"], "oracle": self._oracle_rows}
        scores = {name: self.trainer.score(rows) for name, rows in parts.items() if len(rows)}
        return scores | _test_groups(scores.get("test"))

    def run(self, keep_model: bool = True) -> Json:
        """Returns the metrics of training. Without `keep_model`, only the recipe and the results are written."""
        trainer = self.trainer
        with trainer.holding_output_dir():
            small_files = partial(export_small_files, trainer.model, trainer.processor_to_save)
            self._on_first_rank(lambda: self._folder.require_room_for(small_files))
            self.resume = self.resume and self._on_first_rank(self._resume_or_start_afresh)
            training = trainer.train(resume_from_checkpoint=self.resume)
            try:
                oracle = self._score()
            except UsageError as error:  # such as an unreadable held-out image, which must not cost the weights
                trainer.save_model(_internal_call=True)
                raise UsageError(f"{error} The model is saved in {self.output_dir}, without scores.") from error
            if trainer.is_world_process_zero():
                self._publish(keep_model, training.metrics, oracle)
            elif trainer.args.should_save:
                trainer.save_model(_internal_call=True)
            if trainer.args.push_to_hub:
                trainer.push_to_hub()
        return training.metrics

    def _score(self) -> dict[str, Scores]:
        """Leaves the scores with the trainer, but for the oracle's, which it returns."""
        trainer = self.trainer
        if trainer.eval_dataset is not None:
            trainer.evaluate()
        if len(self.splits["test"]):
            trainer.evaluate(self.splits["test"], metric_key_prefix="test")
        if not trainer.scores:  # the last update may have ruined the weights
            require_finite(trainer.score(self.splits["train"].select(range(min(8, len(self.splits["train"]))))))
        for scores in trainer.scores.values():
            require_finite(scores)
        return {"oracle": trainer.score(self._oracle_rows)} if len(self._oracle_rows) else {}

    def _publish(self, keep_model: bool, training: Json, oracle: Json) -> None:
        trainer, test = self.trainer, self.splits["test"]
        adapts = self.options.score_adapted and len(test) and batchnorm_layers(trainer.model)
        reference = trainer.measure_sources() if keep_model or adapts else None
        adapted: Json = {}
        if reference and adapts:
            with trainer.evaluator(cached=False) as evaluator:
                adapted = score_adapted(trainer.model, evaluator, test, trainer.scores["test"], reference)
        with self._folder.publishing(guarded=True, stale=()) as staging, explaining_failed_writes(self.output_dir):
            if keep_model:
                trainer.export_for_new_sites(staging, reference)
                write_text(staging / "README.md", str(trainer.model_card()))
            self._write_files(staging, training, oracle | adapted)

    def finished_before(self) -> Json | None:
        """The stored result, if this very run is asked to resume and has nothing left to do."""
        return self._on_first_rank(self._stored_result)

    def _stored_result(self) -> Result | None:
        path = self.output_dir / store.FILE_NAME
        if self.resume is not True or self.trainer.args.push_to_hub or not path.is_file():
            return None
        stored, now = store.read_result(path), self._identity()
        for record in (stored, now):
            recipe = with_added_settings(record["recipe"])
            record["recipe"] = {key: value for key, value in recipe.items() if key != "output_dir"}
        is_same = all((now | {"base_weights": None} | stored)[key] == value for key, value in now.items())
        is_whole = self._folder.has_whole_model() or not self._folder.holds_a_model()  # a sweep keeps no weights
        return stored if is_same and is_whole and not self._folder.foreign(self._folder.earlier_run()) else None

    def _identity(self) -> Json:
        record = self.trainer.run_record()
        recipe = public_recipe(record.recipe)
        metric = metric_named(default_metric([each.name for each in task_of_data(self._rows).metrics]))
        if metric.name not in BUILT_IN_METRICS and not recipe.get("metric_for_best_model"):
            # A report does not load the user's task, and must choose as this run did.
            recipe |= {"metric_for_best_model": metric.name, "greater_is_better": not metric.lower_is_better}
        return {
            "recipe": recipe,
            "data": fingerprint(self.dataset, read_domains(self.dataset, "domain")),
            "contents": digest_of_contents(self.dataset),
            "world_size": record.devices,
            # A folder's name does not say which model it holds.
            **({"base_weights": record.base_weights} if Path(str(record.base_model)).is_dir() else {}),
            **({"base_settings": own} if (own := settings_digest(str(record.base_model))) else {}),
        }

    def _resume_or_start_afresh(self) -> bool | str:
        """With nothing to resume, only what a kill has left unfinished may be moved out of the way."""
        if self.resume is not True or checkpoints.newest_complete(self.output_dir, quiet=True)[0] is not None:
            return self.resume
        for folder in checkpoints.list_checkpoints(self.output_dir):
            require(
                not checkpoints.was_saved_to_the_end(folder),
                f"Cannot resume from {folder}: {checkpoints.find_fault(folder)}. Resuming needs save_only_model off, "
                "and one output_dir that all hosts share. To start again, move that folder away.",
            )
        checkpoints.set_aside(checkpoints.newest_complete(self.output_dir)[1])
        if self._folder.was_cut_short():
            logger.info(
                "The run in %s was stopped as it finished, and has no checkpoint. Starting again.", self.output_dir
            )
            self._folder.require_not_the_start(self.options.model_name_or_path)
            self._folder.remove_earlier_model()
        return False

    def _write_files(self, folder: Path, training: Json, further_scores: Json) -> None:
        record = self.trainer.run_record()
        excluded, rows = read_provenance(self.dataset)["excluded"], self.rows()
        write_recipe(folder, record.recipe)
        summary = {
            "seconds_per_update": self.history.seconds_per_update,
            "updates": record.updates,
            "weights": record.weights,
            "rows": rows,
            "excluded": excluded,
            "warnings": record.warnings,
            **({"chosen": record.chosen} if record.chosen else {}),
        }
        write_json(folder / "all_results.json", {**record.flat_scores(), **training, **summary})

        validation = record.scores.get("eval")
        final = {
            "validation": summarize(validation) | self._criterion.values_in(validation) if validation else None,
            "test": record.scores.get("test"),
            **_test_groups(record.scores.get("test")),
            **further_scores,
        }
        result = {
            "format_version": store.FORMAT_VERSION,
            "package_version": VERSION,
            **self._identity(),
            "start": record.base_weights,
            "averaging": record.averaging,
            **summary,
            "history": self.history.entries,
            "final": final,
            "validation_domains": validation,
            "classes": record.labels,
            "details": {
                split: stored_details(record.scores[prefix])
                for prefix, split in (("eval", "validation"), ("test", "test"))
                if prefix in record.scores
            },
        }
        write_json(folder / store.FILE_NAME, result)
        _write_kept_outputs(folder / HELD_OUT_OUTPUTS, record.scores.get("test") or validation or {})
        _write_kept_outputs(folder / ADAPTED_OUTPUTS, further_scores.get("test_adapted", {}))


def _write_kept_outputs(path: Path, scores: Scores) -> None:
    kept = {name: own for name, each in scores.items() if (own := details_of(each)) and own.outputs}
    if outputs := {name: own.outputs for name, own in kept.items() if own.outputs}:
        write_outputs(path, outputs, [own.group_ids for own in kept.values() if own.group_ids is not None])


def _test_groups(scores: Scores | None) -> dict[str, Scores]:
    return {"test_groups": groups} if (groups := groups_of(scores or {})) else {}


def write_recipe(folder: Path, recipe: Fields) -> None:
    write_text(folder / "recipe.yaml", f"# {SIGNATURE} {VERSION}.\n{dump_yaml(recipe)}")


def _resume_point(config: DGConfig) -> bool | str:
    value = config.resume_from_checkpoint
    words: dict[str, bool | str] = {"true": True, "false": False, "none": False}
    return words.get(str(value).lower(), str(value))
