"""The file beside a saved model that lets `trust_remote_code=True` find the installed package."""

from pathlib import Path

from hf_longctx.hub.card import INSTALL
from hf_longctx.models.config import BackboneConfig

_MODULE = "modeling_hf_longctx"
_SUFFIXES = {
    "AutoConfig": "Config",
    "AutoModel": "Model",
    "AutoModelForCausalLM": "ForCausalLM",
    "AutoModelForSequenceClassification": "ForSequenceClassification",
}
_SOURCE = '''"""Loads this model with the installed hf_longctx package."""

try:
    from hf_longctx import {names}
except ModuleNotFoundError as error:
    if error.name != "hf_longctx":
        raise
    raise ImportError("This model needs the hf_longctx package. {install}") from error
'''


def write_stub(config: BackboneConfig, folder: Path) -> None:
    """Write the stub, and point the config's `auto_map` into it."""
    classes = {auto: type(config).__name__.removesuffix("Config") + suffix for auto, suffix in _SUFFIXES.items()}
    folder.mkdir(parents=True, exist_ok=True)
    source = _SOURCE.format(names=", ".join(classes.values()), install=INSTALL)
    (folder / f"{_MODULE}.py").write_text(source, encoding="utf-8")
    config.auto_map = {auto: f"{_MODULE}.{name}" for auto, name in classes.items()}
