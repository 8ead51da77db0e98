"""Finds recordings by id or file name, at any depth of a tree of folders that is listed once.

Names recur, as with a `1.wav` for each speaker. The recording whose split and folders are most like
those of the file that names it is then the one, and a tie is the user's to break.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import NamedTuple

from w2v_plugin.audio.files import is_audio
from w2v_plugin.corpus.manifest import CONVERTED
from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import grouped
from w2v_plugin.prepare.report import option
from w2v_plugin.prepare.splits import splits_of_folders

_Folders = tuple[str, ...]
# Lower is better: another split, then fewer folders in common, then another file ending.
_Distance = tuple[bool, int, int, bool]
# VCTK and others record each utterance with several microphones.
_CHANNEL = re.compile(r"[._-](mic|ch|channel)\d+$")
_FEW = 8  # namesakes, which are quicker to compare than to narrow down
_SKIPPED_FOLDERS = ("__MACOSX", CONVERTED)


class IndexedAudio(NamedTuple):
    path: str
    folders: _Folders
    split: str


class Wanted(NamedTuple):
    """A recording as some file names it."""

    name: str  # an id, a file name or a path
    home: str  # the absolute folder of the file that names it
    split: str
    where: str


class AudioIndex:
    """The recordings under `root` whose paths fit `pattern`, by their names."""

    def __init__(self, tree: FolderTree, root: Path, pattern: str | None) -> None:
        self.root = root
        self._top = os.path.abspath(root)
        self._tree, self._pattern = tree, pattern
        self._by_folder: dict[str, dict[str, list[IndexedAudio]]] = {}

    @cached_property
    def recordings(self) -> list[IndexedAudio]:
        found = []
        for folder in self._tree.walk(self.root):
            home = os.path.abspath(folder.path)
            parts = _parts(home)
            paths = (os.path.join(home, name) for name in folder.files if is_audio(name))
            found += [IndexedAudio(p, parts, folder.split) for p in paths if fits(p, self._pattern)]
        return found

    @cached_property
    def _by_key(self) -> dict[str, list[IndexedAudio]]:
        groups = grouped((_key(one.path), one) for one in self.recordings)
        stems = {key: key[: match.start()] for key in groups if (match := _CHANNEL.search(key))}
        return grouped((stems[key], one) for key in stems for one in groups[key]) | groups

    def knows(self, name: str) -> bool:
        return _key(name) in self._by_key

    def has(self, name: str) -> bool:
        """Returns whether a recording has this very name, with no microphone's number after it."""
        return any(_key(one.path) == _key(name) for one in self._by_key.get(_key(name), ())[:1])

    def named_after(self, path: Path) -> list[IndexedAudio]:
        """Returns the recordings beside `path` whose names go on from its own, in one format."""
        return list(self._by_start.get(_fold(os.path.abspath(path.with_suffix(""))), {}).values())

    @cached_property
    def _by_start(self) -> dict[str, dict[str, IndexedAudio]]:
        groups: dict[str, dict[str, IndexedAudio]] = {}
        for one in sorted(self.recordings, key=lambda one: is_lossy(one.path)):
            folder, key = _fold(os.path.dirname(one.path)), _key(one.path)
            for joint in re.finditer(r"[ ._-]", key):
                groups.setdefault(f"{folder}/{key[: joint.start()]}", {}).setdefault(key, one)
        return groups

    def speaker_of(self, recording: IndexedAudio) -> str:
        """Returns the speaker's folder, as in `70/8/70_8_0.flac` or `S0002/BAC009S0002W01.wav`."""
        *folders, name = recording.path[len(self._top) :].split(os.sep)
        stem = name.rpartition(".")[0]
        for folder in folders:
            if folder and folder != stem and folder in stem and not role_of(folder.lower()):
                is_code = not folder.isdecimal() and any(map(str.isdecimal, folder))
                if is_code or (stem.startswith(folder) and not stem[len(folder)].isalnum()):
                    return folder
        return ""

    def find(self, wanted: Sequence[Wanted], beside: bool = False) -> list[IndexedAudio | None]:
        """Returns each name's recording. With `beside`, one in the same folder comes first.

        A missing one is not replaced by a namesake that belongs to another entry or folder.
        """
        places = [(item.home, folder_of(item.name)) for item in wanted]
        nearest = [self._nearest(*pair, beside) for pair in zip(wanted, places, strict=True)]
        limits: dict[object, tuple[bool, int, int]] = {}  # the best distance from each folder
        claims: dict[str, _Distance] = {}  # the best distance to each recording
        for item, place, (distance, group, contested) in zip(wanted, places, nearest, strict=True):
            if contested:
                origin = place, item.split
                limits[origin] = min(limits.get(origin, distance[:3]), distance[:3])
            for recording in group:
                claims[recording.path] = min(claims.get(recording.path, distance), distance)

        # Where folders' names carry over for some files, or the files' names say too little, a
        # recording in a folder of another name is someone else's.
        matches = [
            _folder_match(_parts("/".join(place)), group[0].folders) if group else None
            for place, (_, group, _) in zip(places, nearest, strict=True)
        ]
        closest = max(filter(None, matches), default=0)

        found: list[IndexedAudio | None] = []
        rows = zip(wanted, places, nearest, matches, strict=True)
        for item, place, (distance, group, _), match in rows:
            is_named = bool(group) and group[0].folders == _parts(self._top)  # by --audio-root
            says_little = beside and len(item.name) < 5 and not is_named
            is_foreign = match is not None and match < max(closest, says_little)
            if is_foreign or distance[:3] > limits.get((place, item.split), distance[:3]):
                group = []
            group = [recording for recording in group if claims[recording.path][:3] >= distance[:3]]
            if len(group) > 1:
                paths = sorted((recording.path for recording in group), key=is_lossy)
                raise InputError(
                    f"{item.where}: {item.name!r} fits both {paths[0]} and {paths[1]}. "
                    f"Remove or rename one{or_choose('--audio-files', *paths)}"
                )
            found.append(group[0] if group else None)
        return found

    def _nearest(
        self, item: Wanted, place: tuple[str, str], beside: bool
    ) -> tuple[_Distance, list[IndexedAudio], bool]:
        """Returns the best fits, their distance, and whether they had rivals in other folders."""
        key, folders = _key(item.name), _parts("/".join(place))
        rivals = self._by_key.get(key, [])
        contested = any(rival.folders != rivals[0].folders for rival in rivals)
        if len(rivals) > _FEW:
            rivals = self._narrow(key, folders) or rivals
        if beside and (near := [rival for rival in rivals if rival.folders == folders]):
            lossless = [rival for rival in near if not is_lossy(rival.path)]
            rivals = (lossless or near)[:1] if len({_key(r.path) for r in near}) == 1 else near
        name = item.name.replace("\\", "/").rpartition("/")[2]
        groups: dict[_Distance, list[IndexedAudio]] = {}
        for rival in rivals:
            has_splits = bool(item.split and rival.split)
            other_split = has_splits and role_of(item.split) != role_of(rival.split)
            file = rival.path.rpartition(os.sep)[2]
            renamed = name not in (file, file.rpartition(".")[0])
            shared, ordered = _in_common(folders, rival.folders)
            own_split = bool(item.split) and item.split == rival.split
            distance = (other_split, -shared - own_split, -ordered, renamed)
            groups.setdefault(distance, []).append(rival)
        best = min(groups, default=(True, 0, 0, True))
        return best, groups.get(best, []), contested

    def _narrow(self, key: str, folders: _Folders) -> list[IndexedAudio]:
        """Returns the namesakes that share the rarest folder names, to spare comparing all."""
        namesakes = self._by_key[key]
        if key not in self._by_folder:
            self._by_folder[key] = grouped((x, one) for one in namesakes for x in set(one.folders))
        groups = sorted((self._by_folder[key].get(name, []) for name in set(folders)), key=len)
        rare = [group for group in groups if 0 < len(group) < len(namesakes)]
        chosen = [group for group in rare if len(group) <= _FEW] or rare[:1]
        return list(dict.fromkeys(recording for group in chosen for recording in group))


