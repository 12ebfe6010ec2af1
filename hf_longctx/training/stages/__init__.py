"""The kinds of stage. Each is one file, with its settings and its phases, and one line in this table."""

from hf_longctx.training.stages.base.stage import Stage
from hf_longctx.training.stages.dpo import Dpo
from hf_longctx.training.stages.hybrid import Hybrid
from hf_longctx.training.stages.next_token import Pretrain, Sft
from hf_longctx.training.stages.recall import Recall
from hf_longctx.training.stages.window import Window

# By the names that `objective` takes.
STAGES: dict[str, type[Stage]] = {
    "pretrain": Pretrain,
    "sft": Sft,
    "dpo": Dpo,
    "recall": Recall,
    "window": Window,
    "hybrid": Hybrid,
}
