"""`serve`, on a real socket of this machine's loopback, and the inputs that it shares with `Predictor`."""

import base64
import io
import json
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pandas as pd
import pytest
import soundfile
import waitress
from PIL import Image

from hf_dgsam import Predictor, load_domain_dataset
from hf_dgsam.cli.main import main
from hf_dgsam.errors import UsageError
from hf_dgsam.serving.server import create_app
from tests import stand_ins
from tests.helpers import trained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory, image_folder):
    folder = tmp_path_factory.mktemp("photos")
    for number, path in enumerate(sorted(image_folder.glob("photo/*/[01].png"))):
        Image.open(path).save(folder / f"{number}.jpg")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def looker(models, image_folder, tmp_path_factory):
    """An image model with a central crop."""
    words = [
        "train",
        "--model_name_or_path",
        models["timm"],
        "--dataset_name",
        str(image_folder),
        "--center_crop",
        "0.5",
    ]
    folder = tmp_path_factory.mktemp("looker") / "model"
    assert not main(
        [*words, "--head_init", "probe", "--trainable", "none", "--probe_penalty", "0.1", "--output_dir", str(folder)]
    )
    return folder


@pytest.fixture
def serve(monkeypatch):
    """Runs the command in a thread, and gives its address."""
    servers, ready, create = [], threading.Event(), waitress.create_server

    def noted(*arguments, **options):
        servers.append(create(*arguments, **options))
        ready.set()
        return servers[-1]

    def start(model, *flags):
        words = ["serve", "--model_name_or_path", str(model), "--port", "0", *flags]
        threading.Thread(target=main, args=(words,), daemon=True).start()
        assert ready.wait(120) and servers[0].effective_host == "127.0.0.1"
        return f"http://127.0.0.1:{servers[0].effective_port}"

    monkeypatch.setattr(waitress, "create_server", noted)
    yield start
    for each in servers:
        each.trigger.pull_trigger(lambda own=each: waitress.wasyncore.close_all(own._map))


def post(address, body):
    request = Request(f"{address}/predict", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)


def test_twenty_requests_at_once_get_predicts_rows(serve, fitted, predict):
    texts = stand_ins.reviews(["new"], 40, seed=5)[["text"]]
    expected, address = predict(fitted, texts, "--coverage", 0.9)[0], serve(fitted, "--coverage", "0.9")
    with ThreadPoolExecutor(20) as pool:
        answers = pool.map(lambda row: post(address, {"inputs": texts.text[row : row + 2].tolist()}), range(0, 40, 2))
        found = pd.DataFrame([row for answer in answers for row in answer])
    pd.testing.assert_frame_equal(found, expected.assign(row=expected.row % 2), atol=1e-5)


def test_an_image_comes_as_an_upload_or_in_base64(looker, photos):
    client, expected = (
        create_app(str(looker), 2**20).test_client(),
        Predictor.from_pretrained(looker).predict(photos[0].parent),
    )
    uploaded = client.post("/predict", data={"file": [(io.BytesIO(e.read_bytes()), e.name) for e in photos]}).json
    pd.testing.assert_frame_equal(pd.DataFrame(uploaded), expected, atol=1e-5)
    encoded = base64.b64encode(photos[1].read_bytes()).decode()
    found = client.post("/predict", json={"inputs": [encoded, f"data:image/jpeg;base64,{encoded}"]}).json
    assert [each["score"] for each in found] == pytest.approx([expected.score[1]] * 2, abs=1e-5)
    assert client.get("/health").json["status"] == "ok"


def test_a_bad_request_gets_a_4xx_with_its_cause(looker, fitted, photos):
    images, texts = (create_app(str(each), 10_000).test_client() for each in (looker, fitted))
    cases = [
        (images, {"json": {"inputs": [str(photos[0])]}}, 400, "No path or address is read"),
        (images, {"json": {"inputs": [{"path": str(photos[0]), "bytes": None}]}}, 400, "No path or address is read"),
        (images, {"json": {"inputs": [photos[0].as_uri()]}}, 400, "No path or address is read"),
        (images, {"data": {"file": (io.BytesIO(b"no image"), "a.png")}}, 400, "input 0 is none: it is not an image"),
        (images, {"data": {"file": (io.BytesIO(bytes(20_000)), "a.png")}}, 413, "above the limit"),
        (images, {"data": {"file": (io.BytesIO(photos[0].read_bytes()), "a"), "coverage": "0.9"}}, 400, "calibrated"),
        (texts, {"data": "{", "content_type": "application/json"}, 400, "upload named file"),
        (texts, {"data": "[" * 5000, "content_type": "application/json"}, 400, "upload named file"),
        (texts, {"json": {"inputs": []}}, 400, "1 to 256"),
        (texts, {"json": {"inputs": ["a"] * 257}}, 400, "1 to 256"),
        (texts, {"json": {"inputs": ["a", 3]}}, 400, "input 1 is none"),
        (texts, {"json": {"inputs": ["\ud800"]}}, 400, "input 0 is none"),
        (texts, {"json": {"inputs": ["a"], "coverage": 2}}, 400, "coverage is a share"),
        (texts, {"json": {"inputs": ["a"]}, "headers": {"Host": "elsewhere.invalid"}}, 403, "only as localhost"),
    ]
    for client, request, status, cause in cases:
        response = client.post("/predict", **request)
        assert (response.status_code, cause in response.json["error"]) == (status, True), (cause, response.json)
    Path("t.csv").write_text("text\ngood\nbad\n")
    assert [each["text"] for each in texts.post("/predict", json={"inputs": "t.csv"}).json] == ["t.csv"]


