"""Scores from ARPA files and KenLM binaries, against the definition and against KenLM."""

import re
import shutil
import subprocess
from pathlib import Path

import numba
import numpy as np
import pytest

from tests.search.back_off import (
    arpa_text,
    assert_backs_off,
    assert_like_kenlm,
    parts,
    random_model,
)
from w2v_plugin.errors import InputError
from w2v_plugin.search import arpa, ngrams
from w2v_plugin.search.ngram_files import load_ngrams

BINARIES = Path(__file__).with_name("binaries")
# Each 4gram_KIND.kenlm is STORED after KenLM 0.3.0's build_binary with these arguments. There are
# enough bits to quantise without loss. -r names models of orders 1 to 3 over the same words.
STORED = random_model(seed=1, order=4, size=70, words=5)
KINDS = {
    "probing": "-p 3 probing",
    "rest": "-p 3 -r LOWER probing",
    "trie": "trie",
    "quantised": "-q 7 -b 8 trie",
    "array": "-a 255 trie",
    "quantised_array": "-q 8 -b 7 -a 255 trie",
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def stored(kind):
    return BINARIES / f"4gram_{kind}.kenlm"


def write(path, model):
    path.write_text(arpa_text(model), "utf-8")
    return path


def build_binary(folder, model, arguments):
    lower = (
        write(
            folder / f"{n}.arpa",
            {x: (a, b * (len(x) < n)) for x, (a, b) in model.items() if len(x) <= n},
        )
        for n in range(1, max(map(len, model)))
    )
    words = [" ".join(map(str, lower)) if x == "LOWER" else x for x in arguments.split()]
    files = write(folder / "lm.arpa", model), folder / "lm.bin"
    subprocess.run(["build_binary", "-S", "20M", *words, *files], check=True, capture_output=True)
    return files[1]


@pytest.mark.parametrize("order", range(2, 7))
@pytest.mark.parametrize("seed", range(4))
def test_a_pruned_arpa_file_backs_off(tmp_path, monkeypatch, order, seed):
    monkeypatch.setattr(arpa, "_LINES", 7 + 40 * seed)
    model = random_model(seed, order, size=10 + 60 * seed, drop_contexts=True)
    assert_backs_off(load_ngrams(write(tmp_path / "lm", model)), model)


@pytest.mark.parametrize("count", ["", r"\g<1>1", r"\g<1>999999999999999"])
def test_the_stated_counts_do_not_matter(tmp_path, monkeypatch, count):
    monkeypatch.setattr(arpa, "_LINES", 3)
    model = random_model(0, order=4, size=300, words=30)
    (tmp_path / "lm").write_text(re.sub(r"(ngram \d=)\d+", count, arpa_text(model)), "utf-8")
    assert_backs_off(load_ngrams(tmp_path / "lm"), model)


@pytest.mark.parametrize("order", range(2, 7))
def test_an_arpa_file_scores_as_in_kenlm(tmp_path, order):
    model = random_model(order, order, size=150, words=5)
    # KenLM needs every context, and has room for only a few missing suffixes.
    model = dict.fromkeys(sorted(x for x in parts(model) if len(x) > 2), (-1, 0)) | model
    model = dict.fromkeys(sorted({x[:-1] for x in model} - {()}), (-1, 0)) | model
    path = write(tmp_path / "lm", model)
    assert_like_kenlm(load_ngrams(path), path, model)


def test_missing_marks_are_made_up(tmp_path):
    model = load_ngrams(write(tmp_path / "lm", {("a",): (-2, -1)}))
    assert model.words == ["a"] and model.ids["<unk>"] == 0
    scores = {word: model.score((model.ids["a"],), n)[0] for word, n in model.ids.items()}
    assert scores == {"<unk>": -100, "<s>": -99, "</s>": -1, "a": -2}


@each_kind
def test_a_stored_binary_backs_off(kind):
    assert_backs_off(load_ngrams(stored(kind)), STORED)


@each_kind
def test_a_stored_binary_scores_as_in_kenlm(kind):
    assert_like_kenlm(load_ngrams(stored(kind)), stored(kind), STORED)


@pytest.mark.skipif(not shutil.which("build_binary"), reason="needs KenLM's build_binary")
@pytest.mark.parametrize("order", range(2, 7))
@pytest.mark.parametrize("arguments", [*KINDS.values(), "-q 3 -b 2 -a 2 trie"])
@pytest.mark.parametrize("words", [13, 500])
def test_a_new_binary_scores_as_in_kenlm(tmp_path, order, arguments, words):
    model = random_model(order + words, order, size=5 * words, words=words)
    path = build_binary(tmp_path, model, arguments.replace("-p 3", "-p 7.3"))
    assert_like_kenlm(load_ngrams(path), path, model)


@pytest.mark.parametrize("kind", ["probing", "trie"])
def test_a_binary_with_a_repeated_word_uses_the_entry_that_has_the_ngrams(kind):
    """Its ARPA file listed a, b and </s> three times each, and `-0.25 a b` and `-0.5 b </s>`."""
    model = load_ngrams(BINARIES / f"repeats_{kind}.kenlm")
    a, b, end = map(model.ids.get, ["a", "b", "</s>"])
    assert sorted(model.words) == ["a", "b"]
    assert model.score((a,), b)[:2] == (-0.25, 2) and model.score((b,), end)[:2] == (-0.5, 2)


@each_kind
def test_unigrams_txt_names_the_words_of_a_binary_without_them(tmp_path, caplog, kind):
    data = bytearray(stored(kind).read_bytes())
    data[100] = 0  # as -v leaves it
    (tmp_path / "lm.bin").write_bytes(data[: data.rindex(b"<unk>\0")])
    with pytest.raises(InputError, match="without -v"):
        load_ngrams(tmp_path / "lm.bin")
    (tmp_path / "unigrams.txt").write_text("stranger\n")
    with pytest.raises(InputError, match=r"unigrams\.txt has no word of lm\.bin"):
        load_ngrams(tmp_path / "lm.bin")
    words = sorted(gram[0] for gram in STORED if len(gram) == 1)
    (tmp_path / "unigrams.txt").write_text("\n".join(["stranger", *words]), "utf-8")
    assert_backs_off(load_ngrams(tmp_path / "lm.bin"), STORED)
    assert "lacks 1 of these words, such as 'stranger'" in caplog.text


def test_callers_compile_once_for_all_files(tmp_path):
    paths = write(tmp_path / "lm", STORED), *map(stored, KINDS)
    assert len({numba.typeof(load_ngrams(path).tables) for path in paths}) == 1


def assert_refused(path, data):
    path.unlink(missing_ok=True)  # the last one may still be mapped
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"lm\.bin: cannot load .* build it again"):
        load_ngrams(path)


