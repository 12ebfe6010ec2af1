"""Reads a Word file. Hidden text is removed, and what Word draws but stores as no text is written in."""

import re
from collections.abc import Iterator

from lxml import etree
from lxml.etree import _Element as Element

from hf_longctx.data.reading.documents import office
from hf_longctx.data.reading.documents.archive import opened, read_xml
from hf_longctx.data.reading.documents.notation import box

_STORY = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
_STYLES = "word/styles.xml"
_OFF = ("0", "false", "off")
# The characters that two fonts of symbols draw for their codes. Symbol has Greek letters in the places of Latin ones.
_GREEK = "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖαβχδεφγηιϕκλμνοπθρστυϖωξψζ"
_SYMBOL = {code: chr(code) for code in b" !#%&()+,./0123456789:;<=>?[]_{|}"}
_SYMBOL |= dict(zip([*range(0x41, 0x5B), *range(0x61, 0x7B)], _GREEK))
_SYMBOL |= dict(zip(b"\x2d\xa2\xa3\xa5\xac\xae\xb0\xb1\xb3\xb4\xb7\xb8\xb9\xbb\xd6\xd7\xe5", "−′≤∞←→°±≥×•÷≠≈√⋅∑"))
_FONTS = {"Symbol": _SYMBOL, "Wingdings": dict(zip(b"\x6f\x78\xa8\xe0\xfb\xfc\xfd\xfe", "☐☒☐→✗✓☒☑"))}


def read(content: bytes) -> list[str]:
    with opened(content, ".docx") as archive:
        styles = Styles(read_xml(archive, _STYLES) if _STYLES in archive.namelist() else None)
        stories = {name: read_xml(archive, name) for name in archive.namelist() if _STORY.fullmatch(name)}
        for story in stories.values():
            _mend(story, styles)
        return [office.markdown(archive, stories, "docx")]


class Styles:
    """Looks up how a run of text is formatted."""

    def __init__(self, root: Element | None) -> None:
        styles = [] if root is None else root.iterfind("{*}style")
        self._styles = {_attribute(style, "styleId"): style for style in styles}

    def setting(self, run: Element, name: str) -> str | None:
        """The value of a run's property: its own, that of its style, or that of its paragraph's style."""
        for holder in self._holders(run):
            if (value := _value(holder, f"{{*}}rPr/{{*}}{name}")) is not None:
                return value
        return None

    def hides(self, run: Element) -> bool:
        return self.setting(run, "vanish") not in (None, *_OFF)

    def _holders(self, run: Element) -> Iterator[Element]:
        yield run
        paragraph = next(run.iterancestors("{*}p"), run)
        for name in (_value(run, "{*}rPr/{*}rStyle"), _value(paragraph, "{*}pPr/{*}pStyle")):
            seen = set()
            while name in self._styles and name not in seen:
                seen.add(name)
                yield self._styles[name]
                name = _value(self._styles[name], "{*}basedOn")


def _mend(story: Element, styles: Styles) -> None:
    namespace = etree.QName(story).namespace
    run_tag, text_tag = f"{{{namespace}}}r", f"{{{namespace}}}t"  # a formula's runs have another namespace
    for run in reversed(list(story.iter(run_tag))):  # inner ones first
        if styles.hides(run):
            run[:] = [part for part in run if etree.QName(part).localname in ("fldChar", "instrText")]
            continue
        position = styles.setting(run, "vertAlign")
        for part in run.findall("*"):
            text = _drawn_text(part)
            if text is None:
                continue
            if position in ("superscript", "subscript"):
                text = office.shifted(text, "sup" if position == "superscript" else "sub")
            written = etree.Element(text_tag, {"{http://www.w3.org/XML/1998/namespace}space": "preserve"})
            written.text = text
            if etree.QName(part).localname == "fldChar":  # the text goes before the field, which it must not be in
                part.addprevious(written)
            else:
                run.replace(part, written)
    for mark in story.findall(".//{*}p/{*}pPr"):  # a paragraph that is hidden whole has no number either
        paragraph = mark.getparent()
        if styles.hides(mark) and paragraph.find(".//{*}t") is None and paragraph.find(".//{*}fldChar") is None:
            paragraph.getparent().remove(paragraph)


def _drawn_text(part: Element) -> str | None:
    """The text that Word draws for a part of a run, or None if it is of another kind."""
    match etree.QName(part).localname:
        case "t":
            return part.text or ""
        case "noBreakHyphen":
            return "-"
        case "sym":
            code = re.search("[0-9a-f]{2}$", (_attribute(part, "char") or "").lower())
            return _FONTS.get(_attribute(part, "font") or "", {}).get(int(code[0], 16) if code else 0, "\ufffd")
        case "ruby":
            base, reading = (
                "".join(t.text or "" for t in part.iterfind(f"{{*}}{n}//{{*}}t")) for n in ("rubyBase", "rt")
            )
            return f"{base}({reading})"
        case "fldChar":
            return _form_value(part)
    return None


def _form_value(field: Element) -> str | None:
    """What a form's check box or drop-down list shows. A text field holds its value as ordinary text."""
    if (check_box := field.find("{*}ffData/{*}checkBox")) is not None:
        return box((_value(check_box, "{*}checked") or _value(check_box, "{*}default") or "0") not in _OFF)
    if (drop_down := field.find("{*}ffData/{*}ddList")) is not None:
        entries = {str(n): _attribute(entry, "val") for n, entry in enumerate(drop_down.iterfind("{*}listEntry"))}
        return entries.get(_value(drop_down, "{*}result") or _value(drop_down, "{*}default") or "0")
    return None


def _value(element: Element, path: str) -> str | None:
    """The value of the property at `path`, or None if it is not there. A switch without a value is on."""
    found = element.find(path)
    return None if found is None else _attribute(found, "val") or "1"


def _attribute(element: Element, name: str) -> str | None:
    return element.get(f"{{{etree.QName(element).namespace}}}{name}")
