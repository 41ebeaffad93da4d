from argparse import Namespace

from ..serving.to_onnx import export_onnx
from .printing import quiet_libraries


def run(arguments: Namespace) -> None:
    quiet_libraries()
    files, difference = export_onnx(arguments.model_name_or_path, arguments.output)
    print(f"Wrote {', '.join(map(str, files))}.")
    print(f"In ONNX Runtime, its outputs for three batches are within {difference:.1g} of the model's.")
