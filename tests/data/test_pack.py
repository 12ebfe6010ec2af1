from collections import Counter

import pytest

import hf_longctx as lc

datasets = pytest.importorskip("datasets")
hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
pytestmark = pytest.mark.usefixtures("datasets_cache")


def documents(*lengths):
    """Every token is different, and says which document it is in."""
    return [{"input_ids": [1000 * d + i for i in range(length)]} for d, length in enumerate(lengths)]


def pieces(rows):
    found = []
    for row in rows:
        for token, position in zip(row["input_ids"], row["position_ids"]):
            found += [[]] * (position == 0)
            found[-1] = [*found[-1], token]
    return found


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.lists(st.integers(0, 40), max_size=25),
    st.integers(1, 16),
    st.sampled_from(["split", "truncate", "drop"]),
    st.sampled_from(["best_fit", "concatenate"]),
)
def test_no_token_is_lost_or_repeated(lengths, length, overflow, strategy):
    given = documents(1, *lengths)
    rows = lc.pack_dataset(given, length, overflow=overflow, strategy=strategy)
    keep = {
        "split": lambda ids: ids,
        "truncate": lambda ids: ids[:length],
        "drop": lambda ids: ids * (len(ids) <= length),
    }
    wanted = [token for document in given for token in keep[overflow](document["input_ids"])]
    found = [token for row in rows for token in row["input_ids"]]
    assert (found if strategy == "concatenate" else sorted(found)) == wanted
    assert all(0 < len(row["input_ids"]) <= length for row in rows)
    assert all(piece == list(range(piece[0], piece[0] + len(piece))) for piece in pieces(rows))
    if strategy == "best_fit":
        cut = Counter(piece[0] // 1000 for piece in pieces(rows))
        assert all(len(given[document]["input_ids"]) > length for document, count in cut.items() if count > 1)


def test_best_fit_takes_the_fullest_row_with_room():
    rows = lc.pack_dataset(documents(3, 7, 6, 2, 2), 10)
    assert [[len(piece) for piece in pieces([row])] for row in rows] == [[7, 3], [6, 2, 2]]


@pytest.mark.parametrize(
    ("overflow", "sizes", "message"),
    [
        ("split", [2, 3, 4, 4], "were split; 0 tokens"),
        ("truncate", [3, 4], "were truncated; 6 tokens"),
        ("drop", [3], "were dropped; 10 tokens"),
    ],
)
def test_a_long_document_is_treated_as_asked_and_counted(overflow, sizes, message, caplog):
    assert sorted(map(len, pieces(lc.pack_dataset(documents(10, 3), 4, overflow=overflow)))) == sizes
    assert f"1 of 2 documents are longer than 4 tokens and {message}" in caplog.text


@pytest.mark.parametrize("strategy", ["best_fit", "concatenate"])
@pytest.mark.parametrize(
    ("options", "sizes", "lost"),
    [
        ({"overflow": "split_texts"}, [6], 13),
        ({"overflow": "truncate"}, [6], 13),
        ({"overflow": "truncate", "cut_answers": True}, [8], 11),
    ],
)
def test_a_chat_is_cut_only_after_an_answer(options, sizes, lost, strategy, caplog):
    taught = "-aa-aa-aaa-aaaaaaaa"  # the last turn fits in no row
    chat = {
        "input_ids": list(range(19)),
        "labels": [i if c == "a" else -100 for i, c in enumerate(taught)],
        "is_chat": True,
    }
    rows = lc.pack_dataset([chat], 8, strategy=strategy, **options)
    assert sorted(map(len, pieces(rows))) == sizes and f"{lost} tokens were lost" in caplog.text


def test_a_chat_is_never_split():
    chat = {"input_ids": list(range(12)), "labels": [-100] * 5 + [5, -100, -100, 8, 9, -100, -100], "is_chat": True}
    with pytest.raises(lc.InputError, match=r"rows of 10 tokens, or set overflow to split_texts"):
        lc.pack_dataset([chat], 8)
    assert pieces(lc.pack_dataset([chat], 10)) == [list(range(10))]  # no answer is lost
    rows = lc.pack_dataset([chat, *documents(0, 11)], 8, overflow="split_texts")
    assert sorted(map(len, pieces(rows))) == [3, 6, 8]


def test_concatenation_moves_a_chat_whole_to_the_next_row():
    given = [document | {"labels": document["input_ids"], "is_chat": True} for document in documents(5, 5, 3)]
    assert [len(row["input_ids"]) for row in lc.pack_dataset(given, 8, strategy="concatenate")] == [5, 8]


def test_labels_follow_their_tokens_and_padding_is_removed():
    given = [
        {"input_ids": [1, 2, 3, 0], "labels": [1, -100, 3, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [0, 4, 5, 0], "labels": [0, 4, 5, 0], "attention_mask": [0, 1, 1, 1]},
    ]
    (row,) = lc.pack_dataset(datasets.Dataset.from_list(given), 8)
    assert row == {
        "input_ids": [1, 2, 3, 4, 5, 0],
        "labels": [-100, -100, 3, -100, 5, 0],
        "position_ids": [0, 1, 2] * 2,
    }


def test_rows_of_a_stored_data_set_are_stored_and_reused(tmp_path):
    datasets.Dataset.from_list(documents(5, 3, 9)).save_to_disk(tmp_path / "stored")
    first, again, other = (lc.pack_dataset(datasets.load_from_disk(tmp_path / "stored"), n) for n in (8, 8, 9))
    assert first.cache_files and first.cache_files == again.cache_files != other.cache_files


def test_a_shuffled_data_set_and_a_stream(monkeypatch):
    monkeypatch.setattr("hf_longctx.data.pack._DOCUMENTS_PER_BUFFER", 3)
    stored = datasets.Dataset.from_list(documents(5, 3, 7, 1, 8, 2, 4))
    for given in (stored.shuffle(0), stored.to_iterable_dataset()):
        assert sorted(pieces(lc.pack_dataset(given, 8))) == list(stored["input_ids"])


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([{"text": "a"}], {}, "needs tokenised documents"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "as long as its input_ids"),
        ([{"input_ids": [1, 2], "completion_mask": [0, 1]}], {}, "would lose completion_mask"),
        (documents(9), {"overflow": "drop"}, "No tokens are left"),
        (documents(2), {"overflow": "trunc"}, "Did you mean 'truncate'"),
    ],
)
def test_bad_input_is_named(given, options, message):
    with pytest.raises(lc.InputError, match=message):
        lc.pack_dataset(given, 4, **options)
