"""Fills in a user's TextGrid or ELAN file: the text of empty segments, or the times of words.

Each segment is heard on its own, as it would be in training. A TextGrid does not tell an empty
segment from a pause, so there an interval stays empty if it is quiet, if it holds another speaker's
turn, or if the model hears nothing in it.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.decode.annotated import AnnotatedFile, Track
from w2v_plugin.decode.drafts import (
    TierEdit,
    Utterance,
    as_label,
    at_pauses,
    in_segment,
    word_edits,
)
from w2v_plugin.decode.transcript import Alignment
from w2v_plugin.errors import InputError, counted, printable
from w2v_plugin.prepare import RATE, grouped, word_tiers
from w2v_plugin.prepare.cues import SOUNDING, Cue, Tier
from w2v_plugin.prepare.elan import ElanFile
from w2v_plugin.prepare.tier_choice import may_be_speech, offer
from w2v_plugin.prepare.word_tiers import Timeline, WordTiers, find_word_tiers, without_word_tiers

if TYPE_CHECKING:
    from w2v_plugin.decode.acoustic import Progress
    from w2v_plugin.decode.recognizer import Recognizer

logger = logging.getLogger(__name__)

_LONGEST_INTERVAL = 30.0  # seconds. A longer empty one has not been divided into segments yet.
_LEVEL_FRAME = RATE // 20
_QUIET = 10 ** (-25 / 10)  # of the power of the recording's loud frames, as in Praat's own search
_LOUD_PERCENTILE = 99


class EmptySegment(NamedTuple):
    cue: Cue
    is_uncut: bool = False  # it has yet to be cut into utterances
    may_be_pause: bool = False  # nothing says that it was marked for speech


def _empty_segments(file: AnnotatedFile) -> dict[Tier, list[EmptySegment]]:
    """Returns what is to be transcribed on each of the chosen tiers, in order of time."""
    if isinstance(file.parsed, ElanFile):
        segments = _of_elan(file, file.parsed)
        _check_speakers(file, segments)
    else:
        segments = {tier: _of_textgrid(tier, file.tracks[tier]) for tier in file.tracks}
        _check_speakers(file, segments)
        segments = {tier: _own_turns(file, tier, segments) for tier in segments}
    for tier, found in segments.items():
        found.sort(key=lambda segment: segment.cue.start)
        for segment in found:
            _check_times(file, file.tracks[tier], segment.cue)
    return segments


def _check_speakers(file: AnnotatedFile, segments: dict[Tier, list[EmptySegment]]) -> None:
    """Raises if several tiers would each get all of the same sound."""
    uncut = grouped(
        (file.tracks[tier][:2], tier)
        for tier, found in segments.items()
        if len(tier.cues + tier.gaps) <= 1 and any(segment.is_uncut for segment in found)
    )
    if shared := next((tiers for tiers in uncut.values() if tiers[1:]), None):
        raise InputError(
            f"{file.path}: {len(shared)} tiers have no segments and the same sound, and the model "
            f"cannot tell who speaks. Mark the segments first, or fill one tier. {offer(shared)}"
        )


def _of_elan(file: AnnotatedFile, elan: ElanFile) -> dict[Tier, list[EmptySegment]]:
    """Returns the empty annotations, or whole recordings if no chosen tier has any annotation."""
    if any(tier.cues or tier.gaps for tier in file.tracks):
        return {
            tier: [EmptySegment(cue) for cue in tier.cues + tier.gaps if not cue.text.strip()]
            for tier in file.tracks
        }
    for tier in file.tracks:
        if parent := elan.lineage(tier)[-1].parent:
            raise InputError(
                f"{file.path}: the tier {tier.name!r} has no segments, and must keep within those "
                f"of {parent!r}. Mark its segments in ELAN first, or name another with --tier."
            )
    return {
        tier: [EmptySegment(Cue(0, round(track.end, 3), ""), is_uncut=True)]
        for tier, track in file.tracks.items()
    }


def _of_textgrid(tier: Tier, track: Track) -> list[EmptySegment]:
    if tier.placeholders():
        return [EmptySegment(cue) for cue in tier.cues if cue.text == SOUNDING]
    if not tier.cues and len(tier.gaps) <= 1:
        whole = tier.gaps[0] if tier.gaps else Cue(0, track.end, "")
        return [EmptySegment(whole, is_uncut=True, may_be_pause=True)]
    gaps = (gap for gap in tier.gaps if gap.start < min(gap.end, track.end))
    return [EmptySegment(x, x.end - x.start > _LONGEST_INTERVAL, may_be_pause=True) for x in gaps]


def _own_turns(
    file: AnnotatedFile, tier: Tier, segments: dict[Tier, list[EmptySegment]]
) -> list[EmptySegment]:
    """Returns a TextGrid tier's empty intervals, but for those in which someone else speaks."""
    tiers = without_word_tiers(file.parsed.tiers, find_word_tiers(file.parsed.tiers))
    track, own = file.tracks[tier], segments[tier]
    for other in tiers:
        if other is tier or file.tracks.get(other, track)[:2] != track[:2]:
            continue
        is_speaker = may_be_speech(other) and "" != tier.speaker() != other.speaker() != ""
        if other in segments or is_speaker:
            turns = Timeline([*other.written(), *(x.cue for x in segments.get(other, ()))])
            kept = [x for x in own if not any(_takes(turn, x) for turn in turns.during(x.cue))]
            if len(kept) < len(own):
                left = counted(len(own) - len(kept), "interval")
                where = f"{file.path}: left {left} of {tier.name!r} empty"
                logger.info(printable(f"{where}, in which {other.name!r} may be speaking."))
            own = kept
    return own


