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
from scipy import stats

from hf_dgsam.engine.evaluation.rescoring import from_tables, rescore
from hf_dgsam.fitting.result import render_fit_page
from hf_dgsam.fitting.summary import open_summary
from hf_dgsam.metrics.table import ACCURACY
from hf_dgsam.reports.page import EvaluationPage
from hf_dgsam.tasks import CLASSIFICATION
from hf_dgsam.tasks.outputs import Outputs
from tests.helpers import REPOSITORY, read_json
from tests.stand_ins import reviews

PHONE, PAPER, DESK = 390, 680, 1200
"""In pixels. A4 between its margins is a little wider than `PAPER`."""
ODD = "St. Mary's <img src=x onerror=alert(1)> $(id) Universitätsklinikum_Schleswig_Holstein_Campus_Lübeck"
SITES = ["Leeds", "York", ODD, "Bath", "Hull"]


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
    for width, media in ((PHONE, "screen"), (830, "screen"), (PAPER, "print")):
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
    flags = [
        "--label_column",
        "the finding",
        "--test_domain",
        "Hull",
        "--trainable",
        "none",
        "--probe_penalty",
        0.0001,
        "--use_cpu",
    ]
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

    def site_rows(own):
        return {
            site: [
                *(str(own["rows"][site]), percent(score), ends(own["domain_intervals"][site])),
                *(percent(own[key][site]) for key in ("domain_constants", "baseline_domains")),
            ]
            for site, score in own["domains"].items()
        }

    held_out, cheap = fit["held_out_estimate"], np.mean(list(estimate["baseline_domains"].values()))
    assert found.pop("The delivered model at held-out sites") == site_rows(held_out)
    assert found.pop("What to expect at a new site") == site_rows(estimate) | {
        "(mean), and a new site": [
            *("", percent(estimate["mean"]), ends(estimate["interval"]), percent(estimate["constant"]), percent(cheap))
        ]
    }
    for entry, cells in zip(fit["leaderboard"], (leaderboard := found.pop("Leaderboard")).values(), strict=True):
        assert cells[:-2] == list(map(percent, [entry["mean"], entry["worst"], *entry["domains"].values()]))
    assert list(leaderboard) == [e["name"] + " (chosen)" * (e["name"] == fit["chosen"]) for e in fit["leaderboard"]]
    assert leaderboard[f"{fit['chosen']} (chosen)"][0] == percent(estimate["mean"])
    assert (leaderboard["TF-IDF"][0], leaderboard["best constant answer"][0]) == (
        percent(cheap),
        percent(estimate["constant"]),
    )
    points, sets = found.pop("Operating point"), found.pop("Prediction sets for 90%")
    point = held_out["operating_points"]["Hull"]
    assert points == {"Hull": [f"{percent(v)} ({100 * a:.1f} to {100 * b:.1f})" for v, a, b in point.values()]}
    assert not found and all(sets[site][0] == percent(own["coverage"]) for site, own in estimate["sets"].items())
    assert sets["(mean of 4)"][0] == percent(pd.DataFrame(estimate["sets"]).loc["coverage"].mean())
    leads = page.locator(".lead").all_text_contents()
    expected = [
        fit["held_out"]["Hull"],
        *held_out["domain_intervals"]["Hull"],
        held_out["constant"],
        held_out["baseline_domains"]["Hull"],
    ]
    assert leads[0] == fit["verdict"] and re.findall(r"\d+\.\d%", leads[0]) == list(map(percent, expected))
    assert {"Probe", "TF-IDF", "Prediction set", "sensitivity"} <= set(page.locator("dt").all_inner_texts())
    suspects = pd.read_csv("model/suspect_labels.csv").head(8)
    assert page.locator("figure.text > div").all_text_contents() == suspects.text.tolist()

    card = (
        Path("model/README.md").read_text(encoding="utf-8").replace("\\", "").replace("&lt;", "<").replace("&gt;", ">")
    )
    said = [*leads, *page.locator("section > ul > li").all_text_contents()]
    assert len(said) > 6 and all(each in printed and each in card for each in said)
    commands = page.locator("ol pre").all_inner_texts()
    assert len(commands) > 2 and all(each in printed for each in commands) and os.getcwd() not in page.content()
    check_layout(show, "model/report.html")
    whole = "all => all.every(each => each.getClientRects().length == 1 && each.offsetHeight < 25)"
    assert show("model/report.html", PHONE).locator("ol pre span").evaluate_all(whole)

    reviews(["new"]).rename(columns={"label": "the finding"}).to_csv("new.csv", index=False)
    for command in commands:
        cli(*shlex.split(re.sub("LABELLED_ROWS|NEW_ROWS", "new.csv", command))[1:])
    assert read_json("model_2/fit.json")["held_out"] == fit["held_out"] and Path("model_adapted/adapt.json").exists()


