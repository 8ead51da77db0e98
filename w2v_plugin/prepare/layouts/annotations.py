"""Long recordings, each with subtitles, a TextGrid, an ELAN file or an STM file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, NamedChannel, TimeFormat, grouped
from w2v_plugin.prepare.annotation_formats import (
    Cue,
    Tier,
    are_versions,
    read_elan,
    read_stm,
    read_subtitles,
    read_textgrid,
)
from w2v_plugin.prepare.audio_index import Folder, IndexedAudio, fits, is_named, suffix_of
from w2v_plugin.prepare.cleaning import unquoted, without_html
from w2v_plugin.prepare.report import first_few, option
from w2v_plugin.prepare.segments import channel_option, channels_of_tiers
from w2v_plugin.prepare.source import ANNOTATION_SUFFIXES, CorpusSource
from w2v_plugin.prepare.tiers import (
    AnnotationFile,
    Medium,
    Neighbours,
    answers_for,
    choose_tiers,
    linked_media,
    medium_of,
    offer,
    stm_media,
)

_SUBTITLES = (".srt", ".vtt")
# A subtitle stays on the screen after its last word, and so past the recording's end.
_LINGER_SECONDS = 2.0
_REMARK = re.compile(r"\[[^\[\]]*\]|<[^<>\s][^<>]*>|\{[^{}]*\}")
_ASIDE = re.compile(r"\(+[^()]*\)+")
_PAUSES = ("sil", "sp", "spn", "#")


class _Turn(NamedTuple):
    """A cue on its recording's clock."""

    cue: Cue
    recording: IndexedAudio
    channel: NamedChannel


def read_annotated(source: CorpusSource, top: Folder) -> list[Clip] | None:
    files = _find_files(source)
    versions: dict[IndexedAudio, list[Path]] = {}
    errors = []
    for file in files.values():
        found = [medium.recording for medium in file.media if medium.recording]
        for recording in dict.fromkeys(found if _is_stm(file.path) else found[:1]):
            versions.setdefault(recording, []).append(file.path)
        if not found:
            errors.append(_no_recording(source, file))
    source.findings.errors += errors
    if not versions:
        source.passed_over += map(InputError, errors[:1])
        return None

    tiers_seen: dict[str, Tier] = {}
    clips: list[Clip] = []
    for path, (group, recordings) in _files_to_read(source, files, versions).items():
        turns = _turns(source, files[path], group, tiers_seen)
        own = [turn for turn in turns if turn.recording in recordings or not _is_stm(path)]
        clips += _clips(source, files[path], own)
    _refuse_unused_options(source, list(tiers_seen.values()))
    linked = {path: None for file in files.values() for m in file.media for path in m.paths}
    cut = {clip.audio for clip in clips}
    source.list_unused_audio([*linked, *cut, *(recording.path for recording in versions)])
    if spare := [path for path in linked if path not in cut]:
        source.findings.lists["Named by an annotation file, but no clip is cut from it"] += spare
    return clips


def _files_to_read(
    source: CorpusSource,
    files: dict[Path, AnnotationFile],
    versions: dict[IndexedAudio, list[Path]],
) -> dict[Path, tuple[Path, set[IndexedAudio]]]:
    """Chooses one version of each recording's text.

    Each file comes with the first that it shares a recording with, and with those that it has won.
    """

    @cache
    def covered(path: Path) -> dict[IndexedAudio | None, list[Tier]]:
        tiers = _tiers(source, path)
        return grouped((medium.recording, tier) for tier, medium in _with_media(tiers, files[path]))

    groups: dict[Path, Path] = {}
    won: dict[Path, set[IndexedAudio]] = {}
    for recording, paths in versions.items():
        first = next((groups[path] for path in paths if path in groups), paths[0])
        groups |= dict.fromkeys(paths, first)
        if all(map(_is_stm, paths)):
            tiers = {path: covered(path).get(recording, []) for path in paths if paths[1:]}
            rivals = [[a, b] for a, b in combinations(paths, 2) if are_versions(tiers[a], tiers[b])]
        else:
            rivals = [] if _one_for_each_speaker(source, paths) else [paths]
        dropped: set[Path] = set()
        for rival in rivals:
            if dropped.isdisjoint(rival):
                dropped |= set(rival) - {source.one_version(rival, recording)}
        for path in paths:
            if path not in dropped:
                won.setdefault(path, set()).add(recording)
    return {path: (groups[path], recordings) for path, recordings in won.items()}


