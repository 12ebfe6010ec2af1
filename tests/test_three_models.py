"""The command behind model_cards/three-models, for two steps on random words."""

import random
import re

import pytest
import torch


@pytest.mark.slow
def test_it_trains_three_models_of_equal_size_and_writes_their_card(tmp_path, datasets_cache):
    from benchmarks.three_models import __main__ as three_models

    rng, threads = random.Random(0), torch.get_num_threads()
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(" ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(4000)))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "rows.jsonl").write_text('{"input_ids": [1, 2')  # as a stopped run may leave it
    flags = "--held-out b.txt --samples 1 --max_length 256 --max_steps 2 --warmup_steps 1"
    try:
        three_models.main([str(tmp_path), "--output", str(tmp_path / "out"), *flags.split()])
    finally:
        torch.set_num_threads(threads)
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8").replace(",", "")
    rows = {title: cells for title, *cells in re.findall(r"\| (.+) \| (.+) \| (.+) \| (.+) \|", card)}
    sizes = [int(size) for size in rows["Parameters"]]
    assert max(sizes) < 1.001 * min(sizes) and rows["Training tokens"] == ["2048"] * 3
    assert rows["Cache after 4096 tokens KiB"][0] == str(
        4 * 2 * 128 * 4 * 4096 // 1024
    )  # layers, k and v, width, bytes
