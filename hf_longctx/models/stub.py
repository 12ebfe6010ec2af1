"""The file beside a saved model that lets `trust_remote_code=True` find the installed package."""

import os
from pathlib import Path

from hf_longctx.hub.card import INSTALL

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


def write_stub(folder: str | os.PathLike, config_class: str) -> dict[str, str]:
    """Write the stub, and return the `auto_map` that points into it."""
    classes = {auto: config_class.removesuffix("Config") + suffix for auto, suffix in _SUFFIXES.items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    source = _SOURCE.format(names=", ".join(classes.values()), install=INSTALL)
    Path(folder, f"{_MODULE}.py").write_text(source, encoding="utf-8")
    return {auto: f"{_MODULE}.{name}" for auto, name in classes.items()}
