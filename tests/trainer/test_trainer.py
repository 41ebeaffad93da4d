"""A script written for `Trainer` keeps working, and the held-out domain stays out."""

import inspect
import re
from contextlib import nullcontext
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import DataCollatorWithPadding, EarlyStoppingCallback, TrainingArguments

from hf_dgsam import DGTrainer, SWACallback, leave_one_domain_out, load_domain_dataset
from tests import reference, stand_ins
from tests.helpers import Net, Trajectory, config, flat, logged, make_trainer, trained, vector_data

BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "steps",
    "save_steps": 2,
    "load_best_model_at_end": True,
}


def test_held_out_labels_change_no_weight_and_no_choice():
    def run(shift):
        data = vector_data([15] * 4).map(lambda row: {"label": (row["label"] + shift * (row["domain"] == "d3")) % 3})
        splits = leave_one_domain_out(data, "d3")
        extra = {"eval_dataset": splits["validation"]}
        trainer = trained(Net(0.2), splits["train"], extra, max_steps=12, metric_for_best_model="accuracy", **BEST)
        return (
            flat(trainer.model),
            trainer.state.best_global_step,
            trainer.evaluate(splits["test"], metric_key_prefix="test"),
        )

    (weights, step, scores), (other_weights, other_step, other_scores) = run(0), run(1)
    assert torch.equal(weights, other_weights) and step == other_step
    assert scores["test_d3_loss"] != other_scores["test_d3_loss"]


def test_the_held_out_split_cannot_validate():
    splits = leave_one_domain_out(vector_data(), "d2")
    with pytest.raises(ValueError, match="held-out split"):
        make_trainer(data=splits["train"], trainer={"eval_dataset": splits["test"]})
    with pytest.raises(ValueError, match='metric_key_prefix="test"'):
        make_trainer(data=splits["train"]).evaluate(splits["test"])


def test_best_model_and_early_stopping_on_a_vit(models, image_splits):
    path = Trajectory()
    extra = {"eval_dataset": image_splits["validation"], "callbacks": [path, EarlyStoppingCallback(2)]}
    # Asking for the highest loss makes an early checkpoint the best.
    trainer = trained(
        models["vit"],
        image_splits["train"],
        extra,
        max_steps=40,
        learning_rate=0.01,
        metric_for_best_model="eval_photo_loss",
        greater_is_better=True,
        **BEST,
    )
    assert trainer.state.global_step == trainer.state.best_global_step + 4 < 40
    assert torch.equal(flat(trainer.model), path.weights[trainer.state.best_global_step])
    assert trainer.evaluate()["eval_photo_loss"] == max(logged(trainer, "eval_photo_loss"))


def test_evaluating_changes_no_weight():
    extra = {"eval_dataset": vector_data(seed=1)}
    assert torch.equal(
        flat(trained(Net(0.5), trainer=extra, eval_strategy="steps", eval_steps=1).model), flat(trained(Net(0.5)).model)
    )


@pytest.mark.parametrize(
    ("settings", "updates", "rows"),
    [
        ({"num_train_epochs": 2}, 8, 4),  # 38 rows, 12 per update
        ({"num_train_epochs": 1.5, "gradient_accumulation_steps": 2}, 3, 4),
        ({"num_train_epochs": 1, "method": "sdt"}, 4, 4),
        ({"num_train_epochs": 1, "method": "sdt", "method_kwargs": {"sampling": "paper"}}, 10, 4),
        ({"num_train_epochs": 1, "per_domain_batch_size": None}, 1, 16),
        ({"num_train_epochs": 1, "per_domain_batch_size": None, "per_device_train_batch_size": 8}, 7, 2),
    ],
)
def test_epochs_and_batch_sizes(settings, updates, rows):
    trainer = trained(max_steps=-1, **settings)
    assert (trainer.state.global_step, trainer.setup.plan.updates, trainer.setup.plan.per_domain_batch_size) == (
        updates,
        updates,
        rows,
    )


