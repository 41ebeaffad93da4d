import json
import re
import shlex
from pathlib import Path

import pytest

from benchmarks.shifts.plan import ARMS, COMMON
from hf_dgsam.common.recipe_files import dump_yaml, parse_yaml, read_mapping, read_recipe
from hf_dgsam.data.readers.benchmarks import BENCHMARKS
from hf_dgsam.sweeps.jobs import read_sweep
from hf_dgsam.trainer.runs.recipe import build_recipe, check_fields
from tests.helpers import REPOSITORY, read_json
from tests.stand_ins import write_images

FOLDER = REPOSITORY / "recipes"
FILES = [
    path
    for path in sorted(FOLDER.rglob("*.yaml"))
    if path.parent.name not in ("sweeps", "accelerate_configs", "fine_tuning", "wilds") and path.stem != "recommended"
]
RUNNABLE = [path for path in FILES if "output_dir" in read_mapping(path)]


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    for benchmark in BENCHMARKS.values():
        write_images(root / benchmark.folders[0], benchmark.domains, count=2)
    return root


@pytest.mark.parametrize("path", RUNNABLE, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_recipe_trains_on_a_stand_in(path, models, data_dir, cli):
    recipe = read_recipe(path)
    build_recipe(recipe)
    sdt = recipe["method"] == "sdt"
    small = [
        "--max_steps",
        5 if sdt else 2,
        "--per_domain_batch_size",
        2,
        "--dataloader_num_workers",
        0,
        "--data_dir",
        data_dir,
    ]
    small += ["--method_kwargs", "{intervals: 1}"] * sdt + ["--warm_start_steps", 1] * ("warm_start_steps" in recipe)
    cli("train", path, "--model_name_or_path", models["vit" if "vit" in path.stem else "timm"], *small)
    result = json.loads(Path(recipe["output_dir"], "results.json").read_text())
    assert result["recipe"]["method"] in path.stem.split("_") and list(result["final"]["test"]) == [
        recipe["test_domain"]
    ]


@pytest.mark.parametrize("arm", ["erm", "auto"])
def test_the_recommended_recipe_and_its_flags_for_dgsam_are_the_studys(arm, cli, models, image_folder):
    path = FOLDER / "recommended.yaml"
    flags = shlex.split(re.search("add: (.*)", path.read_text())[1]) if arm == "auto" else []
    flags += ["--model_name_or_path", models["vit"], "--dataset_name", image_folder, "--output_dir", "run"]
    cli("train", path, *flags, "--max_steps", 8)
    used = read_mapping(Path("run/recipe.yaml"))
    studied = {key: value for key, value in (COMMON | ARMS[arm]).items() if "domains" not in key}
    for key, value in studied.items():
        assert value.items() <= used[key].items() if isinstance(value, dict) else used[key] == value, key
    assert len(read_json("run/results.json")["history"]) == 8


def ancestors(path):
    parents = read_mapping(path).get("extends", [])
    for parent in [parents] if isinstance(parents, str) else parents:
        yield (path.parent / parent).resolve()
        yield from ancestors(path.parent / parent)


def test_every_other_file_is_extended_by_a_recipe():
    assert len(RUNNABLE) == 26
    extended = {parent for path in RUNNABLE for parent in ancestors(path)}
    assert {path.resolve() for path in set(FILES) - set(RUNNABLE)} <= extended
    assert all(check_fields(read_recipe(path)) for path in FILES)


@pytest.mark.parametrize(("name", "methods"), [("pacs_cpu", 4), ("pacs_papers", 4), ("pacs_vit", 3)])
def test_the_shipped_sweeps_parse(name, methods, data_dir):
    jobs = read_sweep(FOLDER / "sweeps" / f"{name}.yaml", {"data_dir": str(data_dir)}).jobs
    assert len({(job.fields["method"], *job.fields["test_domain"]) for job in jobs}) == 4 * methods


def test_the_papers_settings():
    config = build_recipe(read_recipe(FOLDER / "terra_incognita" / "dgsam.yaml")).config
    assert (config.learning_rate, config.head_dropout, config.weight_decay, config.rho) == (1e-5, 0.2, 1e-6, 0.05)
    assert (config.coupled_weight_decay, config.max_grad_norm, config.lr_scheduler_type) == (True, 0, "constant")
    config = build_recipe(read_recipe(FOLDER / "domain_net" / "sdt.yaml")).config
    assert (config.max_steps, config.averaging_kwargs, config.learning_rate) == (25000, {"start": 10000}, 5e-5)


def test_yaml_has_no_surprises():
    text = (
        "learning_rate: 3e-5\neval_strategy: no\nbf16: yes\ntest_domain: [01, NO, 2024-01-01, 1.10]\nmax_steps: "
        "1_000\nrun_name: 1.10"
    )
    fields = check_fields(parse_yaml(text, "recipe"))
    domains = ["01", "NO", "2024-01-01", "1.10"]
    assert fields == {
        "learning_rate": 3e-5,
        "eval_strategy": "no",
        "bf16": True,
        "test_domain": domains,
        "max_steps": 1000,
        "run_name": "1.10",
    }
    names = {"test_domain": ["1e3", "true", "01", "a: b"], "rho": 1e-5}
    assert parse_yaml(dump_yaml(names), "recipe") == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metod: erm", "Did you mean 'method'"),
        ("rho: 0.1\nrho: 0.2", "line 2: 'rho' is set twice"),
        ("max_steps: many", "a whole number"),
        ("max_steps: 2.5", "a whole number"),
        ("bf16: maybe", "true or false"),
        ("rho: [0.1, 0.2]", "a number"),
        ("learning_rate:", "needs a value"),
        ("- a list", "field: value"),
        ("extends: recipe.yaml", "extends itself"),
        ("rho: !!python/object/apply:os.mkdir [executed]", "could not determine a constructor"),
    ],
)
def test_a_bad_recipe(text, message, cli):
    Path("recipe.yaml").write_text(text)
    assert message in cli("train", "recipe.yaml", status=2).err
    assert not Path("executed").exists()


@pytest.mark.parametrize("path", sorted((FOLDER / "fine_tuning").iterdir()), ids=lambda path: path.stem)
def test_the_fine_tuning_recipes_start_from_a_probe(path, image_folder, cli):
    from tests.trainer.test_fine_tuning import deep_vit

    deep_vit().save_pretrained("base")
    cli(
        "train",
        path,
        "--model_name_or_path",
        "base",
        "--dataset_name",
        image_folder,
        "--output_dir",
        "run",
        "--max_steps",
        2,
    )
    assert read_json("run/all_results.json")["eval_accuracy"] > 0.8
