"""Reads the layouts in which the transcripts lie in the same folder as their audio."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from pathlib import Path

from w2v_plugin.audio.locate import is_audio
from w2v_plugin.prepare.clips import Clip, Findings
from w2v_plugin.prepare.encodings import read_source_text
from w2v_plugin.prepare.kaldi import read_entries

CHAPTER_SUFFIX = ".trans.txt"


def read_chapter(files: list[Path], encoding: str | None, findings: Findings) -> list[Clip]:
    """One folder of a LibriSpeech tree. Ids are SPEAKER-CHAPTER-NUMBER."""
    audio = {key: _choose(paths, findings) for key, paths in _audio_by_stem(files).items()}
    clips = []
    for listing in (file for file in files if file.name.endswith(CHAPTER_SUFFIX)):
        for key, (where, text) in read_entries(listing, encoding, findings).items():
            path = audio.pop(key, listing.with_name(f"{key.replace('/', '_')}.flac"))
            clips.append(Clip(os.path.abspath(path), text, where, speaker=key.split("-")[0]))
    for path in audio.values():
        findings.left_out["no transcript"].append(str(path))
    return clips


def read_pairs(files: list[Path], encoding: str | None, findings: Findings) -> list[Clip]:
    """Audio files, each with its transcript in `name.txt` or `name.wav.txt`."""
    texts = {_stem(file): file for file in files if file.suffix.lower() == ".txt"}
    clips = []
    for stem, paths in _audio_by_stem(files).items():
        path = _choose(paths, findings)
        transcript = texts.pop(_composed(path.name), None) or texts.pop(stem, None)
        if transcript is None:
            findings.left_out["no transcript"].append(str(path))
        else:
            text = read_source_text(transcript, encoding, findings)
            clips.append(Clip(os.path.abspath(path), text, str(transcript)))
    if clips:
        for transcript in texts.values():
            findings.left_out["a .txt file with no audio beside it"].append(str(transcript))
    return clips


def _audio_by_stem(files: list[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        if is_audio(file.name):
            groups[_stem(file)].append(file)
    return groups


def _choose(copies: list[Path], findings: Findings) -> Path:
    """One of a recording's copies in several formats, a lossless one if possible."""
    best, *others = sorted(copies, key=lambda path: path.suffix.lower() not in (".flac", ".wav"))
    for path in others:
        findings.left_out["a copy in another format"].append(str(path))
    return best


def _stem(path: Path) -> str:
    return _composed(path.stem)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
