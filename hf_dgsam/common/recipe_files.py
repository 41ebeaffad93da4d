"""Recipes as YAML: reading them safely, and checking their values against the fields' types."""

import enum
import itertools
import json
import re
import types
import typing
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError, require, unknown
from .options import has_trait
from .settings import VERBATIM
from .text_files import read_text
from .types import Fields
from .version import SIGNATURE

MAX_BYTES, MAX_VALUES, MAX_NESTING, MAX_EXTENDED = 2**20, 100_000, 20, 100
TOO_DEEP = f"is nested beyond the limit of {MAX_NESTING} levels, or an alias stands inside its own anchor. Flatten it."
TOO_LONG = f"holds more than the limit of {MAX_VALUES:,} values, aliases written out. Shorten it."
TRUE, FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def _keep_as_text(node: yaml.Node) -> None:
    """Keep a scalar, or a list's items, as text, so that a domain called 1.10 does not become 1.1."""
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if isinstance(item, yaml.ScalarNode) and item.tag.endswith((":float", ":int", ":bool")):
            item.tag = "tag:yaml.org,2002:str"


class _Loader(yaml.SafeLoader):
    """YAML without its surprises: `3e-5` is a number, while `no`, `01` and `2024-01-01` are text."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen: set[str] = set()
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)  # which refuses it
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if key.value == "test_domains" or has_trait(str(key.value), VERBATIM):
                _keep_as_text(value)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?([0-9]*\.[0-9]+|[0-9]+\.)([eE][-+]?[0-9]+)?|[-+]?[0-9]+[eE][-+]?[0-9]+",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text either YAML or `_Loader` would read as something else."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?([0-9._]+([eE][-+]?[0-9]+)?|0o[0-7]+)$"), list("-+0123456789.")
)


def dump_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(text: str, origin: object) -> Any:
    try:
        for count, depth in enumerate(_depths(yaml.compose(text, _Loader))):
            require(depth <= MAX_NESTING, f"{origin} {TOO_DEEP}")
            require(count < MAX_VALUES, f"{origin} {TOO_LONG}")
        return yaml.load(text, Loader=_Loader)
    except UsageError:
        raise
    except RecursionError:
        raise UsageError(f"{origin} {TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three come from tags
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        raise UsageError(f"{where}: {getattr(error, 'problem', None) or error}. Correct the YAML.") from None


def _depths(node: yaml.Node | None, depth: int = 0) -> Iterator[int]:
    """Of every value, as it would be with each alias written out, but without building any."""
    yield depth
    if isinstance(node, yaml.CollectionNode):
        for child in itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _depths(child, depth + 1)


def read_mapping(path: Path) -> Fields:
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is above the limit of 1 MiB for a recipe or a sweep file.")
    content = parse_yaml(read_text(path), path)
    require(isinstance(content, dict), f"{path} must hold `field: value` lines.")
    return {str(key): value for key, value in content.items()}


def read_recipe(path: Path) -> Fields:
    return with_parents(_read_one_recipe(path), path)


def _read_one_recipe(path: Path) -> Fields:
    fields = read_mapping(path)
    return with_added_settings(fields) if read_text(path).startswith(f"# {SIGNATURE}") else fields


def with_added_settings(stored: Fields) -> Fields:
    """A run's own recipe names all that it resolved, so a setting that it lacks is as it was before the setting."""
    added: Fields = {"independent_rows": True}
    added |= {"normalize_by_domain": False} if stored.get("freeze_batchnorm") is False else {}
    if isinstance(options := stored.get("method_kwargs"), dict):
        stored = stored | {"method_kwargs": with_added_options(stored.get("method"), options)}
    return stored | {key: value for key, value in added.items() if key not in stored}


def with_added_options(method: object, stored: Fields) -> Fields:
    """A stored run's options of its step rule, with those that the rule has gained since."""
    return {"sampling": "paper"} | stored if method == "sdt" else stored


def with_parents(fields: Fields, path: Path) -> Fields:
    """`extends` names recipes, relative to this one, whose fields it starts from. Later ones win."""
    files_read = itertools.count(1)

    def resolve(fields: Fields, including: tuple[Path, ...]) -> Fields:
        merged: Fields = {}
        for name in convert("extends", fields.get("extends"), list[str] | None) or []:
            parent = including[-1].parent / name
            require(
                parent.resolve() not in map(Path.resolve, including), f"{parent} extends itself. Remove one `extends`."
            )
            require(next(files_read) <= MAX_EXTENDED, f"{path} extends more than the limit of {MAX_EXTENDED} files.")
            merged |= resolve(_read_one_recipe(parent), (*including, parent))
        return merged | {str(key): value for key, value in fields.items() if key != "extends"}

    return resolve(fields, (path,))


def convert_fields(values: Mapping[str, object], annotations: Mapping[str, object]) -> Fields:
    """Bring values from YAML, or text from the command line, to their fields' types."""
    for name in values:
        if name not in annotations:
            raise unknown("field", name, sorted(annotations))
    return {name: convert(name, value, annotations[name]) for name, value in values.items()}


def convert(name: str, value: object, annotation: object) -> Any:
    """A whole number stays one even where a float would do, since a sweep's digests tell 1 from 1.0."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    kinds = [typing.get_origin(each) or each for each in choices]
    if value is None or (value == "null" and types.NoneType in kinds):
        is_optional = types.NoneType in kinds or name == "max_grad_norm"
        require(is_optional, f"{name} needs a value. Give one, or leave the field out.")
        return None
    if isinstance(value, str) and dict in kinds and value.lstrip().startswith("{"):
        value = parse_yaml(value, name)
    refusal = f"{name} cannot take {value!r}. Give {_expected(kinds)}."
    if isinstance(value, dict | list):
        require(type(value) in kinds, refusal)
        return _checked_mapping(name, value) if isinstance(value, dict) else _checked_list(name, value, choices)
    require(isinstance(value, str | int | float) and "\0" not in str(value), refusal)
    text = str(value).strip().lower()
    if bool in kinds and text in (*TRUE, *FALSE):
        return text in TRUE
    if (int in kinds or float in kinds) and re.fullmatch(r"[-+.\de_]+", text):
        number = parse_yaml(text.replace("_", ""), name)
        require(not isinstance(number, int | float) or abs(number) < 1e300, f"{name} is too large.")
        if isinstance(number, int) or (isinstance(number, float) and float in kinds):
            return number
        if isinstance(number, float) and number.is_integer():
            return int(number)
    if any(isinstance(kind, type) and issubclass(kind, str | enum.Enum) for kind in kinds):
        return text if isinstance(value, bool) else str(value)
    require(list in kinds, refusal)
    return _checked_list(name, [value], choices)


def _checked_list(name: str, items: Sequence[object], annotations: Sequence[object]) -> list[object]:
    if list[int] in annotations:
        return [convert(name, item, int) for item in items]
    for item in items:
        require(isinstance(item, str | int | float), f"{name} must be a list of names, which {item!r} is not.")
    return [str(item) for item in items]


def _checked_mapping(name: str, value: Fields) -> Fields:
    try:
        json.dumps(value, sort_keys=True)
    except TypeError:
        raise UsageError(f"{name} must map names to plain values: numbers, text, lists or mappings.") from None
    return value


def _expected(kinds: list[Any]) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", dict: "a mapping", list: "a list"}
    return " or ".join(dict.fromkeys(words.get(kind, "text") for kind in kinds if kind is not types.NoneType))
