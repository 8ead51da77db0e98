"""The chunked readers against plain Python, and against damage at random."""

import itertools
import tempfile
import unicodedata
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.folders import Folder
from w2v_plugin.corpus.folder_check import check_folder
from w2v_plugin.corpus.split import Clips, load_split
from w2v_plugin.errors import InputError
from w2v_plugin.text import files as textfile
from w2v_plugin.text import labels as symbol_codes
from w2v_plugin.text.labels import Labels
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)

ALPHABETS = [
    ["A", "B", "|", "'"],
    ["ı", "İ", "é", "ж", "中", "ि", "한", "𠀀", "|"],
    ["AA1", "AA", "A", "t͡ʃ", "sil", "<unk>"],
    ["▁the", "▁", "ing", "é", "▁été", "x@@", "\x01"],
    # Alike up to the 8 and 16 bytes that the table of symbols compares.
    ["a" * size + last for size in (7, 8, 15, 16) for last in ("", "b")],
]
savings = st.fixed_dictionaries(
    {
        "newline": st.sampled_from(["\n", "\r\n", " \n"]),
        "encoding": st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"]),
        "chunk": st.sampled_from([16, 50, 1 << 18]),
        "resident": st.sampled_from([0, 1 << 20]),
    }
)


@contextmanager
def saved(files, newline, encoding, chunk, resident):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(textfile, CHUNK_BYTES=chunk, RESIDENT_BYTES=resident),
    ):
        for name, lines in files.items():
            text = "".join(line + newline for line in lines)
            Path(folder, name).write_bytes(text.encode(encoding))
        yield Path(folder)


@seeded
@given(st.data(), st.sampled_from(ALPHABETS), savings)
def test_labels_agree_with_splitting_each_line(data, alphabet, saving):
    line = st.lists(st.sampled_from(alphabet), max_size=12)
    rows = data.draw(st.lists(line, min_size=1, max_size=12))
    space = data.draw(st.sampled_from([" ", " ", "  ", "\t", "\xa0", " \u3000 ", "\u2028", "\x0c"]))
    form = data.draw(st.sampled_from(["NFC", "NFD"]))
    known = (*FAIRSEQ_SPECIALS, *alphabet[:2])
    lines = [unicodedata.normalize(form, space.join(row)) for row in rows]
    with saved({"plain": map(" ".join, rows)}, "\n", "utf-8", 1 << 18, 1 << 20) as folder:
        checksum = Labels(folder / "plain", None).checksum
    bits = data.draw(st.sampled_from([1, 18]))  # in a table of two slots, symbols collide
    with (
        saved({"labels": lines}, **saving) as folder,
        mock.patch.object(symbol_codes, "_TABLE_BITS", bits),
    ):
        labels = Labels(folder / "labels", Vocabulary(known))
        for number, row in enumerate(rows):
            ids = [known.index(symbol) if symbol in known else 3 for symbol in row]
            assert (labels.symbols(number), labels.ids(number).tolist()) == (row, ids)
            assert labels.counts[number] == len(row)
            assert labels.repeats[number] == sum(a == b for a, b in itertools.pairwise(ids))
    assert (len(labels.counts), labels.checksum) == (len(rows), checksum)
    assert labels.frequencies == Counter(itertools.chain(*rows))
    for symbol, first in labels.first_lines.items():
        assert first == 1 + [symbol in row for row in rows].index(True)


names = st.text("ab1 é中/.,'", min_size=1, max_size=9).map(lambda stem: f"x{stem}.wav")
clips = st.tuples(names, st.integers(1, 10**8), st.sampled_from(["\t", "\t", "\t", " ", " \t "]))


@seeded
@given(st.lists(clips, min_size=1, max_size=12), st.booleans(), savings)
def test_every_manifest_row_keeps_its_path_count_line_and_text(rows, has_root, saving):
    lines = ["/audio"] * has_root + [f"{name}{gap}{count}" for name, count, gap in rows]
    files = {"t.tsv": lines, "t.ltr": [str(number) for number in range(len(rows))]}
    no_audio = mock.patch(
        "w2v_plugin.corpus.split.measure_clips", lambda x, rate, _: Clips(x, x.counts, rate)
    )
    with saved(files, **saving) as folder, no_audio:
        split = load_split(folder, "t", "ltr", None)
        assert split.samples.tolist() == [count for _, count, _ in rows]
        for number, (name, _, _) in enumerate(rows):
            assert split.location(number) == f"{'/audio' if has_root else folder}/{name}"
            assert split.where(number) == f"t.tsv:{number + 1 + has_root} ({name})"
            assert split.symbols(number) == [str(number)]


scraps = st.binary(max_size=4) | st.text('\n\r\t "\\~/:.-0²٣é\ufeff\x85', max_size=4).map(
    str.encode
)


@seeded
@given(
    st.sampled_from(["train.tsv", "train.ltr", "dict.ltr.txt"]),
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 8), scraps), min_size=1, max_size=3),
)
def test_damaged_text_is_read_or_refused_and_check_agrees(name, edits):
    with tempfile.TemporaryDirectory() as place:
        folder = Folder(Path(place))
        folder.edit("train.tsv", lambda text: text.replace(str(folder.audio), "audio"))
        content = (folder.path / name).read_bytes()
        for start, length, scrap in edits:
            content = content[:start] + scrap + content[start + length :]
        (folder.path / name).write_bytes(content)
        errors = check_folder(folder.path, None, None, decode=False).report.errors
        try:
            split = folder.load()
        except InputError:
            assert errors
            return
        assert not errors
        for row in range(len(split)):
            assert len(split.labels(row)) == split.label_counts[row]
            assert len(split.audio(row)) == split.samples[row]
