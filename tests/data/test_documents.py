"""PDF, Word and HTML files, patterns and repositories, and questions about a text."""

import gzip
import subprocess
import zipfile
from pathlib import Path

import pytest

import hf_longctx as lc
from hf_longctx.data.corpus import texts_of
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.sources import as_source
from hf_longctx.inference.answer import question_prompt
from tests.helpers import tokenizer

pytestmark = pytest.mark.usefixtures("cli")
LINES = ["The caf\xe9 opens at six.", "Ask for table_2."]
PAGE = f"<html><head><style>p {{}}</style></head><body><h1>{LINES[0]}</h1><script>x()</script><p>{LINES[1]}</p></body>"
STAMPED = b"q 300 0 0 99 0 0 cm BI /W 2 /H 1 /CS /G /BPC 8 ID az EI Q BT /F 8 Tf 150 3 Td (2) Tj ET"
WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def write_pdf(path, lines=LINES, trailer=b""):
    """A page for each line. A page without one has only a grey box, as a scan has only a picture. Bytes are drawn."""
    font = b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>"
    kids = b" ".join(b"%d 0 R" % (3 + 2 * n) for n in range(len(lines)))
    parts = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(lines), kids)]
    for line in lines:
        drawn = line
        if isinstance(line, str):
            drawn = b"BT /F 12 Tf 20 50 Td (%s) Tj ET" % line.encode("cp1252") if line else b"0.5 g 0 0 99 99 re f"
        parts += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 99]/Resources%s/Contents %d 0 R>>" % (font, len(parts) + 2)
        ]
        parts += [b"<</Length %d>>\nstream\n%s\nendstream" % (len(drawn), drawn)]
    body, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(parts) + 1)
    for number, part in enumerate(parts, 1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, part)
    end = b"trailer\n<</Size %d/Root 1 0 R%s>>\nstartxref\n%d\n%%%%EOF" % (len(parts) + 1, trailer, len(body))
    Path(path).write_bytes(body + table + end)


def write_docx(path, lines=LINES):
    body = "".join(f"<w:p><w:r><w:t>{line}</w:t></w:r></w:p>" for line in lines)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("word/document.xml", f"<w:document {WORD}><w:body>{body}</w:body></w:document>")


def texts(name):
    return texts_of(as_source(name).open())


@pytest.fixture
def papers():
    pytest.importorskip("turbohtml")
    Path("papers").mkdir()
    write_pdf("papers/a.PDF")
    write_docx("papers/b.docx")
    Path("papers/c.html").write_text(PAGE, "utf-8")
    Path("papers/d.htm").write_text(PAGE.replace("<head>", '<head><meta charset="windows-1252">'), "cp1252")
    Path("papers/e.html.gz").write_bytes(gzip.compress(PAGE.encode("utf-16")))


def test_each_format_gives_its_text_to_training_and_to_generate(papers):
    text = "\n\n".join(LINES)
    assert texts("papers") == [text, text, *[f"# {text}"] * 3]
    assert as_source(Path("papers")).whole_text() == "\n\n".join(texts("papers"))


@pytest.mark.parametrize("stored", [0, 90, 180, 270])
@pytest.mark.parametrize("shown", [0, 90, 180, 270])
def test_the_lines_of_a_turned_page_keep_their_order_and_their_ends(stored, shown, papers):
    import pypdfium2

    write_pdf("plain.pdf", ["The first line) Tj 0 -14 Td (and the second) Tj 0 -14 Td (and the last"])
    with pypdfium2.PdfDocument("plain.pdf") as pdf:
        page = pdf[0]
        for part in page.get_objects():
            part.transform(pypdfium2.PdfMatrix().rotate(stored).translate(300, 300))
        page.set_mediabox(0, 0, 600, 600)
        page.set_rotation(shown)
        page.gen_content()
        pdf.save("turned.pdf")
    assert texts("turned.pdf") == ["The first line\nand the second\nand the last"]


