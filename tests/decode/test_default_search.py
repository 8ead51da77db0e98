"""A language model's search is open, unless the user asks for the closed one."""

import sys

import numpy as np
import pytest

from tests.decode.models import write_audio
from tests.decode.ngrams import hear, write_arpa
from tests.search.test_hot_words import ENGLISH, HAN, spoken
from w2v_plugin import Recognizer
from w2v_plugin.search import SearchOptions


@pytest.mark.parametrize(
    "text",
    ["the green kettle sings at dawn", "a small boat is near the river", "the boat is near dover"],
)
def test_a_small_language_model_leaves_right_text_alone(w2v, lm, tmp_path, text):
    (tmp_path / "text").write_text("a small boat is near the river\nthe house is green\n")
    assert w2v("lm", tmp_path / "text", small := tmp_path / "small.arpa")[0] == 0
    assert SearchOptions(small).search(ENGLISH).text(spoken(text)) == text


def test_a_small_language_model_leaves_a_script_without_spaces_alone(w2v, lm, tmp_path):
    (tmp_path / "text").write_text("天河\n天山\n", encoding="utf-8")
    assert w2v("lm", tmp_path / "text", small := tmp_path / "small.arpa")[0] == 0
    heard = np.logaddexp(hear("光 . 河 . 天 . 光 . 山", HAN), np.log(0.01))
    assert SearchOptions(small).search(HAN).text(heard) == "光河天光山"


def test_only_a_flag_or_a_lexicon_closes_the_vocabulary(w2v, oracle, lm, tmp_path):
    audio, known = write_audio(tmp_path / "a.wav", 2), {"AB", "C"}
    write_arpa(lm, {"ab": -1, "c": -1})
    (lexicon := tmp_path / "lexicon").write_text("ab a b |\n")

    def words(*flags, **options):
        # With no weight, only a closed vocabulary can keep a random model to the known words.
        weights = {"lm_weight": 0, "word_score": 0}
        text = Recognizer.load(oracle.folder, lm=lm, **weights, **options).transcribe(audio).text
        search = "--lm", lm, "--lm-weight", 0, "--word-score", 0, *flags
        assert w2v("transcribe", oracle.folder, audio, *search)[1].endswith(f"\t{text}\n")
        return text.split()

    assert set(words()) - known
    assert words() == words("--open-vocabulary", open_vocabulary=True)
    assert set() < set(words("--no-open-vocabulary", open_vocabulary=False)) <= known
    assert set(words("--lexicon", lexicon, lexicon=lexicon)) == {"AB"}
    status, _, error = w2v("transcribe", oracle.folder, audio, "--no-open-vocabulary")
    assert status == 1 and "Give --lm" in error


@pytest.mark.parametrize("is_open", [True, False])
def test_a_search_needs_neither_kenlm_nor_flashlight(tmp_path, monkeypatch, is_open):
    for name in {"kenlm", "flashlight", *(x for x in sys.modules if x.startswith("flashlight."))}:
        monkeypatch.setitem(sys.modules, name, None)
    lm = write_arpa(tmp_path / "lm.arpa", {"boat": -1})
    search = SearchOptions(lm, open_vocabulary=is_open).search(ENGLISH)
    assert search.text(spoken("boaD", D="t")) == "boat"
