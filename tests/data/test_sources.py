"""Data is read as it was meant, or refused with the cause. An argument is used or refused."""

import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import cv2
import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hf_dgsam import load_domain_dataset
from tests.data.readers.test_folders import CLEAN, CLEAN_ROWS, jpeg, make, rows
from tests.data.readers.test_tables import decoded, expected, load
from tests.helpers import make_trainer, read_json

INSIDE_A_DOMAIN = {
    "plain": ["{label}"],
    "unzipped twice": ["{domain}/{label}"],
    "wrapped": ["Bilder/{label}"],
    "splits": ["Training/{label}", "Testing/{label}"],
    "foreign splits": ["Lernen/{label}", "Prüfen/{label}"],
    "splits and wrapper": ["train/images/{label}", "val/images/{label}"],
    "splits inside classes": ["{label}/train", "{label}/test"],
    "patients": ["{label}/{domain}-{label}-1", "{label}/{domain}-{label}-2"],
    "patients in both classes": ["{label}/{domain}-1", "{label}/{domain}-2"],
    "batches": ["{domain}-2023/{label}", "{domain}-2024/{label}"],
    "views": ["{label}/left", "{label}/right"],
}
AMBIGUOUS = {"foreign splits", "views"}


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(list(INSIDE_A_DOMAIN)), min_size=3, max_size=3),
    st.booleans(),
    st.sampled_from(["", "x/", "x/x/"]),
)
def test_any_layout_gives_the_true_rows_or_an_error(kinds, all_alike, wrapper):
    kinds = kinds[:1] * 3 if all_alike else kinds
    true = [
        (domain, label, inside)
        for domain, kind in zip("abc", kinds, strict=True)
        for label in ("cat", "dog")
        for inside in INSIDE_A_DOMAIN[kind]
    ]
    with tempfile.TemporaryDirectory() as folder:
        make(
            [f"{wrapper}{domain}/{inside.format(domain=domain, label=label)}/1.jpg" for domain, label, inside in true],
            folder,
        )
        try:
            assert rows(folder, check_images=False) == [each[:2] for each in true]
        except ValueError as error:
            assert "layout" in str(error) and (AMBIGUOUS & set(kinds) or len(set(kinds)) > 1)


def test_a_guessed_layout_is_printed_and_loses_to_the_argument(caplog):
    caplog.set_level("INFO", "hf_dgsam")
    source = make([path.replace("/", f"/{split}/", 1) for split in ("Training", "Testing") for path in CLEAN])
    assert rows(source) == sorted(CLEAN_ROWS * 2) and "as domain/split/class" in caplog.text
    assert rows(source, split="testing") == CLEAN_ROWS
    assert {label for _, label in rows(source, layout="domain/class")} == {"Training", "Testing"}
    assert sorted(rows(source, layout="class/*/domain")) == sorted([row[::-1] for row in CLEAN_ROWS] * 2)


def test_one_domain_unzipped_twice_or_with_a_single_class():
    assert rows(make([*CLEAN, "c/c/cat/1.jpg", "c/c/dog/1.jpg", "d/cat/p1/1.jpg", "d/cat/p2/1.jpg"]))[4:] == [
        ("c", "cat"),
        ("c", "dog"),
        ("d", "cat"),
        ("d", "cat"),
    ]


@pytest.mark.parametrize("column", ["center", "domain"])
def test_a_table_beside_the_images_wins_over_a_guess(column):
    paths = [f"patches/patient_{number}/x.png" for number in range(4)]
    make(paths)
    lines = [f"{path},{label},{domain}" for path, (domain, label) in zip(paths, CLEAN_ROWS, strict=True)]
    Path("data/metadata.csv").write_text("\n".join([f"file,label,{column}", *lines]))
    assert rows("data", domain_column=column) == CLEAN_ROWS


