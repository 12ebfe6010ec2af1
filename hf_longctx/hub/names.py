"""Names that may be published."""

import os
import re
from pathlib import Path, PureWindowsPath


def is_hub_id(name: str | None) -> bool:
    """Whether it has the form of one, and is no path here."""
    return bool(name and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not os.path.exists(str(name))


def public_name(name: str) -> str:
    """A Hub id as it is, and of a path only its last part."""
    if is_hub_id(name) or name.startswith("builtin:"):
        return name
    return Path(name).resolve().name if os.path.exists(name) else PureWindowsPath(name).name
