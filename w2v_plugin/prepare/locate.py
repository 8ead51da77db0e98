"""Turns the paths and ids that a file lists into the paths of recordings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from w2v_plugin.audio.locate import locate
from w2v_plugin.prepare.clips import Clip
from w2v_plugin.prepare.matching import Recording, Wanted, folder_of
from w2v_plugin.prepare.source import Source
from w2v_plugin.prepare.tree import fits

_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio")
_PATHS_TRIED = 50
_ROOT_ADVICE = "If the audio is in another folder, name it with --audio-root."


def follow_paths(source: Source, listing: Path, clips: Sequence[Clip], split: str) -> None:
    """Finds each clip's audio at the path that `listing` gives, and failing that by its name.

    `split` is the one that the listing's own name or place suggests.
    """
    chosen = source.options.audio_root
    paths = list(dict.fromkeys(clip.audio for clip in clips))
    root, is_promising = _choose_root(listing, paths, chosen)
    inside = os.path.join(root, "")
    # --audio-root with absolute paths says that the corpus has moved, or has been copied.
    has_moved = chosen is not None and not any(
        os.path.join(root, path).startswith(inside) for path in paths
    )

    def direct(paths: list[str]) -> dict[str, str]:
        places = ((path, *locate(root, path, guess=True)) for path in paths)
        return {
            path: os.path.abspath(place)
            for path, place, status in places
            if status and fits(place, source.options.audio_files)
        }

    found = direct(paths) if is_promising and not has_moved else {}
    # Where a folder has yielded some of its files, the others are missing and not elsewhere.
    served = {folder_of(path) for path in found} - {""}
    lost = [c for c in clips if c.audio not in found and folder_of(c.audio) not in served]
    by_name = _by_name(source, listing, lost, split) if lost else {}
    if found:
        used = set(found.values())
        by_name = {
            path: recording
            for path, recording in by_name.items()
            if recording.path not in used and _is_in_place(path, recording, inside)
        }
    elif not is_promising or has_moved:
        found = direct([path for path in paths if path not in by_name])

    for clip in clips:
        if recording := by_name.get(clip.audio):
            if not folder_of(clip.audio):
                adopt(source, clip, recording._replace(split="") if split else recording)
            clip.audio = recording.path
        else:
            clip.audio = found.get(clip.audio) or os.path.abspath(os.path.join(root, clip.audio))
    if by_name:
        path, recording = next(iter(by_name.items()))
        example = f"{listing} ({path} is {recording.path})"
        source.findings.lists["Audio found by its name"].append(example)
    if chosen is None and len(found) + len(by_name) < len(paths) / 2:
        source.findings.advice.append(_ROOT_ADVICE)


def adopt(source: Source, clip: Clip, recording: Recording) -> None:
    """Gives the clip its recording, and the split and speaker that the recording's path shows."""
    clip.audio = recording.path
    clip.split = clip.split or recording.split
    clip.speaker = clip.speaker or source.audio.speaker_of(recording)


def _by_name(source: Source, listing: Path, clips: list[Clip], split: str) -> dict[str, Recording]:
    home = os.path.dirname(os.path.abspath(listing))
    wanted = {c.audio: Wanted(c.audio, home, c.split or split, c.where) for c in reversed(clips)}
    items = list(wanted.values())[::-1]
    pairs = zip(items, source.audio.find(items), strict=True)
    return {item.name: recording for item, recording in pairs if recording}


def _is_in_place(path: str, recording: Recording, root: str) -> bool:
    if folder := folder_of(path):
        return folder.rpartition("/")[2].casefold() in recording.folders
    return recording.path.startswith(root)


def _choose_root(listing: Path, paths: Sequence[str], chosen: Path | None) -> tuple[str, bool]:
    """The folder that the relative paths start from, and whether any path that was tried exists.

    One folder serves the whole file, so that a missing clip is never replaced by its namesake
    from somewhere else.
    """
    home = Path(os.path.abspath(listing)).parent
    # Kaldi's paths start from the recipe's folder, two above wav.scp; NeMo's from the current one.
    roots = [home, *(home / name for name in _AUDIO_FOLDERS), *home.parents[:2], Path.cwd()]
    relative = [path for path in paths if not os.path.isabs(path)] or paths
    sample = relative[:: len(relative) // _PATHS_TRIED + 1]
    hits = {
        os.path.abspath(root): sum(bool(locate(str(root), p, guess=True)[1]) for p in sample)
        for root in (roots if chosen is None else [chosen])
        if root.is_dir()
    }
    best = max(hits, key=hits.__getitem__)
    return best, hits[best] > 0
