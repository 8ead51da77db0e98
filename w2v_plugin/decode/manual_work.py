"""Tells an ELAN file or a TextGrid that holds someone's work from an untouched result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from w2v_plugin.decode.annotated import AnnotatedFile, read_annotated
from w2v_plugin.decode.elan_writer import POINT_SECONDS
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import word_tiers
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.textgrid import TextGridFile
from w2v_plugin.prepare.word_tiers import WordTiers, find_word_tiers

# A tier's name with its participant, with a boundary, or with an annotation's times and text.
_Item = tuple[str, object]


def holds_manual_work(path: Path, original: AnnotatedFile | None = None) -> bool:
    """Returns whether a file has anything that neither a command wrote nor its `original` has.

    One that cannot be read may hold anything.
    """
    try:
        file = read_annotated(path, original.source.encoding if original else None)
    except InputError:
        return not path.is_file() or path.stat().st_size > 0
    known = set(_contents(original)) if original else set()
    for group in filter(WordTiers.is_writable, find_word_tiers(_all_tiers(file))):
        known.update(_written(group, file.parsed.tiers))
    return not known.issuperset(_contents(file))


def _all_tiers(file: AnnotatedFile) -> list[Tier]:
    points = file.parsed.point_tiers if isinstance(file.parsed, TextGridFile) else []
    return [*file.parsed.tiers, *points]


def _item(tier: Tier, cue: Cue, text: str | None = None) -> _Item:
    return tier.name, (cue.milliseconds(), (cue.text if text is None else text).strip())


def _contents(file: AnnotatedFile) -> Iterator[_Item]:
    """Yields the tiers, their annotations, and the boundaries between two empty intervals."""
    for tier in _all_tiers(file):
        yield tier.name, tier.participant
        yield from (_item(tier, cue) for cue in tier.cues)
        if not tier.parent:
            gaps = pairwise(gap.milliseconds() for gap in tier.gaps)
            yield from ((tier.name, end) for (_, end), (start, _) in gaps if end == start)


def _written(group: WordTiers, tiers: Sequence[Tier]) -> Iterator[_Item]:
    """Yields what the records show to be a command's work, on its own tiers and on the user's."""
    if not (transcript := group.transcript):
        return
    if not group.suffix:
        yield word_tiers.UTTERANCES, ""
    utterances = {cue.milliseconds(): cue for cue in transcript.written()}
    ours: set[int] = set()
    for record in group.records():
        utterance = utterances.get(record.cue.milliseconds())
        if utterance and record.fits(utterance.text) and not record.is_corrected():
            ours.update(map(id, record.cues()))
            if record.origin != word_tiers.ALIGNED:
                yield _item(transcript, utterance)
                # In ELAN, a new segment may need an empty one on each tier above it.
                yield from (_item(tier, utterance, "") for tier in tiers)
    extra, unspoken = (group.tier(role).cues for role in (word_tiers.EXTRA, word_tiers.UNSPOKEN))
    ours.update(id(cue) for cue in extra if cue.text == word_tiers.EXTRA_LABEL)
    ours.update(id(cue) for cue in unspoken if round(cue.end - cue.start, 3) <= POINT_SECONDS)
    for tier in group.tiers.values():
        yield tier.name, transcript.participant
        yield from (_item(tier, cue) for cue in tier.cues if id(cue) in ours)
