"""The benchmark that joins a question set into long documents."""

from benchmarks.long_questions import long_records
from hf_longctx.evaluation.quiz.items import Item


def test_each_question_is_asked_once_about_a_document_that_fits_and_holds_its_text():
    items = [Item("", f"<{text}>", f"{text} {number}", [f"<{text}>"]) for text in range(10) for number in range(3)]
    records = list(long_records(items, {item.context: 5 for item in items}, room=22, documents=5, questions=4))
    assert len({record["question"] for record in records}) == len(records) == 20
    assert all(record["answer"][0] in record["context"] and record["context"].count("<") == 4 for record in records)
    assert records[-1]["context"] == "<8>\n\n<9>\n\n<0>\n\n<1>"
