"""Recognition, scoring and alignment with word pieces at 12.5 frames a second."""

import json
import logging
import subprocess
import sys
import tracemalloc
import unicodedata

import numpy as np
import pytest
import soundfile
import torch
from tokenizers import Tokenizer

from tests.data.test_pieces import corpus_of, sentences
from tests.decode.devices import pretend_gpus
from tests.decode.models import noise, write_audio
from tests.decode.ngrams import write_arpa
from tests.decode.pieces import CASED, SYMBOLS, TOKENIZER, decoded, hear
from tests.decode.test_evaluate import table_of, write_split
from tests.encoders import models
from tests.support import ROOT, environment
from w2v_plugin import Recognizer
from w2v_plugin.decode.alignment import align, for_alignment, typed_words
from w2v_plugin.decode.suspect_labels import label_mismatch
from w2v_plugin.decode.transcript import word_table
from w2v_plugin.decode.windows import Emissions, cut, join
from w2v_plugin.errors import InputError
from w2v_plugin.search.greedy import GreedySearch
from w2v_plugin.search.restriction import allowed_symbols, read_alphabet
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.text.pieces import learn_pieces
from w2v_plugin.text.vocabulary import Vocabulary

NOT_LATIN = ["<0xC5>", "<0x99>", "<0xA1>", "д", "é", "٧", "▁д"]
_ON_XLA = """
import json, sys
from w2v_plugin import Recognizer

recognizer = Recognizer.load(sys.argv[1], device="tpu", alphabet="a-z")
texts = [recognizer.transcribe(path).text for path in sys.argv[2:]]
print(json.dumps([texts, recognizer.acoustic.replicas.backend.counters()]))
"""


def speech(seconds, seed=0):
    """Noise that changes its loudness from frame to frame."""
    sound = noise(seconds, seed)
    return sound * np.repeat(np.random.default_rng(seed).uniform(0.1, 1, 999) ** 3, 1280)[
        : len(sound)
    ].astype("f4")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """A folder, and transformers' log-probabilities for a clip. Many pieces win some frame."""
    folder = tmp_path_factory.mktemp("granite")
    with pytest.MonkeyPatch.context() as patch:
        plain = models.WORD_PIECES["granite"]
        patch.setitem(models.WORD_PIECES, "granite", (*plain, *map(str, range(len(SYMBOLS) - 13))))
        models.write(folder, "granite")
    theirs = models.Theirs(folder)
    with torch.no_grad():
        (head,) = {
            x.weight: x
            for x in theirs.model.modules()
            if getattr(x, "out_features", 0) == len(SYMBOLS)
        }.values()
        head.weight *= 10
        for _ in range(5):  # the middle layer's feedback moves the logits in turn
            head.bias -= theirs.logits(speech(12)).mean(0)
    theirs.model.save_pretrained(folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))

    @torch.no_grad()
    def log_probs(clip, forbidden=()):
        logits = theirs.logits(clip)
        logits[:, [SYMBOLS.index(x) for x in forbidden]] = -torch.inf
        return logits.log_softmax(-1).numpy()

    return folder, log_probs


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_an_alphabet_acts_on_the_last_logits_alone(granite, monkeypatch, device):
    folder, oracle = granite
    if device == "gpu":
        pretend_gpus(monkeypatch, 1)
    clip, recognizer = speech(12), Recognizer.load(folder, device=device, alphabet="a-z")
    expected, found = oracle(clip, NOT_LATIN), recognizer.transcribe(clip, 16000)
    assert decoded(oracle(clip).argmax(1)) != decoded(expected.argmax(1)) == found.text
    chances = np.exp(recognizer.log_probs(clip, 16000))
    np.testing.assert_allclose(chances, np.exp(expected), atol=1e-4)
    search = GreedySearch(CASED)
    search.steps = 4
    rated = [word.confidence for word in search.rated_words(expected)]
    assert [word.confidence for word in found.words] == pytest.approx(rated, abs=2e-3)
    assert found.words[-1].end <= found.duration


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1251"])
def test_the_command_takes_the_letters_of_a_file(granite, w2v, tmp_path, caplog, encoding):
    folder, oracle = granite
    soundfile.write(audio := tmp_path / "a.wav", clip := speech(12), 16000, "FLOAT")
    (letters := tmp_path / "text").write_bytes("Д, 12 C!\r\n".encode(encoding))
    flags = ["--encoding", encoding] * (encoding == "cp1251")
    status, output, _ = w2v(
        "transcribe", folder, audio, "--alphabet", letters, *flags, "--format", "jsonl"
    )
    others = [x for x in SYMBOLS[2:] if set(x) & set("abABé٧<")]
    assert (status, json.loads(output)["text"]) == (0, decoded(oracle(clip, others).argmax(1)))
    letters.write_text("abcd", "ascii")
    text = decoded(oracle(clip, NOT_LATIN).argmax(1))
    expected = Recognizer.load(folder, alphabet="a-z").align(audio, text)
    kept, free = (w2v("align", folder, audio, text, *x)[1] for x in (["--alphabet", letters], []))
    assert kept == word_table(expected) != free


