"""Both pages in Chromium: at a phone's width, in print, and number by number against the result files."""

import math
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

from hf_dgsam.evaluation.rescoring import from_tables, rescore
from hf_dgsam.metrics.table import ACCURACY
from hf_dgsam.results.fit_page import render_fit_page
from hf_dgsam.results.page import EvaluationPage
from hf_dgsam.tasks import CLASSIFICATION
from hf_dgsam.tasks.outputs import Outputs
from tests.helpers import REPOSITORY, read_json
from tests.stand_ins import reviews

PHONE, PAPER, DESK = 390, 680, 1200
"""In pixels. A4 between its margins is a little wider than `PAPER`."""
ODD = "St. Mary's <img src=x onerror=alert(1)> $(id) Universitätsklinikum_Schleswig_Holstein_Campus_Lübeck"
SITES = ["Leeds", "York", ODD, "Bath", "Hull"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("HF_DGSAM_TEST_DATA") else pytest.skip)("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def go(path, width=DESK, media="screen"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        page.goto(Path(path).absolute().as_uri())
        return page

    yield go
    assert all(url.startswith("data:") or url.endswith(".html") for url in requests)
    page.close()


def tables(page):
    """By caption, each row's cells under its name."""
    found = page.evaluate(
        """() => [...document.querySelectorAll("table:not(.matrix)")].map(table => [table.caption.textContent,
        [...table.tBodies[0].rows].map(row => [...row.querySelectorAll("th, [data-label]")].map(c => c.textContent))
        ])"""
    )
    return {caption: {name: cells for name, *cells in rows} for caption, rows in reversed(found)}


def percent(value):
    return f"{100 * value:.1f}%"


def with_interval(hits):
    low, high = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return f"{percent(hits.mean())} ({100 * low:.1f} to {100 * high:.1f})"


def check_layout(show, path):
    for width, media in ((PHONE, "screen"), (700, "screen"), (PAPER, "print")):
        page = show(path, width, media)
        if media == "screen":
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        faults = page.evaluate(
            """() => [...document.querySelectorAll("tbody th, td:not(.span), figure, h2, .lead")].filter(each => {
                const box = each.getBoundingClientRect(), isEmpty = !each.textContent;
                return !isEmpty && (!each.checkVisibility() || !box.width || box.left < 0 || box.right > innerWidth
                    || each.scrollWidth > each.clientWidth + 1);
            }).map(each => each.outerHTML.slice(0, 99))"""
        )
        assert not faults[:3] and page.evaluate("document.documentElement.scrollWidth") <= width, (width, media)
    page = show(path, PHONE)
    assert not page.locator("script, [onerror]").count()
    name = page.locator(".cards thead th").nth(1).text_content()
    cell = page.locator(".cards td").first  # without the header, each value has its column's name
    assert cell.evaluate("each => getComputedStyle(each, '::before').content") == f'"{name}"'
    for link in page.locator("a").all()[-3:]:
        page.evaluate("scrollTo(0, 0)")
        link.click()
        heading = page.locator("section:target > h2, .site:has(:target) > summary")
        assert heading.is_visible() and 0 <= heading.bounding_box()["y"] < 800 and page.locator(":target").is_visible()


def test_a_fits_page_answers_four_questions_with_the_figures_of_fit_json(show, cli, models):
    reviews(SITES, 100, noise=0.05).rename(columns={"label": "the finding"}).to_csv("my scans.csv", index=False)
    Path("ladder.yaml").write_text("probes: {probe: {probe_penalty: 0.0001}, weak probe: {probe_penalty: 10}}")
    flags = ["--label_column", "the finding", "--test_domain", "Hull", "--ladder", "ladder.yaml", "--use_cpu"]
    shutil.copytree(models["text"], "base")
    printed = cli("fit", "my scans.csv", "--output_dir", "model", "--models", "base", *flags).out
    fit, page = read_json("model/fit.json"), show("model/report.html")
    estimate, found = fit["estimate"], tables(page)
    assert [each.split()[0] for each in page.locator("h2").all_inner_texts()] == [
        "How",
        "Which",
        "Where",
        "What",
        "Words",
    ]

    def ends(interval):
        return " to ".join(map(percent, interval))

    assert found.pop("What to expect at a new site") == {
        **{
            site: [str(estimate["rows"][site]), percent(score), ends(estimate["domain_intervals"][site])]
            for site, score in estimate["domains"].items()
        },
        "(mean), and a new site": ["", percent(estimate["mean"]), ends(estimate["interval"])],
        "(best constant answer)": ["", percent(estimate["constant"]), ""],
    }
    for entry, cells in zip(fit["leaderboard"], (leaderboard := found.pop("Leaderboard")).values(), strict=True):
        assert cells[:-2] == list(map(percent, [entry["mean"], entry["worst"], *entry["domains"].values()]))
        assert cells[-2:] == [f"{round(entry['seconds'])} s", f"{entry['rows_per_second']:,.0f}"]
    assert leaderboard[f"{fit['chosen']} (chosen)"][0] == percent(estimate["mean"])
    points, sets = found.pop("Operating point"), found.pop("Prediction sets for 90%")
    for site, point in estimate["operating_points"].items():
        assert points[site] == [f"{percent(v)} ({100 * a:.1f} to {100 * b:.1f})" for v, a, b in point.values()]
        assert sets[site] == [percent(estimate["sets"][site]["coverage"]), f"{estimate['sets'][site]['size']:.4g}"]
    means = pd.DataFrame(estimate["operating_points"]).map(lambda each: each[0]).mean(axis=1)
    assert points["(mean)"] == list(map(percent, means)) and not found
    assert sets["(mean of 4)"][0] == percent(pd.DataFrame(estimate["sets"]).loc["coverage"].mean())
    leads, scores = page.locator(".lead").all_text_contents(), estimate["domains"].values()
    expected = [fit["held_out"]["Hull"], *map(estimate.get, ("mean", "worst", "constant")), *estimate["interval"]]
    expected += [min(scores), max(scores), means["sensitivity"]]
    assert re.findall(r"\d+\.\d%", " ".join(leads)) == list(map(percent, expected))
    assert {"Probe", "Nested", "Prediction set", "sensitivity"} <= set(page.locator("dt").all_inner_texts())

    card = (
        Path("model/README.md").read_text(encoding="utf-8").replace("\\", "").replace("&lt;", "<").replace("&gt;", ">")
    )
    said = [*leads, *page.locator("section > ul > li").all_text_contents()]
    assert len(said) > 8 and all(each in printed and each in card for each in said)
    commands = page.locator("ol pre").all_inner_texts()
    assert len(commands) > 2 and all(each in printed for each in commands) and os.getcwd() not in page.content()
    check_layout(show, "model/report.html")

    reviews(["new"]).rename(columns={"label": "the finding"}).to_csv("new.csv", index=False)
    for command in commands:
        cli(*shlex.split(re.sub("LABELLED_ROWS|NEW_ROWS", "new.csv", command))[1:])
    assert read_json("model_2/fit.json")["held_out"] == fit["held_out"] and Path("model_adapted/adapt.json").exists()


def test_a_choice_below_the_top_row_has_its_reason(show):
    fit = read_json(REPOSITORY / "tests/released/bd72951/fit/fit.json")
    rival = fit["leaderboard"][0] | {"name": "a slower one"}
    Path("old.html").write_text(render_fit_page("old", fit | {"leaderboard": [rival, *fit["leaderboard"]]}), "utf-8")
    assert "lead by too little" in show("old.html").locator("#answer-2 .lead").inner_text()
    check_layout(show, "old.html")


@pytest.fixture
def evaluated(cli, models):
    """Trains on two of the sites, and gives the scores and the predictions for all but the first."""

    def run(frame, *flags):
        frame.to_csv("rows.csv", index=False)
        data, probe = ["--dataset_name", "rows.csv", *flags], ["--head_init", "probe", "--trainable", "none"]
        more = ["--output_dir", "run", "--probe_penalty", 1e-4, "--test_domain", *SITES[2:]]
        cli("train", "--model_name_or_path", models["text"], *data, *probe, *more)
        saved = ["--model_name_or_path", "run", *data, "--domains", *SITES[1:]]
        assert "trained on" in cli("evaluate", *saved, "--output", "scores.json", "--html", "page.html").out
        cli("predict", *saved, "--output", "p.jsonl")
        return read_json("scores.json"), pd.read_json("p.jsonl", lines=True, precise_float=True).set_index("row")

    return run


def test_an_evaluations_page_keeps_trained_sites_apart_and_leads_to_the_rows(show, evaluated):
    frame = reviews(SITES, 120, noise=0.05).drop_duplicates("text")
    scores, rows = evaluated(frame[(frame.label == "healthy") | (frame.index % 4 == 0)])
    page, new = show("page.html"), SITES[2:]
    found, right = tables(page), rows.prediction == rows.label
    assert list(found["Sites that it trained on, the worst first"]) == ["York", "(best constant answer)"]
    areas = {site: scores[f"test_{site}_auroc"] for site in new}
    assert list(found["New sites, the worst first"])[:4] == [*sorted(new, key=areas.get), "(mean)"]
    assert found["New sites, the worst first"]["(mean)"][1] == f"{np.mean(list(areas.values())):.4g}"
    sensitivity, specificity = (np.mean([scores[f"test_{s}_{m}"] for s in new]) for m in ("sensitivity", "specificity"))
    assert re.findall(r"\d+\.\d+%?", page.locator(".lead").inner_text().replace(ODD, "")) == [
        *(f"{each:.4g}" for each in (np.mean(list(areas.values())), min(areas.values()), 0.5)),
        *map(percent, (sensitivity, 1 - specificity)),
    ]
    for site in new:
        own, section = rows[rows.domain == site], page.locator(".site", has=page.get_by_text(site, exact=True))
        count, area, interval = found["New sites, the worst first"][site]
        low, high = map(float, interval.split(" to "))
        assert (count, area) == (str(len(own)), f"{areas[site]:.4g}") and low < areas[site] < high
        sides = own.label == "sick", own.label == "healthy", own.prediction == "sick"
        expected = [with_interval(right[own.index][side]) if side.any() else "n/a" for side in sides]
        assert found["Operating point at new sites"][site] == expected
        names = ["accuracy", "balanced_accuracy", "macro_f1", "auroc", "average_precision", "ece", "loss"]
        values = [scores[f"test_{site}_{name}"] for name in names]
        assert found["At new sites"][site] == [*map(percent, values[:3]), *(f"{each:.4g}" for each in values[3:])]
        counts = pd.crosstab(own.label, own.prediction).reindex(columns=["healthy", "sick"], fill_value=0)
        assert [int(each or 0) for each in section.locator(".matrix td").all_text_contents()] == counts.stack().tolist()
        assert section.locator(".confusion").count() == (counts.to_numpy()[[0, 1], [1, 0]] > 0).sum()
        for confusion in section.locator(".confusion").all():
            true, predicted = confusion.locator("summary b").all_text_contents()
            wrong = own[(own.label == true) & (own.prediction == predicted)]
            assert f": {len(wrong)} row" in confusion.locator("summary").text_content()
            assert list(map(int, re.findall(r"\d+", confusion.locator("p").text_content()))) == wrong.index.tolist()
            for figure in confusion.locator("figure").all():
                row = wrong.loc[int(figure.get_attribute("data-row"))]
                assert row.text in figure.text_content() and f"({row.score:.0%})" in figure.text_content()
    assert "Confidence in the likeliest class" in page.locator(".plot").nth(1).text_content()
    check_layout(show, "page.html")


def test_small_errors_keep_their_digits_and_their_unit(show, evaluated):
    frame = reviews(SITES).assign(dose=lambda rows: 1e-3 * (1.1 + (rows.label == "sick"))).drop(columns="label")
    scores, rows = evaluated(frame, "--label_column", "dose")
    page = show("page.html")
    _, shown, _, root = tables(page)["New sites, the worst first"]["Bath"]
    error = scores["test_Bath_mse"]
    assert error < 1e-4 and (float(shown), float(root)) == pytest.approx((error, math.sqrt(error)), rel=1e-3)
    assert "in the unit of “dose”" in page.locator(".lead").inner_text()
    section, own = page.locator(".site", has=page.get_by_text("Bath", exact=True)), rows[rows.domain == "Bath"]
    dots = section.locator(".plot circle").evaluate_all("all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])")
    pairs = own[["label", "prediction"]].to_numpy()
    assert np.abs([0, 100] - np.array(dots)) == pytest.approx(100 * (pairs - pairs.min()) / np.ptp(pairs), abs=0.1)
    check_layout(show, "page.html")


def test_several_labels_are_missed_or_wrongly_given_and_none_vanishes(show, evaluated):
    frame = reviews(SITES).assign(label=lambda rows: rows.label + [f"|tag{n % 40}" for n in range(len(rows))])
    _, rows = evaluated(frame, "--task", "multi_label")
    section = show("page.html").locator(".site").first
    assert section.locator("tbody th").count() == 42 and section.locator(".mistakes figure").count() == 8
    for figure in section.locator(".mistakes figure").all():
        row = rows.loc[int(figure.get_attribute("data-row"))]
        true, given = set(row.label.split("|")), set(row.prediction.split("|")) - {""}
        facts = dict(each.rstrip(".").split(": ") for each in figure.locator("figcaption span").all_text_contents())
        expected = {"Missed": true - given, "Wrongly given": given - true, "Rightly given": true & given}
        assert {kind: set(names.split(", ")) for kind, names in facts.items()} == {
            k: v for k, v in expected.items() if v
        }
    check_layout(show, "page.html")


@pytest.mark.parametrize(("sites", "classes"), [(100, 10), (2, 300)])
def test_many_sites_or_classes(show, sites, classes):
    rng, outputs = np.random.default_rng(0), Outputs([f"{ODD[: 4 + n % 40]} {n}" for n in range(classes)])
    labels = np.arange(20 * classes)[:, None] % classes
    found = from_tables(rng.normal(size=(len(labels), classes)) + 3 * (labels == np.arange(classes)), labels)
    (values := rescore(CLASSIFICATION, found, outputs))["loss"] = 1.0
    scores = dict.fromkeys([f"site {n}" for n in range(sites)], values)
    page = EvaluationPage(
        scores, CLASSIFICATION, outputs, ACCURACY, None, lambda rows: [{"caption": ODD}] * len(rows), None, "", None
    )
    Path("page.html").write_text(page.render("Many"), "utf-8")
    shown = show("page.html")
    assert shown.locator(".site").count() == sites and shown.locator(".site[open]").count() == min(sites, 3)
    assert shown.locator(".site").first.locator("table:not(.matrix) tbody th").count() == classes
    assert Path("page.html").stat().st_size < 3e6 and shown.evaluate("document.body.scrollHeight") < 15_000
    check_layout(show, "page.html")


def test_classes_that_are_digits_head_their_own_columns(show, evaluated):
    evaluated(reviews(SITES).replace({"healthy": "0", "sick": "1"}))
    assert show("page.html").locator(".matrix").first.locator("th").all_text_contents() == ["", "0", "1", "0", "1"]
