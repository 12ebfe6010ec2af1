"""The two losses that students learn by: each one's error in its own layer, and the whole model's."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.layers.contract import Context
from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.training.hybrid.rows import embed
from hf_longctx.training.hybrid.students import Students
from hf_longctx.training.recall.practice import Row

_FIRST_TOKEN = 3  # A text's first token counts for this many, since attention in all later layers rests on it.
_LARGEST_STREAM = 8  # times the median square
_ANSWERS = 0.25  # the weight of the answers' cross-entropy, beside the divergence at all tokens


@dataclass
class Lesson:
    """What one layer's attention read and gave."""

    attention: Attention
    context: Context
    hidden: Tensor  # (rows, tokens, width), as is the output
    output: Tensor
    weights: Tensor  # of each token's error, (rows, tokens, 1)

    def error(self, student: nn.Module) -> Tensor:
        """The student's squared error, as a share of the teacher's squared output."""
        missed = student(self.hidden, self.context, {})[0].float() - self.output
        return (self.weights * missed.square()).sum() / (self.weights * self.output.square()).sum()


def read_as_teacher(
    model: PreTrainedModel, rows: Sequence[Row], layers: Collection[int], take: Callable[[Lesson], None]
) -> None:
    """Read the rows with attention in every layer, and hand over the lesson of each of `layers` as it comes."""
    backbone, residuals = Decoder(model).backbone, list[Tensor]()
    is_first = torch.tensor([row.positions for row in rows], device=model.device) == 0

    def watch(attention: Attention, inputs: tuple[Tensor, Context, object], outputs: tuple[Tensor, object]) -> None:
        # Later layers read the stream normalised. A sink's is huge, but only until the last layers cancel that again.
        sizes = residuals[-1].float().square().mean(-1, keepdim=True)
        weights = 1 / sizes.clamp(max=_LARGEST_STREAM * sizes.median())
        weights[is_first] *= _FIRST_TOKEN
        residuals.clear()
        take(Lesson(attention, inputs[1], inputs[0], outputs[0].float(), weights))

    with contextlib.ExitStack() as hooks, evaluating(model):
        for module in backbone.modules():
            if isinstance(module, Attention) and module.layer_idx in layers:
                hooks.enter_context(module.register_forward_hook(watch))
        backbone.run_layers(*embed(model, rows), recorded=residuals)


def layer_loss(edit: Students, model: PreTrainedModel, rows: Sequence[Row]) -> dict[str, Tensor]:
    """The mean error of the students. Each reads what its teacher reads."""
    lessons: list[Lesson] = []
    with edit.disabled(model):
        for row in rows:
            read_as_teacher(model, [row], edit.students, lessons.append)
    errors = [lesson.error(edit.students[lesson.attention.layer_idx]) for lesson in lessons]
    return {"loss": torch.stack(errors).mean()}


def model_loss(edit: Students, model: PreTrainedModel, rows: Sequence[Row]) -> dict[str, Tensor]:
    """The model's mean KL divergence from its teacher, and the cross-entropy of the quizzes' true answers.

    A student that only imitates its teacher keeps the look-ups, but answers people's questions from memory.
    """
    decoder, divergences, answers = Decoder(model), [], []
    for row in rows:
        inputs = embed(model, [row])
        with edit.disabled(model), evaluating(model):
            taught = decoder.backbone.run_layers(*inputs)[0][0]
        hidden = decoder.backbone.run_layers(*inputs)[0][0]
        divergences.append(decoder.divergence(hidden, decoder.prediction(taught)).mean())
        if row.answering:
            true = torch.tensor(row.answers, device=hidden.device)
            answers.append(-decoder.logprobs(hidden[row.answering], true).mean())
    divergence = torch.stack(divergences).mean()
    return {"loss": divergence + _ANSWERS * sum(answers) / len(rows), "divergence": divergence}
