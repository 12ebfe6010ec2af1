"""Recall training improves recall, on a small model that has been taught to copy."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from tests.helpers import VOCAB, logits, tokenizer, tokens

TRAINED, LONG, PHRASE = 512, 2048, 16


def rows_with_copies(length):
    """1,024 random tokens in all. In the second half of each row, each phrase is a copy of an earlier one."""
    ids, size = torch.randint(3, VOCAB, (1024 // length, length)), min(2 * PHRASE, length // 4)
    for row in ids:
        for begin in range(length - size, length // 2 - 1, -size):
            source = int(torch.randint(begin - size, ()))
            row[begin : begin + size] = row[source : source + size]
    return ids


def copying_model():
    """Short rows that repeat one phrase teach it to copy, and longer ones when to."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 0}
    config = lc.LongCtxConfig(vocab_size=VOCAB, max_position_embeddings=TRAINED, initializer_range=0.05, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(700):
        optimizer.param_groups[0]["lr"] = 5e-3 if step < 400 else 1e-3
        if step < 400:
            period = int(torch.randint(4, 24, ()))
            ids = torch.randint(3, VOCAB, (32, period)).repeat(1, 8)[:, :32]
            labels = ids.masked_fill(torch.arange(32) <= period, -100)
        else:
            ids = labels = rows_with_copies(128 if step < 550 else TRAINED)
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def recall(model, length):
    """The share of a phrase's tokens that the model copies from the first half of a row to its end."""
    ids = tokens(32, length, seed=7).cpu()
    for number, row in enumerate(ids):
        begin = number * length // 64
        row[-PHRASE:] = row[begin : begin + PHRASE]
    return (logits(model, ids)[:, -PHRASE // 2 - 1 : -1].argmax(2) == ids[:, -PHRASE // 2 :]).float().mean().item()


@pytest.mark.slow
def test_it_recalls_more_than_the_same_rope_untrained():
    model = copying_model()
    at_first, untrained = recall(model, TRAINED), lc.from_checkpoint(model)
    words = tokens(5000).cpu().masked_fill(torch.arange(5000) % 8 == 0, tokenizer()(" ").input_ids[0]).tolist()
    lc.train_recall(model, tokenizer(), [{"input_ids": words}], LONG, method="yarn", steps=100)
    lc.extend_context(untrained, LONG, "yarn")
    print(at_first, recall(untrained, TRAINED), recall(untrained, LONG), recall(model, TRAINED), recall(model, LONG))
    assert at_first > 0.5 and recall(model, LONG) > recall(untrained, LONG) + 0.05
