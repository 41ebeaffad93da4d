"""Figures without pyplot, so that no window opens and the user's backend stays as it is."""

from pathlib import Path

from matplotlib.figure import Figure

from ..errors import require


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def plot_text(text: str) -> str:
    """Text escaped for Matplotlib, which reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    formats = figure.canvas.get_supported_filetypes()
    require(path.suffix[1:].lower() in formats, f"Cannot draw to {path}. Give a name that ends in .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
