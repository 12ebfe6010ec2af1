"""The configs of the decoder and the hybrid. Their docstrings describe each field."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from hf_longctx.compat import CACHE_NAMES
from hf_longctx.layers.block import FEED_FORWARDS, MIXERS, LayerSpec
from hf_longctx.layers.contract import FeedForwardSpec, MixerSpec, Spec, check_positive
from hf_longctx.layers.norm import NORM_TYPES
from hf_longctx.layers.rope import ROPE_TYPES
from hf_longctx.messages import InputError, nearest, unknown
from hf_longctx.ops.attention.reference import Pattern

FORMAT_VERSION = 1
Filled = TypeVar("Filled", bound=Spec | LayerSpec)
_OTHER_SPELLINGS = {
    **dict.fromkeys(("num_layers", "n_layers", "n_layer"), "num_hidden_layers"),
    **dict.fromkeys(("n_heads", "n_head"), "num_attention_heads"),
    **dict.fromkeys(("d_model", "n_embd"), "hidden_size"),
    "rms_norm_eps": "norm_eps",
}
_SELF_EXTEND = ("neighbor_window", "group_size", "trained_length")

# Each is called with a config and the folder that it is about to be saved in.
BEFORE_SAVE: list[Callable[["BackboneConfig", Path], None]] = []


class Reach:
    """How far a model reads. Our configs and those of stock classes answer this in the same way."""

    if TYPE_CHECKING:
        extension: dict[str, Any] | None
        max_position_embeddings: int
        num_hidden_layers: int

        def window_of(self, layer: int) -> int | None: ...

        @property
        def attention_layers(self) -> list[int]: ...

        @property
        def use_rope(self) -> bool: ...

        @property
        def full_attention_layers(self) -> list[int]: ...

    @property
    def context_length(self) -> int:
        """How far the model is set up to read. Dynamic RoPE leaves `max_position_embeddings` at the trained length."""
        return self.extension["max_length"] if self.extension else self.max_position_embeddings

    @property
    def length_limit(self) -> int | None:
        """The context length, if the model has RoPE outside a window. Nothing else sets a limit."""
        return self.context_length if self.use_rope and self.full_attention_layers else None

    @property
    def window_limit(self) -> int | None:
        """The widest window, if all layers are attention with a window, as in Mistral 7B v0.1 and Phi-3-mini-4k."""
        windows = [window for layer in self.attention_layers if (window := self.window_of(layer))]
        return max(windows, default=None) if len(windows) == self.num_hidden_layers else None

    @property
    def attended_length(self) -> int:
        """The context length, or less if windows hide all that lies further back."""
        return min(self.context_length, self.window_limit or self.context_length)


class BackboneConfig(PreTrainedConfig, Reach):
    """What both kinds of model share. A size of 0 stands for the one that follows from the other fields."""

    keys_to_ignore_at_inference: ClassVar[list[str]] = list(CACHE_NAMES)

    format_version: int = FORMAT_VERSION
    vocab_size: int = 32000
    hidden_size: int = 768
    num_hidden_layers: int = 12
    tie_word_embeddings: bool = False
    initializer_range: float | int = 0.02
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    norm_type: str = "rms"
    norm_eps: float = 1e-5
    residual_in_fp32: bool = False
    embedding_multiplier: float | int = 1.0
    residual_multiplier: float | int = 1.0
    final_multiplier: float | int = 1.0

    intermediate_size: int = 2048
    hidden_act: str = "silu"
    mlp_bias: bool = False
    mlp_gated: bool = True
    mlp_multipliers: list[float | int] | None = None

    num_experts: int = 0
    num_experts_per_tok: int = 2
    expert_layers: list[int] | None = None
    expert_size: int = 512
    expert_input_size: int = 0
    shared_expert_size: int = 0
    shared_expert_gate: bool = False
    router_type: str = "softmax"
    router_normalized: bool = True
    router_multiplier: float | int = 1.0
    router_aux_loss_coef: float | int = 0.001
    balance_experts: bool = True

    num_attention_heads: int = 12
    num_key_value_heads: int = 0
    head_dim: int = 0
    attention_bias: bool = False
    attention_output_bias: bool | None = None
    attention_scale: float | int | None = None
    attention_conv_kernel: int = 0
    attention_gate: bool = False
    qk_norm: bool = False

    max_position_embeddings: int = 2048
    use_rope: bool = True
    rope_parameters: dict | None = None
    sliding_window: int | None = None
    window_layers: list[int] | None = None
    sink_tokens: int = 0
    window_rope: dict | None = None  # the rope_parameters of the layers that have a window, if they have their own
    self_extend: dict | None = None  # neighbor_window, group_size and trained_length

    extension: dict | None = None  # written by extend_context
    source_family: str | None = None  # written by from_checkpoint
    history: dict | None = None  # for the card: the base model, its licence, and the training runs

    if TYPE_CHECKING:
        mixers: list[str]

    def __post_init__(self, **kwargs: object) -> None:
        if self.format_version > FORMAT_VERSION:
            raise InputError(
                f"This model has format version {self.format_version}, and this hf_longctx reads up to "
                f"{FORMAT_VERSION}. Upgrade hf_longctx."
            )
        if self.transformers_version is None:  # written by hand: a saved config may hold any tool's own keys
            self._refuse_misspelt(kwargs)
        check_positive(self, "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.attention_output_bias is None:
            self.attention_output_bias = self.attention_bias
        self.rope_parameters = self.rope_parameters and dict(self.rope_parameters)  # transformers fills it in place
        super().__post_init__(**kwargs)
        self.check()

    def check(self) -> None:
        """Raise an `InputError` if the fields describe no model."""
        if self.norm_type not in NORM_TYPES:
            raise unknown("norm_type", self.norm_type, NORM_TYPES)
        if self.norm_eps < 0:
            raise InputError(f"norm_eps must not be negative, but is {self.norm_eps}.")
        if self.num_experts < 0:
            raise InputError(f"num_experts must not be negative, but is {self.num_experts}.")
        if self.expert_layers and not (self.num_experts and set(self.expert_layers) <= set(range(len(self.mixers)))):
            raise InputError("expert_layers must list layers of the model, and needs num_experts.")
        if self.attention_layers:
            self._check_positions()
        self.layer_specs()  # each spec checks its own fields

    def _check_positions(self) -> None:
        """Check the fields that an extension may change."""
        check_positive(self, "head_dim", "max_position_embeddings", "sliding_window")
        if not set(self.window_layers or ()) <= set(range(self.num_hidden_layers)):
            raise InputError(f"window_layers must list layers from 0 to {self.num_hidden_layers - 1}.")
        if self.sink_tokens < 0 or (self.sink_tokens and self.sliding_window is None):
            raise InputError("sink_tokens must not be negative, and needs a sliding_window.")
        if self.rope["rope_type"] not in ROPE_TYPES:
            raise unknown("rope_type", self.rope["rope_type"], ROPE_TYPES)
        if self.window_rope is not None:
            self._check_window_rope(self.window_rope)
        if self.use_rope and (self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim):
            raise InputError(f"RoPE needs an even number of a head's {self.head_dim} features, not {self.rotary_dim}.")
        if self.self_extend is not None:
            self._check_self_extend(self.self_extend)

    def _check_window_rope(self, given: dict[str, Any]) -> None:
        if self.sliding_window is None or given.get("rope_type") not in ROPE_TYPES or not given.get("rope_theta"):
            raise InputError("window_rope needs a sliding_window, and a known rope_type and a rope_theta of its own.")
        if given.get("partial_rotary_factor", 1.0) != self.rope.get("partial_rotary_factor", 1.0):
            raise InputError("window_rope needs the partial_rotary_factor of rope_parameters.")

    def _check_self_extend(self, given: dict[str, int]) -> None:
        if given.keys() != set(_SELF_EXTEND) or not all(isinstance(n, int) and n > 0 for n in given.values()):
            raise InputError(f"self_extend needs three whole numbers above 0: {', '.join(_SELF_EXTEND)}.")
        if given["neighbor_window"] >= given["trained_length"]:
            raise InputError(f"neighbor_window must be below the trained length, {given['trained_length']:,}.")
        if not self.use_rope or self.rope["rope_type"] in ("dynamic", "longrope"):
            raise InputError("self_extend needs RoPE whose frequencies do not depend on length.")
        if self.sink_tokens and self.window_layers is None:
            raise InputError("self_extend goes with sink_tokens only if window_layers leaves it some layers.")

    def validate_rope(self) -> None:
        if self.uses_rope:  # without it, a head may have any size
            super().validate_rope()

    @property
    def rope(self) -> dict[str, Any]:
        assert self.rope_parameters is not None  # transformers fills in the defaults
        return self.rope_parameters

    @property
    def uses_rope(self) -> bool:
        return self.use_rope and bool(self.attention_layers)

    @property
    def rope_fixed_up_to(self) -> int | None:
        """The length past which RoPE's frequencies change, or None if they do not depend on length."""
        if not self.uses_rope or self.rope["rope_type"] not in ("dynamic", "longrope"):
            return None
        is_dynamic = self.rope["rope_type"] == "dynamic"
        return self.max_position_embeddings if is_dynamic else self.rope["original_max_position_embeddings"]

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.get("partial_rotary_factor", 1.0))

    @property
    def attention_layers(self) -> list[int]:
        return [i for i, name in enumerate(self.mixers) if _mixer_kind(name).attends]

    @property
    def full_attention_layers(self) -> list[int]:
        """The layers that attend without a window. Only their states grow with the length."""
        return [index for index in self.attention_layers if not self.window_of(index)]

    def window_of(self, layer: int) -> int | None:
        return self.attention_pattern(layer).window

    def layer(self, index: int) -> LayerSpec:
        """The specs of a layer's parts, from the fields as they are now."""
        kind = _mixer_kind(self.mixers[index])
        mixer = self._fill(kind, layer_idx=index, pattern=self.attention_pattern(index) if kind.attends else None)
        part = self._feed_forward_kind(index)
        feed_forward = None if part is None else self._fill(part, layer_idx=index)
        return self._fill(LayerSpec, mixer=mixer, feed_forward=feed_forward)

    def layer_specs(self) -> list[LayerSpec]:
        return [self.layer(index) for index in range(self.num_hidden_layers)]

    def _fill(self, spec: type[Filled], **given: Any) -> Filled:
        """Make a spec from the fields of the same names. It keeps its own default for a field that is not set."""
        names = [field.name for field in dataclasses.fields(spec)]
        own = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return spec(**own | {name: value for name, value in given.items() if name in names})

    def _feed_forward_kind(self, index: int) -> type[FeedForwardSpec] | None:
        """Of the kinds that are turned on and meant for this layer, the last in the table."""
        layers = {"intermediate_size": getattr(self, "mlp_layers", None), "num_experts": self.expert_layers}
        for field, kind in reversed(FEED_FORWARDS.items()):
            listed = layers.get(field, layers["intermediate_size"])
            if (getattr(self, field, None) or 0) > 0 and (listed is None or index in listed):
                return kind
        return None

    def has_mlp(self, layer_idx: int) -> bool:
        """Whether the layer has a feed-forward part of any kind."""
        return self._feed_forward_kind(layer_idx) is not None

    def attention_pattern(self, layer_idx: int) -> Pattern:
        scale = self.head_dim**-0.5 if self.attention_scale is None else float(self.attention_scale)
        if self.sliding_window is not None and (self.window_layers is None or layer_idx in self.window_layers):
            return Pattern(scale, self.sliding_window, self.sink_tokens)
        if self.self_extend is None:
            return Pattern(scale)
        return Pattern(scale, neighbors=self.self_extend["neighbor_window"], plain=self.self_extend["trained_length"])

    def save_pretrained(self, save_directory: str | os.PathLike, *args: object, **kwargs: object) -> None:
        for prepare in BEFORE_SAVE:
            prepare(self, Path(save_directory))
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing. Loading through the stub calls this, and saving would then try to copy the package."""

    def _refuse_misspelt(self, extras: dict[str, object]) -> None:
        fields = [field.name for field in dataclasses.fields(self)]
        for name in extras:
            if name in _OTHER_SPELLINGS:
                raise InputError(f"Unknown config field {name!r}. Did you mean {_OTHER_SPELLINGS[name]!r}?")
            if nearest(name, fields, cutoff=0.88):
                raise unknown("config field", name, fields)


def _mixer_kind(name: str) -> type[MixerSpec]:
    if name not in MIXERS:
        raise unknown("mixer", name, MIXERS)
    return MIXERS[name]


@strict
class LongCtxConfig(BackboneConfig):
    """The RoPE decoder: grouped-query attention, and an MLP or experts, in every layer.

    A field that is not described here has the meaning that it has in transformers' Llama.

    The residual stream:
        norm_type, norm_eps: `rms`; `offset_rms`, which scales by 1 + weight; or `layer` for LayerNorm.
        residual_in_fp32: keeps the stream in float32.
        embedding_multiplier, residual_multiplier, final_multiplier: scale the embeddings, each mixer's and MLP's
            output, and the last hidden states.

    The MLP:
        intermediate_size: 0, which is a hybrid's default, leaves it out.
        mlp_gated: without its gate, it has two matrices.
        mlp_multipliers: two numbers, which scale the activation's input and the MLP's output.

    Experts:
        num_experts, num_experts_per_tok: the experts of a layer, and how many of them each token visits.
        expert_layers: the layers that have experts, by default all. The others have the MLP.
        expert_size: an expert's inner width. It takes the MLP's `hidden_act` and `mlp_gated`, and has no biases.
        expert_input_size: if set, tokens are projected to this width for the experts, and back afterwards.
        shared_expert_size, shared_expert_gate: one more MLP that all tokens visit, and a sigmoid gate on its output.
        router_type: `softmax`, or `sigmoid`, which scores each expert alone and lets a stored bias sway the choice.
            That bias stays in float32, and training leaves it as it is.
        router_normalized, router_multiplier: whether a token's weights sum to 1, and a factor on them after that.
        balance_experts, router_aux_loss_coef: whether the balancing loss is added, and its weight.

    Attention:
        num_key_value_heads, head_dim: 0 means a key head for each query head, and `hidden_size` divided by the heads.
        attention_bias, attention_output_bias: biases on q, k and v, and on the output, which by default follows those.
        attention_scale: multiplies the scores, by default with 1 / √head_dim.
        attention_gate: `q_proj` also gives a sigmoid gate for each head's output.
        qk_norm, attention_conv_kernel: an RMSNorm on each head of q and k, and the width of a convolution over q, k, v.
        use_rope, rope_parameters: as in transformers. The older `rope_theta` and `rope_scaling` are read too.
        sliding_window, window_layers: the last tokens that a query sees, and the layers that have it, by default all.
        sink_tokens: the document's first tokens, which stay visible beyond the window.
        window_rope: the `rope_parameters` of the layers with a window, if they have their own. Their frequencies do not
            change with length.
        self_extend: written by that method of `extend_context`.
    """

    model_type = "longctx"

    if not TYPE_CHECKING:

        @property
        def mixers(self) -> list[str]:
            return ["attention"] * self.num_hidden_layers


@strict
class LongCtxHybridConfig(BackboneConfig):
    """Recurrent layers and attention in any order.

    It has the fields of `LongCtxConfig`, and these:
        mixers: each layer's kind. With a larger `num_hidden_layers`, it is a pattern that repeats.
        mlp_layers: the layers that have an MLP if `intermediate_size` is set, by default all.

    Both Mambas:
        mamba_expand, mamba_conv_kernel: channels for each hidden feature, and the convolution's width.
        mamba_bias, mamba_conv_bias: biases on the projections, and on the convolution.

    Mamba-1:
        mamba1_state_size, mamba1_dt_rank: the state of each channel, and the rank of the step Δ. 0 is ⌈hidden_size/16⌉.
        mamba1_inner_norms: Jamba's norms on Δ, B and C.
        mamba1_weightless_norm_eps: if set, Falcon-Mamba's norms on those, which have no weights, with this epsilon.

    Mamba-2:
        mamba2_state_size, mamba2_head_dim: the state of each channel, and the channels of a head.
        mamba2_groups: the groups of heads that share B and C.
        mamba2_dt_min, mamba2_dt_max: limits on Δ.
        mamba2_norm: the output's norm is `after_gate`, `before_gate` or `none`.
        mamba2_multipliers: five numbers, which scale z, x, B, C and Δ as they leave the projection.

    The `parallel` mixer:
        attention_in_multiplier, attention_out_multiplier, mamba_in_multiplier, mamba_out_multiplier: scale the input
            and the output of each half.

    Gated DeltaNet:
        delta_key_heads, delta_value_heads, delta_key_dim, delta_value_dim: its heads and their sizes. Several value
            heads may share a key head.
        delta_conv_kernel: its convolution's width.
        delta_fused_projections: Qwen3-Next's two input projections, in place of Qwen3.5's four.

    The `short_conv` mixer:
        short_conv_kernel, short_conv_bias: its width, and biases on its convolution and its projections.
    """

    model_type = "longctx_hybrid"

    mixers: list[str] = dataclasses.field(default_factory=lambda: ["mamba1"])
    num_hidden_layers: int = 0
    intermediate_size: int = 0
    mlp_layers: list[int] | None = None

    mamba_expand: float | int = 2
    mamba_conv_kernel: int = 4
    mamba_bias: bool = False
    mamba_conv_bias: bool = True
    mamba1_state_size: int = 16
    mamba1_dt_rank: int = 0
    mamba1_inner_norms: bool = False
    mamba1_weightless_norm_eps: float | None = None
    mamba2_state_size: int = 128
    mamba2_head_dim: int = 64
    mamba2_groups: int = 1
    mamba2_dt_min: float | int = 0.0
    mamba2_dt_max: float | int | None = None
    mamba2_norm: str = "after_gate"
    mamba2_multipliers: list[float | int] | None = None

    attention_in_multiplier: float | int = 1.0
    attention_out_multiplier: float | int = 1.0
    mamba_in_multiplier: float | int = 1.0
    mamba_out_multiplier: float | int = 1.0

    delta_key_heads: int = 4
    delta_value_heads: int = 4
    delta_key_dim: int = 128
    delta_value_dim: int = 128
    delta_conv_kernel: int = 4
    delta_fused_projections: bool = False

    short_conv_kernel: int = 3
    short_conv_bias: bool = False

    def __post_init__(self, **kwargs: object) -> None:
        self.num_hidden_layers = self.num_hidden_layers or len(self.mixers)
        if not self.mixers or self.num_hidden_layers % len(self.mixers):
            raise InputError(f"{len(self.mixers)} mixers do not fill {self.num_hidden_layers} layers evenly.")
        self.mixers = self.mixers * (self.num_hidden_layers // len(self.mixers))
        self.mamba1_dt_rank = self.mamba1_dt_rank or math.ceil(self.hidden_size / 16)
        super().__post_init__(**kwargs)

    def check(self) -> None:
        if self.mlp_layers and not (self.intermediate_size and set(self.mlp_layers) <= set(range(len(self.mixers)))):
            raise InputError("mlp_layers must list layers of the model, and needs an intermediate_size.")
        super().check()

    @property
    def mamba_channels(self) -> int:
        return int(self.mamba_expand * self.hidden_size)


CONFIGS: dict[str, type[BackboneConfig]] = {
    config.model_type: config for config in (LongCtxConfig, LongCtxHybridConfig)
}
