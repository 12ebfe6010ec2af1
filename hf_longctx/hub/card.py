"""Renders a model's card from its facts. Whatever came from a user stays plain text, in Markdown and in YAML."""

import functools
import html
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from markupsafe import Markup

from hf_longctx.hub.names import is_hub_id, public_name

Facts = dict[str, Any]  # JSON about a saved model, such as the provenance.json that models/publishing.py gathers
LICENCE_FIELDS = ("license", "license_name", "license_link")
INSTALL = "Run `pip install .` in a clone of its repository."
_LAYER_NAMES = {
    "mamba1": "Mamba-1",
    "mamba2": "Mamba-2",
    "deltanet": "Gated DeltaNet",
    "short_conv": "short convolution",
    "parallel": "attention beside Mamba-2",
    "none": "feed-forward",
}


@dataclass(frozen=True)
class Place:
    """The folder or repository that the card describes."""

    name: str
    source: str  # what the snippet loads
    has_tokenizer: bool
    has_chat_template: bool
    adapter: Facts | None  # peft's config


def render(facts: Facts, place: Place) -> ModelCard:
    base = facts["base_model"]
    if place.adapter:
        base = (name := place.adapter.get("base_model_name_or_path")) and public_name(name)
    vocabulary = place.source if place.has_tokenizer else base if is_hub_id(base) else None
    values = {"evaluations": {}, "servers": {}, **facts, "place": place, "base": base, "vocabulary": vocabulary}
    text = _template().render(values, install=Markup(INSTALL))
    return ModelCard(f"---\n{_metadata(facts, place, base).to_yaml()}\n---\n\n{text}\n")


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, finalize=_escaped, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"slug": _slug, "code": lambda text: Markup(json.dumps(text))}
    environment.filters["layer_name"] = _layer_name
    return environment.get_template("card.md.jinja")


def _layer_name(kind: str) -> str:
    """Put a mixer's name in the config into words. Other words may follow it, such as "with a window"."""
    mixer, space, rest = kind.partition(" ")
    return _LAYER_NAMES.get(mixer, mixer) + space + rest


def _metadata(facts: Facts, place: Place, base: str | None) -> ModelCardData:
    given, task = facts.get("metadata", {}), "text-generation" if facts["head"] == "ForCausalLM" else None
    measured = [(found["data"], found["metrics"]) for found in facts.get("evaluations", {}).values()]
    if facts["runs"] and facts["runs"][-1]["extension"] == facts["extension"]:  # else it is another model now
        measured.append(("held-out data", facts["runs"][-1]["results"]))
    results = [
        EvalResult(task or "text-classification", _slug(data), _line(data), _slug(metric), round(value, 4))
        for data, metrics in measured
        for metric, value in metrics.items()
    ]
    tags = ["hf_longctx", "long-context", *([facts["extension"]["method"]] if facts["extension"] else [])]
    datasets = [name for run in facts["runs"] for name in run["data"] if "/" in name] + given.get("datasets", [])
    stated = {"license": given["license"]} if "license" in given else facts["licence"]
    licence: Facts = {name: _line(value) for name, value in stated.items()}
    return ModelCardData(
        library_name="peft" if place.adapter else "transformers",
        pipeline_tag=task,
        base_model=base if base and "/" in base else None,
        language=[*map(_line, given.get("language", []))] or None,
        tags=list(dict.fromkeys(map(_line, tags + given.get("tags", [])))),
        datasets=list(dict.fromkeys(map(_line, datasets))) or None,
        model_name=_line(place.name) if results else None,
        eval_results=results or None,
        **licence,
    )


def _line(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _escaped(value: object) -> str:
    """Any value that the template prints, as plain text. An underscore inside a word means nothing in Markdown."""
    if isinstance(value, Markup):
        return value
    escaped = re.sub(r"[\\`*\[\]|#$~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", _line(value))
    return html.escape(escaped, quote=False)


def _slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-.") or "data"
