"""Labels and pixels keep their meaning."""

import imagecodecs
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hf_dgsam import Predictor, load_domain_dataset
from hf_dgsam.errors import UsageError
from hf_dgsam.modalities.pixels.images import read_image
from hf_dgsam.tasks.segmentation.masks import IGNORED, read_classes
from tests.data.test_declared import RNG, mask, photo, write


def masks_as_read(values, change=lambda row, pixels: Image.fromarray(pixels)):
    written = []
    for row in range(4):
        photo(f"data/s{row % 2}/images/{row}.png")
        written.append(mask(path := f"data/s{row % 2}/masks/{row}.png", values))
        change(row, written[-1].copy()).save(path)
    data = load_domain_dataset("data")
    return data.features["mask"]["category"].feature.names, [read_classes(each) for each in data["mask"]], written[0]


@pytest.mark.parametrize(
    ("values", "classes"),
    [((0, 128, 255), [0, 1, 2]), ((0, 85, 170, 255), [0, 1, 2, 3]), ((0, 1, 2, 255), [0, 1, 2, IGNORED])],
)
def test_white_is_ignored_only_beside_small_class_numbers(values, classes):
    names, found, written = masks_as_read(values)
    assert (
        len(names) == len(set(classes) - {IGNORED})
        and (found[0] == np.array(classes)[np.searchsorted(values, written)]).all()
    )


def with_grey_edge(row, pixels):
    pixels[:3, 19], pixels[5, 20] = 60, 200
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    "change", [with_grey_edge, lambda row, pixels: Image.fromarray(pixels > 0 if row % 2 else pixels)]
)
def test_black_and_white_masks_are_two_classes(change):
    names, found, written = masks_as_read((0, 255), change)
    assert names == ["0", "1"] and all((each == written // 255).all() for each in found)


@pytest.mark.parametrize("values", [(0, 255), (0, 128, 255)])
def test_predicted_masks_have_the_values_that_trained(values, cli, models):
    masks_as_read(values)
    flags = ["--dataset_name", "data", "--output_dir", "run", "--max_steps", 1, "--validation_fraction", 0]
    cli("train", "--model_name_or_path", models["resnet"], *flags, "--per_domain_batch_size", 2)
    (predictor := Predictor.from_pretrained("run")).predict("data/s0/images/0.png")
    predictor._loaded.model.decode_head.classifier.bias.data[-1] = 1e4
    found = predictor.predict("data/s0/images/0.png").prediction[0]
    assert (found.mode, found.getextrema()) == ("L", (255, 255))
    cli("evaluate", "--model_name_or_path", "run", "--dataset_name", "data", "--html", "page.html")


def table(labels, column="label"):
    texts = [f"text {row}" for row in range(len(labels))]
    pd.DataFrame({"text": texts, column: labels, "domain": np.arange(len(labels)) * 2 // len(labels)}).to_csv("t.csv")
    return "t.csv"


@pytest.mark.parametrize(
    ("labels", "column", "advice"),
    [
        ([0, 1] * 30 + [-1] * 3, "label", "stands for no label"),
        (list(range(20, 80)) * 3, "label", "task to regression"),
        (list(range(80)) * 3, "age", "task to regression"),
        (["a", "b", "a|b"] * 9, "label", "task to multi_label"),
        (["a", "b", "a, b"] * 9, "label", "task to multi_label"),
        (["$1.50", "$2.25"] * 9, "label", "task to regression"),
    ],
)
def test_labels_that_may_be_no_classes_ask(labels, column, advice):
    with pytest.raises(UsageError, match=f"{advice}.*task to classification"):
        load_domain_dataset(table(labels, column), label_column=column)
    assert load_domain_dataset("t.csv", label_column=column, task="classification").features[
        "label"
    ].num_classes == len(set(labels))


@pytest.mark.parametrize(
    "labels", [[-1, 0, 1] * 9, [-1] * 2 + [1] * 30, list(range(150)) * 2, ["cats, dogs", "fish"] * 9]
)
def test_ordinary_classes_are_read_without_a_question(labels):
    assert load_domain_dataset(table(labels)).features["label"].num_classes == len(set(labels))


def test_two_spellings_that_every_site_often_uses_ask_and_one_sites_habit_does_not():
    with pytest.raises(UsageError, match=r"both 'A' and 'a'.*merge_names to false"):
        load_domain_dataset(table(["a", "A", "b"] * 20))
    assert load_domain_dataset("t.csv", merge_names=False).features["label"].names == ["A", "a", "b"]
    assert load_domain_dataset(table(["a", "b"] * 15 + ["A", "b"] * 15)).features["label"].num_classes == 2


@pytest.mark.parametrize("kind", ["ppm 4095", "ppm 65535", "jp2"])
def test_twelve_bit_colour_is_read_as_in_a_png(kind):
    values = RNG.integers(4096, size=(32, 32, 3)).astype(np.uint16)
    content = b"P6 32 32 %s\n" % kind[4:].encode() + values.astype(">u2").tobytes()
    content = imagecodecs.jpeg2k_encode(values, reversible=True) if kind == "jp2" else content
    found, expected = (np.asarray(read_image({"bytes": each})) for each in (content, imagecodecs.png_encode(values)))
    assert (found == expected).all() and found.mean() > 100


def test_deep_images_of_unlike_levels_ask_and_like_ones_do_not():
    def write_images(levels):
        for row in range(6):
            values = (levels[row % 2] + RNG.integers(500, size=(8, 8))).astype(np.uint16)
            write(f"data{levels[1]}/a/c{row % 2}/{row}.png", imagecodecs.png_encode(values))
        return f"data{levels[1]}"

    assert len(load_domain_dataset(write_images([1000, 1100]))) == 6
    with pytest.raises(UsageError, match=r"as_arrays to true.*or to false"):
        load_domain_dataset(source := write_images([1000, 40_000]))
    assert ["array" in load_domain_dataset(source, as_arrays=each).column_names for each in (True, False)] == [
        True,
        False,
    ]


def test_a_russian_table_gives_its_text_or_a_refusal():
    path = write("t.csv", "text,label\nПривет мир,да\nПока,нет\n".encode("cp1251"))
    with pytest.raises(UsageError, match="cp1251"):
        load_domain_dataset(path)
    assert load_domain_dataset(path, encoding="cp1251")[0]["text"] == "Привет мир"
    western = "À côté, élève, Größe, ação, þjóð"
    assert load_domain_dataset(write("t.csv", f'text,label\n"{western}",a\n'.encode("cp1252")))[0]["text"] == western


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"t.csv": "age,weight,label\n3,4.5,a\n4,5.5,b"}, "t.csv", "only columns of numbers.*scikit-learn"),
        ({"t.csv": "file,label\na.dcm,a\nb.dcm,b"}, "t.csv", "DICOM files, which are not read. Convert"),
        ({"data/s/c/a.dcm": "x"}, "data", "DICOM files, which are not read. Convert"),
        ({"data/s/c/a.nii.gz": "x"}, "data", "NIfTI files, which are not read. Convert"),
        ({"a.nii": "x"}, "a.nii", "NIfTI files, which are not read. Convert"),
    ],
)
def test_what_is_not_read_is_named_with_what_to_do(files, source, message, fit_source):
    for name, content in files.items():
        write(name, content)
    with pytest.raises(UsageError, match=message):
        fit_source(source)


@pytest.fixture
def fit_source():
    from hf_dgsam import fit

    return lambda source: fit(source, "model")
