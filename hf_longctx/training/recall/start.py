"""Chooses where recall training starts: the RoPE and the heads' common sharpness under which the loss is least."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from transformers import PreTrainedModel

from hf_longctx.messages import logger, progress
from hf_longctx.models.extension import Extension, set_extension
from hf_longctx.training.recall.loss import RecallLoss
from hf_longctx.training.recall.practice import Practice
from hf_longctx.training.recall.reading import stored_keys

TRIAL_ROWS, TRIAL_TEXTS = 12, 2  # on which each start is tried, and whose keys are stored for that


class Start(NamedTuple):
    extension: Extension
    sharpness: float  # the gain on all queries

    def apply(self, model: PreTrainedModel, loss: RecallLoss) -> None:
        set_extension(model, **self.extension)
        loss.gains.sharpen(model, self.sharpness)


def best_start(model: PreTrainedModel, extensions: Sequence[Extension], loss: RecallLoss, practice: Practice) -> Start:
    """Try each extension at its usual sharpness, and then the best of them at other ones.

    Slower pairs tell near keys from far ones less clearly, so the heads need sharper scores. YaRN has a rule for that.
    """
    if len(extensions) > 1 and hasattr(model, "rotates_in_full_attention") and not model.rotates_in_full_attention():
        extensions = [{"max_length": practice.length, "method": "abf"}]  # which then changes no frequency
    rows = [practice[number] for number in range(min(TRIAL_ROWS, len(practice)))]
    taught, losses = [loss.taught(model, row) for row in rows], dict[float, Start]()
    step = 1 + 0.1 * math.log(max(practice.length / practice.teacher_length, 1))

    def best_after(starts: list[Start]) -> Start:
        for start in progress(starts, "Choosing the start", unit="trial", leave=False):
            start.apply(model, loss)
            loss.stored = stored_keys(model, practice.rows_to_store(TRIAL_TEXTS))
            found = loss.against(model, rows, taught)["loss"].nan_to_num(math.inf).item()
            losses.setdefault(found, start)
            settings = ", ".join(f"{name} {value}" for name, value in start.extension.items())
            logger.info(f"Loss {found:.3f} with {settings}, sharpness {start.sharpness:.2f}")
        best = [losses[min(losses)]]
        if dist.is_initialized():  # rounding must not let the ranks choose differently
            dist.broadcast_object_list(best)
        return best[0]

    extension, usual = best_after([Start(own, 1 if own["method"] == "yarn" else step**2) for own in extensions])
    return best_after([Start(extension, other) for other in (1, step, step**2) if other != usual])
