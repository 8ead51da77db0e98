"""Errors by speaker, source and letter, and the places in the user's own files."""
# ruff: noqa: F811

import re
import unicodedata
from collections import Counter

import jiwer
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.models import write_audio
from tests.decode.test_alphabets import relabelled
from tests.decode.test_evaluate import (
    clips,  # noqa: F401
    printed_table,
    table_of,
    write_provenance,
    write_split,
)
from w2v_plugin.decode.breakdown import count_confusions
from w2v_plugin.decode.differences import mark_differences
from w2v_plugin.decode.scoring import character_errors

TEXTS = st.text("ab e\u0301天", max_size=14).map(lambda text: " ".join(text.split()))


def test_each_speaker_and_source_has_jiwers_rates(w2v, oracle, tmp_path):
    lengths = 16, 15, 31, 0.5, 0.7
    audio = [write_audio(tmp_path / f"{n}.wav", seconds, n) for n, seconds in enumerate(lengths)]
    heard = [oracle.text(clip) for clip in audio]
    texts = [heard[0], heard[1][:-9].strip(), heard[2].replace("A", "B"), "C", heard[4]]
    keys = {"speaker": ["ann", "ann", "bob", "cy", ""], "source": ["x", "y", "y", "x", "x"]}
    data, table = write_split(audio, texts), tmp_path / "out.tsv"
    write_provenance(audio, *keys.values())
    out = w2v("evaluate", oracle.folder, data, "--hypotheses", table)[1]
    heard = [row["hypothesis"] for row in table_of(table)]
    for key, order in (("speaker", ["bob", "ann", "cy", ""]), ("source", ["y", "x"])):
        expected = []
        for name in order:
            own = [n for n, value in enumerate(keys[key]) if value == name]
            pair = [texts[n] for n in own], [heard[n] for n in own]
            rates = [f"{100 * rate(*pair):.2f}%" for rate in (jiwer.wer, jiwer.cer)]
            words, small = len(" ".join(pair[0]).split()), sum(lengths[n] for n in own) < 30
            expected.append(
                [name or "(not known)", f"{len(own)}", f"{words}", *rates, *"*" * small]
            )
        *rows, footnote = printed_table(out, f"By {key}")
        assert [[*row[:2], *row[3:]] for row in rows] == expected and "says little" in footnote[0]
    assert printed_table(out, "By speaker")[1][2] == "31 s"


def test_a_lone_group_has_no_table_and_many_are_cut_short(w2v, oracle, tmp_path):
    audio = [write_audio(tmp_path / f"{n}.wav", 0.2, n) for n in range(13)]
    data, page = write_split(audio, "A" * 13), tmp_path / "out.html"
    write_provenance(audio, [f"voice{n}" for n in range(13)])
    out = w2v("evaluate", oracle.folder, data, "--report", page)[1]
    assert "By source" not in out and out.count("voice") == 10 and "these and 3 more" in out
    assert page.read_text().count('class="name"><bdi>voice') == 13


def test_clips_are_cited_in_the_users_files_or_else_the_manifest(w2v, oracle, clips):
    data, table = write_split(clips, "ABCA"), clips[0].parent / "out.tsv"
    write_provenance(clips[:3], ["ann", "=bob", ""])
    out = w2v("evaluate", oracle.folder, data, "--suspects", 4, "--hypotheses", table)[1]
    places = [f"talk.txt:{n + 1} (talk.wav from {n}.00 to {n}.50 s)" for n in range(3)]
    places.append("valid.tsv:5 (3.wav)")
    for figure in r"\d+ in", "doubt":
        assert sorted(re.findall(f"^(.*): {figure}", out, re.M)) == places
    rows = table_of(table)
    assert list(rows[0])[7:] == [
        "doubt",
        "seen",
        "unreadable",
        "speaker",
        "source",
        "place",
        "trained",
    ]
    assert [row["place"] for row in rows] == places
    assert [row["speaker"] for row in rows] == ["ann", "'=bob", "", ""]
    assert [row["source"] for row in rows] == ["talks"] * 3 + [""]


def test_what_prepare_knows_of_a_clip_reaches_the_report(w2v, oracle, tmp_path):
    lines = ["audio\ttext\tspeaker\tsplit"]
    for n, speaker in enumerate(["tom", "tom", "ann", "bob"]):
        write_audio(tmp_path / f"own/{n}.wav", 1 + n / 10, n)
        lines.append(f"{n}.wav\t{'abc'[: n + 1]} ba\t{speaker}\t{'train' if n < 2 else 'valid'}")
    (tmp_path / "own/list.tsv").write_text("\n".join(lines))
    status, _, error = w2v("prepare", tmp_path / "own/list.tsv", tmp_path / "data")
    assert status == 0, error
    out = w2v("evaluate", oracle.folder, tmp_path / "data", "--suspects", 2)[1]
    assert {row[0] for row in printed_table(out, "By speaker")[:-1]} == {"ann", "bob"}
    cited = re.findall(r"list\.tsv:(\d) \(.*(\d)\.wav\): doubt", out)
    assert sorted(cited) == [("4", "2"), ("5", "3")]


