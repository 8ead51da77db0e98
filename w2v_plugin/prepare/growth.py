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
from w2v_plugin.prepare import Clip, Splits, grouped
from w2v_plugin.prepare.annotation_formats import ANNOTATION_SUFFIXES
from w2v_plugin.prepare.audio_index import suffix_of
from w2v_plugin.prepare.cleaning import UNINTELLIGIBLE
from w2v_plugin.prepare.earlier import stamp_of
from w2v_plugin.prepare.lineage import Descent, Lineage, holds_most_of, lacks_place
from w2v_plugin.prepare.report import Findings, count

# A trial on a few clips must not decide the validation split of the whole corpus.
_LEAST_KNOWN_SHARE = 0.1
_LINE = re.compile(r"(:\d+|, row \d+)?( from [\d.]+ to [\d.]+ s)?$")
_CLASH = "overlaps a clip of another split"
_POSSIBLE_CLASH = "may overlap a clip of another split, whose times are not known"
_DRAFT = "a model's uncorrected draft, where a person has given the text"
_TAKEN_OUT = "you took it out of the manifests that `w2v prepare` wrote"
_STALE = "a newer file gave these clips; save this one again if it is to count"

_Traced = Sequence[tuple[Clip, Descent]]
_Versions = set[tuple[str, str]]  # earlier files, each with a file that it is now


@dataclass
class Revision:
    """The changes to the earlier clips, apart from corrected texts, which are made in place."""

    added: list[Clip] = field(default_factory=list)
    successors: dict[int, list[Clip]] = field(default_factory=dict)  # by an earlier clip's id
    known: int = 0
    corrected: set[int] = field(default_factory=set)  # the ids of the clips as they are now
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
        unchanged = len(left - self.corrected) - len(added)
        return (
            f"Added {count(len(added), 'clip')} ({minutes:.1f} min{places}), corrected "
            f"{len(left & self.corrected)} and removed {self.removed}. Unchanged: "
            f"{count(unchanged, 'earlier clip')}."
        ) + f" Of those read, {self.known} were there already." * bool(self.known)


def set_drafts_aside(
    lineage: Lineage, clips: Sequence[Clip], findings: Findings
) -> tuple[list[Clip], list[tuple[Clip, Clip]]]:
    """Returns the clips without drafts of what a person has labelled, and each label and draft."""
    kept, covered = [], []
    for clip in clips:
        if labels := lineage.labels_under(clip) if clip.is_draft else []:
            covered += [(old, clip) for old in labels]
            if clip.text and not clip.excluded:
                findings.left_out[_DRAFT].append(
                    f"{clip.where} and {labels[0].origin.where or labels[0].where}"
                )
        else:
            kept.append(clip)
    return kept, covered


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
    read, covered = set_drafts_aside(lineage, [*clips, *declined], findings)
    files = _Files(lineage, [*clips, *declined], covered, is_partial)
    # Clips of the same speakers show which files were read again, and in those names may change.
    for _ in range(2):
        traced: _Traced = list(zip(read, lineage.trace(read, files.may_hold), strict=True))
        files.find_versions(traced)
    revision, fixed = Revision(), set(map(id, frozen))
    drafted = {id(old) for old, _ in covered}
    spared = set(fixed)
    gone: dict[int, tuple[str, str]] = {}  # why an earlier clip goes, and the place that says so
    stale: dict[str, None] = {}

    for clip, (parents, is_exact, clash) in traced:
        present = [x for x in parents if not x.origin.is_removed and id(x) not in fixed]
        # A correction among drafts has the model's boundaries, which may cut into a neighbour.
        present = [x for x in present if id(x) not in drafted or holds_most_of(clip, x)]
        if files.is_stale(clip, parents):
            spared.update(map(id, parents))
            stale[_file(clip)] = None
        elif clip.excluded:
            spared.update(map(id, parents if is_exact else lineage.overlapping(clip)))
        elif not clip.text:
            if UNINTELLIGIBLE.search(clip.origin.text):
                cause = f"unintelligible at {clip.where}"
                gone |= dict.fromkeys(map(id, present), (cause, clip.origin.where))
        elif clash:
            spared.update(map(id, parents))
            _note_clash(clip, clash, findings)
        elif not present and not fixed.isdisjoint(map(id, parents)):
            findings.left_out[_TAKEN_OUT].append(clip.where)
        elif not present:
            if parents:
                clip.split, clip.is_earlier = parents[0].split, True
                heading = "In the split that an earlier clip in their place had"
                findings.lists[heading].append(f"{clip.where} ({clip.split})")
            revision.added.append(clip)
        elif is_exact:
            spared.update(map(id, parents))
            _update(present, clip, revision, findings)
        else:
            gone |= dict.fromkeys(map(id, present), ("", ""))
            _succeed(present[0], clip, revision)
            merged = f", in place of {len(present)} clips" * (len(present) > 1)
            findings.lists["New times"].append(f"{clip.where} ({clip.split}{merged})")
    if stale:
        findings.lists[f"Not used ({_STALE})"] += stale

    for old in (x for x in lineage.earlier if id(x) not in spared and not x.origin.is_removed):
        if id(old) not in drafted and (file := files.version_of(old)):
            gone.setdefault(id(old), ("no longer in its file", file))
        if id(old) not in gone:
            files.note_if_replaced(old)
            continue
        cause, place = gone[id(old)]
        if not revision.successors.setdefault(id(old), []) and cause:
            revision.removed += 1
            findings.lists["Removed"].append(f"{old.origin} from {old.split}: {cause}")
            old.origin = old.origin._replace(where=place)  # so that no older file brings it back
    return revision


