from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from hf_dgsam import SWACallback, SWADCallback
from hf_dgsam.callbacks.averaging import EMACallback
from hf_dgsam.callbacks.base import Run
from tests.helpers import Net, Trajectory, flat, logged, make_trainer, trained, vector_data


def scripted(callback, losses, updates_between=1):
    """After update t the weight is the t-th unit vector, so the average shows each update's share."""
    updates = len(losses) * updates_between
    model = torch.nn.Linear(updates, 1, bias=False)
    engine = SimpleNamespace(
        if_finite=lambda action: action(), settle=lambda: None, runner=SimpleNamespace(live_batchnorm=[])
    )
    callback.run = Run(engine, lambda: iter(()))
    arguments = (
        SimpleNamespace(eval_strategy="steps"),
        state := TrainerState(max_steps=updates),
        control := TrainerControl(),
    )
    callback.on_train_begin(*arguments, model=model)
    while state.global_step < updates and not control.should_training_stop:
        model.weight.data = torch.eye(updates)[state.global_step][None].clone()
        state.global_step += 1
        callback.on_step_end(*arguments)
        if state.global_step % updates_between == 0:
            now = losses[state.global_step // updates_between - 1]
            callback.run.validation = {d: {"loss": x} for d, x in enumerate(now if isinstance(now, list) else [now])}
            callback.on_evaluate(*arguments, metrics={})
    callback.on_train_end(*arguments, model=model)
    return model.weight[0].tolist(), state.global_step


def shares(chosen, total):
    return pytest.approx([list(chosen).count(index) / len(chosen) for index in range(total)], abs=1e-6)


@pytest.mark.parametrize(("start", "first"), [(0, 0), (3, 3), (0.125, 2), (0.5, 5)])
def test_swa_is_the_plain_mean_after_start(start, first):
    assert scripted(SWACallback(start), [1] * 10)[0] == shares(range(first, 10), 10)


def test_the_gate_takes_or_drops_the_updates_before_each_evaluation():
    losses = [[0.1, 0.1, 0.9, 0.9], [0.1, 0.9, 0.9, 0.9], [0.5, 0.5, 0.5, 0.9], [float("nan")] * 4]
    assert scripted(SWACallback(start=1, threshold=0.5), losses, 3)[0] == shares([1, 2, 6, 7, 8], 12)


def test_ema_weights_fall_geometrically():
    assert scripted(EMACallback(0.5), [1] * 4)[0] == pytest.approx([1 / 15, 2 / 15, 4 / 15, 8 / 15])


@pytest.mark.parametrize(
    ("settings", "losses", "segments", "last"),
    [
        ({}, [2, 0.6, 0.36, 0.34, 0.32, 0.30, 0.31, 0.32, 0.33, *[0.5] * 8], [3, 4, 5, 5, 6, 7, 8], 15),
        # No stop: the back-fill gives 5; the window then adds 5; the flush adds 6 to 9, but not 10.
        ({}, [2, 1, 0.9, 0.8, 0.32, 0.30, 0.31, 0.32, 0.5, 0.33, 0.5], [5, 5, 6, 7, 8, 9], 11),
        ({"n_converge": 3, "n_tolerance": 1}, [1, 0.3, 0.31, 0.32, 0.33, 0.9, 0.1], [2, 3, 4], 6),
        ({"n_converge": 2, "n_tolerance": 2}, [1, 0.1, 0.9], [1], 3),
        ({}, [5, 4, 3, 2, 1], [4], 5),
    ],
)
def test_swad(settings, losses, segments, last):
    assert scripted(SWADCallback(**settings), losses) == (shares(segments, len(losses)), last)


def test_swad_evaluates_after_the_first_update():
    validation = {"eval_dataset": vector_data(seed=1)}
    trainer = trained(trainer=validation, averaging="swad", eval_strategy="steps", eval_steps=4, max_steps=10)
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [1, 4, 8, 10]


@pytest.mark.parametrize(
    ("options", "reason"), [({"start": 50}, "before averaging was to start"), ({"threshold": 1e-9}, "threshold")]
)
def test_when_nothing_is_averaged_the_live_weights_stay(options, reason, caplog):
    settings = {"trainer": {"eval_dataset": vector_data(seed=1)}, "eval_strategy": "steps", "eval_steps": 2}
    trainer = make_trainer(averaging="swa", averaging_kwargs=options, **settings)
    assert trainer.train().metrics["averaging_applied"] is False
    assert reason in caplog.text
    assert torch.equal(flat(trainer.model), flat(trained().model))


def test_live_score_stands_beside_the_averaged_one():
    validation = {"eval_dataset": vector_data(seed=1)}
    trainer = make_trainer(trainer=validation, averaging="swa", max_steps=8)
    live = trainer.train().metrics["live_eval_loss"]
    assert live == trained(trainer=validation, max_steps=8).evaluate()["eval_loss"]
    assert live != trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("method", ["dgsam", "sdt"])
def test_live_batchnorm_is_estimated_again_for_the_average(method):
    data = vector_data([4, 4, 4])  # every block is a whole domain
    model = trained(Net(batchnorm=True), data, method=method, averaging="swa", max_steps=6).model
    hidden = model.body(torch.tensor(data["x"][:]).double()).detach()
    assert_close((model.norm.running_mean, model.norm.running_var), (hidden.mean(0), hidden.var(0, correction=0)))


def test_swa_with_a_stock_trainer_averages_and_resumes():
    def run(resume=None):
        args = TrainingArguments("stock", max_steps=6, save_steps=4, learning_rate=0.1, use_cpu=True, disable_tqdm=True)
        trainer = Trainer(Net(), args, train_dataset=vector_data(), callbacks=[path, SWACallback(start=2)])
        trainer.train(resume)
        return flat(trainer.model)

    path = Trajectory()
    average = run()
    assert_close(average, torch.stack(path.weights[3:]).mean(0))
    assert torch.equal(run("stock/checkpoint-4"), average)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"averaging": "swad"}, "eval_strategy"),
        ({"averaging": "swa", "averaging_kwargs": {"threshold": 0.5}}, "eval_strategy"),
        ({"averaging": "swa", "load_best_model_at_end": True}, "both choose the final weights"),
        ({"averaging": "ema", "trainer": {"callbacks": [SWACallback()]}}, "set twice"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**settings)


def test_warm_start_trains_the_head_and_then_everything_with_a_fresh_adam():
    path = Trajectory()
    trainer = trained(trainer={"callbacks": [path]}, warm_start_steps=2, optim="adamw_torch", logging_steps=1)
    moves = torch.stack(path.weights).diff(dim=0).abs()
    assert (moves[:2, :30] == 0).all() and (moves[:2, 30:] > 0).all()
    assert_close(
        moves[2], torch.full_like(moves[2], 0.1), rtol=1e-3, atol=0
    )  # Adam's first step has the size of the rate
    assert all(parameter.requires_grad for parameter in trainer.model.parameters())
    assert len(logged(trainer, "loss")) == 3
