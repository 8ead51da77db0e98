"""Tells which earlier clip each newly read one is, or takes the place of.

A clip is its recording, channel and times. The file of its text does not count, as that may be a
corrected copy. All three ways to grow a corpus ask here: `--add`, a prepared folder among the
sources, and `--overwrite`. Clips that were removed count too, as their places keep their splits.
"""

from __future__ import annotations

import filecmp
import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from w2v_plugin.audio.headers import Header
from w2v_plugin.corpus.duplicates import find_same_sound
from w2v_plugin.corpus.manifest import CONVERTED, prepared_name
from w2v_plugin.corpus.provenance import ClipKeys
from w2v_plugin.corpus.split import role_of
from w2v_plugin.prepare import TOUCH_SECONDS, Clip, grouped
from w2v_plugin.prepare.earlier import stamp_of
from w2v_plugin.prepare.locating import find_starts
from w2v_plugin.prepare.output import STEM_LENGTH
from w2v_plugin.prepare.report import Findings

_Recordings = list[list[Clip]]


class Descent(NamedTuple):
    """How a clip relates to the earlier ones. A wholly new clip has no `parents`."""

    parents: Sequence[Clip] = ()  # the earlier clips that it is or replaces, the removed ones last
    is_exact: bool = False  # whether it has their very times, and they are still there
    clash: Clip | None = None  # one of another split than this clip's, which it may overlap


