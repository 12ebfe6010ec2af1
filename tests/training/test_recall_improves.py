"""Recall training on a model whose weights are set by hand, so that it looks words up, but not among many."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import hf_longctx as lc

SYLLABLES = ["".join(pair) for pair in itertools.product("bdgklmnprstvz", "aeiou")]
WORDS = ["[UNK]", "[END]", ".", *("".join(pair).title() for pair in itertools.product(SYLLABLES, repeat=2))]
CODE, HEAD, STATED = 64, 128, 8192
OWN, PREVIOUS, FOUND = (slice(part * CODE, (part + 1) * CODE) for part in range(3))  # of the hidden state
CONSTANT = 3 * CODE


@torch.no_grad()
def copying_model():
    """The first layer notes each word's predecessor. The second finds the word after an earlier copy of this one."""
    sizes = {"vocab_size": len(WORDS), "hidden_size": CONSTANT + 4, "intermediate_size": 4, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 1, "head_dim": HEAD, "rope_theta": 1e10, "max_position_embeddings": STATED}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, eos_token_id=1, bos_token_id=None)).eval()
    for parameter in model.parameters():
        parameter.fill_(0 if parameter.ndim == 2 else 100 / (CONSTANT + 4) ** 0.5)
    codes = F.normalize(torch.randn(len(WORDS), CODE, generator=torch.Generator().manual_seed(0)))
    model.model.embed_tokens.weight[:, OWN] = codes
    model.model.embed_tokens.weight[:, CONSTANT] = 100  # so large that the norms leave the rest as it is
    first, second = (layer.self_attn for layer in model.model.layers)

    fast, angles = torch.arange(24), model.model.rotary_emb.inv_freq[:24]
    first.q_proj.weight[fast, CONSTANT] = 0.3 * HEAD**0.5
    first.k_proj.weight[fast, CONSTANT] = angles.cos() / 100
    first.k_proj.weight[fast + HEAD // 2, CONSTANT] = angles.sin() / 100
    first.v_proj.weight[:CODE, OWN] = first.o_proj.weight[PREVIOUS, :CODE] = torch.eye(CODE)

    slow = torch.cat([torch.arange(32, 64), torch.arange(96, 128)])
    second.q_proj.weight[slow, OWN] = 8.5 * HEAD**0.5 * torch.eye(CODE)
    second.k_proj.weight[slow, PREVIOUS] = torch.eye(CODE)
    second.v_proj.weight[:CODE, OWN] = second.o_proj.weight[FOUND, :CODE] = torch.eye(CODE)
    model.lm_head.weight[:, FOUND] = 20 * codes
    return model


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]", eos_token="[END]")


@torch.no_grad()
def recall(model, length):
    """The mean probability of the words of a passage that stood at the row's beginning, and nowhere else."""
    rng, words = random.Random(1), range(3, len(WORDS))
    passage = rng.sample(words, 50)
    others = rng.choices(sorted(set(words) - set(passage)), k=length - 100)
    ids = torch.tensor([passage + others + passage])
    chances = model(ids, logits_to_keep=50).logits[0, :-1].softmax(1)
    return chances[range(49), passage[1:]].mean().item()


@pytest.mark.slow
def test_training_lets_a_model_recall_as_far_as_it_states():
    rng, original = random.Random(0), copying_model()
    assert recall(original, 512) > 0.9 and recall(original, STATED) < 0.3
    text = [token for _ in range(1000) for token in [*rng.choices(range(3, len(WORDS)), k=14), 2]]
    model = lc.from_checkpoint(original)
    lc.train_recall(model, tokenizer(), [{"input_ids": text}], steps=40)
    trained = lc.to_stock(model)
    assert trained.config.rope_parameters == original.config.rope_parameters
    assert recall(trained, 512) > 0.9 and recall(trained, STATED) > 0.7