@pytest.mark.parametrize("kind", ["csv", "dataset", "saved"])
def test_split_picks_the_rows_of_a_split_column(kind):
    source = "t.csv"
    Path(source).write_text("text,label,domain,Split\na,x,d,train\nb,,d,test\nc,y,d,Train \n")
    if kind != "csv":
        source = datasets.Dataset.from_pandas(pd.read_csv("t.csv"))
    if kind == "saved":
        source.save_to_disk(source := "saved")
    assert load_domain_dataset(source, split="train")["text"][:] == ["a", "c"]
    with pytest.raises(ValueError, match="'label' is blank"):
        load_domain_dataset(source, split="test")


ARGUMENTS = {
    "split": "train",
    "config_name": "x",
    "data_dir": ".",
    "encoding": "cp1251",
    "decimal_mark": ",",
    "layout": "domain/class",
    "domain_column": "site",
    "label_column": "y",
    "text_column": "t",
    "image_column": "i",
}


@pytest.mark.parametrize(
    ("kind", "used"),
    [
        ("folder", "layout"),
        ("csv", "encoding decimal_mark"),
        ("parquet", "decimal_mark"),
        ("dataset", "decimal_mark"),
        ("benchmark", "data_dir layout"),
    ],
)
def test_an_argument_that_cannot_be_used_is_refused(kind, used, image_folder, text_table):
    table = datasets.Dataset.from_pandas(pd.read_csv(text_table))
    table.to_parquet("t.parquet")
    source = {"folder": image_folder, "csv": text_table, "parquet": "t.parquet", "dataset": table, "benchmark": "pacs"}[
        kind
    ]
    for name in ARGUMENTS.keys() - used.split():
        with pytest.raises(ValueError, match=name):
            load_domain_dataset(
                source, **({"data_dir": image_folder} if kind == "benchmark" else {}) | {name: ARGUMENTS[name]}
            )


def test_a_stray_pair_of_quotation_marks_swallows_no_rows():
    texts = ["fine", '"I loved it', "good", "bad", 'the screen is 15"']
    assert load("text\tlabel\tdomain\n" + "".join(f"{text}\tx\td\n" for text in texts), "t.tsv")["text"][:] == texts
    with pytest.raises(ValueError, match="row 3: a quotation mark there would make one row of 4"):
        load("text,label,domain\n" + "".join(f"{text},x,d\n" for text in texts))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([*range(40), "NA"], "row 42: the label 'NA'"),
        ([*range(40), "about 7"], "row 42: the label 'about 7'"),
        (["0", "0.0", "NaN", "1", "1.0"], "row 4: the label 'NaN'"),
        (["0", "1", "?", "NA"], "row 4"),
        (["1.5", "2,5"], "row 3: '2,5' has another decimal mark than '1.5'"),
        (["1.250", "980"], "row 2: '1.250' may have.*decimal_mark"),
    ],
)
def test_a_columns_numbers_are_read_in_one_way_or_not_at_all(labels, message):
    with pytest.raises(ValueError, match=message):
        load("x;label;domain\n" + "".join(f"1;{label};a\n" for label in labels))


def test_arguments_settle_what_numbers_leave_open():
    assert load("x;label;domain\n1;1.250;a\n1;980;a\n", task="regression", decimal_mark=",")["label"][:] == [1250, 980]
    data = load("x,label,domain\n1,0,1\n1,0.0,1.0\n1,NaN,1\n1,1.0,2\n1,1,2\n", task="classification")
    assert (data.features["label"].names, data.features["domain"].names) == (["0", "1", "NaN"], ["1", "2"])


