"""A task of your own: predicting a count, such as of cells or of visits, by Poisson regression.

hf-dgsam train --task examples/counts.py --model_name_or_path MODEL --dataset_name counts.csv --output_dir runs/counts
"""

import numpy as np
from sklearn.metrics import mean_poisson_deviance
from torch.nn import functional

from hf_dgsam.errors import UsageError
from hf_dgsam.tasks import Metric, Role, Scale, Task


class Counts(Task):
    """The model's one output is the logarithm of the expected count."""

    name = "counts"
    metrics = (
        Metric("deviance", "The mean Poisson deviance.", lower_is_better=True, scale=Scale.POSITIVE, roles=Role.ALL),
        Metric("count_error", "The mean absolute error of the count.", lower_is_better=True, scale=Scale.POSITIVE),
    )

    def encode(self, raw, column, options):
        values, feature = super().encode(raw, column, options)  # as numbers
        for row in np.flatnonzero(values.to_numpy() < 0):
            raise UsageError(f"{raw.where(row)}: a count cannot be negative. Correct it, or remove the row.")
        return values, feature

    def loss(self, logits, labels):
        return functional.poisson_nll_loss(logits[:, 0], labels)

    def measure(self, logits, labels):
        expected, counts = np.exp(logits[:, 0]), labels[:, 0]
        return {"deviance": mean_poisson_deviance(counts, expected), "count_error": np.abs(expected - counts).mean()}

    def describe(self, logits, outputs):
        return {"prediction": logits.exp().item()}
