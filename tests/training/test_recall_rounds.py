import pytest

import hf_longctx as lc
from hf_longctx.training.recall import train
from tests.helpers import stock, tokenizer, tokens


@pytest.mark.parametrize(
    ("steps", "logged", "short_rows"), [(2, [2], [4, 6]), (3, [1, 3], [4, 6, 6]), (4, [2, 4], [4, 6, 16])]
)
def test_each_round_ends_in_a_match_and_only_a_long_run_closes_on_more_rows(monkeypatch, steps, logged, short_rows):
    matched, real_match = [], train.match

    def match(student, rows, effort, practised):
        matched.append(len(rows.short))
        real_match(student, rows, effort._replace(steps=1, recalling_steps=1), practised=practised)

    monkeypatch.setattr(train, "match", match)
    monkeypatch.setattr(train, "_MOST_STEPS_PER_ROUND", 2)
    monkeypatch.setattr(train, "_LONG_RUN", 4)
    model = lc.from_checkpoint(stock("llama", max_position_embeddings=64))
    log = lc.train_recall(model, tokenizer(), [{"input_ids": tokens(3000).tolist()}], 256, steps=steps)
    assert [line["step"] for line in log] == logged
    assert matched == short_rows
