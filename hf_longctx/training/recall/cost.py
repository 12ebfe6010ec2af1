"""States the passes of recall training, for the planner and for a dry run. None of them depends on the length."""

import math

from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import as_trained
from hf_longctx.ops.logprobs import CHUNK_BYTES, CPU_CHUNK_BYTES
from hf_longctx.planning.cost import Cost, Passes
from hf_longctx.planning.memory import cache_bytes
from hf_longctx.training.recall import text
from hf_longctx.training.recall.extension import practice_length
from hf_longctx.training.recall.practice import MOST_HELD, QUIZ_TOKENS, ROW_KINDS, STORED_TOKENS, TEXT_TOKENS
from hf_longctx.training.recall.precision import is_likely_to_round
from hf_longctx.training.recall.reading import SAMPLED_KEYS
from hf_longctx.training.recall.start import TRIAL_ROWS, TRIAL_TEXTS
from hf_longctx.training.recall.train import STORED_TEXTS

_IDLE_ROWS = 64  # in writing, reading the weights for a token takes as long as computing for this many texts


def recall_cost(
    config: BackboneConfig, extensions: int, steps: int, on_cpu: bool, rows: int, devices: int, batch: int = 1
) -> Cost:
    """`config` is the model as it comes. `rows` are those of all steps on each device, in batches of `batch`."""
    longest = practice_length(as_trained(config))
    rounds = is_likely_to_round(config, on_cpu)
    layer_heads = len(config.attention_layers) * config.num_attention_heads
    itemsize, all_rows = 4 if on_cpu and not rounds else 2, rows * devices  # every device prepares for all
    score_bytes = itemsize if on_cpu else 4 + itemsize  # a GPU keeps a softmax in float32, and its rounded copy
    # Beside the logits that any loss holds, a divergence has the teacher's and the probabilities of both.
    logits = 2 * min(CPU_CHUNK_BYTES if on_cpu else CHUNK_BYTES, 8 * MOST_HELD * config.vocab_size)

    student, teaching = [], []
    for is_quiz, is_long in ROW_KINDS:
        tokens, times = min(QUIZ_TOKENS if is_quiz or is_long else TEXT_TOKENS, longest), rows / len(ROW_KINDS)
        keys = SAMPLED_KEYS // 2 if is_long else 0  # a query sees half of them, on average
        scores = batch * layer_heads * tokens * (tokens // 2 + keys) * score_bytes
        student.append(
            Passes(times / batch, tokens, True, batch, keys, scored=min(MOST_HELD / tokens, 1), held=scores + logits)
        )
        teaching.append(Passes(times, tokens, scored=0))

    trials, tried = extensions + 2 if extensions else 0, min(TRIAL_ROWS, all_rows) / len(ROW_KINDS)
    trying = [
        row._replace(times=trials * tried, backward=False, rows=1, scored=2 * row.scored, held=0) for row in student
    ]
    taught = [row._replace(times=tried if trials else 0) for row in teaching]
    stored = Passes(min(STORED_TEXTS, all_rows) + trials * TRIAL_TEXTS, min(STORED_TOKENS, longest), scored=0)
    stored_bytes = min(STORED_TEXTS, all_rows) * stored.tokens * cache_bytes(config, 1, 0, itemsize)["keys_and_values"]
    besides = [_writing(config, longest, all_rows, itemsize), *taught, *trying, stored]
    return Cost(steps, [*student, *teaching], besides, host_bytes=stored_bytes, in_bfloat16=rounds)


def _writing(config: BackboneConfig, longest: int, rows: int, itemsize: int) -> Passes:
    """The model writes its own texts a token at a time, and keeps the keys of a batch."""
    count, size = text.own_count(rows), text.own_size(longest)
    batches, largest = math.ceil(count / text.BATCH), min(count, text.BATCH)
    held = largest * sum(cache_bytes(config, size, 0, itemsize).values())
    return Passes(batches * size, 1, rows=count / batches + _IDLE_ROWS, keys=size // 2, held=held)
