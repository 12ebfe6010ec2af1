"""The families that have a form in stock transformers, by `model_type`."""

from hf_longctx.checkpoints.decoders import LLAMA, MISTRAL, QWEN2, QWEN3
from hf_longctx.checkpoints.hybrids import BAMBA, GRANITE, JAMBA
from hf_longctx.checkpoints.mambas import MAMBA, MAMBA2

FAMILIES = {family.name: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, MAMBA, MAMBA2, JAMBA, BAMBA, GRANITE)}
