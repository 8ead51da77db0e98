"""Writes fairseq's files, and guards the ones that are already there."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from w2v_plugin.corpus.dictionary import write_dictionary
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, first_few

DICTIONARY = "dict.ltr.txt"
LOG = "prepare.log"
CONVERTED = "audio16k"


def file_names(splits: Iterable[str]) -> list[str]:
    names = [f"{split}.{suffix}" for split in splits for suffix in ("tsv", "ltr", "wrd")]
    return [DICTIONARY, *names, LOG]


def guard(out: Path, names: Iterable[str], sources: Sequence[Path], overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder to write into.")
    existing = [name for name in names if os.path.lexists(out / name)]
    for name in existing:
        if any((out / name).resolve() == source.resolve() for source in sources):
            raise InputError(f"{out / name} is the source itself. Write into another folder.")
    if existing and not overwrite:
        raise InputError(
            f"{out} already holds {first_few(existing)}. "
            "Write into another folder, or add --overwrite."
        )


def write_splits(folder: Path, splits: Mapping[str, Sequence[Clip]]) -> None:
    for name, clips in splits.items():
        root = os.path.commonpath({os.path.dirname(clip.audio) for clip in clips})
        rows = (f"{_relative(clip.audio, root)}\t{clip.samples}" for clip in clips)
        write_lines(folder / f"{name}.tsv", [root, *rows])
        write_lines(folder / f"{name}.ltr", (" ".join(_letters(clip.text)) for clip in clips))
        write_lines(folder / f"{name}.wrd", (clip.text for clip in clips))


def write_alphabet(folder: Path, clips: Iterable[Clip]) -> None:
    counts: Counter[str] = Counter()
    for clip in clips:
        counts.update(_letters(clip.text))
    write_dictionary(folder / DICTIONARY, counts)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def publish(staging: Path, out: Path) -> None:
    """Moves the finished files into place, so that a failed run leaves no half-written split."""
    if (staging / CONVERTED).is_dir():
        (out / CONVERTED).mkdir(exist_ok=True)
        for file in (staging / CONVERTED).iterdir():
            file.replace(out / CONVERTED / file.name)
    for file in staging.iterdir():
        if file.is_file():
            file.replace(out / file.name)


def _letters(text: str) -> str:
    # fairseq ends every word with a bar, the last one too.
    return text.replace(" ", "|") + "|"


def _relative(path: str, root: str) -> str:
    relative = path[len(root) :].lstrip(os.sep)
    # fairseq strips each line, which would take a leading space off the name.
    return os.path.join(".", relative) if relative[0].isspace() else relative
