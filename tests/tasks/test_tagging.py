import json
import re
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_dgsam import load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.metrics.details import Details
from hf_dgsam.tasks.outputs import DomainOutputs
from hf_dgsam.tasks.tagging.scores import Tagged, score_tags
from tests import stand_ins
from tests.helpers import make_trainer, read_json

SENTENCES = [
    [("#", "O"), ("New York", "B-LOC"), ("is", "O"), ("NA", "B-ORG"), ('"', "O")],
    [("café", "B-ORG"), ("007", "I-ORG")],
]


def as_conllu(sentence):
    rows = [f"{n}\t{word}\t_\t{tag}\t_\t_\t0\troot\t_\t_" for n, (word, tag) in enumerate(sentence, start=1)]
    blank = "\t_" * 8
    return "\n".join(["# sent_id = 1", f"1-2\tboth{blank}", *rows, f"{len(rows)}.1\tunsaid{blank}", "", ""])


def as_conll(sentence):
    return "".join(f"{word}\tNN\t{tag}\n" for word, tag in sentence) + "\n"


def as_json(sentence):
    return json.dumps(dict(zip(("tokens", "ner_tags"), zip(*sentence, strict=True), strict=True))) + "\n"


@pytest.mark.parametrize(("suffix", "write"), [("conllu", as_conllu), ("conll", as_conll), ("jsonl", as_json)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_every_format_gives_the_same_rows(suffix, write, encoding, newline):
    Path("data").mkdir()
    for genre in ("blog", "news"):
        start = "-DOCSTART-\t-X-\tO\n\n" * (suffix == "conll")
        Path(f"data/{genre}.{suffix}").write_text(start + "".join(map(write, SENTENCES)), encoding, newline=newline)
    dataset = load_domain_dataset("data", task="token_classification" if suffix == "jsonl" else None)
    names = dataset.features["label"].feature.names
    found = [[(word, names[tag]) for word, tag in zip(row["words"], row["label"], strict=True)] for row in dataset]
    assert found == 2 * SENTENCES and dataset.features["domain"].names == ["blog", "news"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "good O\nbook\n", "row 2: 1 fields"),
        ("a.conllu", "1 good _ ADJ\n", "row 1: CoNLL-U needs ten fields"),
        ("a.jsonl", '{"words": ["a", "b"], "tags": ["O"], "domain": "x"}', "row 1: there are 2 words, but 1 tags"),
    ],
)
def test_a_bad_line_is_named(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=message):
        load_domain_dataset(name, task="token_classification")


TAGS = ["O", "B-x", "I-x", "B-y", "I-y"]


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=9), min_size=1))
def test_entity_f1_equals_that_of_spans_found_by_a_pattern(texts):
    def spans(side):
        letters = " ".join("".join("oXxYy"[pair[side]] for pair in text) for text in texts)
        return {(match.span(), match[0][0].lower()) for match in re.finditer("[Xx]x*|[Yy]y*", letters)}

    rows, items = np.arange(len(texts)), [Tagged(*np.array(text).T) for text in texts]
    scores = score_tags(DomainOutputs("", rows, 0.0 * rows, np.empty(0), np.empty(0), items), TAGS, Details(0))
    predicted, true = spans(0), spans(1)
    expected = 2 * len(predicted & true) / (len(predicted) + len(true)) if predicted | true else np.nan
    assert scores["entity_f1"] == pytest.approx(expected, nan_ok=True)
    assert scores["accuracy"] == pytest.approx(np.mean([a == b for text in texts for a, b in text]))


def write_tags(longest=8):
    """A word decides its tag. Some words are several tokens, and one has none."""
    rng, words = np.random.default_rng(0), [*stand_ins.WORDS, "good-bad", "a.toy", "\u200b"]
    texts = [rng.integers(len(words), size=rng.integers(1, longest)) for _ in range(30)]
    rows = [
        {"words": [words[each] for each in text], "tags": [TAGS[each % 5] for each in text], "domain": f"d{number % 3}"}
        for number, text in enumerate(texts)
    ]
    Path("tags.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return rows


def test_the_stock_pipeline_gives_the_same_tag_at_each_words_first_token(models, cli, train):
    rows, data = write_tags(), ["--dataset_name", "tags.jsonl", "--task", "token_classification"]
    train(*data, "--model_name_or_path", models["text"], "--test_domain", "d2", "--learning_rate", 0.02)
    cli("predict", "--model_name_or_path", "run", *data[:2], "--output", "p.jsonl")
    predictions = [json.loads(line)["prediction"] for line in Path("p.jsonl").read_text().splitlines()]
    stock = transformers.pipeline("token-classification", "run", ignore_labels=[], device="cpu")
    for row, tags in zip(rows, predictions, strict=True):
        words = [word.replace("\u200b", "[UNK]") for word in row["words"]]
        at = {each["start"]: each["entity"] for each in stock(" ".join(words))}
        assert tags == [at[sum(len(word) + 1 for word in words[:place])] for place in range(len(words))]
    pairs = [pair for row, tags in list(zip(rows, predictions))[2::3] for pair in zip(row["tags"], tags, strict=True)]  # noqa: B905
    assert read_json("run/all_results.json")["test_accuracy"] == pytest.approx(np.mean([a == b for a, b in pairs]))


def test_every_word_of_a_long_text_is_scored_once_and_can_train(models):
    write_tags(longest=90)
    dataset = load_domain_dataset("tags.jsonl", task="token_classification")
    trainer = make_trainer(
        models["text"], dataset, max_length=16, max_steps=60, optim="adamw_torch", learning_rate=0.02
    )
    reader, row = trainer.reader_for(dataset), int(np.argmax(list(map(len, dataset["words"]))))
    inputs = reader.read([row])
    assert (
        inputs["input_ids"].shape[1] <= 16 and inputs["labels"][inputs["labels"] >= 0].tolist() == dataset[row]["label"]
    )
    assert len({reader.read([row], [[seed]])["input_ids"].numpy().tobytes() for seed in range(200)}) == len(
        inputs["labels"]
    )
    trainer.train()
    scores = trainer.score(dataset)
    assert sum(cell[2] for each in scores.values() for cell in each.details.confusion) == sum(
        map(len, dataset["words"])
    )
    assert min(each["accuracy"] for each in scores.values()) > 0.85
