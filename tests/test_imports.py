import ast

from tests.helpers import REPOSITORY

HEAVY = {"cv2", "timm", "sklearn", "scipy", "evaluate"}
LOADED_ON_FIRST_USE = {"pixel_operations"}


def imported_at_start(path):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            yield from (part for name in names for part in name.split("."))


def test_heavy_libraries_are_imported_on_first_use():
    paths = list((REPOSITORY / "hf_dgsam").rglob("*.py"))
    assert {path.stem for path in paths} >= LOADED_ON_FIRST_USE
    for path in paths:
        if path.stem not in LOADED_ON_FIRST_USE:
            assert not (HEAVY | LOADED_ON_FIRST_USE) & set(imported_at_start(path)), path
