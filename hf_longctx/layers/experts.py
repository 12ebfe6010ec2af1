"""A mixture of experts: a router sends each token to a few MLPs of many, and one more MLP may serve all tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init
from transformers.activations import ACT2FN

from hf_longctx.layers.contract import FeedForwardSpec, Part, Spec, check_positive, scaled
from hf_longctx.layers.cost import Activations, Step
from hf_longctx.layers.init import Matrices
from hf_longctx.layers.mlp import MLPSpec
from hf_longctx.messages import InputError, unknown
from hf_longctx.ops.grouped import grouped_linear
from hf_longctx.ops.tensors import widen

_ROUTERS = ("softmax", "sigmoid")


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(FeedForwardSpec):
    term, routes = "experts", True
    num_experts: int
    num_experts_per_tok: int
    expert_size: int
    expert_input_size: int
    shared_expert_size: int
    shared_expert_gate: bool
    router_type: str
    router_normalized: bool
    router_multiplier: float
    router_aux_loss_coef: float
    balance_experts: bool
    hidden_act: str
    mlp_bias: bool
    mlp_gated: bool

    def __post_init__(self) -> None:
        check_positive(self, "num_experts", "num_experts_per_tok", "expert_size")
        if self.num_experts_per_tok > self.num_experts:
            raise InputError(f"num_experts_per_tok must not exceed the {self.num_experts} experts.")
        if min(self.expert_input_size, self.shared_expert_size, self.router_aux_loss_coef) < 0:
            raise InputError("expert_input_size, shared_expert_size and router_aux_loss_coef must not be negative.")
        if self.router_type not in _ROUTERS:
            raise unknown("router_type", self.router_type, _ROUTERS)
        self._mlp(self.expert_size)  # checks the activation

    def _mlp(self, size: int, width: int = 0) -> MLPSpec:
        return MLPSpec(
            hidden_size=width or self.hidden_size,
            intermediate_size=size,
            hidden_act=self.hidden_act,
            mlp_bias=self.mlp_bias,
            mlp_gated=self.mlp_gated,
        )

    @property
    def expert(self) -> MLPSpec:
        return self._mlp(self.expert_size, self.expert_input_size)

    @property
    def shared(self) -> MLPSpec:
        return self._mlp(self.shared_expert_size)

    def build(self) -> Part:
        return Mixture(self)

    def inner(self) -> dict[str, Spec]:
        return {"shared_expert": self.shared}

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        """Each of a token's experts has a copy of its input, and two of its output."""
        one, shared = self.expert.activations(itemsize, on_cpu), self.shared.activations(itemsize, on_cpu)
        row, chosen = self.expert.hidden_size * itemsize, self.num_experts_per_tok
        kept = chosen * (one.kept + 2 * row) + shared.kept + 16 * self.num_experts
        return Activations(kept, max(chosen * (one.added + 2 * row), shared.added))

    def work(self, length: int) -> Step:
        multiply_adds = self.num_experts * self.hidden_size + self.num_experts_per_tok * self.expert.weights()
        return Step.per_token("routed", self.term, length, self.hidden_size, multiply_adds)

    def weights(self) -> int:
        return self.num_experts * self.expert.weights() + self.shared.weights()

    def router_loss(self, routing: Tensor, padding: Tensor | None) -> Tensor:
        """The Switch Transformer's balancing loss, over the real tokens of all layers together, as in transformers.

        It is the number of experts times Σ (how often an expert is chosen × its mean probability).
        """
        real = routing if padding is None else routing.masked_fill(padding[..., None, None], 0)
        probabilities, choices = real.sum((0, 1))
        visits = (choices.sum() / self.num_experts_per_tok).clamp(min=1)  # tokens × layers
        loss = self.router_aux_loss_coef * self.num_experts * (probabilities / visits * (choices / visits)).sum()
        return loss.expand(routing.shape[:2])


