"""Deciding which results may share a table, and which a row. Unlike runs are never averaged."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace

from ..common.options import MethodOptions, RunOptions, has_trait, values_with_trait
from ..common.settings import BOOKKEEPING, PROTOCOL
from ..common.types import Fields, Json
from ..errors import require
from .selection import Candidate, Criterion
from .store import Result

FINISHING = ("interpolate", "calibrate", "choose_thresholds", "min_sensitivity")
PROTOCOL_DEFAULTS = values_with_trait(RunOptions(), PROTOCOL) | values_with_trait(MethodOptions(), PROTOCOL)


@dataclass
class Row:
    name: str
    settings: Fields
    trained: str
    finish: str
    """What was done to the last weights, such as `swa`. It ends the row's name."""
    runs: list[Candidate] = field(default_factory=list)
    trials: int = 1
    unaveraged: int = 0
    serves_oracle: bool = True


@dataclass
class Group:
    protocol: Fields
    rows: list[Row]
    seeds: list[int]
    held_out: list[tuple[str, ...]]
    warnings: list[str]

    @property
    def columns(self) -> list[str]:
        return ["+".join(names) for names in self.held_out]


def group_results(results: list[Result]) -> list[Group]:
    by_protocol: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result["final"]["test"]:
            by_protocol[json.dumps(_protocol(result))].append(result)
    require(
        by_protocol, "None of these runs held a domain out, so there is nothing to report. Train with --test_domain."
    )
    return [_group(json.loads(protocol), members) for protocol, members in sorted(by_protocol.items())]


def _protocol(result: Result) -> Fields:
    settings = _fixed_settings(result)
    protocol = {"dataset": result["recipe"].get("dataset_name"), "data": result["data"]}
    if "base_weights" in result and "model_name_or_path" in settings:
        protocol["base_weights"] = result["base_weights"]
    values = PROTOCOL_DEFAULTS | settings
    return protocol | {key: values[key] for key in PROTOCOL_DEFAULTS if values[key] is not None}


def _fixed_settings(result: Result) -> Fields:
    flat = {"world_size": result["world_size"]}
    for key, value in result["recipe"].items():
        if not has_trait(key, BOOKKEEPING):
            flat |= {f"{key}.{inner}": value[inner] for inner in value} if isinstance(value, dict) else {key: value}
    searched = {key.replace("method_kwargs.rho", "rho") for key in _sweep_place(result).get("searched", {})}
    # What a searched field decides is searched with it.
    searched |= {f"{key}_kwargs" for key in searched}
    if "per_device_train_batch_size" in searched:
        searched.add("per_domain_batch_size")
    return {key: value for key, value in flat.items() if not {key, key.partition(".")[0]} & searched}


def _sweep_place(result: Result) -> Fields:
    return result["recipe"].get("sweep_job") or {}


def _checkpoints_by_finish(result: Result) -> dict[str, list[Json]]:
    """With averaging, a run gives two rows if its live weights were scored."""
    recipe, history = result["recipe"], result["history"]
    live = {"": history} if any("test" in entry for entry in history) else {}
    if result["averaging"]:
        return live | {result["averaging"]["kind"]: [result["final"]]}
    if finishing := [key for key in FINISHING if recipe.get(key) is not None and recipe[key] is not False]:
        return live | {" + ".join(finishing): [result["final"]]}
    return live or {"": [result["final"]]}


def _group(protocol: Fields, results: list[Result]) -> Group:
    rows: dict[tuple[str, str], Row] = {}
    seeds: set[int] = set()
    columns: set[tuple[str, ...]] = set()
    for result in results:
        recipe, place = result["recipe"], _sweep_place(result)
        seeds |= {recipe["seed"], *place.get("seeds", [])}
        columns |= {(domain,) for domain in place["test_domains"]} if place else {tuple(recipe["test_domain"])}
        _add_to_rows(rows, result)
    ordered = [rows[key] for key in sorted(rows, key=lambda key: (key[0].partition(" ")[0].lower() != "erm", key))]
    _add_differences_to_names(ordered)
    doubted = sum(bool(result.get("warnings")) for result in results)
    warnings = [f"{doubted} of the {len(results)} runs have `warnings` in their results.json."] if doubted else []
    if short := sum(map(_ended_early, results)):
        warnings.append(
            f"{short} of the {len(results)} runs ended while source validation was still improving, "
            "which favours the methods that fit faster."
        )
    return Group(protocol, ordered, sorted(seeds), sorted(columns), warnings)


def _add_to_rows(rows: dict[tuple[str, str], Row], result: Result) -> None:
    """`rows` are by name and settings."""
    recipe, place, averaging = result["recipe"], _sweep_place(result), result["averaging"]
    settings = {key: value for key, value in _fixed_settings(result).items() if key not in PROTOCOL_DEFAULTS}
    method = [recipe["head_init" if recipe.get("trainable") == "none" else "method"], recipe.get("objective")]
    trial, kept_best = json.dumps(place.get("searched", {}), sort_keys=True), recipe.get("load_best_model_at_end")
    domains, criterion = (tuple(recipe["test_domain"]), tuple(result["rows"]["train"])), Criterion.of(recipe)
    for finish, checkpoints in _checkpoints_by_finish(result).items():
        is_live, is_final = checkpoints is result["history"], checkpoints == [result["final"]]
        name = " + ".join(filter(None, [place["name"], finish] if place else [*method, finish]))
        trained = " + ".join(filter(None, [*method, finish] if averaging else method))
        own = settings | {"checkpoint": "best" if is_live or kept_best else "last"}
        row = rows.setdefault((name, json.dumps(own, sort_keys=True)), Row(name, own, trained, finish))
        _add_run(row, Candidate(trial, recipe["seed"], *domains, checkpoints, result["seconds_per_update"], criterion))
        row.trials = max(row.trials, place.get("trials", 1))
        if (kept_best and is_final) or (recipe.get("held_out_rows") == "in" and "oracle" not in checkpoints[-1]):
            row.serves_oracle = False
        if is_final and averaging and not averaging["applied"]:
            row.unaveraged += 1


def _ended_early(result: Result) -> bool:
    curve = {entry["step"]: entry["validation"] for entry in result["history"]}
    return Criterion.of(result["recipe"]).is_still_improving(curve)


def _add_run(row: Row, run: Candidate) -> None:
    """The same run may have been made twice, with more held-out scores recorded the second time."""
    twins = [each for each in row.runs if (each.trial, each.seed, each.held_out) == (run.trial, run.seed, run.held_out)]
    if not twins:
        row.runs.append(run)
        return
    pairs = list(zip(twins[0].checkpoints, run.checkpoints, strict=False))
    require(
        len(twins[0].checkpoints) == len(run.checkpoints)
        and all(a[key] == b[key] for a, b in pairs for key in a.keys() & b.keys()),
        f"There are two different results for {row.name}, seed {run.seed}, "
        f"with {'+'.join(run.held_out)} held out. Report only one.",
    )
    row.runs[row.runs.index(twins[0])] = replace(twins[0], checkpoints=[a | b for a, b in pairs])


def _add_differences_to_names(rows: list[Row]) -> None:
    namesakes: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        namesakes[row.name].append(row)
    for same in namesakes.values():
        keys = sorted({key for row in same for key in row.settings})
        differing = [key for key in keys if any(row.settings.get(key) != same[0].settings.get(key) for row in same)]
        for row in same if differing else []:
            row.name += f" ({', '.join(f'{key}={row.settings.get(key)}' for key in differing)})"
