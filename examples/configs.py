"""Writes the configs of an 8B decoder and an 8B hybrid, for `hf-longctx plan runs/decoder-8b --length 131072`."""

import hf_longctx as lc

# Llama 3 8B's sizes. The hybrid has Mamba-2 in place of seven attention layers in eight, and a narrower MLP.
sizes = {"vocab_size": 128256, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
mixers = ["mamba2"] * 7 + ["attention"]
decoder = lc.LongCtxConfig(**sizes, num_hidden_layers=32, intermediate_size=14336)
hybrid = lc.LongCtxHybridConfig(**sizes, num_hidden_layers=32, intermediate_size=9728, mixers=mixers)
decoder.save_pretrained("runs/decoder-8b")
hybrid.save_pretrained("runs/hybrid-8b")
