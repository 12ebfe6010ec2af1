"""The one table of what each server applies to each family. A server passes over the rest without an error.

It was drawn up for llama.cpp's build 9222 with the converters in llama-cpp-python 0.3.24 and 0.3.38, vLLM 0.36,
SGLang 1.0.1 and mlx-lm 0.32. docs/guides/serving.md says which cells were run and which were only read.
"""

import math
from typing import Literal, get_args

from hf_longctx.checkpoints.exporting.equal_forms import wants_own_form
from hf_longctx.checkpoints.exporting.export import stock_config
from hf_longctx.checkpoints.families.family import attention_period
from hf_longctx.messages import InputError, check_known
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import original_fields
from hf_longctx.models.stock.config import SLIDING, full_attention_rope

Server = Literal["llama.cpp", "vllm", "sglang", "mlx"]
SERVERS: tuple[str, ...] = get_args(Server)
RUNS = "runs this model"

# What a model may need of a server. Each phrase follows "does not apply".
_FEATURES = {
    "base": "RoPE's base",
    "linear": "linear scaling",
    "yarn": "yarn scaling",
    "llama3": "llama3 scaling",
    "longrope": "longrope scaling",
    "by length": "the change of RoPE's frequencies with length",
    "ramp": "YaRN's beta_fast, beta_slow and truncate",
    "scale": "RoPE's attention_factor",
    "window": "the sliding window",
    "two bases": "the RoPE base of the layers that have a window",
    "activation": "an activation other than SiLU",
    "own mamba": "a mamba_expand other than 2, or limits on Mamba's step",
    "groups": "a norm for each of Mamba-2's groups",
    "period": "another spacing of the layers with full attention than the published one",
    "order": "an uneven spacing of the layers with full attention",
}
_NOTHING = set[str]()
_BASE = {"base"}
_SCALED = {"base", "linear", "yarn"}
_MOST = _SCALED | {"llama3", "longrope", "ramp", "own mamba", "period"}
_GROUPS = {"groups"}
_ALL = _MOST | _GROUPS | {"scale", "order"}
_WINDOW = {"window"}
_LAYERED = {"window", "two bases"}
_GEMMA4 = _BASE | _LAYERED
_ABSENT = {"no such family"}

# By model_type: llama.cpp, vLLM, SGLang and MLX. None stands for a pair that has not been checked.
_APPLIED: dict[str, tuple[set[str] | None, ...]] = {
    "llama": (_SCALED | {"llama3"}, _ALL, _MOST, _MOST),
    "mistral": (_SCALED | {"llama3"}, _ALL | _WINDOW, _MOST, _MOST),
    "ministral": (_SCALED | {"llama3"}, _ALL | _WINDOW, _MOST, _MOST | _WINDOW),
    "mixtral": (_SCALED | {"llama3"}, _ALL | _WINDOW, _BASE, _BASE),
    "qwen2": (_SCALED, _ALL | _WINDOW, _MOST, _MOST),
    "qwen3": (_SCALED, _ALL, _MOST, _MOST),
    "qwen3_moe": (_SCALED, _ALL, _MOST, _BASE),
    "qwen3_5_text": (_SCALED | {"period"}, _ALL, None, _MOST),
    "gemma": (_NOTHING, _ALL, _BASE, _BASE),
    "gemma2": (_WINDOW, _ALL | _WINDOW, _BASE | _WINDOW, _BASE),
    "gemma3_text": (_SCALED | _LAYERED, _ALL | _LAYERED, _BASE | _LAYERED | {"period"}, _MOST | _LAYERED),
    "gemma4_text": (_GEMMA4, _GEMMA4 | {"linear"}, _GEMMA4, _GEMMA4 | {"linear"}),
    "phi": (_NOTHING, _ALL, _BASE, _BASE),
    "phi3": (_BASE | {"longrope"}, _ALL | _WINDOW, _MOST, _BASE | {"longrope"}),
    "olmo3": (_SCALED | _WINDOW, _ALL | _LAYERED, None, _MOST | _WINDOW | {"order"}),
    "lfm2": (_SCALED, _ALL, _MOST, _BASE),
    "falcon_h1": (_BASE | _GROUPS, _ALL, _MOST | _GROUPS, _MOST),
    "granitemoehybrid": (_SCALED | _GROUPS, _ALL, _MOST | _GROUPS, _BASE | {"own mamba"}),
    "bamba": (_SCALED | _GROUPS, _ABSENT, None, _ABSENT),
    "gpt_neox": (_NOTHING, _ALL, None, _BASE),
    "falcon": (_NOTHING, _ALL, None, _ABSENT),
    "stablelm": (_NOTHING, _ALL, _BASE, _BASE),
    "starcoder2": (_SCALED, _ALL | _WINDOW, _BASE, _BASE),
    "cohere": (_BASE, _ALL, _MOST, _BASE),
    "deepseek_v3": (None, _BASE | {"yarn", "ramp"}, None, None),
}
FIXED_METHODS = ("llama3", "yarn", "linear", "abf", "ntk")  # their frequencies do not change with the length
_PUBLISHED_PERIODS = {"gemma3_text": 6, "olmo3": 4, "qwen3_5_text": 4}  # every so many layers, one has full attention
_USUAL_BASE = 10_000