def _takes(turn: Cue, segment: EmptySegment) -> bool:
    """Returns whether another speaker's interval shows the segment to be a pause."""
    cue = segment.cue
    lengths = turn.end - turn.start, cue.end - cue.start
    if turn.text.strip():
        return turn.overlap(cue) > min(lengths) / 2
    is_inside = cue.start <= turn.start and turn.end <= cue.end
    return is_inside or (segment.is_uncut and lengths[0] > _LONGEST_INTERVAL)


def _check_times(file: AnnotatedFile, track: Track, cue: Cue) -> None:
    if not min(0, file.parsed.start) <= cue.start < min(cue.end, track.end):
        raise InputError(
            f"{file.path}:{cue.line}: the segment runs from {cue.start:g} s to {cue.end:g} s, and "
            f"{track.recording} ends at {track.end:.2f} s. Correct the times, or the recording."
        )


def transcribe_segments(
    recognizer: Recognizer, file: AnnotatedFile, progress: Progress
) -> tuple[list[TierEdit], list[Utterance], float]:
    """Returns the edits that fill the segments, their utterances, and the seconds transcribed."""
    segments = _empty_segments(file)
    edits, written, seconds, rate = [], [], 0.0, recognizer.sample_rate
    for tier, found in segments.items():
        track, edit, utterances = file.tracks[tier], TierEdit(tier), []
        if any(segment.may_be_pause for segment in found):
            found = _audible(track, found)
        sounds = track.excerpts([segment.cue for segment in found], rate)
        results = recognizer.stream(sounds, rate, progress)
        for (cue, is_uncut, _), result in zip(found, results, strict=True):
            if isinstance(result, InputError):
                raise InputError(f"{file.path}:{cue.line}: {result}")
            seconds += result.duration
            if is_uncut:
                parts = at_pauses(result, cue, track.start_of(cue))
                edit.added += (part.cue for part in parts)
                utterances += parts
            elif result.text.strip():
                edit.filled.append(replace(cue, text=as_label(result.text)))
                utterances.append(in_segment(edit.filled[-1], result, track.start_of(cue)))
        if utterances:
            edits += [edit, *_with_words(file, tier, utterances, word_tiers.DRAFT)]
        written += utterances
        filled = f"wrote {counted(len(utterances), 'segment')}" if utterances else "nothing to fill"
        silent = sum(not (x.is_uncut or x.may_be_pause) for x in found) - len(edit.filled)
        rest = f"; heard nothing in {counted(silent, 'empty one')}" if silent > 0 else ""
        logger.info(printable(f"{file.path}, tier {tier.name!r}: {filled}{rest}."))
    return edits, written, seconds


