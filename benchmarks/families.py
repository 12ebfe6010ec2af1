"""Tries the main job on a small random model of every RoPE family in the installed transformers.

Each family ends in one of four ways: it does the job, it is refused by name, it cannot be built small, or it fails.
A failure is a wrong number or an error that names no cause, and makes the exit status 1.
"""

import argparse
import contextlib
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_longctx as lc
from benchmarks.small_families import TRAINED_LENGTH, VOCAB, small_model
from hf_longctx.checkpoints.exporting.rewrite import rewrite
from hf_longctx.checkpoints.text_model import MULTIMODAL
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.messages import UnsupportedError
from hf_longctx.models.config import CONFIGS, BackboneConfig
from hf_longctx.models.decoder import Decoder
from hf_longctx.ops.check import relative_error
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.plan import plan
from hf_longctx.planning.steps import load_config

TOLERANCE = 1e-4
LENGTH = 4 * TRAINED_LENGTH  # after the extension
DOCUMENTS = torch.randint(3, VOCAB, (1, 62), generator=torch.Generator().manual_seed(0)).split([11, 1, 41, 9], 1)
LONG = DOCUMENTS[2]  # longer than any window, and than the trained length
PACKED = lc.PackingCollator()([{"input_ids": document[0]} for document in DOCUMENTS])
_CHARACTERS = {chr(code): code - 31 for code in range(31, 127)}  # the first pads, and its embedding is all zeros


def same(what: str, found: torch.Tensor, wanted: torch.Tensor) -> None:
    if not (error := relative_error(found, wanted)) <= TOLERANCE:
        raise AssertionError(f"{what}: relative error {error:.1e}")


