"""The crop, turns and flips that a fit chooses."""

import torch

from hf_dgsam.fitting.views import choose_view
from hf_dgsam.tasks import CLASSIFICATION


def view_of(draw):
    """For 600 noisy images, on which `draw` marks the class. The features are coarse pixels."""
    torch.manual_seed(0)
    labels, images = torch.arange(600) // 3 % 2, torch.randn(600, 1, 16, 16)
    for image, label in zip(images, labels, strict=True):
        draw(image[0], label)
    return choose_view(lambda view: view(images).flatten(1), labels.float(), CLASSIFICATION, 2, 4, crops=True)


def test_a_small_central_object_with_no_up_gets_a_closer_crop_and_turns():
    def draw(image, label):
        image += (
            2
            * torch.randn(())
            * (torch.arange(16) - 7.5)
            .abs()
            .gt(4)
            .float()
            .outer(torch.ones(16))
            .maximum(torch.ones(16).outer((torch.arange(16) - 7.5).abs().gt(4).float()))
        )
        image[7:9, 7:9] += 2.0 * label

    assert view_of(draw) == {"random_turns": True, "random_flip": True, "center_crop": 0.5}


def test_images_with_an_up_are_not_turned_and_labels_at_the_edge_are_not_cut_off():
    def draw(image, label):
        image[:4] += 2
        image[:2] += label
        image[-2:] += label

    assert view_of(draw) == {"random_turns": False, "random_flip": True}


def test_a_label_that_is_a_direction_forbids_flips_and_turns():
    def draw(image, label):
        image[:, 8 * label : 8 * label + 8] += 1

    chosen = view_of(draw)
    assert not chosen["random_turns"] and not chosen["random_flip"]
