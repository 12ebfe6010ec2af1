"""Keeps TRL from training an extended model against a reference that lacks the extension.

TRL's trainers load their reference by the name that the model came from, and offer no hook for it. Just afterwards
they call the model's `add_model_tags`, so that method looks at its caller's variables.
"""

from collections.abc import Mapping

from transformers import PreTrainedConfig

from hf_longctx.messages import InputError

_COMPARED = ("extension", "window_layers")


def check_reference(config: PreTrainedConfig, caller: Mapping[str, object]) -> None:
    """Refuse a reference that TRL has loaded itself, if its extension is not that of `config`."""
    reference = getattr(caller.get("self"), "ref_model", None)
    if reference is None or caller.get("ref_model") is not None:  # one that the user gave is the user's choice
        return
    if any(getattr(reference.config, name, None) != getattr(config, name, None) for name in _COMPARED):
        raise InputError(
            f"TRL has loaded its reference model from {config.name_or_path}, which lacks this model's extension "
            "or its windows. Save the extended model and load it from that folder, or give the trainer a ref_model, "
            "or use LoRA."
        )
