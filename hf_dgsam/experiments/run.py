"""One run from a recipe: load, split, train, score, save."""

from pathlib import Path
from typing import Any

import datasets

from ..common.files import without_local_paths, write_json, write_text
from ..common.recipe_files import dump_yaml
from ..common.version import VERSION
from ..config import DGConfig
from ..data.columns import fingerprint, read_domains
from ..data.provenance import read_provenance
from ..data.splits import leave_one_domain_out
from ..errors import require
from ..evaluation.metrics import summarize
from ..results import store
from ..trainer import DGTrainer
from ..training import checkpoints
from ..training.output_dir import require_no_earlier_run
from .history import HistoryCallback
from .recipe import Recipe, load_data, lora_config

SIGNATURE = "Trained with hf_dgsam"
"""Stands in the recipe and the card that a run writes."""


class Experiment:
    """Constructing one loads and checks everything, and changes nothing on disk but to create `output_dir`."""

    def __init__(self, recipe: Recipe) -> None:
        self.options, config = recipe.options, recipe.config
        self.output_dir = Path(config.output_dir)
        self.resume = _resume_point(config)
        if not self.resume and not config.overwrite_output_dir:
            require_no_earlier_run(self.output_dir)
        _require_no_files_of_the_users(self.output_dir)

        with config.main_process_first(desc="loading data"):
            self.dataset = load_data(self.options, config.domain_column)
        self.splits = self._split(config.seed, self.options.held_out_rows)
        scores_in_split = self.options.held_out_rows == "in" and self.options.score_checkpoints != "none"
        self._oracle_rows = self._split(config.seed, "out")["test"] if scores_in_split else []
        validation = self.splits["validation"] if len(self.splits["validation"]) else None
        require(
            validation is not None or config.eval_strategy == "no",
            "There are no validation rows to evaluate. Raise validation_fraction, or set eval_strategy to no.",
        )

        self.history = HistoryCallback(self._score_held_out, self.options.score_checkpoints, validation is not None)
        self.trainer = DGTrainer(
            model=self.options.model_name_or_path,
            args=config,
            train_dataset=self.splits["train"],
            eval_dataset=validation,
            callbacks=[self.history],
            peft_config=lora_config(self.options),
        )
        self.trainer.run_fields = recipe.run_fields | {"test_domain": read_provenance(self.splits["test"])["held_out"]}
        self.trainer.pushes_after_training = False  # the card waits for the held-out scores

    def _split(self, seed: int, held_out_rows: str) -> datasets.DatasetDict:
        options = self.options
        return leave_one_domain_out(
            self.dataset,
            options.test_domain,
            seed=seed,
            validation_fraction=options.validation_fraction,
            group_column=options.group_column,
            held_out_rows=held_out_rows,
        )

    def rows(self) -> dict[str, dict[str, int]]:
        return {name: read_domains(split, "domain").counts() for name, split in self.splits.items()}

    def _score_held_out(self) -> dict[str, Any]:
        parts = {"test": self.splits["test"], "oracle": self._oracle_rows}
        return {name: self.trainer.score(rows) for name, rows in parts.items() if len(rows)}

    def run(self) -> dict[str, Any]:
        """Returns the metrics of training."""
        trainer = self.trainer
        if self.resume is True and checkpoints.newest_complete(self.output_dir, quiet=True)[0] is None:
            self._start_afresh()
        training = trainer.train(resume_from_checkpoint=self.resume)
        trainer.save_model(_internal_call=True)
        if trainer.eval_dataset is not None:
            trainer.evaluate()
        if len(self.splits["test"]):
            trainer.evaluate(self.splits["test"], metric_key_prefix="test")
        oracle = {"oracle": trainer.score(self._oracle_rows)} if len(self._oracle_rows) else {}
        if trainer.is_world_process_zero():
            self._write_files(training.metrics, oracle)
        if trainer.args.push_to_hub:
            trainer.push_to_hub()
        return training.metrics

    def finished_before(self) -> dict[str, Any] | None:
        """The stored result, if this very run is asked to resume and has nothing left to do."""
        path = self.output_dir / store.FILE_NAME
        if self.resume is not True or self.trainer.args.push_to_hub or not path.is_file():
            return None
        stored, now = store.read_result(path), self._identity()
        for record in (stored, now):
            record["recipe"] = {key: value for key, value in record["recipe"].items() if key != "output_dir"}
        return stored if all(stored.get(key) == value for key, value in now.items()) else None

    def _identity(self) -> dict[str, Any]:
        record = self.trainer.run_record()
        return {
            "recipe": without_local_paths(record.recipe),
            "data": fingerprint(self.dataset, read_domains(self.dataset, "domain")),
            "world_size": record.devices,
            # A folder's name does not say which model it holds.
            **({"base_weights": record.base_weights} if Path(str(record.base_model)).is_dir() else {}),
        }

    def _start_afresh(self) -> None:
        """There is nothing to resume. Only checkpoints whose saving was cut short may be moved out of the way."""
        self.resume = False
        folders = checkpoints.list_checkpoints(self.output_dir)
        for folder in folders:
            require(
                not checkpoints.was_saved_to_the_end(folder),
                f"Cannot resume from {folder}: {checkpoints.find_fault(folder)}. Resuming needs save_only_model off, "
                "and one output_dir that all hosts share. To start again, move that folder away.",
            )
        self.trainer.accelerator.wait_for_everyone()
        if self.trainer.is_world_process_zero():
            checkpoints.set_aside(checkpoints.newest_complete(self.output_dir)[1])

    def _write_files(self, training: dict[str, Any], oracle: dict[str, Any]) -> None:
        record = self.trainer.run_record()
        excluded, rows = read_provenance(self.dataset)["excluded"], self.rows()
        write_text(self.output_dir / "recipe.yaml", f"# {SIGNATURE} {VERSION}.\n{dump_yaml(record.recipe)}")
        summary = {
            "seconds_per_update": self.history.seconds_per_update,
            "updates": record.updates,
            "weights": record.weights,
            "rows": rows,
            "excluded": excluded,
        }
        write_json(self.output_dir / "all_results.json", {**record.flat_scores(), **training, **summary})
        self.trainer.create_model_card()

        validation = record.scores.get("eval")
        final = {
            "validation": summarize(validation) if validation else None,
            "test": record.scores.get("test"),
            **oracle,
        }
        result = {
            "format_version": store.FORMAT_VERSION,
            "package_version": VERSION,
            **self._identity(),
            "averaging": record.averaging,
            **summary,
            "history": self.history.entries,
            "final": final,
        }
        write_json(self.output_dir / store.FILE_NAME, result)  # last, because it marks the run as finished


def _require_no_files_of_the_users(output_dir: Path) -> None:
    for path in (output_dir / "README.md", output_dir / "recipe.yaml"):
        require(
            not path.is_file() or SIGNATURE.encode() in path.read_bytes(),
            f"The run would overwrite your {path}. Choose another output_dir, or rename that file.",
        )


def _resume_point(config: DGConfig) -> bool | str:
    value = config.resume_from_checkpoint
    words: dict[str, bool | str] = {"true": True, "false": False, "none": False}
    return words.get(str(value).lower(), str(value))