@pytest.mark.parametrize("reduction", ["mean", "count"])
def test_compute_loss_func_with_accumulation(reduction):
    def loss(outputs, labels, num_items_in_batch):
        total = torch.nn.functional.cross_entropy(outputs["logits"], labels, reduction="sum")
        return total / (len(labels) if reduction == "mean" else num_items_in_batch)

    trainer = trained(trainer={"compute_loss_func": loss}, gradient_accumulation_steps=2)
    assert_close(flat(trainer.model), reference.descend(reference.dgsam, vector_data(), accumulation=2))


def test_label_smoothing(models, image_splits):
    def loss(outputs, labels, **_):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, label_smoothing=0.3)

    smoothed = trained(models["vit"], image_splits["train"], label_smoothing_factor=0.3)
    assert_close(
        flat(smoothed.model),
        flat(trained(models["vit"], image_splits["train"], {"compute_loss_func": loss}).model),
        atol=1e-4,
        rtol=0,
    )


def test_own_collator_gets_extra_columns_but_never_the_domain():
    data, seen = vector_data().rename_column("x", "measurements"), set()

    def collate(rows):
        seen.update(rows[0])
        return {
            "x": torch.tensor([row["measurements"] for row in rows]),
            "labels": torch.tensor([row["label"] for row in rows]),
        }

    assert torch.equal(flat(trained(data=data, trainer={"data_collator": collate}).model), flat(trained().model))
    assert seen == {"measurements", "label"}


def test_own_transform_sees_the_image_column(image_splits):
    def transform(batch):
        return {
            "pixel_values": [torch.tensor(np.array(i.resize((32, 32)))).permute(2, 0, 1) / 255 for i in batch["image"]],
            "label": batch["label"],
        }

    trainer = trained(stand_ins.vit(num_labels=3), image_splits["train"].with_transform(transform), max_steps=30)
    assert (
        trainer.evaluate(image_splits["test"].with_transform(transform), metric_key_prefix="test")[
            "test_sketch_accuracy"
        ]
        > 0.9
    )


def test_tokenized_and_raw_text_train_alike(models, text_table):
    data = load_domain_dataset(text_table)
    raw = trained(models["text"], data)
    tokenizer = raw.processing_class
    tokenized = data.map(lambda row: tokenizer(row["text"]))
    for extra in ({"processing_class": tokenizer}, {"data_collator": DataCollatorWithPadding(tokenizer)}):
        assert torch.equal(flat(trained(models["text"], tokenized, extra).model), flat(raw.model))


def test_own_optimizer_and_model_init():
    model = Net()
    trained(model, trainer={"optimizers": (torch.optim.SGD(model.parameters(), lr=0.1), None)}, optim="adamw_torch")
    built = DGTrainer(model_init=lambda: Net(), args=config(), train_dataset=vector_data())
    built.train()
    for weights in (flat(model), flat(built.model)):
        assert_close(weights, reference.descend(reference.dgsam, vector_data()))


def test_changes_after_construction_take_effect():
    trainer = make_trainer(data=vector_data(seed=5))
    trainer.args.rho, trainer.train_dataset = 0.3, vector_data()
    trainer.add_callback(SWACallback(start=0))
    trainer.train()
    assert torch.equal(
        flat(trainer.model), flat(trained(rho=0.3, averaging="swa", averaging_kwargs={"start": 0}).model)
    )


def test_coupled_weight_decay_is_adam_with_l2_on_every_parameter():
    theta, batches = flat(Net()), reference.micro_batches(vector_data())
    adam = torch.optim.Adam([theta], lr=0.1)
    for _ in range(3):
        theta.grad = reference.erm(theta, next(batches)) + 0.3 * theta
        adam.step()
    trainer = trained(method="erm", optim="adamw_torch_fused", coupled_weight_decay=True, weight_decay=0.3)
    assert_close(flat(trainer.model), theta)


@pytest.mark.parametrize("kind", ["integers", "class_label", "list"])
def test_domains_may_be_integers_or_a_class_label(kind):
    data = vector_data().rename_column("domain", "site")
    data = {
        "integers": lambda: data.map(
            lambda row: {"site": int(row["site"][1]) * 7}, features=None, remove_columns=["site"]
        ),
        "class_label": lambda: data.cast_column("site", datasets.ClassLabel(names=["unused", "d0", "d1", "d2"])),
        "list": lambda: list(data),
    }[kind]()
    if kind == "integers":
        data = data.cast_column("site", datasets.Value("int64"))
    assert torch.equal(flat(trained(data=data, domain_column="site").model), flat(trained().model))


