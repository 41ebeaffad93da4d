from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hf_dgsam import DomainGroupedBatchSampler, load_domain_dataset
from hf_dgsam.modalities.pixels.transforms import ImagePipeline
from hf_dgsam.models.vision import ImageFormat
from tests.helpers import make_trainer, trained

NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
HALF = ImageFormat(32, (0.5,) * 3, (0.5,) * 3, center_crop=0.5)


def test_a_central_crop_moves_by_two_of_32_pixels_at_most_and_is_never_scaled():
    pipeline, image = ImagePipeline(HALF, flip=False, color=False), Image.fromarray(NOISE)
    assert np.array_equal(pipeline.resize(image), NOISE[16:48, 16:48])
    windows = {NOISE[top : top + 32, left : left + 32].tobytes() for top in range(14, 19) for left in range(14, 19)}
    assert {pipeline.augment(image, np.random.default_rng(seed)).tobytes() for seed in range(300)} == windows


@pytest.mark.parametrize("kind", ["vit", "resnet", "timm"])
@pytest.mark.parametrize("share", [0.5, 0.7])
def test_the_saved_processor_crops_as_the_trainer_does_and_further_training_keeps_it(kind, share, models, image_splits):
    trainer = trained(models[kind], image_splits["train"], center_crop=share, image_size=32, max_steps=1)
    trainer.save_model("saved")
    image = Image.fromarray(NOISE[:50])
    served = transformers.AutoImageProcessor.from_pretrained("saved")(image, return_tensors="pt")["pixel_values"][0]
    for each in (trainer, make_trainer("saved", image_splits["train"])):
        encoder = each.preparation.encoder
        ours = encoder.normalize(torch.tensor(encoder.resize(image)))
        assert encoder.format.center_crop == share and (ours - served).abs().max() < 0.04  # two levels


def test_a_stain_is_one_gain_and_one_offset_for_each_colour():
    pipeline = ImagePipeline(ImageFormat(64, (), ()), crop=False, flip=False, color=False, stain=True)
    mild, fits = 100 + NOISE // 4, []
    for seed in range(200):
        stained = pipeline.augment(Image.fromarray(mild), np.random.default_rng(seed))
        fits.append([np.polyfit(mild[..., colour].ravel(), stained[..., colour].ravel(), 1) for colour in range(3)])
    gains, offsets = np.moveaxis(np.array(fits), 2, 0)
    assert (gains.mean(), gains.std(), offsets.std() / 255) == pytest.approx((1, 0.1, 0.05), rel=0.1)
    assert abs(np.corrcoef(gains.T)[0, 1]) < 0.2


def test_sorting_by_length_saves_padding_and_still_deals_out_every_row():
    lengths = np.random.default_rng(0).integers(1, 100, 402)

    def by_length(rows):
        return rows[lengths[rows].argsort()]

    def blocks(**more):
        sampler = DomainGroupedBatchSampler(np.arange(402) % 2, 4, **more)
        return np.array(list(islice(sampler.batches_from(0), 51))).reshape(-1, 4)

    padding = [
        (lengths[each].max(axis=1) - lengths[each].mean(axis=1)).mean()
        for each in (blocks(), blocks(by_length=by_length))
    ]
    assert padding[1] < padding[0] / 4 and set(blocks(by_length=by_length).ravel()) == set(range(402))


def test_sorting_by_length_changes_no_probe_and_no_score(models, text_table):
    data, settings = load_domain_dataset(text_table), {"head_init": "probe", "trainable": "all", "keep_outputs": True}
    plain, ordered = (
        trained(
            models["text"], data, sort_by_length=each, max_steps=1, learning_rate=0, probe_penalty=1, **settings
        ).score(data)
        for each in (False, True)
    )
    for name, scores in plain.items():
        assert ordered[name] == pytest.approx(scores, abs=1e-4)
        np.testing.assert_allclose(ordered[name].details.outputs[0], scores.details.outputs[0], atol=1e-4)
