import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn import functional

from hf_dgsam.models import linear_probe
from hf_dgsam.models.linear_probe import Examples, LinearProbe
from hf_dgsam.tasks import CLASSIFICATION, REGRESSION


def problem(regression=False, rows=90):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5)) * [1, 10, 0.1, 3, 1] + 7
    y = (
        x @ rng.normal(size=5) + rng.normal(size=rows)
        if regression
        else ((x - 7) / x.std(0) + rng.normal(size=x.shape))[:, :3].argmax(1)
    )
    weights = rng.random(rows)
    return x, y, weights / weights.sum()


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("penalty", [1.0, 1e-3])
def test_the_fit_equals_scikit_learns(penalty, regression, has_bias, monkeypatch):
    monkeypatch.setattr(linear_probe, "CHUNK_ROWS", 32)
    x, y, weights = problem(regression)
    centred = x - has_bias * (weights @ x)
    standard = centred / np.sqrt(weights @ centred**2)
    theirs = (
        Ridge(penalty / 2, fit_intercept=has_bias)
        if regression
        else LogisticRegression(C=1 / penalty, fit_intercept=has_bias, tol=1e-10, max_iter=9999)
    )
    theirs.fit(standard, y, sample_weight=weights)
    task, examples = REGRESSION if regression else CLASSIFICATION, Examples(*map(torch.tensor, (x, y, weights)))
    probe = LinearProbe(
        examples, 1 if regression else 3, task.row_losses, has_classes=task.labels.are_classes, has_bias=has_bias
    )
    head = probe.fit(penalty)
    logits = torch.tensor(x) @ head.weight.T + head.bias
    expected = theirs.predict(standard) if regression else theirs.predict_proba(standard)
    np.testing.assert_allclose(logits[:, 0] if regression else logits.softmax(1), expected, atol=2e-4)


def test_the_penalty_is_the_one_with_the_lowest_validation_loss():
    x, y, weights = map(torch.tensor, problem())
    train, validation = (
        Examples(x[part], y[part], weights[part] / weights[part].sum()) for part in (slice(30), slice(30, None))
    )

    def loss(penalty):
        head = LinearProbe(train, 3, CLASSIFICATION.row_losses, has_classes=True, has_bias=True).fit(penalty)
        return validation.weights @ functional.cross_entropy(
            validation.features @ head.weight.T + head.bias, validation.labels, reduction="none"
        )

    chosen, _ = LinearProbe(train, 3, CLASSIFICATION.row_losses, has_classes=True, has_bias=True).fit_best(validation)
    assert chosen == min(linear_probe.PENALTIES, key=loss) and chosen not in linear_probe.PENALTIES[::9]


def test_a_constant_feature_and_a_class_without_rows_do_no_harm():
    x, y, weights = problem()
    x[:, 4] = 3.0
    head = LinearProbe(
        Examples(*map(torch.tensor, (x, y, weights))), 4, CLASSIFICATION.row_losses, has_classes=True, has_bias=True
    ).fit(0.01)
    assert (
        head.weight[:, 4].abs().max() < 1e-6
        and (torch.tensor(x) @ head.weight.T + head.bias).softmax(1)[:, 3].max() < 1e-3
    )
