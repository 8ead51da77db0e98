"""The data folder on disk: which of its files are ours, and how a new result takes their place.

All is written into a hidden folder and then moved into place. Only what an earlier `w2v prepare`
wrote is ever replaced or deleted: its log names its splits, and its audio has names of a form that
nothing else has. If a command is killed during the move, the next one finishes it.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.corpus.manifest import CONVERTED, SHARDS, prepared_name
from w2v_plugin.corpus.provenance import PROVENANCE, is_provenance
from w2v_plugin.errors import UNPRINTABLE, InputError, printable
from w2v_plugin.outputs import read_record, scratch, write_record
from w2v_plugin.prepare.report import first_few

DICTIONARY = "dict.ltr.txt"
LOG = "prepare.log"
# The top of the log, as every release writes it: a heading, then a line for each split's files.
_SPLIT_LINE = re.compile(rb"  ([\w\x80-\xff]+) +[\d.]+ (?:min|h), \d+ clip.*\n")
_LOG_TOP = re.compile(rb"Read [\s\S]*?, and wrote .*:\r?\n((?:%b)+)" % _SPLIT_LINE.pattern)
_LOG_TOP_BYTES = 1 << 20
_READY = ".w2v-ready"  # a whole result that has not all been moved in yet
_OBSOLETE, _OBSOLETE_FORMAT = "obsolete.json", 1  # in there: the files that it does away with
_CONTENT_NAME = re.compile(rb"[0-9a-f]{12}\.flac|[0-9a-f]{16}\.zip")


class _Obsolete(NamedTuple):
    names: list[str]


class Destination:
    """The folder `OUT`: says whether it may be written, and puts a finished result in it."""

    def __init__(self, path: Path, may_change: bool) -> None:
        self.path, self._may_change = Path(os.path.realpath(path)), may_change
        self._name = printable(str(path))
        if (self.path / _READY).is_dir():
            self._move_in()
        self._found = self._state()

    def check_sources(self, paths: Iterable[str | Path]) -> None:
        """Raises if the folder is or holds something that the command reads, also through links."""
        if not self._entries():
            return
        folders = cache(os.path.realpath)
        for path in paths:
            folder, name = os.path.split(path)
            is_plain = name not in ("", ".", "..") and not os.path.islink(path)
            real = os.path.join(folders(folder), name) if is_plain else os.path.realpath(path)
            if f"{real}/".startswith(os.path.join(self.path, "")):
                relation = "is" if real == str(self.path) else "holds"
                raise InputError(
                    f"{self._name} {relation} {printable(str(path))}, which this command reads, "
                    "so nothing is written there. Name a new folder last."
                )

    def check(self, splits: Iterable[str] = ()) -> None:
        """Raises unless the folder is new or empty, or is an earlier result and may be replaced."""
        way_out = "The last path is the folder to write. Add a new one, or name another."
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self._name} is a file. {way_out}")
        if UNPRINTABLE.search(str(self.path)):
            raise InputError(
                f"a manifest cannot name the folder {printable(str(self.path))}. "
                "Choose a path in UTF-8 without control characters."
            )
        others = self.others()
        if others and not self._earlier_files():
            raise InputError(
                f"{self._name} holds {printable(first_few(others))}, which `w2v prepare` did not "
                f"write, so nothing is written there. {way_out}"
            )
        if self._entries() and not self._may_change:
            raise InputError(
                f"{self._name} already holds prepared data. Add --add to grow it with these "
                "sources, or add --overwrite to replace it, or write into another folder."
            )
        if taken := [name for name in file_names(splits) if name in others]:
            raise InputError(
                f"{self._name} holds {first_few(taken)}, which {LOG} does not show to be from "
                "`w2v prepare`. Move them away, or write into another folder."
            )

    def splits(self) -> list[str]:
        """Returns the splits that the earlier run wrote."""
        return [name[:-4] for name in self._earlier_files() if name.endswith(".ltr")]

    def others(self) -> list[str]:
        """Returns the names in the folder that are not from an earlier run."""
        if earlier := self._earlier_files():
            earlier += [CONVERTED, SHARDS]
        return [name for name in self._entries() if name not in earlier]

    @contextmanager
    def staging(self, kept: Collection[str]) -> Iterator[Path]:
        """Yields a hidden folder whose files replace the earlier result if the block succeeds.

        The earlier files that `kept` names by then stay as they are.
        """
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            with scratch(self.path) as folder:
                yield folder
                self.check(path.stem for path in folder.glob("*.tsv"))
                if self._state() != self._found:
                    raise InputError(
                        f"nothing was written, because the files in {self._name} changed while "
                        "this command ran. Run it again."
                    )
                obsolete = [name for name in self._earlier_files() if name not in (LOG, *kept)]
                write_record(folder / _OBSOLETE, _OBSOLETE_FORMAT, {"names": obsolete})
                folder.rename(self.path / _READY)
            self._move_in()
        except BaseException:
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()
            raise

    def _move_in(self) -> None:
        """Moves the files in, in an order in which a kill never pairs old labels with new clips.

        Audio is named by its content, so new files do not disturb the old manifests. The dictionary
        goes first and comes last, so that nothing trains on half a result.
        """
        ready = self.path / _READY
        for file in sorted(ready.glob("*/*")):
            (self.path / file.parent.name).mkdir(exist_ok=True)
            shutil.move(file, self.path / file.parent.name / file.name)
        if (ready / _OBSOLETE).exists():
            obsolete = read_record(
                ready / _OBSOLETE, _OBSOLETE_FORMAT, _Obsolete, f"Delete {ready}."
            )
            for name in reversed(obsolete.names):
                (self.path / os.path.basename(name)).unlink(missing_ok=True)
            (ready / _OBSOLETE).unlink()
        for name in file_names(sorted({path.stem for path in ready.glob("*.*")})):
            if (ready / name).exists():
                (ready / name).replace(self.path / name)
        self._remove_unused_audio()
        shutil.rmtree(ready)

    def _remove_unused_audio(self) -> None:
        """Deletes prepared audio that no table in the folder mentions, the user's own included."""
        used: set[bytes] = set()
        for table in filter(Path.is_file, self.path.glob("*.tsv")):
            used.update(_CONTENT_NAME.findall(table.read_bytes().replace(b"\0", b"")))  # or UTF-16
        for folder in (self.path / CONVERTED, self.path / SHARDS):
            # A link may lead to audio that another data folder uses.
            if folder.is_dir() and not folder.is_symlink():
                for file in folder.iterdir():
                    names = _CONTENT_NAME.findall(os.fsencode(file.name))
                    if prepared_name(str(file)) and used.isdisjoint(names):
                        file.unlink()
                with suppress(OSError):
                    folder.rmdir()

    def _state(self) -> list[tuple[str, int, int]]:
        """Returns what shows that an editor or another command has changed the earlier files."""
        paths = filter(Path.exists, (self.path / name for name in self._earlier_files()))
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]

    def _entries(self) -> list[str]:
        """Returns the folder's names, but for those that file managers and mounts put anywhere."""
        names = sorted(os.listdir(self.path)) if self.path.is_dir() else []
        return [name for name in names if not name.startswith(".") and name != "lost+found"]

    def _earlier_files(self) -> list[str]:
        """Returns the names of the text files that the earlier run wrote, if there was one."""
        if not (self.path / LOG).is_file():
            return []
        with (self.path / LOG).open("rb") as file:
            top = _LOG_TOP.match(file.read(_LOG_TOP_BYTES))
        # A report that was saved into a corpus must not pass off the corpus's train.tsv as ours.
        named = map(os.fsdecode, _SPLIT_LINE.findall(top[1] if top else b""))
        splits = [x for x in named if (self.path / f"{x}.ltr").exists()]
        is_alone = set(self._entries()) <= {LOG, PROVENANCE, DICTIONARY, CONVERTED, SHARDS}
        names = file_names(splits) if splits or (top and is_alone) else []
        return [name for name in names if name != PROVENANCE or is_provenance(self.path / name)]


def file_names(splits: Iterable[str]) -> list[str]:
    """Returns the text files of a data folder, in the order in which they are put in place."""
    names = [f"{split}.{suffix}" for split in splits for suffix in ("ltr", "wrd", "tsv")]
    return [LOG, *names, PROVENANCE, DICTIONARY]