def _audible(track: Track, segments: Sequence[EmptySegment]) -> list[EmptySegment]:
    """Returns the segments that are not quiet. Normalised alone, a pause is as loud as speech."""
    powers, rest = [], np.zeros(0, np.float32)
    for block in stream_audio(track.recording, RATE, channel=track.channel):
        block = np.append(rest, block)
        whole = len(block) - len(block) % _LEVEL_FRAME
        powers.append(block[:whole].reshape(-1, _LEVEL_FRAME).var(axis=1))
        rest = block[whole:]
    power = np.concatenate([*powers, [0.0]])
    is_loud = power > _QUIET * np.percentile(power, _LOUD_PERCENTILE)

    def frames(cue: Cue) -> slice:  # those that lie wholly in it
        start, end = ((x + track.origin) * RATE / _LEVEL_FRAME for x in (cue.start, cue.end))
        return slice(max(int(np.ceil(start)), 0), max(int(end), 0))

    return [segment for segment in segments if is_loud[frames(segment.cue)].any()]


def align_segments(
    recognizer: Recognizer, file: AnnotatedFile, progress: Progress
) -> tuple[list[TierEdit], list[tuple[float, Alignment]]]:
    """Returns the edits that time the words of the chosen tiers, and each alignment with its start.

    A segment is passed over if it has its words already, and has not changed since.
    """
    edits, alignments, rate = [], [], recognizer.sample_rate
    for tier, track in file.tracks.items():
        cues = sorted(_unaligned(file, tier), key=lambda cue: cue.start)
        for cue in cues:
            _check_times(file, track, cue)
        utterances = []
        for cue, sound in zip(cues, track.excerpts(cues, rate), strict=True):
            try:
                alignment = recognizer.align(sound, cue.text, rate, progress)
            except InputError as error:
                logger.warning(printable(f"{file.path}:{cue.line}: not aligned, as {error}"))
                continue
            alignments.append((track.start_of(cue), alignment))
            utterances.append(in_segment(cue, alignment, track.start_of(cue)))
        if utterances:
            edits += _with_words(file, tier, utterances, word_tiers.ALIGNED)
        aligned = f"aligned {len(utterances)} of {counted(len(cues), 'segment')} without word times"
        aligned = aligned if cues else "nothing to align"
        logger.info(printable(f"{file.path}, tier {tier.name!r}: {aligned}."))
    return edits, alignments


def _unaligned(file: AnnotatedFile, tier: Tier) -> Iterator[Cue]:
    if tier not in file.parsed.tiers:  # it was made from a tier of words
        return
    records = _word_tiers_of(file, tier).records()
    done = {(record.cue.start, record.cue.end): record for record in records}
    for cue in tier.written():
        record = done.get((cue.start, cue.end))
        if not (record and record.words and record.fits(cue.text)):
            yield cue


def _word_tiers_of(file: AnnotatedFile, tier: Tier) -> WordTiers:
    tiers = file.parsed.tiers
    if sum(other.name == tier.name for other in tiers) > 1:
        raise InputError(f"{file.path}: two tiers are called {tier.name!r}. Rename one.")
    found = (x for x in find_word_tiers(tiers) if x.transcript is tier and x.is_writable())
    return next(found, WordTiers({}, tier.name if tier in tiers else "", tier))


def _with_words(
    file: AnnotatedFile, tier: Tier, utterances: Sequence[Utterance], origin: str
) -> list[TierEdit]:
    """Returns the edits for the utterances' words, which take the place of earlier ones.

    Whatever someone has written or corrected there, or built other tiers on, stays instead.
    """
    group = _word_tiers_of(file, tier)
    records, names = group.records(), {one.name for one in group.tiers.values()}
    is_built_on = any(other.parent in names and other.cues for other in file.parsed.tiers)
    precious = [*group.by_hand(word_tiers.WORDS), *group.by_hand(word_tiers.RECORDS)]
    precious += [cue for one in group.tiers.values() for cue in one.cues if is_built_on]
    untouchable = Timeline(precious)
    free = [utterance for utterance in utterances if not untouchable.during(utterance.cue)]
    if kept := len(utterances) - len(free):
        cause = "they were corrected, or other tiers depend on them"
        logger.warning(
            printable(
                f"{file.path}: kept the earlier words of {counted(kept, 'segment')}: {cause}."
            )
        )
    spans = Timeline(utterance.cue for utterance in free)
    stale = {id(cue) for x in records if spans.during(x.cue) for cue in x.cues()}
    edits = word_edits(group, free, origin)
    for edit in edits:
        edit.removed = [cue for cue in edit.tier.cues if id(cue) in stale]
        staying = Timeline(cue for cue in edit.tier.cues if id(cue) not in stale)
        edit.added = [cue for cue in edit.added if not staying.during(cue)]
    return edits
