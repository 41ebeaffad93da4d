"""Starting from a probe, training a part of the model, and keeping what it knows."""

import math
import re
import statistics
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from hf_dgsam import DGTrainer, leave_one_domain_out, load_domain_dataset
from tests import reference, stand_ins
from tests.helpers import Net, config, count_calls, flat, make_trainer, read_json, same_state, trained, vector_data

PROBE = {"head_init": "probe", "trainable": "none"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DGSAM_CACHE", str(tmp_path / "cache"))


def deep_vit(**overrides):
    torch.manual_seed(0)
    sizes = stand_ins.SMALL | {"num_hidden_layers": 3, "initializer_range": 0.2}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, num_labels=3, **sizes, **overrides)
    )


def moved(model, start):
    return {
        name
        for (name, now), then in zip(model.named_parameters(), start.parameters(), strict=True)
        if not torch.equal(now, then)
    }


@pytest.mark.parametrize("validates", [True, False])
def test_a_probe_is_a_logistic_regression_with_domains_weighted_alike(validates):
    data, extra = vector_data([9, 40, 20]), {"eval_dataset": vector_data(seed=1)} if validates else {}
    trainer = make_trainer(data=data, trainer=extra, **PROBE)
    output = trainer.train()
    assert output.global_step == 0 and moved(trainer.model, Net()) == {"head.weight", "head.bias"}
    features = reference.features(flat(Net()), torch.tensor(data["x"][:]).double()).numpy()
    weights = np.array([1 / 3 / data["domain"][:].count(domain) for domain in data["domain"]])
    centred = features - weights @ features
    standard = centred / np.sqrt(weights @ centred**2)
    theirs = LogisticRegression(C=1 / output.metrics["probe_penalty"], tol=1e-10, max_iter=9999).fit(
        standard, data["label"][:], weights
    )
    ours = torch.tensor(trainer.predict(data).predictions).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(standard), atol=1e-3)


def test_a_probe_for_regression():
    rows = [
        row | {"label": 100 + 5 * reference.features(flat(Net()), torch.tensor(row["x"]).double())[2].item()}
        for row in vector_data()
    ]
    assert trained(Net(outputs=1), rows, **PROBE).evaluate(rows)["eval_mse"] < 0.01


@pytest.mark.parametrize("kind", ["text", "gpt"])
def test_a_text_probe_is_at_the_optimum_of_the_models_own_loss(kind, models, text_table):
    """The domains are equal in size, so the gradient of the mean loss must balance that of the penalty."""
    data = load_domain_dataset(text_table)
    trainer = make_trainer(models[kind], data, {"eval_dataset": data}, **PROBE)
    penalty, head, seen = trainer.train().metrics["probe_penalty"], trainer.setup.runner.head, []
    head.register_forward_pre_hook(lambda _, given: seen.append(given[0].reshape(-1, head.in_features)[-1]))
    for row in data:  # one at a time, so without padding
        (
            trainer.model.eval()(
                **trainer.processing_class(row["text"], return_tensors="pt"),
                labels=torch.tensor([row["label"]]),
            ).loss
            / 80
        ).backward()
    features = torch.stack(seen)
    squares = (features - features.mean(0) * (head.bias is not None)).square().mean(0)
    assert head.weight.abs().max() > 1 and (head.weight.grad + penalty * head.weight * squares).abs().max() < 1e-4


