"""DPO with each prompt read once, against TRL's own trainer."""

import pytest

from tests.helpers import close, same_gradients

pytest.importorskip("trl")
from tests.training.pairs import PAIRS, ours, trls

pytestmark = pytest.mark.usefixtures("datasets_cache")


@pytest.mark.parametrize(
    ("kind", "lora", "params"),
    [
        ("decoder", False, {}),
        ("hybrid", False, {"precompute_ref_log_probs": False}),
        ("hybrid", True, {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5, "use_weighting": True}),
        ("lm_infinite", True, {"precompute_ref_log_probs": True}),
        ("dynamic", False, {}),
        ("gemma2", True, {}),
    ],
)
def test_the_loss_the_gradients_and_the_log_are_trls(kind, lora, params, tmp_path):
    found, wanted = ours(tmp_path, kind, lora, params), trls(tmp_path, kind, lora, params)
    same_gradients(found.gradients, wanted.gradients, 1e-5)
    assert found.log.keys() == wanted.log.keys()
    for name, value in wanted.log.items():
        assert found.log[name] == pytest.approx(value, rel=1e-5, abs=1e-5), name
    assert abs(wanted.log["rewards/margins"]) > 1e-4  # the model has left its reference


@pytest.mark.parametrize("kind", ["decoder", "hybrid"])
def test_a_prompt_is_read_once(kind, tmp_path):
    one_by_one = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(PAIRS)}
    found, wanted = ours(tmp_path, kind, **one_by_one), trls(tmp_path, kind)
    answers = [max(len(pair["chosen_ids"]), len(pair["rejected_ids"])) for pair in PAIRS]
    assert found.tokens == sum(max(len(pair["prompt_ids"]) - 1, 1) + 2 * n for pair, n in zip(PAIRS, answers))
    for name, gradient in wanted.gradients.items():
        close(found.gradients[name], gradient, 1e-5)
