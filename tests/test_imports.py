import ast

from tests.helpers import REPOSITORY

HEAVY = {"cv2", "timm", "sklearn", "scipy", "evaluate"}
LOADED_ON_FIRST_USE = {"pixel_operations", "task_metrics", "domain_scores", "demo"}


def imported_at_start(path):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            yield from (part for name in names for part in name.split("."))


def test_heavy_libraries_are_imported_on_first_use():
    for path in (REPOSITORY / "hf_dgsam").rglob("*.py"):
        if path.stem not in LOADED_ON_FIRST_USE:
            assert not (HEAVY | LOADED_ON_FIRST_USE) & set(imported_at_start(path)), path