class Router(Matrices):
    """Scores the experts. It is no linear layer, so that quantisers and LoRA's defaults leave it alone."""

    choice_bias: Tensor | None

    def __init__(self, spec: ExpertsSpec) -> None:
        super().__init__()
        self.count, self.normalized = spec.num_experts_per_tok, spec.router_normalized
        self.multiplier = spec.router_multiplier
        self.weight = nn.Parameter(torch.empty(spec.num_experts, spec.hidden_size))
        # It is added to the sigmoids for the choice alone, and has no gradient.
        bias = torch.zeros(spec.num_experts, dtype=torch.float32) if spec.router_type == "sigmoid" else None
        self.register_buffer("choice_bias", bias)

    def reset_parameters(self) -> None:
        if self.choice_bias is not None:
            init.zeros_(self.choice_bias)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's experts and their weights, and its routing: every expert's probability, and 1 if chosen."""
        if self.choice_bias is None:
            scores = probabilities = widen(F.linear(hidden, self.weight)).softmax(-1)
            chosen = scores.topk(self.count).indices
        else:
            scores = widen(F.linear(widen(hidden), widen(self.weight))).sigmoid()
            chosen, probabilities = (scores + self.choice_bias).topk(self.count).indices, _shares(scores)
        weights = scores.gather(-1, chosen)
        routing = torch.stack([probabilities, torch.zeros_like(scores).scatter(-1, chosen, 1.0)], -2)
        return chosen, scaled(_shares(weights) if self.normalized else weights, self.multiplier), routing


def _shares(scores: Tensor) -> Tensor:
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-20)


class Experts(Matrices):
    """The experts' matrices, stacked and named as in transformers, so that peft adapts both alike."""

    def __init__(self, spec: ExpertsSpec) -> None:
        super().__init__()
        count, width, size = spec.num_experts, spec.expert.hidden_size, spec.expert_size
        self.gated, self.activation = spec.mlp_gated, ACT2FN[spec.hidden_act]
        if self.gated:
            self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * size, width))
        else:
            self.up_proj = nn.Parameter(torch.empty(count, size, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, size))

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is (batch, length, width), and the others (batch, length, experts of a token)."""
        down = self.down_proj
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(down), device=experts.device), right=True, out_int32=True)
        rows = F.embedding(order // chosen.shape[2], hidden.flatten(0, 1))  # its backward needs no atomic sums
        if self.gated:
            gate, up = grouped_linear(rows, self.gate_up_proj, ends).chunk(2, -1)
            inner = self.activation(gate) * up
        else:
            inner = self.activation(grouped_linear(rows, self.up_proj, ends))
        outputs = grouped_linear(inner, down, ends).index_select(0, order.argsort()).view(*chosen.shape, -1)
        return (weights[..., None, :].to(outputs.dtype) @ outputs).squeeze(2)


class Mixture(Part):
    def __init__(self, spec: ExpertsSpec) -> None:
        super().__init__()
        width, narrow = spec.hidden_size, spec.expert_input_size
        self.router, self.experts = Router(spec), Experts(spec)
        self.narrow_proj = nn.Linear(width, narrow, bias=spec.mlp_bias) if narrow else nn.Identity()
        self.widen_proj = nn.Linear(narrow, width, bias=spec.mlp_bias) if narrow else nn.Identity()
        self.shared_expert = spec.shared.build() if spec.shared_expert_size else None
        has_gate = spec.shared_expert_size and spec.shared_expert_gate
        self.shared_expert_gate = nn.Linear(width, 1, bias=False) if has_gate else None

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        chosen, weights, routing = self.router(hidden)
        routed = self.widen_proj(self.experts(self.narrow_proj(hidden), chosen, weights))
        if self.shared_expert is None:
            return routed, routing
        shared, gate = self.shared_expert(hidden)[0], self.shared_expert_gate
        return routed + (shared if gate is None else gate(hidden).sigmoid() * shared), routing
