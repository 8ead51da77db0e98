"""Writes an evaluation as one web page that needs no other file, no network and no script.

Jinja escapes all that it fills into `report_page.html`, so a label or a name is only ever text.
The audio is MP3, which every browser plays. Limits on the audio and the text of the listed clips
keep the page small, however long they are.
"""

from __future__ import annotations

import base64
import contextlib
import io
import unicodedata
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import numpy as np
import soundfile

from w2v_plugin import __version__
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.decode.breakdown import SMALL_GROUP_SECONDS, commonest, visible, word_confusions
from w2v_plugin.decode.differences import WordRun, mark_differences
from w2v_plugin.decode.evaluation import ScoredClip
from w2v_plugin.decode.findings import ROLES, SplitFindings
from w2v_plugin.decode.scoring import describe_error_rate, interval, total
from w2v_plugin.errors import InputError, counted, duration, printable

_FEWEST_CLIPS = 20  # in each list, if there are so many
_CONFUSIONS = 25
_CLIP_SECONDS, _LIST_SECONDS = 30, 600  # of audio
_CLIP_CHARACTERS = 1000
_SAMPLE_RATE = 16000
_COMPRESSION = 0.84  # libsndfile's measure for 32 kbit/s at that rate


class ListedClip(NamedTuple):
    """A clip as the page shows it."""

    clip: ScoredClip
    reference: list[WordRun]
    hypothesis: list[WordRun]
    audio: str  # MP3 in base64, or empty
    remarks: list[str]  # on what is left out


def require_mp3() -> None:
    """Raises if the page's audio could not be written."""
    if "MP3" not in soundfile.available_formats():
        raise InputError(
            f"--report needs to write MP3, which libsndfile {soundfile.__libsndfile_version__} "
            "cannot. Install soundfile's own wheel, or libsndfile 1.1 or later."
        )


def render_page(findings: SplitFindings, worst: int, suspects: int) -> str:
    """Returns the page, with at least so many of the worst and of the most suspect clips."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted, duration=duration, interval=interval, total=total, visible=visible
    )
    environment.filters["unicode_names"] = _unicode_names
    source = resources.files("w2v_plugin.decode").joinpath("report_page.html").read_text("utf-8")
    scores = findings.scores[0]
    confusions = {findings.letters.unit: findings.letters.confusions}
    if not scores.phones:
        confusions["word"] = word_confusions(scores)
    return environment.from_string(source).render(
        findings=findings,
        scores=scores,
        roles=ROLES,
        advice="" if scores.phones else describe_error_rate(scores.characters.percent),
        small_group_seconds=SMALL_GROUP_SECONDS,
        confusions={unit: commonest(counts, _CONFUSIONS) for unit, counts in confusions.items()},
        worst=list(_listed(scores.worst(max(worst, _FEWEST_CLIPS)))),
        suspects=list(_listed(scores.suspect_labels(max(suspects, _FEWEST_CLIPS)))),
        version=__version__,
    )


def _printable(value: object) -> object:
    """Spells out control characters, and the bytes of a file name that is not UTF-8."""
    return value if hasattr(value, "__html__") else printable(str(value))


def _unicode_names(letter: str) -> str:
    """Returns what tells a letter from its look-alikes, such as the Latin e from the Cyrillic."""
    return ", ".join(unicodedata.name(x, f"U+{ord(x):04X}").lower() for x in letter)


def _listed(clips: Sequence[ScoredClip]) -> Iterator[ListedClip]:
    seconds = 0.0
    for clip in clips:
        audio, remarks = "", []
        seconds += min(clip.seconds, _CLIP_SECONDS)
        if seconds > _LIST_SECONDS:
            remarks.append(f"No audio: a list holds only {_LIST_SECONDS // 60} minutes of it.")
        else:
            try:
                audio = base64.b64encode(_opening_as_mp3(clip.location)).decode()
            except InputError as error:  # it has gone since it was scored
                remarks.append(f"No audio: {error}")
        if audio and clip.seconds > _CLIP_SECONDS:
            remarks.append(f"The audio is the first {_CLIP_SECONDS} s.")
        texts = clip.reference, clip.hypothesis
        if max(map(len, texts)) > _CLIP_CHARACTERS:
            remarks.append(f"Only the first {_CLIP_CHARACTERS:,} characters are compared here.")
        marked = mark_differences(*(text[:_CLIP_CHARACTERS] for text in texts))
        yield ListedClip(clip, *marked, audio, remarks)


def _opening_as_mp3(location: str) -> bytes:
    """Returns the start of a clip, and reads no further."""
    file, left = io.BytesIO(), _CLIP_SECONDS * _SAMPLE_RATE
    settings = {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": _COMPRESSION}
    with (
        soundfile.SoundFile(file, "w", _SAMPLE_RATE, 1, **settings) as mp3,
        contextlib.closing(stream_audio(location, _SAMPLE_RATE)) as blocks,
    ):
        for block in blocks:
            mp3.write(np.clip(block[:left], -1, 1))
            if (left := left - len(block)) <= 0:
                break
    return file.getvalue()