def _key(name: str) -> str:
    name = name.replace("\\", "/").rpartition("/")[2]
    return _fold(name.rpartition(".")[0] if is_audio(name) else name)


def home_of(path: Path) -> str:
    return os.path.dirname(os.path.abspath(path))


def folder_of(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[0]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=1024)
def _parts(folder: str) -> _Folders:
    return tuple(part for part in _fold(folder).split("/") if part not in ("", ".", ".."))


@lru_cache(maxsize=4096)
def _in_common(one: _Folders, other: _Folders) -> tuple[int, int]:
    """Counts the folders that two paths share: anywhere, and in order at their starts and ends."""
    head = _shared_start(one, other)
    one, other = one[head:], other[head:]
    tail = _shared_start(one[::-1], other[::-1])
    return head + len(set(one) & set(other)), head + tail


@lru_cache(maxsize=4096)
def _folder_match(one: _Folders, other: _Folders) -> int | None:
    """Returns 2 if the last folders match, 1 if others do, else 0; None if a tree is flat."""
    head = _shared_start(one, other)
    mine, theirs = ([name for name in p[head + 1 :] if not role_of(name)] for p in (one, other))
    if not mine or not theirs:
        return None
    return 2 if mine[-1] in other[head:] else int(not set(mine).isdisjoint(other[head:]))


