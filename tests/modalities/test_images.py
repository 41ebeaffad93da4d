import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_image
from torchvision import transforms as stock
from torchvision.transforms import functional

from hf_dgsam import load_domain_dataset
from hf_dgsam.modalities.pixels import images, pixel_operations, transforms
from hf_dgsam.models.vision import ImageFormat

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
RAMP_RGB = np.arange(256).reshape(16, 16, 1).repeat(3, axis=2)


def both_ways(image, name="x.png", **options):
    """The pixels as the trainer decodes them, which must also be what a user's own transform gets."""
    path = Path("data/domain/class", name)
    path.parent.mkdir(parents=True)
    image.save(path, **options)
    pixels = np.asarray(images.read_image({"bytes": path.read_bytes()}))
    np.testing.assert_array_equal(load_domain_dataset("data")[0]["image"], pixels)
    return pixels


@pytest.mark.parametrize(
    ("mode", "name"), [("L", "x.png"), ("P", "x.gif"), ("CMYK", "x.tif"), ("RGBA", "x.png"), ("1", "x.bmp")]
)
@pytest.mark.parametrize("height", [4, 6500])
def test_modes_and_shapes_become_rgb(mode, name, height):
    shade = 255 if mode == "1" else 102
    pixels = both_ways(Image.new("RGB", (9, height), (shade,) * 3).convert(mode), name)
    assert pixels.shape == (height, 9, 3) and (pixels == shade).all()
    pipeline = transforms.ImagePipeline(ImageFormat(32, (), ()))
    assert pipeline.augment(Image.fromarray(pixels), np.random.default_rng(0)).shape == (32, 32, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_ink_on_transparency_lies_on_white(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert both_ways(image.convert(mode)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("array", "name"),
    [
        ((RAMP * 65535).astype(np.uint16), "x.png"),
        ((RAMP * 4080).astype(np.uint16), "x.tif"),
        (RAMP.astype(np.float32), "x.tif"),
        ((RAMP * 3000 - 1000).astype(np.float32), "x.tif"),
    ],
)
def test_deep_images_are_scaled(array, name):
    np.testing.assert_allclose(both_ways(Image.fromarray(array), name), RAMP_RGB, atol=1)


def test_floats_within_the_unit_interval_keep_their_brightness():
    assert both_ways(Image.fromarray(np.array([[0.2, 0.4]], dtype=np.float32)), "x.tif")[0, :, 0].tolist() == [51, 102]


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[images.ORIENTATION_TAG] = 6
    original = RAMP_RGB[:4].astype(np.uint8)
    np.testing.assert_array_equal(both_ways(Image.fromarray(original), exif=exif), np.rot90(original, -1))


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.webp"])
def test_damaged_exif_is_decoded_anyway(name):
    assert both_ways(Image.new("RGB", (8, 4), "white"), name, exif=b"Exif\0\0damaged!").min() > 250


def test_too_many_pixels_are_refused_before_decoding():
    with pytest.warns(Image.DecompressionBombWarning), pytest.raises(OSError, match="limit of 150,000,000"):
        images.open_image(b"P5 13000 13000 255\n")


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(load_sample_image("china.jpg")).resize((120, 90))


@pytest.mark.parametrize("change", [-0.3, 0.17, 0.3])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_colour_operations_equal_torchvisions(name, change, photo):
    expected = getattr(functional, f"adjust_{name}")(photo, change if name == "hue" else 1 + change)
    difference = np.abs(getattr(pixel_operations, name)(np.asarray(photo), change).astype(int) - np.asarray(expected))
    assert difference.mean() < 1 and difference.max() <= 12


def test_evaluation_is_a_plain_resize(photo):
    pipeline = transforms.ImagePipeline(ImageFormat(32, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)))
    expected = stock.Compose(
        [stock.Resize((32, 32)), stock.ToTensor(), stock.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))]
    )
    torch.testing.assert_close(pipeline.normalize(torch.tensor(pipeline.resize(photo))), expected(photo))
    plain = transforms.ImagePipeline(pipeline.format, crop=False, flip=False, color=False)
    assert all((plain.augment(photo, np.random.default_rng(seed)) == plain.resize(photo)).all() for seed in range(9))


def test_augmentation_is_distributed_like_domainbeds(photo):
    theirs = stock.Compose(
        [
            stock.RandomResizedCrop(24, (0.7, 1)),
            stock.RandomHorizontalFlip(),
            stock.ColorJitter(0.3, 0.3, 0.3, 0.3),
            stock.RandomGrayscale(),
        ]
    )
    ours, rng = transforms.ImagePipeline(ImageFormat(24, (), ())), np.random.default_rng(0)
    torch.manual_seed(0)

    def statistics(pixels):
        pixels = np.asarray(pixels, dtype=float)
        return (
            pixels.mean(),
            pixels.std(),
            pixels.std(axis=2).mean(),
            (pixels[:, :12] - pixels[:, 12:]).mean(),
            pixels[:6].mean(),
        )

    samples = [
        np.array([statistics(draw()) for _ in range(600)]).T
        for draw in (lambda: theirs(photo), lambda: ours.augment(photo, rng))
    ]
    assert min(ks_2samp(a, b).pvalue for a, b in zip(*samples, strict=True)) > 0.001


def test_a_broken_image_inside_a_data_set_is_named_by_row():
    import datasets

    from tests import stand_ins
    from tests.helpers import make_trainer

    Image.new("RGB", (8, 8)).save(content := io.BytesIO(), format="PNG")
    cells = [{"bytes": content.getvalue(), "path": None}, {"bytes": b"broken", "path": "b.png"}]
    data = datasets.Dataset.from_dict({"image": cells, "label": [0, 1], "domain": ["a", "b"]}).cast_column(
        "image", datasets.Image()
    )
    with pytest.raises(ValueError, match=r"b\.png in row 1"):
        make_trainer(stand_ins.vit(), data)
