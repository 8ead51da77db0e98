"""A user's TextGrid or ELAN file with the sound of its tiers, which is found as in `prepare`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from w2v_plugin.audio.reading import read_header, stream_audio
from w2v_plugin.decode.drafts import TierEdit, new_utterance_tier
from w2v_plugin.decode.elan_writer import edited_elan
from w2v_plugin.decode.textgrid_writer import edited_textgrid
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.elan import ElanFile
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.segments import apply_channel_options, measure
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.textgrid import TextGridFile, refuse_binary
from w2v_plugin.prepare.tiers import check_options, find_files, no_recording, track_of
from w2v_plugin.prepare.verbatim import Verbatim

# From a file, its tiers and the patterns of --tier.
TierChooser = Callable[[Path, Sequence[Tier], Sequence[str]], list[Tier]]


class Track(NamedTuple):
    """The sound of a tier. The annotations' clock starts `origin` seconds into the recording."""

    recording: str
    channel: int | None  # None for the mix
    origin: float
    end: float  # of the recording, on the annotations' clock

    def start_of(self, cue: Cue) -> float:
        """Returns where the cue's sound starts. A TextGrid may start before its recording."""
        return max(cue.start, -self.origin)

    def excerpts(self, cues: Sequence[Cue], rate: int) -> Iterator[np.ndarray]:
        """Yields the samples of each cue, which are in order of their starts, in one pass."""
        held: deque[np.ndarray] = deque()
        first = last = 0  # the samples that the blocks in `held` span
        with closing(stream_audio(self.recording, rate, channel=self.channel)) as blocks:
            for cue in cues:
                start, stop = (
                    round((x + self.origin) * rate) for x in (self.start_of(cue), cue.end)
                )
                while True:
                    while held and first + len(held[0]) <= start:
                        first += len(held.popleft())
                    if last >= stop or (block := next(blocks, None)) is None:
                        break
                    held.append(block)
                    last += len(block)
                samples = np.concatenate([np.zeros(0, np.float32), *held])
                yield samples[max(start - first, 0) : max(stop - first, 0)].copy()


@dataclass
class AnnotatedFile:
    path: Path
    source: Verbatim
    parsed: ElanFile | TextGridFile
    recordings: list[str]  # all that belong to it
    tracks: dict[Tier, Track]  # of the tiers that were chosen

    def edited(self, edits: Sequence[TierEdit], folder: Path) -> bytes:
        """Returns a copy with the edits, which is to lie in `folder`."""
        if isinstance(self.parsed, ElanFile):
            return edited_elan(self.parsed, edits, self.recordings, folder)
        return edited_textgrid(self.source, self.parsed, edits)


def open_annotated(
    source: CorpusSource, paths: Sequence[Path], choose: TierChooser
) -> tuple[list[AnnotatedFile], list[InputError], set[str]]:
    """Returns the files that can be used, why the others cannot, and the recordings of both."""
    options, errors = source.options, []
    files: dict[Path, AnnotatedFile] = {}
    for path in paths:
        try:
            files[path] = read_annotated(path, options.encoding)
        except InputError as error:
            errors.append(error)
    tiers_seen = [tier for file in files.values() for tier in file.parsed.tiers]
    sounds: dict[Path, dict[Tier, tuple[Clip, float]]] = {}
    for path, found in find_files(source, dict.fromkeys(files, "")).items():
        file, tiers = files[path], files[path].parsed.tiers
        file.recordings = [x.recording.path for x in found.media if x.recording]
        file.recordings += [x for medium in found.media for x in medium.paths]
        try:
            if not file.recordings:
                raise InputError(no_recording(source, found))
            clips = {}
            for tier in choose(path, tiers, options.tier) if tiers else [new_utterance_tier()]:
                medium, channel = track_of(found, tier, tiers, options)
                if not medium.recording:
                    raise InputError(no_recording(source, found._replace(media=[medium])))
                clip = Clip(medium.recording.path, "speech", str(path), tier.speaker())
                clip.named_channel = channel
                clips[tier] = clip, medium.origin
            sounds[path] = clips
        except InputError as error:
            errors.append(error)
    if sounds:
        check_options(source, tiers_seen)
        apply_channel_options([x for one in sounds.values() for x, _ in one.values()], options)
    usable = []
    for path, clips in sounds.items():
        try:
            files[path].tracks = _tracks(clips)
            usable.append(files[path])
        except InputError as error:
            errors.append(error)
    return usable, errors, {recording for file in files.values() for recording in file.recordings}


def read_annotated(path: Path, encoding: str | None) -> AnnotatedFile:
    """Reads a file, without looking for its sound."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if path.suffix.lower() == ".eaf":
        elan = ElanFile(content, path)
        return AnnotatedFile(path, elan.source, elan, [], {})
    refuse_binary(content, path)
    source = Verbatim(content, path, encoding)
    return AnnotatedFile(path, source, TextGridFile(source.text, path), [], {})


def _tracks(clips: dict[Tier, tuple[Clip, float]]) -> dict[Tier, Track]:
    """Returns each tier's track, from a clip that is all of its recording and from its origin.

    The clips need some text, or else `measure` does not report their faults.
    """
    findings = Findings()
    headers = {clip.audio: read_header(clip.audio) for clip, _ in clips.values()}
    measure([clip for clip, _ in clips.values()], headers, findings)
    if findings.errors:
        raise InputError(findings.errors[0])
    return {
        tier: Track(clip.audio, clip.channel, origin, clip.seconds - origin)
        for tier, (clip, origin) in clips.items()
    }
