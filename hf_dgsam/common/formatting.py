"""Numbers and names as text, for tables in any format."""

import math
import re


def number(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.4g}"


def percent(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{100 * value:.1f}"


def markdown_text(text: object) -> str:
    """Text escaped for Markdown, table cells included."""
    plain = " ".join(str(text).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", plain)


def markdown_table(header: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if place < text_columns else "---:" for place in range(len(header))]
    lines = [list(map(markdown_text, header)), rule, *(list(map(markdown_text, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def latex_text(text: str) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    special |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    return "".join(special.get(letter, f"\\{letter}" if letter in "&%$#_{}" else letter) for letter in text)


def csv_cell(value: object) -> object:
    """The value, with a leading apostrophe if a spreadsheet would run it as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and not re.fullmatch(r"[-+]?[0-9.]+", str(value)) else value


def from_csv_cell(text: str) -> str:
    """The text that `csv_cell` was given."""
    return text[1:] if text and csv_cell(text[1:]) == text else text


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(max(0.0, seconds)), 60)
    counts = {"h": minutes // 60, "min": minutes % 60} if minutes >= 60 else {"min": minutes, "s": rest}
    return " ".join(f"{count} {unit}" for unit, count in counts.items() if count) or "0 s"
