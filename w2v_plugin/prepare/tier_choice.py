"""Settles which tiers of a TextGrid or an ELAN file are transcripts: to read, or to fill.

Where the file leaves that open, the user is asked for `--tier`.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.audio_index import is_named
from w2v_plugin.prepare.cues import Tier
from w2v_plugin.prepare.report import option
from w2v_plugin.prepare.word_tiers import (
    WORDS,
    Timeline,
    WordTiers,
    find_word_tiers,
    without_word_tiers,
)


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W\d_])({words})(?![^\W\d_])", re.IGNORECASE)


_SPEAKER_TIER = re.compile(r"(speakers?|spk)([ _]?ids?)?", re.IGNORECASE)
# What the name of a tier or of its type says it holds. The short ones are Toolbox's and FLEx's.
_TEXT = _any_word(r"te?xt[eo]?|tx|trs|tra[n]?s[ck]ri\w*|utt|utterances?|orth?|orthogra\w*")
_COMMENTARY = _any_word(
    r"\w*translat\w*|transl|trad|tradu\w*|übersetzung|перевод|free|ft[a-z]?|fte?n|tf|lit|gl|gls|g[en]"
    r"|gloss\w*|glosas?|nt|notes?|notas?|comm?ent\w*|kommentar\w*|remarks?|title|gestures?|noises?"
)
_PARTS = _any_word(
    r"ref|id|segnum|words?|wd|morph\w*|mb|pos|ps|phones?|phonemes?|syllables?|tones?|paragraph"
)


def choose_tiers(path: Path, tiers: Sequence[Tier], patterns: Sequence[str]) -> list[Tier]:
    """Returns the tiers that --tier names, or else those that can only be transcripts.

    Each cue gets the speaker that a tier of speakers names, or else that of its own tier. A tier of
    words that our commands wrote counts only without its transcript or by its very name, and is
    then grouped into utterances.
    """
    groups = find_word_tiers(tiers)
    words = {
        group.tiers[WORDS]: group
        for group in groups
        if WORDS in group.tiers and (not group.transcript or group.tiers[WORDS].name in patterns)
    }
    choices = [*without_word_tiers(tiers, groups), *words]
    chosen = (
        _named(path, choices, patterns) if patterns else _only_transcripts(path, choices, groups)
    )
    chosen = [words[tier].as_utterances() if tier in words else tier for tier in chosen]
    turns = [c for t in tiers if _SPEAKER_TIER.fullmatch(t.name) for c in t.cues if c.text.strip()]
    turns.sort(key=lambda turn: turn.start)
    for tier in chosen:
        speaker = tier.speaker()
        for cue in tier.cues:
            middle = (cue.start + cue.end) / 2
            index = bisect.bisect(turns, middle, key=lambda turn: turn.start) - 1
            is_inside = index >= 0 and middle < turns[index].end
            cue.speaker = turns[index].text.strip() if is_inside else speaker
    return chosen


def passed_over(tiers: Sequence[Tier], chosen: Sequence[Tier]) -> list[Tier]:
    """Returns the user's tiers that have text and are not among the chosen ones."""
    names = {tier.name for tier in chosen}
    own = _written(without_word_tiers(tiers, find_word_tiers(tiers)))
    return [tier for tier in own if tier.name not in names]


def _written(tiers: Sequence[Tier]) -> list[Tier]:
    """Returns the tiers that have text, other than the names of speakers."""
    return [tier for tier in tiers if tier.written() and not _SPEAKER_TIER.fullmatch(tier.name)]


def _only_transcripts(path: Path, tiers: Sequence[Tier], groups: Sequence[WordTiers]) -> list[Tier]:
    chosen = _written(tiers)
    # A tier that was filled or aligned is a transcript, which shows what some others are not.
    if known := [tier for tier in chosen if any(tier is group.transcript for group in groups)]:
        chosen = [x for x in chosen if x in known or not _accompanies(x, known, tiers)]
    if len(chosen) > 1 and chosen != known and not _is_one_each(chosen):
        raise InputError(f"{path} has several tiers with text. {offer(chosen)}")
    return chosen


def _accompanies(tier: Tier, known: Sequence[Tier], tiers: Sequence[Tier]) -> bool:
    """Returns whether a tier surely holds no further speech, beside the `known` transcripts.

    Its name alone does not show that, as a speaker may be called Ge or Tone.
    """
    voice = _voice(tier)
    if voice and voice not in map(_voice, known):
        return not may_be_speech(tier) and any(
            _voice(x) == voice for x in tiers if may_be_speech(x)
        )
    is_dependent = tier.is_associated or tier.is_untimed
    for one in known:
        is_sibling = bool(tier.parent) and tier.parent == one.parent
        if tier.name == one.parent or tier.parent == one.name or (is_sibling and is_dependent):
            return True
    if may_be_speech(tier):
        return False
    segments, cues = Timeline(cue for one in known for cue in one.cues), tier.written()
    inside = sum(2 * sum(map(x.overlap, segments.during(x))) > x.end - x.start for x in cues)
    return is_dependent or tier.has_vocabulary or bool(voice) or 2 * inside > len(cues)


