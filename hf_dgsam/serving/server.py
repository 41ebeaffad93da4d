"""A saved model over HTTP. An input is always in the request itself: no path or address that it names is read."""

import base64
import ipaddress
import secrets
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import flask
import numpy as np
from PIL import Image
from werkzeug.exceptions import Forbidden, HTTPException

from ..common.types import Json, Row
from ..errors import NonFiniteError, UsageError, require
from ..modalities import modality_of_config
from ..modalities.pixels.images import data_url
from ..models.loading import load_config
from ..reports.reference import require_coverage
from .model import stored_reference
from .predictor import Predictor

MOST_INPUTS = 256
HOW = 'Send a form with an upload named file, or JSON such as {"inputs": [...]}.'


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def _decoded(number: int, value: str) -> bytes:
    with suppress(ValueError, AttributeError):  # the latter, if the JSON has no text there
        return base64.b64decode(value.partition(";base64,")[2] if value.startswith("data:") else value, validate=True)
    raise UsageError(f"Input {number} is not a file's content in Base64. No path or address is read. {HOW}")


def _read_request(takes_text: bool) -> tuple[list[object], list[Row], str | float | None]:
    """The inputs, what each one's row repeats, and the coverage."""
    request, body = flask.request, Json()
    if uploads := request.files.getlist("file"):
        inputs: list[object] = [each.read() for each in uploads]
        known: list[Row] = [{"path": each.filename} for each in uploads]
    else:
        with suppress(RecursionError):
            body = request.get_json(silent=True) or {}
        require(isinstance(body, dict) and "inputs" in body, HOW)
        given = body["inputs"] if isinstance(body["inputs"], list) else [body["inputs"]]
        known = [{"text": each} if takes_text and isinstance(each, str) else {} for each in given]
        inputs = given if takes_text else [_decoded(*each) for each in enumerate(given)]
    require(0 < len(inputs) <= MOST_INPUTS, f"A request takes 1 to {MOST_INPUTS} inputs, not {len(inputs):,}.")
    return inputs, known, body.get("coverage", request.values.get("coverage"))


def _coverage(given: str | float | None, default: float | None) -> float | None:
    try:
        coverage = default if given is None else float(given)
    except (TypeError, ValueError, OverflowError):
        raise UsageError("coverage is a number, such as 0.9.") from None
    if coverage is not None:
        require_coverage(coverage)
    return coverage


def create_app(model: str, max_bytes: int, coverage: float | None = None, is_local: bool = True) -> flask.Flask:
    """The model is loaded and tried at once. If `is_local`, only requests for a loopback name are answered."""
    predictor, config, one_at_a_time = Predictor.from_pretrained(model), load_config(model), threading.Lock()
    modality, has_sets = modality_of_config(config), not stored_reference(model).why_no_sets()
    with tempfile.TemporaryDirectory() as scratch:
        row = modality.stand_in(config, Path(scratch, "trial"), 1, np.random.default_rng(0))
        takes_text = not Path(first := next(iter(row.values()))).is_file()
        predictor.predict_inputs([row if takes_text else first], _coverage(coverage, None))
    app = flask.Flask(__name__, template_folder=".", static_folder=None)
    app.config |= {"MAX_CONTENT_LENGTH": max_bytes, "MAX_FORM_MEMORY_SIZE": max_bytes}
    app.json.sort_keys = False  # type: ignore[attr-defined]

    @app.before_request
    def refuse_other_names() -> None:
        """A web page could otherwise reach this server by pointing a name of its own at it."""
        name = flask.request.host if flask.request.host.endswith("]") else flask.request.host.rsplit(":", 1)[0]
        if is_local and not is_loopback(name):
            raise Forbidden("This server answers only as localhost. To serve other names, start it with --host.")

    @app.errorhandler(HTTPException)
    def explain(error: HTTPException) -> tuple[Json, int]:
        too_large = f"The body is above the limit of {max_bytes / 2**20:g} MiB. Send less, or raise --max_mib."
        return {"error": too_large if error.code == 413 else error.description}, error.code or 500

    for kind, status in ((UsageError, 400), (NonFiniteError, 422)):
        app.register_error_handler(kind, lambda error, status=status: ({"error": str(error)}, status))  # type: ignore[misc]

    @app.get("/")
    def page() -> tuple[str, dict[str, str]]:
        nonce, name = secrets.token_urlsafe(), Path(model).absolute().name
        policy = f"default-src 'none'; connect-src 'self'; img-src blob: data:; script-src 'nonce-{nonce}'"
        values = {"takes_text": takes_text, "plural": modality.plural, "coverage": coverage or (0.9 if has_sets else 0)}
        html = flask.render_template("page.html", name=name, nonce=nonce, **values)
        return html, {"Content-Security-Policy": f"{policy}; style-src 'nonce-{nonce}'; frame-ancestors 'none'"}

    @app.get("/health")
    def health() -> Json:
        return {"status": "ok", "inputs": modality.plural, "has_sets": has_sets, "max_bytes": max_bytes}

    @app.post("/predict")
    def predict() -> list[Row]:
        inputs, known, given = _read_request(takes_text)
        wanted, found = _coverage(given, coverage), []
        # A small file can decode to a huge image, so files take turns.
        for number, part in enumerate([inputs] if takes_text else [[each] for each in inputs]):
            try:
                with one_at_a_time:
                    found += predictor.predict_inputs(part, wanted)
            except UsageError as error:
                raise UsageError(str(error).replace("input 0 ", f"input {number} ")) from error
        for each in found:
            if isinstance(each["prediction"], Image.Image):
                each["prediction"] = data_url(each["prediction"], "png")
        return [{"row": row} | own | each for row, (own, each) in enumerate(zip(known, found, strict=True))]

    return app
