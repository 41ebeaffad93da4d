"""Runs the manual's Python on stand-ins, and checks its commands, links and tables against the code."""

import re
import shlex
import shutil
import textwrap
from dataclasses import fields
from pathlib import Path
from statistics import fmean

import pytest
import torch
from pyarrow import feather

import hf_dgsam
from benchmarks.far_site import adapting, ingredients
from benchmarks.fits import designs
from benchmarks.fits.tables import estimate_table, read_results, table
from docs import hooks
from hf_dgsam.cli.arguments import parse
from hf_dgsam.common.field_groups import FIELD_GROUPS
from hf_dgsam.common.options import MethodOptions, RunOptions
from hf_dgsam.data.readers import tables
from hf_dgsam.fitting.result import render_fit_page
from hf_dgsam.fitting.summary import open_summary
from hf_dgsam.sweeps.jobs import read_sweep
from hf_dgsam.trainer.runs.recipe import check_fields
from tests.helpers import REPOSITORY, flat, read_json
from tests.stand_ins import reviews

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md")), REPOSITORY / "model_cards/README.md"]
PAGES += [
    REPOSITORY / "CONTRIBUTING.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted(REPOSITORY.glob("benchmarks/**/README.md")),
]


def manual_page(name):
    return (REPOSITORY / f"docs/{name}.md").read_text(encoding="utf-8")


def place_of(page):
    return page.relative_to(REPOSITORY).as_posix()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


RELEASED_PAGES = sorted((REPOSITORY / "tests/released").glob("*/manual/*.md"))
"""The examples of each released manual, which must keep working."""
WITH_PYTHON = [
    page for page in PAGES + RELEASED_PAGES if blocks(page, "python") and page.name != "new-site.md"
]  # it has its own test


@pytest.mark.parametrize("page", WITH_PYTHON, ids=place_of)
def test_python_snippets_run(page, models, image_folder, text_table, monkeypatch):
    shutil.copytree(image_folder, "pacs")
    Path("reviews.csv").write_text(text_table.read_text().replace(",toy\n", ",apparel\n"))
    files = sorted(Path("pacs").rglob("*.png"))
    sites = ["Leeds", "York", "Bath", "Hull"]
    rows = [f"{path},{path.parent.name},{sites[number // 15]},{number // 3}" for number, path in enumerate(files)]
    Path("scans.csv").write_text("\n".join(["file,diagnosis,hospital,patient", *rows]))
    pushed = []
    monkeypatch.setattr(hf_dgsam.DGTrainer, "push_to_hub", lambda trainer: pushed.append(trainer))
    stand_ins = {
        "google/vit-base-patch16-224": models["vit"],
        "timm/resnet18.a1_in1k": models["timm"],
        "distilbert/distilbert-base-uncased": models["text"],
        'time_limit="30m"': f'time_limit=600, models=[{models["vit"]!r}], trainable="none", probe_penalty=0.1',
        "max_steps=200": "max_steps=2",
        "rho=0.05, max_rows=128": "rho=0.05, max_rows=2, probes=2, lanczos_steps=2, ascent_steps=1",
    }
    namespace, updates, real_train = {"__name__": __name__}, [], hf_dgsam.DGTrainer.train

    def train(trainer, **options):
        if options:  # one of a fit's runs
            return real_train(trainer, **options)
        before = flat(trainer.model)
        updates.append(real_train(trainer).global_step)
        assert not torch.equal(flat(trainer.model), before)

    monkeypatch.setattr(hf_dgsam.DGTrainer, "train", train)
    for code in blocks(page, "python"):
        for real, stand_in in stand_ins.items():
            code = code.replace(real, stand_in)
        exec(code, namespace)
    source = "".join(blocks(page, "python"))
    assert len(updates) == source.count(".train()") and all(updates)
    assert updates or "\nassert " in source, "a page that trains nothing must check its own result"
    assert bool(pushed) == (page.name == "README.md")


@pytest.mark.parametrize("page", PAGES + RELEASED_PAGES, ids=place_of)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        if command := re.search(r"(?:^hf-dgsam|-m hf_dgsam) (.*)", line):
            arguments = parse(shlex.split(command[1], comments=True))
            check_fields(getattr(arguments, "fields", {}))
        for path in re.findall(r"(?:recipes|examples)/\S+", line):
            assert (REPOSITORY / path).exists(), path
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_the_sample_sweep_lists_its_jobs(image_folder, models):
    shutil.copytree(image_folder, "my_images")
    Path("my_sweep.yaml").write_text(blocks(REPOSITORY / "docs/methods.md", "yaml")[0])
    assert len(read_sweep(Path("my_sweep.yaml"), {}).jobs) == (1 + 3 + 2) * 4 * 4 * 3