def test_a_files_tags_are_no_letters_and_a_rare_script_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO, "w2v_plugin")
    (path := tmp_path / "text").write_text("да <unk> [cab]\n" * 200, "utf-8")
    allowed = allowed_symbols(CASED, read_alphabet(path, None))
    assert allowed[CASED.ids["д"]] and not any(allowed[CASED.ids[x]] for x in "abc")
    assert "2 letters (Cyrillic)" in caplog.text and "0.5%" not in caplog.text
    allowed_symbols(CASED, "да " * 200 + "b")
    assert "under 0.5% of the text is Latin, so the model may write b too" in caplog.text
    assert "3 letters (Cyrillic, Latin)" in caplog.text


def test_a_large_text_takes_little_memory():
    text = "да нет " * 30_000
    allowed_symbols(CASED, "да")
    tracemalloc.start()
    allowed_symbols(CASED, text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(text)


@pytest.mark.parametrize("search", ["--open-vocabulary", "--no-open-vocabulary"])
def test_a_language_model_keeps_to_the_alphabet(granite, w2v, tmp_path, search):
    soundfile.write(audio := tmp_path / "a.wav", speech(12), 16000, "FLOAT")
    lm = write_arpa(tmp_path / "lm.arpa", dict.fromkeys(["д", "a"], -1))
    command = "transcribe", granite[0], audio, "--lm", lm, search, "--word-score", 9
    free, kept = (w2v(*command, *x)[1].split("\t")[1] for x in ([], ["--alphabet", "a-z"]))
    assert "д" in free and "д" not in kept and "a" in kept


def test_compared_models_share_the_alphabet_and_the_references(
    granite, oracle, w2v, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "w2v_plugin")
    soundfile.write(audio := tmp_path / "a.wav", speech(3), 16000, "FLOAT")
    data = write_split([audio] * 4, ["b c", "c b", "b b", "B c."])
    flags = "--compare", granite[0], "--overwrite", "--hypotheses", tmp_path / "out.tsv"
    for alphabet, has_a in (("a-z", True), ("b-z", False)):
        caplog.clear()
        assert w2v("evaluate", oracle.folder, data, *flags, "--alphabet", alphabet)[0] == 0
        row = table_of(tmp_path / "out.tsv")[-1]
        texts = [text for name, text in row.items() if "hypothesis" in name]
        assert row["reference"] == "b c" and ["a" in text for text in texts] == [has_a] * 2
        assert caplog.text.count("Scoring ignores letter case, and punctuation,") == 1


@pytest.mark.parametrize(
    ("letters", "more"),
    [
        ("A-Z", []),
        (unicodedata.normalize("NFD", "a-zé"), ["é"]),
        ("a-zř", ["<0xC5>", "<0x99>"]),
        ("a-z А-Я", ["д", "▁д", "<0x99>", "<0xA1>"]),  # which Й and С are spelt with
        ("a-zب", ["٧"]),
    ],
)
def test_which_pieces_an_alphabet_leaves(letters, more):
    allowed = allowed_symbols(CASED, read_alphabet(letters, None))
    assert {x for x, ok in zip(SYMBOLS, allowed, strict=True) if not ok} == {*NOT_LATIN} - {*more}


@pytest.mark.parametrize(
    ("symbols", "kind", "text", "kept"),
    [
        ("| e \u0301 \u030c x", "letter", "é", "| e \u0301"),
        ("| i ı I İ s ß", "letter", "Ii ß", "| i I ß"),
        ("| i ı I İ s", "letter", "ı", "| i ı I İ"),
        ("| σ ς Σ x [noise]", "letter", "Σ", "| σ ς Σ [noise]"),
        ("| sh s h S", "none", "sh S", "| sh S"),
    ],
)
def test_which_letters_and_phones_an_alphabet_leaves(symbols, kind, text, kept):
    vocabulary = Vocabulary(("<s>", *symbols.split()), post_process=kind)
    allowed = np.array(vocabulary.symbols)[allowed_symbols(vocabulary, text)]
    assert allowed.tolist() == ["<s>", *kept.split()]


@pytest.mark.parametrize(
    "name", ["czech.txt", "data/příliš_žluťoučký", "latin", "my_own_letter_list", ""]
)
def test_a_name_is_not_taken_for_letters(name):
    with pytest.raises(InputError, match="no such file"):
        Recognizer.load("no model is needed", alphabet=name)


@pytest.mark.slow
def test_xla_keeps_to_an_alphabet_in_one_graph(granite, tmp_path, xla):
    folder, oracle = granite
    soundfile.write(audio := tmp_path / "a.wav", clip := speech(12), 16000, "FLOAT")
    command = [sys.executable, "-c", _ON_XLA, folder, audio, write_audio(tmp_path / "b.wav")]
    env = environment(CPU_NUM_DEVICES=2, PJRT_DEVICE="CPU")
    texts, counters = json.loads(subprocess.check_output(command, env=env, cwd=ROOT))
    assert texts[0] == decoded(oracle(clip, NOT_LATIN).argmax(1))
    assert counters["compilations"] == 1 and not counters["fallbacks"]


def test_letters_that_the_model_lacks_are_named(oracle, w2v, tmp_path, caplog):
    audio = write_audio(tmp_path / "a.wav")
    status, output, _ = w2v("transcribe", oracle.folder, audio, "--alphabet", "b-k")
    assert status == 0 and "A" in oracle.text(audio) and {*output.split("\t")[1]} == {*"BC \n"}
    assert "cannot write d, e, f, g, h, i, j, k." in caplog.text
    assert (
        "can write none of а, б" in w2v("transcribe", oracle.folder, audio, "--alphabet", "а-я")[2]
    )
    flags = "--alphabet", "b-k", "--hot-word", "cab"
    assert "has 'a', which --alphabet lacks" in w2v("transcribe", oracle.folder, audio, *flags)[2]


def test_evaluate_counts_no_case_or_mark_that_the_references_lack(granite, w2v, tmp_path):
    folder, oracle = granite
    soundfile.write(tmp_path / "a.wav", clip := speech(12), 16000, "FLOAT")
    heard = decoded(oracle(clip, NOT_LATIN).argmax(1))
    plain = heard.lower().translate(dict.fromkeys(map(ord, ",.-"), " ")).split()
    assert heard != heard.lower() and {*heard} & {*",.-"}
    (tmp_path / "valid.tsv").write_text(".\na.wav\n")
    (tmp_path / "valid.ltr").write_text(" ".join("|".join([*plain, ""])))
    status, output, _ = w2v("evaluate", folder, tmp_path, "--alphabet", "a-z")
    assert status == 0 and "WER 0.00%" in output and "CER 0.00%" in output


@pytest.mark.parametrize("samples", [959_000, 960_000 + 1200, 1_500_001])
def test_windows_keep_their_seconds_and_every_sample(granite, samples):
    sizes = Recognizer.load(granite[0]).acoustic.architecture
    audio = np.random.default_rng(0).normal(0, 0.1, samples)
    audio[400_000:560_000] = 0
    windows = list(cut(np.array_split(audio, 7), sizes))
    firsts = [x.audio[::1280][: sizes.frames(len(x.audio))] for x in windows]
    whole = join([Emissions(x, x, None) for x in firsts], [x.start for x in windows])
    np.testing.assert_array_equal(whole.best, audio[::1280][: sizes.frames(samples)])
    assert sum(x.fresh for x in windows) == samples
    assert all(len(x.audio) % 1280 == 0 for x in windows[:-1])
    assert max(len(x.audio) for x in windows) / 16000 == pytest.approx(
        25 if samples < 96e4 else 20, abs=1
    )


def aligned(sketch, text, vocabulary=CASED):
    """Returns each spoken word with its frames, the others bare, and the extra speech."""
    log_probs, alphabet = hear(sketch, vocabulary), Alphabet(vocabulary)
    frames = for_alignment(log_probs, alphabet)
    emissions = Emissions(log_probs.argmax(1), None, frames, len(frames) * 1280)
    found = align(emissions, text, typed_words(text, alphabet), alphabet, 1280, 16000, 4)
    words = [
        (x.text, round(x.start * 12.5), round(x.end * 12.5), x.confidence > 0.9)
        if x.spoken
        else x.text
        for x in found.words
    ]
    return words, [(round(a * 12.5), round(b * 12.5)) for a, b in found.extra]


@pytest.mark.parametrize("text", ["cab ab ař", "CAB, Ab... Ař!"])
def test_alignment_ignores_case_and_marks(text):
    found, extra = aligned("_ ▁Ca b _ , <|nospeech|> ▁A/▁a _ b ▁a <0xC5> <0x99> _ _ .", text)
    assert found == [
        (x, *y, True) for x, y in zip(text.split(), [(1, 3), (6, 9), (9, 12)], strict=True)
    ]
    assert not extra


@pytest.mark.parametrize("letters", ["กขคงจฉชซดตนบ", "あいうえおかきー天河山川"])
@pytest.mark.parametrize("is_exact", [True, False])
def test_each_piece_of_a_script_without_spaces_is_a_word(letters, is_exact):
    texts = [text.replace(" ", "") for text in sentences(letters, words=20)]
    dictionary, clips = corpus_of(texts)
    pieces = learn_pieces(clips.lines, dictionary, 64)
    tokens = Tokenizer.from_str(pieces.tokenizer).encode(text := " ".join(texts[:2])).tokens
    heard = " _ ".join(tokens) + ("" if is_exact else f" _ {letters[0]}")
    found, extra = aligned(heard, text, pieces)
    expected = [(x.lstrip("▁"), 2 * n) for n, x in enumerate(tokens) if x != "▁"]
    assert [x[:2] for x in found] == expected and all(x[3] for x in found) and not extra
    assert len(expected) < len(text) / 1.5


def test_pieces_keep_a_letter_with_its_marks_and_go_on_after_a_number():
    dictionary, clips = corpus_of(["กข", "กข", "คิงจ", "ขิงจ", "จิงจ"])
    pieces = learn_pieces(clips.lines, dictionary, 30)
    found, _ = aligned("▁กข _ ค _ ิงจ _ ง _ ง _ ข _ จ", "(กขคิงจ7ขจ)", pieces)
    assert [x[:2] for x in found] == [("(กข", 0), ("คิงจ", 2), ("7", 6), ("ข", 10), ("จ)", 12)]
    assert all(x[3] for x in found if x[0] != "7")


def test_a_long_piece_lasts_beyond_its_frame_but_not_into_the_next_word():
    found, _ = aligned("▁cabba _ _ _ ▁cabba ▁a", "cabba cabba a")
    assert [x[1:3] for x in found] == [(0, 2), (4, 5), (5, 6)]


def test_a_number_takes_the_words_that_say_it():
    found, extra = aligned("▁ca b _ ▁a b a _ ▁b a c _ ▁ca b", "cab 77 cab")
    assert [x[:3] for x in found] == [("cab", 0, 2), ("77", 3, 10), ("cab", 11, 13)] and not extra


def test_only_wrong_words_make_a_label_suspect():
    def doubt(text):
        log_probs = hear("▁Ca b _ , ▁ é ▁A/▁a _ b a .")
        return label_mismatch(log_probs, text, [*text, "|"], Alphabet(CASED))

    assert doubt("cab é aba") < 0.01 and doubt("cab é acc") > 3
