"""Small random models of odd sizes, and comparisons."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.ops.check import relative_error

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOL = "HuggingFaceTB/SmolLM2-135M"
VOCAB = 97

_SIZES = {"vocab_size": VOCAB, "hidden_size": 36, "initializer_range": 0.2}
_ATTENTION = {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 50,
    "max_position_embeddings": 32,
}
_MAMBA = {"mamba1_state_size": 5, "mamba2_state_size": 7, "mamba2_head_dim": 12, "mamba2_groups": 2}
KINDS = {
    "decoder": {},
    "mamba1": {"mixers": ["mamba1"] * 2, "intermediate_size": 0},
    "mamba2": {"mixers": ["mamba2"] * 2, "intermediate_size": 0},
    "hybrid": {
        "mixers": ["mamba1", "attention", "mamba2"],
        "mlp_layers": [1, 2],
        "norm_type": "layer",
        "residual_in_fp32": True,
        "attention_conv_kernel": 3,
        "tie_word_embeddings": True,
    },
    # The other mixers, with experts in some layers.
    "medley": {
        "mixers": ["deltanet", "none", "parallel", "short_conv"],
        "norm_type": "offset_rms",
        "attention_gate": True,
        "qk_norm": True,
        "mlp_layers": [2],
        "delta_key_heads": 1,
        "delta_value_heads": 3,
        "delta_key_dim": 5,
        "delta_value_dim": 7,
        "num_experts": 4,
        "expert_layers": [0, 1],
        "expert_size": 12,
        "shared_expert_size": 10,
        "balance_experts": False,  # that loss belongs to the batch, so a document alone has another
    },
}
# A decoder under each method that changes more than the frequencies.
EXTENDED = ["dynamic", "longrope", "sliding_window", "lm_infinite", "self_extend"]
EVERY_KIND = [*KINDS, *EXTENDED]


def tiny_config(kind="decoder", **fields):
    fields = KINDS.get(kind, {}) | fields
    if "mixers" in fields:
        return lc.LongCtxHybridConfig(**_SIZES | _ATTENTION | _MAMBA | fields)
    config = lc.LongCtxConfig(**_SIZES | _ATTENTION | {"num_hidden_layers": 2} | fields)
    params = {"sliding_window": {"sliding_window": 9}, "lm_infinite": {"sliding_window": 9, "sink_tokens": 3}}
    return lc.extend_context(config, 128, kind, **params.get(kind, {})) if kind in EXTENDED else config


def tiny(kind="decoder", **fields):
    torch.manual_seed(0)
    return jitter(AutoModelForCausalLM.from_config(tiny_config(kind, **fields))).to(DEVICE)


def jitter(model):
    """Norms of one and biases of zero would hide a mix-up between them. Longer steps make a state count."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter) + 2 * name.endswith(("dt_bias", "dt_proj.bias"))
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "choice_bias")):
                buffer += 0.2 * torch.randn_like(buffer)
    return model.eval()


