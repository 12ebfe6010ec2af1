import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from tests.helpers import DEVICE, close, logits, tiny, tokens


@pytest.fixture(params=["decoder", "hybrid"])
def model(request, tmp_path):
    tiny(request.param, pad_token_id=0).save_pretrained(tmp_path)
    return AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3).to(DEVICE)


def test_a_document_is_scored_by_its_last_token(model):
    ids = tokens(2, 12)
    output = model(ids, labels=torch.tensor([2, 0], device=DEVICE))
    close(output.logits, model.score(model.model(ids).last_hidden_state[:, -1]))
    close(output.loss, F.cross_entropy(output.logits, torch.tensor([2, 0], device=DEVICE)))


def test_padding_on_either_side_and_packing(model):
    a, b = tokens(1, 12), tokens(1, 7, seed=1)
    a[0, 4] = 0  # a pad token within a text is text
    wanted = torch.cat([logits(model, d, torch.ones_like(d)) for d in (a, b)])
    for sides in ((5, 0), (0, 5)):
        ids = torch.cat([a, F.pad(b, sides)])
        close(logits(model, ids, torch.cat([torch.ones_like(a), F.pad(torch.ones_like(b), sides)])), wanted)
        close(logits(model, ids), wanted)
    close(logits(model, torch.cat([a, b], 1), position_ids=torch.cat([torch.arange(12), torch.arange(7)])), wanted)


def test_it_saves_and_loads(model, tmp_path):
    model.save_pretrained(tmp_path / "classifier")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier").to(DEVICE)
    assert torch.equal(logits(loaded, tokens(1, 9)), logits(model, tokens(1, 9)))
