"""Writes `original.safetensors`: small random models of the mamba_ssm package, and its own logits for them.

    PYTHONPATH=UNPACKED_MAMBA_SSM_SOURCE python -m tests.checkpoints.original.record_original

It needs einops, and no GPU: each kernel is replaced by the reference function that mamba_ssm ships beside it.
mamba_ssm takes its rotary embedding from flash-attn, for which GPT-NeoX's stands in. Recorded with 2.3.2.post1.
"""

import importlib.util
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

RECORD = Path(__file__).with_name("original.safetensors")
_SIZES = {"d_model": 12, "n_layer": 2, "vocab_size": 43, "fused_add_norm": False}
CONFIGS = {
    "mamba1": _SIZES,
    "mamba2": _SIZES
    | {"ssm_cfg": {"layer": "Mamba2", "headdim": 6, "d_state": 5, "ngroups": 2}, "tie_embeddings": False},
    "hybrid": _SIZES
    | {"ssm_cfg": {"layer": "Mamba2", "headdim": 8, "d_state": 3, "bias": True}, "attn_layer_idx": [1]}
    | {"attn_cfg": {"causal": True, "num_heads": 4, "num_heads_kv": 2, "head_dim": 6, "d_conv": 3, "rotary_emb_dim": 4}}
    | {"d_intermediate": 20, "rms_norm": False, "pad_vocab_size_multiple": 16},
    "no rotary": _SIZES
    | {"ssm_cfg": {"d_state": 3, "d_conv": 2, "expand": 3, "dt_rank": 2}, "attn_layer_idx": [0]}
    | {"attn_cfg": {"causal": True, "num_heads": 4, "qkv_proj_bias": False, "softmax_scale": 0.9}},
}


def _rotary(dim, base, **_):
    def turn(q, kv, **_):
        angles = (torch.arange(q.shape[1])[:, None] / base ** (torch.arange(0, dim, 2) / dim)).repeat(1, 1, 2)
        q, k = apply_rotary_pos_emb(q, kv[:, :, 0], angles.cos(), angles.sin(), unsqueeze_dim=2)
        return q, torch.stack([k, kv[:, :, 1]], 2)

    return turn


def _on_references():
    sys.modules["selective_scan_cuda"] = MagicMock()
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(
        importlib.util.find_spec("mamba_ssm")
    )  # not its __init__
    from mamba_ssm.models import mixer_seq_simple
    from mamba_ssm.modules import mamba2, mamba_simple, mha
    from mamba_ssm.ops import selective_scan_interface
    from mamba_ssm.ops.triton import layer_norm, layernorm_gated, selective_state_update

    def scan(x, dt, A, B, C, D, dt_bias, **_):
        state, width = x.new_zeros(len(x), *x.shape[2:], B.shape[3]), x.shape[3]
        A, D, dt_bias, dt = (t[..., None].expand(*t.shape, width) for t in (A, D, dt_bias, dt))
        A, step = A[..., None].expand(state.shape[1:]), selective_state_update.selective_state_update_ref
        tokens = zip(*(t.unbind(1) for t in (x, dt, B, C)))
        return torch.stack([step(state, x, dt, A, B, C, D, None, dt_bias, True) for x, dt, B, C in tokens], 1)

    mamba_simple.selective_scan_fn = selective_scan_interface.selective_scan_ref
    mamba2.mamba_chunk_scan_combined, mha.RotaryEmbedding = scan, _rotary
    layer_norm.rms_norm_fn = lambda x, weight, bias, eps, **_: layer_norm.rms_norm_ref(x, weight, bias, eps=eps)
    layernorm_gated.rmsnorm_fn = layernorm_gated.rms_norm_ref
    return mixer_seq_simple


def main():
    theirs, tensors = _on_references(), {}
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        model, ids = theirs.MambaLMHeadModel(theirs.MambaConfig(**config)), torch.randint(43, (1, 37))
        for module in model.modules():
            module.use_mem_eff_path = False
        for parameter in model.requires_grad_(False).parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        recorded = model.state_dict() | {"ids": ids, "logits": model(ids).logits}
        tensors |= {f"{name}/{key}": tensor.clone() for key, tensor in recorded.items()}
    save_file(tensors, RECORD)


if __name__ == "__main__":
    main()
