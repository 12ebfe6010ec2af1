"""Keeps TRL from training an extended model against a reference that lacks the extension.

TRL's trainers load their reference by the name that the model came from, and offer no hook for it. They store it as
`ref_model`, so that attribute is given a check.
"""

from transformers import PreTrainedConfig, PreTrainedModel

from hf_longctx.messages import InputError
from hf_longctx.models import features

_COMPARED = ("max_position_embeddings", "sliding_window", "sink_tokens", "window_rope", "self_extend")


def guard_references() -> None:
    """Give `Trainer`, the base of TRL's trainers, the checked attribute. Nothing of either library is replaced."""
    from transformers import Trainer

    Trainer.ref_model = _Reference()


class _Reference:
    """An ordinary attribute of a trainer, except that setting it may raise."""

    def __get__(self, trainer: object, _: type | None = None) -> PreTrainedModel | None:
        if trainer is None or "ref_model" not in vars(trainer):
            raise AttributeError("ref_model")
        return vars(trainer)["ref_model"]

    def __set__(self, trainer: object, reference: PreTrainedModel | None) -> None:
        _check(getattr(trainer, "model", None), reference)
        vars(trainer)["ref_model"] = reference

    def __delete__(self, trainer: object) -> None:
        del vars(trainer)["ref_model"]


def _check(model: PreTrainedModel | None, reference: PreTrainedModel | None) -> None:
    """Refuse a reference from the model's own checkpoint, if the model has been extended or windowed since."""
    ours, theirs = getattr(model, "config", None), getattr(reference, "config", None)
    if ours is None or theirs is None or not features.supports(ours, "extension"):
        return
    if not ours.name_or_path or theirs.name_or_path != ours.name_or_path:  # another one is the user's choice
        return
    if getattr(getattr(model, "opened_from", None), "base", None) and not hasattr(reference, "opened_from"):
        raise InputError(
            f"The reference model from {ours.name_or_path} lacks the adapter that this model was opened with. Save the "
            "model and load it from that folder, or give the trainer a ref_model from from_checkpoint, or use LoRA."
        )
    has_other_windows = getattr(theirs, "window_layers", ours.window_layers) != ours.window_layers
    is_changed = ours.extension is not None or ours.window_layers is not None
    if is_changed and (has_other_windows or _positions(theirs) != _positions(ours)):
        raise InputError(
            f"The reference model from {ours.name_or_path} lacks this model's extension or its windows. Save the "
            "extended model and load it from that folder, or give the trainer an extended ref_model, or use LoRA."
        )


def _positions(config: PreTrainedConfig) -> list[object]:
    """What an extension or a choice of windows changes, in a form that a stock config shares with ours."""
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope] if "rope_type" in rope else rope.values()  # or one for each kind of layer
    scalings = [[(one or {}).get(name) for name in ("rope_type", "rope_theta", "factor")] for one in ropes]
    return [scalings, *(getattr(config, name, None) or None for name in _COMPARED)]
