import gzip
import importlib
import re
from pathlib import Path

import pytest

from tests.prepare import sources
from w2v_plugin.errors import InputError

EXAMPLES = Path(__file__).parents[1] / "examples"

# In the form of the packages' scripts, with each kind of flaw that they have.
SCRIPT = """\ufeff; A comment: with a colon

plain: L’ufficio è chiuso.
menu/keys: Premi 1 oppure 9.
accents: E' tardi, non pu? aprire pi? oggi. Davvero?
remark: Buona sera (con calma) [!]
two-merged: Primo testo second-entry: altro testo
second-entry: un testo diverso
tone: [tono lungo]
quiet: (3 secondi di silenzio)
optional: Il [suo] turno
number: Interno 250
acronym: La rete LAN
letter: b
unrecorded: Senza audio
"""


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def write_prompts(folder, script):
    """The files as the two packages unpack them."""
    share = folder / "it/usr/share"
    doc = share / "doc/asterisk-core-sounds-it"
    doc.mkdir(parents=True)
    (doc / "core-sounds-it.txt.gz").write_bytes(gzip.compress(script.encode()))
    for name in set(re.findall(r"^([\w/-]+):", script, re.MULTILINE)) - {"unrecorded"}:
        sources.write_audio(share / f"asterisk/sounds/it_IT_m_Carlo/{name}.wav", 8000, 8000)


def test_only_prompts_whose_words_are_known_are_used(example, tmp_path, capsys, monkeypatch):
    write_prompts(tmp_path, SCRIPT)
    monkeypatch.setenv("PATH", "")  # what is there already needs no apt
    clips = example("prompts").fetch_prompts("it", tmp_path)
    assert {path.stem: text for path, text in clips} == {
        "plain": "L'ufficio è chiuso.",
        "keys": "Premi uno oppure nove.",
        "accents": "È tardi, non può aprire più oggi. Davvero?",
        "remark": "Buona sera",
        "two-merged": "Primo testo",
    }
    printed = capsys.readouterr().err
    assert "5 prompts; 8 left out" in printed
    assert "Carlo Flora" in printed


def test_without_apt_the_way_out_is_named(example, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="--data FOLDER"):
        example("prompts").fetch_prompts("it", tmp_path)


def test_no_sentence_is_in_both_splits(example, tmp_path):
    words = [a + b for a in ("ba", "ce", "di", "fo", "gu") for b in ("la", "me", "ni", "po", "ru")]
    forms = ["Solo {}.", "solo {}!", "Prima {0}. Poi {0}.", "...poi {}"]
    texts = [form.format(word) for word in words for form in forms]
    write_prompts(tmp_path / "prompts", "".join(f"p{n}: {t}\n" for n, t in enumerate(texts)))
    data = example("demo").prepare_data(None, tmp_path)

    def sentences(split):
        rows = sources.read_rows(data, split)
        return len(rows), {s for _, _, text in rows for s in re.findall(r"\w+ \w+", text)}

    (train_clips, train), (valid_clips, valid) = sentences("train"), sentences("valid")
    assert (train_clips, valid_clips) == (88, 12)
    assert not train & valid


def test_an_override_that_scoring_would_miss_is_refused(example, capsys):
    with pytest.raises(SystemExit):
        example("demo").main(["task.data=elsewhere"])
    assert "use --data" in capsys.readouterr().err
