"""Writing a saved model as ONNX, with what is needed to serve it, and checking it in ONNX Runtime."""

import importlib.util
import io
import shutil
import tempfile
import warnings
from contextlib import redirect_stderr, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..common.files import write_json
from ..common.outputs import writing
from ..common.types import Json
from ..errors import UsageError, require
from ..modalities import IMAGES, modality_of_config
from ..modalities.image import rgb_format
from ..models.loading import is_ours, load_config
from ..models.thresholds import thresholds_in_bias
from ..reports.reference import COVERAGES
from .model import SavedModel
from .reading import load_for_model

FORMAT_VERSION = 1
BATCHES = ([1, 2], [3, 5, 8], [4])
"""The sizes of the made-up inputs. The first batch is traced, and an axis that differs in another is left free."""
OUTPUTS = ("logits", "pred_boxes")
TOLERANCE = 1e-3
"""As a share of the largest output, or of 1."""
PIXEL_TOLERANCE = 0.04
"""Two levels of 255, once normalised. Resizing libraries round differently."""
Tensors = dict[str, Tensor]


class _Graph(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs: list[Tensor]) -> Tensors:
        found = self.model(**dict(zip(self.names, inputs, strict=True)))
        return {name: found[name] for name in OUTPUTS if name in found}


def export_onnx(name: str, output: Path) -> tuple[list[Path], float]:
    """The files, and the largest difference from the model's own outputs. Unless that is small, nothing is written."""
    missing = [each for each in ("onnx", "onnxscript", "onnxruntime") if importlib.util.find_spec(each) is None]
    require(not missing, f"export needs {', '.join(missing)}. Run: pip install 'hf_dgsam[onnx]'")
    require(output.suffix == ".onnx", f"Cannot write {output}. Give a name that ends in .onnx.")
    companions = [output.name + suffix for suffix in (".json", ".tokenizer.json", ".data")] + [_client_of(output).name]
    with writing(output, companions, replaces=None) as staged, tempfile.TemporaryDirectory() as scratch:
        saved, batches, rows = _with_stand_ins(name, Path(scratch))
        graph = _Graph(saved.model.cpu().float(), list(batches[0])).eval()
        with thresholds_in_bias(saved.model) as offsets:
            _trace(graph, batches, staged)
            difference = _largest_difference(graph, batches, staged)
            _write_description(saved, batches, offsets, staged)
        if saved.task.is_built_in and saved.task.row_losses and bool(offsets) == bool(saved.outputs().thresholds):
            _write_client(batches[0], rows[: len(BATCHES[0])], staged)
        return sorted(output.with_name(each.name) for each in staged.parent.iterdir()), difference


def _client_of(graph: Path) -> Path:
    return graph.with_name(f"{graph.stem}_client.py")


def _write_client(expected: Tensors, rows: list[dict[str, str]], graph: Path) -> None:
    """If it gives the model the same inputs as `predict` does, which it cannot for recordings or arrays."""
    from . import onnx_client

    inputs = [tuple(row.values()) if len(row) > 1 else next(iter(row.values())) for row in rows]
    with suppress(Exception):  # tokenizers raises a bare one if there is no file
        found = onnx_client.Client(graph).preprocess(inputs)
        if all(np.allclose(own, expected[name].numpy(), atol=PIXEL_TOLERANCE) for name, own in found.items()):
            shutil.copyfile(onnx_client.__file__, _client_of(graph))


def _image_steps(saved: SavedModel, expected: Tensors) -> Json | None:
    """Of a model whose processor makes a bilinear resize to a square, and perhaps a central crop, as ours do."""
    if not (saved.modality is IMAGES and is_ours(saved.model.config) and list(expected) == ["pixel_values"]):
        return None
    images = rgb_format(saved.model, saved.processor, None)
    sizes = {"resize": images.uncropped_size, "center_crop": images.size}
    return sizes | {"bgr": images.bgr, "mean": images.mean, "std": images.std}


