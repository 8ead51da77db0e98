"""Manifests, labels and dictionaries as people and their editors write them."""

import os
import re
import shutil
import unicodedata

import pytest
import soundfile

from tests.data.folders import LINES, NAMES, SAMPLES, assert_clean, assert_mentions
from w2v_plugin.corpus.split import find_splits, load_split
from w2v_plugin.errors import MAX_LINE_BYTES, MAX_SYMBOLS, InputError
from w2v_plugin.text import files as textfile
from w2v_plugin.text.labels import read_dictionary, write_dictionary

FILES = ["train.tsv", "train.ltr", "dict.ltr.txt"]
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined files with boms": lambda text: re.sub(r"(?m)^(?=.)", "\ufeff", text),
    "utf-16 crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "trailing blank lines": lambda text: text + "\n \n\r\n",
    "no last newline": lambda text: text[:-1],
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "spaces for tabs": lambda text: text.replace("\t", "   "),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving_read_as_clean(folder, name, way):
    fingerprint = folder.load().fingerprint
    folder.edit(name, SAVED[way])
    split = folder.load()
    assert_clean(split)
    assert (split.fingerprint, split.warnings) == (fingerprint, [])


@pytest.mark.parametrize("way", [way for way in SAVED if "spaces" not in way])
def test_read_text(tmp_path, way):
    content = SAVED[way]("Café au\nlait\n")
    (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert textfile.read_text(tmp_path / "t").rstrip() == "Café au\nlait"


@pytest.mark.parametrize("row", ["{}\t{}", "{} {}", "{},{}", '"{}"\t"{}"', "{}"])
def test_spaces_accents_and_capitals_in_paths(folder, row):
    names = ["take 1.wav", "été 2 .WAV", "日本.Wav"]
    for old, new in zip(NAMES, names, strict=True):
        (folder.audio / old).rename(folder.audio / new)
    folder.write("train.tsv", [folder.audio, *map(row.format, names, SAMPLES)])
    assert_clean(folder.load())


@pytest.mark.parametrize(("disk", "written"), [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")])
def test_accents_spelt_differently_on_disk(folder, disk, written):
    (folder.audio / "a.wav").rename(folder.audio / unicodedata.normalize(disk, "é.wav"))
    folder.manifest([unicodedata.normalize(written, "é.wav"), *NAMES[1:]])
    assert_clean(folder.load())


@pytest.mark.parametrize(
    ("root", "prefix"),
    [
        (["audio"], ""),
        (["./audio/"], ""),
        (["."], "audio\\"),
        ([""], "audio/"),
        ([], "audio/"),
        ([], "{audio}/"),
        (["/no/such/folder"], "{audio}/"),
        (["data/audio"], ""),  # from the working directory, as fairseq reads it
        (["~/data/audio"], ""),
    ],
)
def test_relative_or_missing_root(folder, monkeypatch, root, prefix):
    monkeypatch.chdir(folder.path.parent)
    monkeypatch.setenv("HOME", str(folder.path.parent))
    prefix = prefix.format(audio=folder.audio)
    rows = [f"{prefix}{name}\t{count}" for name, count in zip(NAMES, SAMPLES, strict=True)]
    folder.write("train.tsv", root + rows)
    split = folder.load()
    monkeypatch.chdir("/")
    assert_clean(split)
    assert split.where(0) == f"train.tsv:{len(root) + 1} ({prefix}a.wav)"


def test_a_wrong_root_is_one_error(folder):
    folder.audio.rename(folder.path / "moved")
    message = folder.refusal()
    assert_mentions(message, "train.tsv:1", "none of 3 clips", str(folder.audio / "a.wav"))
    assert "\n" not in message


@pytest.mark.parametrize("count", ["", "0", "-1", "1.25", "16,000", "1.6E+04", "nan", "9" * 30])
def test_missing_counts_come_from_the_header(folder, count):
    folder.manifest(counts=[SAMPLES[0], count, count])
    assert_clean(folder.load())


def test_stale_counts_lose_to_the_header(folder):
    folder.manifest(counts=[16000, 36000, 5])
    split = folder.load()
    assert_clean(split)
    assert_mentions(split.warnings[0], "2 clips", "train.tsv:3 (b.wav)", "train.tsv:4 (c.wav)")


def test_a_clip_that_grows_after_loading_is_never_cropped(folder):
    split = folder.load()
    (folder.audio / "b.wav").write_bytes((folder.audio / "c.wav").read_bytes())
    with pytest.raises(InputError, match=r"train.tsv:3 \(b.wav\): has 20,000 .* 12,000"):
        split.audio(1)


@pytest.mark.parametrize("line", ["{}", "{}\t7", "{} 7 #fairseq:overwrite", "\n{} 7"])
def test_dictionary_forms(folder, line):
    folder.edit("dict.ltr.txt", lambda t: "\n".join(line.format(s[0]) for s in t.splitlines()))
    assert_clean(folder.load())


@pytest.mark.parametrize(
    ("lines", "parts"),
    [
        (LINES[1:], ["has 2 lines", "train.tsv:4 (c.wav) has no labels"]),
        ([*LINES[1:], "", ""], ["has 2 lines"]),
        ([*LINES, "A |"], ["has 4 lines", "train.ltr:4 has no clip"]),
        ([LINES[0], "", *LINES[1:]], ["has 4 lines"]),
        ([], ["has 0 lines"]),
    ],
)
def test_labels_a_line_short_or_long(folder, lines, parts):
    folder.write("train.ltr", lines)
    assert_mentions(folder.refusal(), "train.tsv has 3 clips", "train.ltr", *parts)


def test_counts_are_compared_before_any_clip_is_left_out(folder):
    # Stock fairseq drops the short clip with line 1 of the labels, and the rest then "agree".
    soundfile.write(folder.audio / "a.wav", [0.1] * 10, 16000)
    folder.manifest(counts=[10, 12000, 20000])
    folder.write("train.ltr", LINES[1:])
    assert_mentions(folder.refusal(), "3 clips", "2 lines")


@pytest.mark.parametrize("labels", [LINES, [LINES[0], "", *LINES[1:]]])
def test_a_blank_line_inside_a_manifest(folder, labels):
    folder.edit("train.tsv", lambda text: text.replace("b.wav", "\nb.wav"))
    folder.write("train.ltr", labels)
    parts = "train.tsv:3: blank line", "has 3 clips", f"train.ltr has {len(labels)} lines"
    assert_mentions(folder.refusal(), *parts)


@pytest.mark.parametrize(
    ("name", "change", "parts"),
    [
        ("train.ltr", str.lower, ["train.ltr:1", "letter case", "Change the case"]),
        ("dict.ltr.txt", str.lower, ["train.ltr:1", "letter case"]),
        ("train.ltr", lambda t: t.replace(" ", ""), ["train.ltr:1", "not spaced", "H I | Y"]),
        ("train.ltr", lambda t: t.replace(" ", "").replace("|", " "), ["'HELLO' is not spaced"]),
        ("train.ltr", lambda t: "д а\n" * 3, ["lacks 100%", "'д'"]),
        ("train.ltr", lambda t: t.replace("F", "<s>"), ["train.ltr:2", "blank"]),
        ("train.ltr", lambda t: t.encode("cp1252"), ["train.ltr:2", "0xc9", "UTF-8"]),
        ("train.ltr", lambda t: t.replace("F", "\0"), ["train.ltr:2", "zero byte"]),
        ("train.tsv", lambda t: t.encode("utf-16-le"), ["train.tsv:1", "zero byte", "utf-16-le"]),
        ("dict.ltr.txt", lambda t: t + "A 1\n", ["txt:10", "'A'", "first on line 3", "Delete"]),
        ("dict.ltr.txt", lambda t: t + "E\u0301 1\n", ["txt:10", "first on line 6"]),
        ("dict.ltr.txt", lambda t: "<unk> 1\n" + t, ["txt:1", "<unk> is there twice"]),
        ("dict.ltr.txt", lambda t: "  40\n" + t, ["txt:1", "a space cannot be a symbol"]),
        ("dict.ltr.txt", lambda t: t + "HI H I |\n", ["txt:10", "not a symbol and its count"]),
        ("dict.ltr.txt", lambda t: "", ["no symbols"]),
        ("train.tsv", lambda t: t.replace("12000", "hello"), ["train.tsv:3", "not a path"]),
        ("train.tsv", lambda t: t.replace("12000", "12000\t7"), ["train.tsv:3", "not a path"]),
        ("train.tsv", lambda t: t.replace("b.wav", ""), ["train.tsv:3", "not a path"]),
        ("train.tsv", lambda t: "path\tsentence\n" + t, ["train.tsv:1", "w2v prepare"]),
        ("train.tsv", lambda t: t.split("\n")[0], ["no clips"]),
        ("train.tsv", lambda t: "", ["no clips"]),
    ],
)
def test_refused_with_place_and_cause(folder, name, change, parts):
    folder.edit(name, change)
    assert_mentions(folder.refusal(), *parts)


def test_a_few_unknown_symbols_are_counted_and_listed(folder):
    folder.write("train.ltr", [LINES[0], "C A F É ! ? | O L É |", "A | H A L L ! |"])
    split = folder.load()
    (warning,) = split.warnings
    assert_mentions(warning, "2 symbols", "'!' (2 times, first on line 2)", "'?' (1 time,")
    assert split.labels(1)[4:6].tolist() == [3, 3]
    assert split.symbols(1)[4:6] == ["!", "?"]
    assert split.repeats[1] == 1  # both became <unk>, so CTC needs a blank between them


def test_without_a_vocabulary_any_symbols_pass(folder):
    folder.write("train.wrd", ["hello hello", "café", "a hall"])
    split = load_split(folder.path, "train", "wrd", None)
    assert (split.symbols(2), split.repeats.tolist()) == (["a", "hall"], [1, 0, 0])


@pytest.mark.parametrize("row", [0, 2])
def test_an_empty_transcript_is_kept_with_a_warning(folder, row):
    folder.write("train.ltr", ["" if n == row else line for n, line in enumerate(LINES)])
    split = folder.load()
    assert (len(split), split.label_counts[row], split.labels(row).tolist()) == (3, 0, [])
    assert_mentions(split.warnings[0], "1 empty transcript", f"train.ltr:{row + 1}")


def test_words_parted_by_spaces_alone_are_noticed(folder):
    folder.write("train.ltr", ["H E L L O   " * 8] * 3)
    assert "no word breaks" in folder.load().warnings[0]


def test_absent_files_list_what_is_there(folder):
    folder.manifest(split="valid")
    (folder.path / "._train.tsv").write_bytes(b"\0")  # left by macOS
    assert find_splits(folder.path) == ["train", "valid"]
    assert_mentions(folder.refusal(split="dev_other"), "'dev_other'", "found: train, valid")
    with pytest.raises(InputError, match=r"train.phn: no such label file.*: ltr"):
        load_split(folder.path, "train", "phn", None)
    with pytest.raises(InputError, match=r"has dict\.ltr\.txt"):
        read_dictionary(folder.path / "dict.phn.txt")
    with pytest.raises(InputError, match="is a file"):
        load_split(folder.path / "train.tsv", "train", "ltr", None)


@pytest.mark.parametrize("name", FILES)
def test_limit_on_line_length(folder, name):
    folder.edit(name, lambda text: text + "A " * MAX_LINE_BYTES)
    assert re.search(rf"{name}:\d+: the line is over the limit", folder.refusal())


def test_limit_on_alphabet_size(folder):
    words = [f"w{number}" for number in range(MAX_SYMBOLS + 1)]
    folder.write("train.ltr", words)
    assert "100,000 different symbols" in folder.refusal()
    folder.write("dict.ltr.txt", words[1:])
    assert len(read_dictionary(folder.path / "dict.ltr.txt")) == MAX_SYMBOLS + 4
    folder.write("dict.ltr.txt", words)
    assert "txt:100001: over the limit" in folder.refusal()


def test_fingerprint_follows_the_content_and_not_the_place(folder, tmp_path):
    folder.edit("train.tsv", lambda text: text.replace(str(folder.audio), "audio"))
    seen = [folder.load().fingerprint]
    copy = shutil.copytree(folder.path, tmp_path / "copy")
    assert load_split(copy, "train", "ltr", None).fingerprint == seen[0]
    folder.edit("train.ltr", lambda text: text.replace("C A", "A C"))
    seen.append(folder.load().fingerprint)
    (folder.audio / "a.wav").rename(folder.audio / "z.wav")
    folder.manifest(["z.wav", *NAMES[1:]])
    seen.append(folder.load().fingerprint)
    shutil.copy(folder.audio / "b.wav", folder.audio / "c.wav")
    assert len({*seen, folder.load().fingerprint}) == 4


def test_a_large_file_may_be_touched_but_not_edited_while_in_use(folder, monkeypatch):
    monkeypatch.setattr(textfile, "RESIDENT_BYTES", 0)
    split = folder.load()
    os.utime(folder.path / "train.ltr", (1, 1))
    assert_clean(split)
    folder.write("train.ltr", LINES[::-1])
    with pytest.raises(InputError, match=r"train\.ltr changed while in use"):
        split.labels(0)


def test_a_small_file_may_be_edited_while_in_use(folder):
    split = folder.load()
    folder.write("train.ltr", LINES[::-1])
    assert_clean(split)


def test_stock_fairseq_reads_a_written_dictionary_alike(tmp_path):
    from fairseq.data import Dictionary

    path = tmp_path / "dict.ltr.txt"
    write_dictionary(path, {"b": 2, "7": 2, "<unk>": 5, "▁é": 9, "#": 1})
    symbols = read_dictionary(path).symbols
    assert symbols[4:] == ("▁é", "7", "b", "#")
    assert list(symbols) == Dictionary.load(str(path)).symbols
    with pytest.raises(InputError, match="holds a space"):
        write_dictionary(path, {"a b": 1})
