import datasets
import numpy as np
import pytest
import torch
import transformers

from hf_dgsam import Seq2SeqDGConfig, Seq2SeqDGTrainer
from hf_dgsam.tasks.generation import Generation
from tests.helpers import flat


def translator():
    torch.manual_seed(0)
    sizes = {"vocab_size": 18, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=3)
    )


def copying():
    rng = np.random.default_rng(0)
    words = [[*rng.integers(5, 9, size=rng.integers(1, 4)).tolist(), 3] for _ in range(30)]
    return datasets.Dataset.from_dict({"input_ids": words, "labels": words, "domain": ["news", "chat", "law"] * 10})


def make(models, **settings):
    settings = {"max_steps": 25, "learning_rate": 0.01, "per_domain_batch_size": 4, "save_strategy": "no"} | settings
    args = Seq2SeqDGConfig("run", predict_with_generate=True, generation_max_length=6, **{"use_cpu": True} | settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["text"])
    return Seq2SeqDGTrainer(
        translator(), args, train_dataset=copying(), eval_dataset=copying(), processing_class=tokenizer
    )


def test_each_domains_generations_are_scored(models):
    trainer = make(models, metric_for_best_model="worst_rouge_l", eval_strategy="steps", eval_steps=25)
    trainer.train()
    metrics, right = trainer.evaluate(), {"news": [], "chat": [], "law": []}
    for row in copying():
        generated = trainer.model.eval().generate(torch.tensor([row["input_ids"]]), max_length=6)[0].tolist()
        right[row["domain"]].append([token for token in generated if token > 4] == row["labels"][:-1])
    assert 0 < metrics["eval_exact_match"] < 1
    assert all(metrics[f"eval_{name}_exact_match"] == pytest.approx(np.mean(each)) for name, each in right.items())
    assert trainer.evaluate(max_new_tokens=1)["eval_rouge_l"] < metrics["eval_rouge_l"]
    assert trainer.predict(copying(), max_new_tokens=1).predictions[:, 2:].max(initial=0) <= 0


def test_the_method_is_applied(models):
    weights = []
    for settings in ({"method": "erm"}, {"method": "sam", "rho": 0.0}, {"method": "sam", "rho": 0.5}):
        (trainer := make(models, max_steps=2, optim="sgd", **settings)).train()
        weights.append(flat(trainer.model))
    assert torch.allclose(weights[0], weights[1], atol=1e-6) and not torch.allclose(weights[0], weights[2], atol=1e-6)


def test_rouge_l_by_hand(models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["text"])
    generated, expected = np.array([[5, 6, 7, 8], [5, 0, 0, 0]]), np.array([[6, 5, 8, -100], [5, -100, -100, -100]])
    scores = Generation(tokenizer).compute_metrics(transformers.EvalPrediction(generated, expected))
    assert scores == pytest.approx({"exact_match": 1 / 2, "rouge_l": (2 * 2 / (4 + 3) + 1) / 2})


def test_label_smoothing(models):
    trainer, row = make(models, label_smoothing_factor=0.1, max_steps=1), copying()[0]
    inputs = {key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}
    logits = trainer.model(**inputs).logits[0]
    expected = torch.nn.functional.cross_entropy(logits, inputs["labels"][0], label_smoothing=0.1)
    batch = trainer.data_collator([{key: row[key] for key in inputs}])
    assert trainer.compute_loss(trainer.model, batch).item() == pytest.approx(expected.item(), rel=1e-5)
    assert trainer.train().training_loss > 0 and "eval_rouge_l" in trainer.evaluate()