def test_the_page_takes_a_typed_text(serve, fitted, browser):
    (page := browser.new_page(viewport={"width": 390, "height": 700})).goto(serve(fitted))
    page.get_by_label("Type a text").fill(text := "bad poor awful bad <b>")
    page.get_by_role("button").click()
    (expected,) = Predictor.from_pretrained(fitted).predict([text], coverage=0.9).itertuples()
    assert page.locator("article h2").inner_text() == expected.prediction
    assert f"{expected.score:.1%}" in (shown := page.locator("article").inner_text())
    assert ", ".join(expected.prediction_set) in shown and page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_page_takes_a_dropped_image_and_shows_a_refusal(serve, looker, photos, browser):
    (page := browser.new_page()).goto(serve(looker))
    drop = """([bytes, name]) => { const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name, {type: "image/jpeg"}));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true})); }"""
    page.evaluate(drop, [list(photos[0].read_bytes()), "<b>a.jpg"])
    assert page.locator("article h2").inner_text() == Predictor.from_pretrained(looker).predict(photos[0]).prediction[0]
    assert page.locator("article img").count() == 1 and not page.locator("article b").count()
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"no image"})
    assert "not an image" in page.locator("#status.error").inner_text()


def test_a_predictor_takes_images_as_pipeline_does(looker, photos):
    predictor = Predictor.from_pretrained(looker)
    expected, pictures = predictor.predict(photos[0].parent).score.tolist(), list(map(Image.open, photos))
    in_memory, arrays = [Image.open(io.BytesIO(each.read_bytes())) for each in photos], list(map(np.asarray, pictures))
    lists = [
        pictures,
        in_memory,
        arrays,
        np.stack(arrays),
        [e.read_bytes() for e in photos],
        photos,
        list(map(str, photos)),
    ]
    for inputs in lists:
        assert predictor.predict(inputs).score.tolist() == pytest.approx(expected, abs=1e-5)
        assert predictor.predict(inputs[2]).score.tolist() == pytest.approx(expected[2:3], abs=1e-5)
    assert predictor.predict(pd.DataFrame({"image": in_memory})).score.tolist() == pytest.approx(expected, abs=1e-5)
    assert predictor.predict(pd.Series(photos, index=list("uvwxyz"))).index.tolist() == list("uvwxyz")
    for wrong, cause in ((np.zeros((8, 8, 3)), "uint8"), (["none.png"], "none.png cannot be read"), ([], "nothing")):
        with pytest.raises(UsageError, match=cause):
            predictor.predict(wrong)


def test_a_predictor_takes_texts_and_no_mistyped_table_for_one(fitted):
    predictor, texts = Predictor.from_pretrained(fitted), ["a good film", "bad/poor awful bad."]
    expected = predictor.predict(pd.DataFrame({"text": texts}))
    for inputs in (texts, tuple(texts), pd.Series(texts), np.array(texts)):
        pd.testing.assert_frame_equal(predictor.predict(inputs), expected)
    assert predictor.predict(texts[1]).score.tolist() == pytest.approx(expected.score[1:].tolist(), abs=1e-5)
    with pytest.raises(UsageError, match="no file"):
        predictor.predict("missing.csv")


def test_a_predictor_takes_samples_and_a_recordings_bytes():
    for row in range(4):
        Path(folder := f"data/s{row % 2}/c{row // 2}").mkdir(parents=True)
        soundfile.write(f"{folder}/a.wav", samples := stand_ins.tone(300 * (1 + row)), 16_000, "FLOAT")
    stand_ins.save_listener(Path("base"))
    trained("base", load_domain_dataset("data"), max_steps=1).save_model("model")
    predictor, path = Predictor.from_pretrained("model"), Path(folder, "a.wav")
    found = predictor.predict([samples, {"raw": samples, "sampling_rate": 16_000}, path.read_bytes(), path])
    assert found.score.tolist() == pytest.approx([predictor.predict(path).score[0]] * 4, abs=1e-5)


@pytest.mark.parametrize("kind", ["images", "texts"])
def test_an_exported_models_client_predicts_as_predict_does(kind, looker, photos, fitted, cli):
    model, inputs, coverage = (looker, photos, None) if kind == "images" else (fitted, ["a good film", "bad"], 0.9)
    assert "my_client.py" in cli("export", "--model_name_or_path", model, "--output", "my.onnx").out
    source = Path("my_client.py").read_text()
    assert "torch" not in source and "from ." not in source
    found = pd.DataFrame(runpy.run_path("my_client.py")["Client"]().predict(inputs, coverage))
    expected = Predictor.from_pretrained(model).predict(inputs, coverage=coverage)
    pd.testing.assert_frame_equal(found, expected[found.columns], atol=1e-3)
