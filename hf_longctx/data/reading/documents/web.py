"""Reads a web page as Markdown. turbohtml decodes, parses and styles it as a browser does, and writes the Markdown."""

import re

import regex
import turbohtml
from turbohtml import Document, Element, Markdown, Text
from turbohtml.cssom import ComputedStyle, computed_style

from hf_longctx.data.reading.documents.notation import box, numeral, script
from hf_longctx.data.reading.documents.tables import whole_number, write_table
from hf_longctx.messages import InputError

_MARKDOWN = Markdown(
    escaping=Markdown.Escaping("none", asterisks=False, underscores=False),  # a model would learn the backslashes
    inline=Markdown.Inline(strong="", emphasis=""),
    links=Markdown.Links(ignore=True),
    images=Markdown.Images("alt"),
)
_NEVER_SHOWN = (
    "head, title, style, script, noscript, template, iframe, noembed, noframes, datalist, dialog:not([open]), rp, "
    "audio, video, svg desc, svg defs, svg metadata, input[type=hidden i], input[type=password i], annotation-xml, "
    "body [hidden]:not([hidden=until-found]), "
    ".katex-html"  # a drawn copy of the formula beside it
)
_MEDIA_RULE = regex.compile(r"@media([^{};]*)\{((?:[^{}]++|\{(?2)\})*+)\}")
_FOR_A_WIDE_SCREEN = re.compile(r"(?:only|screen|all|and|print\s*,|,\s*print|\(\s*min-width[^()]*\)|\s)*")
_ZERO = re.compile(r"(?:0+\.?0*|\.0+)[a-z%]*")
_FAR_OFF = re.compile(r"-\d{4,}px|-\d{3,}r?em")
_INLINE = ("span", "a", "font", "i", "em", "small")
_SCRIPT_SIGNS = {"sup": "^", "sub": "_"}
# MathML's elements, with the sign that goes before each of their parts but the first.
_MATH_SIGNS = {"msup": "^", "mover": "^", "msub": "_", "munder": "_", "msubsup": "_^", "munderover": "_^"}


def read(content: bytes) -> list[str]:
    if content.startswith((b"%PDF-", b"PK\x03\x04")):
        raise InputError(f"not a web page, but a {'PDF' if content[:1] == b'%' else 'Word or zip'} file. Rename it.")
    if b"\0" in content[:64] and not content.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError("not a web page, or one in UTF-16 without a byte order mark. Save it as UTF-8.")
    return [markdown(turbohtml.parse(content, detect_encoding=True, positions=False))]


def markdown(page: Document) -> str:
    """Write out what a page shows. The page is changed on the way."""
    _apply_styles(page)
    page.remove(_NEVER_SHOWN)
    for field in page.select("input, select, textarea"):
        field.replace_with(Text(f" {_shown_value(field)} "))
    for formula in page.select("math"):
        formula.replace_with(Text(_formula(formula)))
    for reading in page.select("rt"):
        reading.replace_with(Text(f"({reading.text})"))
    for part in reversed(page.select("sup, sub")):  # inner ones first, here and below
        part.replace_with(Text(script(part.text, _SCRIPT_SIGNS[part.tag])))
    for part in page.select("button, svg text"):
        part.append(Text(" "))
    for listing in reversed(page.select("ol[type]:not([type='1']), ol[reversed], ol:has(> li[value])")):
        _write_numbers(listing)
    for table in reversed(page.select("table")):
        write_table(table, _MARKDOWN)
    return page.to_markdown(_MARKDOWN).replace("  \n", "\n").strip()