def test_predict_keeps_the_order_of_rows():
    trainer, data = trained(), vector_data(seed=2)
    expected = trainer.model(torch.tensor(data["x"][:]))["logits"].detach().numpy()
    np.testing.assert_allclose(trainer.predict(data.remove_columns("domain")).predictions, expected)


def test_regression_over_dozens_of_domains():
    rng = np.random.default_rng(0)
    x, sites = rng.normal(size=(800, 4)), np.repeat(np.arange(40), 20)
    table = {
        "x": x.astype(np.float32),
        "wealth": x @ [0.5, -0.3, 0.2, 0] + rng.normal(0, 0.05, 40)[sites],
        "site": sites,
    }
    data = load_domain_dataset(datasets.Dataset.from_dict(table), label_column="wealth", domain_column="site")
    splits = leave_one_domain_out(data, ["0", "1"])
    trainer = trained(
        Net(outputs=1), splits["train"], domain_column="site", domains_per_step=5, max_steps=60, learning_rate=0.02
    )
    scores = trainer.evaluate(splits["test"], metric_key_prefix="test")
    assert scores["test_worst_pearson"] > 0.95 and scores["test_mse"] < 0.05 and "test_accuracy" not in scores


def test_one_source_domain_trains_with_a_notice(caplog):
    data = vector_data([9])
    assert_close(flat(trained(data=data).model), reference.descend(reference.dgsam, data))
    assert "nothing to compare" in caplog.text


def test_an_earlier_run_is_never_overwritten_silently():
    trained(output_dir="run", save_strategy="steps", max_steps=5).save_model()
    Path("run/notes.txt").write_text("mine")
    before = Path("run/model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="holds an earlier run"):
        trained(output_dir="run")
    assert Path("run/model.safetensors").read_bytes() == before
    trained(output_dir="run", save_strategy="steps", overwrite_output_dir=True)
    assert sorted(path.name for path in Path("run").iterdir()) == ["checkpoint-3", "notes.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"domain_column": "site"}, "no column 'site'.*domain_column"),
        (lambda: {"domains_per_step": 4}, "there are 3 source domains"),
        (lambda: {"model": Net().requires_grad_(False)}, "nothing to train"),
        (lambda: {"model": Net().bfloat16()}, "half precision"),
        (lambda: {"data": vector_data().to_iterable_dataset()}, "streaming"),
        (lambda: {"data": datasets.DatasetDict(train=vector_data())}, "Pick one"),
        (
            lambda: {"data": vector_data().map(lambda row, i: {"domain": None if i == 5 else "a"}, with_indices=True)},
            "Row 5",
        ),
        (lambda: {"data": vector_data().rename_column("x", "y")}, "could not compute a loss"),
        (
            lambda: {"trainer": {"eval_dataset": vector_data()}, "metric_for_best_model": "acuracy"},
            "eval_worst_accuracy",
        ),
    ],
)
def test_bad_input_is_refused_at_construction(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**arguments())


def test_stock_arguments_are_refused():
    with pytest.raises(ValueError, match="DGConfig"):
        DGTrainer(Net(), TrainingArguments("out"))


def test_a_domain_that_trained_is_not_scored_as_held_out():
    data = vector_data()
    splits = leave_one_domain_out(data, "d2")
    with pytest.raises(ValueError, match="is in train_dataset"):
        make_trainer(data=data).evaluate(splits["test"], metric_key_prefix="test")
    with pytest.raises(ValueError, match="rows of the held-out"):
        make_trainer(data=splits["train"], trainer={"eval_dataset": data})