class _Files:
    """Knows which of the files that were read are versions of the earlier clips' files."""

    def __init__(
        self,
        lineage: Lineage,
        read: Sequence[Clip],
        covered: Sequence[tuple[Clip, Clip]],
        is_partial: bool,
    ) -> None:
        self._lineage, self._is_partial = lineage, is_partial
        self._read = set(map(_file, read))
        self._voices = {(lineage.recording(clip), clip.speaker) for clip in read}
        self._with_drafts = {_file(clip) for clip in read if clip.is_draft}
        self._redrafted = {(_file(old), _file(draft)) for old, draft in covered}
        self._versions: dict[str, list[str]] = {}
        self._stale: _Versions = set()

    def find_versions(self, traced: _Traced) -> None:
        versions = _versions(self._lineage.earlier, traced)
        self._stale = {(old, new) for old, new in versions if stamp_of(old)[1:] > stamp_of(new)[1:]}
        self._versions = grouped(sorted(versions - self._stale))

    def is_stale(self, clip: Clip, parents: Sequence[Clip]) -> bool:
        """Returns whether the clip would undo what a newer copy of its file has changed."""
        return bool(self._stale) and any((_file(x), _file(clip)) in self._stale for x in parents)

    def version_of(self, old: Clip) -> str:
        """Returns the file that was read in which an earlier clip has to be, if there is one."""
        news = self._versions.get(_file(old), ()) if self._versions else ()
        return next((new for new in news if self._speaks_for(new, old)), "")

    def may_hold(self, old: Clip) -> bool:
        """Returns whether a version of the clip's file was read, or a file of the same path."""
        return bool(self.version_of(old)) or self._is_path_read(old)

    def note_if_replaced(self, old: Clip) -> None:
        """Marks a clip if another file has taken its file's name, which thus cannot remove it."""
        if self._is_path_read(old) and not self._is_partial:
            where = f"{old.origin.where} (an earlier file of this name)"
            old.origin = old.origin._replace(where=where)

    def _is_path_read(self, old: Clip) -> bool:
        return (file := _file(old)) in self._read and self._speaks_for(file, old)

    def _speaks_for(self, new: str, old: Clip) -> bool:
        """Returns whether a file's lack of an earlier clip would mean that someone deleted it."""
        if self._is_partial and (self._lineage.recording(old), old.speaker) not in self._voices:
            return False
        if old.is_draft or new not in self._with_drafts:
            return True
        # A model may have written the file anew, and then it never had a person's clips.
        return new == _file(old) and (new, new) not in self._redrafted


def _note_clash(clip: Clip, other: Clip, findings: Findings) -> None:
    cause = _POSSIBLE_CLASH if lacks_place(other) else _CLASH
    findings.left_out[cause].append(
        f"{clip.where} and {other.origin.where or other.where} ({other.split})"
    )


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
    if is_corrected or is_replaced:
        revision.corrected.update(map(id, olds))
    revision.known += not (is_corrected or is_replaced)
    for old in olds:
        excerpt = old.origin.excerpt
        if old.origin.stamp != clip.origin.stamp:
            old.audio, old.samples, old.rate, excerpt = clip.audio, clip.samples, clip.rate, 0
            old.is_stored = False
        if is_corrected:
            old.text, old.lines = clip.text, None
        old.is_draft = clip.is_draft
        old.where, old.speaker = clip.where, clip.speaker or old.speaker
        source = old.origin.source or clip.origin.source
        old.origin = clip.origin._replace(source=source, excerpt=excerpt)


def _succeed(old: Clip, clip: Clip, revision: Revision) -> None:
    clip.split, clip.corpus, clip.is_earlier = old.split, old.corpus, True
    clip.origin = clip.origin._replace(source=old.origin.source or clip.origin.source)
    revision.successors.setdefault(id(old), []).append(clip)
    revision.corrected.add(id(clip))


def _file(clip: Clip) -> str:
    return _LINE.sub("", clip.origin.where, count=1)


def _versions(earlier: Sequence[Clip], traced: _Traced) -> _Versions:
    """Returns the earlier files that have been read again, each with the file that it is now.

    The two must share clips, since a name may be used again for other clips. Only an annotation
    file is known in a copy: a table elsewhere may well hold just a few corrections.
    """
    shared = Counter((_file(old), _file(new)) for new, descent in traced for old in descent.parents)
    sizes = Counter(_file(old) for old in earlier if shared and not old.origin.is_removed)

    def is_copy(old: str, new: str) -> bool:
        is_alike = (
            os.path.basename(old) == os.path.basename(new) or 2 * shared[old, new] > sizes[old]
        )
        return is_alike and suffix_of(old) == suffix_of(new) in ANNOTATION_SUFFIXES

    return {(old, new) for old, new in shared if old == new or is_copy(old, new)}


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


def note_dropped(earlier: Sequence[Clip], descents: Sequence[Descent], findings: Findings) -> None:
    """Counts and lists the earlier clips in whose place --overwrite has no clip, by source."""
    kept = {id(old) for descent in descents for old in descent.parents}
    dropped = grouped((old.origin.source, old) for old in earlier if id(old) not in kept)
    for source, olds in dropped.items():
        clips = count(len(olds), "earlier clip") + f" of {source}" * bool(source)
        heading = f"Removed {clips}, which this command does not give"
        findings.lists[heading] += [f"{x.origin.where or x.where} ({x.split})" for x in olds]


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
            _note_clash(clip, clash, findings)
            continue
        if role := roles.get(id(clip), ""):
            clip.split, clip.is_earlier = clip.split if role_of(clip.split) == role else role, True
        kept.append(clip)
    findings.notes.append(
        f"Kept {count(len(roles), 'clip')} in the splits of the earlier run, and held out no "
        "others. To divide the clips anew, give another --seed or --valid-share."
    )
    return kept