@pytest.mark.parametrize("encoding", ["cp1251", "KOI8-R", "Shift-JIS", "gb18030"])
def test_the_encoding_can_be_named(encoding):
    Path("t.csv").write_bytes("text,label,domain\na,x,Москва\n".encode(encoding))
    assert load_domain_dataset("t.csv", encoding=encoding).features["domain"].names == ["Москва"]
    with pytest.raises(ValueError, match="is not in utf-8"):
        load_domain_dataset("t.csv", encoding="utf8")
    if encoding == "cp1251":
        with pytest.raises(ValueError, match=r"'Ìîñêâà'.*set encoding"):
            load_domain_dataset("t.csv")
        Path("t.csv").write_bytes("text,label,domain\nþá kom öö,x,Malmö\n".encode("cp1252"))
        assert load_domain_dataset("t.csv")["text"][:] == ["þá kom öö"]


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_pandas_json(orient, indent):
    pd.DataFrame(expected()).to_json("t.json", orient=orient, indent=indent)
    assert [{key: row[key] for key in expected()[0]} for row in decoded(load_domain_dataset("t.json"))] == expected()


@pytest.mark.parametrize(
    "text", ["[" * 100_000, '{"text": [1, 2], "label": [1]}', "3", '{"a": {"b": 1}, "c": 2}'], ids=range(4)
)
def test_other_json_is_refused(text):
    with pytest.raises(ValueError, match=r"t\.json"):
        load(text, "t.json")


@pytest.mark.parametrize(
    "source", ["stations", "stations/*.csv", ["stations/north.csv", "stations/south.csv"]], ids=str
)
def test_a_table_for_each_domain(source):
    Path("stations").mkdir()
    Path("stations/north.csv").write_text("text,label,dose\na,x,1\nb,y,2\n")
    Path("stations/south.csv").write_text("Label;dose;text\nx;2,5;c\n")
    assert [(row["text"], row["dose"], row["domain"]) for row in decoded(load_domain_dataset(source))] == [
        ("a", 1, "north"),
        ("b", 2, "north"),
        ("c", 2.5, "south"),
    ]
    Path("stations/south.csv").write_text("text,label,dose\nc,,1\n")
    with pytest.raises(ValueError, match=r"south\.csv, row 2: 'label' is blank"):
        load_domain_dataset(source)


def test_tables_named_after_splits_give_no_domains_and_those_in_folders_keep_their_paths():
    make(["a/1.jpg", "b/1.jpg"])
    for domain in "ab":
        Path(f"data/{domain}/labels.csv").write_text("file,label\n1.jpg,cat\n")
    assert load_domain_dataset("data")["path"][:] == ["a/1.jpg", "b/1.jpg"] and rows("data") == [
        ("a", "cat"),
        ("b", "cat"),
    ]
    for split in ("train", "test"):
        Path(f"{split}.csv").write_text("text,label\na,x\n")
    assert load_domain_dataset("*.csv").features["domain"].names == ["all"]


def test_list_files():
    make([path.replace("1.jpg", "my 1.jpg") for path in CLEAN])
    Path("data/a.txt").write_text("a/cat/my 1.jpg 0\na/dog/my 1.jpg 1\n")
    Path("data/b.txt").write_text("b\\cat\\my 1.jpg 2\r\nb\\dog\\my 1.jpg 1\r\n")
    assert rows("data/*.txt") == CLEAN_ROWS and rows("data/a.txt") == CLEAN_ROWS[:2]


VLCS = ["CALTECH", "LABELME", "PASCAL", "SUN"]


def test_vlcs_lists_with_their_authors_paths():
    make(
        [f"{domain}/{split}/{label}/{split}.jpg" for domain in VLCS for split in ("full", "test") for label in "01"],
        "VLCS",
    )
    for domain, (split, folder) in product(VLCS, {"train": "full", "test": "test"}.items()):
        Path(f"VLCS/{domain}_{split}.txt").write_text(
            "".join(f"/data/VLCS/{domain}/{folder}/{n}/{folder}.jpg {n}\n" for n in "01")
        )
    assert Counter(domain for domain, _ in rows("vlcs", data_dir="VLCS")) == dict.fromkeys(
        ["Caltech101", "LabelMe", "VOC2007", "SUN09"], 4
    )


