"""A packed or padded row gives each document's own logits and gradients."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, EVERY_KIND, KINDS, close, gradients, logits, same_gradients, tiny, tokens

SIZES = [1, 37, 1, 1, 2, 70, 5]


def boundaries(style):
    sizes = torch.tensor(SIZES, device=DEVICE)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in SIZES])[None]
    offsets = F.pad(sizes.cumsum(0), (1, 0)).int()
    return {
        "positions": {"position_ids": positions},
        "positions and a mask of ones": {"position_ids": positions, "attention_mask": torch.ones_like(positions)},
        "seq_idx": {"seq_idx": torch.arange(len(SIZES), device=DEVICE).repeat_interleave(sizes)[None]},
        "cu_seq_lens with empty ones, as TRL pads": {"cu_seq_lens_q": torch.cat([offsets, offsets[-1:], offsets[-1:]])},
    }[style]


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize(
    "style", ["positions", "positions and a mask of ones", "seq_idx", "cu_seq_lens with empty ones, as TRL pads"]
)
def test_logits_are_each_documents_own(kind, style):
    model, ids = tiny(kind), tokens(1, sum(SIZES))
    assert model.config.use_cache
    alone = torch.cat([logits(model, document) for document in ids.split(SIZES, 1)], 1)
    close(logits(model, ids, **boundaries(style)), alone)
    close(logits(model.train(), ids, **boundaries(style)), alone)


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_are_each_documents_own(kind, checkpointing):
    model, ids = tiny(kind).train(), tokens(1, sum(SIZES))
    total = sum(F.cross_entropy(model(d).logits[0, :-1], d[0, 1:], reduction="sum") for d in ids.split(SIZES, 1))
    alone = total / (sum(SIZES) - len(SIZES))
    wanted = gradients(model, alone)
    if checkpointing:
        model.gradient_checkpointing_enable()
    packed = model(ids, labels=ids, **boundaries("positions")).loss  # the model masks the labels at boundaries itself
    close(packed, alone)
    same_gradients(gradients(model, packed), wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_documents_would_leak_without_boundaries(kind):
    model, ids = tiny(kind), tokens(1, sum(SIZES))
    assert (logits(model, ids) - logits(model, ids, **boundaries("positions"))).abs().max() > 0.1


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_rows_with_their_own_boundaries_and_padding(kind):
    model, ids = tiny(kind), tokens(2, 50)
    rows = [[(3, 20), (20, 50)], [(0, 1), (1, 40), (40, 45)]]
    mask, positions = torch.zeros_like(ids), torch.zeros_like(ids)
    for row, documents in enumerate(rows):
        for begin, end in documents:
            mask[row, begin:end], positions[row, begin:end] = 1, torch.arange(end - begin)
    packed = logits(model, ids, mask, positions)
    for row, documents in enumerate(rows):
        for begin, end in documents:
            close(packed[row, begin:end], logits(model, ids[row : row + 1, begin:end])[0])


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize(
    "real", [slice(6, 45), slice(0, 39), [*range(20), *range(26, 45)]], ids=["left", "right", "hole"]
)
def test_padding_changes_neither_logits_nor_state(kind, real):
    model, ids, more = tiny(kind), tokens(1, 45), tokens(1, 4, seed=1)
    mask = torch.zeros_like(ids)
    mask[:, real] = 1
    wanted = logits(model, torch.cat([ids[:, real], more], 1))
    padded = model(ids, mask, labels=ids)
    close(padded.logits[:, real], logits(model, ids[:, real]))
    close(padded.loss, model(ids[:, real], labels=ids[:, real]).loss)
    close(logits(model, more, cache=padded.past_key_values), wanted[:, -4:])


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_of_padding_alone_is_harmless(kind):
    model, ids = tiny(kind).train(), tokens(2, 9)
    mask = torch.tensor([[1], [0]], device=DEVICE).expand(2, 9)
    wanted = gradients(model, model(ids[:1], labels=ids[:1]).loss)
    same_gradients(gradients(model, model(ids, mask, labels=ids).loss), wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_a_jump_in_positions_is_no_boundary(kind):
    model, ids = tiny(kind), tokens(1, 20)
    positions = torch.arange(20, device=DEVICE)[None]
    positions[:, 8:] += 1000
    jumped = logits(model, ids, position_ids=positions)
    close(jumped, logits(model, ids, position_ids=positions, seq_idx=torch.zeros_like(ids)))
    assert (jumped[:, 8:] - logits(model, ids[:, 8:])).abs().max() > 0.1


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_cache_continues_only_the_last_document(kind):
    model, ids, more = tiny(kind), tokens(1, sum(SIZES)), tokens(1, 6, seed=1)
    cache = model(ids, **boundaries("positions")).past_key_values
    wanted = logits(model, torch.cat([ids[:, -SIZES[-1] :], more], 1))
    close(logits(model, more[:, :1], cache=cache), wanted[:, -6:-5])
    close(logits(model, more[:, 1:], cache=cache), wanted[:, -5:])
    close(logits(model, more, cache=cache, position_ids=torch.arange(6)), logits(model, more))


def test_boundaries_of_the_wrong_shape_are_refused():
    model, ids = tiny(), tokens(1, 8)
    with pytest.raises(ValueError, match="attention_mask must be"):
        model(ids, torch.ones(1, 1, 8, 8))
    with pytest.raises(ValueError, match="position_ids has shape"):
        model(ids, position_ids=torch.arange(7)[None])