def _with_stand_ins(name: str, folder: Path) -> tuple[SavedModel, list[Tensors], list[dict[str, str]]]:
    config, rng, sizes = load_config(name), np.random.default_rng(0), np.concatenate(BATCHES).tolist()
    rows = [modality_of_config(config).stand_in(config, folder / str(size), size, rng) for size in sizes]
    dataset = load_for_model(name, pd.DataFrame(rows), {}, needs_labels=False)
    saved = SavedModel.load(name, dataset)
    read = (saved.reader_for(dataset).read_finished(list(map(sizes.index, batch))) for batch in BATCHES)
    return saved, [{key: value for key, value in each.items() if isinstance(value, Tensor)} for each in read], rows


def _free_axes(batches: list[Tensors], name: str) -> dict[int, str]:
    sizes = np.array([each[name].shape for each in batches])
    names = {2: ["length"], 3: ["height", "width"]}.get(sizes.shape[1], ["channels", "height", "width"])
    return {axis: ["batch", *names][axis] for axis in np.flatnonzero(np.ptp(sizes, axis=0)).tolist()}


def _trace(graph: _Graph, batches: list[Tensors], path: Path) -> None:
    example = [each.contiguous() for each in batches[0].values()]
    with torch.no_grad():
        outputs = list(graph(example))
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program: Any = torch.onnx.export(
                graph,
                (example,),
                input_names=graph.names,
                output_names=outputs,
                dynamic_shapes=([_free_axes(batches, name) for name in graph.names],),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UsageError(f"PyTorch cannot write this model as ONNX: {cause} Serve it with Predictor.") from error
    for node in (*program.model.graph.all_nodes(), *chain.from_iterable(program.model.functions.values())):
        node.metadata_props.clear()  # its stack trace names the user's folders
    program.save(path)


@torch.no_grad()
def _largest_difference(graph: _Graph, batches: list[Tensors], path: Path) -> float:
    import onnxruntime

    largest = 0.0
    for inputs in batches:
        expected = graph(list(inputs.values()))
        try:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            found = session.run(list(expected), {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
        except Exception as error:  # its errors share no base class
            raise UsageError(f"ONNX Runtime cannot run the exported model: {error} Serve it with Predictor.") from error
        for own, right in zip(found, map(Tensor.numpy, expected.values()), strict=True):
            difference = float(np.abs(own - right).max()) if own.shape == right.shape else np.inf
            require(
                difference <= TOLERANCE * max(1, np.abs(right).max()),
                f"In ONNX Runtime the outputs differ from the model's by {difference:.3g}, so nothing was written. "
                "Serve it with Predictor.",
            )
            largest = max(largest, difference)
    return largest


def _write_description(saved: SavedModel, batches: list[Tensors], offsets: list[float] | None, graph: Path) -> None:
    outputs, reference = saved.outputs(), saved.reference
    cuts = [] if reference.why_no_sets() else reference.cuts
    inputs = {
        name: {
            "dtype": str(example.numpy().dtype),
            "shape": [_free_axes(batches, name).get(axis, size) for axis, size in enumerate(example.shape)],
        }
        for name, example in batches[0].items()
    }
    description: Json = {
        "format_version": FORMAT_VERSION,
        "task": saved.task.name,
        "inputs": inputs,
        "preprocessing": saved.modality.preprocessing(saved.model, saved.processor),
        "image_steps": _image_steps(saved, batches[0]),
        "classes": saved.classes if saved.task.labels.are_classes else None,
        "decision_thresholds": outputs.thresholds,
        "logit_offsets": offsets,
        "calibrated_on": reference.calibrated_on,
        "cuts_by_coverage": dict(zip(map(str, COVERAGES), cuts, strict=False)),
    }
    write_json(graph.with_name(f"{graph.name}.json"), description)
    if tokenizer := getattr(saved.processor, "backend_tokenizer", None):
        own = description["preprocessing"]
        tokenizer.enable_truncation(own["model_max_length"])
        tokenizer.enable_padding(direction=own["padding_side"], pad_id=own["pad_token_id"], pad_token=own["pad_token"])
        tokenizer.save(str(graph.with_name(f"{graph.name}.tokenizer.json")))
