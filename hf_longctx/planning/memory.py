"""Peak memory of a training step on one device, with AdamW and one row per batch.

Each layer's spec counts its own activations. `python -m benchmarks.memory` compares the totals with measured peaks.
"""

import math
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_longctx.layers.contract import PER_TOKEN
from hf_longctx.layers.tiles import CPU_TILE_BYTES, TILE_BYTES
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.features import supports
from hf_longctx.ops.logprobs import CHUNK_BYTES, CPU_CHUNK_BYTES
from hf_longctx.planning.stock import cached_numbers, expert_weights, layer_bytes

_HEAP_SLACK = 112 << 20  # freed blocks that the C library holds on to, as measured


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
    bits: int | None = None  # of the linear layers' weights, if they are quantised
    frozen: bool = False  # none of the model's own weights trains, with a LoRA or without one

    @property
    def trains_weights(self) -> bool:
        return not (self.frozen or self.lora_rank)

    @property
    def dtype(self) -> torch.dtype:
        """The type that products are computed in."""
        return torch.float32 if self.itemsize == 4 else torch.bfloat16


def cache_bytes(config: PreTrainedConfig, length: int, source_length: int, itemsize: int) -> dict[str, int]:
    """The bytes that `generate` keeps for one row."""
    if config.is_encoder_decoder:
        layers, width = _decoder_layers(config), config.num_attention_heads * _head_dim(config)
        return {"keys_and_values": 2 * layers * width * (length + source_length) * itemsize, "recurrent_state": 0}
    if not supports(config, "layers"):
        return {"keys_and_values": cached_numbers(config, length) * itemsize, "recurrent_state": 0}
    sizes = {"keys_and_values": 0, "recurrent_state": 0}
    for layer in config.layer_specs():
        for name, shape in layer.mixer.state_shapes(length).items():
            each = 4 if name in layer.mixer.float32_states else itemsize
            sizes["keys_and_values" if name in PER_TOKEN else "recurrent_state"] += math.prod(shape) * each
    return sizes


def training_bytes(model: PreTrainedModel, length: int, source_length: int, setup: Setup) -> dict[str, int]:
    """What is in use at the peak, by kind."""
    config, sizes = model.config, [p.numel() for p in model.parameters()]
    weights = trained = sum(sizes) * setup.weight_itemsize
    largest = max(sizes) * setup.weight_itemsize  # of the tensors that are trained
    if not setup.trains_weights:
        linears = [m for name, m in model.named_modules() if isinstance(m, nn.Linear) and name != "lm_head"]
        widths = sum(m.in_features + m.out_features for m in linears)
        widths += sum(len(p) * sum(p.shape[1:]) for _, p in expert_weights(model))
        trained, largest = 4 * setup.lora_rank * widths, 0
        weights += trained
        if setup.bits:  # the scales take an eighth of a bit, and a layer is unpacked while it is used
            packed = [m.weight.numel() for m in linears]
            weights -= round(sum(packed) * (setup.weight_itemsize - (setup.bits + 1 / 8) / 8))
            weights += 2 * max(packed) * setup.weight_itemsize
    tables = config.vocab_size * config.hidden_size * (1 if getattr(config, "tie_word_embeddings", False) else 2)
    layer = (sum(sizes) - tables) // config.num_hidden_layers
    # FSDP gathers the root and two layers. Autocast keeps a copy of every weight that it has cast.
    cast = 0 if setup.itemsize == setup.weight_itemsize else sum(sizes)
    copies = tables + 2 * layer if setup.shards > 1 else cast
    if config.is_encoder_decoder:
        kept, working = _encoder_decoder(config, length, source_length, setup)
    elif supports(config, "layers"):
        kept, working = _by_specs(config, length, setup)
    else:
        kept, working = _by_modules(model, length, setup)
    update = 2 * largest if setup.on_cpu else trained // setup.shards  # a CPU updates one tensor at a time
    return {
        "weights": weights // setup.shards,
        "gradients": trained // setup.shards,
        "optimizer": 2 * trained // setup.shards,
        "activations": kept,
        "working": max(working + copies * setup.itemsize, update - kept) + (_HEAP_SLACK if setup.on_cpu else 0),
    }


