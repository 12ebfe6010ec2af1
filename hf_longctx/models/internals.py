"""The calls of models and checkpoints into private parts of other libraries. generation.py has those of `generate`."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import cached_file

from hf_longctx.layers.contract import AttentionKernel
from hf_longctx.messages import InputError
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern, reference


def attention_kernel(model: PreTrainedModel) -> AttentionKernel:
    """The function that the model's `attn_implementation` stands for."""
    chosen = model.config._attn_implementation or "sdpa"
    if chosen in ("sdpa", "eager"):
        return attention if chosen == "sdpa" else reference
    if "flash" not in chosen:  # others would ignore the boundaries
        raise InputError(f"attn_implementation={chosen!r} is not supported. Use sdpa, eager or a flash attention.")

    def varlen(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, pattern: Pattern) -> Tensor:
        q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
        sizes = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}
        options = {"scaling": pattern.scale, "sliding_window": pattern.window, "is_causal": True}
        return ALL_ATTENTION_FUNCTIONS[chosen](model, q, k, v, None, **sizes, **options)[0][0]

    return functools.partial(attention, varlen=varlen)


def is_compiled(model: nn.Module) -> bool:
    return model._compiled_call_impl is not None or hasattr(model.forward, "_torchdynamo_orig_callable")


def mark_static(tensor: Tensor) -> None:
    """Promise that the tensor stays at its address, which lets torch.compile's CUDA graphs write to it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def wrap_checkpoints(model: PreTrainedModel, wrapper: Callable[..., object]) -> None:
    """Make each checkpointed layer call `wrapper(checkpoint, …)` in place of `checkpoint(…)`."""
    for module in model.modules():
        if checkpoint := getattr(module, "_gradient_checkpointing_func", None):
            module._gradient_checkpointing_func = functools.partial(wrapper, checkpoint)


def set_key_mapping(model: PreTrainedModel, mapping: dict[str, str]) -> None:
    """Make `PeftModel.from_pretrained` rename an adapter's weights as it loads them onto this model."""
    model._checkpoint_conversion_mapping = mapping


def save_as_published(model: PreTrainedModel) -> None:
    """Make a stock model save its weights as its family's checkpoints hold them, such as one matrix for each expert.

    It would otherwise save them in the form that it was loaded from.
    """
    model._weight_conversions = None


def optional_file(source: str, name: str, hub: Mapping[str, object]) -> str | None:
    """The local path of one of a checkpoint's files, or None if it has no such file."""
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
