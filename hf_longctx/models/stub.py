"""The file beside a saved model that lets `trust_remote_code=True` find the installed package."""

import os
from pathlib import Path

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
    raise ImportError(
        "This model needs the hf_longctx package. Run `pip install .` in a clone of its repository."
    ) from error
'''


def write_stub(folder: str | os.PathLike, config_class: str) -> dict[str, str]:
    """Write the stub, and return the `auto_map` that points into it."""
    classes = {auto: config_class.removesuffix("Config") + suffix for auto, suffix in _SUFFIXES.items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{_MODULE}.py").write_text(_SOURCE.format(names=", ".join(classes.values())), encoding="utf-8")
    return {auto: f"{_MODULE}.{name}" for auto, name in classes.items()}
