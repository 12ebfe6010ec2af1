"""Word files and slides give the text that a person sees."""

import pytest

from tests.data.documents.files import archive, needs_extra, shown, table

pytestmark = needs_extra
SCHEMAS = "http://schemas.openxmlformats.org"
LINKS = f"{SCHEMAS}/officeDocument/2006/relationships"
SPACES = (
    f'xmlns:w="{SCHEMAS}/wordprocessingml/2006/main" xmlns:r="{LINKS}" xmlns:v="urn:schemas-microsoft-com:vml" '
    f'xmlns:p="{SCHEMAS}/presentationml/2006/main" xmlns:a="{SCHEMAS}/drawingml/2006/main"'
)


def links(*targets):
    """Each target is the kind of a link and where it leads. Their ids are r0, r1 and so on."""
    found = (f'<Relationship Id="r{n}" Type="{LINKS}/{kind}" Target="{to}"/>' for n, (kind, to) in enumerate(targets))
    return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{"".join(found)}</Relationships>'


def word(*body, **others):
    parts = {"document": f"<w:body>{''.join(body)}</w:body>", **others}
    files = {f"word/{name}.xml": f"<w:{name} {SPACES}>{xml}</w:{name}>" for name, xml in parts.items()}
    targets = [("hyperlink", "http://example.org"), *((name, f"{name}.xml") for name in others)]
    return shown(archive(files | {"word/_rels/document.xml.rels": links(*targets)}), ".docx")


def setting(name, value):
    return f'<w:{name} w:val="{value}"/>'


def run(text, settings=""):
    content = text if text.startswith("<") else f'<w:t xml:space="preserve">{text}</w:t>'
    return f"<w:r><w:rPr>{settings}</w:rPr>{content}</w:r>"


def paragraph(*parts, settings=""):
    return f"<w:p><w:pPr>{settings}</w:pPr>{''.join(p if p.startswith('<') else run(p) for p in parts)}</w:p>"


def field(code, result="", data=""):
    begin, separate, end = (f'<w:fldChar w:fldCharType="{kind}">' for kind in ("begin", "separate", "end"))
    opening = run(f"{begin}<w:ffData>{data}</w:ffData></w:fldChar>") + run(f"<w:instrText>{code}</w:instrText>")
    return opening + (run(f"{separate}</w:fldChar>") + run(result) if result else "") + run(f"{end}</w:fldChar>")


UP, DOWN = setting("vertAlign", "superscript"), setting("vertAlign", "subscript")
BOATS = setting("result", 1) + setting("listEntry", "Tern") + setting("listEntry", "Gull")
PARAGRAPHS = {
    "10^{-12} g of H_2O": ["10", run("-", UP), run("12", UP), " g of H", run("2", DOWN), "O"],
    "Table 3: Fares": ["Table ", f'<w:fldSimple w:instr="SEQ Table">{run("3")}</w:fldSimple>', ": Fares"],
    "See page 4": ["See page ", field("PAGEREF a", "4")],
    "Fares, times": [f'<w:hyperlink r:id="r0">{run("Fares")}</w:hyperlink>', ", ", field('HYPERLINK "a.org"', "times")],
    "☒ Gull": [
        field("FORMCHECKBOX", data="<w:checkBox><w:checked/></w:checkBox>"),
        " ",
        field("FORMDROPDOWN", data=f"<w:ddList>{BOATS}</w:ddList>"),
    ],
    "Name: Ada": ["Name: ", f"<w:sdt><w:sdtContent>{run('Ada')}</w:sdtContent></w:sdt>"],
    "Open": [run("Op", setting("vanish", 0)), run("secret", "<w:vanish/>"), "en"],
    "New": [f"<w:ins>{run('New')}</w:ins><w:del>{run('<w:delText>Old</w:delText>')}</w:del>"],
    "東京(とう)": [run(f"<w:ruby><w:rt>{run('とう')}</w:rt><w:rubyBase>{run('東京')}</w:rubyBase></w:ruby>")],
    "one\ntwo": [run('<w:t>one</w:t><w:br w:type="page"/><w:t>two</w:t>')],
    "A-1 harbour": [run("<w:t>A</w:t><w:noBreakHyphen/><w:t>1 har</w:t><w:softHyphen/><w:t>bour</w:t>")],
    "5 μg": ["5 ", run('<w:sym w:font="Symbol" w:char="F06D"/>'), "g"],
    "a_b * [c] <b> ~~old~~": ["a_b * [c] &lt;b> ", run("old", "<w:strike/>")],
    "Boxed": [run(f"<w:pict><v:textbox><w:txbxContent>{paragraph('Boxed')}</w:txbxContent></v:textbox></w:pict>")],
}