@pytest.mark.parametrize("check", [True, False])
def test_a_benchmarks_truncated_jpeg_is_decoded_as_domainbed_does(check, caplog, monkeypatch, models):
    from PIL import ImageFile

    make([f"{domain}/{label}/1.jpg" for domain in VLCS for label in "01"], "VLCS")
    Image.fromarray(np.random.default_rng(0).integers(255, size=(64, 64, 3), dtype=np.uint8)).save(
        cut := Path("VLCS/SUN/1/1.jpg")
    )
    cut.write_bytes(cut.read_bytes()[:-900])
    data = load_domain_dataset("vlcs", data_dir="VLCS", check_images=check)
    assert len(data) == 8 and ("cut short" in caplog.text) == check and make_trainer(models["vit"], data).evaluate(data)
    ours = np.asarray(data[7]["image"])
    with pytest.raises(ValueError, match="truncated"):
        load_domain_dataset("VLCS")
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    np.testing.assert_array_equal(ours, Image.open(cut))


def test_the_advice_on_downloads_is_current():
    with pytest.raises(ValueError, match=r"only TerraIncognita \(24,330 images, not the papers' 24,788"):
        load_domain_dataset("vlcs")


RAMP = np.arange(32 * 8).reshape(8, 32)


def write_awkward(kind):
    """Writes an image that stock decoding gets wrong, and returns its true pixels."""
    path = Path("data/a/cat", "x.png" if kind.endswith("png") else "x.tif")
    path.parent.mkdir(parents=True)
    if kind.startswith("colour"):
        true = np.stack([RAMP, RAMP // 2, 255 - RAMP], axis=2)
        cv2.imwrite(str(path), (true[..., ::-1] * 16).astype(np.uint16))
        return true
    turned = {"tiffinfo": {0x0112: 6}} if kind == "turned tif" else {}
    Image.fromarray(RAMP.astype(np.uint8) if turned else (RAMP * 16).astype(np.uint16)).save(path, **turned)
    return (np.rot90(RAMP, -1) if turned else RAMP)[..., None].repeat(3, axis=2)


@pytest.mark.parametrize("how", ["checked", "unchecked", "stored"])
@pytest.mark.parametrize("kind", ["colour png", "colour tif", "grey png", "turned tif"])
def test_one_decoder_serves_training_and_indexing(kind, how):
    from hf_dgsam.data.tables.columns import undecoded
    from hf_dgsam.modalities.pixels.images import read_image

    true, source = write_awkward(kind), "data"
    if how == "stored":
        cell = {"bytes": next(Path("data").rglob("x.*")).read_bytes(), "path": None}
        source = datasets.Dataset.from_dict({"image": [cell], "label": ["cat"], "domain": ["a"]}).cast_column(
            "image", datasets.Image()
        )
    data = load_domain_dataset(source, check_images=how == "checked").select([0])
    for pixels in (
        read_image(undecoded(data)[0]["image"]),
        data[0]["image"],
        data.map(lambda row: {"n": 1})[0]["image"],
    ):
        np.testing.assert_array_equal(pixels, true)


def test_our_images_are_stock_ones_to_other_code(image_folder):
    data = load_domain_dataset(image_folder)
    data.save_to_disk("saved")
    assert read_json("saved/dataset_info.json")["features"]["image"]["_type"] == "Image"
    assert len(datasets.concatenate_datasets([data, datasets.load_from_disk("saved")])) == 120


def test_a_stored_image_can_be_skipped():
    cells = [{"bytes": jpeg(), "path": None}, {"bytes": b"broken", "path": "b.png"}]
    data = datasets.Dataset.from_dict({"image": cells, "label": [0, 1], "domain": ["a", "b"]}).cast_column(
        "image", datasets.Image()
    )
    assert len(load_domain_dataset(data, skip_unreadable=True)) == 1


def test_a_large_deep_image_takes_memory_in_proportion():
    import tracemalloc

    from hf_dgsam.modalities.pixels.images import read_image

    image = Image.fromarray(np.arange(16_000_000, dtype=np.uint32).astype(np.uint16).reshape(4000, 4000))
    tracemalloc.start()
    read_image(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 16_000_000


@pytest.mark.parametrize("laid_out", [False, True])
def test_predict_covers_every_image_and_names_what_it_leaves(laid_out, train, cli):
    train()
    make(CLEAN[:3] if laid_out else ["1.jpg", "2.jpg"])
    command = ["predict", "--model_name_or_path", "run", "--dataset_name", "data", "--output"]
    cli(*command, "data/predictions.csv")
    make(["new.jpg", "photo.heic"])
    Image.new("L", (9, 9)).save("data/pages.tif", save_all=True, append_images=[Image.new("L", (9, 9), 99)])
    done = cli(*command, "again.csv")
    assert (
        f"Wrote {4 + laid_out} predictions" in done.out
        and "photo.heic" in done.err
        and "first page or frame of these files is used: pages.tif" in done.err
    )


def test_splits_in_file_names_never_become_domains_and_other_tables_are_named(caplog):
    Path("sites/late").mkdir(parents=True)
    for name in ("york_train.csv", "york_test.csv", "leeds.csv", "Training-hull.csv", "bath.csv.gz", "late/ely.csv"):
        Path("sites", name).write_text("text,label\na,x\n")
    assert load_domain_dataset("sites").features["domain"].names == ["hull", "leeds", "york"]
    assert "Skipped 2 files" in caplog.text and "bath.csv.gz" in caplog.text and "late/ely.csv" in caplog.text
    assert load_domain_dataset("sites", split="train").features["domain"].names == ["hull", "york"]
    assert "has no rows of leeds" in caplog.text


@pytest.mark.parametrize(("last", "classes"), [("c/dog/1.jpg", ["cat", "dog"]), ("c/1.jpg", ["0", "1"])])
def test_list_files_name_their_classes_in_one_way(last, classes):
    make([*CLEAN[:2], last])
    Path("data/a.txt").write_text("a/cat/1.jpg 0\na/dog/1.jpg 1\n")
    Path("data/c.txt").write_text(f"{last} 1\n")
    assert load_domain_dataset("data/*.txt").features["label"].names == classes


def test_folders_that_are_no_classes_do_not_pass_as_such_in_silence():
    with pytest.raises(ValueError, match="'b' stands where a class belongs"):
        load_domain_dataset(make([*CLEAN, "b/cat/2.jpg", "b/b/cat/1.jpg", "b/b/dog/1.jpg"]))
    with pytest.raises(ValueError, match="look like splits"):
        load_domain_dataset(make(["a/train/1.jpg", "a/test/1.jpg"], "flat"))


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-16-le", "utf-32-be", "utf-32-le"])
def test_every_byte_order_mark(encoding):
    Path("t.csv").write_bytes("\ufefftext,label,domain\né,x,d\n".encode(encoding))
    assert load_domain_dataset("t.csv")["text"][:] == ["é"]


def test_a_file_that_belies_its_byte_order_mark_and_its_encoding_is_not_guessed_at():
    Path("t.csv").write_bytes(b"\xef\xbb\xbf" + "text,label,domain\nПривет мир,x,Москва\n".encode("cp1251"))
    with pytest.raises(ValueError, match="is not in utf-8"):
        load_domain_dataset("t.csv", encoding="utf8")
    assert load_domain_dataset("t.csv", encoding="cp1251")["text"][:] == ["Привет мир"]


def test_swallowed_rows_are_told_from_a_text_of_several_lines():
    assert load('label,domain,text\np,b,x\nn,b,"one\nfine, good, ok"\n')["text"][1] == "one\nfine, good, ok"
    with pytest.raises(ValueError, match="row 2: a quotation mark"):
        load('text,label,domain,note\n"I loved it,p,b,\nfine,n,b,\nwell, the screen is 15",p,b,x\n')


def test_a_further_column_of_doubtful_numbers_stays_text(caplog):
    assert load("text;label;domain;dose\na;x;d;1.5\nb;x;d;2,5\n")["dose"][:] == ["1.5", "2,5"]
    assert "row 3: the column 'dose' is read as text" in caplog.text
