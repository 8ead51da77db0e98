"""Audio files, each with its transcript beside it in `name.txt` or `name.wav.txt`."""

from __future__ import annotations

import os
import unicodedata

from w2v_plugin.audio.locate import is_audio
from w2v_plugin.prepare.clips import Clip
from w2v_plugin.prepare.layouts.layout import Layout
from w2v_plugin.prepare.layouts.transcript_file import read_transcript
from w2v_plugin.prepare.matching import LOSSLESS
from w2v_plugin.prepare.source import Source
from w2v_plugin.prepare.tree import Folder, fits, suffix_of


def read_pairs(source: Source, folder: Folder) -> list[Clip] | None:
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


def audio_by_stem(source: Source, folder: Folder) -> dict[str, str]:
    """Of a recording's copies in several formats, takes a lossless one if possible."""
    groups: dict[str, list[str]] = {}
    pattern = source.options.audio_files
    for name in folder.files:
        if is_audio(name) and (pattern is None or fits(folder.path / name, pattern)):
            groups.setdefault(_stem(name), []).append(name)
    for copies in groups.values():
        copies.sort(key=lambda name: suffix_of(name) not in LOSSLESS)
        for name in copies[1:]:
            source.findings.left_out["a copy in another format"].append(str(folder.path / name))
    return {stem: copies[0] for stem, copies in groups.items()}


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0])


LAYOUT = Layout(
    "pairs",
    "audio files with .txt files",
    read_pairs,
    "folder",
    ("audio_files", "text_files", "time_unit"),
)
