import io
import os
import shutil
import unicodedata
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from hf_dgsam import load_domain_dataset
from hf_dgsam.data.tables.provenance import read_provenance
from hf_dgsam.modalities.pixels import verify

CLEAN = ["a/cat/1.jpg", "a/dog/1.jpg", "b/cat/1.jpg", "b/dog/1.jpg"]
CLEAN_ROWS = [("a", "cat"), ("a", "dog"), ("b", "cat"), ("b", "dog")]


def jpeg(shade=0):
    Image.new("RGB", (40, 30), (shade * 20 % 256, 90, 200)).save(content := io.BytesIO(), format="JPEG")
    return content.getvalue()


def make(paths, root="data"):
    for number, path in enumerate(paths):
        Path(root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(root, path).write_bytes(jpeg(number))
    return root


def rows(source, **options):
    data = load_domain_dataset(source, **options)
    return [
        (data.features["domain"].int2str(row["domain"]), data.features["label"].int2str(row["label"])) for row in data
    ]


def test_names_that_look_like_splits_are_only_names_in_a_given_layout():
    paths = ["test_site/train/test_1.jpg", "test_site/val/2.jpg", "val-de-marne/train/train.jpg", "train/test/1.jpg"]
    assert rows(make(paths), layout="domain/class") == sorted(tuple(path.split("/")[:2]) for path in paths)


def test_one_label_map_for_all_domains():
    data = load_domain_dataset(make(["a/ant/1.jpg", "a/dog/1.jpg", "b/dog/1.jpg"]))
    assert data["label"][:] == [0, 1, 1] and data.features["label"].names == ["ant", "dog"]


def test_clutter_is_ignored():
    clutter = [".DS_Store", "__MACOSX/a/cat/1.jpg", "a/cat/._1.jpg", "a/cat/Thumbs.db", "a/@eaDir/x/1.jpg"]
    source = make([*CLEAN, *clutter, "a/cat/.ipynb_checkpoints/1.jpg", "a/cat/1.jpg.json"])
    assert rows(source) == CLEAN_ROWS and read_provenance(load_domain_dataset(source))["excluded"] == []


def test_strays_are_reported_and_subfolders_belong_to_their_class(caplog):
    source = make([*CLEAN, "stray.jpg", "a/stray.jpg", "b/dog/puppies/1.jpg", "b/dog/2.heic"])
    assert rows(source) == [*CLEAN_ROWS, ("b", "dog")]
    assert {entry["path"] for entry in read_provenance(load_domain_dataset(source))["excluded"]} == {
        "stray.jpg",
        "a/stray.jpg",
        "b/dog/2.heic",
    }
    assert "stray.jpg" in caplog.text


def test_links_brackets_upper_case_and_wrappers():
    make(["a/cat/1.JPG", "a/dog/1.Jpeg"], "my data [1]/wrapper/again")
    make(["cat/1.jpg", "dog/1.jpg"], "elsewhere")
    Path("my data [1]/wrapper/again/b").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/cat/loop").symlink_to(Path("elsewhere").resolve())
    assert rows("my data [1]") == CLEAN_ROWS


def test_a_zip():
    make(CLEAN, "outer/data")
    assert rows(shutil.make_archive("packed", "zip", "outer")) == CLEAN_ROWS


@pytest.mark.parametrize("name", ["../escaped.jpg", "/tmp/escaped.jpg", "a\\..\\..\\escaped.jpg"])
def test_an_archive_cannot_write_outside_its_folder(name):
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr(name, jpeg())
    with pytest.raises(ValueError, match="points outside"):
        load_domain_dataset("bad.zip")
    assert not list(Path(os.environ["HF_DGSAM_CACHE"]).rglob("escaped.jpg"))


def test_an_oversized_or_broken_zip_is_refused():
    with zipfile.ZipFile("large.zip", "w") as archive:
        archive.writestr("a/cat/1.jpg", b"0")
        archive.filelist[0].file_size = 2**31
    with pytest.raises(ValueError, match="above the limit"):
        load_domain_dataset("large.zip")
    Path("cut.zip").write_bytes(Path("large.zip").read_bytes()[:20])
    with pytest.raises(ValueError, match=r"Cannot unpack cut\.zip"):
        load_domain_dataset("cut.zip")


def test_spellings_of_one_name_are_merged_with_a_notice(caplog):
    accent = [f"{domain}/{unicodedata.normalize(form, 'café')}/1.jpg" for domain, form in (("a", "NFC"), ("b", "NFD"))]
    source = make(["a/cat/1.jpg", "a/cat/2.jpg", "b/Cat/1.jpg", "c/cat /1.jpg", *accent])
    assert load_domain_dataset(source).features["label"].names == ["café", "cat"]
    assert "['Cat', 'cat', 'cat ']" in caplog.text
    assert len(load_domain_dataset(source, merge_names=False).features["label"].names) == 5


def test_numbered_classes_keep_their_names_in_numeric_order():
    data = load_domain_dataset(make(["a/1/x.jpg", "a/10/x.jpg", "a/2/x.jpg", "b/2.5/x.jpg"]))
    assert data.features["label"].names == ["1", "2", "2.5", "10"]
    assert data["label"][:] == [0, 3, 1, 2]  # the rows keep DomainBed's order


def test_one_domain_is_not_taken_for_a_wrapper():
    assert rows(make(CLEAN[:2])) == CLEAN_ROWS[:2]


def test_office_31s_extra_level():
    assert rows(make([path.replace("/", "/images/", 1) for path in CLEAN])) == CLEAN_ROWS


def test_split_folders_count_each_image_once():
    make(
        [
            f"{domain}/{split}/{name}/{split}.jpg"
            for domain in "ab"
            for split in ("train", "crossval", "test")
            for name in ("cat", "dog")
        ]
    )
    for path in [*Path("data").glob("*/train/*/*"), *Path("data").glob("*/crossval/*/*")]:
        target = path.parents[2] / "full" / path.parent.name
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    assert rows("data") == sorted(CLEAN_ROWS * 3)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["1.jpg", "2.jpg"], "not two folders deep"),
        (["a/notes.md"], "holds no images"),
        ([f"{s}/{p}" for s in ("Train", "test") for p in CLEAN], "holds splits"),
    ],
)
def test_other_layouts_are_refused(paths, message):
    with pytest.raises(ValueError, match=message):
        load_domain_dataset(make(paths))


