"""A hook for mkdocs: the reference's tables of fields are made from the fields themselves, so they cannot go stale."""

from dataclasses import Field, fields

from hf_dgsam.common.field_groups import FIELD_GROUPS
from hf_dgsam.common.options import MethodOptions, RunOptions

MARKER = "<!-- tables of fields -->"


def field_row(field: Field) -> str:
    default = str(field.default).lower() if isinstance(field.default, bool) else field.default
    meaning = field.metadata["help"].replace("|", r"\|")
    return f"| `{field.name}` | {'' if default is None else f'`{default}`'} | {meaning} |"


def field_tables() -> str:
    rows = {each.name: field_row(each) for kind in (RunOptions, MethodOptions) for each in fields(kind)}
    return "\n\n".join(
        "\n".join([f"### {title}", "", "| Field | Default | Meaning |", "|---|---|---|", *map(rows.__getitem__, names)])
        for title, names in FIELD_GROUPS.items()
    )


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace(MARKER, field_tables())