def test_only_its_description_is_left_of_a_picture(papers, caplog):
    Path("chart.html").write_text('<p>See <img alt="the chart" src="data:image/png;base64,AAAA"> here.</p>')
    Path("scan.html").write_text('<img src="data:image/png;base64,AAAA">')
    assert texts("chart.html") == ["See the chart here."]
    assert as_source("scan.html").whole_text() == "" and "scan.html holds no text" in caplog.text


def test_a_faulty_document_gets_one_line_or_is_skipped(papers, cli):
    keys = b"/O<%s>/U<%s>" % (b"11" * 32, b"22" * 32)
    write_pdf("papers/locked.pdf", trailer=b"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4%s>>" % keys)
    write_pdf("papers/scan.pdf", [""])
    Path("papers/locked.docx").write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504))
    Path("papers/cut.pdf").write_bytes(Path("papers/a.PDF").read_bytes()[:200])
    Path("papers/cut.docx").write_bytes(Path("papers/b.docx").read_bytes()[:200])
    write_pdf("papers/misnamed.html")
    causes = {"locked": "has a password", "scan": "run OCR", "cut": "not a whole", "misnamed": "but a PDF"}
    for path in (path for path in Path("papers").iterdir() if path.stem in causes):
        for line in (f"data inspect {path} --tokenizer llama", f"generate llama --file {path}"):
            message = cli(line, fails=True)
            assert str(path) in message and causes[path.stem] in message
    found = cli("data inspect papers --tokenizer llama --skip-bad-rows --json")
    assert (found["documents"], found["left_out"]["bad"], len(found["faults"])) == (5, 6, 6)
    from_the_cache = cli("data inspect papers --tokenizer llama --skip-bad-rows")
    assert "papers/scan.pdf: this PDF holds no text" in from_the_cache
    assert "scan.pdf: this PDF" in cli("data inspect papers/scan.pdf --tokenizer llama --skip-bad-rows", fails=True)
    assert as_source("papers").whole_text(skip=True).count(LINES[0]) == 5


def test_a_lock_file_is_no_document_and_an_older_format_is_not_passed_over(papers):
    Path("papers/~$b.docx").write_bytes(bytes(162))
    assert len(texts("papers")) == 5 and len(texts("papers/*.docx")) == 1
    Path("papers/letter.rtf").write_text(r"{\rtf1 Dear Ada}")
    for read in (texts, lambda name: as_source(name).whole_text()):
        with pytest.raises(lc.InputError, match=r"letter\.rtf: \.rtf files are not supported"):
            read("papers")


@pytest.mark.parametrize("name", ["b.jsonl.zst", "b.txt.xz", "b.xlsx", "b.arrow", "b.docm"])
def test_data_that_cannot_be_read_is_not_passed_over_in_a_folder(name):
    Path("texts", name).write_bytes(bytes(9))
    with pytest.raises(lc.InputError, match=f"{name}: .* not supported.*--skip-bad-rows"):
        texts("texts")
    assert len(lc.load_documents("texts", tokenizer(), skip_bad_rows=True)) == 2


@pytest.mark.parametrize("scan", ["", STAMPED])
def test_a_scanned_page_is_faulty_and_can_be_left_out_alone(scan, papers, caplog):
    write_pdf("mixed.pdf", ["One", scan, "Three"])
    for read in (texts, lambda name: as_source(name).whole_text()):
        with pytest.raises(lc.InputError, match=r"mixed.pdf, page 2: .* 1 of its 3 pages.*--skip-bad-rows"):
            read("mixed.pdf")
    assert as_source("mixed.pdf").whole_text(skip=True) == "One\n\nThree"
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        (row,) = lc.load_documents("mixed.pdf", tokenizer(), skip_bad_rows=True)
        assert tokenizer().decode(row["input_ids"]) == "One\n\nThree<end>" and "page 2" in caplog.text


def test_blank_pages_lose_nothing(papers, caplog):
    write_pdf("roomy.pdf", ["One", b"", b"1 g 0 0 99 99 re f", b"", b"BT /F 8 Tf 150 3 Td (5) Tj ET"])
    assert texts("roomy.pdf") == ["One\n\n5"] and not caplog.text