class Lineage:
    """The earlier clips, by their places in their recordings."""

    def __init__(self, earlier: Sequence[Clip]) -> None:
        self.earlier = earlier
        self._key = cache(ClipKeys())
        self._unplaced: dict[str, list[Clip]] = {}  # by the recording that they may be cut from
        self._index()

    def _index(self) -> None:
        self._by_recording = grouped((self.recording(clip), clip) for clip in self.earlier)
        present = (clip for clip in self.earlier if not clip.origin.is_removed)
        self._by_place = grouped((self._place(clip), clip) for clip in present)

    def recording(self, clip: Clip) -> str:
        return self._key(clip.origin.recording)

    def _place(self, clip: Clip) -> tuple[object, ...]:
        times = (round(1000 * time) for time in _times(clip) if time < math.inf)
        return self.recording(clip), clip.origin.channel, *times

    def has_recording(self, clip: Clip) -> bool:
        return bool(self.earlier) and self.recording(clip) in self._by_recording

    def vacated(self, clips: Sequence[Clip]) -> list[Clip]:
        """Returns an earlier clip for each place that none of `clips` has."""
        ids = set(map(id, clips))
        gone = (old for old in self.earlier if id(old) not in ids and not lacks_place(old))
        places = grouped((self._place(old), old) for old in gone)
        taken = set(map(self._place, clips)) if places else set()
        return [olds[0] for place, olds in places.items() if place not in taken]

    def headers(self, clips: Sequence[Clip]) -> dict[str, Header]:
        """Returns the headers of those recordings that have not changed since they were read."""
        headers = {}
        for clip in filter(self.has_recording, clips):
            if clip.audio == clip.origin.recording and clip.audio not in headers:
                for old in self._by_recording[self.recording(clip)]:
                    if old.origin.header and old.origin.stamp == clip.origin.stamp:
                        headers[clip.audio] = Header(*old.origin.header)
                        break
        return headers

    def is_known(self, clip: Clip) -> bool:
        """Returns whether the clip's sound is an earlier clip's, so that it need not be read."""
        same = self._by_place.get(self._place(clip), ()) if self.earlier else ()
        return any(old.origin.stamp == clip.origin.stamp for old in same)

    def follow_recordings(self, clips: Sequence[Clip], findings: Findings) -> None:
        """Notes which recordings of `clips` are earlier ones elsewhere, or take their names."""
        if not self.earlier:
            return
        recordings = grouped((self.recording(clip), clip) for clip in clips)
        unknown, is_changed = [], False
        for key, news in recordings.items():
            if not news[0].origin.stamp:
                continue
            if not (olds := self._by_recording.get(key)):
                unknown.append(news)
            elif _name_and_size(olds[0]) != _name_and_size(news[0]) and not _share_text(olds, news):
                # The name was used again. Clips that were cut from its last bearer stay.
                for old in (old for old in olds if prepared_name(old.audio)):
                    old.origin = old.origin._replace(
                        recording=old.audio, start=None, end=None, header=()
                    )
                    is_changed = True
        unnamed = [olds for key, olds in self._by_recording.items() if key not in recordings]
        for olds, news in _same_recordings(unnamed, unknown):
            before, now, is_changed = olds[0].origin.recording, news[0].origin, True
            findings.lists["Taken for the same recording"].append(f"{before} is {now.recording}")
            for old in olds:
                old.origin = old.origin._replace(recording=now.recording, stamp=now.stamp)
                if old.audio == before and not stamp_of(before):
                    old.audio = now.recording
        if is_changed:
            self._index()

    def recognise_cuts(self, clips: Sequence[Clip], findings: Findings) -> None:
        """Gives their places to earlier clips that were cut without a record of the times.

        Such a clip is one of `clips`, which have been cut, if it has the same sound. Failing that,
        it is the only one with its text from a recording of the same name, or its samples are
        found in that recording.
        """
        olds = [x for x in self.earlier if lacks_place(x) and x.split and not x.origin.is_removed]
        if not olds or not clips:
            return
        labelled = [clip for clip in clips if not clip.is_draft]
        _match_sounds(olds, labelled)
        self._index()
        rest = [clip for clip in labelled if self._place(clip) not in self._by_place]
        texts = grouped(((_stem(clip), clip.text), clip) for clip in rest)
        for key, same in grouped(((_stem(x), x.text), x) for x in olds if lacks_place(x)).items():
            if len(same) == len(texts.get(key, ())) == 1:
                _take_place(same[0], texts[key][0], ())
        lost = grouped((_stem(x), x) for x in olds if lacks_place(x) and not x.origin.where)
        parts = [clip for clip in clips if clip.origin.start is not None and _stem(clip) in lost]
        for clip in {(self.recording(x), x.origin.channel): x for x in parts}.values():
            _match_samples(list(filter(lacks_place, lost[_stem(clip)])), clip)
        self._index()
        lost = {stem: list(filter(lacks_place, some)) for stem, some in lost.items()}
        self._unplaced = {
            self.recording(x): lost[_stem(x)] for x in filter(self.has_recording, parts)
        }
        if unsure := [old for stem in dict.fromkeys(map(_stem, parts)) for old in lost[stem]]:
            heading = "Not found in the recording of their name, so check that they are not stale"
            findings.lists[heading] += [f"{old.where} ({old.split})" for old in unsure]

    def trace(self, clips: Sequence[Clip], is_read_again: Callable[[Clip], bool]) -> list[Descent]:
        """Returns the descent of each of the clips, which must have been measured.

        `is_read_again` says of an earlier clip that it is among `clips` if it still exists. Then
        another speaker's clip may take its place, unless one of its own speaker is there.
        """
        places = list(map(self._place, clips))
        unmoved = {id(old) for place in places for old in self._by_place.get(place, ())}
        recordings = grouped((self.recording(x), x) for x in filter(self.has_recording, clips))

        def is_vacant(old: Clip) -> bool:
            news = recordings[self.recording(old)]
            is_gone = old.origin.is_removed or is_read_again(old)
            return is_gone and not any(_overlap(old, x) and _may_be_one(old, x) for x in news)

        descents = []
        for clip, place in zip(clips, places, strict=True):
            if same := self._by_place.get(place):
                descents.append(Descent(same, is_exact=True))
                continue
            heard = self.overlapping(clip)
            free = [old for old in heard if id(old) not in unmoved]
            parents = [x for x in free if _may_be_one(x, clip) or self._place(x) == place]
            parents = parents or list(filter(is_vacant, free))
            parents.sort(
                key=lambda x: (x.origin.is_removed, self._place(x) != place, -_overlap(x, clip))
            )
            side = role_of(parents[0].split if parents else clip.split or "train")
            unplaced = () if parents else self._unplaced.get(self.recording(clip), ())
            # Two speakers who talked at once may have been in two splits all along.
            clashes = (
                old
                for old in (*heard, *unplaced)
                if old.split and role_of(old.split) != side
                if not any(parent is not old and _overlap(parent, old) for parent in parents)
            )
            clash = next(clashes, None)
            descents.append(
                Descent([x for x in parents if clash or role_of(x.split) == side], False, clash)
            )
        return descents

    def overlapping(self, clip: Clip) -> list[Clip]:
        """Returns the earlier clips in which some of this one is heard."""
        return [x for x in self._by_recording.get(self.recording(clip), ()) if _overlap(x, clip)]

    def labels_under(self, draft: Clip) -> list[Clip]:
        """Returns the earlier clips with a person's text that a draft would replace or overlap."""
        olds = self._by_place.get(self._place(draft)) or [
            *self.overlapping(draft),
            *self._unplaced.get(self.recording(draft), ()),
        ]
        return [old for old in olds if not old.is_draft]


def _times(clip: Clip) -> tuple[float, float]:
    return clip.origin.start or 0.0, clip.origin.end or math.inf


def _overlap(one: Clip, other: Clip) -> float:
    """Returns the seconds that two clips of one recording share, or 0 if they merely touch."""
    (start, end), (other_start, other_end) = _times(one), _times(other)
    shared = min(end, other_end) - max(start, other_start)
    if shared <= 0 or len({one.origin.channel, other.origin.channel} - {None}) > 1:
        return 0
    touch = min(TOUCH_SECONDS, (end - start) / 2, (other_end - other_start) / 2)
    return shared if shared > touch + 1e-6 else 0


def holds_most_of(clip: Clip, old: Clip) -> bool:
    """Returns whether more than half of an earlier clip is heard in the other."""
    return 2 * _overlap(clip, old) > old.seconds