def test_an_earlier_releases_fit_has_a_whole_page(show):
    fit = open_summary(REPOSITORY / "tests/released/bd72951/fit/fit.json")
    Path("old.html").write_text(render_fit_page("old", fit), "utf-8")
    assert percent(fit["held_out"]["photo"]) in show("old.html").locator("#answer-1 .lead").inner_text()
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
    assert list(found["Sites that it trained on, the worst first"]) == ["York"]
    areas = {site: scores[f"test_{site}_auroc"] for site in new}
    assert list(found["New sites, the worst first"])[:4] == [*sorted(new, key=areas.get), "(mean)"]
    assert found["New sites, the worst first"]["(mean)"][1] == f"{np.mean(list(areas.values())):.3f}"
    sensitivity, specificity = (np.mean([scores[f"test_{s}_{m}"] for s in new]) for m in ("sensitivity", "specificity"))
    mean, low, high, *figures = re.findall(r"\d+\.\d+%?", lead := page.locator(".lead").inner_text().replace(ODD, ""))
    assert lead.startswith("The model is better than the best constant answer.") and low < mean <= high
    assert [mean, *figures] == [
        *(f"{each:.3f}" for each in (np.mean(list(areas.values())), 0.5, min(areas.values()))),
        *map(percent, (sensitivity, 1 - specificity)),
    ]
    for site in new:
        own, section = rows[rows.domain == site], page.locator(".site", has=page.get_by_text(site, exact=True))
        count, area, interval, constant = found["New sites, the worst first"][site]
        low, high = map(float, interval.split(" to "))
        assert (count, area, constant) == (str(len(own)), f"{areas[site]:.3f}", "0.500") and low < areas[site] < high
        sides = own.label == "sick", own.label == "healthy", own.prediction == "sick"
        expected = [with_interval(right[own.index][side]) if side.any() else "n/a" for side in sides]
        assert found["Operating point at new sites"][site] == expected
        names = ["accuracy", "balanced_accuracy", "macro_f1", "auroc", "average_precision", "ece", "loss"]
        values = [scores[f"test_{site}_{name}"] for name in names]
        assert found["At new sites"][site] == [
            *map(percent, values[:3]),
            *(f"{e:.3f}" for e in values[3:6]),
            f"{values[6]:.4g}",
        ]
        counts = pd.crosstab(own.label, own.prediction).reindex(columns=["healthy", "sick"], fill_value=0)
        assert [int(each) for each in section.locator(".matrix td").all_text_contents()] == counts.stack().tolist()
        assert section.locator(".matrix th[scope=col]").all_text_contents() == ["healthy", "sick"]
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
    _, shown, _, constant = tables(page)["New sites, the worst first"]["Bath"]
    error = scores["test_Bath_mse"]
    spread = rows[rows.domain == "Bath"].label.var(ddof=0)
    assert error < 1e-4 and (float(shown), float(constant)) == pytest.approx((error, spread), rel=1e-3)
    root = math.sqrt(np.mean([scores[f"test_{site}_mse"] for site in SITES[2:]]))
    assert all(
        each in page.locator(".lead").inner_text() for each in (f"{root:.4g} in the unit of “dose”", "lower is better")
    )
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
    numbers = range(len(labels))
    page = EvaluationPage(
        scores, CLASSIFICATION, outputs, ACCURACY, None, lambda rows: [{"caption": ODD}] * len(rows), numbers, "", None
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
