"""Reads a Jupyter notebook as Markdown: its prose, its code and the text that the code printed."""

import json
import re
from typing import Any

from hf_longctx.messages import InputError

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_UNSEEN = re.compile(
    r"(?P<code>```.*?```|`[^`\n]+`|\$\$.*?\$\$)"  # which shows any of the following as it is typed
    r"|!?\[(?P<label>(?:[^\[\]]|\[[^\[\]]*+\])*+)\]\((?:[^()]|\([^()]*+\))*+\)"  # a link or a picture
    r"|<!--.*?-->|<(?P<element>style|script)\b.*?</(?P=element)>|</?(?:a|img|iframe|source|video|audio)\b[^<>]*+>"
    r"|^ {0,3}\[[^\[\]^]++\]:[ \t]*\S+$",  # the target of a link that is given apart
    re.DOTALL | re.MULTILINE,
)


def read(content: bytes) -> list[str]:
    try:
        parts = [part for cell in json.loads(content)["cells"] for part in _parts(cell)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"not a whole notebook of format 4 ({type(error).__name__}: {error}).") from None
    return ["\n\n".join(part for part in parts if part.strip())]


def _parts(cell: dict[str, Any]) -> list[str]:
    source = "".join(cell["source"])  # a text, or a list of its lines
    if cell["cell_type"] != "code":
        return [_shown(source).strip()]
    return [_fenced(text) for text in (source, *map(_printed, cell.get("outputs", [])))]


def _shown(markdown: str) -> str:
    """Take the targets of links, the pictures' data and the comments out of Markdown."""
    return _UNSEEN.sub(lambda found: found["code"] or _shown(found["label"] or ""), markdown) if markdown else ""


def _printed(output: dict[str, Any]) -> str:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    forms = output.get("data", {})
    if "text/markdown" in forms:
        return _shown("".join(forms["text/markdown"]))
    if any(form.startswith("image/") for form in forms):  # its text is only a stand-in, such as <Figure size 640x480>
        return ""
    text = "".join(output.get("text") or forms.get("text/latex") or forms.get("text/plain", ""))
    lines = _COLOUR.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)  # a progress bar overwrites its line


def _fenced(text: str) -> str:
    return "```\n" + text.strip("\n") + "\n```" if text.strip() else ""
