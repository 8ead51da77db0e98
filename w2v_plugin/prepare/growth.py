"""Grows a corpus so that every earlier clip stays in its split.

`revise` brings earlier clips up to date with sources that were read again, for `--add` and for a
prepared folder among the sources. `keep_splits` is for `--overwrite`, where the sources alone say
which clips there are. Both follow the same `Lineage`.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from w2v_plugin.corpus.split import role_of
from w2v_plugin.prepare import Clip, Splits
from w2v_plugin.prepare.annotation_formats import ANNOTATION_SUFFIXES
from w2v_plugin.prepare.audio_index import suffix_of
from w2v_plugin.prepare.cleaning import UNINTELLIGIBLE
from w2v_plugin.prepare.earlier import stamp_of
from w2v_plugin.prepare.lineage import Descent, Lineage
from w2v_plugin.prepare.report import Findings, count

# A trial on a few clips must not decide the validation split of the whole corpus.
_LEAST_KNOWN_SHARE = 0.1
_LINE = re.compile(r"(:\d+|, row \d+)?( from [\d.]+ to [\d.]+ s)?$")
_CLASH = "overlaps a clip of another split"
_TAKEN_OUT = "you took it out of the manifests that `w2v prepare` wrote"
_STALE = "a newer file gave these clips; save this one again if it is to count"

_Traced = Sequence[tuple[Clip, Descent]]


@dataclass
class Revision:
    """The changes to the earlier clips, apart from corrected texts, which are made in place."""

    added: list[Clip] = field(default_factory=list)
    successors: dict[int, list[Clip]] = field(default_factory=dict)  # by an earlier clip's id
    known: int = 0
    corrected: int = 0
    removed: int = 0

    def apply(self, clips: Sequence[Clip]) -> list[Clip]:
        """Returns earlier clips, each replaced by those that take its place."""
        return [new for old in clips for new in self.successors.get(id(old), [old])]

    def describe(self, clips: Sequence[Clip]) -> str:
        """Returns a line for the report, given the `clips` that are left in the end."""
        left = set(map(id, clips))
        added = [clip for clip in self.added if id(clip) in left]
        sides = Counter(role_of(clip.split or "train") or clip.split for clip in added)
        places = "".join(f", {number} to {side}" for side, number in sides.items())
        minutes = sum(clip.seconds for clip in added) / 60
        return (
            f"Added {count(len(added), 'clip')} ({minutes:.1f} min{places}), corrected "
            f"{self.corrected} and removed {self.removed}. {self.known} were there already."
        )


def revise(
    lineage: Lineage,
    clips: Sequence[Clip],
    declined: Sequence[Clip],
    frozen: Iterable[Clip],
    is_partial: bool,
    findings: Findings,
) -> Revision:
    """Returns how `clips` change the earlier ones, of which the `frozen` ones may not change.

    `declined` clips were read too, but a filter excludes them or they have no usable text.
    `is_partial` says that files may hold tiers or rows that were not read.
    """
    read = [*clips, *declined]
    traced: _Traced = list(zip(read, lineage.trace(read), strict=True))
    versions = _versions(lineage.earlier, traced)
    traced = _without_stale(traced, versions, findings)
    files = {id(old): _file(old) for old in lineage.earlier} if versions else {}
    revision, fixed = Revision(), set(map(id, frozen))
    spared = set(fixed)
    gone: dict[int, str] = {}  # why an earlier clip goes, unless it is spared

    for clip, (parents, is_exact, clash) in traced:
        if clip.excluded:
            spared.update(map(id, parents if is_exact else lineage.overlapping(clip)))
        elif not clip.text:
            if UNINTELLIGIBLE.search(clip.origin.text):
                gone |= dict.fromkeys(map(id, parents), f"unintelligible at {clip.where}")
        elif clash or (parents and fixed.issuperset(map(id, parents))):
            spared.update(map(id, parents))
            other = f" and {clash.where} ({clash.split})" if clash else ""
            findings.left_out[_CLASH if clash else _TAKEN_OUT].append(clip.where + other)
        elif not parents:
            revision.added.append(clip)
        elif is_exact:
            spared.update(map(id, parents))
            _update([old for old in parents if id(old) not in fixed], clip, revision, findings)
        else:
            parents = [old for old in parents if id(old) not in fixed]
            gone |= dict.fromkeys(map(id, parents), "")
            _succeed(parents[0], clip, revision)
            revision.corrected += 1
            findings.lists["New times"].append(f"{clip.where} ({clip.split})")

    voices = {(lineage.recording(clip), clip.speaker) for clip, _ in traced}
    reread = {old for old, _ in versions}
    for old in (old for old in lineage.earlier if id(old) not in spared):
        was_read = not is_partial or (lineage.recording(old), old.speaker) in voices
        if was_read and files.get(id(old)) in reread:
            gone.setdefault(id(old), "no longer in its file")
        if id(old) in gone and not revision.successors.setdefault(id(old), []) and gone[id(old)]:
            revision.removed += 1
            findings.lists["Removed"].append(f"{old.origin} from {old.split}: {gone[id(old)]}")
    return revision


def _update(olds: Sequence[Clip], clip: Clip, revision: Revision, findings: Findings) -> None:
    """Updates earlier clips from one with the same times.

    A label changes only if the source's text has, so that the user's own edit of it stays.
    """
    first = olds[0]
    is_corrected = first.origin.text not in (clip.origin.text, clip.text)
    is_corrected &= clip.text != first.text
    if is_corrected:
        change = f"{clip.where} ({first.split}): {first.text!r} is now {clip.text!r}"
        findings.lists["Corrected"].append(change)
    if is_replaced := first.origin.stamp[:1] != clip.origin.stamp[:1]:
        findings.lists["Read again, as the audio has changed"].append(clip.where)
    if role_of(clip.split or "train") not in ("train", role_of(first.split)):
        heading = "Left in their splits, though the source now names another"
        findings.lists[heading].append(f"{clip.where} ({first.split})")
    revision.corrected += is_corrected or is_replaced
    revision.known += not (is_corrected or is_replaced)
    for old in olds:
        excerpt = old.origin.excerpt
        if old.origin.stamp != clip.origin.stamp:
            old.audio, old.samples, old.rate, excerpt = clip.audio, clip.samples, clip.rate, 0
            old.is_stored = False
        if is_corrected:
            old.text, old.lines = clip.text, None
        old.where, old.speaker = clip.where, clip.speaker or old.speaker
        source = old.origin.source or clip.origin.source
        old.origin = clip.origin._replace(source=source, excerpt=excerpt)


def _succeed(old: Clip, clip: Clip, revision: Revision) -> None:
    clip.split, clip.corpus, clip.is_earlier = old.split, old.corpus, True
    clip.origin = clip.origin._replace(source=old.origin.source or clip.origin.source)
    revision.successors.setdefault(id(old), []).append(clip)


def _file(clip: Clip) -> str:
    return _LINE.sub("", clip.origin.where, count=1)


def _versions(earlier: Sequence[Clip], traced: _Traced) -> set[tuple[str, str]]:
    """Returns the earlier files that have been read again, each with the file that it is now.

    The two must share clips, since a name may be used again for other clips. Only an annotation
    file is known in a copy: a table elsewhere may well hold just a few corrections.
    """
    shared = Counter((_file(old), _file(new)) for new, descent in traced for old in descent.parents)
    sizes = Counter(map(_file, earlier)) if shared else Counter()

    def is_copy(old: str, new: str) -> bool:
        is_alike = (
            os.path.basename(old) == os.path.basename(new) or 2 * shared[old, new] > sizes[old]
        )
        return is_alike and suffix_of(old) == suffix_of(new) in ANNOTATION_SUFFIXES

    return {(old, new) for old, new in shared if old == new or is_copy(old, new)}


def _without_stale(traced: _Traced, versions: set[tuple[str, str]], findings: Findings) -> _Traced:
    """Leaves out files that would undo the corrections in a newer copy, and their `versions`."""
    stale = {new for old, new in versions if stamp_of(old)[1:] > stamp_of(new)[1:]}
    if not stale:
        return traced
    versions -= {(old, new) for old, new in versions if new in stale}
    findings.lists[f"Not used ({_STALE})"] += sorted(stale)
    return [(clip, descent) for clip, descent in traced if _file(clip) not in stale]


def extend_splits(splits: Splits, revision: Revision, findings: Findings) -> Splits:
    """Returns a folder's revised splits, with each added clip in its own and in its subset."""
    result = {name: revision.apply(clips) for name, clips in splits.items()}
    subsets: dict[tuple[str, str], dict[str, None]] = {}  # of each source and role
    for name, clips in splits.items():
        if role_of(name) not in ("", name):
            for source in {clip.origin.source for clip in clips}:
                subsets.setdefault((source, role_of(name)), {})[name] = None
    for clip in revision.added:
        clip.split = clip.split or "train"
        names, role = [clip.split], role_of(clip.split)
        if role != clip.split and (role in ("train", "valid") or role in splits):
            names.append(role)
        elif role in splits and any(role == other for _, other in subsets):
            own = list(subsets.get((clip.origin.source, role), ()))
            names.append(own[0] if len(own) == 1 else f"{role}_{clip.corpus}")
        for name in names:
            result.setdefault(name, []).append(clip)
    if emptied := [name for name, clips in result.items() if not clips]:
        findings.notes.append(f"No clip is left in {' and '.join(emptied)}.")
    return {name: clips for name, clips in result.items() if clips}