@each_kind
def test_a_binary_that_is_cut_off_is_refused(tmp_path, kind):
    data = stored(kind).read_bytes()
    for size in [*range(8, len(data), 53), len(data) - 1]:
        assert_refused(tmp_path / "lm.bin", data[:size])


@each_kind
def test_a_binary_with_a_damaged_header_is_refused(tmp_path, kind):
    data = stored(kind).read_bytes()
    for at in [49, 60, 88, 95, 96, 104, *range(108, 140)]:
        assert_refused(tmp_path / "lm.bin", data[:at] + bytes([data[at] ^ 0x90]) + data[at + 1 :])


@each_kind
@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_binary_with_a_hole_is_refused(tmp_path, kind, byte):
    """The holes are in the hashes, the longest n-grams and the words."""
    data = stored(kind).read_bytes()
    words = data.rindex(b"<unk>\0")
    for at in (160, words - 200, words + 2):
        assert_refused(tmp_path / "lm.bin", data[:at] + byte * 160 + data[at + 160 :])


@pytest.mark.parametrize("kind", ["trie", "quantised_array"])
def test_a_trie_is_read_within_bounds_whatever_it_holds(monkeypatch, kind):
    """Loading checks only a sample of a large trie. As plain Python, a stray index would raise."""
    for name in ("trie_field", "_find_child", "ngram_score"):
        monkeypatch.setattr(ngrams, name, getattr(ngrams, name).py_func)
    model, draw = load_ngrams(stored(kind)), np.random.default_rng(0)
    for _ in range(20):
        cells = model.tables.cells.copy()
        cells[draw.integers(len(cells), size=len(cells) // 8)] = draw.integers(2**32)
        damaged = ngrams.Ngrams(cells, model.tables.layout, model.ids)
        for gram in list(STORED)[-20:]:
            word, *history = map(model.ids.get, reversed(gram))
            with np.errstate(all="ignore"):
                assert np.isfinite(damaged.score(tuple(history), word)[0])
