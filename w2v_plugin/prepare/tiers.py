"""Settles which recording and channel each tier of an annotation file belongs to.

Each speaker may have a microphone of their own. A tier gets the recording that is named for its
speaker. Where the names leave that open, the user is asked for `--recording`.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.audio.files import is_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import NamedChannel, SourceOptions, annotation_formats
from w2v_plugin.prepare.annotation_formats import read_tiers
from w2v_plugin.prepare.audio_index import IndexedAudio, Wanted, fits, home_of, is_lossy, is_named
from w2v_plugin.prepare.cues import Tier
from w2v_plugin.prepare.elan import Link, read_elan
from w2v_plugin.prepare.report import first_few, option
from w2v_plugin.prepare.segments import channels_of_tiers
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.tier_choice import offer

_CHANNEL_JOINTS = ("_", "-", ".", "", "_ch", "-ch")  # as in `talk_A.wav` for an STM file


@dataclass
class Medium:
    """One recording, which may exist as a video and as the sound taken from it."""

    name: str  # as the annotation file writes it
    recording: IndexedAudio | None  # None if it is missing, or if --audio-files leaves it out
    origin: float = 0.0  # the annotations' clock starts this many seconds into the recording
    is_video: bool = False
    is_personal: bool = False  # it can only be the recording of a tier that is named for it
    is_guess: bool = False  # only its name ties it to the annotations, so the user must choose it
    words: tuple[str, ...] = ()  # those of its name, which may be a speaker's
    paths: list[str] = field(default_factory=list)  # of all its forms


class AnnotationFile(NamedTuple):
    path: Path
    split: str
    media: list[Medium]  # the recordings that it names, or else the one that it is named after
    spare: list[Medium]  # further ones, which only --recording chooses

    def pair(self, tiers: list[Tier]) -> Iterator[tuple[Tier, Medium]]:
        """Pairs each tier of subtitles or of an STM file with its recording."""
        return zip(tiers, self.media if self.media[1:] else self.media * len(tiers), strict=True)


def find_files(source: CorpusSource, splits: dict[Path, str]) -> dict[Path, AnnotationFile]:
    """Returns each annotation file with its recordings. `splits` is as from `all_files`."""
    finder = _MediaFinder(source, splits)
    files = {
        path: AnnotationFile(path, split, finder.media_of(path, split), [])
        for path, split in splits.items()
    }
    rest = {x.path: x.split for x in files.values() if not any(m.recording for m in x.media)}
    for path, recording in source.match_files(rest).items():
        # A namesake stands in for what the file names only where that is one recording.
        media = files[path].media
        sounds = [medium for medium in media if not medium.is_video] or media
        if len({medium.name for medium in sounds}) <= 1:
            origin = sounds[0].origin if sounds else 0.0
            media[:] = [Medium(recording.path if recording else "", recording, origin)]
    taken = {m.recording.path for file in files.values() for m in file.media if m.recording}
    for path, _, media, spare in files.values():
        first = next((medium for medium in media if medium.recording), None)
        if first and path.suffix.lower() == ".eaf":
            media[:] = finder.with_microphones(path, media, taken)
        if first and source.options.recording:
            used = [medium.recording for medium in media]
            beside = finder.named_after(path, first.recording)
            spare += (replace(m, origin=first.origin) for m in beside if m.recording not in used)
    return files


def no_recording(source: CorpusSource, file: AnnotationFile) -> str:
    """Returns the error for a file none of whose recordings was found."""
    if len(names := list(dict.fromkeys(medium.name for medium in file.media))) > 1:
        cause = f"is one of those that it names: {first_few(names)}. Add them"
    else:
        cause = "has this name. Name the two alike"
    return (
        f"{file.path}: no recording under {source.audio.root} {cause}, "
        "or give the recordings' folder with --audio-root."
    )


def check_options(source: CorpusSource, tiers: list[Tier]) -> None:
    """Raises for a --tier or --recording that names none of the source's tiers."""
    way_out = offer(tiers) if tiers else "Subtitles and STM files have none."
    for pattern in source.options.tier:
        if not any(is_named(tier.name, pattern) for tier in tiers):
            given = option("--tier", pattern)
            raise InputError(f"{given} names no tier in {source.path}. {way_out}")
    for answer in source.options.recording:
        if not any(_recording_options(tier, [answer]) for tier in tiers):
            raise InputError(
                f"{option('--recording', '='.join(answer))} names no tier or speaker in "
                f"{source.path}. The tiers are: {', '.join(t.name for t in tiers) or 'none'}."
            )


