"""Gives the verdict on a run's final model, on held-out text that no stage has trained on."""

import gc
from collections.abc import Callable

import torch
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.holdout import unseen_tokens
from hf_longctx.evaluation.saved_verdict import verdict_on
from hf_longctx.evaluation.verdict import VerdictReport
from hf_longctx.inference.losses import Document
from hf_longctx.messages import logger
from hf_longctx.training.stages.base.data import StageData
from hf_longctx.training.stages.base.plan import StagePlan, StageReport


def has_failed(report: StageReport) -> bool:
    verdict = report.get("verdict")
    return verdict is not None and verdict["worked"] is False


def give_verdict(
    plans: list[StagePlan],
    data_of: Callable[[int], StageData],
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
) -> VerdictReport | None:
    """Compare the user's model with the final one, if that was to read further or is a new hybrid."""
    last = plans[-1]
    run = last.run
    if run.model is None or not last.stage.eval_documents or not last.has_verdict:
        return None
    documents, names = _unseen_text(plans, [data_of(index) for index in range(len(plans))])
    gc.collect()  # the last stage's model makes room
    questions = run.eval_questions or []
    try:
        return verdict_on(
            last.folder,
            run.model,
            tokenizer,
            documents,
            names,
            samples=run.verdict_rows,
            questions=questions,
            finds_reach=last.stage.improves_reach,
            device=device,
        )
    except torch.OutOfMemoryError:  # it may have fitted only in shards, or in 4 bits
        logger.warning("The model is saved, but there is no verdict: it does not fit on one device.")
        return None


def _unseen_text(plans: list[StagePlan], data: list[StageData]) -> tuple[list[Document], list[str]]:
    """Return the latest held-out text that fills a row once all that any stage trained on is cut out, and its names."""
    length = plans[-1].config.context_length
    for plan, own in reversed(list(zip(plans, data))):
        # A stream cannot be searched, but it has left out the documents of its own `eval_data`.
        streams = [other.stage for other in plans if other.stage.streams()]
        if any(not stage.eval_data or stage.eval_data != plan.stage.eval_data for stage in streams):
            continue
        trained = [part for other, found in zip(plans, data) if not other.stage.streams() for part in found.parts]
        unseen = unseen_tokens(own.set_aside, trained)
        if sum(len(document["input_ids"]) for document in unseen) >= length:
            return unseen, plan.held_out_names
    return [], []
