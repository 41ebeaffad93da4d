"""The rows of a sweep file. A row trains what its name, its fields and the flags lead a reader to expect."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.names import find_name
from ..common.recipe_files import convert_fields, with_parents
from ..common.types import Fields
from ..errors import UsageError, require, require_known
from ..registry import REGISTRIES
from ..steps import STEP_RULES
from ..trainer.runs.recipe import check_fields, override
from .search import SET_PER_JOB, Search

logger = logging.getLogger(__name__)

SEARCH_TYPES = {"grid": dict | None, "random": dict | None, "trials": int | None, "first_trial_at_defaults": bool}
CONDITION = "domain_ratio"
NEGATIONS = ("no", "not", "without", "wo", "minus")


@dataclass(frozen=True)
class SweepRow:
    name: str
    fields: Fields
    search: Search


def read_rows(spec: Fields, path: Path, flags: Fields) -> list[SweepRow]:
    recipe = spec.get("recipe") or {}
    inline = recipe if isinstance(recipe, dict) else {"extends": recipe}
    if idle := [key for key in ("test_domain", "seed") if key in inline]:
        logger.warning("A sweep sets %s itself, from test_domains and seeds, so the recipe's has no effect.", idle[0])
    common, rows, before_flags = check_fields(with_parents(inline, path)), [], {}
    for name, own in _named_fields(spec.get("methods"), path).items():
        asked = {key: value for key, value in (spec | own).items() if key in SEARCH_TYPES}
        search = Search(name, **{key: value for key, value in convert_fields(asked, SEARCH_TYPES).items() if value})
        own = {key: value for key, value in own.items() if key not in SEARCH_TYPES}
        require(
            own.keys().isdisjoint(SET_PER_JOB),
            f"{name}: a sweep sets test_domain, seed and output_dir itself. Use test_domains and seeds.",
        )
        written = check_fields({key: value for key, value in own.items() if key != "extends"})
        for giver, given in {"a flag": flags, "the row": written}.items():
            if clashes := search.clashes_with(given):
                lost = f"{name}: {clashes[0]} is searched, so the value that {giver} gives it would be lost."
                raise UsageError(f"{lost} Drop one of the two.")
        fields = override(common, check_fields(with_parents(own, path)))
        fields = {key: value for key, value in fields.items() if key not in SET_PER_JOB}
        fields = {"method": "erm"} | fields if fields.get("trainable") == "none" else fields
        before_flags[name], fields = fields, override(fields, flags)
        require("method" in fields, f"{path}: {name} is no step rule, so it needs a `method` field that names one.")
        _require_true_name(name, fields)
        rows.append(SweepRow(name, fields, search))
    _require_still_distinct(rows, before_flags)
    return [each for row in rows for each in _under_each_condition(row)]


def _under_each_condition(row: SweepRow) -> list[SweepRow]:
    """A grid of `domain_ratio` gives a table for each value. It is no setting to choose the best of."""
    require(CONDITION not in row.search.random, f"{row.name}: {CONDITION} cannot be drawn. List its values in `grid`.")
    require(
        not row.fields.get("split_column"), f"{row.name}: a sweep holds domains out by itself. Leave split_column out."
    )
    if CONDITION not in (grid := row.search.grid):
        return [row]
    search = replace(row.search, grid={key: values for key, values in grid.items() if key != CONDITION})
    return [SweepRow(row.name, row.fields | check_fields({CONDITION: value}), search) for value in grid[CONDITION]]


def _named_fields(methods: Fields | list[str] | None, path: Path) -> dict[str, Fields]:
    rows: Fields = dict.fromkeys(methods) if isinstance(methods, list) else methods or {}
    require(
        rows and all(isinstance(own, dict | None) for own in rows.values()),
        f"{path} needs `methods`: a list of step rules, or a mapping from a name to recipe fields.",
    )
    named = {}
    for name, own in rows.items():
        rule = find_name(name, list(STEP_RULES))
        named[str(name)] = ({"method": rule or str(name)} if rule or not own else {}) | (own or {})
    return named


def _require_true_name(name: str, fields: Fields) -> None:
    require_known("method", fields["method"], STEP_RULES)
    rule = STEP_RULES[fields["method"]]
    trained = {
        "method": rule.name,
        "objective": fields.get("objective"),
        "averaging": fields.get("averaging") or rule.default_averaging,
    }
    trained = dict.fromkeys(trained) if fields.get("trainable") == "none" else trained
    mentions = list(_mentions(name))
    for kind, part in trained.items():
        named = [word for word, negated in mentions if word in REGISTRIES[kind] and not negated]
        require(
            (not named or part in named) and (part, True) not in mentions,
            f"The row {name!r} would train with {kind}={part or 'none'}, which is not what its name says. Set `{kind}` "
            "in that row, rename it, or drop the flag that changes it.",
        )


def _mentions(name: str) -> Iterator[tuple[str, bool]]:
    """The words of a name, each with whether it is negated. Two may spell one part, as in `Group DRO`."""
    words, place = re.findall(r"[a-z]+", name.lower().replace("w/o", "wo").replace("erm++", "ermpp")), 0
    while place < len(words):
        pair = "".join(words[place : place + 2])
        length = 2 if any(pair in registry for registry in REGISTRIES.values()) else 1
        yield "".join(words[place : place + length]), place > 0 and words[place - 1] in NEGATIONS
        place += length


def _require_still_distinct(rows: list[SweepRow], before_flags: Mapping[str, Fields]) -> None:
    first_with: dict[str, str] = {}
    for row in rows:
        twin = first_with.setdefault(repr((sorted(row.fields.items()), row.search.grid, row.search.random)), row.name)
        require(
            before_flags[twin] == before_flags[row.name],
            f"The flags would make the rows {twin!r} and {row.name!r} train the same. "
            "Drop the flag that they differ in.",
        )
