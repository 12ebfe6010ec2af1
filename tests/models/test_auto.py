"""What importing the package tells other libraries."""

import peft
import torch

from tests.helpers import tiny


def test_peft_s_default_targets_are_every_linear_layer_of_the_mixers():
    base = tiny("hybrid", mixers=["deltanet", "short_conv", "mamba1"], delta_key_heads=2, delta_value_heads=2)
    linear = sum(isinstance(module, torch.nn.Linear) for module in base.model.modules())
    model = peft.get_peft_model(base, peft.LoraConfig(r=2))
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * linear
