"""A text file for each recording, in a parallel tree or in several versions."""

from __future__ import annotations

import os
import re
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, grouped
from w2v_plugin.prepare.audio_index import Folder
from w2v_plugin.prepare.layouts.pairs import read_transcript
from w2v_plugin.prepare.source import CorpusSource

_PHONE = re.compile(r"[\d.]+\s+[\d.]+\s+\S+")


def read_transcripts(source: CorpusSource, top: Folder) -> list[Clip] | None:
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
    if path.suffix != ".trn" or not (text := source.text(path).strip()).endswith(".trn"):
        return None
    target = path.parent / text
    return target if os.path.isfile(target) else None
