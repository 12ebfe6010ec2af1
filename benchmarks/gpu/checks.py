"""Each kernel and each whole model at a real shape, against something that shares no kernel with it."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hf_longctx as lc
from benchmarks.gpu.setup import Size, name_of
from benchmarks.shared import texts
from hf_longctx.compat import CACHE, CHECKPOINTING
from hf_longctx.ops import check
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.check import REAL_SIZES, TOLERANCE, Sampler, relative_error
from hf_longctx.planning.memory import Setup, host_bytes
from hf_longctx.segments import Segments

Errors = dict[str, float]

# Of a whole model, whose layers' errors add up. A gradient's error is a share of its norm: rounding to
# bfloat16 alone moves Mamba-1's by 5% on the CPU's kernels.
MODEL_TOLERANCE = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SMALL_SIZES = {"groups": 1, "heads": 2, "width": 16, "size": 4}
_DENSE = ("mamba1", "mamba2", "decoder", "deltanet", "stock-class")
_NO_SCALES = {"B_scale": None, "C_scale": None}
_ONE_DOCUMENT = {"state": None, "starts": None}


class Case(NamedTuple):
    name: str
    errors: Callable[[], Errors]
    limit: float


def results(name: str, size: Size) -> Iterator[dict[str, Any]]:
    for case in _CASES[name](size):
        try:
            errors = case.errors()
        except Exception:  # whatever a compiler or a driver raises is the finding
            yield {"case": case.name, "ok": False, "fault": traceback.format_exc()[-4000:]}
            continue
        worst = max(errors, key=errors.__getitem__)
        result = {"case": case.name, "ok": errors[worst] <= case.limit, "limit": case.limit, "worst": worst}
        result["error"] = errors[worst] if math.isfinite(errors[worst]) else None
        if not result["ok"]:
            result["fault"] = ", ".join(f"{key}: {error:.1e}" for key, error in errors.items() if error > case.limit)
        yield result
        torch.cuda.empty_cache()  # other checks share the card


def _sampler(op: str, size: Size, dtype: torch.dtype, batch: int, length: int) -> Sampler:
    sizes = size.pick(REAL_SIZES[op], _SMALL_SIZES)
    return Sampler(batch=batch, length=length, device=size.like.device, dtype=dtype, **sizes)


def _op_case(op: str, name: str, sampler: Sampler, changes: dict[str, Any], **options: Any) -> Case:
    def errors() -> Errors:
        return check.errors(op, getattr(sampler, op)()._replace(**changes), **options)

    title = f"{name}, {sampler.batch}×{sampler.length}, {name_of(sampler.dtype)}"
    return Case(title, errors, TOLERANCE[sampler.dtype])


def _recurrence(op: str, as_in_a_layer: dict[str, Any], size: Size) -> Iterator[Case]:
    for dtype in size.dtypes:
        sampler = _sampler(op, size, dtype, *size.pick((2, 300), (1, 9)))
        yield _op_case(op, "packed, from a state", sampler, as_in_a_layer)
    sampler = _sampler(op, size, size.like.dtype, 1, size.pick(8200, 10))
    whole = as_in_a_layer | _ONE_DOCUMENT | ({"lengths": None} if op == "causal_conv" else {})
    yield _op_case(op, "one document", sampler, whole, against="torch")
    yield _op_case(op, "one document, forward alone", sampler, whole, against="torch", gradients=False)


def _norm(size: Size) -> Iterator[Case]:
    rms = {"bias": None, "center": False}
    for dtype in size.dtypes:
        sampler = _sampler("add_norm", size, dtype, *size.pick((2, 2001), (1, 3)))
        yield _op_case("add_norm", "RMS after a residual", sampler, rms | {"gate": None})
        yield _op_case("add_norm", "RMS after a gate", sampler, rms | {"residual": None})
        yield _op_case("add_norm", "LayerNorm after both", sampler, {})


def _one_token(size: Size) -> Iterator[Case]:
    changes = {
        "selective_scan": _NO_SCALES | {"starts": None},
        "ssd": {"starts": None},
        "causal_conv": {"starts": None, "lengths": None},
        "add_norm": {"bias": None, "center": False, "residual": None},
    }
    for op in changes:
        for batch in size.pick((1, 5), (2,)):
            yield _op_case(op, op, _sampler(op, size, size.like.dtype, batch, 1), changes[op], gradients=False)


def _attention(size: Size) -> Iterator[Case]:
    """With gradients, except for one token, which then takes the path of decoding."""
    length, cached, window = size.pick((700, 333, 128), (14, 7, 4))
    starts = torch.zeros(2, length, dtype=torch.bool, device=size.like.device)
    starts[0, 1], starts[0, length // 2], starts[1, length // 7] = True, True, True
    past = torch.tensor([cached, cached // 3], device=starts.device)
    inputs = {  # the tokens, and the keys that are cached before them
        "whole rows": (partial(Segments, 2, length), 0),
        "packed": (partial(Segments, 2, length, starts), 0),
        "cached": (partial(Segments, 2, length), cached),
        "cached and packed": (partial(Segments, 2, length, starts, past=past), cached),
        "one token": (partial(Segments, 2, 1), cached),
        "one token, padded cache": (partial(Segments, 2, 1, past=past), cached),
    }
    patterns = {"full": Pattern(0.125), "window": Pattern(0.125, window), "sinks": Pattern(0.125, window, 3)}
    for dtype in size.dtypes:
        sampler = _sampler("attention", size, dtype, 2, length)
        for name, (new_segments, earlier) in inputs.items():
            for kind, pattern in patterns.items():
                segments = new_segments()  # they remember what attention has worked out, for one forward pass
                errors = partial(check.attention_errors, sampler, segments, pattern, earlier, segments.length > 1)
                yield Case(f"{name}, {kind}, {name_of(dtype)}", errors, TOLERANCE[dtype])


def _loss(size: Size) -> Iterator[Case]:
    for dtype in size.dtypes:
        sampler = _sampler("loss", size, dtype, 1, size.pick(2900, 5))  # more than one chunk
        yield Case(f"{sampler.length} tokens, {name_of(dtype)}", partial(check.loss_errors, sampler), TOLERANCE[dtype])


def _pair(kind: str, size: Size, layers: int = 2, **fields: Any) -> tuple[Any, Any]:
    """Stock's model and ours, in float32 with the same weights. Stock's Mamba-2 needs gigabytes for a usual chunk."""
    fields |= {"chunk_size": 32} if kind == "mamba2" else {}
    stock = size.model(kind, layers)._replace(vocabulary=size.pick(4096, 64)).stock(torch.float32, **fields)
    if kind == "deltanet":  # its random decays are so fast that their gradients are mostly rounding
        for layer in stock.model.layers:
            torch.nn.init.constant_(layer.linear_attn.dt_bias, -4)
    ours = lc.from_checkpoint(stock)
    return stock.to(size.like.device), ours.to(size.like.device)


def _gradients(model: Any, loss: Tensor) -> dict[str, Tensor]:
    names, weights = zip(*model.named_parameters())
    return {"loss": loss.detach(), **dict(zip(names, torch.autograd.grad(loss, weights)))}


def _norm_errors(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> Errors:
    shares = {name: (found[name] - x).norm() / x.norm().clamp(min=1e-30) for name, x in wanted.items()}
    return {name: float(share.nan_to_num(math.inf)) for name, share in shares.items()}


def _step(kind: str, size: Size, dtypes: Sequence[torch.dtype] = (), **fields: Any) -> Iterator[Case]:
    """The loss and gradients of a packed row, against stock's in float32 on each document alone."""
    stock, ours = _pair(kind, size, **fields)
    documents = [torch.randint(ours.config.vocab_size, (n,)) for n in size.pick((290, 37, 200), (6, 3))]
    predicted = sum(len(ids) - 1 for ids in documents)
    for ids in documents:
        row = ids[None].to(size.like.device)
        (stock(row, labels=row, use_cache=False).loss * (len(ids) - 1) / predicted).backward()
    with torch.no_grad():  # the conversion of weights also gives the gradients our names
        for weight in stock.parameters():
            weight.copy_(weight.grad)
    wanted = {name: x.detach().to(size.like.device) for name, x in lc.from_checkpoint(stock.cpu()).named_parameters()}
    batch = lc.PackingCollator()([{"input_ids": ids} for ids in documents])
    options = {"balance_experts": False} if kind == "experts" else {}  # that loss differs for a document alone

    def errors(dtype: torch.dtype) -> Errors:
        with torch.autocast(size.like.device.type, dtype, enabled=dtype != torch.float32):
            loss = ours.train()(**{name: x.to(size.like.device) for name, x in batch.items()}, **options).loss
        return _norm_errors(_gradients(ours, loss), wanted)

    for dtype in dtypes or size.dtypes:
        yield Case(f"gradients of a packed row, {name_of(dtype)}", partial(errors, dtype), MODEL_TOLERANCE[dtype])


