"""The linear example of the SDT paper: its Table 1 and Figure 2, through DGTrainer.

    python examples/sdt_linear.py [figure.png]

Feature 1 predicts the label in every domain, imperfectly. Feature d + 1 predicts it perfectly, but only in domain d.
"""

import sys
import tempfile

import torch
from matplotlib.figure import Figure
from transformers import PrinterCallback, TrainerCallback

from hf_dgsam import DGConfig, DGTrainer


def domain_rows(domain: int) -> list[dict]:
    nothing, shared = torch.zeros(4), torch.eye(4)[0]
    kinds = [(50, nothing, 0), (40, shared + torch.eye(4)[domain], 1), (3, shared, 1), (7, shared, 0)]
    return [{"x": x, "label": label, "domain": f"D{domain}"} for count, x, label in kinds for _ in range(count)]


class LogisticRegression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)
        torch.nn.init.zeros_(self.linear.weight)
        torch.nn.init.zeros_(self.linear.bias)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = torch.nn.functional.pad(self.linear(x), (1, 0))  # class 0 has the logit 0
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class GradientRecorder(TrainerCallback):
    def __init__(self) -> None:
        self.sizes: list[list[float]] = []

    def on_pre_optimizer_step(self, *_: object, model: LogisticRegression, **__: object) -> None:
        self.sizes.append(model.linear.weight.grad[0, :3].abs().tolist())


def train(method: str) -> tuple[float, float, list[list[float]]]:
    """Training accuracy, test accuracy, and the size of the gradient of w1, w2 and w3 on each update."""
    source, recorder = domain_rows(1) + domain_rows(2), GradientRecorder()
    with tempfile.TemporaryDirectory() as folder:
        args = DGConfig(
            folder,
            method=method,
            method_kwargs={"sampling": "paper", "intervals": 500} if method == "sdt" else None,
            averaging="none",
            per_domain_batch_size=100,  # all of a domain
            max_steps=2000,
            optim="sgd",
            learning_rate=0.1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = DGTrainer(LogisticRegression(), args, train_dataset=source, callbacks=[recorder])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        held_out = trainer.evaluate(domain_rows(3), metric_key_prefix="test")
        return trainer.evaluate(source)["eval_accuracy"], held_out["test_accuracy"], recorder.sizes


def main(path: str = "sdt_linear.png") -> dict[str, tuple[float, float]]:
    figure, table = Figure(figsize=(10, 3.5), layout="constrained"), {}
    for axis, method in zip(figure.subplots(1, 2, sharey=True), ("sdt", "erm"), strict=True):
        train_accuracy, test_accuracy, sizes = train(method)
        table[method] = (train_accuracy, test_accuracy)
        print(f"{method.upper()}: train {train_accuracy:.0%}, test {test_accuracy:.0%}")
        axis.plot(sizes, label=["w1 (invariant)", "w2 (spurious, D1)", "w3 (spurious, D2)"])
        axis.set(title=method.upper(), xlabel="update", ylabel="|gradient of the loss|")
        axis.legend()
    figure.savefig(path)
    return table


if __name__ == "__main__":
    main(*sys.argv[1:])
