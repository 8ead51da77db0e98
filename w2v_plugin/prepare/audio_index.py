"""Finds recordings by id or file name, at any depth of a tree that is indexed once."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import NamedTuple

from w2v_plugin.audio.files import is_audio
from w2v_plugin.corpus.manifest import CONVERTED
from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.report import option
from w2v_plugin.prepare.splits import splits_of_folders

Parts = tuple[str, ...]
# Lower is better: another split, then fewer folders in common, then another file ending.
_Distance = tuple[bool, int, int, bool]
# VCTK and others record each utterance with several microphones.
_CHANNEL = re.compile(r"[._-](mic|ch|channel)\d+$")
_FEW = 8
LOSSLESS = (".flac", ".wav")

_SKIPPED_FOLDERS = ("__MACOSX", CONVERTED)


class IndexedAudio(NamedTuple):
    path: str
    folders: Parts
    split: str


class Wanted(NamedTuple):
    """A recording as some file names it."""

    # An id, a file name or a path.
    name: str
    # The absolute folder of the file that names it.
    home: str
    split: str
    where: str


class AudioIndex:
    def __init__(self, tree: Tree, root: Path, pattern: str | None) -> None:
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
        groups: dict[str, list[IndexedAudio]] = {}
        for recording in self.recordings:
            groups.setdefault(_key(recording.path), []).append(recording)
        channels: dict[str, list[IndexedAudio]] = {}
        for key, group in groups.items():
            if match := _CHANNEL.search(key):
                channels.setdefault(key[: match.start()], []).extend(group)
        return channels | groups

    def knows(self, name: str) -> bool:
        return _key(name) in self._by_key

    def has(self, name: str) -> bool:
        """Whether a recording has this very name, with no microphone's number after it."""
        return any(_key(one.path) == _key(name) for one in self._by_key.get(_key(name), ())[:1])

    def named_after(self, path: Path) -> list[IndexedAudio]:
        """The recordings beside `path` whose names go on from its own, one format of each."""
        return list(self._by_start.get(_fold(os.path.abspath(path.with_suffix(""))), {}).values())

    @cached_property
    def _by_start(self) -> dict[str, dict[str, IndexedAudio]]:
        groups: dict[str, dict[str, IndexedAudio]] = {}
        for one in sorted(self.recordings, key=lambda r: not r.path.lower().endswith(LOSSLESS)):
            folder, key = _fold(os.path.dirname(one.path)), _key(one.path)
            for joint in re.finditer(r"[ ._-]", key):
                groups.setdefault(f"{folder}/{key[: joint.start()]}", {}).setdefault(key, one)
        return groups

    def speaker_of(self, recording: IndexedAudio) -> str:
        """Corpora file `70_8_0.flac` under `70/8/`, and `BAC009S0002W0122.wav` under `S0002/`."""
        *folders, name = recording.path[len(self._top) :].split(os.sep)
        stem = name.rpartition(".")[0]
        for folder in folders:
            if folder and folder != stem and folder in stem and not role_of(folder.lower()):
                is_code = not folder.isdecimal() and any(map(str.isdecimal, folder))
                if is_code or (stem.startswith(folder) and not stem[len(folder)].isalnum()):
                    return folder
        return ""

    def find(self, wanted: Sequence[Wanted], beside: bool = False) -> list[IndexedAudio | None]:
        """The recording that each name means. With `beside`, one in the same folder comes first.

        Where names recur, as with a `1.wav` for each speaker, the folders decide. A missing
        recording is not replaced by a namesake that belongs to another entry or another folder.
        """
        places = [(item.home, folder_of(item.name)) for item in wanted]
        nearest = [self._nearest(*pair, beside) for pair in zip(wanted, places, strict=True)]
        bars: dict[object, tuple[bool, int, int]] = {}
        claims: dict[str, _Distance] = {}
        for item, place, (distance, group, contested) in zip(wanted, places, nearest, strict=True):
            if contested:
                bars[place, item.split] = min(
                    bars.get((place, item.split), distance[:3]), distance[:3]
                )
            for recording in group:
                claims[recording.path] = min(claims.get(recording.path, distance), distance)

        # Where folders' names carry over for some files, or the files' names say too little, a
        # recording in a folder of another name is someone else's.
        kinship = [
            _kinship(_parts("/".join(place)), group[0].folders) if group else None
            for place, (_, group, _) in zip(places, nearest, strict=True)
        ]
        closest = max(filter(None, kinship), default=0)

        found: list[IndexedAudio | None] = []
        for item, place, (distance, group, _), kin in zip(
            wanted, places, nearest, kinship, strict=True
        ):
            is_named = bool(group) and group[0].folders == _parts(self._top)  # by --audio-root
            says_little = beside and len(item.name) < 5 and not is_named
            is_foreign = kin is not None and kin < max(closest, says_little)
            if is_foreign or distance[:3] > bars.get((place, item.split), distance[:3]):
                group = []
            group = [recording for recording in group if claims[recording.path][:3] >= distance[:3]]
            if len(group) > 1:
                raise _ambiguity(item, [recording.path for recording in group])
            found.append(group[0] if group else None)
        return found

    def _nearest(
        self, item: Wanted, place: tuple[str, str], beside: bool
    ) -> tuple[_Distance, list[IndexedAudio], bool]:
        """The best fits, their distance, and whether they had rivals in other folders."""
        key, folders = _key(item.name), _parts("/".join(place))
        rivals = self._by_key.get(key, [])
        contested = any(rival.folders != rivals[0].folders for rival in rivals)
        if len(rivals) > _FEW:
            rivals = self._narrow(key, folders) or rivals
        if beside and (near := [rival for rival in rivals if rival.folders == folders]):
            lossless = [rival for rival in near if rival.path.lower().endswith(LOSSLESS)]
            rivals = (lossless or near)[:1] if len({_key(r.path) for r in near}) == 1 else near
        name = item.name.replace("\\", "/").rpartition("/")[2]
        groups: dict[_Distance, list[IndexedAudio]] = {}
        for rival in rivals:
            other_split = bool(item.split and rival.split) and (
                role_of(item.split) != role_of(rival.split)
            )
            file = rival.path.rpartition(os.sep)[2]
            renamed = name not in (file, file.rpartition(".")[0])
            shared, ordered = _in_common(folders, rival.folders)
            own_split = bool(item.split) and item.split == rival.split
            distance = (other_split, -shared - own_split, -ordered, renamed)
            groups.setdefault(distance, []).append(rival)
        best = min(groups, default=(True, 0, 0, True))
        return best, groups.get(best, []), contested

    def _narrow(self, key: str, folders: Parts) -> list[IndexedAudio]:
        """The namesakes that share the rarest folder names, so that not all have to be compared."""
        if key not in self._by_folder:
            self._by_folder[key] = defaultdict(list)
            for recording in self._by_key[key]:
                for name in set(recording.folders):
                    self._by_folder[key][name].append(recording)
        total = len(self._by_key[key])
        groups = sorted((self._by_folder[key].get(name, []) for name in set(folders)), key=len)
        telling = [group for group in groups if 0 < len(group) < total]
        chosen = [group for group in telling if len(group) <= _FEW] or telling[:1]
        return list(dict.fromkeys(recording for group in chosen for recording in group))


