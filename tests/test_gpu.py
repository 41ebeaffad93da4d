import pytest
import torch
from torch.testing import assert_close
from transformers import TrainerCallback

from tests import reference
from tests.helpers import RULES_FOR_SHORT_RUNS, Net, flat, logged, make_trainer, same_state, trained, vector_data

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
ON_GPU = {"use_cpu": False}
DRAW_ON_THE_DEVICE = ("gga_l", "genie")  # so their noise is not that of the formulas


@pytest.mark.parametrize("method", [name for name in RULES_FOR_SHORT_RUNS if name not in ("sdt", *DRAW_ON_THE_DEVICE)])
def test_updates_equal_the_formulas(method):
    model = trained(method=method, **ON_GPU).model
    assert model.head.weight.is_cuda
    assert_close(flat(model), reference.at_defaults(method, vector_data()), rtol=0, atol=1e-10)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("settings", [{"method": "dgsam"}, {"method": "sdt"}, {"objective": "coral"}], ids=str)
def test_mixed_precision_follows_float32(precision, settings):
    common = {"max_grad_norm": 0.3, "logging_steps": 1, **settings, **ON_GPU}
    full = flat(trained(Net(dtype=torch.float32), **common).model)
    trainer = make_trainer(Net(dtype=torch.float32), **common, **{precision: True})
    if precision == "fp16":
        trainer.accelerator.scaler = torch.amp.GradScaler("cuda", init_scale=256.0)
    trainer.train()
    assert 0 < (flat(trainer.model) - full).norm() < 0.25 * (full - flat(Net(dtype=torch.float32))).norm()


def test_a_scale_that_overflows_backs_off():
    trainer = make_trainer(Net(dtype=torch.float32), fp16=True, max_steps=20, logging_steps=1, **ON_GPU)
    trainer.accelerator.scaler = torch.amp.GradScaler("cuda", init_scale=2.0**24)
    trainer.train()
    skipped = logged(trainer, "skipped_fraction")
    assert skipped[0] == 1 and 0 in skipped and flat(trainer.model).isfinite().all()


def test_swad_resumes_with_its_queue_on_the_cpu():
    settings = {"averaging": "swad", "eval_strategy": "steps", "eval_steps": 1, "max_steps": 8, "output_dir": "run"}
    settings |= {"save_strategy": "steps", "save_steps": 4, "trainer": {"eval_dataset": vector_data()}, **ON_GPU}
    first = trained(Net(0.2), **settings)
    assert not any(t.is_cuda for segment in first.method.averaging.state_dict()["queue"] for t in segment.tensors)
    (resumed := make_trainer(Net(0.2), **settings)).train("run/checkpoint-4")
    assert same_state(resumed.model, first.model)


def test_tuning_changes_no_update(models, image_splits):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        tuned, plain = (
            trained(models["resnet"], image_splits["train"], tune_model=on, **ON_GPU) for on in (True, False)
        )
    assert_close(flat(tuned.model), flat(plain.model), rtol=0, atol=1e-3)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("method", [name for name in RULES_FOR_SHORT_RUNS if name not in ("sdt", *DRAW_ON_THE_DEVICE)])
def test_replayed_updates_equal_the_formulas(method, compiled):
    torch.compiler.reset()
    model = trained(method=method, cuda_graphs=True, torch_compile=compiled, **ON_GPU).model
    assert_close(flat(model), reference.at_defaults(method, vector_data()), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True}, {"fp16": True}, {"method": "sdt"}, {"warm_start_steps": 1}], ids=str
)
@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_replayed_passes_follow_plain_ones(kind, settings, models, image_splits):
    start = flat(make_trainer(models[kind], image_splits["train"]).model)
    settings = settings | {"learning_rate": 0.01, "max_steps": 8, **ON_GPU}
    replayed, plain = (
        flat(trained(models[kind], image_splits["train"], cuda_graphs=on, **settings).model) for on in (True, False)
    )
    assert (replayed - plain).norm() < 0.1 * (plain - start).norm()


@pytest.mark.parametrize(
    "settings", [{"method": "dgsam"}, {"method": "erm"}, {"method": "sdt"}, {"cuda_graphs": True}], ids=str
)
def test_an_update_never_waits_for_the_device(settings, models, image_splits):
    class Strict(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if 2 <= state.global_step < 5 else "default")

    usual = {"optim": "adamw_torch_fused", "bf16": True, "max_grad_norm": 1.0, "averaging": "swa", "max_steps": 6}
    try:
        trainer = trained(
            models["vit"], image_splits["train"], {"callbacks": [Strict()]}, **usual, **settings, **ON_GPU
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.state.global_step == 6


def test_a_bad_update_that_is_read_late_changes_no_weight():
    rows = [row | {"x": [torch.nan] * 4} if row["domain"] == "d1" else row for row in vector_data()]
    trainer = make_trainer(data=rows, optim="adamw_torch_fused", **ON_GPU)
    with pytest.raises(FloatingPointError, match=r"step 1, on domain 'd1'\."):
        trainer.train()
    assert trainer.state.global_step == 1 and torch.equal(flat(trainer.model), flat(Net()))
