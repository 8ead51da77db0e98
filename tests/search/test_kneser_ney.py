"""`w2v lm`, against KenLM's reading of its result, the textbook's formula and `lmplz`."""

import math
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.cli.main import main
from w2v_plugin.search import kneser_ney


def read_by_kenlm(path):
    return pytest.importorskip("kenlm").Model(str(path))


def build(folder, text, *options, encoding="utf-8"):
    (folder / "text.txt").write_bytes(text.encode(encoding))
    (folder / "lm.arpa").unlink(missing_ok=True)
    assert main(["lm", str(folder / "text.txt"), str(folder / "lm.arpa"), *options]) == 0
    return folder / "lm.arpa"


def entries(path):
    rows = (line.split("\t") for line in path.read_text(encoding="utf-8").splitlines())
    return {row[1]: [float(row[0]), float(row[2]) if row[2:] else 0.0] for row in rows if row[1:]}


def zipf_text(lines=600):
    draw = np.random.default_rng(0)
    return [" ".join(f"w{n}" for n in draw.zipf(1.4, draw.integers(1, 12))) for _ in range(lines)]


def chance(model, history, word):
    """After `<s>` and the history."""
    scores = list(model.full_scores(" ".join([*history, word]), eos=False))
    return 10 ** scores[-1][0]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    lines=st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=6), min_size=1),
    history=st.lists(st.sampled_from("abcx"), max_size=4),
    order=st.integers(2, 6),
)
def test_what_can_follow_any_history_sums_to_one(tmp_path_factory, lines, history, order):
    text = "\n".join(map(" ".join, lines))
    model = read_by_kenlm(build(tmp_path_factory.mktemp("lm"), text, "--order", str(order)))
    following = {*text.split(), "<unk>", "</s>"}
    assert sum(chance(model, history, word) for word in following) == pytest.approx(1, abs=1e-4)


def test_trigrams_follow_chen_and_goodman(tmp_path):
    lines = [("<s>", *line.split(), "</s>") for line in zipf_text()]
    raw = Counter(x[n : n + k] for x in lines for k in (1, 2, 3) for n in range(len(x) - k + 1))
    before = Counter(gram[1:] for gram in raw)
    counts = {g: n if len(g) == 3 or g[0] == "<s>" else before[g] for g, n in raw.items()}
    del counts["<s>",]
    discounts = {}
    for size in (1, 2, 3):
        n = Counter(count for gram, count in counts.items() if len(gram) == size)
        y = n[1] / (n[1] + 2 * n[2])
        discounts[size] = [0, *(k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3))]

    def expected(gram):
        if not gram:
            return 1 / (1 + sum(len(g) == 1 for g in counts))
        rivals, own = [n for g, n in counts.items() if g[:-1] == gram[:-1]], counts.get(gram, 0)
        taken = discounts[len(gram)]
        spare = sum(taken[min(n, 3)] for n in rivals)
        return (own - taken[min(own, 3)] + spare * expected(gram[1:])) / sum(rivals)

    found = entries(build(tmp_path, "\n".join(zipf_text())))
    assert set(found) == {*map(" ".join, raw), "<unk>"}
    for gram in [("<unk>",), *list(counts)[::60]]:
        assert found[" ".join(gram)][0] == pytest.approx(math.log10(expected(gram)), abs=1e-4)


@pytest.mark.skipif(not shutil.which("lmplz"), reason="needs KenLM's lmplz")
@pytest.mark.parametrize(("lines", "order"), [(600, 3), (600, 5), (3, 3)])
def test_the_scores_are_those_of_lmplz(tmp_path, lines, order):
    ours = entries(build(tmp_path, "\n".join([*zipf_text(lines), ""]), "--order", str(order)))
    command = ["lmplz", "-o", str(order), "-S", "50M", "--discount_fallback", "--text", "text.txt"]
    subprocess.run([*command, "--arpa", "theirs.arpa"], cwd=tmp_path, check=True)
    theirs = entries(tmp_path / "theirs.arpa")
    ours["<s>"][0] = theirs["<s>"][0]  # a placeholder
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose([ours[x] for x in theirs], list(theirs.values()), atol=0.02)


def words_of(path):
    return {gram for gram in entries(path) if " " not in gram} - set(kneser_ney.MARKS)


def test_the_text_is_cleaned_as_prepare_cleans_it(tmp_path):
    text = "“Don’t GO,” she said.\n\n...\n<s> Café & <UNK> </s>\n天河, OK"
    assert words_of(build(tmp_path, text, "--replace", "&=and")) == {
        *("don't", "go", "she", "said", "café", "and", "天", "河", "ok")
    }
    words = words_of(build(tmp_path, text, "--case", "upper"))
    assert "CAFÉ" in words and "café" not in words


@pytest.mark.parametrize(
    ("encoding", "end", "options"),
    [("utf-8-sig", "\r\n", ()), ("utf-16", "\r", ()), ("cp1252", "\n", ("--encoding", "cp1252"))],
)
def test_a_text_as_people_save_it(tmp_path, encoding, end, options):
    lines = ["è più tardi", "così è"]
    clean = entries(build(tmp_path, "\n".join(lines)))
    assert entries(build(tmp_path, end.join(lines), *options, encoding=encoding)) == clean


