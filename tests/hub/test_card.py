import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, ModelCardData
from markdown_it import MarkdownIt
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import hf_longctx as lc
from hf_longctx.hub.folder import is_edited, update_card
from tests.helpers import SMOL, tiny, tiny_config


def run_the_snippet(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(re.search("```python(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], names := {})
    return names["model"]


def test_a_recipe_s_card_tells_what_happened(cli, tmp_path, monkeypatch):
    Path("llama/README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\n")
    paths = "--model", str(tmp_path / "llama"), "--data", str(tmp_path / "texts"), "--output_dir", str(tmp_path / "out")
    report = cli("train --max_length 64 --method abf --lora_rank 2 --max_steps 3 --learning_rate 0.007 --json", *paths)
    cli("export out plain")
    for folder, kind in {"out": "longctx", "plain": "llama"}.items():
        card = ModelCard.load(Path(folder, "README.md"))
        rows = dict(re.findall(r"^\| ([^|]+) \| ([^|]+) \|$", card.text, re.MULTILINE))
        wanted = {"Model type": kind, "Base model": "llama (a local copy)", "Its licence": "mit", "data": "texts"}
        wanted |= {"Extension method": "abf", "Original length": "32 tokens", "Context length": "64 tokens"}
        assert rows.items() >= (wanted | {"lora_rank": "2", "learning_rate": "0.007", "steps": "3 of 3"}).items()
        results = {result.metric_type: result.metric_value for result in card.data.eval_results}
        assert results["perplexity_8_16"] == pytest.approx(report["perplexity"][1]["after"], abs=1e-4)
        assert card.data.license == "mit" and card.data.base_model is None and str(tmp_path) not in card.content
        assert all(Path(folder, name).is_file() for name in re.findall(r"\]\((.*)\)", card.text))
        assert run_the_snippet(folder, monkeypatch).config.model_type == kind

    model = lc.extend_context(lc.from_checkpoint("out"), 128)
    model.save_pretrained("out")
    card = ModelCard.load(Path("out/README.md"))
    assert not card.data.eval_results and "3 of 3" in card.text and "since its context was extended" in card.text


def test_a_base_model_on_the_hub_and_its_licence(tmp_path):
    from hf_longctx.checkpoints.history import history_of

    tiny(history=history_of(SMOL, {})).save_pretrained(tmp_path)
    data = ModelCard.load(tmp_path / "README.md").data
    assert (data.base_model, data.license) == (SMOL, "apache-2.0")


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification])
def test_the_snippet_runs_for_every_head(auto, tmp_path, monkeypatch):
    model = auto.from_config(tiny_config("mamba2"))
    model.save_pretrained(tmp_path)
    assert type(run_the_snippet(tmp_path, monkeypatch)) is type(model)


def test_only_a_chat_model_s_card_shows_a_chat(cli, monkeypatch):
    cli("extend llama chatty --max-length 128")
    Path("llama/chat_template.jinja").unlink()
    cli("extend llama plain --max-length 128")
    for folder in ("chatty", "plain"):
        run_the_snippet(folder, monkeypatch)
        assert ("apply_chat_template" in Path(folder, "README.md").read_text()) == (folder == "chatty")


def test_users_text_stays_text(tmp_path):
    name = "a | b <img src=x> [c](d) *e* _f_ `g`\n---\nlicense: x\n# h &amp; \\ ~~i~~"
    tiny().save_pretrained(tmp_path)
    section = {"title": name, "header": [name, "x"], "rows": [[name, name]], "notes": [name], "plot": None}
    update_card(tmp_path, evaluations={"x": section | {"data": name, "metrics": {"m": 1.0}}}, metadata={"tags": [name]})
    card, line = ModelCard.load(tmp_path / "README.md"), " ".join(name.split())
    assert card.data.license is None and card.data.tags[-1] == card.data.eval_results[0].dataset_name == line
    inline = [token for token in MarkdownIt("gfm-like", {"linkify": False}).parse(card.text) if "img" in token.content]
    assert len(inline) == 6 and all([child.type for child in token.children] == ["text"] for token in inline)
    assert all(line in token.children[0].content for token in inline)


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(("old", "new"), [("## Limits", "## Mine"), ("- long-context", "- mine"), ("-->", "-->\nMine")])
def test_an_edited_card_is_kept(old, new, adapter, tmp_path, caplog):
    model, path = lc.add_lora(tiny()) if adapter else tiny(), tmp_path / "README.md"
    model.save_pretrained(tmp_path)
    ModelCard.load(path).save(path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # neither is an edit
    lc.extend_context(model, 64).save_pretrained(tmp_path)
    assert "yarn" in path.read_text()
    path.write_text(edited := path.read_text().replace(old, new))
    lc.extend_context(model, 64, "abf").save_pretrained(tmp_path)
    assert path.read_text() == edited and "so it is kept" in caplog.text
    assert json.loads((tmp_path / "provenance.json").read_text())["extension"]["method"] == "abf"


def test_transformers_blank_form_is_no_edit():
    notice = "This is the model card of a model. It was automatically generated."
    blank = str(ModelCard.from_template(ModelCardData(library_name="transformers", tags=[]), model_description=notice))
    assert not is_edited(blank.encode()) and is_edited(blank.replace("[More Information Needed]", "Me", 1).encode())


def test_the_layers_are_named_in_words(tmp_path):
    tiny("hybrid", mixers=["mamba2", "none", "short_conv", "none"], mlp_layers=[1, 3]).save_pretrained(tmp_path)
    assert "| 1 Mamba-2, 2 feed-forward, 1 short convolution |" in (tmp_path / "README.md").read_text()


def test_an_export_s_card_says_what_servers_make_of_it(tmp_path):
    tiny().save_pretrained(tmp_path)
    assert "| Server |" not in (tmp_path / "README.md").read_text()
    update_card(tmp_path, servers={"llama.cpp": "runs this model"})
    assert "| llama.cpp | runs this model |" in (tmp_path / "README.md").read_text()