def test_a_letter_has_its_counts_and_what_it_became(w2v, oracle, clips):
    heard = [oracle.text(clip).lower() for clip in clips]
    data = write_split(clips, [text.replace("a", "á") for text in heard])
    out = w2v("evaluate", oracle.folder, data)[1]
    count, length = "".join(heard).count("a"), len("".join(heard))
    row = ["á", f"{count}", "0.0%", "0", f"a ({count})", "not in the model's alphabet"]
    assert printed_table(out, "By letter") == [row]
    assert (
        f"wrote none of {count} letters in the references ({100 * count / length:.1f}% of their "
        f"text), as its alphabet lacks them: á ({count}).\n"
    ) in out
    assert "though its alphabet" not in out
    assert "By letter" not in w2v("evaluate", oracle.folder, write_split(clips, heard))[1]


@pytest.mark.parametrize(
    ("symbols", "unused", "shown"),
    [("|ABC", "Č", "č"), ("|ABC", "\u030c", "č"), ("|abc", "\u030c", "\u25cc\u030c")],
)
def test_an_unused_letter_is_told_from_a_lacking_one(
    w2v, oracle, clips, tmp_path, symbols, unused, shown
):
    """The tiny model never chooses its row 3, which is given the letter."""
    model = tmp_path / "model"
    relabelled(oracle, model, symbols)
    vocabulary = model / "vocab.json"
    vocabulary.write_text(vocabulary.read_text().replace("<unk>", unused))
    han = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    out = w2v("evaluate", model, write_split(clips, ["ač č", "b", "c\u200c", han]))[1]
    assert re.search(f"none of 2 letters.*though its alphabet has them: {shown} \\(2\\)", out)
    lacking = re.search("none of 3,001 letters.*lacks them: (.*)", out)[1]
    assert lacking.startswith("(zero width non-joiner) (1), 一 (1)")
    assert lacking.endswith("and 2,981 more.")


def test_a_model_of_phones_has_a_table_of_phones(w2v, oracle, clips, tmp_path):
    relabelled(oracle, tmp_path / "model", ["sh", "ih", "p", "ae"])
    data, table = write_split(clips, "ABCA"), tmp_path / "out.tsv"
    (data / "valid.phn").write_text("sh ih\nzh p\nae zh\np\n")
    options = "--hypotheses", table, "--report", tmp_path / "out.html"
    out = w2v("evaluate", tmp_path / "model", data, *options)[1]
    assert printed_table(out, "By phone")[0][:4] == ["zh", "2", "0.0%", "0"]
    assert "none of 2 phones in the references (28.6% of their text), as its alphabet lacks" in out
    page = (tmp_path / "out.html").read_text()
    assert "Of phones" in page and "PER" in page and "CER" not in re.sub("base64,.*", "", page)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=4))
def test_the_letters_counts_add_up_to_the_cers(pairs):
    kinds, references, hypotheses = Counter(), Counter(), Counter()
    for (letter, result), times in count_confusions(pairs).items():
        kinds[bool(letter), bool(result)] += times * (letter != result)
        references.update(letter * times)
        hypotheses.update(result * times)
    assert references == Counter("".join(pair[0] for pair in pairs))
    assert hypotheses == Counter("".join(pair[1] for pair in pairs))
    errors = [character_errors(*pair) for pair in pairs]
    assert kinds[True, True] == sum(x.substitutions for x in errors)
    assert kinds[True, False] == sum(x.deletions for x in errors)
    assert kinds[False, True] == sum(x.insertions for x in errors)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(TEXTS, TEXTS)
def test_marking_keeps_both_texts_and_leaves_unmarked_what_they_share(reference, hypothesis):
    shared = []
    for text, runs in zip(
        (reference, hypothesis), mark_differences(reference, hypothesis), strict=True
    ):
        assert " ".join("".join(piece for piece, _ in run.pieces) for run in runs) == text
        assert all(run.wrong for run in runs if any(differs for _, differs in run.pieces))
        shared.append("".join(x for run in runs for x, differs in run.pieces if not differs))
    assert shared[0] == shared[1]


def test_only_the_letters_that_differ_are_marked_and_an_accent_stays_with_its_letter():
    accented = unicodedata.normalize("NFD", "í")
    reference, hypothesis = mark_differences(f"to v{accented}m a nebo", "to vim a ne bo")
    assert [run.wrong for run in reference] == [False, True, False, True]
    assert reference[1].pieces == [("v", False), (accented, True), ("m", False)]
    assert hypothesis[3].pieces == [("ne", False), (" ", True), ("bo", False)]
