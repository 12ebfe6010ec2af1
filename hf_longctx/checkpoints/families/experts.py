"""What the families with experts share."""

import re
from collections import defaultdict

import torch

from hf_longctx.checkpoints.families.family import Fields, Weights, same
from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig

# transformers adds the balancing loss if it is asked for the routers' logits.
BALANCING = same("router_aux_loss_coef") | {"balance_experts": "output_router_logits"}
NO_BALANCING = {"output_router_logits": False}  # a stock model without experts fails if it is asked for them
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def routed_layers(ours: BackboneConfig) -> list[int]:
    return [i for i, layer in enumerate(ours.layer_specs()) if layer.feed_forward and layer.feed_forward.routes]


def read_layers(count: int, layers: list[int]) -> Fields:
    return {"num_experts": count, "expert_layers": layers} if layers else {}


def stack(weights: Weights) -> Weights:
    """Join the matrices that files hold for each expert into the stacks that a loaded model holds."""
    stacked, layers = {}, defaultdict[str, Weights](dict)
    for name, tensor in weights.items():
        if match := _OF_ONE_EXPERT.fullmatch(name):
            layers[match[1]][name] = tensor
        else:
            stacked[name] = tensor
    for layer, found in layers.items():
        is_gated = any(name.endswith("gate_proj.weight") for name in found)
        count = 1 + max(int(name.split(".")[-3]) for name in found)
        for kinds in (("gate", "up") if is_gated else ("up",), ("down",)):
            names = [f"{layer}.{expert}.{kind}_proj.weight" for expert in range(count) for kind in kinds]
            stacked[f"{layer}.{'_'.join(kinds)}_proj"] = _joined(names, found).unflatten(0, (count, -1))
    return stacked


def _joined(names: list[str], weights: Weights) -> torch.Tensor:
    for name in names:
        if name not in weights:
            raise InputError(f"The checkpoint lacks the weights {name}.")
        if weights[name].shape != weights[names[0]].shape:
            raise InputError(f"The weight {name} is {tuple(weights[name].shape)}, unlike those of the other experts.")
    return torch.cat([weights[name] for name in names])
