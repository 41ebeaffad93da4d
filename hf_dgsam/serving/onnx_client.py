"""Predicts with the ONNX model beside this file: `python THIS_FILE image.jpg ...`, or with texts.

It needs numpy and onnxruntime, and Pillow for images or tokenizers for texts.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

MODEL = __file__.removesuffix("_client.py") + ".onnx"


class Client:
    def __init__(self, path: str | Path = MODEL) -> None:
        self._path, self._about = path, json.loads(Path(f"{path}.json").read_bytes())
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def _pixels(self, file: str | Path) -> np.ndarray:
        from PIL import Image, ImageOps

        steps, image = self._about["image_steps"], ImageOps.exif_transpose(Image.open(file))
        if image.mode.startswith(("I", "F")):
            raise ValueError(f"{file} has more than 8 bits. Stretch its range to 0 to 255 first.")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
        pixels = np.asarray(image.resize((steps["resize"],) * 2, Image.Resampling.BILINEAR))
        kept = slice(margin := (steps["resize"] - steps["center_crop"]) // 2, steps["resize"] - margin)
        pixels = pixels[kept, kept, :: -1 if steps["bgr"] else 1] / 255
        return np.asarray((pixels - steps["mean"]) / steps["std"]).transpose(2, 0, 1)

    def preprocess(self, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
        """From image files, texts, or pairs of texts."""
        if self._about["image_steps"]:
            found: dict[str, object] = {"pixel_values": list(map(self._pixels, inputs))}
        else:
            from tokenizers import Tokenizer

            encoded = Tokenizer.from_file(f"{self._path}.tokenizer.json").encode_batch(list(inputs))
            names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
            found = {name: [getattr(each, own) for each in encoded] for name, own in names.items()}
        wanted = (each.name for each in self._session.get_inputs())
        return {name: np.array(found[name], self._about["inputs"][name]["dtype"]) for name in wanted}

    def predict(self, inputs: Sequence[Any], coverage: float | None = None) -> list[dict[str, object]]:
        """As `hf-dgsam predict` does. `coverage` is one of the description's `cuts_by_coverage`."""
        cuts = {key: np.inf if cut is None else cut for key, cut in self._about["cuts_by_coverage"].items()}
        cut = None if coverage is None else cuts[str(coverage)]
        return [self._describe(row.astype(float), cut) for row in self._session.run(None, self.preprocess(inputs))[0]]

    def _describe(self, logits: np.ndarray, cut: float | None) -> dict[str, object]:
        if not self._about["classes"]:
            interval = {} if cut is None else {"lower": logits[0] - cut, "upper": logits[0] + cut}
            return {"prediction": logits[0]} | interval
        classes, has_one = np.array(self._about["classes"]), self._about["task"] == "classification"
        calibrated = logits - (self._about["logit_offsets"] or 0)  # the graph's own logits decide at 0.5
        surprise = np.logaddexp.reduce(calibrated) - calibrated if has_one else np.logaddexp(0, -calibrated)
        scores = {f"score_{name}": each for name, each in zip(classes, np.exp(-surprise).tolist(), strict=True)}
        answer = str(classes[logits.argmax()]) if has_one else "|".join(classes[logits > 0])
        found: dict[str, object] = {"prediction": answer, **scores}
        order = surprise.argsort(kind="stable")
        return found if cut is None else found | {"prediction_set": classes[order][surprise[order] <= cut].tolist()}


if __name__ == "__main__":
    for row in Client().predict(sys.argv[1:]):
        print(json.dumps(row))