def test_without_the_extra_documents_are_refused_by_name(papers, monkeypatch):
    lc.load_documents("papers/c.html", tokenizer())  # and so it is in the cache
    monkeypatch.setattr("hf_longctx.data.reading.documents.versions", list)
    Path("papers/notes.txt").write_text("Notes")
    for name in ("papers", "papers/a.PDF", "papers/c.html"):
        with pytest.raises(lc.InputError, match=r"papers/\w\.\w+: .* Install the documents extra"):
            lc.load_documents(name, tokenizer(), skip_bad_rows=True)
    assert texts("papers/*.txt") == ["Notes"]


@pytest.fixture
def code():
    files = {"main.py": "run()\r\n", "lib/util.py": "pass", "lib/page.html": "<p>", "logo.png": "\0", ".env": "KEY=1"}
    for name, text in (files | {"build/out.py": "built", ".gitignore": "build/"}).items():
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_bytes(text.encode())
    Path("code/elsewhere.txt").symlink_to(Path("texts/a.txt").resolve())


def test_a_pattern_names_files_of_any_kind(code):
    assert texts("code/**/*.py") == ["built", "pass", "run()\n"]
    assert texts("texts/**") == texts("text?") == texts("texts")
    with pytest.raises(lc.InputError, match=r"no file or folder code/\*\.rs"):
        texts("code/*.rs")
    with pytest.raises(lc.InputError, match="give repo:code/build"):
        texts("code/build")


def test_a_repository_is_one_document(code, cli, caplog):
    tracked = "==> lib/page.html <==\n<p>\n\n==> lib/util.py <==\npass\n\n==> main.py <==\nrun()\n"
    assert texts("repo:code") == [tracked]
    subprocess.run(["git", "init", "-q", "code"], check=True)
    assert texts("repo:code") == [tracked]
    line = "generate llama --file repo:code --max-length 128 --max-new-tokens 1 --json"
    assert cli(line)["answers"][0]["prompt_tokens"] == len(tracked) and "1 files are left out" in caplog.text
    assert "no file or folder repo:nowhere" in cli("data inspect repo:nowhere --tokenizer llama", fails=True)

    train = "train --model llama --data repo:code --output_dir out --max_steps 1 --eval_documents 0"
    cli(train)
    Path("code/main.py").write_text("stop()")
    assert "has changed" in cli(f"{train} --resume", fails=True)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_repository_loses_no_text_file_unasked(encoding, code):
    source = as_source("repo:code")
    others = source.whole_text()
    Path("code/menu.py").write_text("# caf\xe9", encoding)
    for read in (source.whole_text, lambda: texts("repo:code")):
        with pytest.raises(lc.InputError, match=r"menu\.py, line 1: not UTF-8.*--skip-bad-rows"):
            read()
    assert [source.whole_text(skip=True)] == texts_of(source.open(), skip=True) == [others]


def test_the_context_of_an_instruction_is_part_of_its_prompt():
    record = {"instruction": "Why?", "context": "It rains.", "response": "Clouds"}
    for columns in ({"output": "response"}, {"output": "response", "input": "context"}):
        (row,) = lc.load_documents([record], tokenizer(), columns=columns)
        assert tokenizer().decode(row["input_ids"]) == "[user]Why?\n\nIt rains.[assistant]Clouds"


@pytest.mark.parametrize(
    ("chat", "prompt", "answer"),
    [
        (True, "[user]It rains.\n\nWhy?[assistant]", "Clouds"),
        (False, "It rains.\n\nQuestion: Why?\nAnswer:", " Clouds<end>"),
    ],
)
def test_a_question_is_taught_as_generate_asks_it(chat, prompt, answer):
    words = tokenizer()
    words.chat_template = words.chat_template if chat else None
    (row,) = lc.load_documents([{"Context": "It rains.\n", "question": "Why?", "answer": "Clouds"}], words)
    asked = question_prompt(Encoder(words), "It rains.\n", "Why?")
    assert words.decode(asked) == prompt and words.decode(row["input_ids"]) == prompt + answer
    assert row["labels"] == [-100] * len(asked) + row["input_ids"][len(asked) :] and row["is_chat"]
