"""A model's alphabet decides how text is split and compared, before and after an export."""

import json
import re
import shutil
import unicodedata

import jiwer
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.models import TOKENS, write_audio
from tests.decode.ngrams import write_arpa
from tests.support import train, write_corpus
from w2v_plugin import Recognizer, load_model
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.search.greedy import collapse
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.text.vocabulary import Vocabulary, choose_post_process

YYA = "\u09df"  # NFC takes it apart
# What stands for | A B C, the kind of labels, and how they become text.
ALPHABETS = {
    "nukta": (("|", YYA, "\u09af", "ক"), "ltr", lambda x: "".join(x).replace("|", " ")),
    "accents apart": (("|", "e", "\u0301", "a"), "ltr", lambda x: "".join(x).replace("|", " ")),
    "jamo": (("|", "\u1100", "\u1161", "\u11a8"), "ltr", lambda x: "".join(x).replace("|", " ")),
    "pieces": (("▁", "▁the", "ing", "s"), "bpe", lambda x: "".join(x).replace("▁", " ")),
    "bpe": (("a", "th@@", "ing", "s@@"), "bpe", lambda x: (" ".join(x) + " ").replace("@@ ", "")),
    "phones": (("sh", "ih", "p", "ae"), "phn", " ".join),
    "chinese": (("你", "好", "猫", "OK"), "ltr", "".join),
}


def relabelled(oracle, folder, symbols):
    shutil.copytree(oracle.folder, folder)
    tokens = [*TOKENS[:4], *symbols]
    (folder / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
    for name in ("added_tokens.json", "tokenizer_config.json"):
        (folder / name).unlink(missing_ok=True)
    return tokens


def rates(w2v, *words):
    status, out, error = w2v("evaluate", *words)
    assert status == 0, error
    return re.findall(r"^[WCP]ER .*", out, re.M)


@pytest.mark.parametrize("name", ALPHABETS)
def test_a_perfect_hypothesis_scores_zero_and_exports_score_alike(w2v, oracle, tmp_path, name):
    symbols, kind, join = ALPHABETS[name]
    model, clip = tmp_path / "model", write_audio(tmp_path / "a.wav", 2)
    tokens = relabelled(oracle, model, symbols)
    said = [tokens[n] for n in collapse(oracle.log_probs(clip).argmax(1), 0)]
    words = join(said).split()
    transcript = Recognizer.load(model).transcribe(clip)
    assert [word.text for word in transcript.words] == words == transcript.text.split()
    for split, labels in (("valid", said), ("test", said[::-1][:30])):
        (tmp_path / f"{split}.tsv").write_text(".\na.wav\n")
        (tmp_path / f"{split}.{kind}").write_text(" ".join(labels) + "\n")
        (tmp_path / f"{split}.wrd").write_text(unicodedata.normalize("NFD", join(labels)) + "\n")

    perfect = rates(w2v, model, tmp_path, "--labels", kind)
    assert [line[:9] for line in perfect] == (
        ["PER 0.00%"] if name == "phones" else ["WER 0.00%", "CER 0.00%"]
    )
    assert f"in {len(words)} " in perfect[0]
    if name != "phones":
        assert f"in {len(' '.join(words))} characters" in perfect[1]
    scored = tmp_path, "--split", "test", "--labels"
    before = rates(w2v, model, *scored, kind)
    assert "0.00%" not in before[0][:9]
    assert rates(w2v, model, *scored, "wrd")[0][3:].split()[:8] == before[0][3:].split()[:8]
    if name != "phones":
        assert rates(w2v, model, *scored, "wrd") == before
    assert w2v("export", model, tmp_path / "out", "--to", "transformers")[0] == 0
    assert rates(w2v, tmp_path / "out", *scored, kind) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ALPHABETS)
def test_an_export_to_fairseq_has_the_same_alphabet(w2v, oracle, tmp_path, name):
    relabelled(oracle, tmp_path / "model", ALPHABETS[name][0])
    assert w2v("export", tmp_path / "model", tmp_path / "out", "--to", "fairseq")[0] == 0
    before, after = (load_checkpoint(tmp_path / x).vocabulary for x in ("model", "out/model.pt"))
    assert (after.symbols[4:], after.post_process) == (before.symbols[4:], before.post_process)


@pytest.mark.parametrize("lexicon", [False, True])
def test_a_language_models_words_are_spelt_in_either_form(oracle, tmp_path, lm, lexicon):
    relabelled(oracle, tmp_path / "model", ALPHABETS["nukta"][0])
    write_arpa(lm, {f"ক{YYA}": -1, "\u09af\u09bcক": -1})
    (tmp_path / "words").write_text(f"ক{YYA} ক {YYA} |\n{YYA}ক {YYA} ক |\n")
    recognizer = Recognizer.load(
        tmp_path / "model",
        lm=lm,
        open_vocabulary=False,
        lexicon=(lexicon and tmp_path / "words") or None,
    )
    assert recognizer.decoder.known_words == {f"ক{YYA}", f"{YYA}ক"}


def test_phones_make_words_if_the_user_says_so():
    assert choose_post_process(["|", "sh", "ih"], "letter", "phn", meant=True) == "letter"


@pytest.fixture
def phone_model(oracle, tmp_path):
    relabelled(oracle, tmp_path / "model", ("|", "ih", "p", "t"))
    phonemes = {"tokenizer_class": "Wav2Vec2PhonemeCTCTokenizer", "word_delimiter_token": "|"}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(phonemes))
    write_audio(tmp_path / "a.wav")
    (tmp_path / "valid.tsv").write_text(".\na.wav\n")
    return tmp_path / "model"