def _is_stm(path: Path) -> bool:
    return suffix_of(path.name) == ".stm"


def _with_media(tiers: list[Tier], file: AnnotationFile) -> Iterator[tuple[Tier, Medium]]:
    """Pairs each tier of subtitles or of an STM file with its recording."""
    return zip(tiers, file.media if file.media[1:] else file.media * len(tiers), strict=True)


def _one_for_each_speaker(source: CorpusSource, paths: list[Path]) -> bool:
    """Returns whether the files divide a recording's speakers among them, and are not versions."""
    if len(paths) < 2 or {suffix_of(path.name) for path in paths} not in ({".eaf"}, {".textgrid"}):
        return False
    speakers: list[str | None] = []
    for path in paths:
        chosen = choose_tiers(path, _tiers(source, path), source.options.tier)
        speakers += {cue.speaker for tier in chosen for cue in tier.cues}
    return all(speakers) and len(set(speakers)) == len(speakers)


def _no_recording(source: CorpusSource, file: AnnotationFile) -> str:
    if len(names := list(dict.fromkeys(medium.name for medium in file.media))) > 1:
        cause = f"is one of those that it names: {first_few(names)}. Add them"
    else:
        cause = "has this name. Name the two alike"
    return (
        f"{file.path}: no recording under {source.audio.root} {cause}, "
        "or give the recordings' folder with --audio-root."
    )


def _refuse_unused_options(source: CorpusSource, tiers: list[Tier]) -> None:
    way_out = offer(tiers) if tiers else "Subtitles and STM files have none."
    for pattern in source.options.tier:
        if not any(is_named(tier.name, pattern) for tier in tiers):
            raise InputError(
                f"{option('--tier', pattern)} names no tier in {source.path}. {way_out}"
            )
    for answer in source.options.recording:
        if not any(answers_for(tier, [answer]) for tier in tiers):
            raise InputError(
                f"{option('--recording', '='.join(answer))} names no tier or speaker in "
                f"{source.path}. The tiers are: {', '.join(t.name for t in tiers) or 'none'}."
            )


