"""Measures what a window in one more layer costs. The text is read once, and a trial runs only the questions."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hf_longctx.layers.contract import Context, State
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.rope import add_rotations, rope_lengths
from hf_longctx.ops.logprobs import IGNORE, token_logprobs
from hf_longctx.segments import read_layout
from hf_longctx.training.windowing.rows import Row


class Trials:
    """A row, as the model reads it under `config`. Each of the `candidates` also keeps what its window would hold."""

    def __init__(self, model: CausalLM, config: BackboneConfig, row: Row, candidates: Sequence[int] = ()) -> None:
        self.model, self.config = model, config
        ids, cut = torch.tensor([row.text + row.questions], device=model.device), len(row.text)
        self.targets = torch.tensor([[*row.labels[1:], IGNORE]], device=model.device)
        reading, self.asking = self._context(ids, slice(cut)), self._context(ids, slice(cut, None))
        self.states: dict[int, State] = {}
        self.window_states: dict[int, State] = {}

        def keep_window(index: int, mixer: nn.Module, arguments: tuple[Tensor, Context, State]) -> None:
            hidden, context, state = arguments
            self.window_states[index] = mixer.forward(hidden, self._with_window(context, index), state)[1]

        backbone = model.model
        with contextlib.ExitStack() as hooks:
            for index in candidates:
                hooks.enter_context(backbone.layers[index].mixer.register_forward_pre_hook(partial(keep_window, index)))
            backbone.run_layers(backbone.embed_tokens(ids[:, :cut]), reading, write=self.states.__setitem__)
        self.inputs: list[Tensor] = []  # of each layer, for the questions
        embedded = backbone.embed_tokens(ids[:, cut:])
        self.loss = self._loss(backbone.run_layers(embedded, self.asking, self._reader(), recorded=self.inputs)[0])

    def cost(self, index: int) -> float:
        """By how much the loss of an answer's token rises if this layer reads the questions through a window."""
        context, read = self._with_window(self.asking, index), self._reader(index)
        # The earlier layers give what they gave before.
        hidden, _ = self.model.model.run_layers(self.inputs[index], context, read, first=index)
        return self._loss(hidden) - self.loss

    def _context(self, ids: Tensor, part: slice) -> Context:
        whole = read_layout(ids)
        layout = read_layout(ids[:, part], position_ids=whole.positions[:, part])
        context = replace(self.model.model.make_context(layout), pattern_of=self.config.attention_pattern)
        if self.config.uses_rope:
            lengths = rope_lengths(self.config, whole, None, None)
            add_rotations(
                context, self.config, layout.positions, lengths if lengths is None else lengths[:, part], None
            )
        return context

    def _with_window(self, context: Context, index: int) -> Context:
        plain, config = self.config.attention_pattern(index), self.config
        window = plain._replace(window=config.sliding_window, sinks=config.sink_tokens, neighbors=0, plain=0)
        return replace(context, pattern_of=lambda i: window if i == index else config.attention_pattern(i))

    def _reader(self, windowed: int | None = None) -> Callable[[int], State]:
        return lambda index: (self.window_states if index == windowed else self.states)[index]

    def _loss(self, hidden: Tensor) -> float:
        targets = self.targets.to(hidden.device)
        scored = targets != IGNORE
        return (
            -token_logprobs(hidden[scored], self.model.lm_head, targets[scored], self.config.vocab_size).mean().item()
        )