@pytest.mark.parametrize("wanted", PARAGRAPHS)
def test_a_paragraph(wanted):
    assert word(paragraph(*PARAGRAPHS[wanted])) == wanted


def test_a_style_may_hide_or_raise_text():
    style = '<w:style w:type="character" w:styleId="{}">{}<w:rPr>{}</w:rPr></w:style>'.format
    styles = style("A", "", "<w:vanish/>") + style("B", setting("basedOn", "A"), "") + style("C", "", UP)
    parts = "10", run("secret", setting("rStyle", "B")), run("6", setting("rStyle", "C"))
    assert word(paragraph(*parts), styles=styles) == "10^6"


def test_clauses_have_the_numbers_that_word_shows():
    def level(number, style, pattern):
        settings = setting("start", 1) + setting("numFmt", style) + setting("lvlText", pattern)
        return f'<w:lvl w:ilvl="{number}">{settings}</w:lvl>'

    def clause(number, text, look=""):
        place = setting("ilvl", number) + setting("numId", 1)
        return paragraph(run(text, look), settings=f"<w:numPr>{place}</w:numPr><w:rPr>{look}</w:rPr>")

    levels = level(0, "decimal", "%1.") + level(1, "decimal", "%1.%2") + level(2, "lowerLetter", "(%3)")
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    numbering += f'<w:num w:numId="1">{setting("abstractNumId", 0)}</w:num>'
    body = clause(0, "Rent"), paragraph("Monthly."), clause(0, "Pets"), clause(1, "Birds"), clause(2, "Owls")
    wanted = ["1. Rent", "Monthly.", "2. Pets", "2.1 Birds", "(a) Owls", "3. Term"]
    assert (
        word(*body, clause(0, "secret", "<w:vanish/>"), clause(0, "Term"), numbering=numbering).split("\n\n") == wanted
    )


def test_cells_beside_merged_ones_keep_their_columns():
    def cell(text, settings=""):
        return f"<w:tc><w:tcPr>{settings}</w:tcPr>{paragraph(text)}</w:tc>"

    rows = [
        cell("North", setting("vMerge", "restart")) + cell("Tern") + cell("40"),
        cell("", "<w:vMerge/>") + cell("Gull") + cell("12"),
        cell("All", setting("gridSpan", 2)) + cell("52"),
    ]
    found = word("<w:tbl>", *(f"<w:tr>{row}</w:tr>" for row in rows), "</w:tbl>")
    assert found == table("North,Tern,40", ",Gull,12", "All,,52")


def test_a_footnote_follows_the_text():
    note = f'<w:footnote w:id="2">{paragraph("Per m", run("2", UP))}</w:footnote>'
    found = word(paragraph("It costs 5", run('<w:footnoteReference w:id="2"/>', UP)), footnotes=note)
    assert found == "It costs 5[^1]\n\n[^1]: Per m^2"


def test_slides_come_in_their_order_with_their_notes_and_without_what_is_hidden():
    def shape(text, power="", more="", kind=""):
        runs = f'<a:r><a:t>{text}</a:t></a:r><a:r><a:rPr baseline="30000"/><a:t>{power}</a:t></a:r>'
        name = f'<p:nvSpPr><p:cNvPr id="2" name="a" {more}/><p:nvPr>{kind}</p:nvPr></p:nvSpPr>'
        return f"<p:sp>{name}<p:txBody><a:p>{runs}</a:p></p:txBody></p:sp>"

    def slide(shapes, more="", tag="sld"):
        return f"<p:{tag} {SPACES} {more}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:{tag}>"

    order = "".join(f'<p:sldId id="{300 + n}" r:id="r{n}"/>' for n in (2, 1, 0))
    parts = {
        "ppt/presentation.xml": f"<p:presentation {SPACES}><p:sldIdLst>{order}</p:sldIdLst></p:presentation>",
        "ppt/_rels/presentation.xml.rels": links(*(("slide", f"slides/{n}.xml") for n in range(3))),
        "ppt/slides/0.xml": slide(shape("10", "6") + shape("secret", more='hidden="1"')),
        "ppt/slides/1.xml": slide(shape("secret"), 'show="0"'),
        "ppt/slides/2.xml": slide(shape("First")),
    }
    for number, text in {1: "secret", 2: "Spoken"}.items():
        parts[f"ppt/slides/_rels/{number}.xml.rels"] = links(("notesSlide", f"../notesSlides/{number}.xml"))
        parts[f"ppt/notesSlides/{number}.xml"] = slide(shape(text, kind='<p:ph type="body"/>'), tag="notes")
    assert shown(archive(parts), ".pptx") == "First\n\n> Spoken\n\n10^6"