def test_a_subclass_may_set_attributes_after_construction():
    class Scaled(DGTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.factor = 2

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (self.factor * outputs["loss"], outputs) if return_outputs else self.factor * outputs["loss"]

    trainer = Scaled(Net(), config(learning_rate=0.05), train_dataset=vector_data())
    trainer.train()
    assert_close(flat(trainer.model), reference.descend(reference.dgsam, vector_data()))


def test_a_model_that_returns_bare_logits():
    class Bare(Net):
        def forward(self, x):
            return super().forward(x)["logits"]

    extra = {"compute_loss_func": lambda logits, labels, **_: torch.nn.functional.cross_entropy(logits, labels)}
    bare, usual = (each.evaluate(vector_data()) for each in (trained(Bare(), trainer=extra), trained()))
    assert (bare["eval_accuracy"], bare["eval_loss"]) == (usual["eval_accuracy"], usual["eval_loss"])


def test_a_later_change_of_settings_is_followed_or_refused():
    settings = {"optim": "adamw_torch", "coupled_weight_decay": True}
    trainer = make_trainer(**settings)
    trainer.args.learning_rate = 0.01
    trainer.train()
    assert torch.equal(flat(trainer.model), flat(trained(learning_rate=0.01, **settings).model))
    trainer.args.random_flip = False
    with pytest.raises(ValueError, match="random_flip cannot change"):
        trainer.train()


def test_scoring_a_saved_model_keeps_its_head(models, image_splits):
    trainer = trained(models["vit"], image_splits["train"])
    trainer.save_model("saved")
    validation, expected = image_splits["validation"], trainer.evaluate(image_splits["validation"])["eval_loss"]
    assert DGTrainer("saved", config(), eval_dataset=validation).evaluate()["eval_loss"] == expected
    assert DGTrainer(trainer.model, config()).evaluate(validation)["eval_loss"] == expected
    no_dogs = load_domain_dataset(stand_ins.write_images(Path("site"), classes=["horse", "house"], count=1))
    for model in ("saved", trainer.model):
        with pytest.raises(ValueError, match="another order"):
            DGTrainer(model, config(), eval_dataset=no_dogs).evaluate()
    with pytest.raises(ValueError, match="would delete"):
        trained("saved", image_splits["train"], output_dir="saved", overwrite_output_dir=True)


@pytest.mark.parametrize("own_metric", [False, True])
def test_hyperparameter_search_runs_every_trial_with_a_sound_objective(own_metric):
    extra = {
        "eval_dataset": vector_data(seed=1),
        "compute_metrics": (lambda p: {"top": float(p.predictions.max())}) if own_metric else None,
    }
    trainer = DGTrainer(model_init=lambda: Net(), args=config(), train_dataset=vector_data(), **extra)
    best = trainer.hyperparameter_search(
        lambda trial: {"rho": trial.suggest_float("rho", *[0.5 / (1 + trial.number)] * 2)}, n_trials=3
    )
    values = [
        trained(trainer=extra, rho=rho).evaluate()["eval_top" if own_metric else "eval_loss"]
        for rho in (0.5, 0.25, 0.5 / 3)
    ]
    assert best.objective == pytest.approx(min(values)) and best.run_id == str(np.argmin(values))
    assert trainer.train().global_step == 3


def test_nothing_on_the_device_is_float64(models, image_splits):
    """Apple's GPUs have none."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from hf_dgsam import measure_sharpness

    class NoDoubles(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    with NoDoubles():
        for settings in ({"method": "sdt"}, {"method": "sam", "objective": "groupdro", "join_domains": True}):
            trainer = trained(
                models["vit"],
                image_splits["train"],
                {"eval_dataset": image_splits["validation"]},
                logging_steps=1,
                **settings,
            )
        assert trainer.evaluate()["eval_loss"] > 0
        measure_sharpness(trainer.model, image_splits["test"], max_rows=1, probes=1, lanczos_steps=2, ascent_steps=1)


def test_advice_names_an_argument_that_exists(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError) as refusal:
        config()
    assert re.search(r"(\w+) to save memory", str(refusal.value))[1] in inspect.signature(TrainingArguments).parameters


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({}, True),
        ({"method": "erm"}, False),
        ({"method": "erm", "objective": "mixup"}, True),
        ({"freeze_batchnorm": True}, False),
    ],
)
def test_live_batchnorm_needs_two_rows_in_a_pass(settings, refused):
    with pytest.raises(ValueError, match="per_domain_batch_size to 2") if refused else nullcontext():
        make_trainer(Net(batchnorm=True), per_domain_batch_size=1, **settings).train()
