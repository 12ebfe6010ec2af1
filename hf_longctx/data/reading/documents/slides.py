"""Reads PowerPoint's slides, with the speaker's notes. Hidden slides and shapes are removed."""

import posixpath
import re
import zipfile

from lxml.etree import _Element as Element

from hf_longctx.data.reading.documents import office
from hf_longctx.data.reading.documents.archive import opened, read_xml

_SLIDE = re.compile(r"ppt/(slides|notesSlides)/[^/]+\.xml")


def read(content: bytes) -> list[str]:
    with opened(content, ".pptx") as archive:
        slides = {name: read_xml(archive, name) for name in archive.namelist() if _SLIDE.fullmatch(name)}
        for name, slide in slides.items():
            _mend(slide)
            if slide.get("show") in ("0", "false"):
                for hidden in (slide, *(slides[notes] for notes in _notes_of(archive, name) if notes in slides)):
                    for shapes in hidden.iterfind("{*}cSld/{*}spTree"):
                        shapes.clear()
        return [office.markdown(archive, slides, "pptx")]


def _mend(slide: Element) -> None:
    for shape in slide.xpath("//*[*/*[local-name()='cNvPr'][@hidden='1' or @hidden='true']]"):
        shape.clear()
    for run in slide.iter("{*}r"):
        settings, text = run.find("{*}rPr"), run.find("{*}t")
        rise = "0" if settings is None else settings.get("baseline", "0")
        if text is not None and text.text and rise.strip("0%"):
            text.text = office.shifted(text.text, "sub" if rise.startswith("-") else "sup")


def _notes_of(archive: zipfile.ZipFile, slide: str) -> list[str]:
    links = f"ppt/slides/_rels/{posixpath.basename(slide)}.rels"
    found = read_xml(archive, links).iterfind("*") if links in archive.namelist() else []
    targets = (link.get("Target", "") for link in found if link.get("Type", "").endswith("/notesSlide"))
    return [f"ppt/notesSlides/{posixpath.basename(target)}" for target in targets]
