"""Language models as other tools write them, in both searches."""

import bz2
import gzip
import lzma
import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from tests.decode.ngrams import LETTERS, hear, write_arpa
from tests.search.test_ngrams import BINARIES
from w2v_plugin.errors import InputError
from w2v_plugin.search.closed_search import LexiconSearch
from w2v_plugin.search.ngram_files import load_ngrams
from w2v_plugin.search.open_search import OpenSearch
from w2v_plugin.text.vocabulary import Vocabulary

both = pytest.mark.parametrize("search", [LexiconSearch, OpenSearch])
CLOSE_CALL = hear("b | a bc")


@pytest.fixture
def arpa(tmp_path):
    return write_arpa(tmp_path / "2gram.arpa", {"ab": -1, "ac": -2, "b": -1.5}, {"b ac": -0.1})


def with_entry(data, after, line, order=1):
    data = re.sub(rb"(?<=ngram %d=)\d+" % order, lambda n: b"%d" % (int(n[0]) + 1), data)
    return data.replace(after, after + line)


FORMS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "spaces": lambda data: data.replace(b"\t", b"  "),
    "spaces in the 2-grams": lambda data: data.replace(b"\tb ac", b" b ac"),
    "tabs between words": lambda data: data.replace(b"b ac", b"b\tac"),
    "a comment first": lambda data: b"Made by QuickLM, \xa9 1996\n\n" + data,
    "windows": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "exponents": lambda data: data.replace(b"-1.5", b"-15E-1").replace(b"-0.1", b"-1e-01"),
    "bare and long decimals": lambda data: data.replace(b"-0.1", b"-.1").replace(
        b"-1.5", b"-1.5" + b"0" * 400
    ),
    "indented and spaced out": lambda data: data.replace(b"\n", b" \n\n  "),
    "padded counts": lambda data: data.replace(b"ngram 1=", b"ngram  1=     "),
    "no blank lines": lambda data: data.replace(b"\n\n", b"\n"),
    "no end line": lambda data: data.replace(b"\\end\\", b""),
    "a stale count": lambda data: data.replace(b"ngram 2=2", b"ngram 2=5"),
    "marks in capitals": lambda data: data.replace(b"s>", b"S>").replace(b"unk", b"UNK"),
    "a back-off at the top": lambda data: data.replace(b"b ac", b"b ac\t-0.5"),
    "an empty order": lambda data: data.replace(b"2=2", b"2=2\nngram 3=0").replace(
        b"\\end", b"\\3-grams:\n\n\\end"
    ),
    "</s> twice": lambda data: with_entry(data, b"<s>\t0\n", b"-inf\t</s>\t-0.3\n"),
    "</s> twice, as certain": lambda data: with_entry(data, b"<s>\t0\n", b"0\t</s>\t-0.3\n"),
    "a word twice": lambda data: with_entry(data, b"\tab\t0\n", b"-4\tab\t0\n"),
    "a 2-gram twice": lambda data: with_entry(data, b"b ac\n", b"-3\tb ac\n", order=2),
}


def scores(path):
    model = load_ngrams(path)
    numbers = [model.ids[word] for word in ("<unk>", "<s>", "</s>", *model.words)]
    return model.words, [model.score((a,), b)[:2] for a in numbers for b in numbers]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_files_scores(arpa, form):
    clean = scores(arpa)
    changed = FORMS[form](arpa.read_bytes())
    assert changed != arpa.read_bytes()
    arpa.write_bytes(changed)
    assert scores(arpa) == clean
    for search in (LexiconSearch, OpenSearch):
        assert search(LETTERS, arpa).text(CLOSE_CALL) == "b ac"


def test_a_repeated_word_is_named_with_both_lines(arpa, caplog):
    arpa.write_bytes(FORMS["</s> twice"](arpa.read_bytes()))
    scores(arpa)
    assert "2gram.arpa:9: </s> is also on line 8. The entry on line 9 is used." in caplog.text


@both
@pytest.mark.parametrize(
    "text",
    [
        "ngram 1=3\n\\1-grams:\n-2 ab\n-1 ac\n0.0001 b",
        "ngram 1=3\nngram 2=1\n\n\\1-grams:\n-inf\tab\n-1\tac\n-1\tb\n\n\\2-grams:\n-1\tb b",
    ],
)
def test_a_model_without_sentence_marks_or_without_2_grams(tmp_path, search, text):
    (tmp_path / "lm").write_text(f"\\data\\\n{text}\n\\end\\\n")
    assert search(LETTERS, tmp_path / "lm").text(CLOSE_CALL) == "b ac"


def test_orders_above_6_are_left_out_with_a_warning(tmp_path, caplog):
    lines = ["\\data\\", *(f"ngram {n}=1" for n in range(1, 9))]
    lines += [f"\\{n}-grams:\n-{1 / n}\t{' '.join('a' * n)}\t-0.1" for n in range(1, 9)]
    (tmp_path / "lm").write_text("\n".join([*lines, "\\end\\"]))
    assert load_ngrams(tmp_path / "lm").order == 6
    assert "has 8-grams" in caplog.text


