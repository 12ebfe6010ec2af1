"""Takes a stock model into the package, and proves on a few tokens that this has changed none of its results."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.compat import CACHE
from hf_longctx.models.decoder import Decoder, input_device
from hf_longctx.models.stock import attention
from hf_longctx.models.stock.causal_lm import StockCausalLM, adopt
from hf_longctx.models.stock.config import refusal
from hf_longctx.models.stock.rotary import has_rotary
from hf_longctx.ops.logprobs import Finish

_FIRST, _SECOND = 5, 8  # tokens in the two documents
# The median over the tokens counts, since rounding can send one of them to another expert.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1


def adopt_and_probe(model: PreTrainedModel) -> StockCausalLM:
    """Adopt a model that has just been loaded with eager attention. If the probe finds a fault, refuse it by name."""
    try:
        with torch.no_grad():
            fault = next(_faults(model.eval()), None)
    except (ValueError, TypeError, AttributeError, IndexError, KeyError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        if attention.Visible.__name__ in str(error):
            raise refusal(model.config.model_type, "its attention needs a mask of size length × length") from error
        cause = " ".join(str(error).split())[:160].rstrip(".")
        raise refusal(model.config.model_type, f"a short pass failed ({cause})") from error
    if fault:
        raise refusal(model.config.model_type, fault)
    return model


def _faults(model: PreTrainedModel) -> Iterator[str]:
    if not has_rotary(model.base_model):
        yield "it has no rotary module that reads rope_parameters"
    ids = torch.arange(3, 3 + _FIRST + _SECOND, device=input_device(model))[None]
    first, second = (ids % model.config.vocab_size).split([_FIRST, _SECOND], 1)
    alone = [model(input_ids=document, labels=document, use_cache=False) for document in (first, second)]
    tolerance = _TOLERANCE if model.dtype.itemsize >= 4 and not _is_quantised(model) else _HALF_TOLERANCE

    def differs(found: Tensor, wanted: Tensor) -> bool:
        errors = (found.double() - wanted.double()).norm(dim=-1) / wanted.double().norm(dim=-1).clamp(min=1e-30)
        return not errors.median() <= tolerance

    if (finish := _find_finish(model, first[:, :1])) is None:
        yield "it does more to its logits than to scale and cap them"
        return
    if adopt(model, finish).config._attn_implementation != attention.NAME:
        yield "its attention is not taken from transformers' registry"
    ours = model(input_ids=second, labels=second, use_cache=False)
    if differs(ours.logits, alone[1].logits):
        yield "our attention does not give its logits"
    if differs(ours.loss[None], alone[1].loss[None]):
        yield "our loss is not its loss"

    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)]).to(ids)[None]
    packed = {"input_ids": torch.cat([first, second], 1), "position_ids": positions}
    can_differentiate = not (torch.is_inference_mode_enabled() or _is_quantised(model))
    is_changed = differs(model(**packed).logits[:, _FIRST:], alone[1].logits)
    if is_changed or (can_differentiate and Decoder(model).leaks()):
        yield "packed documents see each other"
    cache = model(input_ids=second[:, :3], use_cache=True)[CACHE]
    if differs(model(input_ids=second[:, 3:], use_cache=True, **{CACHE: cache}).logits, alone[1].logits[:, 3:]):
        yield "its cache does not give the logits of one pass"


def _is_quantised(model: PreTrainedModel) -> bool:
    return getattr(model, "is_quantized", False)


def _find_finish(model: PreTrainedModel, token: Tensor) -> Finish | None:
    """Learn how the family scales and caps its logits, by swapping the head's output for known numbers."""
    known = torch.tensor([2.0**-30, 2.0**40, -40, -3, 0.5, 7, 90])

    def swap(_: nn.Module, __: object, output: Tensor) -> Tensor:
        output = torch.zeros_like(output, dtype=torch.float32)
        output[..., : len(known)] = known
        return output

    with model.get_output_embeddings().register_forward_hook(swap):
        found = model(input_ids=token, use_cache=False).logits[0, 0, : len(known)].float().cpu()
    scale = float(found[0] / known[0])
    finish = Finish(scale, float(found[1]) if found[1] < scale * known[1] / 2 else None)
    return finish if torch.allclose(finish(known), found, rtol=1e-5, atol=0) else None
