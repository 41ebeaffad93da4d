"""A file's pixels are its picture, however it is stored."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from hf_dgsam.data.contents import digest_of_contents
from hf_dgsam.modalities.pixels.arrays import load_array
from hf_dgsam.modalities.pixels.images import open_image, to_rgb
from tests import stand_ins

PICTURE = np.random.default_rng(0).integers(0, 256, (20, 24, 3))
PICTURE[0, 0], PICTURE[0, 1] = 0, 255
DEEP = (PICTURE * 257).astype(np.uint16)


def picture_of(values, **options):
    tifffile.imwrite("a.tif", values, **options)
    return np.asarray(to_rgb(open_image(Path("a.tif").read_bytes()))).astype(int)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (DEEP.transpose(2, 0, 1), {"planarconfig": "separate"}),
        (DEEP.transpose(2, 0, 1), {"planarconfig": "separate", "byteorder": ">", "tile": (16, 16)}),
        ((PICTURE - 128).astype(np.int8), {}),
        ((PICTURE / 255).astype(np.float32), {}),
        (np.dstack([DEEP, DEEP[..., 0]]), {"extrasamples": ["unspecified"]}),
    ],
)
def test_deep_colour(values, options):
    assert np.abs(picture_of(values, photometric="rgb", **options) - PICTURE).max() <= 1


def test_bands_that_are_no_picture_name_the_cure():
    with pytest.raises(OSError, match="as_arrays"):
        picture_of(np.dstack([DEEP, DEEP[..., :2]]), photometric="minisblack", planarconfig="contig")


@pytest.mark.parametrize(("dtype", "marker"), [("f4", "-9999"), ("i2", "-9999"), ("f4", "-3.4028234663852886e+38")])
def test_no_data_is_left_out_of_the_picture_and_the_array(dtype, marker):
    heights = (PICTURE[..., 0] * 4).astype(dtype)
    clean = picture_of(heights)
    heights[5:8] = float(marker)
    marked, is_known = picture_of(heights, extratags=[(42113, "s", 0, marker)]), heights >= 0
    assert np.abs(marked - clean)[is_known].max() <= 1
    assert np.array_equal(np.isnan(load_array("a.tif")), ~is_known)


def test_an_internal_mask_is_no_band():
    is_known = PICTURE[..., 1] > 30
    with tifffile.TiffWriter("a.tif") as file:
        file.write(DEEP[..., 0], metadata=None)
        file.write(is_known, subfiletype=4, photometric="mask", metadata=None)
    assert np.array_equal(load_array("a.tif"), np.where(is_known, DEEP[..., 0], np.nan), equal_nan=True)


@pytest.mark.parametrize(("suffix", "mode"), [(".bmp", "RGB"), (".tif", "RGB"), (".png", "RGBA")])
def test_a_copy_in_another_format_is_a_leak(suffix, mode, caplog):
    root = stand_ins.write_images(Path("data"), ("a", "b"), count=2)
    Image.open(root / "a/dog/0.png").convert(mode).save(root / f"b/dog/copy{suffix}")
    leave_one_domain_out(load_domain_dataset(root), "b", validation_fraction=0)
    assert "1 held-out rows are not scored" in caplog.text


@pytest.mark.parametrize("copy", ["THE CAFÉ IS GOOD", " the  cafe\u0301 is good "])
def test_a_text_in_another_spelling_is_a_leak(copy, caplog):
    rows = ["text,label,domain", "the café is good,x,a", "bad,y,a", f"{copy},x,b", "poor,y,b"]
    Path("t.csv").write_text("\n".join(rows), encoding="utf-8")
    leave_one_domain_out(load_domain_dataset("t.csv"), "b", validation_fraction=0)
    assert "1 held-out rows are not scored" in caplog.text


def test_unchecked_files_are_not_known_by_an_earlier_check():
    root = stand_ins.write_images(Path("data"))
    before = digest_of_contents(load_domain_dataset(root))
    Image.new("RGB", (9, 9)).save(root / "photo/dog/0.png")
    assert before != digest_of_contents(load_domain_dataset(root, check_images=False))