@pytest.mark.parametrize("kind,text", [("wrd", "the ship"), ("ltr", "p i t | t i p |")])
def test_words_are_no_reference_for_phones(w2v, phone_model, tmp_path, kind, text):
    (tmp_path / f"valid.{kind}").write_text(text)
    status, _, error = w2v("evaluate", phone_model, tmp_path, "--labels", kind)
    assert status == 1 and "--labels phn" in error


@pytest.mark.parametrize("search", [(), ("--no-open-vocabulary",)])
def test_a_language_model_of_phones_is_scored_on_phones(w2v, phone_model, tmp_path, lm, search):
    (tmp_path / "valid.phn").write_text("p ih t t ih p")
    (tmp_path / "valid.ltr").write_text("p i t | t i p |")
    w2v("lm", tmp_path / "valid.phn", arpa := tmp_path / "phones.arpa")
    command = "evaluate", phone_model, tmp_path, "--lm", arpa, *search
    assert re.search(r"^PER .* in 6 phones", w2v(*command)[1], re.M)
    assert "--labels phn" in w2v(*command, "--labels", "ltr")[2]


@pytest.mark.parametrize("phones", [("sh", "ih", "p", "ae", "t", "|"), "ʃɪpætə"])
def test_training_keeps_phones_apart_and_logs_their_error_rate(w2v, pretrained, tmp_path, phones):
    data, names = write_corpus(tmp_path / "data"), dict(zip("abcde|", phones, strict=True))
    for name in ("train.ltr", "valid.ltr", "dict.ltr.txt"):
        text = "".join(names.get(c, c) for c in (data / name).read_text())
        (data / name.replace("ltr", "phn")).write_text(text)
    options = "task.labels=phn", "checkpoint.best_checkpoint_metric=per"
    run = train(data, pretrained["base"], tmp_path, *options)
    lines = (data / "valid.phn").read_text().replace(" |", "")
    scores = run.logged("valid")[-1]
    assert re.search("reference:  (.*)", run.output)[1] in lines.splitlines()
    heard = Recognizer.load(tmp_path / "checkpoint_last.pt").transcribe(
        sorted(data.glob("valid*.wav"))
    )
    expected = jiwer.wer(lines.splitlines(), [x.text.replace("|", "") for x in heard])
    assert scores["per"] == pytest.approx(100 * expected, abs=0.01)
    (line,) = rates(w2v, tmp_path / "checkpoint_last.pt", data)
    assert line.startswith(f"PER {scores['per']:.2f}%") and f"{len(lines.split())} phones" in line

    state = run.state()
    header = state["w2v_plugin"]  # made as release 0.1 wrote it
    header["format"], header["vocabulary"]["post_process"] = 1, "letter"
    del header["family"], header["language"], header["base"], state["extra_state"]["best_metric"]
    torch.save(state, tmp_path / "old.pt")
    assert rates(w2v, tmp_path / "old.pt", data, "--labels", "phn") == [line]


@pytest.mark.parametrize(
    "symbols,stated,kind,expected",
    [
        ("| a ch <noise>", None, "ltr", "letter"),
        ("| sh ih", None, "phn", "none"),
        ("| sh ih", "letter", "phn", "none"),
        ("sh ih p", "letter", None, "none"),
        ("a b [noise]", None, None, "letter"),
        ("ก า ที่", None, None, "letter"),
        ("▁a ▁ b |", None, None, "sentencepiece"),
        ("a b_EOW", None, None, "_EOW"),
        ("_a _b c", None, None, "wordpiece"),
        ("| a b", "silence", None, "silence"),
    ],
)
def test_how_symbols_make_words(symbols, stated, kind, expected):
    assert choose_post_process(symbols.split(), stated, kind) == expected


LETTERS = st.sampled_from(
    f"ae\u0301\u0323\u0302éê{YYA}\u09af\u09bc\u09cd가각\u1100\u1161\u11a8 Å\u212b"
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sets(LETTERS), st.text(LETTERS, max_size=8))
def test_spelling_keeps_the_text_and_forgets_its_form(alphabet, text):
    spell = Vocabulary(tuple(sorted(alphabet))).respell
    decomposed = unicodedata.normalize("NFD", text)
    assert unicodedata.normalize("NFD", spell(text)) == decomposed
    assert spell(text) == spell(decomposed) == spell(spell(text))


def test_overwritten_symbols_are_read_as_fairseq_reads_them(w2v, pretrained, tmp_path):
    from fairseq.data import Dictionary

    from w2v_plugin.corpus.split import load_split

    data = write_corpus(tmp_path / "data")
    with (data / "dict.ltr.txt").open("a") as file:
        file.writelines(f"{symbol} 0 #fairseq:overwrite\n" for symbol in ("<unk>", "<s>", "a"))
    stock, ours = (
        Dictionary.load(str(data / "dict.ltr.txt")),
        read_dictionary(data / "dict.ltr.txt"),
    )
    assert list(ours.symbols) == stock.symbols
    split = load_split(data, "valid", "ltr", ours)
    for clip in range(len(split)):
        assert split.labels(clip).tolist() == list(map(stock.index, split.symbols(clip)))
    saved = train(data, pretrained["base"], tmp_path).save_dir / "checkpoint_last.pt"
    assert w2v("export", saved, tmp_path / "out", "--to", "transformers")[0] == 0
    assert load_model(tmp_path / "out").vocabulary.symbols.index("a") == stock.index("a")