_STOCK_DECODER = _SIZES | _ATTENTION | {"num_hidden_layers": 3, "rms_norm_eps": 1e-4}
_STOCK_MAMBA = _SIZES | {"num_hidden_layers": 2, "state_size": 5, "conv_kernel": 3, "use_bias": True}
_STOCK_MAMBA2 = {"mamba_n_heads": 6, "mamba_d_state": 7, "mamba_chunk_size": 16, "mamba_n_groups": 1}
_STOCK_DELTA = _STOCK_DECODER | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_STOCK_DELTA |= {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_STOCK_DELTA |= {"linear_key_head_dim": 5, "linear_value_head_dim": 7}
_STOCK_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_STOCK_EXPERTS |= {"shared_expert_intermediate_size": 10}
STOCK = {
    "llama": _STOCK_DECODER | {"head_dim": 10, "attention_bias": True, "mlp_bias": True, "rope_theta": 500.0},
    "mistral": _STOCK_DECODER | {"sliding_window": 7, "hidden_act": "gelu"},
    "qwen2": _STOCK_DECODER | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": _STOCK_DECODER | {"head_dim": 14, "tie_word_embeddings": True},
    "mamba": _STOCK_MAMBA | {"time_step_rank": 4},
    "mamba2": _STOCK_MAMBA | {"num_heads": 6, "head_dim": 12, "n_groups": 1, "time_step_limit": (0.05, 0.4)},
    "jamba": _STOCK_DECODER | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 5},
    "bamba": _STOCK_DECODER
    | _STOCK_MAMBA2
    | {"attn_layer_indices": [1], "num_attention_heads": 3, "num_key_value_heads": 1},
    "granitemoehybrid": _STOCK_DECODER
    | _STOCK_MAMBA2
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_local_experts": 0}
    | {"shared_intermediate_size": 44, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
    | {"logits_scaling": 7.0, "attention_multiplier": 0.2},
    "qwen3_5_text": _STOCK_DELTA,
    "qwen3_5_moe_text": _STOCK_DELTA | _STOCK_EXPERTS,
    "qwen3_next": _STOCK_DELTA | _STOCK_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "nemotron_h": _SIZES
    | _ATTENTION
    | {"hybrid_override_pattern": "M-*EME", "head_dim": 10, "mamba_num_heads": 4, "mamba_head_dim": 11, "n_groups": 2}
    | {"ssm_state_size": 7, "chunk_size": 16, "n_routed_experts": 5, "moe_intermediate_size": 12}
    | {"moe_shared_expert_intermediate_size": 10, "routed_scaling_factor": 2.5}
    | {"time_step_min": 1e-12, "time_step_floor": 0.01},  # transformers 5.17 takes the first for a limit on Δ
    "falcon_h1": _STOCK_DECODER
    | _STOCK_MAMBA2
    | {"mamba_d_ssm": 30, "mamba_rms_norm": True, "mamba_norm_before_gate": False, "key_multiplier": 0.7}
    | {"embedding_multiplier": 3.0, "lm_head_multiplier": 0.4, "mlp_multipliers": [0.8, 0.3]}
    | {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.9, "ssm_in_multiplier": 1.3}
    | {"ssm_out_multiplier": 0.6, "ssm_multipliers": [0.4, 0.9, 0.7, 1.5, 1.1]},
    "falcon_mamba": _STOCK_MAMBA | {"time_step_rank": 4, "mixer_rms_eps": 1e-3},
    "lfm2": _SIZES | _ATTENTION | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8},
}


def stock(family, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **STOCK[family] | fields)
    return jitter(AutoModelForCausalLM.from_config(config)).to(DEVICE)


def tokens(*shape, seed=0):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@torch.no_grad()
def logits(model, *args, **kwargs):
    """A model that was just loaded lies on the CPU, or on the GPU if it is quantised, so the tokens follow it."""
    return model(*(ids.to(model.device) for ids in args), **kwargs).logits


def close(found, wanted, tolerance=2e-5):
    error = relative_error(found, wanted)
    assert error <= tolerance, f"relative error {error:.1e}"


def gradients(model, loss):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values()))))


def same_gradients(found, wanted, tolerance=1e-4):
    assert found.keys() == wanted.keys()
    errors = {name: relative_error(found[name], wanted[name]) for name in wanted}
    assert max(errors.values()) <= tolerance, errors


def largest_allocation(work):
    """The most bytes that any one op of torch allocates while `work` runs, inside custom ops too."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(max(op.self_cpu_memory_usage, op.self_device_memory_usage) for op in profile.events())


def tokenizer():
    """One token per printable ASCII character, and an end token that also pads."""
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {token: i for i, token in enumerate(["<end>", "\n", *map(chr, range(32, 127))])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
    )
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def python(code, *args, env=None, check=True, cwd=ROOT):
    """Run `code` in a new process."""
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd, timeout=500)
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def torchrun(*arguments, ranks=2, cwd=ROOT):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 --master_port {port}"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": "datasets"}
    if torch.cuda.device_count() < ranks:  # NCCL refuses two ranks on one GPU, so these run on the CPU
        env["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, *launcher.split(), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd, timeout=400)


def stop_before(checkpoint):
    """Leave the finished run in `out` as if it had stopped before this checkpoint. Return the weights that it had."""
    unbroken = Path("out/model.safetensors").read_bytes()
    shutil.rmtree(Path("out", checkpoint))
    for name in ("report.json", "model.safetensors"):
        Path("out", name).unlink()
    return unbroken
