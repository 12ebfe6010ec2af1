"""The manual's snippets run, and its links lead somewhere."""

import re
from unittest import mock

import pytest

from hf_longctx.checkpoints.families import FAMILIES
from hf_longctx.layers.block import MIXERS
from hf_longctx.models.extension import METHODS
from hf_longctx.training.objectives import OBJECTIVES
from hf_longctx.training.recipe.settings import read_settings
from tests.helpers import ROOT, SMOL

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")), *sorted(ROOT.glob("model_cards/*.md"))]


@pytest.fixture(autouse=True)
def _tables_restored():
    """adding.md adds to each of them."""
    with mock.patch.dict(MIXERS), mock.patch.dict(FAMILIES), mock.patch.dict(METHODS), mock.patch.dict(OBJECTIVES):
        yield


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, cli, tmp_path):
    """The small Llama and the texts in `cli`'s folder stand in for SmolLM2 and the corpus."""
    text, names = page.read_text(encoding="utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(re.sub(f"{SMOL}(-Instruct)?", "llama", code).replace("builtin:python", "texts"), names)
    for recipe in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert read_settings(tmp_path / "recipe.yaml")
    assert [link for link in re.findall(r"\]\(([^)#:]+)[#)]", text) if not (page.parent / link).exists()] == []
