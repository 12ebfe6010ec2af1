"""Queries that share a text get what each would get alone, from a pass without a cache."""

import pytest
import torch
import transformers

import hf_longctx as lc
from hf_longctx.evaluation import Reader
from hf_longctx.inference.queries import Query
from tests.helpers import DEVICE, EVERY_KIND, VOCAB, logits, stock, tiny, tokenizer, tokens

SIZES = [(3, 5, 0), (1, 2, 0), (12, 7, 0), (2, 1, 0), (14, 0, 9), (5, 0, 4), (2, 0, 1)]
QUERIES = [Query(tokens(size, seed=n).tolist(), new, scored) for n, (size, new, scored) in enumerate(SIZES)]


def gemma():
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 8, "sliding_window": 9}
    config = transformers.Gemma2Config(vocab_size=VOCAB, initializer_range=0.2, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE).eval()


OTHERS = {
    "foreign": lambda: stock("llama", eos_token_id=0),
    "foreign recurrent": lambda: stock("mamba", eos_token_id=0),
    "stock class": lambda: lc.from_checkpoint(gemma()),
    "adapter": lambda: lc.add_lora(tiny(), 2).eval(),
}


@pytest.mark.parametrize("kind", [*EVERY_KIND, *OTHERS])
@pytest.mark.parametrize("length", [25, 45])
def test_each_query_is_answered_as_if_alone(kind, length):
    model, text = OTHERS[kind]() if kind in OTHERS else tiny(kind), tokens(length, seed=99).tolist()
    model.generation_config.eos_token_id = 0
    reader = Reader(model, tokenizer())
    for query, found in zip(QUERIES, reader.ask(text, QUERIES), strict=True):
        if query.scored:
            ids = torch.tensor(text + query.ids, device=DEVICE)
            predicted, wanted = logits(model, ids[None])[0, -query.scored - 1 : -1], ids[-query.scored :]
            losses = torch.nn.functional.cross_entropy(predicted, wanted, reduction="none")
            assert found.losses == pytest.approx(losses.tolist(), rel=1e-4)
            assert found.guessed == (predicted.argmax(1) == wanted).tolist()
        else:
            assert found.text == reader.complete(text + query.ids, query.new_tokens)
