"""One source as a layout sees it: its files, their text, and the recordings that they mean.

A file means a recording by giving its path (`follow_paths`) or by being named after it
(`match_files`).
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from w2v_plugin.audio.files import locate
from w2v_plugin.corpus.provenance import is_provenance
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, SourceOptions, audio_index
from w2v_plugin.prepare.annotation_formats import ANNOTATION_SUFFIXES
from w2v_plugin.prepare.audio_index import Folder, IndexedAudio, Wanted, fits, folder_of, or_choose
from w2v_plugin.prepare.report import Findings, option
from w2v_plugin.text.files import ENCODING_FLAG, NAME_THE_ENCODING, NotText, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".jsonl", ".ndjson", ".json")
ONE_OF_SEVERAL = (
    "Save this file as UTF-8. --encoding applies to ALL the files and garbles those in UTF-8, so "
    f"use it only if all are in the same encoding: {ENCODING_FLAG}."
)
_COLUMN_ROLES = ("audio", "text", "speaker", "split", "start", "end", "duration")
COLUMN_OPTIONS = (*(f"{role}_column" for role in _COLUMN_ROLES), "time_unit")

_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio")
_PATHS_TRIED = 50
_ROOT_ADVICE = "If the audio is in another folder, name it with --audio-root."
# What tells the versions of a text apart: `a.normalized.txt`, `talk.en-GB.srt`, `a_trans.txt`.
_VERSION = re.compile(r"(\.[^.]*|[ _-][^\W\d_]+)$")
NORMALISED = re.compile(r"(?<![a-z])norm(ali[sz]ed)?(?![a-z])", re.IGNORECASE)


class CorpusSource:
    def __init__(self, path: Path, options: SourceOptions) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a table or a folder of recordings.")
        if options.audio_root is not None and not options.audio_root.is_dir():
            raise InputError(f"--audio-root {options.audio_root} is not a folder.")
        self.path = path.parent if path.name == "wav.scp" else path
        self.is_file = not self.path.is_dir()
        self.top = self.path.parent if self.is_file else self.path
        if self.is_file and not fits(path, options.text_files):
            raise InputError(f"--text-files does not let {path} in. Drop the option.")
        self.options = options
        self.findings = Findings()
        self.passed_over: list[InputError] = []  # why a layout did not use files that it tried
        # Tables that could not be decoded, and may be about something else. All trials share them.
        self.undecoded: dict[Path, NotText] = {}
        self._tree = audio_index.FolderTree()
        root = options.audio_root or self.top
        self.audio = audio_index.AudioIndex(self._tree, root, options.audio_files)

    @cached_property
    def is_annotated(self) -> bool:
        """Whether most recordings could have subtitles, a TextGrid or an ELAN file."""
        return 2 * len(self.all_files(ANNOTATION_SUFFIXES)) > len(self.audio.recordings)

    def trial(self) -> CorpusSource:
        """Returns the same source with findings of its own, for a layout that may not fit."""
        other = copy.copy(self)
        other.findings, other.passed_over = Findings(), []
        return other

    def text(self, path: Path, may_be_unrelated: bool = False) -> str:
        """Returns the file's text. `may_be_unrelated` says that a layout is only trying it."""
        way_out = NAME_THE_ENCODING if self.is_file else ONE_OF_SEVERAL
        if may_be_unrelated and not self.is_file:
            way_out += " If this one holds no transcripts, --layout or --text-files omits it."
        return read_text(path, self.options.encoding, way_out=way_out)

    def folders(self) -> Iterator[Folder]:
        """Returns the source's folders. A source that is one file is alone in its folder."""
        if self.is_file:
            return iter([Folder(self.top, [self.path.name], [], "")])
        return self._tree.walk(self.top)

    def all_files(self, suffixes: tuple[str, ...]) -> dict[Path, str]:
        """Returns what `files` gives in all the folders, each with its folder's split."""
        return {path: one.split for one in self.folders() for path in self.files(one, suffixes)}

    def files(self, folder: Folder, suffixes: tuple[str, ...]) -> list[Path]:
        """Returns the folder's files with these endings, as far as --text-files lets them in."""
        paths = (folder.path / x for x in folder.files if audio_index.suffix_of(x) in suffixes)
        return [x for x in paths if fits(x, self.options.text_files) and not is_provenance(x)]

    def follow_paths(self, listing: Path, clips: Sequence[Clip], split: str) -> None:
        """Finds each clip's audio at the path that `listing` gives, or else by its name.

        `split` is the one that the listing's own name or place suggests.
        """
        chosen = self.options.audio_root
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
                if status and fits(place, self.options.audio_files)
            }

        found = direct(paths) if is_promising and not has_moved else {}
        # Where a folder has yielded some of its files, the others are missing and not elsewhere.
        served = {folder_of(path) for path in found} - {""}
        lost = [c for c in clips if c.audio not in found and folder_of(c.audio) not in served]
        by_name = self._find_by_name(listing, lost, split) if lost else {}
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
                    self.adopt(clip, recording._replace(split="") if split else recording)
                clip.audio = recording.path
            else:
                path = clip.audio
                clip.audio = found.get(path) or os.path.abspath(os.path.join(root, path))
        if by_name:
            path, recording = next(iter(by_name.items()))
            example = f"{listing} ({path} is {recording.path})"
            self.findings.lists["Audio found by its name"].append(example)
        if chosen is None and len(found) + len(by_name) < len(paths) / 2:
            self.findings.advice.append(_ROOT_ADVICE)

    def _find_by_name(self, path: Path, clips: list[Clip], split: str) -> dict[str, IndexedAudio]:
        home = audio_index.home_of(path)
        wanted = {c.audio: Wanted(c.audio, home, c.split or split, c.where) for c in clips[::-1]}
        items = list(wanted.values())[::-1]
        return {x.name: one for x, one in zip(items, self.audio.find(items), strict=True) if one}

    def match_files(self, files: dict[Path, str]) -> dict[Path, IndexedAudio | None]:
        """Returns the recording that each file is named after. `files` is as from `all_files`."""
        wanted = []
        for path, split in files.items():
            name = path.name.rpartition(".")[0]
            if not self.audio.knows(name) and self.audio.knows(short := _VERSION.sub("", name)):
                name = short
            wanted.append(Wanted(name, audio_index.home_of(path), split, str(path)))
        return dict(zip(files, self.audio.find(wanted, beside=True), strict=True))

    def adopt(self, clip: Clip, recording: IndexedAudio) -> None:
        """Gives the clip its recording, and the split and speaker that the path shows."""
        clip.audio = recording.path
        clip.split = clip.split or recording.split
        clip.speaker = clip.speaker or self.audio.speaker_of(recording)

    def one_version(self, versions: list[Path], recording: IndexedAudio) -> Path:
        """Returns the normalised one of a recording's texts, as it has the words as spoken."""
        if len(versions) == 1:
            return versions[0]
        normalised = [x for x in versions if NORMALISED.search(str(x.relative_to(self.top)))]
        if len(normalised) != 1 and len({path.read_bytes() for path in versions}) > 1:
            way_out = "Move one out of the source"
            inner = max(versions, key=lambda path: len(path.parts))
            is_apart = sum(path.parent == inner.parent for path in versions) == 1
            if is_apart and inner.suffix.lower() in ANNOTATION_SUFFIXES:
                root = option("--audio-root", str(self.options.audio_root or self.top))
                way_out = f"Give one folder as the source, such as {inner.parent} with {root}"
            raise InputError(
                f"{recording.path} has two texts, {versions[0]} and {versions[1]}. "
                f"{way_out}{or_choose('--text-files', *versions)}"
            )
        chosen = (normalised or versions)[0]
        heading = "Other versions of a text, not used (--text-files chooses)"
        self.findings.lists[heading] += (str(path) for path in versions if path != chosen)
        return chosen

    def list_unused_audio(self, used: Iterable[str]) -> None:
        """Reports the recordings that are not among those `used`."""
        if self.is_file:
            return
        paths = set(used)
        stems = {path.rpartition(".")[0] for path in paths if not audio_index.is_lossy(path)}
        for recording in self.audio.recordings:
            if recording.path not in paths:
                is_copy = recording.path.rpartition(".")[0] in stems
                cause = "a copy in another format" if is_copy else "no transcript"
                self.findings.left_out[cause].append(recording.path)


class OtherLayout(Exception):
    """The files fit this layout, but a later one reads them better."""


def _is_in_place(path: str, recording: IndexedAudio, root: str) -> bool:
    if folder := folder_of(path):
        return folder.rpartition("/")[2].casefold() in recording.folders
    return recording.path.startswith(root)


def _choose_root(listing: Path, paths: Sequence[str], chosen: Path | None) -> tuple[str, bool]:
    """Returns the folder that relative paths start from, and whether any that was tried exists.

    One folder serves the whole file, so that a missing clip is never replaced by its namesake
    from somewhere else.
    """
    home = Path(audio_index.home_of(listing))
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
