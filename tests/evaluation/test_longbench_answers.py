import pytest

from hf_longctx.evaluation.longbench.records import _record


@pytest.mark.parametrize(
    ("given", "wanted"), [('["a", "b"]', ["a", "b"]), ("['a', 'b']", ["a", "b"]), ("[1] is cited", ["[1] is cited"])]
)
def test_a_list_of_answers_that_was_saved_as_text(given, wanted):
    assert _record("hotpotqa", {"answers": given, "pred": "a"}, ["pred"])["answers"] == wanted
