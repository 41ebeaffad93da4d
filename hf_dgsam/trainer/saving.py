"""The layer of `DGTrainer` that saves and publishes a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, ModelCard

from ..common.files import explaining_failed_writes, remove, write_text
from ..common.randomness import forked_random
from ..errors import NonFiniteError
from ..models.adapters import is_peft_model
from ..models.batchnorm import batchnorm_layers
from ..models.export import export_model
from ..models.processors import Processor
from ..reports.description import DataDescription, domains_trained_on, read_description, write_description
from ..reports.hub import publish
from ..reports.hub.card import build_card
from ..reports.hub.publish import Destination
from ..reports.hub.redact import redact
from ..reports.record import RunRecord
from ..reports.reference import Reference, write_reference
from . import checkpoints
from .output_dir import RunFolder
from .profile import measure_sources
from .recording import record_run
from .resume import claimed, on_first_rank
from .scoring import ScoringTrainer


class SavingTrainer(ScoringTrainer):
    _replaced_checkpoints: Sequence[Path] = ()
    _holds_output_dir = False

    def run_record(self) -> RunRecord:
        """Describe what has happened so far.

        Returns:
            The resolved recipe, the scores, and which weights the model holds.
        """
        return record_run(self.setup, self.state, self.scores, self._guessing, self._chosen, self.run_fields)

    @property
    def processor_to_save(self) -> Processor | None:
        return self.processing_class or getattr(self.data_collator, "tokenizer", None)

    def export(self, folder: Path, checkpoint: bool = False) -> None:
        """Write the model and its processor into an empty folder."""
        export_model(
            self.model, self.processor_to_save, folder, checkpoint=checkpoint, merge_adapter=self.args.merge_adapter
        )
        if is_peft_model(self.model):
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank card

    @property
    def hides_names(self) -> bool:
        """The choice belongs to a model, so it passes to those that start from it."""
        base = self.prepared.base_model if self.prepared.is_ours else None
        return bool(self.args.hide_domain_names or (base and read_description(base).hide_names))

    def measure_sources(self) -> Reference:
        """What the model needs at a new site. Of rows that a script has prepared, only their domains are known."""
        train, base = self.train_dataset, self.prepared.base_model
        if train is None:
            return Reference()
        reference = Reference(domains=(domains := self.setup.domains).names)
        if self.setup.reader.encoder and self.setup.reader.runs_only_our_code:
            scoring = self.evaluator(cached=not batchnorm_layers(self.model))
            with suppress(NonFiniteError), scoring as evaluator, forked_random(self.args.device):  # it is saved anyway
                reference = measure_sources(self.model, evaluator, train, domains, self.scores.get("eval", {}))
        return replace(reference, domains=list(dict.fromkeys([*domains.names, *domains_trained_on(base or "?")])))

    def export_for_new_sites(self, folder: Path, reference: Reference | None) -> None:
        """As `export` and, given a `reference`, with the files that every command starts from."""
        self.export(folder)
        if reference and self.train_dataset is not None and hasattr(self.model, "config"):
            write_reference(folder, reference)
            write_description(folder, DataDescription.of(self.train_dataset, self.hides_names))

    @contextmanager
    def holding_output_dir(self) -> Iterator[None]:
        """Refuse other runs in `output_dir`. `train` does this by itself; a script may hold it for longer."""
        held = self._holds_output_dir
        with nullcontext() if held else claimed(self.args.output_dir, self.args.process_index):
            self._holds_output_dir = True
            try:
                yield
            finally:
                self._holds_output_dir = held

    @contextmanager
    def _replacing_earlier_run(self, checkpoint: Path | None) -> Iterator[None]:
        """With `overwrite_output_dir`, the earlier run goes only once this one has something to put in its place."""
        folder = RunFolder(self.args.output_dir)
        is_continued = checkpoint is not None and checkpoint.resolve().parent == folder.path.resolve()
        replaces = self.args.overwrite_output_dir and not is_continued
        self._replaced_checkpoints = folder.earlier_checkpoints() if replaces else []
        try:
            yield
            self._remove_replaced_checkpoints()
        finally:
            self._replaced_checkpoints = []
        if replaces and not self.is_run_by_command:  # whose model replaces the earlier one when it is saved
            on_first_rank(folder.remove_earlier_model, self.args.process_index)

    def _remove_replaced_checkpoints(self) -> None:
        if self.args.overwrite_output_dir:
            on_first_rank(partial(remove, self._replaced_checkpoints), self.args.process_index)
        self._replaced_checkpoints = []

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model and its processor. The arguments are not pickled, since they may hold a token.

        Args:
            output_dir: Default: the run's own.
        """
        folder = Path(output_dir or self.args.output_dir)
        if self._hooks is not None and _internal_call and folder.name.startswith("checkpoint-"):
            self._hooks.shared.engine.settle()
            self._remove_replaced_checkpoints()
            self._hooks.checkpoint_being_saved = folder
            checkpoints.begin(folder)
            if self.args.should_save:
                self.export(folder, checkpoint=True)
            if not self.args.save_only_model:
                self._hooks.save_extra_state(folder, self.state.global_step)
        elif self.args.should_save:
            current = self._files_about_model if folder.resolve() == Path(self.args.output_dir).resolve() else ()
            reference = self.measure_sources() if self._hooks is None else None  # not in the midst of training
            publishing = RunFolder(folder).publishing(guarded=False, current=current)
            with explaining_failed_writes(folder), publishing as staging:
                self.export_for_new_sites(staging, reference)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, and check the right to write to it."""
        if self.is_world_process_zero():
            self.hub_model_id = publish.open_repository(Destination.of(self.args, token, private))

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        super().save_metrics(split, metrics, combined)
        written = [f"{split}_results.json", "all_results.json"] if combined else [f"{split}_results.json"]
        for name in written if self.is_world_process_zero() else []:
            RunFolder(self.args.output_dir).adopt(name)
            self._files_about_model.add(name)

    def model_card(self, **card_fields: Any) -> ModelCard:
        record = redact(self.run_record(), self.hides_names)
        return build_card(record, self.hub_model_id or Destination.of(self.args).name, **card_fields)

    def create_model_card(self, **card_fields: Any) -> None:
        if self.is_world_process_zero():
            with RunFolder(self.args.output_dir).publishing(guarded=False) as staging:
                write_text(staging / "README.md", str(self.model_card(**card_fields)))
            self._files_about_model.add("README.md")

    def _validate_for_card(self) -> None:
        if "eval" not in self.scores and self.eval_dataset is not None and len(self.eval_dataset):
            self.evaluate()

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> CommitInfo | None:
        """Upload the model, its processor, recipe, results and card. It always blocks, so that a failure shows.

        Args:
            commit_message: Of the one commit that holds all the files.
            blocking: Has no effect.
            token: Default: `hub_token`, or the one that you are logged in with.
            revision: A branch, which is created if need be.
            private: Whether the repository must be private. One that exists must agree.
            **card_fields: As for `Trainer.create_model_card`.

        Returns:
            The commit, or None on all ranks but the first.
        """
        if self.args.world_size == 1:  # scripts often push from the first rank alone, which would then wait forever
            self._validate_for_card()
        if not self.is_run_by_command:
            self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        output_dir, destination = Path(self.args.output_dir), Destination.of(self.args, token, private, revision)
        destination = replace(destination, name=self.hub_model_id or destination.name)
        if self.hub_model_id is None or destination.private is not None:
            advice = f"The model is saved in {output_dir}. Then call push_to_hub() again."
            self.hub_model_id = publish.open_repository(destination, advice)
        card = partial(build_card, repo_id=self.hub_model_id, **card_fields)
        folder = publish.stage(output_dir, self.export, self.run_record(), card, self.hides_names)
        return publish.upload(folder, self.hub_model_id, destination, commit_message)