def test_several_texts_make_one_model_and_the_next_command_is_shown(w2v, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name} word")
    status, output, _ = w2v("lm", tmp_path / "a", tmp_path / "b", tmp_path / "my lm.arpa")
    assert status == 0 and words_of(tmp_path / "my lm.arpa") == {"a", "b", "word"}
    assert "2 sentences with 4 words, 3 of them" in output and output.endswith("my lm.arpa'\n")


@pytest.mark.parametrize(
    ("repeats", "share", "verdict"), [(4, "20.0%", "is many"), (49, "2.0%", "is fine")]
)
def test_the_summary_says_whether_the_text_is_enough(w2v, tmp_path, repeats, share, verdict):
    (tmp_path / "text").write_text("common " * repeats + "rare")
    _, estimate, advice, _ = w2v("lm", tmp_path / "text", tmp_path / "lm.arpa")[1].splitlines()
    assert f"lack about {share} of the words" in estimate and verdict in advice


def test_html_is_not_counted_as_words(tmp_path):
    text = "<p>fish &amp; <b>chi</b>ps<br>caf&eacute;</p> <unk>"
    assert words_of(build(tmp_path, text)) == {"fish", "&", "chips", "café"}


def test_the_marks_of_phones_are_not_taken_for_html(w2v, tmp_path):
    (tmp_path / "train.phn").write_text("<b> &amp A")
    assert w2v("lm", tmp_path / "train.phn", tmp_path / "lm.arpa")[0] == 0
    assert words_of(tmp_path / "lm.arpa") == {"<b>", "&amp", "A"}


def test_an_encoding_is_never_guessed(w2v, tmp_path):
    (text := tmp_path / "a.txt").write_text("doma\nću", "cp1250")
    status, _, error = w2v("lm", text, arpa := tmp_path / "lm.arpa")
    assert status == 1 and f"{text}:2: " in error and "--encoding" in error
    assert w2v("lm", text, arpa, "--encoding", "cp1250")[0] == 0
    assert words_of(arpa) == {"doma", "ću"}


def test_a_model_is_replaced_only_when_asked(w2v, tmp_path):
    (arpa := tmp_path / "lm.arpa").write_text("downloaded")
    (text := tmp_path / "a.txt").write_text("...")  # the work would refuse this
    status, _, error = w2v("lm", text, arpa)
    assert status == 1 and f"{arpa} exists" in error and "--overwrite" in error
    text.write_text("one two")
    assert w2v("lm", text, arpa)[0] == 1 and arpa.read_text() == "downloaded"
    assert w2v("lm", text, arpa, "--overwrite")[0] == 0 and words_of(arpa) == {"one", "two"}


def test_the_text_is_never_replaced(w2v, tmp_path):
    (arpa := tmp_path / "lm.arpa").write_text("one two")
    (text := tmp_path / "a.txt").symlink_to(arpa)
    status, _, error = w2v("lm", text, arpa, "--overwrite")
    assert status == 1 and "is read by this command" in error and arpa.read_text() == "one two"


def test_what_a_killed_command_left_is_gone_after_the_next(w2v, tmp_path):
    (text := tmp_path / "a.txt").write_text("one two")
    program = (
        "import os, sys; from w2v_plugin.cli.main import main; "
        "from w2v_plugin.search import kneser_ney;"
        "kneser_ney.write_arpa = lambda *_: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    )
    command = "lm", text, tmp_path / "lm.arpa"
    assert subprocess.run([sys.executable, "-c", program, *command], check=False).returncode == -9
    assert w2v(*command)[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "lm.arpa"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("a.txt b.txt", "must end in .arpa"),
        ("lost.txt lm.arpa", "does not exist"),
        (". lm.arpa", "train.wrd"),
        ("train.ltr lm.arpa", "spaced letters"),
        ("a.txt.gz lm.arpa", "compressed"),
        ("marks.txt lm.arpa", "no words"),
        ("a.txt b.txt a.txt lm.arpa", "over the limit"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(w2v, tmp_path, monkeypatch, names, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kneser_ney, "MAX_TEXT_BYTES", 10)
    files = {
        "a.txt.gz": "",
        "a.txt": "a b c",
        "b.txt": "d e f",
        "train.ltr": "a b |",
        "marks.txt": "...\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, _, error = w2v("lm", *names.split())
    assert status == 1 and cause in error
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_transcribers_marks_are_not_words_but_unk_holds_its_place(w2v, tmp_path):
    (tmp_path / "t.txt").write_text("go\n<s> a [laughter] b<UNK> c <noise> d </s>")
    _, output, _ = w2v("lm", tmp_path / "t.txt", lm := tmp_path / "lm.arpa")
    assert words_of(lm) == {"go", *"abcd"} and {"a b <unk>", "<unk> c d"} <= set(entries(lm))
    assert f"[laughter] at {tmp_path}/t.txt:2" in output
    assert words_of(build(tmp_path, "<lY> ktb", "--keep", "<")) == {"<ly>", "ktb"}