def is_same_corpus(descents: Sequence[Descent]) -> bool:
    return sum(bool(descent.parents) for descent in descents) >= _LEAST_KNOWN_SHARE * len(descents)


def keep_splits(
    clips: Sequence[Clip], descents: Sequence[Descent], findings: Findings
) -> list[Clip] | None:
    """Puts clips in the splits that an earlier run chose for them, and returns those that remain.

    A split that the source itself names still counts. Returns None, and changes nothing, if that
    would leave no training clip, or no validation clip of the earlier run's choice.
    """
    has_valid = {clip.corpus for clip in clips if role_of(clip.split) == "valid"}
    roles: dict[int, str] = {}
    for clip, descent in zip(clips, descents, strict=True):
        is_open = not clip.split or (
            role_of(clip.split) == "train" and clip.corpus not in has_valid
        )
        if is_open and descent.parents and (role := role_of(descent.parents[0].split)):
            roles[id(clip)] = role
    sides = {roles.get(id(clip)) or role_of(clip.split or "train") for clip in clips}
    if "valid" not in roles.values() or "train" not in sides:
        return None
    kept = []
    for clip, descent in zip(clips, descents, strict=True):
        if clash := descent.clash:
            findings.left_out[_CLASH].append(f"{clip.where} and {clash.origin} ({clash.split})")
            continue
        if role := roles.get(id(clip), ""):
            clip.split, clip.is_earlier = clip.split if role_of(clip.split) == role else role, True
        kept.append(clip)
    findings.notes.append(
        f"Kept {count(len(roles), 'clip')} in the splits of the earlier run, and held out no "
        "others. To divide the clips anew, give another --seed or --valid-share."
    )
    return kept
