"""A text file for each recording, in a parallel tree or in several versions."""

from __future__ import annotations

from pathlib import Path

from w2v_plugin.prepare.clips import Clip
from w2v_plugin.prepare.layouts.by_name import list_unused_audio, match_files, one_version
from w2v_plugin.prepare.layouts.layout import SEARCH_OPTIONS, Layout
from w2v_plugin.prepare.layouts.transcript_file import read_transcript
from w2v_plugin.prepare.locate import adopt
from w2v_plugin.prepare.matching import Recording
from w2v_plugin.prepare.source import TRANSCRIPT_SUFFIXES, Source
from w2v_plugin.prepare.tree import Folder


def read_transcripts(source: Source, top: Folder) -> list[Clip] | None:
    files = match_files(source, TRANSCRIPT_SUFFIXES)
    versions: dict[Recording, list[Path]] = {}
    for path, _, recording in files:
        if recording:
            versions.setdefault(recording, []).append(path)
    strays = [str(path) for path, _, recording in files if not recording]
    # A file of all the texts may be named like one recording by chance.
    is_chance = 2 * len(versions) < len(source.audio.recordings) and (
        len(versions) < 2 or len(strays) > len(versions)
    )
    if not versions or (is_chance and not source.is_file and not source.options.layout):
        return None

    splits = {path: split for path, split, _ in files}
    clips = []
    for recording, paths in versions.items():
        path = one_version(source, paths, recording)
        for clip in read_transcript(source, path, recording.path):
            clip.split = splits[path]
            adopt(source, clip, recording)
            clips.append(clip)
    if strays:
        source.findings.left_out["a text file with no audio"] += strays
    list_unused_audio(source, (recording.path for recording in versions))
    return clips


LAYOUT = Layout(
    "transcripts",
    "a transcript for each recording",
    read_transcripts,
    "source",
    (*SEARCH_OPTIONS, "time_unit"),
)
