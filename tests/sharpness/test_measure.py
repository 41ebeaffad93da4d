import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import wasserstein_distance
from torch import nn

from hf_dgsam import measure_sharpness as measure
from hf_dgsam.data.batching.prepare import reader_for_scoring
from hf_dgsam.sharpness.landscape import Landscape
from hf_dgsam.sharpness.slices import loss_surfaces, perturbation_paths
from tests import reference
from tests.helpers import Net, flat, trained, vector_data

pytestmark = pytest.mark.slow

QUICK = {"probes": 2, "lanczos_steps": 3, "ascent_steps": 2, "progress": False}
MEASURES = ("zeroth_order", "hessian_trace", "top_eigenvalue")


def whole_domains(data):
    x, y, names = torch.tensor(data["x"][:]).double(), torch.tensor(data["label"][:]), np.array(data["domain"][:])
    return {name: (x[names == name], y[names == name]) for name in sorted(set(names))}


class Quadratic(nn.Module):
    def __init__(self, curvatures, start):
        super().__init__()
        self.curvatures, self.point = torch.tensor(curvatures).double(), nn.Parameter(torch.tensor(start).double())

    def forward(self, scale):
        return {"loss": scale.mean() * (self.curvatures * self.point**2).sum() / 2}


def test_a_small_network_agrees_with_its_exact_hessian():
    data = vector_data([12, 17])
    report, batches = (
        measure(Net(), data, probes=100, spectrum_probes=12, lanczos_steps=20, progress=False),
        whole_domains(data),
    )
    for estimate, part in [
        *((report.domains[name], {name: batches[name]}) for name in batches),
        (report.aggregated, batches),
    ]:
        exact = torch.linalg.eigvalsh(
            torch.autograd.functional.hessian(lambda theta, p=part: reference.pooled(theta, p), flat(Net()))
        )
        assert abs(estimate.hessian_trace - exact.sum()) < 3 * estimate.hessian_trace_error < 0.3 * exact.abs().sum()
        assert estimate.top_eigenvalue == pytest.approx(exact[-1].item(), rel=1e-4)
        assert wasserstein_distance(estimate.eigenvalues, exact, estimate.weights) < 0.03 * (exact[-1] - exact[0])
    assert report.aggregated.hessian_trace == pytest.approx(report.mean["hessian_trace"])
    assert all(getattr(report.aggregated, name) <= report.mean[name] for name in ("zeroth_order", "top_eigenvalue"))


@pytest.mark.parametrize(
    ("curvatures", "start", "rise"),
    [
        ([4.0, 1.0, 0.5], [0.0, 0.0, 0.0], 4 * 0.1**2 / 2),
        ([4.0, 1.0, 0.5], [2.0, 0.0, 0.0], 4 * (2.1**2 - 2**2) / 2),
        ([3.0, 3.0, 3.0], [3.0, 4.0, 0.0], 3 * (5.1**2 - 5**2) / 2),
        ([2.0, -9.0, 0.5], [0.0, 0.0, 0.0], 2 * 0.1**2 / 2),  # the largest eigenvalue is not the largest in size
        ([-1.0, -2.0, -3.0], [0.0, 0.0, 0.0], 0),
    ],
)
def test_quadratics_agree_with_the_closed_form(curvatures, start, rise):
    rows = [{"scale": 1.0, "domain": "one"}, {"scale": 3.0, "domain": "three"}]
    report = measure(Quadratic(curvatures, start), rows, rho=0.1, probes=2, progress=False)
    for each, scale in ((report.domains["one"], 1), (report.domains["three"], 3), (report.aggregated, 2)):
        assert each.zeroth_order == pytest.approx(scale * rise, rel=0.01)
        assert (each.top_eigenvalue, each.hessian_trace) == pytest.approx(
            (scale * max(curvatures), scale * sum(curvatures))
        )
    assert report.std["hessian_trace"] == pytest.approx(abs(sum(curvatures)))


def test_results_depend_on_the_seed_but_not_on_the_batch_size():
    def figures(**options):
        report = measure(Net(), vector_data(), max_rows=10, **QUICK, **options)
        return [getattr(each, name) for each in (*report.domains.values(), report.aggregated) for name in MEASURES]

    assert figures(batch_size=3) == pytest.approx(figures(batch_size=64), rel=1e-9)
    assert figures(seed=1) != pytest.approx(figures())


