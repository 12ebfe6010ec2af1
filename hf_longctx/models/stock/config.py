"""Lets a stock config answer what the package asks of one of ours: its RoPE, its windows and how far it reads."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from hf_longctx.messages import InputError, UnsupportedError
from hf_longctx.models.config import FORMAT_VERSION, Reach
from hf_longctx.models.stock.subclass import subclass

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as _Config
else:
    _Config = object

Fields = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"
_RECORDS = ("extension", "history")


class StockConfig(Reach, _Config):
    """Stands behind a stock config class, whose own attributes win. Only `extension` and `history` are stored."""

    format_version = FORMAT_VERSION
    extension: Fields | None = None
    history: Fields | None = None
    sliding_window: int | None = None
    window_layers = window_rope = self_extend = None
    sink_tokens = 0

    @property
    def rope(self) -> Fields:
        return full_attention_rope(self.rope_parameters)

    @property
    def use_rope(self) -> bool:
        return bool(self.rope)

    uses_rope = use_rope

    @property
    def rope_depends_on_length(self) -> bool:
        return self.rope.get("rope_type") in ("dynamic", "longrope") and not self.rope.get("alpha")  # a fixed base

    @property
    def rope_fixed_up_to(self) -> int | None:
        """The length past which RoPE's frequencies change, or None if they do not depend on length."""
        if not self.rope_depends_on_length:
            return None
        original = self.rope.get("original_max_position_embeddings") if self.rope["rope_type"] == "longrope" else None
        return original or self.max_position_embeddings

    @property
    def rotary_dim(self) -> int:
        return int(
            self.head_size(max(self.full_attention_layers, default=0)) * self.rope.get("partial_rotary_factor", 1.0)
        )

    @property
    def mixers(self) -> list[str]:
        return ["attention"] * self.num_hidden_layers

    @property
    def attention_layers(self) -> list[int]:
        return list(range(self.num_hidden_layers))

    @property
    def full_attention_layers(self) -> list[int]:
        """The layers without a window, or with one that covers the whole context."""
        return [i for i in self.attention_layers if (self.window_of(i) or self.context_length) >= self.context_length]

    def lacks(self, feature: str) -> InputError:
        """The error for something that a stock class cannot do."""
        return InputError(
            f"{feature} needs hf_longctx's own backbone, and {self.model_type} runs as its stock class. "
            "docs/reference/families.md lists what works with it."
        )

    def window_of(self, layer: int) -> int | None:
        kinds = getattr(self, "layer_types", None)
        return self.of_layer(layer).sliding_window if not kinds or kinds[layer] == SLIDING else None

    def keeps_keys(self, layer: int) -> bool:
        """False for the last layers of Gemma 3n and Gemma 4, which read an earlier layer's keys and values."""
        return layer < self.num_hidden_layers - (getattr(self, "num_kv_shared_layers", None) or 0)

    def head_size(self, layer: int) -> int:
        config = self.of_layer(layer)
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def of_layer(self, layer: int) -> "StockConfig":
        """The config as one layer reads it. In a few families, some sizes differ from layer to layer."""
        return adopt_config(self.per_layer_config[layer]) if getattr(self, "is_heterogeneous", False) else self


def full_attention_rope(parameters: Fields) -> Fields:
    """The RoPE of the layers without a window, where `rope_parameters` may hold one for each kind of layer."""
    return parameters if "rope_type" in parameters else parameters.get(FULL) or {}


def refusal(model_type: object, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"The architecture {model_type!r} is not supported: {cause}. See docs/reference/families.md."
    )


def needs_our_backbone(feature: str, config: StockConfig) -> InputError:
    return config.lacks(feature)


def check_family(config: PreTrainedConfig) -> None:
    """Refuse what the config alone shows to be no RoPE decoder that our attention can serve."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {FULL, SLIDING}
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        cause = "it is no causal language model"
    elif config.get_text_config(decoder=True) is not config:
        cause = "its decoder is one part of a larger model"
    elif not getattr(config, "rope_parameters", None):
        cause = "it has no RoPE, and no form in hf_longctx"
    elif not getattr(config, "max_position_embeddings", None):
        cause = "it states no context length"
    elif kinds:
        cause = f"it has layers of the kind {min(kinds)}"
    else:
        return
    raise refusal(config.model_type, cause)


def adopt_config(config: PreTrainedConfig) -> StockConfig:
    """Make this very object a `StockConfig` too. A model's modules all hold it, so a copy would not do."""
    if not isinstance(config, StockConfig):
        config.__class__ = subclass(type(config), (type(config), StockConfig), _members)
    return config


def _members(stock: type[PreTrainedConfig]) -> dict[str, object]:
    return {"__init__": stock.__init__, "__eq__": stock.__eq__}  # transformers would write new ones, without checks


def plain_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the stock class, without our records and our attention."""
    plain = deepcopy(config)
    plain.__class__, plain._attn_implementation = getattr(config, "stock_class", type(config)), None
    for name in _RECORDS:
        vars(plain).pop(name, None)
    return plain


def rope_as_read(stored: Fields) -> Fields:
    """The `rope_parameters` that transformers reads from the contents of a config.json."""
    try:
        return CONFIG_MAPPING[stored["model_type"]].from_dict(deepcopy(stored)).rope_parameters
    except (StrictDataclassError, ValueError, KeyError, TypeError) as error:
        raise InputError(" ".join(str(error.__cause__ or error).split())) from error
