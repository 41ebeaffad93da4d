import threading
from types import SimpleNamespace

import pytest
from torch.testing import assert_close
from transformers import TrainerCallback

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.batching import loaders
from hf_dgsam.data.batching.collate import RowReader
from hf_dgsam.data.batching.loaders import TrainingRows
from hf_dgsam.trainer import data_wait
from tests.helpers import make_trainer, trained, vector_data

pytestmark = pytest.mark.slow


@pytest.fixture
def reading_threads(monkeypatch):
    """The names of the threads that have read rows."""
    names, real = set(), RowReader.read
    monkeypatch.setattr(RowReader, "read", lambda *args: (names.add(threading.current_thread().name), real(*args))[1])
    return names


@pytest.mark.parametrize("kind", ["vit", "text"])
@pytest.mark.parametrize("cores", [0, 5])
def test_threads_give_the_same_batches_bit_for_bit(
    kind, cores, models, image_folder, text_table, monkeypatch, reading_threads
):
    monkeypatch.setattr(loaders, "free_cores", lambda device: cores)
    data = load_domain_dataset(image_folder if kind == "vit" else text_table)
    trainer = make_trainer(models[kind], data, gradient_accumulation_steps=2, method="sdt", max_steps=50)
    loader, run = trainer.get_train_dataloader(), trainer.setup
    for epoch in (0, 1, 5, 0):  # in turn, and with jumps
        run.sampler.set_epoch(epoch)
        reading_threads.clear()
        batches = list(loader)
        assert "MainThread" not in reading_threads
        assert reading_threads or epoch == 1  # which follows in turn, and so may have been read already
        expected = [TrainingRows(run.reader, run.sampler.seed).__getitems__(batch) for batch in run.sampler]
        assert_close(batches, expected, rtol=0, atol=0)
    loader.dataset.close()


def test_the_next_batch_is_read_while_the_model_works_and_no_thread_is_left(models, image_splits, monkeypatch):
    reads, real = threading.Semaphore(0), RowReader.read

    class Patient(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                assert all(reads.acquire(timeout=20) for _ in range(2 * 3))

    trainer = make_trainer(models["vit"], image_splits["train"], {"callbacks": [Patient()]})
    monkeypatch.setattr(RowReader, "read", lambda *args: (real(*args), reads.release())[0])
    before = set(threading.enumerate())
    trainer.train()
    assert not [each for each in set(threading.enumerate()) - before if "loader" in each.name]


def test_a_users_transform_stays_in_the_main_thread(models, image_splits, reading_threads):
    trained(models["vit"], image_splits["train"].with_transform(lambda rows: rows))
    assert reading_threads == {"MainThread"}


@pytest.mark.parametrize("slow", ["data", "model"])
def test_the_share_of_waiting_is_measured_and_advised_on(slow, monkeypatch, caplog):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(data_wait, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def spend(where, result=None):
        clock.now += 9 if where == slow else 1
        return result

    trainer = make_trainer(data=vector_data().with_transform(lambda rows: spend("data", rows)), method="erm")
    trainer.model.register_forward_hook(lambda *_: spend("model"))
    assert trainer.train().metrics["data_wait_fraction"] == pytest.approx(0.9 if slow == "data" else 0.1)
    assert ("Set dataloader_num_workers" in caplog.text) == (slow == "data")