def _shared_start(one: _Folders, other: _Folders) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


class Folder(NamedTuple):
    path: Path
    files: list[str]
    folders: list[str]  # emptying this list keeps the walk out of the folders below
    split: str  # named by this folder or one above it


class FolderTree:
    """Walks folders, and lists each only once however many layouts are tried."""

    def __init__(self) -> None:
        self._listings: dict[str, tuple[list[str], list[str]]] = {}

    def walk(self, top: Path) -> Iterator[Folder]:
        """Returns the folders from `top` down, in order of name and without hidden files."""
        seen, waiting = set(), [(top, "")]
        while waiting:
            path, split = waiting.pop()
            # Corpora are often put together from links, which may form a loop.
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            files, folders = self._list(real)
            yield (folder := Folder(path, files, list(folders), split))
            splits = splits_of_folders(folder.folders)
            waiting += [(path / x, split or splits.get(x, "")) for x in reversed(folder.folders)]

    def _list(self, path: str) -> tuple[list[str], list[str]]:
        if path not in self._listings:
            with os.scandir(path) as scan:
                entries = sorted((e.name, e.is_dir()) for e in scan if not e.name.startswith("."))
            folders = [name for name, is_dir in entries if is_dir and name not in _SKIPPED_FOLDERS]
            self._listings[path] = [name for name, is_dir in entries if not is_dir], folders
        return self._listings[path]


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > 0 else ""


def fits(path: str | Path, pattern: str | None) -> bool:
    """Returns whether the path ends as the pattern says. A star also stands for slashes."""
    return pattern is None or fnmatchcase(f"/{path}", f"*/{pattern}")


def is_named(name: str, pattern: str) -> bool:
    """Returns whether the name is the pattern itself, or fits it in any case."""
    return name == pattern or fnmatchcase(name.casefold(), pattern.casefold())


def or_choose(flag: str, wanted: str | Path, *others: str | Path) -> str:
    """Ends a message with the option that takes files like `wanted` and no others, if one does."""
    *folders, name = (part.replace("[", "[[]") for part in PurePath(wanted).parts)
    patterns = [
        *("*" + name[cut:] for cut in range(len(name) - 1, 0, -1) if name[cut] in "._-"),
        *(f"{folder}/*" for folder in folders if folder != "/"),
        name,
    ]
    choices = (x for x in patterns if not any(fits(other, x) for other in others))
    return next((f", or choose: {option(flag, pattern)}" for pattern in choices), ".")


def is_lossy(path: str) -> bool:
    return not path.lower().endswith((".flac", ".wav"))
