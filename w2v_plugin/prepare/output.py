"""Writes fairseq's files, and guards the ones that are already there."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from w2v_plugin.corpus.dictionary import write_dictionary
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, first_few

DICTIONARY = "dict.ltr.txt"
LOG = "prepare.log"
CONVERTED = "audio16k"
SHARDS = "shards"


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


def write_alphabet(folder: Path, letters: Counter[str], clips: int) -> None:
    """`letters` counts the spaces too. Each is a bar in the labels, as is each clip's end."""
    counts = Counter({**letters, "|": letters[" "] + clips})
    del counts[" "]
    write_dictionary(folder / DICTIONARY, counts)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A folder whose files move into `out` once all are written. A failed run leaves nothing."""
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=".prepare-") as temporary:
            yield Path(temporary)
            # The audio first, so that no manifest lists a file that is not there yet.
            for path in sorted(Path(temporary).iterdir(), key=Path.is_file):
                if path.is_file():
                    path.replace(out / path.name)
                    continue
                (out / path.name).mkdir(exist_ok=True)
                for file in path.iterdir():
                    file.replace(out / path.name / file.name)
    except BaseException:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
        raise


def _letters(text: str) -> str:
    # fairseq ends every word with a bar, the last one too.
    return text.replace(" ", "|") + "|"


def _relative(path: str, root: str) -> str:
    relative = path[len(root) :].lstrip(os.sep)
    # fairseq strips each line, which would take a leading space off the name.
    return os.path.join(".", relative) if relative[0].isspace() else relative