def _apply_styles(page: Document) -> None:
    """Remove what the page's own CSS hides, and turn what it raises or lowers into `sup` and `sub`."""
    for sheet in page.select("style"):  # turbohtml skips @media, which may show on a wide screen what is else hidden
        sheet.text = _MEDIA_RULE.sub(lambda rule: rule[2] if _FOR_A_WIDE_SCREEN.fullmatch(rule[1]) else "", sheet.text)
    may_fade_in = bool(page.select_one("script")) or any("keyframes" in sheet.text for sheet in page.select("style"))
    # The page is changed afterwards, since each change undoes the cascade's work.
    hidden: list[Element | Text] = []
    emptied, shifted = [], []
    for element in page.select("body *" if page.select_one("style") else "body [style], body [style] *"):
        style = computed_style(element)
        if _takes_no_room(style):
            hidden.append(element)
        elif _is_invisible(element, style["visibility"]) or (_ZERO.fullmatch(style["opacity"]) and not may_fade_in):
            emptied.append(element)  # an invisible cell keeps its column
        elif _ZERO.fullmatch(style["font-size"]):  # the elements inside it may have a size again
            hidden += [child for child in element.children if isinstance(child, Text) and child.data.strip()]
        elif element.tag in _INLINE and style["vertical-align"] in ("super", "sub"):
            shifted.append((element, style["vertical-align"][:3]))
    for element, tag in shifted:
        element.tag = tag
    for element in emptied:
        element.clear()
        element.attrs.clear()
    for node in hidden:
        node.extract()


def _takes_no_room(style: ComputedStyle) -> bool:
    """Whether an element is not displayed, is folded to no height, or lies far off the screen."""
    if style["display"] == "none" or style["visibility"] == "collapse":
        return True
    if _ZERO.fullmatch(style["max-height"]) and style["overflow-y"] in ("hidden", "clip"):
        return True
    return style["position"] in ("absolute", "fixed") and any(_FAR_OFF.fullmatch(style[s]) for s in ("left", "top"))


def _is_invisible(element: Element, visibility: str) -> bool:
    """A body that is invisible waits for a script to show it, and its parts only inherit that."""
    return visibility == "hidden" and computed_style(element.closest("body") or element)["visibility"] != "hidden"


def _shown_value(field: Element) -> str:
    if field.tag == "select":
        chosen = field.select("option[selected]") or field.select("option")[:1]
        return ", ".join(option.text.strip() for option in chosen)
    if field.tag == "textarea":
        return field.text
    if (field.attr("type") or "").lower() in ("checkbox", "radio"):
        return box("checked" in field.attrs)
    return field.attr("value") or ""


def _formula(element: Element) -> str:
    """Write MathML in one line: as the TeX that it was made from, or else with TeX's signs."""
    if element.tag == "math" and (source := element.select_one("annotation[encoding='application/x-tex']")):
        return f"${source.text.strip()}$"
    parts = [_formula(child) for child in element.children if isinstance(child, Element) and child.tag != "annotation"]
    if not parts:
        return element.text.strip()
    if element.tag in _MATH_SIGNS:
        return parts[0] + "".join(map(script, parts[1:], _MATH_SIGNS[element.tag]))
    if element.tag == "mfrac":
        return "(" + ")/(".join(parts) + ")"
    if element.tag == "msqrt":
        return f"√({''.join(parts)})"
    if element.tag == "mroot":
        return f"({parts[0]})^{{1/{parts[-1]}}}"
    return {"mtable": "; ", "mtr": ", "}.get(element.tag, "").join(parts)


def _write_numbers(listing: Element) -> None:
    """Turn a list that Markdown cannot number into paragraphs, each of which begins with its number."""
    items = [child for child in listing.children if isinstance(child, Element) and child.tag == "li"]
    step = -1 if "reversed" in listing.attrs else 1
    number = whole_number(listing, "start", len(items) if step < 0 else 1)
    for item in items:
        number = whole_number(item, "value", number)
        label = f"{numeral(number, listing.attr('type') or '1')}. "
        texts = (node for node in item.descendants if isinstance(node, Text) and node.data.strip())
        if (first := next(texts, None)) is not None:
            first.data = label + first.data
        item.tag = "div"
        number += step
    listing.tag = "div"
