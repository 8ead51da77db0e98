"""A text file for each recording.

`read_pairs` takes `name.txt` or `name.wav.txt` from beside the audio. `read_transcripts` searches
further: in a parallel tree, and among several versions of a text.

A transcript may give times before its words, as Audacity's labels and TIMIT's files do.
"""

from __future__ import annotations

import os
import re
import unicodedata
from pathlib import Path

from w2v_plugin.audio.files import is_audio
from w2v_plugin.audio.reading import read_header
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, TimeFormat, grouped
from w2v_plugin.prepare.audio_index import Folder, fits, is_lossy
from w2v_plugin.prepare.segments import is_time, parse_span
from w2v_plugin.prepare.source import CorpusSource, OtherLayout

# Audacity's labels, TIMIT's sample numbers, and `[0:01.0 --> 0:02.5] words`.
_TIMED = re.compile(
    r"\s*\[?(\d[\d:.,]*)(?:\s*(?:-->|-)\s*|,?\s+|,(?=\d+\.\d+\]))(\d[\d:.,]*)\]?(?:\s+(.*))?"
)
# Audacity puts a label's frequencies on a line of their own.
_FREQUENCIES = "\\\t"
# Over a minute of speech. Subtitles cut such a recording, and a plain transcript cannot.
_LONG_TEXT = 1000
# THCHS-30 follows the words with a line of pinyin and one of phones.
_PINYIN = re.compile(r".+\n([a-z]+\d )+[a-z]+\d *\n")
_SHORTEST_SAMPLES = 2000
_PHONE = re.compile(r"[\d.]+\s+[\d.]+\s+\S+")
_TIMIT_SPEAKER = re.compile(r"[FM][A-Z]{2,3}\d", re.IGNORECASE)


def read_pairs(source: CorpusSource, folder: Folder) -> list[Clip] | None:
    """Returns the clips of one folder whose recordings have their texts beside them."""
    if source.is_file:
        return None
    texts = {_stem(path.name): path for path in source.files(folder, (".txt",))}
    home, left_out = os.path.abspath(folder.path), source.findings.left_out
    clips = []
    for stem, name in audio_by_stem(source, folder).items():
        path = texts.pop(_stem(f"{name}."), None) or texts.pop(stem, None)
        if path is None:
            left_out["no transcript"].append(str(folder.path / name))
        else:
            clips += read_transcript(source, path, os.path.join(home, name))
    if clips:
        for path in texts.values():
            left_out["a .txt file with no audio beside it"].append(str(path))
    return clips or None


def read_transcripts(source: CorpusSource, top: Folder) -> list[Clip] | None:
    """Returns the clips of the text files, anywhere in the source, named after recordings."""
    splits = source.all_files((".txt", ".lab", ".trn"))
    files = source.match_files(splits)
    if not (source.options.text_files or source.options.layout):
        files = {path: files[path] for path in files if not _is_alignment(source, path)}
    # THCHS-30 keeps every clip in `data`, and in each split's folder a file that points there.
    targets = {path: target for path in files if (target := _target(source, path))}
    if pointed_to := {target.resolve() for target in targets.values()}:
        files = {path: files[path] for path in files if path.resolve() not in pointed_to}
    versions = grouped((recording, path) for path, recording in files.items() if recording)
    strays = [str(path) for path, recording in files.items() if not recording]
    # A file of all the texts may be named like one recording by chance.
    is_chance = 2 * (len(versions) + len(targets)) < len(source.audio.recordings) and (
        len(versions) < 2 or len(strays) > len(versions)
    )
    if not versions and (alike := [path for path in files if source.audio.knows(path.stem)]):
        source.passed_over.append(
            InputError(
                f"{alike[0]}: the recordings of this name lie in folders of other names. "
                "Give the texts' folders the names of the recordings'."
            )
        )
    if not versions or (is_chance and not source.is_file and not source.options.layout):
        return None

    clips = []
    for recording, paths in versions.items():
        path = source.one_version(paths, recording)
        for clip in read_transcript(source, targets.get(path, path), recording.path):
            clip.split = splits[path]
            source.adopt(clip, recording)
            clips.append(clip)
    if strays:
        source.findings.left_out["a text file with no audio"] += strays
    originals = (os.path.abspath(target.with_suffix("")) for target in targets.values())
    source.list_unused_audio([*(recording.path for recording in versions), *originals])
    return clips


def _is_alignment(source: CorpusSource, path: Path) -> bool:
    """Returns whether this is a `.lab` file of phones' times, as corpora for synthesis have."""
    if path.suffix.lower() != ".lab":
        return False
    lines = source.text(path, may_be_unrelated=True).splitlines()
    return 2 * sum(bool(_PHONE.fullmatch(line.strip())) for line in lines) > max(len(lines), 2)


