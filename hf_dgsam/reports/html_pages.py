"""What the HTML pages share: their templates, and the words that they explain."""

import re
from collections.abc import Iterable

import jinja2

from ..metrics.table import METRICS

TERMS = {
    ("Site", r"sites?|domains?"): "A source of data, such as a hospital, a camera or a style. Also called a domain.",
    ("Left out", r"left.out|leaving out"): "A copy of the model trained without the site, and was then scored on it.",
    ("Held out", r"held.out"): "The site took no part in anything, and the delivered model was scored on it.",
    ("TF-IDF", r"tf-idf"): "A simple rule that weighs a text's words, with no network.",
    ("Probe", r"probes?"): "A pretrained model stays as it is, and only a last linear layer learns your labels.",
    ("Fine-tuned", r"fine-tuned"): "The pretrained model's own weights train on your data.",
    ("Update", r"updates"): "One step of training, on one batch of rows.",
    ("ERM", r"erm"): "Ordinary training.",
    ("Averaging", r"averaging"): "The weights of the later part of training are averaged, which steadies the result.",
    ("DGSAM", r"dgsam"): "Slower training that seeks weights whose small changes do little harm at any one site.",
    ("SDT", r"sdt"): "Training on one site at a time, which damps changes that other sites speak against.",
    ("Temperature", r"temperature"): "One number that makes the probabilities more or less confident, to match how "
    "often the model is right.",
    ("Prediction set", r"prediction sets?"): "All labels that are plausible for a row or, for a number, an interval.",
    ("Recall", r"recall"): "The share of a class's rows, words or pixels that the model finds.",
    ("95% interval", r"95% intervals?"): "The range that the true score is likely to lie in, given so few rows.",
}


def terms_in(texts: Iterable[str], metrics: Iterable[str]) -> dict[str, str]:
    """The meaning of each of the `metrics`, and of each term that the texts use."""
    text = " ".join(texts).lower()
    own = {name: METRICS[name].meaning for name in metrics if name in METRICS and METRICS[name].meaning}
    return own | {term: meaning for (term, words), meaning in TERMS.items() if re.search(rf"\b({words})\b", text)}


def render_template(name: str, **values: object) -> str:
    """Every value is escaped, so that users' text stays text."""
    loader = jinja2.PackageLoader("hf_dgsam.reports")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(name).render(**values)
