"""Long recordings, each with subtitles, a TextGrid, an ELAN file or an STM file."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, NamedChannel, TimeFormat, annotation_formats, grouped
from w2v_plugin.prepare.annotation_formats import are_versions, read_tiers, take_out
from w2v_plugin.prepare.audio_index import Folder, IndexedAudio, fits
from w2v_plugin.prepare.cleaning import UNINTELLIGIBLE, unquoted, without_html
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.report import Findings, count, first_few
from w2v_plugin.prepare.segments import channel_option
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.tier_choice import choose_tiers, passed_over
from w2v_plugin.prepare.tiers import (
    AnnotationFile,
    check_options,
    find_files,
    no_recording,
    track_of,
)
from w2v_plugin.prepare.word_tiers import (
    WORDS,
    find_word_tiers,
    list_changed_doubts,
    take_corrections,
)

# A subtitle stays on the screen after its last word, and so past the recording's end.
_LINGER_SECONDS = 2.0
_REMARK = re.compile(r"\[[^\[\]]*\]|<[^<>\s][^<>]*>|\{[^{}]*\}")
_ASIDE = re.compile(r"\(+[^()]*\)+")
_PAUSES = ("sil", "sp", "spn", "#")
_MANY_WORDS = 20  # segments of a tier
_LONGEST_WORD = 1.5  # seconds. In a script without spaces, only this tells a word from a sentence.
_WORD_GAP = 0.25  # seconds between words in running speech

_Versions = dict[IndexedAudio, list[Path]]  # the files that give each recording's text
_Turn = tuple[Cue, IndexedAudio, NamedChannel]  # the cue is on that recording's clock


def read_annotated(source: CorpusSource, top: Folder) -> list[Clip] | None:
    files = find_files(source, source.all_files(annotation_formats.ANNOTATION_SUFFIXES))
    versions: _Versions = {}
    errors = []
    for file in files.values():
        found = [medium.recording for medium in file.media if medium.recording]
        for recording in dict.fromkeys(found if _is_stm(file.path) else found[:1]):
            versions.setdefault(recording, []).append(file.path)
        if not found:
            errors.append(no_recording(source, file))
    source.findings.errors += errors
    if not versions:
        source.passed_over += map(InputError, errors[:1])
        return None

    tiers_seen: dict[str, Tier] = {}
    drafts: Counter[Path] = Counter()
    clips: list[Clip] = []
    for path, (group, recordings) in _files_to_read(source, files, versions).items():
        turns = _turns(source, files[path], group, tiers_seen)
        drafts[path] = sum(cue.is_draft for cue, _, _ in turns)
        won = [(c, audio, n) for c, audio, n in turns if audio in recordings or not _is_stm(path)]
        clips += _clips(source, files[path], won)
    check_options(source, list(tiers_seen.values()))
    if drafts.total():
        places = first_few(
            [f"{number} in {path}" for path, number in drafts.most_common() if number]
        )
        source.findings.notes.append(
            f"Still exactly as a model wrote them: {count(drafts.total(), 'segment')} ({places}). "
            "Those that are not left out count as correct labels, so check or delete them."
        )
    linked = {path: None for file in files.values() for m in file.media for path in m.paths}
    cut = {clip.audio for clip in clips}
    source.list_unused_audio([*linked, *cut, *(recording.path for recording in versions)])
    if spare := [path for path in linked if path not in cut]:
        source.findings.lists["Named by an annotation file, but no clip is cut from it"] += spare
    return clips


def _files_to_read(
    source: CorpusSource, files: dict[Path, AnnotationFile], versions: _Versions
) -> dict[Path, tuple[Path, set[IndexedAudio]]]:
    """Chooses one version of each recording's text.

    Each file comes with the first that it shares a recording with, and with those that it has won.
    """

    @cache
    def covered(path: Path) -> dict[IndexedAudio | None, list[Tier]]:
        tiers = read_tiers(path, source.text)
        return grouped((medium.recording, tier) for tier, medium in files[path].pair(tiers))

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
    return path.suffix.lower() == ".stm"


def _one_for_each_speaker(source: CorpusSource, paths: list[Path]) -> bool:
    """Returns whether the files divide a recording's speakers among them, and are not versions."""
    if len(paths) < 2 or {path.suffix.lower() for path in paths} not in ({".eaf"}, {".textgrid"}):
        return False
    speakers: list[str | None] = []
    for path in paths:
        chosen = choose_tiers(path, read_tiers(path, source.text), source.options.tier)
        speakers += {cue.speaker for tier in chosen for cue in tier.cues}
    return all(speakers) and len(set(speakers)) == len(speakers)


