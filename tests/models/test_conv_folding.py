import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from tests import stand_ins
from tests.helpers import trained


class Awkward(nn.Module):
    """One convolution that can be folded, one whose output is also used elsewhere, and one that runs twice."""

    def __init__(self, needs_default_layout=False):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))
        self.head, self.needs_default_layout = nn.Linear(3 * 16 * 16, 3), needs_default_layout

    def forward(self, pixel_values, labels):
        x = self.norms[0](self.convolutions[0](pixel_values)).relu()
        shared = self.convolutions[1](x)
        x = self.norms[1](shared) + 0.001 * shared
        x = self.norms[2](self.convolutions[2](x)) + 0.001 * self.convolutions[2](x)
        logits = self.head(x.view(len(x), -1) if self.needs_default_layout else x.flatten(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize(
    ("build", "frozen", "unfolded"),
    [
        (lambda: stand_ins.resnet(num_labels=3), True, None),
        (lambda: stand_ins.resnet(num_labels=3), False, 6),
        (Awkward, True, 2),
        (lambda: Awkward(needs_default_layout=True), True, 3),
    ],
)
def test_tuning_changes_neither_the_mathematics_nor_the_saved_model(build, frozen, unfolded, monkeypatch):
    images = torch.randn(12, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rows = [{"pixel_values": image, "labels": i % 3, "domain": i // 6} for i, image in enumerate(images)]
    real, calls, saved, counts = nn.functional.batch_norm, [], {}, {}
    monkeypatch.setattr(
        nn.functional, "batch_norm", lambda *args, **kwargs: (calls.append(1), real(*args, **kwargs))[1]
    )
    for tune in (True, False):
        torch.manual_seed(0)
        model = stand_ins.with_pretrained_statistics(build()).double()
        model.register_forward_pre_hook(lambda *_: calls.clear())
        trained(model, rows, tune_model=tune, freeze_batchnorm=frozen, learning_rate=0.01).save_model(f"tuned-{tune}")
        saved[tune], counts[tune] = load_file(f"tuned-{tune}/model.safetensors"), len(calls)
        assert not any("forward" in vars(module) for module in model.modules())
        assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert_close(saved[True], saved[False], rtol=0, atol=1e-10)
    assert counts[True] < counts[False] if unfolded is None else counts[True] == unfolded
