"""Files as people save them give the clean file's records, or a message with the place and the cause."""

import gzip
import json
import re

import pytest

import hf_longctx as lc
from hf_longctx.data.corpus import load_corpus
from hf_longctx.data.reading import read
from hf_longctx.data.reading.sources import as_source
from tests.helpers import SHARED, SMOL, tokenizer

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("datasets_cache")
LINES = '{"text": "one, two"}\n{"text": "three\\nfour"}\n'
TEXTS = ["one, two<end>", "three\nfour<end>"]


def texts(source, **options):
    return [tokenizer().decode(row["input_ids"]) for row in lc.load_documents(source, tokenizer(), **options)]


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace("text", "Text")),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", LINES),
        ("a.json", '\ufeff[\r\n {"text": "one, two", "id": 1},\r\n {"text": ["three\\n", "four"], "id": "b"}\r\n]\r\n'),
        ("a.json", '["one, two", "three\\nfour"]'),
        ("a.csv", 'id,text\n1,"one, two"\n\n2,"three\nfour"\n'),
        ("a.csv", '\ufeffsep=;\r\nID; TEXT;\r\n1;one, two;\r\n;;\r\n2;"three\r\nfour";'),
        ("a.csv", 'text\tid\none, two\t1\n"three\nfour"\t2\n'),
        ("a.csv", 'id, text\n1, "one, two"\n2, "three\nfour"\n'),
        ("a.tsv", 'text\none, two\n"three\nfour"\n'),
    ],
)
def test_forms_of_one_file(name, content, tmp_path):
    assert texts(write(tmp_path, name, content)) == TEXTS


def test_parquet_data_sets_streams_and_folders(tmp_path, caplog):
    table = datasets.Dataset.from_dict({"body": ["one, two", "three\nfour"], "label": [0, 3]})
    table.to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", table, table.to_iterable_dataset(), table.to_list()):
        assert (
            texts(source, columns={"text": "body"}) == texts(source, columns={"text": "Body"}, streaming=True) == TEXTS
        )
    (tmp_path / "folder" / "inner").mkdir(parents=True)
    for name, content in {
        "a.txt": "\ufeffone, two",
        "inner/b.md": "three\r\nfour",
        "c.png": "x",
        ".d.txt": "x",
    }.items():
        write(tmp_path / "folder", name, content)
    assert texts(tmp_path / "folder") == TEXTS and "1 .png" in caplog.text


def test_a_hub_name_goes_to_datasets(monkeypatch):
    asked, table = [], datasets.Dataset.from_dict({"text": ["hub"]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: asked.append((args, kwargs)) or table)
    assert texts({"path": "some-org/books", "name": "en", "split": "test"}) == ["hub<end>"]
    assert asked == [(("some-org/books", "en"), {"split": "test", "streaming": False})]


def test_a_line_separator_inside_a_string_ends_no_line(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "a\u2028b\x85c"}\n')
    assert [record for _, record in read.read_file(path)] == [{"text": "a\u2028b\x85c"}]


def test_the_cache_is_memory_mapped_and_follows_the_file(tmp_path):
    path = write(tmp_path, "a.txt", "old")
    first, again = (lc.load_documents(path, tokenizer()) for _ in range(2))
    assert first.cache_files and first.cache_files == again.cache_files
    assert texts(write(tmp_path, "a.txt", "newer")) == ["newer<end>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "cut', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", LINES.encode() + b'{"text": "caf\xe9"}', "line 3: not UTF-8 text (byte 0xe9)"),
        ("a.txt", b"one\r\ncaf\xe9", "a.txt, line 2: not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "line 1: not UTF-8"),
        ("a.csv", "text\none".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: the text holds half of a surrogate"),
        ("a.jsonl", '{"body": "x"}', "line 1: the fields ['body'] are of no known shape"),
        ("a.jsonl", '{"text": {"a": 1}}', "line 1: text must be text"),
        ("a.jsonl", '{"text": "a", "TEXT": "b"}', "two different fields named 'text'"),
        ("a.jsonl", "[" * 100_000, "line 1: nested deeper than the limit of 64"),
        ("a.json", '{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "line 1: nested deeper"),
        (
            "a.json",
            '[\n{"text": "a"},\n{"messages": [{"role": "narrator", "content": "b"}]}]',
            "line 3: Unknown role 'narrator'",
        ),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},\n', "line 2: not valid JSON (the array is not closed)"),
        ("a.csv", 'text\n"a\nb"\nc, d\n', "line 4: 2 cells under 1 columns"),
        ("a.csv", 'text\nok\n"open\n', "line 3: not valid CSV"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "is not a whole gzip file"),
        ("a.parquet", "PAR1", "is not a whole Parquet file"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", '[\n{"text": "a"}\n]', "name the file .json"),
        ("a.odt", "PK", ".odt files are not supported"),
        ("a.xlsx", "PK", ".xlsx files are not supported"),
        ("a.jsonl", "\n", "it is empty"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "1 have nothing to supervise"),
        ("a.jsonl", '{"input_ids": [1, 97]}', "line 1: a token or label lies outside"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_faults_are_named(name, content, message, tmp_path):
    with pytest.raises(lc.InputError, match=re.escape(message)):
        texts(write(tmp_path, name, content))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz"])
def test_a_record_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "MOST_CHARACTERS", 100)
    content = json.dumps({"text": "a" * 200}).encode()
    with pytest.raises(lc.InputError, match="longer than the limit"):
        texts(write(tmp_path, name, gzip.compress(content) if name.endswith("gz") else content))


def test_skipped_rows_are_counted_from_the_cache_too(tmp_path, caplog):
    path = write(tmp_path, "a.jsonl", b'{\n{"text": "\xff"}\n{"text": " "}\n' + LINES.encode())
    assert texts(path, skip_bad_rows=True) == texts(path, skip_bad_rows=True) == TEXTS
    assert caplog.text.count("of 5 records, these were left out: 2 are faulty, 1 have nothing to supervise") == 2


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public sample data")
@pytest.mark.parametrize(
    ("name", "shapes", "kept"),
    [
        ("chat/alpaca_self_instruct.json", {"alpaca": 427}, 427),
        ("chat/messages_kto.json", {"messages": 300}, 150),
        ("chat/preference_sharegpt_dpo.json", {"preference": 300}, 300),
        ("chat/sharegpt_glaive_toolcall.json", {"sharegpt": 200}, 200),
        pytest.param("books", {"text": 7}, 7, marks=pytest.mark.slow),
        ("parallel", {"text": 3}, 3),
    ],
)
def test_real_data_is_read_as_it_is(name, shapes, kept):
    from transformers import AutoTokenizer

    vocabulary = AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    source = as_source(SHARED / name).open()
    source = source if name != "parallel" else type(source)(source.path, files=source.files[1:])  # not the list of ids
    corpus = load_corpus(source, vocabulary, "sft", skip=False)
    assert corpus.shapes == shapes and len(corpus.documents) == kept
    assert all(row["labels"].count(vocabulary.eos_token_id) for row in corpus.documents)
    assert not re.search("[\r\ufeff]", vocabulary.decode([row["input_ids"][0] for row in corpus.documents]))
