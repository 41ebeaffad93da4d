import csv
import io
import json
import re
import tempfile
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dgsam import load_domain_dataset

HEADER = ["text", "label", "domain", "dose"]
ROWS = [
    ["très bien, merci", "None", "NA", 1.5],
    ['a "quoted"; word', "ok", "01", 2.25],
    ["two\nlines", "ok", "001", 3.0],
    ["x", "None", "1", 4.0],
]


def decoded(data):
    names = {key: getattr(feature, "names", None) for key, feature in data.features.items()}
    return [{key: names[key][value] if names[key] else value for key, value in row.items()} for row in data]


def expected(rows=ROWS):
    return [dict(zip(HEADER, row, strict=True)) for row in rows]


def csv_text(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def load(text, name="table.csv", **options):
    Path(name).write_text(text, encoding="utf-8")
    return load_domain_dataset(name, **options)


WORDS = st.text("abéß€ ,;\t\"'|\n0", min_size=1, max_size=12).filter(lambda text: text.strip() == text and "a" in text)
WORDS = WORDS.filter(lambda text: not re.search("[éß]{3}", text))  # which Windows-1252 cannot tell from Cyrillic


@given(
    st.lists(
        st.tuples(
            WORDS,
            st.sampled_from(["None", "ok", "é"]),
            st.sampled_from(["NA", "01", "1", "null"]),
            st.sampled_from([1.5, -0.25, 3.0]),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"]),
    st.sampled_from(["\r\n", "\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_any_dialect_gives_the_clean_rows(rows, delimiter, encoding, newline, quoting, habits):
    title, blanks, decimal_comma, sloppy_header = habits
    lines = [[*row[:3], str(row[3]).replace(".", "," if decimal_comma else ".")] for row in rows]
    lines = [[" Text", "Label ", "DOMAIN", "dose"] if sloppy_header else HEADER, *lines]
    lines = [["Export of March, second try"], []] * title + [
        each for line in lines for each in [line, *[[], [""] * 4] * blanks]
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        path.write_bytes(csv_text(lines, delimiter=delimiter, lineterminator=newline, quoting=quoting).encode(encoding))
        assert decoded(load_domain_dataset(path)) == expected(rows)


@pytest.mark.parametrize("kind", ["xlsx", "jsonl", "json", "parquet", "save_to_disk", "splits"])
def test_other_containers_give_the_clean_rows(kind):
    path = Path(f"table.{kind}")
    if kind == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Read me first"])
        sheet = book.create_sheet("rows")
        for row in [["A title"], [], HEADER, *ROWS[:3], [], ["x", "None", 1, 4]]:
            sheet.append(row)
        book.save(path)
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(expected()), path)
    elif kind.startswith("json"):
        path.write_text(json.dumps(expected()) if kind == "json" else "\n\n".join(map(json.dumps, expected())))
    else:
        halves = {
            "train": datasets.Dataset.from_list(expected()[:2]),
            "test": datasets.Dataset.from_list(expected()[2:]),
        }
        (datasets.DatasetDict(halves) if kind == "splits" else datasets.Dataset.from_list(expected())).save_to_disk(
            path
        )
    loaded = load_domain_dataset(path)
    assert decoded(loaded.remove_columns(["given_split"] * (kind == "splits"))) == expected()


def test_columns_can_be_named_and_none_is_lost():
    data = load(
        "review,stars,shop,label,id\nfine,5,a,x,007\npoor,1,b,y,8\n",
        text_column="review",
        label_column="stars",
        domain_column="shop",
    )
    assert decoded(data)[0] == {"text": "fine", "label": "5", "domain": "a", "label_original": "x", "id": "007"}


@pytest.mark.parametrize(
    ("labels", "task", "result"),
    [
        (["0,5", "2"], None, [0.5, 2.0]),
        (["1,250", "2"], None, [1.25, 2.0]),
        (["1,250.50", "2,000,000"], None, [1250.5, 2e6]),
        (["1.250,50", "1\u00a0300,75"], None, [1250.5, 1300.75]),
        (["10", "2"], None, ["10", "2"]),
        (["1.0", "1"], None, ["1", "1"]),
        (["01", "1"], None, ["01", "1"]),
        (["10", "2"], "regression", [10.0, 2.0]),
        (["1.1", "1.10"], "classification", ["1.1", "1.10"]),
    ],
)
def test_fractional_targets_mean_regression(labels, task, result):
    data = load("x;label;domain\n" + "".join(f"1;{label};a\n" for label in labels), task=task)
    assert [row["label"] for row in decoded(data)] == result


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a,x,d\n\nb,,d\n", r"table\.csv, row 4: 'label' is blank"),
        ("a,x, \n", "row 2: 'domain' is blank"),
        (",x,d\n", "row 2: 'text' is blank"),
        ("a,x,d\nb, with a comma,x,d\n", "row 3: 4 fields"),
        ("a,x,d\nb,x\n", "row 3: 2 fields"),
        ('a,x,d\n"b,x,d\nc,x,d\n', "row 3"),
        ("a,x,d\ntext,label,domain\n", "row 3: the header appears again"),
        ("a,0.5,d\nb,0.7,d\nc,n/a,d\n", "row 4: the target 'n/a'"),
        ('a,"1,250",d\nb,0.5,d\n', "row 2: '1,250' may have"),
        ('a,1.250,d\nb,"0,5",d\n', r"row 2: '1\.250' may have"),
        ("", "no rows"),
    ],
)
def test_a_doubtful_row_is_named(body, message):
    with pytest.raises(ValueError, match=message):
        load("text,label,domain\n" + body)


def test_a_missing_column_lists_the_others():
    with pytest.raises(ValueError, match=r"no column 'ward', only \['text', 'label', 'site'\]\. Set domain_column"):
        load("text;label;site\na;x;d\n", domain_column="ward")


def test_a_word_among_numbers_is_pointed_out(caplog):
    assert load("x,label,domain\n1,a,d\n#DIV/0!,a,d\n3,a,d\n")["x"][:] == ["1", "#DIV/0!", "3"]
    assert "row 3: '#DIV/0!' is not a number" in caplog.text


def test_bare_quotation_marks_in_a_tsv():
    assert load('text\tlabel\tdomain\n"Wow" he said\tx\td\n', "table.tsv")["text"][:] == ['"Wow" he said']


def test_image_paths(image_folder):
    table = "file,label,domain\nphoto\\dog\\0.png,dog,a\nsketch/horse/1.png ,horse,b\n"
    data = load(table, data_dir=image_folder)
    assert data["path"][:] == ["photo/dog/0.png", "sketch/horse/1.png"] and data[1]["image"].size == (56, 40)
    with pytest.raises(ValueError, match=r"row 4: photo/dog/0\.png has another label in row 2"):
        load(table + "photo/dog/0.png,horse,a\n", data_dir=image_folder)
    with pytest.raises(ValueError, match=r"row 4: gone\.png \(the file is missing\)"):
        load(table + "gone.png,horse,a\n", data_dir=image_folder)


def test_an_unlabelled_class_label_is_refused():
    data = datasets.Dataset.from_dict({"label": [0, -1], "domain": ["a", "a"]}).cast_column(
        "label", datasets.ClassLabel(names=["x"])
    )
    with pytest.raises(ValueError, match="row 1: 'label' is blank"):
        load_domain_dataset(data)


def test_if_no_image_is_found_the_advice_is_their_folder_and_not_to_skip_them(image_folder):
    Path("t.csv").write_text("image,label,domain\nphoto/dog/0.png,dog,a\nphoto/dog/1.png,cat,b\n")
    with pytest.raises(ValueError, match=r"Repair them, or set data_dir"):
        load_domain_dataset("t.csv")
    assert len(load_domain_dataset("t.csv", data_dir=image_folder)) == 2