def _turns(
    source: CorpusSource, file: AnnotationFile, group: Path, tiers_seen: dict[str, Tier]
) -> list[_Turn]:
    """Returns the cues of the file's transcripts. Adds to `tiers_seen` on the way."""
    path, tiers = file.path, read_tiers(file.path, source.text)
    placed = []
    if path.suffix.lower() in (*annotation_formats.SUBTITLE_SUFFIXES, ".stm"):
        for tier, medium in file.pair(tiers):
            placed.append((tier, medium, NamedChannel(tier.channel, tier.channel, 1, str(group))))
    else:
        tiers_seen |= {f"{tier.name}\n{tier.participant}": tier for tier in tiers}
        chosen = choose_tiers(path, tiers, source.options.tier)
        placed += [(tier, *track_of(file, tier, tiers, source.options)) for tier in chosen]
        _review_tiers(path, tiers, chosen, source.findings)
    turns = []
    for tier, medium, named in placed:
        if medium.recording:
            placeholders = tier.placeholders()
            for cue in tier.cues:
                if cue.text in placeholders:
                    cue = replace(cue, text="", removed=[cue.text])
                cue = replace(cue, start=cue.start + medium.origin, end=cue.end + medium.origin)
                turns.append((cue, medium.recording, named))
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
    return turns if len(placed) == 1 else sorted(turns, key=lambda turn: turn[0].start)


def _review_tiers(path: Path, tiers: list[Tier], chosen: list[Tier], findings: Findings) -> None:
    """Takes corrections from the tiers that are not chosen, and reports what else they hold."""
    by_name = {tier.name: tier for tier in chosen}
    for group in find_word_tiers(tiers):
        if group.transcript in chosen:
            take_corrections(group, path, findings)
        if read := by_name.get((group.transcript or group.tier(WORDS)).name):
            list_changed_doubts(group, read, path, findings)
    for tier in passed_over(tiers, chosen):
        heading = "Tiers with text that are not read (--tier chooses)"
        findings.lists[heading].append(f"{tier.name!r} in {path}")
    for tier in filter(_is_cut_into_words, chosen):
        heading = (
            "Running speech is cut into single words, from which a model learns little. "
            "Mark whole utterances on a tier, and name that with --tier instead of"
        )
        findings.lists[heading].append(f"{tier.name!r} in {path}")


def _is_cut_into_words(tier: Tier) -> bool:
    """Returns whether the segments are words of running speech. A word list has pauses."""
    cues = sorted(tier.written(), key=lambda cue: cue.start)
    words = sum(len(x.text.split()) == 1 and x.end - x.start <= _LONGEST_WORD for x in cues)
    close = sum(b.start - a.end < _WORD_GAP for a, b in pairwise(cues))
    return len(cues) >= _MANY_WORDS and words >= 0.9 * len(cues) and 2 * close > len(cues)


def _clips(source: CorpusSource, file: AnnotationFile, turns: list[_Turn]) -> list[Clip]:
    findings, path = source.findings, file.path
    is_subtitle = path.suffix.lower() in annotation_formats.SUBTITLE_SUFFIXES
    timing = TimeFormat(str(path), slack=_LINGER_SECONDS) if is_subtitle else TimeFormat(str(path))
    spans: dict[object, list[Clip]] = {}
    for cue, recording, channel in turns:
        where, text = f"{path}:{cue.line}", unquoted(without_html(cue.text)).strip()
        is_aside = text in _PAUSES or (_ASIDE.fullmatch(text) and not UNINTELLIGIBLE.search(text))
        spoken, remarks = take_out(_REMARK, text)
        for remark in (*cue.removed, *remarks):
            findings.markup.setdefault(remark, where)
        if cue.end < cue.start or (text and not 0 <= cue.start < cue.end):
            findings.errors.append(
                f"{where}: the text runs from {cue.start:g} s to {cue.end:g} s. Correct the times."
            )
        elif is_aside or not spoken.strip(" \n-"):
            cause = "a pause or a remark" if text or cue.removed else "no transcript"
            findings.left_out[cause].append(where)
        else:
            clip = Clip("", spoken, where, cue.speaker, span=(cue.start, cue.end), timing=timing)
            clip.split, clip.named_channel, clip.is_draft = file.split, channel, cue.is_draft
            source.adopt(clip, recording)
            answer = channel_option(clip, source.options)
            side = answer[1] if answer else channel.label
            spans.setdefault((clip.audio, side, clip.span), []).append(clip)
    for group in spans.values():
        if len({clip.text for clip in group}) > 1:
            for clip in group:
                clip.excluded = "another text has the same times"
    return [clip for group in spans.values() for clip in group]
