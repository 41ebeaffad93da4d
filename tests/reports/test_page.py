import csv
import logging
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

MARKUP = "<script>alert(1)</script><img src=x>{{ 7*7 }}"


def write_reviews(text_table, change):
    with open(text_table, newline="") as file:
        rows = change(list(csv.DictReader(file)))
    with open("rows.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return rows


def read_page():
    return BeautifulSoup(Path("page.html").read_text(encoding="utf-8"), "html.parser")


def test_users_words_stay_text_and_the_mistakes_are_the_most_confident(cli, models, text_table):
    rows = write_reviews(text_table, lambda rows: [{k: f"{v} {MARKUP}" for k, v in row.items()} for row in rows])
    data = ["--dataset_name", "rows.csv"]
    cli("train", "--model_name_or_path", models["text"], *data, "--output_dir", "run", "--max_steps", 1)
    cli("evaluate", "--model_name_or_path", "run", *data, "--html", "page.html")
    cli("predict", "--model_name_or_path", "run", *data, "--output", "out.csv")
    page = read_page()
    assert not page.select("script, img, link, iframe")
    with open("out.csv", newline="", encoding="utf-8-sig") as file:
        wrong = [row for row in csv.DictReader(file) if row["prediction"] != row["label"]]
    wrong.sort(key=lambda row: -float(row[f"score_{row['prediction']}"]))
    assert {each.b.text for each in page.select(".site > summary")} == {row["domain"] for row in rows}
    for section in page.select(".site"):
        expected = [row for row in wrong if row["domain"] == section.summary.b.text][:8]
        assert expected and sorted(each.text for each in section.select(".mistakes figure > div")) == sorted(
            r["text"] for r in expected
        )


def test_a_page_of_images_needs_no_other_file(cli, train, image_folder):
    train("--max_steps", 1)
    cli("evaluate", "--model_name_or_path", "run", "--dataset_name", image_folder, "--html", "page.html")
    page = read_page()
    assert page.select("img") and all(each["src"].startswith("data:image/") for each in page.select("img"))
    assert len(page.select(".plot")) == 2 * len(page.select(".site")) and str(image_folder) not in str(page)


def test_192_domains_are_summarised(cli, models, text_table, caplog):
    write_reviews(text_table, lambda rows: [rows[n % 80] | {"domain": f"site {n % 192}"} for n in range(605)])
    flags = ["--dataset_name", "rows.csv", "--output_dir", "run", "--max_steps", 1, "--per_domain_batch_size", 1]
    printed = cli("train", "--model_name_or_path", models["text"], *flags, "--method", "erm")
    assert "domains_per_step" in caplog.text + printed.err
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) < 10
    assert len(printed.out) < 6000 and len(Path("run/README.md").read_text(encoding="utf-8").splitlines()) < 150


@pytest.mark.parametrize(("flag", "meant"), [("--lerning_rate", "learning_rate"), ("--qqq", "nearest")])
def test_an_unknown_flag_gets_a_short_answer(train, flag, meant):
    answer = train(flag, 1, status=2).err
    assert meant in answer and len(answer) < 400
