"""Run by each of two CPU ranks. Start-up is slow, so one launch makes all the checks."""

import gc
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close
from transformers import TrainerCallback

from hf_dgsam import load_domain_dataset
from hf_dgsam.engine.finiteness import Readback
from hf_dgsam.objectives import OBJECTIVES
from hf_dgsam.steps import STEP_RULES
from tests import reference, stand_ins
from tests.engine.evaluation import test_scores
from tests.helpers import Net, Trajectory, flat, make_trainer, trained, use_scaler, vector_data

DATA = vector_data([40, 40, 40])


def assert_ranks_agree(model):
    first, second = gather_object([model.state_dict()])
    assert_close(first, second, rtol=0, atol=0)


def ranks_may_pad_differently():
    """The first rank's blocks have one shape and can be joined, and the second's cannot."""

    def collate(rows):
        width = 4 + dist.get_rank() * int(rows[0]["x"][0] > 0.5)
        labels = torch.tensor([row["label"] for row in rows])
        return {"x": torch.tensor([[*row["x"], 0][:width] for row in rows]), "labels": labels}

    weights = []
    for joined in (True, False):
        model = Net()
        model.body.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :4],))
        own = {"method": "erm", "objective": "irm", "join_domains": joined, "trainer": {"data_collator": collate}}
        weights.append(flat(trained(model, DATA, **own).model))
        assert_ranks_agree(model)
    assert_close(*weights, rtol=0, atol=1e-11)


def equals_one_process():
    for name, options in reference.STATEFUL_CASES:
        trainer = trained(data=DATA, gradient_accumulation_steps=2, **reference.settings_of(name, options))
        expected = reference.with_state(name, DATA, accumulation=2, ranks=2, **options)
        assert_close(flat(trainer.model), expected, rtol=0, atol=1e-9)
        assert_ranks_agree(trainer.model)

    for method, joined in product(sorted(STEP_RULES.keys() - {"sdt", *dict(reference.STATEFUL_CASES)}), (False, True)):
        trainer = trained(data=DATA, method=method, join_domains=joined, gradient_accumulation_steps=2)
        assert trainer.args.world_size == dist.get_world_size() == 2
        expected = reference.descend(getattr(reference, method), DATA, accumulation=2, ranks=2)
        assert_close(flat(trainer.model), expected, rtol=0, atol=1e-11)
        assert_ranks_agree(trainer.model)

    # These two must equal one process that sees the global batch.
    sdt = trained(
        data=DATA,
        method="sdt",
        method_kwargs={"intervals": 1, "sampling": "paper"},
        averaging="none",
        gradient_accumulation_steps=2,
    )
    expected = reference.descend(reference.sdt, DATA, size=16, intervals=1, load_other_domains=True)
    assert_close(flat(sdt.model), expected, rtol=0, atol=1e-11)
    synced = trained(data=DATA, method_kwargs={"sync_perturbation": True}, gradient_accumulation_steps=2)
    assert_close(
        flat(synced.model), reference.descend(reference.dgsam, DATA, accumulation=2, size=8), rtol=0, atol=1e-11
    )

    late = trained(data=DATA, method_start=0.5, max_steps=4, gradient_accumulation_steps=2)
    expected = reference.descend(reference.late(reference.dgsam, 2, 4), DATA, 4, accumulation=2, ranks=2)
    assert_close(flat(late.model), expected, rtol=0, atol=1e-11)

    coral = trained(data=DATA, method="erm", objective="coral")
    assert_close(
        flat(coral.model),
        reference.descend(partial(reference.grad, reference.coral), DATA, ranks=2),
        rtol=0,
        atol=1e-11,
    )
    first, second = gather_object([next(iter(coral.setup.sampler))])
    assert not set(first) & set(second)


