"""AutoGluon MultiModal, with the backbones of the plain scripts. It runs in an environment of its own."""

from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor

from .problems import run_from_command_line

BACKBONES = {
    "image": {"model.timm_image.checkpoint_name": "resnet18.a1_in1k"},
    "text": {"model.hf_text.checkpoint_name": "intfloat/e5-small-v2"},
}


def predict(sources: pd.DataFrame, held_out: pd.DataFrame, seconds: float, folder: Path) -> pd.DataFrame:
    column = "image" if "image" in sources else "text"
    metric = "roc_auc" if column == "image" else "accuracy"
    predictor = MultiModalPredictor("label", presets="medium_quality", eval_metric=metric, path=str(folder / "model"))
    settings = BACKBONES[column] | {"env.num_workers": 0}
    predictor.fit(sources[[column, "label"]], time_limit=int(seconds), hyperparameters=settings)
    return predictor.predict_proba(held_out[[column]])


if __name__ == "__main__":
    run_from_command_line(predict)
