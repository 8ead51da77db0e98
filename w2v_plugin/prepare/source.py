"""One source as its layout sees it: its files, their text, and the user's options."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Findings
from w2v_plugin.prepare.matching import AudioIndex
from w2v_plugin.prepare.options import SourceOptions
from w2v_plugin.prepare.tree import Folder, Tree, fits, suffix_of
from w2v_plugin.text.files import ENCODING_FLAG, NAME_THE_ENCODING, NotText, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".jsonl", ".ndjson", ".json")
TRANSCRIPT_SUFFIXES = (".txt", ".lab", ".trn")
ANNOTATION_SUFFIXES = (".srt", ".vtt", ".textgrid", ".eaf", ".stm")
ONE_OF_SEVERAL = (
    "Save this file as UTF-8. --encoding applies to ALL the files and garbles those in UTF-8, so "
    f"use it only if all are in the same encoding: {ENCODING_FLAG}."
)


class Source:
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
        # Files that a layout tried and passed over, with the reason.
        self.passed_over: list[InputError] = []
        # Tables that could not be decoded, and may be about something else. All trials share them.
        self.undecoded: dict[Path, NotText] = {}
        self._tree = Tree()
        self.audio = AudioIndex(self._tree, options.audio_root or self.top, options.audio_files)

    @cached_property
    def is_annotated(self) -> bool:
        """Whether most recordings could have subtitles, a TextGrid or an ELAN file."""
        count = sum(len(self.files(folder, ANNOTATION_SUFFIXES)) for folder in self.folders())
        return count > 0 and 2 * count > len(self.audio.recordings)

    def trial(self) -> Source:
        """The same source with findings of its own, for a layout that may not fit."""
        other = copy.copy(self)
        other.findings, other.passed_over = Findings(), []
        return other

    def text(self, path: Path, may_be_unrelated: bool = False) -> str:
        """The file's text. `may_be_unrelated` says that a layout is only trying the file."""
        way_out = NAME_THE_ENCODING if self.is_file else ONE_OF_SEVERAL
        if may_be_unrelated and not self.is_file:
            way_out += " If this one holds no transcripts, --layout or --text-files omits it."
        return read_text(path, self.options.encoding, way_out=way_out)

    def folders(self) -> Iterator[Folder]:
        """The source's folders. A source that is one file is alone in its folder."""
        if self.is_file:
            return iter([Folder(self.top, [self.path.name], [], "")])
        return self._tree.walk(self.top)

    def files(self, folder: Folder, suffixes: tuple[str, ...]) -> list[Path]:
        """The folder's files with these endings, as far as --text-files lets them in."""
        paths = (folder.path / name for name in folder.files if suffix_of(name) in suffixes)
        return [path for path in paths if fits(path, self.options.text_files)]