@pytest.mark.parametrize("damage", ["truncated", "empty", "missing", "postscript"])
def test_an_unreadable_file_is_named_or_skipped_and_counted(damage):
    source, bad = make(CLEAN), Path("data/b/dog/bad.jpg")
    if damage == "missing":
        bad.symlink_to("nowhere")
    else:
        bad.write_bytes(
            {
                "truncated": jpeg()[:-30],
                "empty": b"",
                "postscript": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
            }[damage]
        )
    with pytest.raises(ValueError, match=r"b/dog/bad\.jpg.*skip_unreadable"):
        load_domain_dataset(source)
    assert rows(source, skip_unreadable=True) == CLEAN_ROWS
    assert [
        entry["path"] for entry in read_provenance(load_domain_dataset(source, skip_unreadable=True))["excluded"]
    ] == ["b/dog/bad.jpg"]


def test_only_changed_files_are_checked_again_and_none_is_modified(monkeypatch):
    source, checked, real = make(CLEAN), [], verify._check
    before = {path: path.read_bytes() for path in Path(source).rglob("*") if path.is_file()}
    monkeypatch.setattr(verify, "_check", lambda path, *more: (checked.append(path), real(path, *more))[1])
    load_domain_dataset(source)
    load_domain_dataset(source)
    assert len(checked) == 4 and before == {
        path: path.read_bytes() for path in Path(source).rglob("*") if path.is_file()
    }
    Path(source, CLEAN[0]).write_bytes(b"gone")
    with pytest.raises(ValueError, match=CLEAN[0]):
        load_domain_dataset(source)
    assert len(checked) == 5


@pytest.mark.parametrize("name", ["nowhere", "./nowhere/data", "absent.csv"])
def test_a_source_that_does_not_exist(name):
    with pytest.raises(ValueError, match="There is no file or folder"):
        load_domain_dataset(name)


def test_a_stray_image_does_not_decide_the_layout():
    source = make(
        [*(path.replace("/", f"/{split}/", 1) for split in ("Train", "test") for path in CLEAN), "a/Train/preview.jpg"]
    )
    assert rows(source) == sorted(CLEAN_ROWS * 2)
    assert [entry["path"] for entry in read_provenance(load_domain_dataset(source))["excluded"]] == [
        "a/Train/preview.jpg"
    ]
