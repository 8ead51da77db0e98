import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare.sources import read_rows, write_audio, write_csv
from w2v_plugin.cli.main import main
from w2v_plugin.prepare import TextOptions
from w2v_plugin.prepare.cleaning import Cleaner

SCRIPTS = {
    "Hello,   WORLD!": "hello world",
    "‘L’anno’ — un po’ «così»…": "l'anno un po' così",
    "well-known,yes": "well known yes",
    "Straße": "straße",
    "ΟΔΟΣ; Άλλος": "οδος άλλος",
    "Это ЁЖ.": "это ёж",
    "हिन्दी में बोलिए। ठीक है | हाँ": "हिन्दी में बोलिए ठीक है हाँ",
    "你好，世界。": "你好世界",
    "「コーヒー」、ください。": "コーヒーください",
    "안녕, 하세요?": "안녕 하세요",
    "สวัสดี\u200bครับ": "สวัสดี ครับ",
    "می\u200cخواهم، بروم؟\u200f": "می\u200cخواهم بروم",
    "അവന്\u200d, അവന് a\u200d അവന്\u200d": "അവന്\u200d അവന് a അവന്\u200d",
    "1445 ه\u200d.": "1445 ه\u200d",
    "مَرْحَبًا": "مَرْحَبًا",
    "צה״ל, ג׳ירפה": "צה״ל ג׳ירפה",
    "Ինչո՞ւ։": "ինչու",
    "Col·legi": "col·legi",
    "Hawaiʻi": "hawaiʻi",
    unicodedata.normalize("NFD", "Tiếng Việt"): "tiếng việt",
    "hy\u00adphen\u00a0ok": "hyphen ok",
    "50% & €3": "50% & €3",
}


@pytest.fixture
def cleaned(tmp_path, out, prepare):
    def run(texts, *options):
        rows = [(write_audio(tmp_path / f"{n}.wav"), text) for n, text in enumerate(texts)]
        table = write_csv(tmp_path / "t.csv", [("path", "text"), *rows])
        run.report = prepare(table, "--valid-share", 0, "--overwrite", *options)
        return [text for _, _, text in read_rows(out, "train")]

    return run


def test_every_script_survives_into_the_labels(cleaned, out):
    from w2v_plugin.corpus.split import load_split
    from w2v_plugin.text.labels import read_dictionary

    assert cleaned(SCRIPTS) == list(SCRIPTS.values())
    assert main(["check", str(out)]) == 0
    vocabulary = read_dictionary(out / "dict.ltr.txt")
    split = load_split(out, "train", "ltr", vocabulary)
    assert [vocabulary.text(split.labels(i)) for i in range(len(split))] == list(SCRIPTS.values())


def test_turkish_keeps_its_two_letters_i(cleaned):
    texts = ["Işık İstanbul'da", "ILIK bir İÇECEK"]
    assert cleaned(texts) == ["ışık istanbul'da", "ılık bir içecek"]
    assert "as in Turkish" in cleaned.report
    assert cleaned(texts, "--case", "upper") == ["IŞIK İSTANBUL'DA", "ILIK BİR İÇECEK"]
    assert cleaned(texts, "--no-turkish-i") == ["işık istanbul'da", "ilik bir içecek"]
    assert cleaned(["ILIK"], "--turkish-i") == ["ılık"]


def test_one_turkish_name_does_not_change_english(cleaned):
    texts = ["I think it is in İzmir", "It is big, I will visit it"]
    assert cleaned(texts) == ["i think it is in izmir", "it is big i will visit it"]


def test_the_clean_up_is_adjustable(cleaned):
    text = ["Well-known R&D = [sic] OK?"]
    assert cleaned(text, "--case", "keep", "--keep=-?]^") == ["Well-known R&D = sic] OK?"]
    assert "--replace '[sic]='" in cleaned.report
    rules = ("--replace", "[sic]=", "--replace", "&= and ", "--replace", "==is")
    assert cleaned(text, *rules) == ["well known r and d is ok"]
    assert "brackets" not in cleaned.report


def test_a_transcribers_marks_are_not_taught_as_speech(cleaned):
    texts = ["<SPOKEN_NOISE> yes [vocalized-noise] [it] is {breath}", "no<unk> <laugh>ha</laugh>"]
    assert cleaned(texts) == ["yes it is", "no ha"]
    assert "removed wherever it stands: <SPOKEN_NOISE> at " in cleaned.report
    assert cleaned(["<lY> ktb"], "--keep", "<", "--case", "keep") == ["<lY> ktb"]


def test_digits_and_rare_symbols_are_reported_with_their_lines(cleaned):
    cleaned(["ab ba " * 10, "ab 12", "ba ३", "a €", "b ø"])
    lines = cleaned.report.splitlines()
    [digits] = [line for line in lines if line.startswith("Digits in 2 clips")]
    assert "t.csv:3" in digits
    assert "t.csv:4" in digits
    rare = {line.split()[0]: line.rpartition("/")[2] for line in lines if "first at" in line}
    assert rare == {"'€'": "t.csv:5", "'ø'": "t.csv:6"}


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cn"], exclude_characters="<&[{")))  # no markup
def test_no_letter_mark_or_digit_is_lost(text):
    def spoken(text):
        parts = unicodedata.normalize("NFD", text)
        return sorted(c for c in parts if unicodedata.category(c)[0] in "LMN")

    result = Cleaner(TextOptions(case="keep"), turkish_i=False)(text)
    assert spoken(result) == spoken(text)
    assert "|" not in result
    assert result == " ".join(unicodedata.normalize("NFC", result).split())


def test_replacements_by_pattern_run_in_order_with_the_others(cleaned):
    rules = ["--replace-regex", r"\[.*?\]", "", "--replace", "€=euros"]
    rules += ["--replace-regex", r"euros(\d)", r"\1 euros"]
    assert cleaned(["[cough] €5 [a b] please"], *rules) == ["5 euros please"]
    assert "brackets" not in cleaned.report


def test_apostrophes_of_two_words_are_no_quotation(cleaned):
    texts = {
        "Pane e 'sto vino e un po' di sale": "pane e 'sto vino e un po' di sale",
        "'Tis the boys' turn": "'tis the boys' turn",
        "Rock 'n' roll": "rock 'n' roll",
        "Disse 'un po' di pane' e uscì": "disse un po' di pane e uscì",
        "The letter 's' in 'yes'": "the letter s in yes",
        "She said 'come in'": "she said come in",
    }
    assert cleaned(texts) == list(texts.values())


def test_a_corpus_shows_its_own_elisions(cleaned):
    assert cleaned(["'ndo vai, pe' favore"]) == ["ndo vai pe favore"]
    texts = ["'ndo vai, pe' favore", "'ndo sta", "da 'ndo", "e 'ndo"]
    assert cleaned(texts)[0] == "'ndo vai pe' favore"


def test_a_terminals_colour_codes_are_not_letters():
    assert Cleaner(TextOptions(), turkish_i=False)("\x1b[1;32mun\x1b[0mtold") == "untold"
