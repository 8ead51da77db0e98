"""Reads a data folder that `w2v prepare` wrote, as the user has left it, without its audio.

The manifests and labels count, since the user may have edited them. `clips.jsonl` adds where each
clip came from.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from w2v_plugin.audio.files import file_of
from w2v_plugin.audio.reading import read_header
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.provenance import ClipKeys, Provenance, Record, read_provenance
from w2v_plugin.corpus.split import find_splits, role_of
from w2v_plugin.errors import InputError, raise_together
from w2v_plugin.prepare import RATE, Clip, Splits
from w2v_plugin.prepare.destination import DICTIONARY
from w2v_plugin.prepare.report import in_parallel
from w2v_plugin.prepare.settings import Settings, parse_settings
from w2v_plugin.text.files import read_text
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS

_SAVE_AS_UTF8 = "Save the file as UTF-8."


@dataclass
class Earlier:
    """What a data folder holds."""

    splits: Splits  # those that `w2v prepare` wrote
    # Clips that only the user's own manifests list, and under "" those that none lists any more.
    taken_out: Splits
    symbols: tuple[str, ...]
    settings: Settings
    record: Record

    @property
    def clips(self) -> list[Clip]:
        return distinct(self.splits.values())


def distinct(lists: Iterable[Sequence[Clip]]) -> list[Clip]:
    """Returns each clip once, though it may be in a split and in its subset."""
    return list({id(clip): clip for clips in lists for clip in clips}.values())


def read_symbols(folder: Path) -> tuple[str, ...]:
    """Returns the symbols that the folder's dictionary lists, in its order."""
    return tuple(read_dictionary(folder / DICTIONARY).symbols[len(FAIRSEQ_SPECIALS) :])


def read_earlier(folder: Path, own: Sequence[str]) -> Earlier:
    """Returns the content of a folder, in which `w2v prepare` wrote the splits `own`."""
    record, key = read_provenance(folder), ClipKeys()
    clips: dict[tuple[str, int], Clip] = {}

    def read(split: str, rows: Iterable[tuple[str, int, str, tuple[str, str]]]) -> list[Clip]:
        found, repeats = [], Counter[str]()
        for audio, samples, where, lines in rows:
            repeat = repeats[name := key(audio)]
            repeats[name] += 1
            if (clip := clips.get((name, repeat))) is None:
                unknown = Provenance("", "", audio, None, None, "", text=lines[1])
                entries = record.entries.get(name, [unknown])
                origin = entries[min(repeat, len(entries) - 1)]
                clip = clips[name, repeat] = _clip(audio, origin, split)
                clip.samples, clip.where, clip.text = samples, where, _words(lines[0])
                clip.is_draft = is_still_draft(clip)
            clip.lines = {**(clip.lines or {}), split: lines}
            found.append(clip)
        return found

    # A clip belongs to the first split that lists it, so `train` goes before its subsets.
    order = sorted(own, key=lambda name: role_of(name) != name)
    splits = {name: read(name, _labelled_rows(folder, name)) for name in order}
    taken_out = {}
    for name in (name for name in find_splits(folder) if name not in own):
        with suppress(InputError):  # a table of another kind
            rows = [(*row, ("", "")) for row in _rows(folder / f"{name}.tsv")]
            taken_out[name] = [clip for clip in read(name, rows) if clip.split == name]
    taken_out[""] = [
        _clip(os.path.join(folder, name), origin, "")
        for name, entries in record.entries.items()
        for repeat, origin in enumerate(entries)
        if (name, repeat) not in clips and origin.where
    ]
    settings = parse_settings(folder, record.header, distinct(splits.values()))
    splits = {name: splits[name] for name in own}
    return Earlier(splits, taken_out, read_symbols(folder), settings, record)


def is_still_draft(clip: Clip) -> bool:
    """Returns whether a data folder's clip has a model's text, which nobody has edited there."""
    return bool(clip.origin.draft) and clip.origin.draft.split() == clip.text.split()


def removed_clips(record: Record, present: Iterable[Clip]) -> list[Clip]:
    """Returns the clips that a folder has had, but for those `present`. They have no audio."""
    key = ClipKeys()
    names = {key(clip.audio) for clip in present}
    absent = [(x, one) for x, some in record.entries.items() if x not in names for one in some]
    clips = []
    for name, origin in (*absent, *record.removed):
        if origin.split:
            clips.append(clip := _clip(name, origin._replace(is_removed=True), origin.split))
            clip.is_draft = bool(origin.draft)
    return clips


def _clip(audio: str, origin: Provenance, split: str) -> Clip:
    clip = Clip(audio, "", origin.where, origin.speaker, split, rate=origin.rate, origin=origin)
    clip.is_earlier = clip.is_stored = True
    return clip


def _words(labels: str) -> str:
    return " ".join("".join(labels.split()).replace("|", " ").split())


def _rows(path: Path) -> Iterator[tuple[str, int, str]]:
    """Yields the audio, the sample count and the place of each row of a manifest."""
    errors: list[str] = []
    manifest = Manifest(path, errors)
    raise_together(errors)
    for row, name in enumerate(manifest.names(0, len(manifest))):
        where = f"{path}:{manifest.line(row)}"
        if not name:
            raise InputError(
                f"{where}: the line is blank. Delete it, and its labels if it has any."
            )
        yield os.path.abspath(manifest.locate(name)[0]), int(manifest.counts[row]), where


def _labelled_rows(folder: Path, split: str) -> list[tuple[str, int, str, tuple[str, str]]]:
    """Returns each row with its lines of `.ltr` and `.wrd`."""
    manifest, labels, words = (folder / f"{split}.{kind}" for kind in ("tsv", "ltr", "wrd"))
    if not manifest.exists():
        raise InputError(f"{labels} has no {manifest.name} beside it. Add it, or remove this.")
    rows = list(_rows(manifest))

    def read(path: Path) -> list[str]:
        lines = read_text(path, way_out=_SAVE_AS_UTF8).removesuffix("\n").split("\n")
        return lines if "".join(lines[len(rows) :]).strip() else lines[: len(rows)]

    if len(letters := read(labels)) != len(rows):
        raise InputError(
            f"{labels} has {len(letters)} lines, and {manifest} has {len(rows)} clips. "
            "Give each clip one line."
        )
    # Training does not read `.wrd`, so a user who deletes a clip may well forget it.
    if not words.exists() or len(texts := read(words)) != len(rows):
        texts = list(map(_words, letters))
    return [(*row, (a, b)) for row, a, b in zip(rows, letters, texts, strict=True)]


def stamp_of(location: str | Path) -> tuple[int, ...]:
    """Returns a file's size and time of change, or nothing if it is missing."""
    try:
        status = os.stat(file_of(str(location)))
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns


def measure_unrecorded(clips: Sequence[Clip]) -> None:
    """Reads the headers of clips that the record lacks, as a manifest does not give their rate."""
    if not (lacking := [clip for clip in clips if not (clip.rate and clip.samples)]):
        return
    paths = [clip.audio for clip in lacking]
    headers = in_parallel(read_header, paths, len(paths), "Reading headers", 16, 64, 16)
    for clip, header in zip(lacking, headers, strict=True):
        if isinstance(header, InputError):  # the clip stays, and `w2v check` names it
            clip.rate = RATE
            continue
        clip.samples, clip.rate = header.samples, header.rate
        if not clip.origin.where:
            clip.origin = clip.origin._replace(header=tuple(header), stamp=stamp_of(clip.audio))
