"""LoRA through peft."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig, PeftModel, PeftModelForCausalLM
from torch import nn
from transformers import PreTrainedModel

from hf_longctx.checkpoints.adapters.adapter import ignoring_stock_copies, ready_to_merge
from hf_longctx.checkpoints.adapters.saving import OUR_FILE, saving_adapter
from hf_longctx.checkpoints.adapters.stock_adapter import key_mapping, write_stock_form
from hf_longctx.checkpoints.by_layer import Weights, merged_by_layer
from hf_longctx.checkpoints.load import read_config
from hf_longctx.layers.norm import is_norm
from hf_longctx.messages import InputError, check_known
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.decoder import Decoder
from hf_longctx.models.publishing import Pushing
from hf_longctx.planning.stock import expert_weights
from hf_longctx.training.edits.edit import Edit

_FUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}  # the experts keep these two in one matrix


def add_lora(
    model: CausalLM,
    rank: int = 8,
    *,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    also_train: Sequence[str] = (),
) -> PeftModel:
    """Wrap the model in a LoRA adapter that is saved with its context extension. `from_checkpoint` opens that folder.

    By default the blocks' linear layers and experts are adapted, with `alpha` twice the rank. `also_train` may name
    "norms" and "embeddings", which are then trained in full. The experts hold `gate_proj` and `up_proj` in one
    matrix, so either target adapts both.
    """
    return Lora(rank, alpha, targets, also_train or ()).attach(model)


@dataclass(frozen=True)
class Lora(Edit):
    """The arguments of `add_lora`, as an edit."""

    rank: int
    alpha: float | None = None
    targets: Sequence[str] | None = None
    also_train: Sequence[str] = ()

    def attach(self, model: PreTrainedModel) -> PeftModel:
        Decoder(model).require_merged()
        config = self.peft_config(model)
        config.base_model_name_or_path = model.name_or_path or None
        return Adapted(model, config)

    @contextlib.contextmanager
    def disabled(self, edited: PeftModel) -> Iterator[None]:
        trained = [parameter for parameter in edited.parameters() if parameter.requires_grad]
        with edited.disable_adapter():
            for parameter in trained:  # peft freezes an adapter that it switches off, and FSDP would remember that
                parameter.requires_grad_()
            yield

    def merge(self, edited: PeftModel) -> PreTrainedModel:
        return edited.merge_and_unload()

    def remove(self, edited: PeftModel) -> PreTrainedModel:
        return edited.unload()

    def merge_by_layer(self, edited: PeftModel) -> tuple[PreTrainedModel, Iterator[Weights]]:
        return merged_by_layer(edited)

    def peft_config(self, model: PreTrainedModel) -> LoraConfig:
        """Return peft's config for this model. A name that the model does not have is refused."""
        modules, experts = self._targets(model)
        is_tied = getattr(model.config, "tie_word_embeddings", False)
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            target_modules=modules,
            target_parameters=[f"experts.{name}" for name in experts] or None,
            modules_to_save=self._trained_in_full(model, is_tied) or None,
            ensure_weight_tying=is_tied and "embeddings" in self.also_train,
        )

    def _targets(self, model: PreTrainedModel) -> tuple[list[str], list[str]]:
        """Return the names of the linear layers and of the experts' matrices that are adapted."""
        linear = {_short_name(name) for name, module in model.named_modules() if _is_linear(module)}
        experts = {name.rpartition(".")[2] for name, _ in expert_weights(model)}
        fused = {name: whole for name, whole in _FUSED.items() if whole in experts}
        check_known("LoRA target", self.targets or (), sorted({*linear, *experts, *fused}))
        if self.targets:
            chosen = {*self.targets, *(fused[name] for name in self.targets if name in fused)}
        else:
            chosen = (linear | experts) - {_name_of(model.get_output_embeddings(), model)}
        return sorted(chosen & linear), sorted(chosen & experts)

    def _trained_in_full(self, model: PreTrainedModel, is_tied: bool) -> list[str]:
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        parts = {
            "norms": [name for name, module in model.named_modules() if _is_trainable_norm(module)],
            "embeddings": [_name_of(module, model) for module in ([table] if is_tied else [table, head])],
        }
        check_known("part to train", self.also_train, parts)
        return [name for part in dict.fromkeys(self.also_train) for name in parts[part]]


def _name_of(part: nn.Module, model: nn.Module) -> str:
    return next(name.rpartition(".")[2] for name, module in model.named_modules() if module is part)


def _short_name(module: str) -> str:
    """The last part of a module's name, or the last two if it is an item of a list."""
    parts = module.split(".")
    return ".".join(parts[-2 if parts[-1].isdigit() else -1 :])


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and "Router" not in type(module).__name__  # a router returns more


def _is_trainable_norm(module: nn.Module) -> bool:
    return is_norm(module) and next(module.parameters(recurse=False), None) is not None


def _has_other_tokens(adapted: PeftModel) -> bool:
    """Whether the vocabulary is not the base model's. To find that out, peft would read a foreign config as ours."""
    if not (base := adapted.active_peft_config.base_model_name_or_path):
        return False
    try:
        return read_config(base)[1].vocab_size != adapted.config.vocab_size
    except InputError:  # the base is out of reach
        return False


class Adapted(Pushing, PeftModelForCausalLM):
    """A peft model that saves its context extension, a card, and weights that the stock base can load."""

    def save_pretrained(self, save_directory: str, *args: object, **kwargs: object) -> None:
        kwargs.setdefault("save_embedding_layers", _has_other_tokens(self))
        if not kwargs.get("is_main_process", True):
            super().save_pretrained(save_directory, *args, **kwargs)
            return
        with saving_adapter(self, Path(save_directory)):
            super().save_pretrained(save_directory, *args, **kwargs)
            write_stock_form(self, Path(save_directory), keep_ours=False)

    def load_adapter(self, model_id: str, *args: object, **kwargs: object) -> object:
        kwargs.setdefault("key_mapping", key_mapping(self.get_base_model()))
        with ignoring_stock_copies(Path(model_id, OUR_FILE).is_file()):
            return super().load_adapter(model_id, *args, **kwargs)

    def merge_and_unload(self, *args: object, **kwargs: object) -> CausalLM:
        return ready_to_merge(self).base_model.merge_and_unload(*args, **kwargs)

    def create_or_update_model_card(self, output_dir: str) -> None:
        """Do nothing, since saving writes our own card."""
