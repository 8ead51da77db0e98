"""What a model of pieces is not scored on: the case and the marks that the references lack."""

import pytest

from w2v_plugin.decode.text_style import TextStyle


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("Well-known, isn’t it?", "well known isn't it"),
        ("Isn't <unk> it [vocalized-noise].", "ISNT <unk> IT [vocalized-noise]"),
        ("Hello [NOISE] world", "hello [noise] world"),
        ("Yes, Sir.", "Yes, Sir"),
        ("天，河。", "天河"),
        ("Die Straße ist schön.", "DIE STRAßE IST SCHöN"),
        ("DIE STRAßE IST SCHöN", "DIE STRAßE IST SCHöN"),
        ("Die Straße ist schön.", "DIE STRASSE IST SCHÖN"),
        ("İstanbul Işık", "istanbul ışık"),
        ("İstanbul Işık", "İSTANBUL IŞIK"),
        ("İzmir Is Big", "izmir is big"),
        ("Οδός", "ΟΔΌΣ"),
    ],
)
def test_a_right_hypothesis_becomes_its_reference(text, reference):
    style = TextStyle([reference])
    assert style(text) == style(reference) == reference


@pytest.mark.parametrize(("strays", "others"), [(1, 5), (4, 300)])
def test_a_stray_capital_or_mark_costs_nothing(strays, others):
    style = TextStyle(["A man of the u.s."] * strays + ["a cat's hat"] * others)
    assert style("A man of the u.s.") == style("a Man, of the U S") == "a man of the u s"
    assert style("A cat’s hat.") == "a cat's hat"
    assert "ignores letter case, and punctuation other than '," in style.describe()


def test_case_and_marks_count_if_the_references_use_them():
    style = TextStyle(["A man.", "a cat"] * 5)
    assert style("A Man, a cat.") == "A Man a cat." and "case" not in style.describe()
