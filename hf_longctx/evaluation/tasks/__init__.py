"""The kinds of task that recall is measured by. Each makes a `Problem` from `Material`, in a file of its own."""

from collections.abc import Callable

from hf_longctx.evaluation.quiz.question import Material, Problem
from hf_longctx.evaluation.tasks import chain, keys, lookups, passages, reworded, values

KINDS: dict[str, Callable[[Material], Problem]] = {
    "prose": lookups.in_prose,
    "code": lookups.in_code,
    "records": lookups.in_records,
    "values": values.make,
    "keys": keys.make,
    "chain": chain.make,
    "reworded": reworded.make,
    "passages": passages.make,
}
