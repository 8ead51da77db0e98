"""Writes a data folder's files: fairseq's manifests, labels and dictionary, and its own audio."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from w2v_plugin.audio.decoders import file_of
from w2v_plugin.corpus.own_audio import CONVERTED, prepared_name
from w2v_plugin.errors import UNPRINTABLE
from w2v_plugin.prepare.clips import Clip
from w2v_plugin.text.labels import write_dictionary

DICTIONARY = "dict.ltr.txt"
LOG = "prepare.log"


def file_names(splits: Iterable[str]) -> list[str]:
    """Returns the text files of a data folder, in the order in which they are put in place."""
    names = [f"{split}.{suffix}" for split in splits for suffix in ("ltr", "wrd", "tsv")]
    return [LOG, *names, DICTIONARY]


def gather_audio(clips: Sequence[Clip], staging: Path, final: Path) -> None:
    """Leaves in `staging` just the audio that the folder is to hold, and points clips to `final`.

    That is what this run wrote, and what lies in another prepared folder, which may be moved or
    overwritten later. Cut clips are named by their content, so that a stale path finds the same
    sound or none.
    """
    names: dict[str, str] = {}
    for clip in clips:
        file = file_of(clip.audio)
        is_new = file.startswith(f"{staging}/")
        if file not in names:
            name = os.path.relpath(file, staging) if is_new else prepared_name(file)
            if name is None:
                continue
            if name.startswith(CONVERTED) and (is_new or (staging / name).exists()):
                name = _name_by_content(Path(file))
            names[file] = name
            _place(file, staging / name, is_new)
        clip.audio = f"{final / names[file]}{clip.audio[len(file) :]}"
    used = set(names.values())
    for path in list(staging.glob("*/*")):
        if f"{path.parent.name}/{path.name}" not in used:
            path.unlink()


def write_splits(folder: Path, splits: Mapping[str, Sequence[Clip]], final: Path) -> None:
    """Writes each split's manifest and labels into `folder`, whose files will move to `final`."""
    for name, clips in splits.items():
        folders = {os.path.dirname(clip.audio) for clip in clips}
        # Only the first line then names the data folder, and audio outside it has whole paths.
        own = [path for path in folders if Path(path).parent == final]
        root = os.path.commonpath(own or folders)
        rows = (f"{_relative(clip.audio, root)}\t{clip.samples}" for clip in clips)
        write_lines(folder / f"{name}.tsv", [root, *rows])
        write_lines(folder / f"{name}.ltr", (" ".join(_letters(clip.text)) for clip in clips))
        write_lines(folder / f"{name}.wrd", (clip.text for clip in clips))


def write_alphabet(folder: Path, letters: Counter[str], clips: int) -> None:
    """Writes the dictionary. Each space in `letters` is a bar in the labels, as is a clip's end."""
    counts = Counter({**letters, "|": letters[" "] + clips})
    del counts[" "]
    write_dictionary(folder / DICTIONARY, counts)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def _name_by_content(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    stem = UNPRINTABLE.sub("_", file.stem.rpartition("-")[0])
    return f"{CONVERTED}/{stem}-{digest.hexdigest()[:12]}.flac"


def _place(file: str, target: Path, is_new: bool) -> None:
    """Moves a new file, and links another folder's, or copies it where links cannot reach."""
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    try:
        (os.rename if is_new else os.link)(os.path.realpath(file), target)
    except OSError:
        shutil.copyfile(file, target)


def _letters(text: str) -> str:
    # fairseq ends every word with a bar, the last one too.
    return text.replace(" ", "|") + "|"


def _relative(path: str, root: str) -> str:
    relative = path.removeprefix(os.path.join(root, ""))
    # fairseq strips each line, which would take a leading space off the name.
    return os.path.join(".", relative) if relative[0].isspace() else relative