def host_bytes(config: PreTrainedConfig, length: int, setup: Setup) -> int:
    """The checkpoints that one device offloads. Rounding up their last blocks adds a few MiB to each."""
    tokens = -(-length // setup.sequence_parallel_size)
    return _stream(config, setup) * config.num_hidden_layers * tokens if setup.offload else 0


def loading_bytes(model: PreTrainedModel, setup: Setup) -> int:
    """The weights that a rank holds on the host while it loads them. Our backbone shards or quantises by layer."""
    weights = model.num_parameters()
    if supports(model.config, "layers") and (setup.shards > 1 or setup.bits):
        layers = [sum(p.numel() for p in layer.parameters()) for layer in model.model.layers]
        weights -= sum(layers) - max(layers)
    return weights * setup.weight_itemsize


def _stream(config: BackboneConfig, setup: Setup) -> int:
    """The residual stream's bytes per token. It has the embeddings' type, which FSDP casts and autocast does not."""
    embeddings = setup.weight_itemsize if setup.shards == 1 else setup.itemsize
    return config.hidden_size * (4 if getattr(config, "residual_in_fp32", False) else embeddings)


def _by_specs(config: BackboneConfig, length: int, setup: Setup) -> tuple[int, int]:
    """The bytes that forward keeps, and the most that backward adds to them."""
    tokens = min(-(-length // setup.sequence_parallel_size), setup.chunk_size or length)
    stream, layers = _stream(config, setup), config.layer_specs()
    mixers = [spec.mixer.activations(setup.itemsize, setup.on_cpu) for spec in layers]
    parts = [spec.feed_forward for spec in layers if spec.feed_forward]
    mlps = [part.activations(setup.itemsize, setup.on_cpu) for part in parts]
    if setup.checkpointing:
        kept = stream * (1 if setup.offload else len(layers)) * tokens
        tile = max((mlp.kept for mlp in mlps), default=0) * tokens
        if not any(part.routes for part in parts):
            tile = min(tile, CPU_TILE_BYTES if setup.on_cpu else TILE_BYTES)
        tile = 3 * tile // 2 + setup.trains_weights * 6 * max((part.weights() for part in parts), default=0)
        layer = max(mixer.kept + max(mixer.added, 3 * stream + tile // tokens) for mixer in mixers)
    else:
        kept = (sum(mixer.kept + stream for mixer in mixers) + sum(mlp.kept + 2 * stream for mlp in mlps)) * tokens
        layer = max(part.added for part in (*mixers, *mlps))
    layer += 2 * stream
    if tokens < length and setup.chunk_size:
        cache = cache_bytes(config, length, 0, setup.itemsize)
        attention = max(1, len(config.attention_layers))
        kept += cache["recurrent_state"] * -(-length // tokens)
        kept += cache["keys_and_values"] * (3 * attention + 4) // attention
    return _with_loss(config, length, tokens, setup, kept, layer * tokens)


def _by_modules(model: PreTrainedModel, length: int, setup: Setup) -> tuple[int, int]:
    """The same for a decoder whose layers have no specs."""
    tokens, stream = -(-length // setup.sequence_parallel_size), _stream(model.config, setup)
    layers = layer_bytes(model, setup.itemsize, tokens if setup.checkpointing else 0, setup.on_cpu)
    kept = stream * (1 if setup.offload else len(layers)) if setup.checkpointing else sum(layers)
    return _with_loss(model.config, length, tokens, setup, kept * tokens, max(layers, default=0) * tokens)


def _with_loss(
    config: BackboneConfig, length: int, tokens: int, setup: Setup, kept: int, added: int
) -> tuple[int, int]:
    """Add what lies outside the layers to their two figures."""
    logits = min(4 * config.vocab_size * tokens, CPU_CHUNK_BYTES if setup.on_cpu else CHUNK_BYTES)
    head = config.vocab_size * config.hidden_size * (4 + setup.itemsize) if setup.trains_weights else 0
    if setup.itemsize < 4:  # a CPU also holds them in float32, and a GPU's kernels work on them as they are
        logits = 2 * logits if setup.on_cpu else logits // 2
    loss = logits + head + 4 * _stream(config, setup) * tokens
    bookkeeping = length * 48 + (tokens * config.rotary_dim * 4 if config.uses_rope else 0)  # ids, labels and rotations
    return kept + bookkeeping, max(added, loss)


def _encoder_decoder(config: PreTrainedConfig, length: int, source_length: int, setup: Setup) -> tuple[int, int]:
    """The same for an encoder-decoder in stock transformers, which builds full logits, and for T5 full scores."""
    width, mlp = config.d_model, getattr(config, "d_ff", None) or config.decoder_ffn_dim
    scores = config.num_attention_heads * (4 + 2 * setup.itemsize) if config.model_type == "t5" else 0
    encoder = source_length * ((10 * width + 2 * mlp) * setup.itemsize + scores * source_length)
    decoder = length * ((15 * width + 2 * mlp) * setup.itemsize + scores * (length + source_length))
    layers = config.num_hidden_layers, _decoder_layers(config)
    logits = 12 * config.vocab_size * length
    if setup.checkpointing:
        return (layers[0] * source_length + layers[1] * length) * width * 4, max(logits, 3 * max(encoder, decoder) // 2)
    return layers[0] * encoder + layers[1] * decoder, logits


def _decoder_layers(config: PreTrainedConfig) -> int:
    return getattr(config, "num_decoder_layers", None) or config.decoder_layers


def _head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "d_kv", None) or config.d_model // config.num_attention_heads