def widened(folder):
    """Sixteen random features do not tell the words apart."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.from_pretrained(folder)
    settings.update({"hidden_size": 96, "initializer_range": 0.1})
    transformers.AutoModel.from_config(settings).save_pretrained("wide")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained("wide")
    return "wide"


@pytest.mark.parametrize("kind", ["dinov2", "timm", "text", "gpt"])
def test_a_probe_separates_what_the_features_can_and_is_saved(kind, models, image_folder, text_table, cli):
    source = text_table if kind in ("text", "gpt") else image_folder
    flags = ["--head_init", "probe", "--trainable", "none", "--test_domain", "toy" if source == text_table else "photo"]
    model = widened(models[kind]) if source == text_table else models[kind]
    cli("train", "--model_name_or_path", model, "--dataset_name", source, "--output_dir", "run", *flags)
    stored = read_json("run/all_results.json")
    assert stored["eval_accuracy"] > (0.5 if kind == "timm" else 0.8), "the narrow random ResNet loses some colour"
    assert source != text_table or stored["test_accuracy"] > 0.8
    assert stored["updates"] == 0 and "trained with PROBE" in Path("run/README.md").read_text()
    cli(
        "evaluate",
        "--model_name_or_path",
        "run",
        "--dataset_name",
        source,
        "--domains",
        flags[-1],
        "--output",
        "again.json",
    )
    assert read_json("again.json")["test_loss"] == pytest.approx(stored["test_loss"], rel=0.05, abs=1e-3)
    assert "| probe |" in cli("report", "run", "--format", "markdown").out


def test_folds_share_features_until_weights_or_pixels_change(models, image_folder):
    def rows_computed(held_out, change=lambda model: None, **settings):
        splits, rows = leave_one_domain_out(load_domain_dataset(image_folder), held_out), []
        trainer = make_trainer(
            models["vit"], splits["train"], {"eval_dataset": splits["validation"]}, **PROBE, **settings
        )
        change(trainer.model)
        trainer.model.classifier.register_forward_hook(lambda _, __, output: rows.append(len(output)))
        trainer.train()
        return sum(rows), flat(trainer.model)

    (first, weights), (again, same_weights) = rows_computed("photo"), rows_computed("photo")
    assert (first, again) == (45, 0) and torch.equal(weights, same_weights)
    assert rows_computed("sketch", seed=1)[0] == 15
    assert rows_computed("photo", lambda model: model.vit.layernorm.bias.data[3].add_(0.1))[0] == 45
    assert rows_computed("photo", image_size=48)[0] == rows_computed("photo", bf16=True)[0] == 45


EVERYTHING = {
    "head_init": "probe",
    "trainable": "last:2",
    "layer_decay": 0.5,
    "head_learning_rate": 0.003,
    "interpolate": 0.7,
}
EVERYTHING |= {
    "rho": "auto",
    "optim": "adamw_torch",
    "learning_rate": 0.01,
    "max_steps": 4,
    "save_strategy": "steps",
    "save_steps": 2,
}


@pytest.mark.parametrize(
    "settings",
    [{"averaging": "swa"}, {"method": "sam", "objective": "miro"}, {"method": "sdt", "objective": "miro", "rho": None}],
    ids=str,
)
def test_all_options_resume_exactly_and_ignore_held_out_labels(settings, image_folder):
    def run(folder, shift=0, resume=None):
        data = load_domain_dataset(image_folder).map(
            lambda label, domain: {"label": (label + shift * (domain == 2)) % 3}, input_columns=["label", "domain"]
        )
        splits = leave_one_domain_out(data, "photo")
        trainer = make_trainer(
            deep_vit(hidden_dropout_prob=0.1),
            splits["train"],
            {"eval_dataset": splits["validation"]},
            output_dir=folder,
            **EVERYTHING | settings,
        )
        trainer.train(resume)
        return trainer

    first, resumed = run("run"), run("run", resume="run/checkpoint-2")
    assert same_state(first.model, resumed.model) and first.run_record().chosen == resumed.run_record().chosen
    assert same_state(first.model, run("other", shift=1).model)


@pytest.mark.parametrize(
    ("trainable", "pattern"),
    [
        ("head", "classifier"),
        ("norms", "classifier|layernorm"),
        ("attention", "classifier|attention"),
        ("last:1", r"classifier|vit\.layernorm|\.2\."),
    ],
)
def test_trainable_names_what_moves(trainable, pattern, image_splits):
    trainer = trained(deep_vit(), image_splits["train"], trainable=trainable, weight_decay=0.1)
    expected = {name for name, _ in deep_vit().named_parameters() if re.search(pattern, name)}
    assert {name for name, each in trainer.model.named_parameters() if each.requires_grad} == expected
    assert expected >= moved(trainer.model, deep_vit()) >= {name for name in expected if "weight" in name}


def test_trainable_chooses_among_an_adapters_weights(image_splits):
    trainer = make_trainer(
        deep_vit(),
        image_splits["train"],
        {"peft_config": LoraConfig(r=2, target_modules=["q_proj"])},
        trainable="last:1",
    )
    names = [name for name, each in trainer.model.named_parameters() if each.requires_grad]
    assert len(names) == 4 and all("classifier" in name or (".2." in name and "lora_" in name) for name in names)


@pytest.mark.parametrize(
    ("settings", "passes"),
    [({"method": "dgsam"}, 4), ({"method": "gam"}, 12), ({"method": "sam", "objective": "mixup"}, 6)],
    ids=str,
)
def test_frozen_blocks_run_once_for_each_block_of_rows_and_build_no_graph(settings, passes, image_splits):
    trainer, graphs = make_trainer(deep_vit(), image_splits["train"], trainable="last:1", **settings), []
    low, _, top = (
        next(each for each in block.modules() if isinstance(each, nn.Linear))
        for block in trainer.setup.runner.stack.blocks
    )
    low.register_forward_hook(lambda _, __, output: graphs.append(output.requires_grad))
    top_calls = count_calls(top)
    trainer.train()
    assert graphs == [False] * 3 * 3 and len(top_calls) == 3 * passes
    plain = make_trainer(deep_vit(), image_splits["train"], trainable="last:1", gradient_checkpointing=True, **settings)
    plain.train()  # which runs every block on every pass
    assert_close(flat(trainer.model), flat(plain.model))


def test_each_depth_steps_at_its_own_rate(image_splits):
    def steps(**settings):
        model = trained(deep_vit().double(), rows, method="erm", max_steps=1, **settings).model
        return {
            name: now - then
            for (name, now), then in zip(model.named_parameters(), deep_vit().double().parameters(), strict=True)
        }

    rows = [
        {"pixel_values": image, "labels": row % 3, "domain": row % 2}
        for row, image in enumerate(torch.randn(8, 3, 32, 32).double())
    ]
    plain, decayed = steps(), steps(layer_decay=0.5, head_learning_rate=0.3)
    factors = {"classifier": 3, "vit.layernorm": 1, ".2.": 1 / 2, ".1.": 1 / 4, ".0.": 1 / 8, "embeddings": 1 / 16}
    for name, step in plain.items():
        assert_close(
            decayed[name],
            step * next(factor for part, factor in factors.items() if part in name),
            rtol=1e-6,
            atol=1e-13,
        )


@pytest.mark.parametrize("settings", [{}, {"averaging": "swa"}, {"warm_start_steps": 1}], ids=str)
def test_interpolation_mixes_the_probed_start_with_the_finished_weights(settings):
    start, finished, mixed = (
        flat(trained(**{"head_init": "probe"} | more).model)
        for more in (PROBE, settings, settings | {"interpolate": 0.25})
    )
    assert_close(mixed, 0.75 * start + 0.25 * finished, rtol=0, atol=1e-12)
    assert not torch.allclose(start, flat(Net())) and not torch.allclose(start, finished)


def test_interpolation_of_an_adapter_is_linear_in_the_merged_weights(models, image_splits):
    def merged(**settings):
        trained(
            models["vit"],
            image_splits["train"],
            {"peft_config": LoraConfig(r=2, target_modules="all-linear")},
            **settings,
        ).save_model("saved")
        return flat(transformers.AutoModelForImageClassification.from_pretrained("saved"))

    assert_close(merged(interpolate=0.25), 0.75 * merged(learning_rate=0) + 0.25 * merged())


@pytest.mark.parametrize("erm_updates", [0, 30])
def test_an_automatic_radius_raises_the_loss_by_its_target_and_is_recorded(erm_updates):
    updates = erm_updates + 2
    trainer = make_trainer(rho="auto", output_dir="run", max_steps=updates, method_start=erm_updates / updates)
    rho, theta = trainer.train().metrics["rho"], reference.descend(reference.erm, vector_data(), erm_updates)
    blocks = [block for batches in islice(reference.micro_batches(vector_data()), 3) for block in batches.values()][:8]
    rises = [
        reference.loss(theta + rho * reference.u(reference.grad(reference.loss, theta, block)), block)
        - reference.loss(theta, block)
        for block in blocks
    ]
    x, y = (torch.cat(part) for part in zip(*blocks, strict=True))
    mean_logits = reference.head(theta, reference.features(theta, x)).mean(0).expand(len(y), 3)
    assert statistics.fmean(rises) == pytest.approx(0.12 * reference.cross_entropy(mean_logits, y).item(), rel=0.05)
    rule = reference.late(partial(reference.dgsam, rho=rho), erm_updates)
    assert_close(flat(trainer.model), reference.descend(rule, vector_data(), updates), rtol=0, atol=1e-11)
    trainer.create_model_card()
    assert (
        f"| rho, as chosen | {rho} |" in Path("run/README.md").read_text()
        and trainer.run_record().recipe["rho"] == "auto"
    )


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)) for _ in range(2))
        self.head = nn.Linear(4, 3)
        self.double()

    def outputs(self, x):
        return [first := self.blocks[0](x.double()), self.blocks[1](first)]

    def forward(self, x, labels=None):
        logits = self.head(self.outputs(x)[-1])
        return {"logits": logits} | ({} if labels is None else {"loss": functional.cross_entropy(logits, labels)})


def test_miro_equals_its_formula():
    model, frozen, batches = Blocks(), Blocks(), reference.micro_batches(vector_data())
    raw = [
        torch.full((4,), math.log(math.exp(0.1 - 1e-5) - 1), dtype=torch.float64, requires_grad=True) for _ in range(2)
    ]
    optimizers = torch.optim.SGD(model.parameters(), lr=0.1), torch.optim.Adam(raw, lr=10 * 0.1)
    for _ in range(3):
        for x, y in next(batches).values():
            variances = [functional.softplus(each) + 1e-5 for each in raw]
            terms = [
                ((f - f0.detach()) ** 2 / v + v.log()).mean()
                for f, f0, v in zip(model.outputs(x), frozen.outputs(x), variances, strict=True)
            ]
            ((model(x, y)["loss"] + 0.5 / 2 * sum(terms)) / 3).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ours = trained(Blocks(), method="erm", objective="miro", objective_kwargs={"penalty_weight": 0.5}).model
    assert_close(flat(ours), flat(model), rtol=0, atol=1e-7)
    assert (flat(ours) - flat(trained(Blocks(), method="erm").model)).abs().max() > 1e-3 and list(
        ours.state_dict()
    ) == list(frozen.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainable": "none"}, "Set head_init to probe"),
        ({"trainable": "last:0"}, "last:N"),
        ({"trainable": "last:2"}, "has 0 blocks"),
        ({"trainable": "attention"}, "finds no such weights"),
        ({"head_init": "prob"}, "Did you mean 'probe'"),
        ({"interpolate": 1.5}, "between 0 and 1"),
        ({"layer_decay": 0.5}, "stack of blocks"),
        ({"objective": "miro"}, "stack of blocks"),
        ({"rho": "large"}, "rho cannot take"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**settings)


def test_a_much_smaller_image_gets_a_warning(models, image_splits, caplog):
    make_trainer(models["vit"], image_splits["train"], image_size=24)
    assert "far below" not in caplog.text
    make_trainer(models["vit"], image_splits["train"], image_size=16)
    assert "image_size=16 is far below the 32" in caplog.text


def test_a_pure_probe_is_scored_from_the_cache_as_the_model_would_score(models, image_splits):
    trainer = trained(models["vit"], image_splits["train"], {"eval_dataset": image_splits["validation"]}, **PROBE)
    calls = count_calls(trainer.model)
    cached = trainer.score(image_splits["validation"])
    assert not calls
    trainer.save_model("saved")
    whole = DGTrainer("saved", config(), eval_dataset=image_splits["validation"]).score(image_splits["validation"])
    assert all(cached[domain] == pytest.approx(whole[domain], abs=1e-5, nan_ok=True) for domain in whole)