def plain(folder: Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def check_passes(model: PreTrainedModel, stock: PreTrainedModel) -> None:
    """Logits and losses are stock's: alone, packed and in evaluation."""
    with torch.no_grad():
        found, wanted = model(LONG, labels=LONG), stock(LONG, labels=LONG, use_cache=False)
        same("logits", found.logits, wanted.logits)
        same("loss", found.loss, wanted.loss)
        alone = torch.cat([stock(document, use_cache=False).logits for document in DOCUMENTS], 1)
        same("packed logits", model(PACKED["input_ids"], position_ids=PACKED["position_ids"]).logits, alone)
    losses = torch.nn.functional.cross_entropy(wanted.logits[0, :-1], LONG[0, 1:], reduction="none")
    decoder = Decoder(model)
    same("token losses", -decoder.logprobs(decoder.hidden({"input_ids": LONG})[0, :-1], LONG[0, 1:]), losses)


def check_gradients(model: PreTrainedModel, stock: PreTrainedModel) -> None:
    """A packed row has the gradients of its documents alone. One of our forms is compared with itself."""
    alone = model if isinstance(model.config, BackboneConfig) else stock
    losses = [alone(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in DOCUMENTS if ids.shape[1] > 1]
    totals = model(**PACKED).loss, sum(losses) / (PACKED["labels"] >= 0).sum()
    found, wanted = (
        torch.autograd.grad(total, [p for p in owner.parameters() if p.requires_grad], materialize_grads=True)
        for owner, total in zip((model, alone), totals)
    )
    same("gradients", *(torch.cat([g.flatten() for g in gradients]) for gradients in (found, wanted)))


def check_generation(model: PreTrainedModel, stock: PreTrainedModel) -> None:
    """Each row of a batch with padding gets the scores that stock gives it alone."""
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"eos_token_id": None, "pad_token_id": 0}
    mask = (torch.arange(12) >= torch.tensor([[0], [7]])).long()
    found = torch.stack(model.generate(LONG[:, :12] * mask, attention_mask=mask, **options).logits, 1)
    for row, prompt in enumerate((LONG[:, :12], LONG[:, 7:12])):
        same("generation", found[row], torch.cat(stock.generate(prompt, **options).logits))


@torch.no_grad()
def extend(model: PreTrainedModel) -> str:
    before, remark = model(LONG).logits, ""
    try:
        lc.extend_context(model, LENGTH)
    except lc.InputError:
        lc.extend_context(model, LENGTH, "abf")
        remark = ", extended by abf since it takes no yarn"
    if hasattr(model, "rotates_in_full_attention") and not model.rotates_in_full_attention():
        same("logits under a longer context", model(LONG).logits, before)
        return ", with RoPE only in its windows, which stays as it is"
    assert not torch.equal(model(LONG).logits, before), "the extension changed nothing"
    return remark


def train_a_lora(model: PreTrainedModel) -> PreTrainedModel:
    """Take a step with checkpointing, and return the merged model."""
    adapted = lc.add_lora(model, rank=2).train()
    if model.supports_gradient_checkpointing:
        getattr(model, f"{CHECKPOINTING}_enable")()
    before = adapted(**PACKED)
    assert before.logits is None, "training builds the full logits"
    before.loss.backward()
    torch.optim.SGD(adapted.parameters(), lr=0.01).step()
    with torch.no_grad():
        after = adapted.eval()(**PACKED)
        assert after.loss != before.loss, "the step changed nothing"
        merged = adapted.merge_and_unload()
        same("merged logits", merged(**PACKED).logits, after.logits)
    return merged


def train_recall(folder: Path) -> str:
    """Take a few steps of recall training, and check its export. Say why, if the family is refused."""
    model, vocabulary = lc.from_checkpoint(folder / "source"), Tokenizer(BPE(_CHARACTERS, [], unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="~", pad_token=chr(31))
    try:
        lc.train_recall(model, tokenizer, [{"input_ids": LONG[0].tolist()}], LENGTH, steps=3)
    except lc.InputError as error:
        if not str(error).startswith("Recall training"):  # such as a loss that is not finite
            raise
        return f", without recall training ({error})"
    model.save_pretrained(folder / "recall")
    rewrite(str(folder / "recall"), folder / "recall-exported", stock=True)
    check_passes(model, plain(folder / "recall-exported"))
    return ""


def main_job(folder: Path) -> str:
    """Check the checkpoint in `folder / "source"` as it is, and then extended, trained and exported."""
    model, stock = lc.from_checkpoint(folder / "source"), plain(folder / "source")
    for check in (check_passes, check_gradients, check_generation):
        check(model, stock)
    report = plan(load_config(str(folder / "source")), LENGTH, None, Setup(), 1 << 30)
    assert report["parameters"] == stock.num_parameters(), "the planner miscounts the parameters"

    remark = extend(model) if model.config.uses_rope else ", with no RoPE in full attention to extend"
    train_a_lora(model).save_pretrained(folder / "trained")
    rewrite(str(folder / "trained"), folder / "exported", stock=True)
    check_passes(model, plain(folder / "exported"))
    form = "one of our forms" if isinstance(model.config, BackboneConfig) else "its stock class"
    return f"as {form}{remark}{train_recall(folder)}"


def text_model_job(whole: PreTrainedModel, folder: Path) -> str:
    """Check the text model against the whole one in `folder / "source"`, and then do the main job with it."""
    model = lc.from_checkpoint(folder / "source")
    for check in (check_passes, check_generation):
        check(model, whole)
    rewrite(str(folder / "source"), folder / "text" / "source", stock=True)
    return f"its text model, {main_job(folder / 'text')}"


def outcome(family: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, default = Path(scratch), CONFIG_MAPPING[family]()
        try:
            default.save_pretrained(folder / "default")
            load_config(str(folder / "default"))  # most refusals need only the config
            try:
                (model := small_model(family))(LONG, use_cache=False)
                model.save_pretrained(folder / "source")
            except Exception as error:
                return "not built", " ".join(str(error).split())[:100]
            return "works", text_model_job(model, folder) if family in MULTIMODAL else main_job(folder)
        except UnsupportedError as error:
            return "refused", str(error).partition("supported: ")[2].partition(". See docs")[0] or str(error)
        except Exception as error:
            return "FAILS", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def rope_families() -> list[str]:
    found = []
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - CONFIGS.keys():
        with contextlib.suppress(Exception):  # a few configs have no defaults
            if CONFIG_MAPPING[family]().get_text_config(decoder=True).rope_parameters:
                found.append(family)
    return sorted(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="Values of model_type. Default: all with RoPE.")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("hf_longctx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    groups = defaultdict(list)
    for family in parser.parse_args().families or rope_families():
        groups[result := outcome(family)].append(family)
        print(family, *result, sep=": ", file=sys.stderr, flush=True)
    print(
        f"transformers {transformers.__version__}\n\n| Outcome | How, or why | Count | Families |\n|---|---|---:|---|"
    )
    for (kind, detail), families in sorted(groups.items(), reverse=True):
        print(f"| {kind} | {detail} | {len(families)} | {', '.join(families)} |")
    sys.exit(any(kind == "FAILS" for kind, _ in groups))


if __name__ == "__main__":
    main()
