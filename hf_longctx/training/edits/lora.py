"""LoRA through peft."""

from collections.abc import Sequence
from pathlib import Path

from peft import LoraConfig, PeftModel, PeftModelForCausalLM
from torch import nn

from hf_longctx.checkpoints.adapters.adapter import OUR_FILE, ignoring_stock_copies, ready_to_merge, saving_adapter
from hf_longctx.checkpoints.adapters.stock_adapter import key_mapping, write_stock_form
from hf_longctx.checkpoints.load import read_config
from hf_longctx.messages import InputError, unknown
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.publishing import Pushing
from hf_longctx.planning.stock import expert_weights
from hf_longctx.training.recipe.fields import Recipe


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
    "norms" and "embeddings", which are then trained in full.
    """
    config = lora_config(model, rank, alpha, targets, also_train)
    config.base_model_name_or_path = model.name_or_path or None
    return Adapted(model, config)


def with_lora(recipe: Recipe, model: CausalLM) -> CausalLM:
    rank, alpha, also_train = recipe.lora_rank, recipe.lora_alpha, recipe.lora_also_train or ()
    return add_lora(model, rank, alpha=alpha, targets=recipe.lora_targets, also_train=also_train) if rank else model


def lora_config(
    model: CausalLM, rank: int, alpha: float | None, targets: Sequence[str] | None, also_train: Sequence[str] | None
) -> LoraConfig:
    """peft's config for the arguments of `add_lora`. A name that the model does not have is refused."""
    linear = {_short_name(name) for name, module in model.named_modules() if _is_linear(module)}
    experts = {name.rpartition(".")[2] for name, _ in expert_weights(model)}
    if wrong := sorted(set(targets or ()) - linear - experts):
        raise unknown("LoRA target", wrong[0], sorted(linear | experts))
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    table, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    chosen, tied = set(targets or (linear | experts) - {head}), getattr(model.config, "tie_word_embeddings", False)
    parts = {
        "norms": [name for name, module in model.named_modules() if _is_norm(module)],
        "embeddings": [table] if tied else [table, head],
    }
    if wrong := sorted(set(also_train or ()) - parts.keys()):
        raise unknown("part to train", wrong[0], parts)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=sorted(chosen & linear),
        target_parameters=[f"experts.{name}" for name in sorted(chosen & experts)] or None,
        modules_to_save=[name for part in also_train or () for name in parts[part]] or None,
        ensure_weight_tying=tied and "embeddings" in (also_train or ()),
    )


def _short_name(module: str) -> str:
    """The last part of a module's name, or the last two if it is an item of a list."""
    parts = module.split(".")
    return ".".join(parts[-2 if parts[-1].isdigit() else -1 :])


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and "Router" not in type(module).__name__  # a router returns more


def _is_norm(module: nn.Module) -> bool:
    """Stock families share no class for their norms, only a way of naming them."""
    return "Norm" in type(module).__name__ and next(module.parameters(recurse=False), None) is not None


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
