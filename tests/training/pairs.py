"""One step of DPO, in our trainer and in TRL's, of a model that has moved away from its reference."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import trl
from datasets import Dataset
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.training.edits.lora import Lora
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.pairs import dpo_phase
from hf_longctx.training.engine.phases import PhaseRunner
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
_STEP |= {"learning_rate": 1e-6}
_STEP |= {"use_cpu": not torch.cuda.is_available(), "disable_tqdm": True, "per_device_train_batch_size": len(PAIRS)}


def ours(folder, kind, lora=False, params=None, **fields):
    model = lc.from_checkpoint(small_model(kind)) if kind in _FAMILIES else tiny(kind)
    beforehand = (params or {}).get("precompute_ref_log_probs", not lora)
    edit, pairs = Lora(2) if lora else None, Dataset.from_list(PAIRS)
    phase, found = dpo_phase(model, pairs, params, edit, None, beforehand, _STEP["use_cpu"]), _Step()

    def prepare(trainer):
        phase.prepare(trainer)
        found.watch(trainer.model)

    runner = PhaseRunner(model, Path(folder), partial(lc.LongCtxTrainingArguments, **_STEP | fields))
    with register_optimizer_step_pre_hook(found.keep_gradients):
        runner.run(replace(phase, prepare=prepare))
    found.keep_log(runner.log)
    return found


class _Tokenised(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


def trls(folder, kind, lora=False, params=None):
    args = trl.DPOConfig(str(folder), **_STEP, **params or {}, max_length=None, **{CHECKPOINTING: False})
    model = small_model(kind) if kind in _FAMILIES else tiny(kind)
    model = lc.from_checkpoint(model) if kind == "qwen3_5_text" else model
    options = {"peft_config": Lora(2).peft_config(model)} if lora else {"ref_model": copy.deepcopy(model)}
    data = {"train_dataset": Dataset.from_list(PAIRS), "processing_class": tokenizer()}
    trainer, found = _Tokenised(model, args=args, **data, **options), _Step()
    found.watch(trainer.model)
    with register_optimizer_step_pre_hook(found.keep_gradients):
        trainer.train()
    found.keep_log(trainer.state.log_history)
    return found


class _Step:
    """Moves a model away from its reference, and keeps what one step of it computes."""

    def watch(self, model):
        self.model, self.tokens, generator = model, 0, torch.Generator().manual_seed(1)
        ranks.reshard(model)
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name, parameter in self.trained.items():
            change = 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
            if isinstance(parameter, DTensor):
                change = distribute_tensor(change, parameter.device_mesh, parameter.placements)
            with torch.no_grad():
                parameter.copy_(change if "lora_" in name else parameter + change / 5)
        model.get_input_embeddings().register_forward_hook(self.count)

    def count(self, _, given, __):
        self.tokens += given[0].numel() * torch.is_grad_enabled()

    def keep_gradients(self, *_):
        grads = {name: p.grad for name, p in self.trained.items()}
        self.gradients = {name: g.full_tensor() if isinstance(g, DTensor) else g.clone() for name, g in grads.items()}

    def keep_log(self, lines):
        self.log = {n: v for n, v in lines[0].items() if n not in ("grad_norm", "num_tokens", "tokens_per_second")}
