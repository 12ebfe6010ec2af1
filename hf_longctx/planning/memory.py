"""Peak memory of a training step on one device, with AdamW and one row per batch.

The counts of live activations per token are what the layers' code keeps. `python -m benchmarks.memory` compares the
totals with measured peaks.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_longctx.layers.tiles import CPU_TILE_BYTES, TILE_BYTES
from hf_longctx.models.config import BackboneConfig
from hf_longctx.ops.logprobs import CHUNK_BYTES, CPU_CHUNK_BYTES
from hf_longctx.ops.selective_scan.op import CHUNK
from hf_longctx.ops.selective_scan.op import SPAN as SCAN_SPAN
from hf_longctx.ops.ssd.op import SPAN as SSD_SPAN

_HEAP_SLACK = 160 << 20  # freed blocks that the C library holds on to, as measured


@dataclass(frozen=True)
class Setup:
    itemsize: int = 2  # of activations
    weight_itemsize: int = 4  # and of gradients and AdamW's states; LoRA's are float32
    lora_rank: int = 0
    checkpointing: bool = True
    offload: bool = False  # checkpoints lie in host memory
    chunk_size: int | None = None
    shards: int = 1  # FSDP's
    sequence_parallel_size: int = 1
    on_cpu: bool = False


def cache_bytes(config: Any, length: int, source_length: int, itemsize: int) -> dict[str, int]:
    """Of one row in `generate`."""
    if config.is_encoder_decoder:
        layers, width = _decoder_layers(config), config.num_attention_heads * _head_dim(config)
        return {"keys_and_values": 2 * layers * width * (length + source_length) * itemsize, "recurrent_state": 0}
    keys = state = 0
    for layer, kind in enumerate(config.mixers):
        if kind == "attention":
            pattern, width = config.attention_pattern(layer), config.num_key_value_heads * config.head_dim
            tokens = min(length, pattern.window - 1 + pattern.sinks) if pattern.window else length
            keys += (3 if pattern.sinks or pattern.neighbors else 2) * width * tokens * itemsize
            convolved = config.num_attention_heads * config.head_dim + 2 * width
            state += max(config.attention_conv_kernel - 1, 0) * convolved * itemsize
        else:
            size = getattr(config, f"{kind}_state_size")
            convolved = config.mamba_channels + 2 * config.mamba2_groups * size * (kind == "mamba2")
            state += 4 * config.mamba_channels * size + (config.mamba_conv_kernel - 1) * convolved * itemsize
    return {"keys_and_values": keys, "recurrent_state": state}


def training_bytes(model: Any, length: int, source_length: int, setup: Setup) -> dict[str, int]:
    """What is in use at the peak, by kind."""
    config, sizes = model.config, [p.numel() for p in model.parameters()]
    trained, each = sum(sizes), setup.weight_itemsize
    if setup.lora_rank:
        linears = [m for name, m in model.named_modules() if isinstance(m, nn.Linear) and name != "lm_head"]
        trained, each = setup.lora_rank * sum(m.in_features + m.out_features for m in linears), 4
    table = config.vocab_size * config.hidden_size
    tables = table * (1 if config.tie_word_embeddings else 2)
    layer = (sum(sizes) - tables) // config.num_hidden_layers
    # FSDP gathers the root and two layers. Autocast keeps a copy of every weight that it has cast.
    copies = (tables + 2 * layer) if setup.shards > 1 else sum(sizes) * (setup.itemsize != setup.weight_itemsize)
    kept, working = (_ours if isinstance(config, BackboneConfig) else _stock)(config, length, source_length, setup)
    update = trained * each // setup.shards if not setup.on_cpu else 2 * max(sizes) * each * (not setup.lora_rank)
    return {
        "weights": (sum(sizes) * setup.weight_itemsize + trained * each * bool(setup.lora_rank)) // setup.shards,
        "gradients": trained * each // setup.shards,
        "optimizer": 2 * trained * each // setup.shards,
        "activations": kept,
        "working": max(working + copies * setup.itemsize, update - kept) + _HEAP_SLACK * setup.on_cpu,
    }


def host_bytes(config: Any, length: int, setup: Setup) -> int:
    """The checkpoints that one device offloads. Rounding up their last blocks adds a few MiB to each."""
    tokens = -(-length // setup.sequence_parallel_size)
    return _stream(config, setup) * config.num_hidden_layers * tokens if setup.offload else 0


def _stream(config: Any, setup: Setup) -> int:
    """The residual stream's bytes per token. It has the embeddings' type, which FSDP casts and autocast does not."""
    embeddings = setup.weight_itemsize if setup.shards == 1 else setup.itemsize
    return config.hidden_size * (4 if config.residual_in_fp32 else embeddings)


def _ours(config: Any, length: int, _: int, setup: Setup) -> tuple[int, int]:
    """The bytes that forward keeps, and the most that backward adds to them."""
    tokens = min(-(-length // setup.sequence_parallel_size), setup.chunk_size or length)
    stream = _stream(config, setup)
    mixers = {kind: _mixer(config, kind, setup) for kind in config.mixers}
    mlp = 4 * config.intermediate_size * setup.itemsize
    if setup.checkpointing:
        kept = stream * (1 if setup.offload else len(config.mixers)) * tokens
        tile = min(mlp * tokens, CPU_TILE_BYTES if setup.on_cpu else TILE_BYTES)
        tile = 3 * tile // 2 + 3 * config.hidden_size * config.intermediate_size * 6 * (not setup.lora_rank)
        layer = max(max(saved + extra, saved + 3 * stream + tile // tokens) for saved, extra in mixers.values())
    else:
        mlps = sum(map(config.has_mlp, range(config.num_hidden_layers)))
        kept = (sum(mixers[kind][0] + stream for kind in config.mixers) + (mlp + 2 * stream) * mlps) * tokens
        layer = max(mlp // 2, *(extra for _, extra in mixers.values()))
    layer += 2 * stream
    if tokens < length and setup.chunk_size:
        cache = cache_bytes(config, length, 0, setup.itemsize)
        attention = max(1, config.mixers.count("attention"))
        kept += cache["recurrent_state"] * -(-length // tokens)
        kept += cache["keys_and_values"] * (3 * attention + 4) // attention

    logits = min(4 * config.vocab_size * tokens, CPU_CHUNK_BYTES if setup.on_cpu else CHUNK_BYTES)
    head = config.vocab_size * config.hidden_size * (4 + setup.itemsize) * (not setup.lora_rank)
    if setup.itemsize < 4:  # a CPU also holds them in float32, and a GPU's kernels work on them as they are
        logits = 2 * logits if setup.on_cpu else logits // 2
    loss = logits + head + 4 * stream * tokens
    bookkeeping = length * 48 + (tokens * config.rotary_dim * 4 if config.uses_rope else 0)  # ids, labels and rotations
    return kept + bookkeeping, max(layer * tokens, loss)


def _mixer(config: Any, kind: str, setup: Setup) -> tuple[int, int]:
    """Per token: the bytes that a mixer keeps for backward, and the most that backward adds."""
    hidden, item = config.hidden_size, setup.itemsize
    widened = 4 * (setup.on_cpu and item < 4)  # the CPU kernels copy half precision to float32
    if kind == "attention":
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        return (hidden + 3 * queries + 2 * keys) * item, (hidden + 3 * queries + 2 * keys) * item + hidden * widened
    channels = config.mamba_channels
    if kind == "mamba1":
        state = channels * config.mamba1_state_size * 4
        states = state // (CHUNK if setup.on_cpu else SCAN_SPAN)
        # On a GPU: five states a span, a float32 for each channel, and a part of B's and C's gradients for every 32.
        walks = 0 if setup.on_cpu else 5 * states + 4 * channels + 2 * state // 32
        return (hidden + 5 * channels) * item + states, 4 * channels * item + 5 * channels * widened + walks
    selection, state = 2 * config.mamba2_groups * config.mamba2_state_size, channels * config.mamba2_state_size
    kept = (hidden + 5 * channels + 2 * selection) * item + (0 if setup.on_cpu else state * 4 // SSD_SPAN)
    # Backward records the state at each chunk, and on a GPU its gradient too.
    recorded = state * 4 // 64 if setup.on_cpu else 2 * state * item // (128 // item)
    return kept, (channels + selection) * item + 3 * channels * widened + recorded


def _stock(config: Any, length: int, source_length: int, setup: Setup) -> tuple[int, int]:
    """An encoder-decoder in stock transformers, which builds full logits, and for T5 full scores too."""
    width, mlp = config.d_model, getattr(config, "d_ff", None) or config.decoder_ffn_dim
    scores = config.num_attention_heads * (4 + 2 * setup.itemsize) * (config.model_type == "t5")
    encoder = source_length * ((10 * width + 2 * mlp) * setup.itemsize + scores * source_length)
    decoder = length * ((15 * width + 2 * mlp) * setup.itemsize + scores * (length + source_length))
    layers = config.num_hidden_layers, _decoder_layers(config)
    logits = 12 * config.vocab_size * length
    if setup.checkpointing:
        return (layers[0] * source_length + layers[1] * length) * width * 4, max(logits, 3 * max(encoder, decoder) // 2)
    return layers[0] * encoder + layers[1] * decoder, logits


def _decoder_layers(config: Any) -> int:
    return getattr(config, "num_decoder_layers", None) or config.decoder_layers


def _head_dim(config: Any) -> int:
    return getattr(config, "d_kv", None) or config.d_model // config.num_attention_heads
