"""Measures how far a model reads. docs/guides/evaluation.md describes each measure."""

from hf_longctx.evaluation.callback import EvaluationCallback
from hf_longctx.evaluation.longbench.records import load_longbench
from hf_longctx.evaluation.longbench.run import measure_longbench, score_predictions
from hf_longctx.evaluation.longrope import search_longrope
from hf_longctx.evaluation.perplexity import measure_perplexity
from hf_longctx.evaluation.quiz.items import load_questions
from hf_longctx.evaluation.recall import measure_recall
from hf_longctx.evaluation.retrieval import measure_retrieval
from hf_longctx.evaluation.verdict import measure_verdict
from hf_longctx.inference.baselines import Answer, Question, compress, map_reduce, read_whole, summarize, truncate
from hf_longctx.inference.reader import Reader, UnreadError

__all__ = [
    "Answer",
    "EvaluationCallback",
    "Question",
    "Reader",
    "UnreadError",
    "compress",
    "load_longbench",
    "load_questions",
    "map_reduce",
    "measure_longbench",
    "measure_perplexity",
    "measure_recall",
    "measure_retrieval",
    "measure_verdict",
    "read_whole",
    "score_predictions",
    "search_longrope",
    "summarize",
    "truncate",
]