def _find_files(source: CorpusSource) -> dict[Path, AnnotationFile]:
    splits = source.all_files(ANNOTATION_SUFFIXES)
    neighbours = Neighbours(source, splits)
    files = {
        path: AnnotationFile(path, split, _named_media(source, path, split, neighbours), [])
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
        if first and suffix_of(path.name) == ".eaf":
            media[:] = neighbours.with_other_microphones(path, _tiers(source, path), media, taken)
        if first and source.options.recording:
            own = [medium.recording for medium in media]
            beside = neighbours.named_after(path, first.recording)
            spare += (replace(m, origin=first.origin) for m in beside if m.recording not in own)
    return files


def _named_media(
    source: CorpusSource, path: Path, split: str, neighbours: Neighbours
) -> list[Medium]:
    suffix = suffix_of(path.name)
    if suffix == ".stm":
        return stm_media(source, path, split, _tiers(source, path))
    media = linked_media(source, path, split, read_elan(path)[1]) if suffix == ".eaf" else []
    if media or suffix in _SUBTITLES or source.audio.has(path.stem):
        return media
    if not source.audio.named_after(path):
        return []
    return neighbours.in_place_of_namesake(path, _tiers(source, path))


def _tiers(source: CorpusSource, path: Path) -> list[Tier]:
    suffix = suffix_of(path.name)
    if suffix in _SUBTITLES:
        return [Tier("", read_subtitles(source.text(path), path))]
    if suffix == ".stm":
        return read_stm(source.text(path), path)
    if suffix == ".eaf":
        return read_elan(path)[0]
    if path.read_bytes().startswith(b"ooBinaryFile"):
        raise InputError(f"{path}:1: this TextGrid is binary. In Praat, save it as a text file.")
    return read_textgrid(source.text(path), path)


def _turns(
    source: CorpusSource, file: AnnotationFile, group: Path, tiers_seen: dict[str, Tier]
) -> list[_Turn]:
    path, tiers = file.path, _tiers(source, file.path)
    placed: list[tuple[Tier, Medium, NamedChannel]] = []
    if suffix_of(path.name) in (*_SUBTITLES, ".stm"):
        for tier, medium in _with_media(tiers, file):
            placed.append((tier, medium, NamedChannel(tier.channel, tier.channel, 1, str(group))))
    else:
        tiers_seen |= {f"{tier.name}\n{tier.participant}": tier for tier in tiers}
        channels = channels_of_tiers([tier.name for tier in tiers])
        for tier in choose_tiers(path, tiers, source.options.tier):
            medium, is_by_name = medium_of(file, tier, tiers, source.options)
            channel = channels[tier.name]._replace(group=str(path))
            # A tier `left` that has a file `talk_left.wav` means all of that file.
            placed.append((tier, medium, channel._replace(label="") if is_by_name else channel))
    turns = []
    for tier, medium, named in placed:
        if medium.recording:
            for cue in tier.cues:
                cue = replace(cue, start=cue.start + medium.origin, end=cue.end + medium.origin)
                turns.append(_Turn(cue, medium.recording, named))
        elif not fits(medium.name, source.options.audio_files):
            places = [f"{path}:{cue.line}" for cue in tier.cues]
            source.findings.left_out["not among --audio-files"] += places
        else:
            source.findings.errors += [
                f"{path}:{cue.line}: its recording {medium.name} is not under {source.audio.root}. "
                "Add it, or give the recordings' folder with --audio-root."
                for cue in tier.cues
            ]
    if not any(tier.cues for tier, _, _ in placed):
        source.findings.left_out["no transcript"].append(str(path))
    return turns if len(placed) == 1 else sorted(turns, key=lambda turn: turn.cue.start)


def _clips(source: CorpusSource, file: AnnotationFile, turns: list[_Turn]) -> list[Clip]:
    findings, path = source.findings, file.path
    is_subtitle = suffix_of(path.name) in _SUBTITLES
    timing = TimeFormat(str(path), slack=_LINGER_SECONDS) if is_subtitle else TimeFormat(str(path))
    spans: dict[object, list[Clip]] = {}
    for cue, recording, channel in turns:
        where, text = f"{path}:{cue.line}", unquoted(without_html(cue.text)).strip()
        is_aside = text in _PAUSES or _ASIDE.fullmatch(text)
        for remark in (*cue.removed, *_REMARK.findall(text)):
            findings.markup.setdefault(remark, where)
        if cue.end < cue.start or (text and not 0 <= cue.start < cue.end):
            findings.errors.append(
                f"{where}: the text runs from {cue.start:g} s to {cue.end:g} s. Correct the times."
            )
        elif is_aside or not _REMARK.sub("", text).strip(" \n-"):
            cause = "a pause or a remark" if text or cue.removed else "no transcript"
            findings.left_out[cause].append(where)
        else:
            text = _REMARK.sub(" ", text)
            clip = Clip("", text, where, cue.speaker, span=(cue.start, cue.end), timing=timing)
            clip.split, clip.named_channel = file.split, channel
            source.adopt(clip, recording)
            answer = channel_option(clip, source.options)
            side = answer[1] if answer else channel.label
            spans.setdefault((clip.audio, side, clip.span), []).append(clip)
    for group in spans.values():
        if len({clip.text for clip in group}) > 1:
            for clip in group:
                clip.excluded = "another text has the same times"
    return [clip for group in spans.values() for clip in group]
