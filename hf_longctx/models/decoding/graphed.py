"""Runs `generate`'s decoding steps as one CUDA graph. A step then costs one launch, and no Python for each op."""

import functools
import threading

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.modeling_outputs import CausalLMOutputWithPast

from hf_longctx.compat import CACHE
from hf_longctx.models.decoding.static_cache import Buffers, StaticStateCache
from hf_longctx.models.internals import is_compiled

_CAPTURING = threading.Lock()  # threads share the stream


def can_capture(model: PreTrainedModel) -> bool:
    """Whether the model lies whole on one GPU, and its user has not compiled it, which may make graphs of its own.

    Experts rule it out, because on most cards their grouped products read the groups' sizes on the host.
    """
    if model.config.num_experts:
        return False
    devices = {parameter.device for parameter in model.parameters()}
    sharded = is_fsdp_managed_module(model) or is_deepspeed_zero3_enabled()
    return len(devices) == 1 and devices.pop().type == "cuda" and not sharded and not is_compiled(model)


class GraphedSteps:
    """Stands in for the model during one call of `generate`.

    The first step runs as usual, which compiles its kernels. The second is captured, and it and all later ones are
    replayed. Those take only the tokens: each continues its row, at the position that the cache has counted.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.buffers: Buffers | None = None  # those that the first step ran on
        self.graph: _Graph | None = None

    def __call__(self, input_ids: Tensor, **inputs: object) -> CausalLMOutputWithPast:
        cache = inputs[CACHE]
        if not isinstance(cache, StaticStateCache) or cache.buffers is None or input_ids.shape[1] > 1:
            return self.model(input_ids=input_ids, **inputs)
        if cache.buffers is not self.buffers:
            outputs = _warm_up(self.model, input_ids, inputs)
            self.buffers, self.graph = cache.buffers, None
            return outputs
        if self.graph is None:
            self.graph = _Graph(self.model, input_ids, inputs | {"attention_mask": None, "position_ids": None})
        return self.graph.replay(input_ids)


class _Graph:
    def __init__(self, model: nn.Module, input_ids: Tensor, inputs: dict[str, object]) -> None:
        self.input_ids, self.graph, stream = input_ids.clone(), torch.cuda.CUDAGraph(), _stream(input_ids.device)
        capture = torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local")
        with _CAPTURING, torch.cuda.device(input_ids.device), capture:
            self.outputs = model(input_ids=self.input_ids, **inputs)

    def replay(self, input_ids: Tensor) -> CausalLMOutputWithPast:
        """Run a step. The outputs are copies, since the next replay overwrites the graph's own."""
        self.input_ids.copy_(input_ids)
        self.graph.replay()
        outputs = self.outputs
        hidden_states = outputs.hidden_states and tuple(t.clone() for t in outputs.hidden_states)
        return type(outputs)(logits=outputs.logits.clone(), hidden_states=hidden_states, **{CACHE: outputs[CACHE]})


def _warm_up(model: nn.Module, input_ids: Tensor, inputs: dict[str, object]) -> CausalLMOutputWithPast:
    """Run a step on the stream that will be captured, so that libraries make their workspaces outside the graph."""
    current, stream = torch.cuda.current_stream(input_ids.device), _stream(input_ids.device)
    with _CAPTURING:
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            outputs = model(input_ids=input_ids, **inputs)
        current.wait_stream(stream)
    return outputs


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream that a device captures on. cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
