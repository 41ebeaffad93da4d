import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from torch.nn import functional

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from tests import stand_ins
from tests.helpers import make_trainer, trained

TEXTS = ["good book", "this is a bad film", "awful", "this toy is a great lamp this is fine"]


@pytest.fixture
def data():
    rows = [{"text": text, "label": "ab"[row % 2], "domain": site} for row, text in enumerate(TEXTS) for site in "xy"]
    return load_domain_dataset(datasets.Dataset.from_list(rows))


def save_encoder(kind="bert", folder="e5-small-v2", mode="pooling_mode_mean_tokens", layers=2, **more):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", *stand_ins.WORDS]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    ids = dict.fromkeys(("bos_token_id", "cls_token_id"), 2) | dict.fromkeys(("eos_token_id", "sep_token_id"), 3)
    sizes = stand_ins.SMALL | {"num_hidden_layers": layers, "vocab_size": len(words), "pad_token_id": 0} | more
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes, **ids)).save_pretrained(folder)
    Path(folder, "1_Pooling").mkdir()
    Path(folder, "1_Pooling/config.json").write_text(json.dumps({mode: True}))
    return folder


def token_states(folder, text, layer=-1):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    outputs = transformers.AutoModel.from_pretrained(folder)(ids, output_hidden_states=True)
    return outputs.hidden_states[layer][0].detach()


def head_inputs(trainer):
    seen = []
    with trainer.setup.runner.head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        trainer.model.eval()(**trainer.processing_class(TEXTS, padding=True, return_tensors="pt"))
    return seen[0].detach()


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize(("pooling", "prefix"), [("auto", "query: "), ("mean", "")])
def test_the_head_reads_the_mean_of_the_tokens_without_the_padding(kind, pooling, prefix, data):
    folder = save_encoder(kind)
    means = torch.stack([token_states(folder, prefix + text).mean(dim=0) for text in TEXTS])
    expected = torch.tanh(0.1 * functional.layer_norm(means, [16]))
    torch.testing.assert_close(head_inputs(make_trainer(folder, data, pooling=pooling)), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("has_mean_layer", [False, True])
def test_a_shorter_encoder_reads_layer_six_of_eight_in_stock_code_too(kind, has_mean_layer, data):
    folder = start = save_encoder(kind, layers=8, initializer_range=0.3)
    means = torch.stack([token_states(folder, text, layer=6).mean(dim=0) for text in TEXTS])
    if has_mean_layer:
        make_trainer(folder, data, pooling="mean").model.save_pretrained(start := "whole")
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(start)
    trainer = make_trainer(start, data, pooling="mean", drop_last_stage=True, max_steps=1)
    expected = torch.tanh(0.1 * functional.layer_norm(means, [16]))
    torch.testing.assert_close(head_inputs(trainer), expected, atol=5e-3, rtol=0)

    trainer.train()
    trainer.save_model("short")
    inputs = trainer.processing_class(TEXTS, padding=True, return_tensors="pt")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained("short")
    again = make_trainer("short", data, pooling="mean", drop_last_stage=True, output_dir="again").model
    for model in (stock, again):
        torch.testing.assert_close(model.eval()(**inputs).logits, trainer.model.eval()(**inputs).logits)


def test_the_head_of_a_whole_encoder_is_not_kept_for_a_shorter_one(data):
    trained(save_encoder(layers=4), data, max_steps=1).save_model("whole")
    with pytest.raises(UsageError, match="the new head would stay random"):
        make_trainer("whole", data, drop_last_stage=True, trainable="none", temperature=2.0, output_dir="again")


def test_a_model_that_was_trained_by_its_first_token_is_read_by_that(data):
    folder = save_encoder(folder="other", mode="pooling_mode_cls_token")
    expected = torch.tanh(0.1 * torch.stack([token_states(folder, text)[0] for text in TEXTS]))
    torch.testing.assert_close(head_inputs(make_trainer(folder, data, pooling="auto")), expected)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize("more", [{"trainable": "last:1"}, {"lora_r": 2}])
def test_pipeline_serves_the_tuned_model_with_the_same_probabilities(kind, more, data):
    from peft import LoraConfig

    adapter = {"peft_config": LoraConfig(r=2, target_modules="all-linear")} if "lora_r" in more else {}
    settings = {"pooling": "auto", "max_steps": 3, "trainable": more.get("trainable", "all")}
    trainer = trained(save_encoder(kind), data, adapter, **settings)
    trainer.save_model("saved")
    ours = torch.from_numpy(trainer.predict(data).predictions).softmax(dim=1)[::2, 0]
    served = transformers.pipeline("text-classification", "saved", top_k=None)
    theirs = [next(each["score"] for each in served([text])[0] if each["label"] == "a") for text in TEXTS]
    assert ours.tolist() == pytest.approx(theirs, abs=1e-5)
    assert served.tokenizer("good")["input_ids"] == [2, 5, 6, 7, 3]


def test_the_pooling_never_trains_is_no_block_and_is_not_added_twice(data):
    first = trained(save_encoder(), data, pooling="auto", max_steps=2, trainable="last:1", weight_decay=0.5)
    layers = first.model.bert.encoder.layer
    assert [all(p.requires_grad for p in layer.parameters()) for layer in layers] == [False, True, False]
    first.save_model("saved")
    again = trained("saved", data, pooling="auto", max_steps=2, weight_decay=0.5, output_dir="again")
    assert len(again.model.bert.encoder.layer) == 3 and again.processing_class("")["input_ids"] == [2, 5, 6, 3]
    assert torch.equal(again.model.bert.encoder.layer[-1].attention.self.value.weight, torch.eye(16))


def test_the_default_keeps_the_architectures_head_and_says_what_is_lost(data, caplog):
    assert make_trainer(save_encoder(), data).model.config.num_hidden_layers == 2
    assert "Set pooling to auto" in caplog.text


def test_an_architecture_that_cannot_do_it_says_so(data, models, caplog):
    make_trainer(models["text"], data, pooling="auto")
    assert "pooling" not in caplog.text
    make_trainer(models["text"], data, pooling="mean")
    assert "cannot be built into DistilBertForSequenceClassification" in caplog.text


def test_what_cannot_work_is_refused(data):
    with pytest.raises(UsageError, match="Unknown pooling"):
        make_trainer(save_encoder(), data, pooling="max")
    with pytest.raises(UsageError, match="adapter cannot hold the pooling"):
        make_trainer("e5-small-v2", data, pooling="mean", merge_adapter=False)
