"""Where a checkpoint came from, and under which licence, for its card."""

import contextlib
import os
from pathlib import Path
from typing import Any

from hf_longctx.checkpoints import files
from hf_longctx.hub.card import LICENCE_FIELDS
from hf_longctx.hub.folder import CARD, card_metadata, read_facts
from hf_longctx.hub.names import is_hub_id, public_name
from hf_longctx.models.publishing import NO_HISTORY


def history_of(source: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    """A folder that we exported has its history beside it. Any other checkpoint is the beginning of one."""
    if not (os.path.isdir(source) or is_hub_id(source)):
        return None
    if facts := read_facts(Path(source)):
        return {name: facts[name] for name in NO_HISTORY}
    stated: dict[str, Any] = {}
    with contextlib.suppress(OSError):  # a model loads without its card
        stated = card_metadata(Path(path).read_bytes()) if (path := files.find(source, CARD, hub)) else {}
    licence = {name: stated[name] for name in LICENCE_FIELDS if isinstance(stated.get(name), str)}
    return NO_HISTORY | {"base_model": public_name(source), "licence": licence}