def _experts(size: Size) -> Iterator[Case]:
    """Half precision would send some tokens to other experts, so there each token takes them all."""
    yield from _step("experts", size, [torch.float32])
    if size.like.dtype != torch.float32:
        every = size.model("experts").shape["num_experts"]
        yield from _step("experts", size, [size.like.dtype], num_experts_per_tok=every)


def _recall(kind: str, size: Size) -> Iterator[Case]:
    """A few steps of recall training. What they leave must run as its export does in stock transformers."""
    length, steps = size.pick(2048, 256), 10

    def errors() -> Errors:
        tokenizer, documents = texts.of_random_words(length)
        fields = {"max_position_embeddings": length, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
        stock = size.model(kind, 2)._replace(vocabulary=len(tokenizer)).stock(torch.float32, **fields)
        model = lc.from_checkpoint(stock).to(size.like.device)
        before = [weight.clone() for weight in model.parameters()]
        log = lc.train_recall(model, tokenizer, documents, 4 * length, steps=steps)
        ids = torch.randint(len(tokenizer), (1, length + 100), device=size.like.device)
        with torch.no_grad():
            found, wanted = model.eval()(ids).logits, lc.to_stock(model).to(ids.device).eval()(ids).logits
        return {
            "a loss is missing or not finite": float(not log or not all(math.isfinite(line["loss"]) for line in log)),
            "no weight changed": float(all(map(torch.equal, before, model.parameters()))),
            "logits": relative_error(found, wanted),
        }

    yield Case(f"{steps} steps, from {length} to {4 * length} tokens", errors, MODEL_TOLERANCE[torch.float32])


def _offload(size: Size) -> Iterator[Case]:
    model, on_gpu = _pair("decoder", size, layers=6)[1].train(), size.like.is_cuda
    # A layer's input is then just over a power of two in bytes, where rounding up would cost the most.
    ids = torch.randint(model.config.vocab_size, (1, size.pick(7700, 9)), device=size.like.device)
    kept: dict[bool, int] = {}  # on the card after forward, by whether the step offloads

    def step(offload: bool) -> dict[str, Tensor]:
        getattr(model, f"{CHECKPOINTING}_enable")(offload=offload)
        before = torch.cuda.memory_allocated() if on_gpu else 0
        with torch.autocast(ids.device.type, size.like.dtype, enabled=on_gpu):
            loss = model(ids, labels=ids).loss
        kept[offload] = torch.cuda.memory_allocated() - before if on_gpu else 0
        return _gradients(model, loss)

    def memory() -> Errors:
        planned = host_bytes(model.config, ids.shape[1], Setup(offload=True))
        step(offload=False)  # the first step also allocated cuBLAS's workspace
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return {"pinned bytes": abs(pinned / planned - 1), "freed bytes": abs((kept[False] - kept[True]) / planned - 1)}

    # Attention's backward pass adds up in no fixed order, so that two steps differ by roundings.
    yield Case("gradients", lambda: _norm_errors(wanted=step(False), found=step(True)), TOLERANCE[size.like.dtype])
    if on_gpu and not size.small:
        yield Case("memory, off the plan by", memory, 0.1)


def _static(kind: str, size: Size) -> Iterator[Case]:
    """The logits of decoding with the static cache, against those of the default cache on the same tokens."""
    length, new = size.pick((150, 12), (3, 4))

    @torch.no_grad()
    def errors(dtype: torch.dtype) -> Errors:
        model = _pair(kind, size)[1].to(dtype).eval()
        options = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None, "cache_implementation": "static"}
        found = {}
        for call in size.pick(("first", "second"), ("first",)):  # the second may reuse a graph and a cache
            prompt = torch.randint(3, model.config.vocab_size, (size.pick(2, 1), length), device=size.like.device)
            static = model.generate(prompt, return_dict_in_generate=True, output_logits=True, **options)
            output = model(prompt, use_cache=True)
            for index in range(new):
                found[f"{call} call, token {index}"] = relative_error(static.logits[index], output.logits[:, -1])
                output = model(static.sequences[:, length + index, None], **{CACHE: output[CACHE]})
        return found

    for dtype in size.dtypes:
        yield Case(f"logits of {new} tokens, {name_of(dtype)}", partial(errors, dtype), TOLERANCE[dtype])


_CASES: dict[str, Callable[[Size], Iterator[Case]]] = {
    "check-scan": partial(_recurrence, "selective_scan", _NO_SCALES),
    "check-ssd": partial(_recurrence, "ssd", {}),
    "check-delta": partial(_recurrence, "delta_rule", {}),
    "check-conv": partial(_recurrence, "causal_conv", {}),
    "check-norm": _norm,
    "check-loss": _loss,
    "check-one-token": _one_token,
    "check-attention": _attention,
    "check-offload": _offload,
    **{f"check-step-{kind}": partial(_step, kind) for kind in _DENSE},
    "check-step-experts": _experts,
    **{f"check-recall-{kind}": partial(_recall, kind) for kind in ("decoder", "stock-class")},
    **{f"check-static-{kind}": partial(_static, kind) for kind in ("mamba1", "mamba2", "decoder", "hybrid")},
}
