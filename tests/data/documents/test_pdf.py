"""A PDF gives the text that its pages show."""

import pytest

from tests.data.documents.files import needs_extra, shown

pytestmark = needs_extra


def stream(content):
    return f"<</Length {len(content)}>>\nstream\n{content}\nendstream"


def pdf(text, before="", page="", catalog="", font="", more=()):
    """Read one page, on which `text` is set after `before` is drawn. The objects in `more` are numbered from 5."""
    face = f"/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding{font}>>>>"
    resources = f"/Resources<<{face}/Properties<</L 5 0 R>>>>"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Count 1/Kids[3 0 R]>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 400 200]{resources}/Contents 4 0 R{page}>>",
        stream(f"{before} BT /F 10 Tf 20 TL 20 170 Td {text} ET"),
        *more,
    ]
    body, places = "%PDF-1.7\n", ["0000000000 65535 f \n"]
    for number, content in enumerate(objects, 1):
        places.append(f"{len(body):010} 00000 n \n")
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"xref\n0 {len(places)}\n{''.join(places)}trailer<</Size {len(places)}/Root 1 0 R>>\n"
    end += f"startxref\n{len(body)}\n%%EOF"
    return shown((body + end).encode("cp1252"), ".pdf")


def lines(*texts):
    return " T* ".join(f"({text}) Tj" for text in texts)


def small(text, rise):
    return f"/F 7 Tf {rise} Ts ({text}) Tj /F 10 Tf 0 Ts"


TEXTS = {
    "10^6 cells in H_2O\nnext": f"(10) Tj {small(6, 4)} ( cells in H) Tj {small(2, -2)} (O) Tj T* (next) Tj",
    "10^{-3} on the 2nd": f"(10) Tj {small('-3', 4)} ( on the 2) Tj {small('nd', 4)}",
    "Large small": f"(Large ) Tj {small('small', 0)}",
    "café ´ x^2": "[(caf) -111 (´) 444 (e ´ x^2)] TJ",
    "Dover-Calais harbour COVID-19": lines("Dover-", "Calais har-", "bour COVID-", "19"),
    "HARBOUR EU-wide up-to-date": lines("HAR-", "BOUR EU-", "wide up-to-", "date"),
    "re-cover, re-cover; well known, well-known": lines("re-cover, re-", "cover; well known, well-", "known"),
    "with outside, outside": lines("with outside, out-", "side"),
    "Open": "(Open) Tj T* 3 Tr (secret) Tj T* 0 Tr 1 g (secret) Tj 0 g 900 0 Td (secret) Tj",
}


@pytest.mark.parametrize("wanted", TEXTS)
def test_a_page(wanted):
    assert pdf(TEXTS[wanted]) == wanted


def test_white_text_on_black_and_the_text_of_a_scan_are_read():
    assert pdf("(Black) Tj T* 1 g (White) Tj", before="0 140 400 20 re f") == "Black\nWhite"
    picture = "q 400 0 0 200 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
    assert pdf("3 Tr (Scanned) Tj", before=picture) == "Scanned"


@pytest.mark.parametrize(("state", "wanted"), [("ON", "Open\nDraft"), ("OFF", "Open")])
def test_a_layer_is_read_if_it_is_on(state, wanted):
    layers = f"/OCProperties<</OCGs[5 0 R]/D<</{state}[5 0 R]>>>>"
    assert pdf("(Open) Tj T* /OC /L BDC (Draft) Tj EMC", catalog=layers, more=["<</Type/OCG/Name(L)>>"]) == wanted


@pytest.mark.parametrize("ligature", ["لا", "\ufefb"])
def test_the_letters_of_an_arabic_ligature_keep_their_order(ligature):
    codes = " ".join(f"<4{n}> <{glyph.encode('utf-16-be').hex()}>" for n, glyph in enumerate(["س", ligature, "م"], 1))
    mapping = f"begincmap 1 begincodespacerange <00> <ff> endcodespacerange 3 beginbfchar {codes} endbfchar endcmap"
    assert pdf("(CBA) Tj", font="/ToUnicode 5 0 R", more=[stream(mapping)]) == "سلام"


@pytest.mark.parametrize("has_a_form", [False, True])
def test_a_value_stands_beside_its_label(has_a_form):
    fields = [
        "/Subtype/Widget/FT/Tx/T(a)/V(Ada)/Rect[60 165 200 180]",
        "/Subtype/Widget/FT/Tx/T(b)/V(secret)/F 2/Rect[210 165 300 180]",
        "/Subtype/Widget/FT/Btn/T(c)/V/Yes/AS/Yes/Rect[5 148 15 158]",
        "/Subtype/Widget/FT/Ch/Ff 131072/T(d)/Opt[(Tern)(Gull)]/V(Gull)/Rect[60 125 200 140]",
        "/Subtype/FreeText/Contents(Paid)/Rect[20 60 200 80]",
    ]
    listed = " ".join(f"{5 + n} 0 R" for n in range(len(fields)))
    options = {"page": f"/Annots[{listed}]", "catalog": f"/AcroForm<</Fields[{listed}]>>" * has_a_form}
    found = pdf(lines("Name:", "Pets", "Boat:"), more=[f"<</Type/Annot{keys}>>" for keys in fields], **options)
    assert found == "Name: Ada\n☒ Pets\nBoat: Gull\nPaid"