def _voice(tier: Tier) -> str:
    """Returns the speaker that a tier states, which its whole name does not."""
    return tier.participant or tier.name.partition("@")[2]


def choose_tiers_to_align(path: Path, tiers: Sequence[Tier], patterns: Sequence[str]) -> list[Tier]:
    """Returns the tiers that `prepare` would read or, if it would ask, that would be filled."""
    try:
        return choose_tiers(path, tiers, patterns)
    except InputError:
        if patterns or not (meant := _meant_for_transcripts(tiers)):
            raise
        return meant


def choose_tiers_to_fill(path: Path, tiers: Sequence[Tier], patterns: Sequence[str]) -> list[Tier]:
    """Returns the tiers that --tier names, or else those that can only be meant for a text."""
    own = without_word_tiers(tiers, find_word_tiers(tiers))
    chosen = _named(path, own, patterns) if patterns else _meant_for_transcripts(tiers)
    way_out = offer([tier for tier in own if not tier.is_untimed])
    if untimed := [tier.name for tier in chosen if tier.is_untimed]:
        raise InputError(
            f"{path}: the annotations of {untimed[0]!r} have no times of their own. {way_out}"
        )
    if not chosen:
        raise InputError(f"{path}: cannot tell which tiers to fill. {way_out}")
    return chosen


def _meant_for_transcripts(tiers: Sequence[Tier]) -> list[Tier]:
    """Returns the transcripts by the names of the tiers and of their types, or none if unclear."""
    groups = find_word_tiers(tiers)
    own = without_word_tiers(tiers, groups)
    timed = [tier for tier in own if not tier.is_untimed]
    possible = [tier for tier in timed if not _is_commentary(tier)]
    likely = list(filter(may_be_speech, possible))
    known = [group.transcript for group in groups]
    # ELAN gives every file a tier `default`, which often stays unused.
    divided = [tier for tier in timed if tier.cues or tier.gaps[1:]]
    used = [tier for tier in possible if tier in divided or not divided]
    for chosen in (
        [tier for tier in timed if tier in known or (tier in likely and _says(_TEXT, tier.name))],
        [tier for tier in likely if _says(_TEXT, tier.kind)],
        used if all(tier in likely and not tier.parent for tier in used) else [],
    ):
        is_clear = len(chosen) == 1 or _is_one_each(chosen) or set(chosen) <= set(known)
        voices = {tier.participant for tier in used if tier in likely} - {""}
        if chosen and is_clear and voices <= {tier.participant for tier in chosen}:
            return chosen
    return []


def may_be_speech(tier: Tier) -> bool:
    """Returns whether nothing says that the tier holds something other than utterances."""
    return not (_is_commentary(tier) or _says(_PARTS, tier.name))


def _is_commentary(tier: Tier) -> bool:
    is_named_so = _says(_COMMENTARY, tier.name) or _says(_COMMENTARY, tier.kind)
    return is_named_so or tier.has_vocabulary or bool(_SPEAKER_TIER.fullmatch(tier.name))


def _says(pattern: re.Pattern[str], name: str) -> bool:
    """Returns whether a name has such a word, before the speaker's name in `tx@Ana`."""
    return bool(pattern.search(name.partition("@")[0]))


def _is_one_each(tiers: Sequence[Tier]) -> bool:
    """Returns whether the tiers are of one type, and each has a participant of its own."""
    participants = {tier.participant for tier in tiers} - {""}
    return len(participants) == len(tiers) and len({tier.kind for tier in tiers}) == 1


def _named(path: Path, tiers: Sequence[Tier], patterns: Sequence[str]) -> list[Tier]:
    if chosen := [tier for tier in tiers if any(is_named(tier.name, x) for x in patterns)]:
        return chosen
    raise InputError(f"{path} has none of the tiers that --tier names. {offer(tiers)}")


def offer(tiers: Sequence[Tier]) -> str:
    """Returns the end of a message, which lists a --tier for each of the tiers."""
    lines = []
    for tier in tiers:
        texts = [" ".join(cue.text.split()) for cue in tier.written()]
        example = f", such as {texts[0][:40]!r}" if texts else ""
        lines.append(f"\n  {option('--tier', tier.name)}  ({len(texts)} with text{example})")
    return "Name each tier that holds a transcript:" + "".join(lines)
