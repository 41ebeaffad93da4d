import pandas as pd
import pytest
import transformers

from tests import stand_ins


@pytest.mark.parametrize(("column", "flags"), [("text_pair", []), ("answer", ["--text_pair_column", "answer"])])
def test_both_texts_reach_the_model_as_in_the_stock_pipeline(column, flags, models, text_table, cli, train):
    table = pd.read_csv(text_table)
    table.assign(**{column: [stand_ins.WORDS[row % 7] for row in table.index]}).to_csv("pairs.csv", index=False)
    train("--dataset_name", "pairs.csv", "--model_name_or_path", models["text"], *flags)
    cli("predict", "--model_name_or_path", "run", "--dataset_name", "pairs.csv", *flags)
    found, stock = pd.read_csv("predictions.csv"), transformers.pipeline("text-classification", "run", device="cpu")
    expected = stock(found[["text", "text_pair"]].to_dict("records"))
    assert found["score"].tolist() == pytest.approx([each["score"] for each in expected], abs=1e-5)
    refusal = cli("evaluate", "--model_name_or_path", "run", "--dataset_name", text_table, status=2)
    assert "trained on pairs of texts" in refusal.err


def test_a_model_of_single_texts_ignores_a_second_one(models, text_table, cli, train):
    train("--dataset_name", text_table, "--model_name_or_path", models["text"])
    pd.read_csv(text_table).assign(text_pair="awful").to_csv("pairs.csv", index=False)
    for name, source in (("a.csv", text_table), ("b.csv", "pairs.csv")):
        cli("predict", "--model_name_or_path", "run", "--dataset_name", source, "--output", name)
    assert pd.read_csv("a.csv")["score"].equals(pd.read_csv("b.csv")["score"])
