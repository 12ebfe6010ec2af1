"""Opens any causal language model, with or without an adapter, and says exactly which one it is."""

import hashlib
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.adapters import adapter
from hf_longctx.checkpoints.load import from_checkpoint
from hf_longctx.checkpoints.stock import load_complete
from hf_longctx.messages import InputError, UnsupportedError, logger

_PARTS = ("*config.json", adapter.OUR_FILE, "*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


def load_any(
    source: str, revision: str | None = None, trust_remote_code: bool = False, **options: Any
) -> PreTrainedModel:
    """Load a model through `from_checkpoint`, or in plain transformers if that refuses its family."""
    try:
        return from_checkpoint(source, revision=revision, **options)
    except UnsupportedError:
        logger.info(f"{source} has no form in hf_longctx, so it runs in stock transformers.")
    hub = {"revision": revision}
    base = adapter.base_of(source, hub)
    if base and adapter.base_of(base, adapter.base_options(source, hub)):
        raise InputError(f"Stock transformers cannot put {source} on the adapter {base}. Save that one merged.")
    options |= (adapter.base_options(source, hub) if base else hub) | {"trust_remote_code": trust_remote_code}
    options.setdefault("dtype", "float32")  # as in `from_checkpoint`
    try:
        model = load_complete(AutoModelForCausalLM, base or source, **options)
    except InputError:
        raise
    except ValueError as error:
        cause = "it needs --trust-remote-code." if "trust_remote_code" in str(error) else str(error).splitlines()[0]
        raise InputError(f"Cannot load {source} as a causal language model: {cause}") from error
    return adapter.attach(model, source, hub) if base else model


def revision_of(source: str, revision: str | None = None) -> str:
    """A Hub model's commit, or a digest of a folder's configs and weights. An adapter's is followed by its base's."""
    hub = {"revision": revision}
    base = adapter.base_of(source, hub)
    if Path(source).is_dir():
        digest = hashlib.sha256()
        for path in sorted({path for part in _PARTS for path in Path(source).glob(part)}):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        own = f"sha256:{digest.hexdigest()[:16]}"
    else:  # the cache keeps each commit in a folder of its name
        own = Path(str(files.find(source, "adapter_config.json" if base else "config.json", hub))).parent.name
    return f"{own} on {revision_of(base, **adapter.base_options(source, hub))}" if base else own
