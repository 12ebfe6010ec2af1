"""Web pages, e-books and notebooks give the text that a person sees."""

import json

import pytest

from hf_longctx import InputError
from tests.data.documents.files import archive, needs_extra, shown, table

HEAD = "<tr><th>Pier<th>Boat<th>Seats"
PAGES = {
    "<p>10<sup>6</sup> m<sup>-3</sup>, H<sub>2</sub>O, the 2<sup>nd</sup>": "10^6 m^{-3}, H_2O, the 2nd",
    "<style>.up{vertical-align:super}</style>10<span class=up>6</span>": "10^6",
    "<math><mfrac><msup><mn>10</mn><mn>6</mn></msup><mn>2</mn></mfrac></math>": "(10^6)/(2)",
    "<ruby>東京<rp>(<rt>とうきょう<rp>)</ruby>": "東京(とうきょう)",
    f"<table>{HEAD}<tr><td rowspan=2>North<td>Tern<td>40<tr><td>Gull<td>12</table>": table(
        "Pier,Boat,Seats", "North,Tern,40", ",Gull,12"
    ),
    f"<table><caption>Fleet</caption>{HEAD}<tr><td colspan=2>All<td><p>5<p>2</table>": "Fleet\n\n"
    + table("Pier,Boat,Seats", "All,,5 2"),
    "<table><tr><td>a<td>b<tr><td>c<td><table><tr><td>1<td>2</table></table>": table("a,b", r"c,\| 1 \| 2 \|"),
    "<table><tr><td>Menu<td><h1>Tides</h1><p>At six.</table>": "Menu\n\n# Tides\n\nAt six.",
    "<p style='DISPLAY: none'>a<p hidden>b<template>c</template><noscript>d</noscript><p>Open<!-- e -->": "Open",
    "<style>.x{display:none} .y{visibility:hidden}</style><p class=x>a<p class=y>b<p>Open": "Open",
    "<style>.x{display:none} @media (min-width: 600px){.x{display:block}}</style><p class=x>Open": "Open",
    "<style>@media print{p{display:none}} body{visibility:hidden}</style><p>Open": "Open",
    "<p style='max-height:0;overflow:hidden'>a<p style='position:absolute;left:-9999px'>b<p>Open": "Open",
    "<p style='opacity:0'>a<p style='visibility:collapse'>b<p style='opacity:0.5'>Open": "Open",
    "<script src=fade.js></script><p style='opacity:0'>Open": "Open",
    "<p style='font-size:0px'>a<b>b</b><b style='font-size:9pt'>Open</b>": "Open",
    "See <a href='http://example.org/a'>the <b>fares</b></a>: a_b * [c] &lt; 2": "See the fares: a_b * [c] < 2",
    "<ol start=4 type=I><li>a<li><p>b</ol><ol reversed><li>c<li value=7>d</ol>": "IV. a\n\nV. b\n\n2. c\n\n7. d",
    "<ol start=3><li>a<ul><li>b</ul><li>c</ol>": "3. a\n   - b\n4. c",
    "Name <input value=Ada><input type=hidden value=a><select><option>b<option selected>Gull</select>": "Name Ada Gull",
    "<input type=checkbox checked>Pets <input type=radio>Bike": "☒ Pets ☐ Bike",
    "<html><body><p>first</p></body></html><html><body><p>second</p></body></html>": "first\n\nsecond",
    "<pre>if a:\n    b</pre>": "```\nif a:\n    b\n```",
}


@needs_extra
@pytest.mark.parametrize("markup", PAGES)
def test_a_page(markup):
    assert shown(markup, ".html") == PAGES[markup]


@needs_extra
@pytest.mark.parametrize(
    ("text", "head", "encoding"),
    [
        ("Le café coûte cher, très cher, naïve façade.", "", "cp1252"),
        ("It’s 5 € – today", "<meta charset=iso-8859-1>", "cp1252"),
        ("5 € in 東京", "", "utf-8"),
        ("東京", "<meta charset=shift_jis>", "shift_jis"),
        ("plain words", "", "utf-16"),
    ],
)
def test_a_page_is_decoded_as_a_browser_decodes_it(text, head, encoding):
    assert shown(f"{head}<p>{text}".encode(encoding), ".html") == text


def book(chapter, **more):
    items = "".join(f'<item id="{n}" href="{n}%20.xhtml" media-type="application/xhtml+xml"/>' for n in "ab")
    head = '<head><title/><link rel="stylesheet" href="../look.css"/></head>'
    parts = {
        "META-INF/container.xml": '<container><rootfile full-path="text/book.opf"/></container>',
        "text/book.opf": f'<package>{items}<spine><itemref idref="b"/><itemref idref="a"/></spine></package>',
        "text/a .xhtml": f"<html>{head}<body>{chapter}</body></html>",
        "text/b .xhtml": f"<html>{head}<body><h1>Café</h1></body></html>",
        "look.css": ".x{display:none}",
    }
    return archive(parts | {f"META-INF/{name}.xml": text for name, text in more.items()})


@needs_extra
def test_a_book_is_read_in_the_order_of_its_spine():
    chapter = '<p class="x">a</p><p><a id="p1" class="x"/>10<sup>6</sup><br/>boats</p>'
    assert shown(book(chapter), ".epub") == "# Café\n\n10^6\nboats"
    with pytest.raises(InputError, match="DRM"):
        shown(book(chapter, encryption='<e><CipherReference URI="text/a%20.xhtml"/></e>'), ".epub")
    for damaged in (book(chapter)[:200], book(chapter)[5:]):
        with pytest.raises(InputError, match=r"not a whole \.epub"):
            shown(damaged, ".epub")


@needs_extra
def test_what_is_too_large_is_refused_before_it_is_parsed(monkeypatch):
    with pytest.raises(InputError, match="limit of 64 MiB"):
        shown(b"<p>word " * 9_500_000, ".html")
    monkeypatch.setattr("hf_longctx.data.reading.documents.archive._MOST_UNPACKED", 10_000)
    with pytest.raises(InputError, match="unpacks to more"):
        shown(book("a" * 10_000), ".epub")


def test_a_notebook_gives_its_prose_its_code_and_what_that_printed():
    prose = [
        "# Tides\n",
        "See [the table](http://example.org/a_(b)) ![](data:image/png;base64,QUJD)`f[0](x)`<!-- a -->",
    ]
    outputs = [
        {"output_type": "stream", "text": ["10%\r100%\n", "\x1b[31mdone\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "QUJD", "text/plain": "<Figure size 640x480>"}},
        {"output_type": "execute_result", "data": {"text/html": "<b>6</b>", "text/plain": ["6"]}},
        {"output_type": "error", "ename": "KeyError", "evalue": "7", "traceback": []},
    ]
    cells = [{"cell_type": "markdown", "source": prose}, {"cell_type": "code", "source": "plot()", "outputs": outputs}]
    blocks = "".join(f"\n\n```\n{text}\n```" for text in ("plot()", "100%\ndone", "6", "KeyError: 7"))
    assert shown("\ufeff" + json.dumps({"cells": cells}), ".ipynb") == f"# Tides\nSee the table `f[0](x)`{blocks}"
    for faulty in ("{", "[]", '{"worksheets": []}', '{"cells": [{"cell_type": "code", "source": 1}]}'):
        with pytest.raises(InputError, match="not a whole notebook"):
            shown(faulty, ".ipynb")
