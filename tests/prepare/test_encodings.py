"""Every layout reads UTF-8, what a byte order mark says, or --encoding, and refuses the rest."""

import re
import shlex

import pytest

from tests.data.folders import Folder, assert_clean
from tests.prepare.sources import read_clips, write_audio, write_text
from tests.prepare.test_parquet import write_parquet
from w2v_plugin.cli.main import main
from w2v_plugin.corpus.split import load_split
from w2v_plugin.text.labels import read_dictionary

WHOLE = ("--valid-share", 0)
# Layout -> the file that holds the text, its content, and the text's line.
FILES = {
    "table": ("list.csv", "path,text\r\nä1.wav,{}\r\n", 2),
    "pairs": ("ä1.txt", "\r{}", 2),
    "transcripts": ("texts/ä1.lab", "{}\n", 1),
    "listing": ("prompts", "ä1 {}\n", 1),
    "annotations": ("ä1.srt", "1\n00:00:00,000 --> 00:00:01,000\n{}\n", 3),
}


def write_source(folder, layout, text, encoding):
    name, content, line = FILES[layout]
    write_audio(folder / "ä1.wav")
    path = write_text(folder / name, [])
    path.write_bytes(content.format(text).encode(encoding))
    return f"{path}:{line}: "


@pytest.mark.parametrize("layout", FILES)
def test_a_code_page_is_refused_until_it_is_named(layout, tmp_path, out, prepare, refusal):
    place = write_source(tmp_path / "in", layout, "ću", "cp1250")
    message = refusal(tmp_path / "in", "--skip-bad", *WHOLE)
    assert place in message and "--encoding" in message
    prepare(tmp_path / "in", "--encoding", "cp1250", *WHOLE)
    assert read_clips(out, "train") == [(16000, "ću")]