def track_of(
    file: AnnotationFile, tier: Tier, tiers: Sequence[Tier], options: SourceOptions
) -> tuple[Medium, NamedChannel]:
    """Returns the recording and the channel of a tier in a TextGrid or an ELAN file."""
    medium, is_by_name = _medium_of(file, tier, tiers, options)
    channel = channels_of_tiers([other.name for other in (*tiers, tier)])[tier.name]
    # A tier `left` that has a file `talk_left.wav` means all of that file.
    return medium, channel._replace(group=str(file.path), label="" if is_by_name else channel.label)


def _medium_of(
    file: AnnotationFile, tier: Tier, tiers: Sequence[Tier], options: SourceOptions
) -> tuple[Medium, bool]:
    """Returns the tier's recording, and whether its own name chose it. Asks if nothing tells."""
    path, _, media, spare = file
    if answers := _recording_options(tier, options.recording):
        name, pattern = answers[-1]
        choices = [medium for medium in media if not medium.is_guess], media, spare
        fitting = next(filter(None, (_fitting(some, pattern) for some in choices)), [])
        if len(fitting) != 1:
            given = option("--recording", f"{name}={pattern}")
            cause = f"{given} fits {len(fitting)} of the recordings of {path}"
            raise _ask_for_recording(cause, path, tier, [*media, *spare])
        return fitting[0], False
    # A camera beside a recorder is no second microphone, unless the recorder is one speaker's.
    sounds = [medium for medium in media if not medium.is_video]
    usable = sounds if any(medium.recording for medium in sounds) else media
    if len(usable) < len(media) and any(_named_by(other, sounds) for other in tiers):
        named = _named_by(tier, sounds) or _named_by(tier, media)
    else:
        named = _named_by(tier, usable)
    if len(named) == 1 and not named[0].is_guess:
        return named[0], len(media) > 1
    if options.audio_files or usable is not sounds:
        usable = [medium for medium in usable if medium.recording]
    if len(usable) == 1 and not usable[0].is_personal:
        return usable[0], False
    cause = f"{path}: cannot tell which recording the tier {tier.name!r} belongs to"
    raise _ask_for_recording(cause, path, tier, media)