@pytest.mark.parametrize("failing_call", [None, 1, 9, 30])
def test_the_model_is_left_as_it_was(failing_call):
    model, calls = Net(0.5, batchnorm=True), []
    model(torch.randn(4, 4), torch.tensor([0, 1, 2, 0]))["loss"].backward()
    model.dropout.eval()
    state, gradients, random = (
        copy.deepcopy(model.state_dict()),
        [p.grad.clone() for p in model.parameters()],
        torch.get_rng_state(),
    )
    model.head.register_forward_hook(lambda *_: calls.append(1) or (1 / 0 if len(calls) == failing_call else None))
    if failing_call:
        with pytest.raises(ZeroDivisionError):
            measure(model, vector_data(), **QUICK)
    else:
        measure(model, vector_data(), **QUICK)
    torch.testing.assert_close(
        (model.state_dict(), [p.grad for p in model.parameters()]), (state, gradients), rtol=0, atol=0
    )
    assert (model.training, model.norm.training, model.dropout.training) == (True, True, False)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_model_trained_in_bf16_is_measured_in_float32():
    model, twin = trained(Net(dtype=torch.float32), bf16=True).model, Net(dtype=torch.float32)
    twin.load_state_dict(model.state_dict())
    assert measure(model, vector_data(), **QUICK).aggregated == measure(twin, vector_data(), **QUICK).aggregated


def test_clear_messages():
    class OnceOnly(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda context, gradient: gradient.clone()))

    model = Net()
    model.body.register_forward_hook(lambda _, __, output: OnceOnly.apply(output))
    with pytest.raises(ValueError, match="no second derivative"):
        measure(model, vector_data(), **QUICK)
    with pytest.raises(ValueError, match="'empty' has no rows"):
        measure(Net(), {"full": vector_data(), "empty": []}, **QUICK)
    with pytest.raises(FloatingPointError, match="'d1'"):
        measure(Net(), [row | {"x": [np.nan] * 4} if row["domain"] == "d1" else row for row in vector_data()], **QUICK)


def test_slices_equal_direct_computations():
    data, theta = vector_data([5, 6]), flat(Net())
    reader = reader_for_scoring(Net(), data, "domain", None, None)
    batches, landscape = whole_domains(data), Landscape(Net(), data, lambda _: reader, 512, 32, seed=0)
    moved = theta
    for batch in batches.values():
        moved = moved + 0.2 * reference.u(reference.grad(reference.loss, moved, batch))
    pooled = theta + 0.2 * reference.u(reference.erm(theta, batches))
    paths, base = perturbation_paths(landscape, 0.2), reference.loss(theta, batches["d0"])
    assert paths["domain-wise"]["d0"][2] == pytest.approx((reference.loss(moved, batches["d0"]) - base).item())
    assert paths["pooled"]["d0"][1] == pytest.approx((reference.loss(pooled, batches["d0"]) - base).item())
    surface = np.array(loss_surfaces(landscape, 3, 0.5)["rises"]["d1"])
    assert surface[1, 1] == 0 and len(np.unique(surface)) == 9


def test_the_command_compares_models_and_agrees_with_the_function(cli, models, image_splits, image_folder):
    trainers = {kind: trained(models[kind], image_splits["train"], image_size=24) for kind in ("vit", "resnet")}
    for kind, trainer in trainers.items():
        trainer.save_model(kind)
    flags = [
        "--probes",
        2,
        "--lanczos_steps",
        3,
        "--ascent_steps",
        2,
        "--surface_points",
        3,
        "--plots",
        "--output_dir",
        "out",
    ]
    out = cli(
        "sharpness",
        "--model_name_or_path",
        "A=vit",
        "resnet",
        "--dataset_name",
        image_folder,
        "--domains",
        "sketch",
        *flags,
    ).out
    assert out.count("(aggregated)") == 2
    stored = json.loads(Path("out/sharpness.json").read_text())["models"]
    for name, kind in (("A", "vit"), ("resnet", "resnet")):
        direct = measure(trainers[kind].model, image_splits["test"], **QUICK).domains["sketch"]
        assert stored[name]["domains"]["sketch"]["top_eigenvalue"] == pytest.approx(direct.top_eigenvalue, rel=0.02)
    assert all(Image.open(f"out/{plot}.png").width > 500 for plot in ("density", "surface", "perturbation"))