@pytest.mark.parametrize("layout", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_mark_counts_before_the_option(layout, encoding, tmp_path, out, prepare):
    write_source(tmp_path / "in", layout, "ću", encoding)
    prepare(tmp_path / "in", "--encoding", "cp1251", *WHOLE)
    assert read_clips(out, "train") == [(16000, "ću")]


@pytest.mark.parametrize("content", ["да", "yes\n", "добрый день\r\n"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_must_be_named(content, encoding, tmp_path, out, prepare, refusal):
    path = write_audio(tmp_path / "in" / "a.wav").with_suffix(".txt")
    path.write_bytes(content.encode(encoding))
    message = refusal(path.parent, *WHOLE)
    assert f"{path}:1: " in message and "utf-16-le" in message
    prepare(path.parent, "--encoding", encoding, *WHOLE)
    assert read_clips(out, "train") == [(16000, content.strip())]


def test_a_file_that_does_not_fit_its_mark_or_the_option(tmp_path, refusal):
    content = "path,text\na.wav,déjà été\n".encode() + b"b.wav,caf\xe9\n"
    (table := tmp_path / "t.csv").write_bytes(content)
    assert "t.csv:2: byte 0xc3 is not ascii" in refusal(table, "--encoding", "ascii")
    table.write_bytes(b"\xef\xbb\xbf" + content)
    message = refusal(table, "--encoding", "cp1252")
    assert "t.csv:3: byte 0xe9 is not UTF-8" in message and "--encoding" not in message


@pytest.mark.parametrize("command", ["prepare a b", "lm a b.arpa", "align m a t", "evaluate m d"])
@pytest.mark.parametrize("name", ["base64", "klingon"])
def test_the_name_is_checked_first(command, name, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--encoding", name])
    assert f"{name!r} is not a text encoding" in capsys.readouterr().err


@pytest.fixture
def recordings(tmp_path):
    for n in range(3):
        write_audio(tmp_path / "in" / "wav" / f"u{n}.wav", 16000 + n)
    return tmp_path / "in"


def test_one_undecoded_listing_of_several_is_not_passed_over(recordings, out, prepare, refusal):
    write_text(recordings / "first.txt", ["u0 so we", "u1 all done"])
    (recordings / "second.txt").write_text("u2 un café\n", "cp1252")
    assert "second.txt:1: " in refusal(recordings, *WHOLE)
    prepare(recordings, "--text-files", "first.txt", *WHOLE)
    assert read_clips(out, "train") == [(16000, "so we"), (16001, "all done")]


def test_other_files_do_not_stop_a_listing_that_is_whole(recordings, out, prepare, refusal):
    write_text(recordings / "all.txt", [f"u{n} un café" for n in range(3)])
    (recordings / "notes.txt").write_text("© 1996\n", "cp1252")
    (recordings / "player").write_bytes(b"\x7fELF\0\0\0")
    assert f"Not used: {recordings}/notes.txt:1: " in prepare(recordings, *WHOLE)
    assert read_clips(out, "train") == [(16000 + n, "un café") for n in range(3)]
    (recordings / "notes.txt").rename(recordings / "normalized.txt")
    assert "normalized.txt:1: " in refusal(recordings, "--overwrite", *WHOLE)


def test_samples_do_not_hide_a_corpus_that_is_refused(recordings, out, prepare, refusal):
    write_text(recordings / "wav" / "u0.txt", ["a sample"])
    (recordings / "all.txt").write_text("u0 a sample\nu1 un café\nu2 all done\n", "cp1252")
    message = refusal(recordings, *WHOLE)
    assert "all.txt:2: " in message and "--layout pairs fits too" in message
    for language in ("de", "fr"):
        write_parquet(recordings / language / "train.parquet")
    assert "several sets of Parquet files" in refusal(recordings, *WHOLE)
    prepare(recordings, "--layout", "pairs", *WHOLE)
    assert read_clips(out, "train") == [(16000, "a sample")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_the_advice_for_a_data_folder_works(encoding, tmp_path, out):
    folder = Folder(tmp_path / "my données")
    for name in ("train.tsv", "train.ltr", "dict.ltr.txt"):
        folder.edit(name, lambda text: text.encode(encoding))
    message = folder.refusal()
    assert "dict.ltr.txt:" in message and "--encoding" in message
    advice = shlex.split(re.search(r"`w2v (.*?)`", message)[1].replace("NEW", str(out)))
    assert main([*advice, "--encoding", encoding, "--valid-share", "0"]) == 0
    write_text(out / "dict.ltr.txt", (folder.path / "dict.ltr.txt").read_text(encoding).split("\n"))
    assert_clean(load_split(out, "train", "ltr", read_dictionary(out / "dict.ltr.txt")))


def test_a_data_folder_in_utf16_is_a_source(tmp_path, out, prepare):
    folder = Folder(tmp_path / "data")
    for name in ("train.tsv", "train.ltr"):
        folder.edit(name, lambda text: text.encode("utf-16"))
    prepare(folder.path, *WHOLE)
    assert read_clips(out, "train") == [(12000, "café olé"), (16000, "hello"), (20000, "a hall")]


@pytest.mark.parametrize("layout", FILES)
def test_an_unrelated_table_stops_only_a_source_that_lacks_texts(
    layout, tmp_path, out, prepare, refusal
):
    write_source(folder := tmp_path / "in", layout, "ću", "utf-8")
    (folder / "speakers.csv").write_text("name,mail\nJosé,j@example.edu.au\n", "cp1252")
    assert prepare(folder, *WHOLE).count(f"Not used: {folder}/speakers.csv:2: ") == 1
    assert read_clips(out, "train") == [(16000, "ću")]
    write_audio(folder / "b2.wav")
    assert "speakers.csv:2: " in refusal(folder, "--overwrite", *WHOLE)


@pytest.mark.parametrize("audio", ["a.wav", "a", "../elsewhere/b.flac"])
def test_a_table_that_names_audio_is_never_passed_over(tmp_path, refusal, audio):
    write_audio((folder := tmp_path / "in") / "a.wav")
    (folder / "old.csv").write_text("path,text\na.wav,coffee\n")
    (folder / "corrected.csv").write_text(f"path,text\n{audio},café\n", "cp1252")
    assert "corrected.csv:2: " in refusal(folder, *WHOLE)


@pytest.mark.parametrize(
    ("name", "entry", "encoding"),
    [
        ("corrected.csv", "{}.wav,un café", "utf-16-le"),
        ("corrected.csv", '{}.wav,"un café\net un\nthé"', "cp1252"),
        ("corrected.csv", "/home/me@work/{}.wav,un café", "cp1252"),
        ("corrected.csv", ".\\{},un café", "cp1252"),
        ("corrected.json", '{{\n "audio": "{}.wav",\n "text": "un café"\n}}', "cp1252"),
        ("corrected.data", '( {} "un café" )', "cp1252"),
    ],
)
def test_nor_is_a_list_in_another_form(tmp_path, prepare, refusal, name, entry, encoding):
    folder, ids = tmp_path / "in", ["x1", "x2", "x3"]
    for one in ids:
        write_audio(folder / f"{one}.wav")
    (folder / "old.txt").write_text("".join(f"{one} some coffee\n" for one in ids))
    (folder / "notes.txt").write_text("Recorded by José; converted to .wav\n", "cp1252")
    assert f"Not used: {folder}/notes.txt:1: " in prepare(folder, *WHOLE)
    (folder / name).write_text("\n".join(map(entry.format, ids)), encoding)
    assert f"{name}:" in refusal(folder, "--overwrite", *WHOLE)


def test_nor_is_a_list_of_ids(tmp_path, refusal):
    write_audio((folder := tmp_path / "in") / "rec.01.wav")
    (folder / "old.txt").write_text("rec.01 some coffee\n")
    (folder / "corrected.txt").write_text("rec.01 un café\n", "cp1252")
    assert "corrected.txt:1: " in refusal(folder, *WHOLE)


def test_the_advice_for_one_file_of_several_is_to_save_it_again(recordings, refusal):
    for n, encoding in enumerate(["utf-8", "utf-8", "cp1252"]):
        (recordings / "wav" / f"u{n}.txt").write_text("café", encoding)
    message = refusal(recordings)
    assert "u2.txt:1: " in message
    assert "Save this file as UTF-8. --encoding applies to ALL the files" in message