def normalizes_each_domain_by_itself():
    settings = {"per_domain_batch_size": 8, "method": "erm", "max_steps": 1}
    model, expected = trained(Net(batchnorm=True), DATA, **settings).model, Net(batchnorm=True)
    for rank in (0, 1):
        for x, y in next(reference.micro_batches(DATA, size=8, rank=rank, world_size=2)).values():
            (expected(x, y)["loss"] / 6).backward()
    assert_close(flat(model), torch.cat([(p - 0.1 * p.grad).flatten() for p in expected.parameters()]))
    assert_ranks_agree(model)


def resumes_exactly():
    cases = [{"method": name} for name in ("dgsam", "sam", "erm", "sdt", "gam", "gga_l", "genie", "lookbehind")]
    cases += [{"warm_start_steps": 3}, {"method": "gga", "method_kwargs": {"start": 1, "tries": 2, "radius": 0.05}}]
    cases += [{"method": "sam", "objective": name} for name in OBJECTIVES if name != "miro"] + [{"objective": "coral"}]
    cases += [{"method_start": 0.6, "rho": "auto"}, {"method_start": 0.2, "method": "sdt"}]
    for number, case in enumerate(cases):
        settings = case | {"output_dir": f"resume-{number}", "save_strategy": "steps", "save_steps": 2, "max_steps": 5}
        settings |= {"gradient_accumulation_steps": 2, "optim": "adamw_torch", "averaging": "swa"}
        unbroken = trained(Net(0.2, batchnorm=True), DATA, **settings).model
        dist.barrier()
        resumed = make_trainer(Net(0.2, batchnorm=True), DATA, **settings)
        resumed.train(f"resume-{number}/checkpoint-2")
        assert_close(resumed.model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
        assert_ranks_agree(resumed.model)


def reduces_once_per_update():
    class Counter(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.model_wrapped.register_comm_hook(
                None, lambda _, bucket: (overlapped.append(1), allreduce_hook(None, bucket))[1]
            )

    real, sizes = dist.all_reduce, []
    dist.all_reduce = lambda tensor, *args, **kwargs: (sizes.append(tensor.numel()), real(tensor, *args, **kwargs))[1]
    synced = {"method_kwargs": {"sync_perturbation": True}}
    cases = [({"method": name}, 1, 1) for name in ("dgsam", "sam", "erm", "sdt")] + [
        ({"method": "gam"}, 1, 0),
        (synced, 7, 1),
    ]
    for settings, reductions, of_them_overlapped in cases:
        overlapped = []
        trainer = make_trainer(data=DATA, trainer={"callbacks": [Counter()]}, gradient_accumulation_steps=2, **settings)
        sizes.clear()
        trainer.train()
        whole = [size for size in sizes if size >= len(flat(trainer.model))]
        assert (len(whole), len(overlapped)) == (3 * reductions, 3 * of_them_overlapped), (settings, sizes)
    dist.all_reduce = real


def an_overflow_on_one_rank_skips_on_both():
    for method, late in product(("dgsam", "gam", "sam"), (False, True)):
        Readback.can_lag = staticmethod(lambda device, late=late: late)
        path, calls = Trajectory(), []
        trainer = use_scaler(
            make_trainer(
                Net(dtype=torch.float32), DATA, {"callbacks": [path]}, method=method, fp16=True, join_domains=late
            )
        )

        def overflow_once(module, inputs, output, calls=calls):
            calls.append(1)
            return output * torch.inf if len(calls) == 1 and dist.get_rank() == 1 else None

        trainer.model.head.register_forward_hook(overflow_once)
        trainer.train()
        assert torch.equal(path.weights[1], path.weights[0]) and not torch.equal(path.weights[2], path.weights[1])
        assert_ranks_agree(trainer.model)


def a_bad_update_on_one_rank_stops_both_when_read_late():
    Readback.can_lag = staticmethod(lambda device: True)
    trainer = make_trainer(data=DATA, optim="adamw_torch_fused")
    trainer.model.head.register_forward_hook(lambda _, __, output: output * torch.inf if dist.get_rank() else None)
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.train()
    assert trainer.state.global_step == 1 and torch.equal(flat(trainer.model), flat(Net()))


def evaluates_uneven_domains():
    extra = {"compute_metrics": lambda prediction: {"rows": len(prediction.label_ids)}}
    metrics = make_trainer(trainer=extra, per_device_eval_batch_size=4).evaluate(vector_data([7, 11, 1]))
    torch.save(metrics, f"metrics-{dist.get_rank()}.pt")


def scores_as_scikit_learn_does():
    for task in test_scores.TASKS:
        test_scores.test_every_metric_equals_scikit_learns(task)
    model, data = test_scores.case("several labels")
    assert_ranks_agree(trained(model, data, {"eval_dataset": data}, calibrate=True, choose_thresholds=True).model)


def hosts_without_a_shared_disk_end_with_the_best_weights():
    path = Trajectory()
    best = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "steps",
        "save_steps": 1,
        "greater_is_better": True,
    }
    extra = {"eval_dataset": DATA, "callbacks": [path]}
    trainer = trained(
        data=DATA, trainer=extra, output_dir=f"host-{dist.get_rank()}", load_best_model_at_end=True, **best
    )
    assert trainer.state.best_global_step == 1 and torch.equal(flat(trainer.model), path.weights[1])


def probes_and_fine_tunes():
    from tests.trainer.test_fine_tuning import Blocks

    probed = trained(data=DATA, trainer={"eval_dataset": vector_data(seed=1)}, head_init="probe", trainable="none")
    torch.save(flat(probed.model), f"probe-{dist.get_rank()}.pt")
    settings = {"head_init": "probe", "trainable": "last:1", "objective": "miro", "rho": "auto", "interpolate": 0.5}
    settings |= {"output_dir": "tuned", "save_strategy": "steps", "save_steps": 2}
    unbroken = trained(Blocks(), DATA, **settings).model
    dist.barrier()
    (resumed := make_trainer(Blocks(), DATA, **settings)).train("tuned/checkpoint-2")
    assert torch.equal(flat(resumed.model), flat(unbroken))
    assert_ranks_agree(unbroken)


def refuses_on_every_rank():
    with pytest.raises(ValueError, match="earlier run"):
        trained(output_dir="resume-0")


def fails_on_one_rank():
    trainer = make_trainer()
    trainer.model.head.register_forward_hook(lambda *_: 1 / 0 if dist.get_rank() == 1 else None)
    trainer.train()


def detects_on_uneven_batches():
    """A detector's own loss would wait for the rank that has a batch fewer."""
    own = Path(f"wheat-{dist.get_rank()}")
    data = load_domain_dataset("global_wheat", data_dir=stand_ins.write_global_wheat(own))
    detector = stand_ins.save_detector("detector")  # which only the first rank writes
    dist.barrier()
    trainer = trained(detector, data, domains_per_step=2, per_device_eval_batch_size=2)
    assert_ranks_agree(trainer.model)
    rows = data.select(range(6))
    batches = (trainer.reader_for(rows).read_finished([row, row + 1]) for row in (0, 2, 4))
    expected = sum(trainer.model.eval()(**batch).loss.item() for batch in batches) / 3
    assert trainer.score(rows)["session_0"]["loss"] == pytest.approx(expected, rel=1e-5)


if __name__ == "__main__":
    gc.freeze()
    equals_one_process()
    ranks_may_pad_differently()
    normalizes_each_domain_by_itself()
    resumes_exactly()
    reduces_once_per_update()
    an_overflow_on_one_rank_skips_on_both()
    a_bad_update_on_one_rank_stops_both_when_read_late()
    evaluates_uneven_domains()
    scores_as_scikit_learn_does()
    hosts_without_a_shared_disk_end_with_the_best_weights()
    probes_and_fine_tunes()
    detects_on_uneven_batches()
    refuses_on_every_rank()
    Path(f"passed-{dist.get_rank()}").touch()
    dist.barrier()
    fails_on_one_rank()