def _target(source: CorpusSource, path: Path) -> Path | None:
    """Returns the file that a `.trn` file points to, if it holds a path in place of a text."""
    if path.suffix != ".trn" or not (text := source.text(path).strip()).endswith(".trn"):
        return None
    target = path.parent / text
    return target if os.path.isfile(target) else None


def audio_by_stem(source: CorpusSource, folder: Folder) -> dict[str, str]:
    """Returns the folder's recordings by stem, each in a lossless format if there is a choice."""
    pattern, names = source.options.audio_files, filter(is_audio, folder.files)
    allowed = (name for name in names if pattern is None or fits(folder.path / name, pattern))
    groups = grouped((_stem(name), name) for name in allowed)
    for copies in groups.values():
        copies.sort(key=is_lossy)
        for name in copies[1:]:
            source.findings.left_out["a copy in another format"].append(str(folder.path / name))
    return {stem: copies[0] for stem, copies in groups.items()}


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0])


def read_transcript(source: CorpusSource, path: Path, audio: str) -> list[Clip]:
    """Returns the clips of one recording's text file: one, or one for each timed line."""
    text = source.text(path)
    if len(text) > _LONG_TEXT and not source.options.layout and source.is_annotated:
        raise OtherLayout
    if _TIMED.match(text) and (timed := _read_timed(source, path, audio, text)) is not None:
        return timed
    if "\t" in text and not source.options.layout and has_time_cells(text.splitlines()):
        raise OtherLayout
    if path.suffix == ".trn" and _PINYIN.match(text):
        text = text.partition("\n")[0]
    return [Clip(audio, text, str(path))]


def has_time_cells(lines: list[str]) -> bool:
    """Returns whether this is a table of times, as ELAN exports with the ending `.txt`."""
    rows = [line.split("\t") for line in lines if line.strip()]
    return 0 < len(rows) <= 2 * sum(sum(map(is_time, cells)) > 1 for cells in rows)


def _read_timed(source: CorpusSource, path: Path, audio: str, text: str) -> list[Clip] | None:
    lines = {
        number: _TIMED.fullmatch(line.rstrip())
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.startswith(_FREQUENCIES)
    }
    timed = {n: m for n, m in lines.items() if m and is_time(m[1]) and is_time(m[2])}
    if len(timed) <= len(lines) / 2:
        return None
    unit = source.options.time_unit
    cells = [cell for match in timed.values() for cell in match.group(1, 2)]
    is_whole = all(map(str.isdecimal, cells))
    if unit is None:
        if is_whole and len(lines) == 1:
            return _read_sample_numbers(path, audio, *timed.values())
        # Spoken numbers can start a line too, but not with tabs, arrows or microseconds.
        has_form = re.search(r"\t|-->|\d[.,]\d{6}|\]", text) or (len(lines) > 1 and not is_whole)
        if not has_form and not (is_whole and max(map(int, cells)) > _SHORTEST_SAMPLES):
            return None
    timing = TimeFormat(str(path), unit or ("" if is_whole else "s"))
    clips = []
    for number in lines:
        where = f"{path}:{number}"
        try:
            if number not in timed:
                raise InputError("the line lacks the start and end that the others have. Add them.")
            start, end, words = timed[number].groups("")
            # Cells between the times and the words start with the speaker.
            *cells, words = words.split("\t")
            span = parse_span(start, end) if words.strip() else None
            clips.append(Clip(audio, words, where, "".join(cells[:1]), span=span, timing=timing))
        except InputError as error:
            source.findings.errors.append(f"{where}: {error}")
    return clips


def _read_sample_numbers(path: Path, audio: str, line: re.Match[str]) -> list[Clip] | None:
    """Reads `0 46797 She had your dark suit`. The recording's length tells it from speech."""
    start, end = int(line[1]), int(line[2])
    if end - start < _SHORTEST_SAMPLES:
        return None
    try:
        samples = read_header(audio).samples
    except InputError:
        return None  # named with the other broken clips
    if not 0.5 * samples < end < 1.1 * samples:
        return None
    folder = os.path.basename(os.path.dirname(audio))
    clip = Clip(audio, line[3] or "", str(path), folder if _TIMIT_SPEAKER.fullmatch(folder) else "")
    if end - start < 0.9 * samples:
        clip.span, clip.timing = (start, min(end, samples)), TimeFormat(str(path), "samples")
    return [clip]