def served_methods(config: BackboneConfig) -> list[str]:
    """The ways of extending this model that llama.cpp, vLLM and MLX all apply, or else that most of them apply."""
    try:
        family = _family(config)
    except InputError:  # it has no stock form
        family = None
    if family is None or not config.uses_rope:
        return list(FIXED_METHODS)
    cells = [_applied(server, family) for server in ("llama.cpp", "vllm", "mlx")]
    known = [cell for cell in cells if cell is not None] or [_SCALED]
    counts = {method: sum(_needs_of(method, config) <= cell for cell in known) for method in FIXED_METHODS}
    return [method for method, count in counts.items() if count == max(counts.values())]


def readings(config: BackboneConfig, made_for: str | None = None) -> dict[str, str]:
    """Say what each server does with this model's export. Each phrase follows the server's name."""
    family, found = _family(config), {}
    for server in SERVERS:
        if _applied(server, family) is None:
            found[server] = f"has not been checked with {family}"
        elif fault := _fault(server, config):
            found[server] = fault
        elif server != made_for and wants_own_form(server, family, config):
            found[server] = f"needs an export that is made with --for {server}"
        else:
            found[server] = RUNS
    return found


def check_served(config: BackboneConfig, server: str) -> None:
    """Refuse a model that the server is known to misread, and name a way that works."""
    check_known("server", [server], SERVERS)
    if not (fault := _fault(server, config)):
        return
    others = [name for name in SERVERS if readings(config, name)[name] == RUNS]
    way = f"Serve it with {' or '.join([*others, 'transformers serve'])}"
    applied = _applied(server, _family(config)) or _NOTHING
    is_owed_to_rope = config.uses_rope and _shape_needs(config) <= applied and not _rope_needs(config) <= applied
    if is_owed_to_rope and (methods := [name for name in FIXED_METHODS if _needs_of(name, config) <= applied]):
        way += f", or extend the original model with --method {' or '.join(methods)}"
    raise InputError(f"{server} {fault}, so it would not run this model. {way}.")


def _family(config: BackboneConfig) -> str:
    return stock_config(config)[0].name if isinstance(config, BackboneConfig) else config.model_type


def _applied(server: str, family: str) -> set[str] | None:
    return _APPLIED[family][SERVERS.index(server)] if family in _APPLIED else None


def _fault(server: str, config: BackboneConfig) -> str | None:
    family = _family(config)
    applied = _applied(server, family)
    if applied is None:
        return None
    if applied is _ABSENT:
        return f"does not know {family}"
    missing = (_rope_needs(config) | _shape_needs(config)) - applied
    phrases = [phrase for feature, phrase in _FEATURES.items() if feature in missing]
    return f"does not apply {' or '.join(phrases)} in {family}" if phrases else None


def _needs_of(method: str, config: BackboneConfig) -> set[str]:
    """What a method with its default parameters needs of a server."""
    if method in ("abf", "ntk"):
        was_yarn = full_attention_rope(original_fields(config)["rope_parameters"])["rope_type"] == "yarn"
        needs = {"base": True, "two bases": bool(_window_rope(config)), "ramp": was_yarn}  # the ramp moves too
        return {feature for feature, is_needed in needs.items() if is_needed}
    if config.model_type == "phi3":  # its config takes YaRN as a divisor for each pair, and no other scaling
        return {"longrope"} if method == "yarn" else {"no such method"}
    return {method}


def _rope_needs(config: BackboneConfig) -> set[str]:
    if not config.uses_rope:
        return set()
    rope, kind = config.rope, config.rope["rope_type"]
    if kind == "proportional":  # Gemma 4's, whose factor works as linear scaling does
        kind = "default" if rope.get("factor", 1) == 1 else "linear"
    needs = {
        "base": rope["rope_theta"] != _USUAL_BASE,
        kind: kind not in ("default", "dynamic"),
        "by length": kind == "dynamic" or rope.get("short_factor") != rope.get("long_factor"),
        "ramp": (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True)) != (32, 1, True),
        "scale": config.model_type != "phi3" and _has_own_scale(rope),  # Phi-3's goes into its weights
        "two bases": (_window_rope(config) or rope)["rope_theta"] != rope["rope_theta"],
    }
    return {feature for feature, is_needed in needs.items() if is_needed}


def _window_rope(config: BackboneConfig) -> dict | None:
    """The RoPE of the layers with a window, in a stock family that gives them their own."""
    return (config.rope_parameters or {}).get(SLIDING)


def _has_own_scale(rope: dict) -> bool:
    """Whether the factor on cos and sin is another than YaRN's usual one. OLMo 3 states the usual one outright."""
    stated = rope.get("attention_factor")
    usual = 1 + 0.1 * math.log(rope["factor"]) if rope["rope_type"] == "yarn" else 0
    return stated is not None and not math.isclose(stated, usual, rel_tol=1e-6)


def _shape_needs(config: BackboneConfig) -> set[str]:
    """What the model needs of a server under any RoPE."""
    family = _family(config)
    window = config.sliding_window if config.full_attention_layers != config.attention_layers else None
    period = attention_period(config.full_attention_layers, config.num_hidden_layers)
    is_bamba = family in ("bamba", "granitemoehybrid")
    needs = {
        "window": window is not None and window < config.context_length,
        "activation": isinstance(config, BackboneConfig) and config.hidden_act not in ("silu", "swish"),
        "own mamba": is_bamba and (config.mamba_expand, config.mamba2_dt_min, config.mamba2_dt_max) != (2, 0, None),
        "groups": getattr(config, "mamba2_groups", 1) > 1 and config.mamba2_norm != "none",
        "period": family in _PUBLISHED_PERIODS and period not in (None, _PUBLISHED_PERIODS[family]),
        "order": family in _PUBLISHED_PERIODS and period is None,
    }
    return {feature for feature, is_needed in needs.items() if is_needed}
