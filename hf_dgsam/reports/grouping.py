"""Deciding which results may share a table, and which a row. Unlike runs are never averaged."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..common.options import MethodOptions, RunOptions, has_trait, values_with_trait
from ..common.settings import BOOKKEEPING, PROTOCOL
from ..errors import require
from .criterion import Criterion
from .selection import Candidate, Checkpoint
from .store import Result

PROTOCOL_DEFAULTS = values_with_trait(RunOptions(), PROTOCOL) | values_with_trait(MethodOptions(), PROTOCOL)


@dataclass
class Row:
    name: str
    settings: dict[str, Any]
    runs: list[Candidate] = field(default_factory=list)
    trained: str = ""
    finish: str = ""
    """What was done to the last weights, such as `swa`. It ends the row's name."""
    trials: int = 1
    unaveraged: int = 0
    serves_oracle: bool = True


@dataclass
class Group:
    protocol: dict[str, Any]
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
            settings = _fixed_settings(result)
            protocol = {"dataset": result["recipe"].get("dataset_name"), "data": result["data"]}
            if "base_weights" in result and "model_name_or_path" in settings:
                protocol["base_weights"] = result["base_weights"]
            protocol |= {
                key: value
                for key, default in PROTOCOL_DEFAULTS.items()
                if (value := settings.get(key, default)) is not None
            }
            by_protocol[json.dumps(protocol)].append(result)
    require(
        by_protocol, "None of these runs held a domain out, so there is nothing to report. Train with --test_domain."
    )
    return [_group(json.loads(protocol), members) for protocol, members in sorted(by_protocol.items())]


def _fixed_settings(result: Result) -> dict[str, Any]:
    flat = {"world_size": result["world_size"]}
    for key, value in result["recipe"].items():
        if not has_trait(key, BOOKKEEPING):
            flat |= (
                {f"{key}.{inner}": item for inner, item in value.items()} if isinstance(value, dict) else {key: value}
            )
    searched = {key.replace("method_kwargs.rho", "rho") for key in _sweep_place(result).get("searched", {})}
    # What a searched field decides is searched with it.
    searched |= {f"{key}_kwargs" for key in searched} | (
        {"per_domain_batch_size"} if "per_device_train_batch_size" in searched else set()
    )
    return {key: value for key, value in flat.items() if not {key, key.partition(".")[0]} & searched}


def _sweep_place(result: Result) -> dict[str, Any]:
    return result["recipe"].get("sweep_job") or {}


def _kept_best(result: Result) -> bool:
    return bool(result["recipe"].get("load_best_model_at_end"))


def _checkpoints_by_finish(result: Result) -> dict[str, list[Checkpoint]]:
    """With averaging, a run gives two rows if its live weights were scored."""
    recipe, history = result["recipe"], result["history"]
    live = {"": history} if any("test" in entry for entry in history) else {}
    if result["averaging"]:
        return live | {result["averaging"]["kind"]: [result["final"]]}
    if finishing := [
        key
        for key in ("interpolate", "calibrate", "choose_thresholds", "min_sensitivity")
        if recipe.get(key) is not None and recipe[key] is not False
    ]:
        return live | {" + ".join(finishing): [result["final"]]}
    return live or {"": [result["final"]]}


def _rule(recipe: Mapping[str, Any]) -> str:
    return recipe["head_init"] if recipe.get("trainable") == "none" else recipe["method"]


def _group(protocol: dict[str, Any], results: list[Result]) -> Group:
    rows: dict[tuple[str, str], Row] = {}
    seeds: set[int] = set()
    columns: set[tuple[str, ...]] = set()
    for result in results:
        place, seed, held_out = _sweep_place(result), result["recipe"]["seed"], tuple(result["recipe"]["test_domain"])
        seeds |= {seed, *place.get("seeds", [])}
        columns |= {(domain,) for domain in place["test_domains"]} if place else {held_out}
        settings = {key: value for key, value in _fixed_settings(result).items() if key not in PROTOCOL_DEFAULTS}
        trial = json.dumps(place.get("searched", {}), sort_keys=True)
        method = [place["name"]] if place else [_rule(result["recipe"]), result["recipe"].get("objective")]
        for finish, checkpoints in _checkpoints_by_finish(result).items():
            name = " + ".join(filter(None, [*method, finish]))
            own = settings | {
                "checkpoint": "best" if checkpoints is result["history"] or _kept_best(result) else "last"
            }
            row = rows.setdefault(
                (name, json.dumps(own, sort_keys=True)), Row(name, own, [], _parts_trained(result, checkpoints), finish)
            )
            stored_choice = _kept_best(result) and checkpoints == [result["final"]]
            lacks_other_rows = result["recipe"].get("held_out_rows") == "in" and "oracle" not in checkpoints[-1]
            row.serves_oracle &= not (stored_choice or lacks_other_rows)
            sources, criterion = tuple(result["rows"]["train"]), Criterion.of(result["recipe"])
            _add_run(
                row, Candidate(trial, seed, held_out, sources, checkpoints, result["seconds_per_update"], criterion)
            )
            row.trials = max(row.trials, place.get("trials", 1))
            row.unaveraged += (
                checkpoints == [result["final"]] and not (result["averaging"] or {"applied": True})["applied"]
            )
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


def _ended_early(result: Result) -> bool:
    curve = {entry["step"]: entry["validation"] for entry in result["history"]}
    return Criterion.of(result["recipe"]).is_still_improving(curve)


def _parts_trained(result: Result, checkpoints: list[Checkpoint]) -> str:
    recipe, averaging = result["recipe"], None if checkpoints is result["history"] else result["averaging"]
    return " + ".join(filter(None, (_rule(recipe), recipe.get("objective"), averaging and averaging["kind"])))


def _add_run(row: Row, run: Candidate) -> None:
    """The same run may have been made twice, with more held-out scores recorded the second time."""
    twin = next(
        (each for each in row.runs if (each.trial, each.seed, each.held_out) == (run.trial, run.seed, run.held_out)),
        None,
    )
    if twin is None:
        row.runs.append(run)
        return
    pairs = list(zip(twin.checkpoints, run.checkpoints, strict=False))
    require(
        len(twin.checkpoints) == len(run.checkpoints)
        and all(a[key] == b[key] for a, b in pairs for key in a.keys() & b.keys()),
        f"There are two different results for {row.name}, seed {run.seed}, "
        f"with {'+'.join(run.held_out)} held out. Report only one.",
    )
    row.runs[row.runs.index(twin)] = replace(twin, checkpoints=[a | b for a, b in pairs])


def _add_differences_to_names(rows: list[Row]) -> None:
    namesakes: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        namesakes[row.name].append(row)
    for same in namesakes.values():
        keys = sorted({key for row in same for key in row.settings})
        differing = [key for key in keys if any(row.settings.get(key) != same[0].settings.get(key) for row in same)]
        for row in same if differing else []:
            row.name += f" ({', '.join(f'{key}={row.settings.get(key)}' for key in differing)})"
