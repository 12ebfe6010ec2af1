"""The manual's snippets run, and its links lead somewhere."""

import re

import pytest

from hf_longctx.training.settings import read_settings
from tests.helpers import ROOT, SMOL, stock, tokenizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("model_cards/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch, datasets_cache):
    """A small model and a short text stand in for SmolLM2 and the corpus."""
    monkeypatch.chdir(tmp_path)
    stock("llama").save_pretrained("small")
    tokenizer().save_pretrained("small")
    (tmp_path / "text.txt").write_text("A short text.")
    text, names = page.read_text(encoding="utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(re.sub(f"{SMOL}(-Instruct)?", "small", code).replace("builtin:python", "text.txt"), names)
    for recipe in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert read_settings(tmp_path / "recipe.yaml")
    assert [link for link in re.findall(r"\]\(([^)#:]+)[#)]", text) if not (page.parent / link).exists()] == []