@both
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: gzip.compress(data)[:-30], "is damaged"),
        (lambda data: b"", "lists no words"),
        (lambda data: b"some sentences\n", "`w2v lm` builds one"),
        (lambda data: data[: data.index(b"-0.1")], "is cut off"),
        (lambda data: data.replace(b"-1.5", b"-1,5"), ":11: expected a score"),
        (lambda data: data.replace(b"-1.5", b"-"), ":11: expected a score"),
        (lambda data: data.replace(b"-1.5", b"nan"), ":11: expected a score"),
        (lambda data: data.replace(b"b ac", b"b"), ":15: expected a score, 2 word"),
        (lambda data: data.replace(b"b ac", b"b ac 0 0"), ":15: expected a score, 2 word"),
        (lambda data: data.replace(b"2=2", b"two"), ":3: expected ngram N=COUNT"),
        (lambda data: data.replace(b"\\end\\", b"\\1-grams:"), ":17: .* after the 2-grams"),
        (lambda data: data.replace(b"b ac", b"b zz"), ":15: 'zz' is not among"),
        (lambda data: data.replace(b"ac", b"\xe9"), "not UTF-8"),
        (lambda data: re.sub(rb"\b(a?b|ac)\b", rb"x\1", data), "no word that"),
        (lambda data: b"Trie Language Model\3", "sphinx_lm_convert"),
        (
            lambda data: (BINARIES / "trie.kenlm").read_bytes().replace(b"n 5", b"n 4"),
            "cannot load",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(arpa, search, damage, message):
    arpa.write_bytes(damage(arpa.read_bytes()))
    with pytest.raises(InputError, match=f"2gram.arpa.*{message}") as error:
        search(LETTERS, arpa)
    assert "lm::" not in str(error.value)


@both
@pytest.mark.parametrize("name", ["model", "model/language_model"])
def test_a_folder_stands_for_the_model_in_it(tmp_path, search, name):
    folder = tmp_path / "model/language_model"
    folder.mkdir(parents=True)
    with pytest.raises(InputError, match="holds no language model"):
        search(LETTERS, tmp_path / name)
    shutil.copy(BINARIES / "no_words.kenlm", folder / "2gram.bin")
    (folder / "2gram.arpa").write_text("the binary is taken first")
    (folder / "unigrams.txt").write_text("ab\nac\nb\n")
    assert search(LETTERS, tmp_path / name).text(CLOSE_CALL) == "b ac"
    (folder / "5gram.bin").touch()
    with pytest.raises(InputError, match="Name one of them"):
        search(LETTERS, tmp_path / name)


@pytest.mark.parametrize("name", ["someone/model", "someone/model/language_model"])
def test_a_hub_models_language_model_is_fetched(arpa, monkeypatch, name):
    files = [SimpleNamespace(rfilename="language_model/2gram.arpa")]
    info = SimpleNamespace(siblings=files, sha="0" * 40)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(arpa))
    assert OpenSearch(LETTERS, name).text(CLOSE_CALL) == "b ac"


HAN = Vocabulary(("<s>", "|", *"天河山光"))
NO_BAR = Vocabulary(("<s>", *"天河山光"))


@both
@pytest.mark.parametrize("vocabulary", [HAN, NO_BAR])
@pytest.mark.parametrize(
    ("unigrams", "bigrams"),
    [
        ({"天": -1, "河": -1, "山": -1, "光": -1, "日": -1}, {"天 河": -0.1}),
        ({"天河": -1, "天": -2, "山": -2, "光光": -1}, {}),
    ],
)
def test_a_script_without_spaces_gets_none(tmp_path, search, vocabulary, unigrams, bigrams):
    path = write_arpa(tmp_path / "lm.arpa", unigrams, bigrams)
    (word,) = search(vocabulary, path).words(hear("天 天 山河 . 光 光 光 . 光 光", vocabulary))
    assert word[:3] == ("天河光光", 0, 10)


@both
def test_spaces_that_the_model_writes_in_such_a_script_stay(tmp_path, search):
    path = write_arpa(tmp_path / "lm.arpa", {"天河": -1, "山": -2, "光": -1})
    assert search(HAN, path).text(hear("天 山河 | | 光 |", HAN)) == "天河 光"


@both
@pytest.mark.parametrize("space", ["|", "<space>", "_", None])
def test_a_model_over_letters(tmp_path, search, space):
    unigrams, bigrams = (
        {"A": -1, "B": -1, "C": -1, "<sil>": -2, "[noise]": -2, "#0": -3},
        {"A C": -0.1},
    )
    if space:
        unigrams[space], bigrams[f"{space} C"] = -1, -0.1
    found = search(LETTERS, write_arpa(tmp_path / "lm.arpa", unigrams, bigrams))
    assert found.text(hear("a a bc . b | bc . a")) == ("acb ca" if space else "acb ba")


@both
def test_a_model_over_the_networks_pieces(tmp_path, search):
    pieces = Vocabulary(("<s>", "▁a", "b", "cc"), post_process="sentencepiece")
    path = write_arpa(tmp_path / "lm.arpa", {"▁a": -1, "b": -1, "cc": -1}, {"▁a cc": -0.1})
    log_probs = hear("a bc . b a", Vocabulary(("<s>", *"abc")))
    assert search(pieces, path).text(log_probs) == "accb a"