def _ambiguity(item: Wanted, paths: list[str]) -> InputError:
    first, *others = sorted(paths, key=lambda path: not path.lower().endswith(LOSSLESS))
    choice = choosing("--audio-files", first, others)
    return InputError(
        f"{item.where}: {item.name!r} fits both {first} and {others[0]}. Remove or rename one"
        + (f", or choose: {choice}" if choice else ".")
    )


def _key(name: str) -> str:
    name = name.replace("\\", "/").rpartition("/")[2]
    return _fold(name.rpartition(".")[0] if is_audio(name) else name)


def folder_of(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[0]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=1024)
def _parts(folder: str) -> Parts:
    return tuple(part for part in _fold(folder).split("/") if part not in ("", ".", ".."))


@lru_cache(maxsize=4096)
def _in_common(one: Parts, other: Parts) -> tuple[int, int]:
    """How many folders two paths share: anywhere, and in order at their starts and ends."""
    head = _same_start(one, other)
    one, other = one[head:], other[head:]
    tail = _same_start(one[::-1], other[::-1])
    return head + len(set(one) & set(other)), head + tail


@lru_cache(maxsize=4096)
def _kinship(one: Parts, other: Parts) -> int | None:
    """2 if two trees' folders have one name, 1 if some above do, 0 if none; None if one is flat."""
    head = _same_start(one, other)
    mine, theirs = ([name for name in p[head + 1 :] if not role_of(name)] for p in (one, other))
    if not mine or not theirs:
        return None
    return 2 if mine[-1] in other[head:] else int(not set(mine).isdisjoint(other[head:]))


def _same_start(one: Parts, other: Parts) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


@dataclass
class Folder:
    path: Path
    files: list[str]
    # Emptying this list keeps the walk out of the folders below.
    folders: list[str]
    # Named by this folder or one above it.
    split: str


class Tree:
    def __init__(self) -> None:
        self._listings: dict[str, tuple[list[str], list[str]]] = {}

    def walk(self, top: Path) -> Iterator[Folder]:
        """The folders from `top` down, in order of name and without hidden files."""
        seen = set()
        waiting = [(top, "")]
        while waiting:
            path, split = waiting.pop()
            # Corpora are often put together from links, which may form a loop.
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            files, folders = self._list(real)
            folder = Folder(path, files, list(folders), split)
            yield folder
            splits = splits_of_folders(folder.folders)
            waiting += [
                (path / name, split or splits.get(name, "")) for name in folder.folders[::-1]
            ]

    def _list(self, path: str) -> tuple[list[str], list[str]]:
        if path not in self._listings:
            with os.scandir(path) as scan:
                entries = sorted((e.name, e.is_dir()) for e in scan if not e.name.startswith("."))
            self._listings[path] = (
                [name for name, is_dir in entries if not is_dir],
                [name for name, is_dir in entries if is_dir and name not in _SKIPPED_FOLDERS],
            )
        return self._listings[path]


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > 0 else ""


def fits(path: str | Path, pattern: str | None) -> bool:
    """Whether the path ends as the pattern says. A star also stands for slashes."""
    return pattern is None or fnmatchcase(f"/{path}", f"*/{pattern}")


def is_named(name: str, pattern: str) -> bool:
    """Whether the name is the pattern itself, or fits it in any case."""
    return name == pattern or fnmatchcase(name.casefold(), pattern.casefold())


def choosing(flag: str, wanted: str | Path, others: Sequence[str | Path]) -> str:
    """The option that takes files like `wanted` and none of the others; "" if none does."""
    *folders, name = (part.replace("[", "[[]") for part in PurePath(wanted).parts)
    patterns = [
        *("*" + name[cut:] for cut in range(len(name) - 1, 0, -1) if name[cut] in "._-"),
        *(f"{folder}/*" for folder in folders if folder != "/"),
        name,
    ]
    for pattern in patterns:
        if not any(fits(other, pattern) for other in others):
            return option(flag, pattern)
    return ""
