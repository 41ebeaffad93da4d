import pytest

from hf_dgsam.reports.selection import Criterion
from tests.helpers import trained, vector_data


@pytest.mark.parametrize(
    ("accuracies", "losses", "expected"),
    [
        ([0.5, 0.6, 0.7, 0.8], [1.0, 0.9, 0.8, 0.7], True),
        ([0.5, 1.0, 1.0, 1.0], [1.0, 0.3, 0.2, 0.1], False),
        ([0.5, 0.6, 0.7, 0.8], [1.0, 0.9, 0.8, 0.799], False),
        ([0.5, 0.9, 0.7, 0.8], [1.0, 0.9, 0.8, 0.7], False),
        ([0.5], [1.0], False),
    ],
)
def test_both_the_score_and_the_loss_must_have_gained(accuracies, losses, expected):
    curve = {10 * n: {"accuracy": a, "loss": b} for n, (a, b) in enumerate(zip(accuracies, losses, strict=True), 1)}
    assert Criterion().is_still_improving(curve) == expected


@pytest.mark.parametrize(("updates", "is_told"), [(4, True), (120, False)])
def test_only_a_short_run_gets_the_notice(updates, is_told, caplog):
    settings = {"eval_strategy": "steps", "eval_steps": updates // 2, "learning_rate": 0.3, "method": "erm"}
    trained(trainer={"eval_dataset": vector_data([40] * 3, seed=1)}, max_steps=updates, **settings)
    assert ("still improving" in caplog.text) == is_told
