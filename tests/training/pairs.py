"""One step of DPO, in our trainer and in TRL's, of a model that has moved away from its reference."""

import copy
from types import SimpleNamespace

import torch
import trl
from datasets import Dataset
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.training.edits.lora import lora_config
from hf_longctx.training.engine.dpo_trainer import dpo_arguments, dpo_trainer
from hf_longctx.training.recipe.fields import Recipe, Stage
from tests.helpers import tiny, tokenizer, tokens

_LENGTHS = [(41, 6, 2), (1, 5, 7), (29, 1, 12), (12, 3, 3)]  # the third pair's answers end on either side of 32
PAIRS = [
    {
        f"{part}_ids": tokens(n, seed=10 * i + j).tolist()
        for j, (part, n) in enumerate(zip(("prompt", "chosen", "rejected"), sizes))
    }
    for i, sizes in enumerate(_LENGTHS)
]
_FAMILIES = ("gemma2", "qwen3_5_text")
_STEP = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "save_strategy": "no", "logging_steps": 1, "bf16": False}
_STEP |= {"use_cpu": not torch.cuda.is_available(), "disable_tqdm": True, "per_device_train_batch_size": len(PAIRS)}


def ours(folder, kind, lora=False, params=None, **fields):
    recipe = Recipe(model="model", data=["pairs"], objective="dpo", lora_rank=2 * lora, dpo_params=params)
    args = dpo_arguments(Stage(recipe, _STEP | {"output_dir": str(folder)} | fields, frozenset()))
    model = lc.from_checkpoint(small_model(kind)) if kind in _FAMILIES else tiny(kind)
    return _step(dpo_trainer(recipe, args, tokenizer(), None, model, Dataset.from_list(PAIRS)))


class _Tokenised(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


def trls(folder, kind, lora=False, params=None):
    args = trl.DPOConfig(str(folder), **_STEP, **params or {}, max_length=None, **{CHECKPOINTING: False})
    model = small_model(kind) if kind in _FAMILIES else tiny(kind)
    model = lc.from_checkpoint(model) if kind == "qwen3_5_text" else model
    options = {"peft_config": lora_config(model, 2, None, None, None)} if lora else {"ref_model": copy.deepcopy(model)}
    return _step(
        _Tokenised(model, args=args, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer(), **options)
    )


def _step(trainer):
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    found, generator = SimpleNamespace(trainer=trainer, tokens=0), torch.Generator().manual_seed(1)
    for name, parameter in trained.items():
        change = 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
        if isinstance(parameter, DTensor):
            change = distribute_tensor(change, parameter.device_mesh, parameter.placements)
        with torch.no_grad():
            parameter.copy_(change if "lora_" in name else parameter + change / 5)

    def keep_gradients(*_):
        grads = {name: p.grad for name, p in trained.items()}
        found.gradients = {name: g.full_tensor() if isinstance(g, DTensor) else g.clone() for name, g in grads.items()}

    def count(_, given, __):
        found.tokens += given[0].numel() * torch.is_grad_enabled()

    trainer.model.get_input_embeddings().register_forward_hook(count)
    with register_optimizer_step_pre_hook(keep_gradients):
        trainer.train()
    found.log = {name: value for name, value in trainer.state.log_history[0].items() if name != "grad_norm"}
    return found
