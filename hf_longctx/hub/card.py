"""Turns the facts about a model into its card. Whatever came from a user stays plain text, in Markdown and in YAML."""

import html
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from hf_longctx.hub.names import is_hub_id, public_name

Facts = dict[str, Any]  # as models/publishing.py gathers them, with `evaluations` and `metadata` added later
LICENCE_FIELDS = ("license", "license_name", "license_link")
INSTALL = "Run `pip install .` in a clone of its repository."
_LAYERS = {"attention": "attention", "mamba1": "Mamba-1", "mamba2": "Mamba-2"}


@dataclass(frozen=True)
class Place:
    """What the card stands beside."""

    name: str
    source: str  # what the snippet loads
    has_tokenizer: bool
    adapter: dict[str, Any] | None  # peft's config


def render(facts: Facts, place: Place) -> ModelCard:
    base = place.adapter.get("base_model_name_or_path") if place.adapter else facts["base_model"]
    base = base and (public_name(base) if place.adapter else base)
    sections = {
        "Use": _use(facts, place, base),
        "Training": [part for number, run in enumerate(facts["runs"], 1) for part in _run(number, run)],
        "Evaluation": [part for found in facts.get("evaluations", {}).values() for part in _evaluation(found)],
        "Limits": ["\n".join(f"- {limit}" for limit in _limits(facts))],
    }
    parts = [f"# {_text(place.name)}", *_summary(facts, place, base)]
    parts += [part for title, content in sections.items() if content for part in (f"## {title}", *content)]
    return ModelCard(f"---\n{_metadata(facts, place, base).to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n")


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
    licence: dict[str, Any] = {name: _line(value) for name, value in stated.items()}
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


def _summary(facts: Facts, place: Place, base: str | None) -> list[str]:
    layers = ", ".join(f"{count} {_LAYERS[kind]}" for kind, count in facts["layers"].items())
    rows = [["Model type", facts["model_type"]], ["Layers", layers], ["Parameters", f"{facts['parameters']:,}"]]
    if base:
        licence = facts["licence"].get("license_name") or facts["licence"].get("license", "not stated")
        rows += [["Base model", base if "/" in base else f"{base} (a local copy)"], ["Its licence", licence]]
    if place.adapter:
        rows.append(["Adapter", f"{place.adapter.get('peft_type')}, rank {place.adapter.get('r')}"])
    if extension := facts["extension"]:
        rows += [["Extension method", extension["method"]], ["Its parameters", _pairs(extension["parameters"])]]
        rows.append(["Original length", f"{extension['original_length']:,} tokens"])
    reach = f"{facts['context_length']:,} tokens" if facts["context_length"] else "no fixed limit"
    rows.append(["Context length", reach])
    kind = "An adapter" if place.adapter else "A language model"
    verdict = [_text(found["sentence"]) for found in facts.get("evaluations", {}).values() if "sentence" in found]
    return [f"{kind} for long documents, made with hf_longctx.", *verdict, _table(["", ""], rows)]


def _use(facts: Facts, place: Place, base: str | None) -> list[str]:
    auto, source = f"AutoModel{facts['head']}", json.dumps(place.source)
    vocabulary = source if place.has_tokenizer else json.dumps(base) if is_hub_id(base) else None
    imports = [auto] * (not place.adapter) + ["AutoTokenizer"] * bool(vocabulary)
    lines = ["import torch"] * (not vocabulary) + ["import hf_longctx"] * bool(place.adapter)
    lines += [f"from transformers import {', '.join(imports)}"] * bool(imports) + [""]
    trust = ", trust_remote_code=True" * (not facts["stock"])
    load = f"hf_longctx.from_checkpoint({source})" if place.adapter else f"{auto}.from_pretrained({source}{trust})"
    lines.append(f"model = {load}")
    if vocabulary:
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained({vocabulary})")
        lines.append('ids = tokenizer("Once upon a time", return_tensors="pt").input_ids')
    else:
        lines.append("ids = torch.tensor([[0, 1]])  # no tokenizer is stored with this model")
    if facts["head"] != "ForCausalLM":
        lines.append("print(model(ids)[0])")
    else:
        generated = "model.generate(ids, max_new_tokens=12)[0]"
        lines.append(f"print(tokenizer.decode({generated}))" if vocabulary else f"print({generated})")
    needs = "Plain transformers loads it." if facts["stock"] else f"It needs the hf_longctx package. {INSTALL}"
    return [needs + " Run this in the model's folder:" * (place.source == "."), "\n".join(["```python", *lines, "```"])]


def _run(number: int, run: dict[str, Any]) -> list[str]:
    rows = [["data", ", ".join(run["data"]) or "not recorded"], *run["settings"].items(), *run["progress"].items()]
    return [_table([f"Run {number}", ""], rows + list(run["results"].items()))]


def _evaluation(found: dict[str, Any]) -> list[str]:
    notes = "\n".join(f"- {_text(note)}" for note in [f"Data: {found['data']}.", *found["notes"]])
    plot = [f"![{_text(found['title'])}]({_slug(found['plot'])})"] if found["plot"] else []
    return [f"### {_text(found['title'])}", _table(found["header"], found["rows"]), notes, *plot]


def _limits(facts: Facts) -> Iterable[str]:
    runs, length = facts["runs"], facts["context_length"]
    if not runs:
        yield "No training is recorded for these weights. Only hf_longctx's own trainers record theirs."
    elif facts["extension"] and all(run["extension"] != facts["extension"] for run in runs):
        yield "No training is recorded since its context was extended."
    elif length and all(0 < run["settings"].get("row_length", 0) < length for run in runs):
        yield f"It was trained on rows of at most {max(run['settings']['row_length'] for run in runs):,} tokens."
    if not {"retrieval", "recall", "verdict"} & facts.get("evaluations", {}).keys():
        yield "No retrieval test is recorded. Neither a stated length nor a low perplexity shows that it is all used."
    if facts["base_model"]:
        yield "It has the faults and biases of its base model, whose licence applies."
    yield "It has not been checked for safety."


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_line(value)}" for name, value in values.items() if not isinstance(value, list))


def _line(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _text(value: Any) -> str:
    """An underscore inside a word means nothing in Markdown, and stays as it is."""
    escaped = re.sub(r"[\\`*\[\]|#$~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", _line(value))
    return html.escape(escaped, quote=False)


def _slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-.") or "data"