def _may_be_one(one: Clip, other: Clip) -> bool:
    """Returns whether no two people are known to speak. --separate-speakers adds a prefix."""
    return len({clip.speaker.rpartition("/")[2] for clip in (one, other)} - {""}) < 2


def _name_and_size(clip: Clip) -> tuple[object, ...]:
    return os.path.basename(clip.origin.recording), *clip.origin.stamp[:1]


def _same_recordings(
    earlier: _Recordings, later: _Recordings
) -> list[tuple[list[Clip], list[Clip]]]:
    """Pairs the recordings that were moved, copied or renamed, each given as its clips.

    They have the same size. Namesakes have the same bytes if both exist. Where the earlier path is
    gone, the name may be any, and the time of change or a text must single out the pair.
    """
    pairs = []
    by_name = grouped((_name_and_size(olds[0]), olds) for olds in earlier)
    for news in later:
        candidates = by_name.get(_name_and_size(news[0]), [])
        if olds := next((x for x in _likely(candidates, news) if _is_same(x, news)), None):
            candidates.remove(olds)
            pairs.append((olds, news))
    sizes = {news[0].origin.stamp[:1] for news in later}
    alike = (olds for olds in earlier if olds[0].origin.stamp[:1] in sizes)
    gone = [olds for olds in alike if not stamp_of(olds[0].origin.recording)]
    signs: list[Callable[[list[Clip]], Iterable[object]]] = [
        lambda clips: [(clips[0].origin.stamp, text) for text in _texts(clips)],
        lambda clips: [clips[0].origin.stamp],
        lambda clips: [(clips[0].origin.stamp[0], text) for text in _texts(clips)],
    ]
    paired = {id(clips) for pair in pairs for clips in pair}
    for sign in signs if gone else ():
        before, now = (
            grouped((key, x) for x in side if id(x) not in paired for key in sign(x))
            for side in (gone, later)
        )
        for key, found in before.items():
            if len(found) == len(now.get(key, ())) == 1:
                pair = found[0], now[key][0]
                if paired.isdisjoint(map(id, pair)):
                    paired.update(map(id, pair))
                    pairs.append(pair)
    return pairs


def _likely(candidates: _Recordings, news: list[Clip]) -> _Recordings:
    """Narrows down namesakes by their folders' names, as each speaker may have a `1.wav`."""
    if len(candidates) < 2:
        return candidates
    folder = news[0].origin.recording.split("/")[-2]
    return [olds for olds in candidates if olds[0].origin.recording.split("/")[-2] == folder]


def _is_same(olds: list[Clip], news: list[Clip]) -> bool:
    old, new = olds[0].origin, news[0].origin
    if os.path.isfile(old.recording) and os.path.isfile(new.recording):
        return filecmp.cmp(old.recording, new.recording, shallow=False)
    return old.stamp == new.stamp or _share_text(olds, news)


def _share_text(olds: list[Clip], news: list[Clip]) -> bool:
    return not set(_texts(olds)).isdisjoint(_texts(news))


def _texts(clips: list[Clip]) -> list[str]:
    return sorted({text for clip in clips for text in (clip.text, clip.origin.text)} - {""})


def lacks_place(clip: Clip) -> bool:
    """Returns whether nothing says from which recording and times the clip was cut."""
    return prepared_name(clip.origin.recording) is not None


def _stem(clip: Clip) -> str:
    """Returns the recording's name, as the name of a cut clip starts with it."""
    stem = os.path.splitext(os.path.basename(clip.origin.recording))[0]
    is_cut = (prepared_name(clip.origin.recording) or "").startswith(CONVERTED)
    return stem.rpartition("-")[0] if is_cut else stem[:STEM_LENGTH]


def _match_sounds(olds: list[Clip], clips: list[Clip]) -> None:
    """Gives each earlier clip the place of one of `clips` that has its sound."""
    both = [*olds, *clips]
    samples = np.array([clip.resampled for clip in both])
    is_new = np.arange(len(both)) >= len(olds)
    for group in find_same_sound(lambda n: both[n].audio, samples, is_new):
        # A corpus may have one sound several times, so those of one name are paired first.
        news = [both[n] for n in group if is_new[n]]
        stems = set(map(_stem, news))
        twins = (both[n] for n in group if not is_new[n])
        for old in sorted(twins, key=lambda old: _stem(old) not in stems)[: len(news)]:
            new = next((x for x in news if _stem(x) == _stem(old)), news[0])
            news = [x for x in news if x is not new]
            _take_place(old, new, new.origin.stamp)


def _match_samples(olds: list[Clip], clip: Clip) -> None:
    """Gives their times to the earlier clips that are found in the recording of `clip`."""
    starts = find_starts([old.audio for old in olds], clip.origin.recording, clip.origin.channel)
    for number, start in starts.items():
        old = olds[number]
        _take_place(old, clip, clip.origin.stamp)
        old.origin = old.origin._replace(where="", speaker="", start=start, end=start + old.seconds)


def _take_place(old: Clip, new: Clip, stamp: tuple[int, ...]) -> None:
    old.origin = new.origin._replace(text=old.origin.text, stamp=stamp)