def test_every_public_name_is_in_the_reference_with_an_example():
    page = manual_page("reference")
    for name in hf_dgsam.__all__:
        assert f"::: hf_dgsam.{name}\n" in page and re.search("Example:|Attributes:", getattr(hf_dgsam, name).__doc__)


def test_the_page_on_extending_includes_the_example_of_a_task_and_a_reader_that_works(monkeypatch):
    task, reader = blocks(REPOSITORY / "docs/extending.md", "py")
    assert task == '--8<-- "examples/counts.py:6"\n'
    names = {"feather": feather, "Sheet": tables.Sheet}
    exec(f"def read_sheet(path, *_):\n    suffix = path.suffix\n{textwrap.indent(reader, '    ')}", names)
    monkeypatch.setattr(tables, "read_sheet", names["read_sheet"])
    (rows := reviews("ab", 4)).to_feather("rows.feather")
    found = hf_dgsam.load_domain_dataset("rows.feather")
    assert found["text"] == rows.text.tolist() and found.features["domain"].names == ["a", "b"]


def test_every_field_is_documented():
    text, known = hooks.on_page_markdown(manual_page("reference")), (*fields(MethodOptions), *fields(RunOptions))
    assert sorted(name for group in FIELD_GROUPS.values() for name in group) == sorted({each.name for each in known})
    for each in known:
        assert f"| `{each.name}` |" in text and each.metadata["help"] in text, each.name
    assert "| `merge_names` | `true` |" in text and "| `rho` |  |" in text


def test_the_vit_table_follows_from_the_committed_results(cli):
    page = manual_page("results")
    lines = cli("report", REPOSITORY / "results/pacs_vit", "--format", "markdown").out.split("\n\n")[1].splitlines()[2:]
    assert len(lines) == 6
    for line in lines:
        cells = [cell.strip() for cell in re.sub(r"\\\[\d/\d\\\]", "", line).split("|")[1:-1]]
        assert f"| {' | '.join([*cells[:6], cells[-1]])}".strip() in page


def test_the_fits_tables_follow_from_the_committed_results():
    results = read_results(REPOSITORY / "results/fits")
    assert table(results) in manual_page("results") and estimate_table(results) in manual_page("results")
    assert table(read_results(REPOSITORY / "results/fits_slower")) in manual_page("results")
    assert designs.table(designs.RESULTS) in manual_page("results")


@pytest.mark.parametrize("release", ["bd72951", "cc39313"])
def test_a_released_fit_still_gives_a_report(release):
    stored = open_summary(REPOSITORY / "tests/released" / release / "fit/fit.json")
    page, (held_out,) = render_fit_page("model", stored), stored["held_out"].values()
    assert (
        stored["chosen"] in page
        and f"{100 * held_out:.1f}%" in page
        and f"{100 * stored['estimate']['mean']:.1f}%" in page
    )


def test_the_far_site_tables_follow_from_the_committed_results():
    found = adapting.read_results(adapting.RESULTS)
    assert ingredients.table(ingredients.read_results(ingredients.RESULTS)) in manual_page("results")
    assert adapting.gain_table(found) in manual_page("results")
    page = (REPOSITORY / "benchmarks/far_site/README.md").read_text(encoding="utf-8")
    assert adapting.skew_table(found) in page and adapting.label_table(found) in page


def held_out_sites(sweep):
    """Each site's scores and details."""
    results = [read_json(path) for path in sorted((REPOSITORY / "results/tasks" / sweep).glob("*/results.json"))]
    return {
        site: own | each["details"]["test"][site] for each in results for site, own in each["final"]["test"].items()
    }


def test_the_masks_table_follows_from_the_committed_results():
    sites = held_out_sites("nuclei")
    assert len(sites) == 4
    for site, own in sites.items():
        _, alarms, missed, found = own["label_counts"]["1"]
        cells = " | ".join(f"{each:.3f}" for each in (found / (found + alarms + missed), own["iou"], own["dice"]))
        assert f"| {site} | {own['rows']} | {cells} |" in manual_page("results")


@pytest.mark.parametrize(("sweep", "sites"), [("ewt", 5), ("fsdd", 6)])
def test_a_table_of_accuracies_follows_from_the_committed_results(sweep, sites):
    scores = {site: own["accuracy"] for site, own in held_out_sites(sweep).items()}
    assert len(scores) == sites
    for site, score in (*scores.items(), ("Mean", fmean(scores.values()))):
        assert f"| {site} | {100 * score:.1f} |" in manual_page("results")
