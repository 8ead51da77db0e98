"""The text files of `transcribe`, `evaluate` and `align` are read as `--encoding` says."""

import gzip

import pytest

from tests.decode.models import write_audio
from w2v_plugin import Recognizer
from w2v_plugin.errors import InputError
from w2v_plugin.search.ngram_files import load_ngrams
from w2v_plugin.text import files as textfile

# A no-break space parts words as a plain one does, but is not ASCII.
TEXTS = {"--hot-words": "cab\nabba\xa0\n", "--lexicon": "a A |\nab\xa0A B |\n", "": "ab\nca\xa0a"}


@pytest.mark.parametrize("flag", TEXTS)
def test_the_refusal_names_an_option_that_works(flag, w2v, oracle, lm, tmp_path):
    audio, path = write_audio(tmp_path / "a.wav"), tmp_path / "text.txt"
    command = ["transcribe" if flag else "align", oracle.folder, audio, *flag.split(), path]
    command += ["--lm", lm] * (flag == "--lexicon")
    path.write_text(TEXTS[flag], "utf-8")
    status, clean, _ = w2v(*command)
    assert status == 0 and clean
    path.write_text(TEXTS[flag], "cp850")
    status, _, error = w2v(*command)
    assert status == 1 and f"{path}:2: " in error and "--encoding" in error
    assert w2v(*command, "--encoding", "cp850")[:2] == (0, clean)


def test_the_option_needs_a_file(w2v, oracle, tmp_path):
    audio = write_audio(tmp_path / "a.wav")
    status, _, error = w2v("transcribe", oracle.folder, audio, "--encoding", "cp850")
    assert status == 1 and "is for --alphabet, --hot-words, --lexicon and TextGrid files" in error
    with pytest.raises(InputError, match="encoding is that of a lexicon"):
        Recognizer.load(oracle.folder, hot_words=["cab"], encoding="cp850")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_language_model_is_refused_with_the_line(pack, lm, monkeypatch):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 20)
    content = b"# A comment\n" + lm.read_bytes().replace(b"bcb", b"b\xe9b")
    line = content.count(b"\n", 0, content.index(b"\xe9")) + 1
    lm.write_bytes(pack(content))
    with pytest.raises(InputError, match=f"lm.arpa:{line}: byte 0xe9 is not UTF-8.*iconv"):
        load_ngrams(lm)
