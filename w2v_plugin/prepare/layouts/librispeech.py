"""LibriSpeech: each chapter's folder has its audio and a `.trans.txt`."""

from __future__ import annotations

import os

from w2v_plugin.prepare import Clip
from w2v_plugin.prepare.audio_index import Folder
from w2v_plugin.prepare.layouts.kaldi import read_entries
from w2v_plugin.prepare.layouts.pairs import audio_by_stem
from w2v_plugin.prepare.source import CorpusSource


def read_chapter(source: CorpusSource, folder: Folder) -> list[Clip] | None:
    listings = [name for name in folder.files if name.endswith(".trans.txt")]
    if source.is_file or not listings:
        return None
    audio, home = audio_by_stem(source, folder), os.path.abspath(folder.path)
    clips = []
    for name in listings:
        # Ids are SPEAKER-CHAPTER-NUMBER, and in Zeroth's copy of the layout have underscores.
        for key, (where, text) in read_entries(source, folder.path / name).items():
            file = audio.pop(key, f"{key.replace('/', '_')}.flac")
            speaker = key.split("-" if "-" in key else "_")[0]
            clips.append(Clip(os.path.join(home, file), text, where, speaker))
    for name in audio.values():
        source.findings.left_out["no transcript"].append(str(folder.path / name))
    return clips