def _recording_options(tier: Tier, answers: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns each --recording that names the tier or its speaker."""
    return [x for x in answers if is_named(tier.name, x[0]) or is_named(tier.speaker(), x[0])]


def _named_by(tier: Tier, media: Sequence[Medium]) -> list[Medium]:
    """Returns the media whose names hold that of the tier's speaker, or are held in the tier's."""
    common = set.intersection(*(set(m.words) for m in media)) if len(media) > 1 else set()
    pairs = [(m, tuple(word for word in m.words if word not in common)) for m in media]
    for name in filter(None, map(_words, (tier.participant, tier.speaker(), tier.name))):
        equal = [m for m, words in pairs if words == name]
        holding = [m for m in media if _contains(m.words, name) and not common.issuperset(name)]
        tails = [(m, _unless_number(words) or _unless_number(m.words[-2:])) for m, words in pairs]
        if found := equal or holding or [m for m, words in tails if _contains(name, words)]:
            return found
    return []


def _ask_for_recording(cause: str, path: Path, tier: Tier, media: Sequence[Medium]) -> InputError:
    lines = []
    names = [medium.name.rpartition("/")[2] for medium in media]
    for medium, name in zip(media, names, strict=True):
        file = name if names.count(name) == 1 else "/".join(medium.name.split("/")[-2:])
        pattern = file.replace("[", "[[]")
        if medium.is_personal:  # `*_mic1.wav` answers for the other annotation files too
            general = "*" + name[len(path.stem) :].replace("[", "[[]")
            pattern = general if len(_fitting(media, general)) == 1 else pattern
        answer = option("--recording", f"{tier.name}={pattern}")
        lines.append(f"\n  {answer}{'' if medium.recording else '  (not found)'}")
    return InputError(f"{cause}. Choose one; * stands for any tier:{''.join(lines)}")


def _fitting(media: Sequence[Medium], pattern: str) -> list[Medium]:
    return [m for m in media if any(fits(file, pattern) for file in (m.name, *m.paths))]


class _MediaFinder:
    """Finds the recordings that may be an annotation file's, also those that it does not name."""

    def __init__(self, source: CorpusSource, annotations: Iterable[Path]) -> None:
        self._source, self._annotations = source, list(annotations)

    def named_after(self, path: Path, linked: IndexedAudio | None = None) -> list[Medium]:
        """Returns `talk_ana.wav` for `talk.TextGrid`, from beside that or its recording."""
        audio = self._source.audio
        places = [path, Path(linked.path).with_name(path.name)] if linked else [path]
        return [
            Medium(name, one, is_personal=True, words=_words(tail), paths=[one.path])
            for one in dict.fromkeys(one for place in places for one in audio.named_after(place))
            if self._owners.get(one, 0) <= len(path.stem)
            for name in [os.path.basename(one.path)]
            for tail in [_without_suffix(name)[len(path.stem) :]]
        ]

    def media_of(self, path: Path, split: str) -> list[Medium]:
        """Returns the recordings that a file names, or those that stand in for its namesake."""
        source, suffix = self._source, path.suffix.lower()
        if suffix == ".stm":
            return self._stm_media(path, split, read_tiers(path, source.text))
        media = self._linked_media(path, split) if suffix == ".eaf" else []
        if media or suffix in annotation_formats.SUBTITLE_SUFFIXES or source.audio.has(path.stem):
            return media
        if not source.audio.named_after(path):
            return []
        # These stand in if there are several, or if a tier or --recording names one.
        tiers, media = read_tiers(path, source.text), self.named_after(path)
        answers = source.options.recording
        named = (_named_by(tier, media) or _recording_options(tier, answers) for tier in tiers)
        return media if len(media) > 1 or any(named) else []

    def with_microphones(self, path: Path, media: list[Medium], taken: set[str]) -> list[Medium]:
        """Returns the linked media and, if their one sound is a speaker's, those named like it.

        Those may as well be other sessions, so they make `track_of` ask about the other speakers.
        `taken` has the paths of the recordings that belong to some annotation file.
        """
        tiers = read_tiers(path, self._source.text)
        sounds = [medium for medium in media if not medium.is_video]
        if len(sounds) != 1 or not (linked := sounds[0].recording):
            return media
        after = self.named_after(path, linked)
        same = [medium for medium in after if _key(medium.paths[0]) == _key(linked.path)]
        others = after if any(_named_by(tier, same) for tier in tiers) else []
        found = [medium.recording for medium in others if medium.recording]
        # `2024_ana.wav` leads to `2024_ben.wav`, and `ana/talk.wav` to `ben/talk.wav`.
        top, words = _key(linked.path)
        # A file's name may hold a speaker's whole name, or a word of it.
        parts = [part for tier in tiers for part in (tier.speaker(), *tier.speaker().split())]
        names = {name for part in parts if (name := _unless_number(_words(part)))}
        for name, start in product(sorted(names), range(len(words))):
            if words[start : start + len(name)] == name:
                for other in sorted(names):
                    key = top, words[:start] + other + words[start + len(name) :]
                    found += [self._by_words[key]] if key in self._by_words else []

        def speakers(file: str) -> set[tuple[str, ...]]:  # its folder may be named for them all
            return {name for name in names if _contains(_words(Path(file).stem), name)}

        origin = sounds[0].origin
        added = [
            Medium(file, one, origin, is_guess=True, words=_last_words(file), paths=[file])
            for one in dict.fromkeys(found)
            if (file := one.path) not in taken and _key(file) != (top, words)
            if not set() < speakers(file) <= speakers(linked.path)  # as `talk_ana_clean.wav` is
        ]
        videos = [medium for medium in media if medium.is_video]
        return [replace(sounds[0], words=words), *added, *videos] if added else media

    def _linked_media(self, path: Path, split: str) -> list[Medium]:
        """Returns the recordings that an ELAN file links, sound files first."""
        groups: list[list[Link]] = []
        for link in sorted(read_elan(path).links, key=lambda link: link.is_video):
            if group := next((group for group in groups if _is_same(group[0], link)), None):
                group.append(link)
            else:
                groups.append([link])
        media: list[Medium] = []
        for group in groups:
            medium = Medium(group[0].url, None, group[0].origin, group[0].is_video)
            medium.words = _last_words(medium.name)
            for link in group:
                try:
                    found = self._find(link.url, path, split) or self._follow(link, path)
                except InputError:
                    if not any(one.recording for one in (*media, medium)) or not link.is_video:
                        raise
                    continue  # a video that is not needed, as its sound is at hand
                medium.paths += [found.path] if found else []
                if found and not medium.recording:
                    medium.recording, medium.origin = found, link.origin
            media.append(medium)
        # The search by name must not put `ana/talk.wav` in the place of a missing `ben/talk.wav`.
        paths = [medium.recording.path for medium in media if medium.recording]
        for medium in media:
            if medium.recording and paths.count(found_path := medium.recording.path) > 1:
                is_its_file = _contains(_last_words(found_path), medium.words)
                medium.recording = medium.recording if is_its_file else None
        return media

    def _stm_media(self, path: Path, split: str, tiers: Sequence[Tier]) -> list[Medium]:
        """Returns the file that is named for each recording and channel of an STM file."""
        media = []
        for tier in tiers:
            sides = (tier.name + joint + tier.channel for joint in _CHANNEL_JOINTS)
            name = next(filter(self._source.audio.has, (tier.name, *sides)), tier.name)
            found = self._find(name, path, split, beside=True)
            media.append(Medium(tier.name, found, paths=[found.path] if found else []))
        return media

    def _find(self, name: str, path: Path, split: str, beside: bool = False) -> IndexedAudio | None:
        return self._source.audio.find([Wanted(name, home_of(path), split, str(path))], beside)[0]

    def _follow(self, link: Link, path: Path) -> IndexedAudio | None:
        """Returns the recording that a link leads to, which may lie outside the source."""
        for written in link.paths:
            file = os.path.abspath(os.path.join(home_of(path), written))
            is_wanted = is_audio(file) and fits(file, self._source.options.audio_files)
            if is_wanted and os.path.isfile(file):
                return IndexedAudio(file, (), "")
        return None

    @cached_property
    def _owners(self) -> dict[IndexedAudio, int]:
        """For a recording, the length of the longest annotation file's name that starts its own."""
        audio = self._source.audio
        namesakes = {_key(os.path.abspath(path)): len(path.stem) for path in self._annotations}
        owners = {
            one: len(path.stem)
            for path in sorted(self._annotations, key=lambda path: len(path.stem))
            for one in audio.named_after(path)
        }
        return owners | {
            one: namesakes[key] for one in audio.recordings if (key := _key(one.path)) in namesakes
        }

    @cached_property
    def _by_words(self) -> dict[tuple[str, tuple[str, ...]], IndexedAudio]:
        recordings = self._source.audio.recordings
        best_last = sorted(recordings, key=lambda one: not is_lossy(one.path))
        return {_key(one.path): one for one in best_last}


def _is_same(sound: Link, other: Link) -> bool:
    """Returns whether these are a video and its sound, or one file in two formats."""
    names = [link.url.rpartition("/")[2] for link in (sound, other)]
    if sound.is_video != other.is_video:
        is_extracted = sound.extracted_from.rpartition("/")[2] == names[1]
        return is_extracted or _without_suffix(names[0]) == _without_suffix(names[1])
    return _without_suffix(sound.url) == _without_suffix(other.url)


def _without_suffix(name: str) -> str:
    return os.path.splitext(name)[0]


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", name).casefold()))


def _last_words(path: str) -> tuple[str, ...]:
    """Returns the words of a file's name and of its folder's."""
    return _words("/".join(_without_suffix(path).split("/")[-2:]))


def _key(path: str) -> tuple[str, tuple[str, ...]]:
    return os.path.dirname(os.path.dirname(path)), _last_words(path)


def _unless_number(words: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the words unless they are only a number: speaker 1 need not be on microphone 1."""
    return () if "".join(words).isdecimal() else words


def _contains(words: tuple[str, ...], part: tuple[str, ...]) -> bool:
    return bool(part) and any(words[n : n + len(part)] == part for n in range(len(words)))
