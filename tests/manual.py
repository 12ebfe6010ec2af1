"""Reads the manual: its pages, their blocks of code, the commands in those, and their links."""

import re
import shlex
import string

from tests.helpers import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(text, language):
    return [code for kind, code in _BLOCK.findall(text) if kind == language]


def code_of(text):
    """All that a page sets as code, in blocks and in its sentences."""
    return [code for _, code in _BLOCK.findall(text)] + re.findall(r"`([^`]+)`", _BLOCK.sub("", text))


def commands(text):
    """Yield the program and our arguments, for each line of the page's shell blocks that runs hf-longctx."""
    variables = {}
    for block in blocks(text, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.fullmatch(r"(\w+)=\"(.*)\"", line):
                variables[found[1]] = found[2]
            elif re.search(r"(^|[ /])hf-longctx |-m hf_longctx ", line.partition("#")[0]):
                words = shlex.split(string.Template(line).safe_substitute(variables), comments=True)
                at = next(index for index, word in enumerate(words) if re.search(r"hf[-_]longctx$", word))
                yield words[0].rpartition("/")[2], words[at + 1 :]


def broken_links(page):
    """The page's links to files of the project that lead to no file, or to no heading in it."""
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", _BLOCK.sub("", page.read_text("utf-8"))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(link)
    return broken


def _anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}
