"""Finds clips that hold the same sound: repeated lines, links, copies and equal samples.

Three ever dearer tests each see only the clips that the one before could not tell apart: the
length, which is known already; an excerpt, as many corpora have clips of one length; and all the
samples. A copy that was resampled, trimmed or encoded with loss counts as another sound.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from w2v_plugin.audio.files import locate
from w2v_plugin.audio.reading import hash_excerpt, hash_samples
from w2v_plugin.corpus.header_cache import HeaderCache, file_key, in_batches
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.split import Split, role_of
from w2v_plugin.errors import EXAMPLES, counted, listed

_ENTRY = np.dtype([("key", "<u8"), ("excerpt", "<i8")])
_IN_TWO_SPLITS = "Keep them in one split, if one is to score the other"


def find_same_sound(
    location: Callable[[int], str],
    samples: np.ndarray,
    sides: np.ndarray,
    remember_as: Path | None = None,
    known: np.ndarray | None = None,
) -> list[list[int]]:
    """Returns the groups of clips that hold one sound and lie on more than one side.

    Clips are numbered as in `samples`, their lengths at 16 kHz, and in `sides`, their splits. One
    that cannot be read is in no group. With `remember_as`, excerpts are cached under that name.
    `known` has each clip's `hash_excerpt`, or 0 where it has to be read.
    """

    def read_whole(batch: np.ndarray) -> list[bytes]:
        return [hash_samples(location(clip)) for clip in batch.tolist()]

    lengths = np.concatenate([np.unique(samples[sides == side]) for side in np.unique(sides)])
    lengths, sides_with = np.unique(lengths, return_counts=True)
    clips = np.flatnonzero(np.isin(samples, lengths[(sides_with > 1) & (lengths > 0)]))
    if not len(clips):
        return []
    excerpts = np.zeros(len(clips), np.int64) if known is None else known[clips]
    unread = excerpts == 0
    excerpts[unread] = hash_excerpts(location, samples, clips[unread], remember_as)
    groups = _on_several_sides(clips, excerpts.tolist(), sides)
    clips = np.array(sorted(clip for group in groups for clip in group), np.int64)
    batches = in_batches(read_whole, clips, "Decoding likely copies", largest=16)
    return _on_several_sides(clips, (digest for batch in batches for digest in batch), sides)


def hash_excerpts(
    location: Callable[[int], str],
    samples: np.ndarray,
    clips: np.ndarray,
    remember_as: Path | None = None,
) -> np.ndarray:
    """Returns the `hash_excerpt` of each of `clips`. The arguments are `find_same_sound`'s."""
    cache = HeaderCache(remember_as, _ENTRY) if remember_as else None

    def read(batch: np.ndarray) -> np.ndarray:
        locations = [location(clip) for clip in batch.tolist()]
        entries = np.zeros(len(batch), _ENTRY)
        if cache:
            entries = cache.look_up([file_key(*locate("", place)) for place in locations])
        for n in np.flatnonzero(entries["excerpt"] == 0):
            entries["excerpt"][n] = hash_excerpt(locations[n], int(samples[batch[n]]))
        return entries

    entries = np.concatenate([np.zeros(0, _ENTRY), *in_batches(read, clips, "Comparing clips")])
    if cache:
        cache.save(entries)
    return entries["excerpt"]


def _on_several_sides(
    clips: np.ndarray, hashes: Iterable[Hashable], sides: np.ndarray
) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for clip, value in zip(clips.tolist(), hashes, strict=True):
        if value:
            groups[value].append(clip)
    return [group for group in groups.values() if len(group) > 1 and len(set(sides[group])) > 1]


def describe_shared_sound(
    data: Path, trained: Sequence[Split], scored: Sequence[Split], examples: int | None = EXAMPLES
) -> list[str]:
    """Returns a warning for each scored split of the folder `data` that has sound of training."""
    names = {split.name for split in trained}
    scored = [split for split in scored if split.name not in names]
    if not trained or not scored:
        return []
    splits = [*trained, *scored]
    owners = np.repeat(np.arange(len(splits)), [len(split) for split in splits])
    rows = np.concatenate([np.arange(len(split)) for split in splits])
    groups = find_same_sound(
        lambda clip: splits[owners[clip]].location(rows[clip]),
        np.concatenate([split.samples for split in splits]),
        owners >= len(trained),
        data / f"{','.join(split.name for split in splits)}.excerpts",
    )
    # Training's clips have the lowest numbers, so one of them leads each group.
    originals = {clip: group[0] for group in groups for clip in group}

    def where(clip: int) -> str:
        return splits[owners[clip]].where(rows[clip])

    warnings = []
    for owner, split in enumerate(scored, len(trained)):
        if copies := sorted(clip for clip in originals if owners[clip] == owner):
            pairs = (f"{where(clip)} is {where(originals[clip])}" for clip in copies)
            warnings.append(
                f"{split.name}.tsv has the sound of {counted(len(copies), 'training clip')}, so "
                f"its score will be too good: {listed(pairs, len(copies), examples)}. Delete them "
                f"from training, or let `w2v prepare {data} NEW` leave them out."
            )
    return warnings


def describe_repeated_clips(manifests: list[Manifest], compared: set[Manifest]) -> Iterator[str]:
    """Yields warnings of paths that are listed twice, in one manifest or in two.

    `describe_shared_sound` has named those that the `compared` ones share with training.
    """
    roles = {manifest: role_of(manifest.path.stem) for manifest in manifests}
    earlier: list[tuple[Manifest, dict[str, int]]] = []
    for manifest in manifests:
        firsts: dict[str, int] = {}
        earlier.append((manifest, firsts))
        repeats: dict[Manifest, list[tuple[int, int]]] = {other: [] for other, _ in earlier}
        for row, written in manifest.named_rows():
            path = os.path.normpath(os.path.join(manifest.root, written))
            for other, rows in earlier:
                if path in rows:
                    repeats[other].append((row, rows[path]))
            firsts.setdefault(path, row)
        for other, rows in earlier:
            pairs, name, advice = repeats[other], other.path.name, _IN_TWO_SPLITS
            nested = len(pairs) >= min(len(firsts), len(rows))
            if other is manifest:
                name, advice = "the same file", "Delete them, unless they are to weigh more"
            elif nested and roles[manifest] == roles[other] != "":
                continue  # one is a part of the other, as `train_a` is of `train`
            one_trains = [roles[manifest], roles[other]].count("train") == 1
            if pairs and not (one_trains and {manifest, other} <= compared):
                places = (f"line {manifest.line(x)} (there {other.line(y)})" for x, y in pairs)
                yield (
                    f"{manifest.path.name} repeats {counted(len(pairs), 'clip')} of {name}: "
                    f"{listed(places, len(pairs))}. {advice}."
                )
