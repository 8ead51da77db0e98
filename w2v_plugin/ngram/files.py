"""Opens a language model as people have it: ARPA from any tool, a KenLM binary, or a folder."""

from __future__ import annotations

import bz2
import gzip
import logging
import lzma
import mmap
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from w2v_plugin.checkpoints.folders import LANGUAGE_MODEL, hub_folder
from w2v_plugin.checkpoints.load import is_hub_name
from w2v_plugin.errors import InputError, how_to_install
from w2v_plugin.ngram.arpa import plain_words, rewrite
from w2v_plugin.outputs import scratch
from w2v_plugin.text.files import read_text, stream_lines
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MODEL_NAME = re.compile(r"[^.].*\.(arpa|lm|bin|binary|kenlm|klm|trie)(\.(gz|bz2|xz))?", re.I)
_KENLM = b"mmap lm "
_CONVERT = "A language model is UTF-8. Convert it, for example with `iconv -f cp1252 -t utf-8`."
_SPHINX = (b"Trie Language Model", b"Darpa Trigram LM")
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


@contextmanager
def lm_extra() -> Iterator[None]:
    """Goes around the imports of the `lm` extra."""
    try:
        yield
    except ImportError as error:
        where = " on Python 3.10 to 3.12: kenlm does not build on 3.13"
        raise InputError(
            f"A language model needs flashlight-text and kenlm ({error}). {how_to_install('lm')}"
            + (where if sys.version_info >= (3, 13) else "")
        ) from None


def open_lm(source: Path, load: Callable[[Path, list[str]], T]) -> tuple[T, list[str]]:
    """What `load` makes of a file that KenLM reads and of its words, and those words.

    KenLM's bindings do not list the words. A file that it takes as it is, is not copied.
    """
    path = _find(source)
    with path.open("rb") as file:
        head = file.read(32)
        if any(magic in head for magic in _SPHINX):
            raise InputError(
                f"{path} is in CMU Sphinx's binary format. Make ARPA of it first, with "
                "`sphinx_lm_convert -ofmt arpa`."
            )
        file.seek(0)
        binary = head.startswith(_KENLM)
        found = _binary_words(path, file) if binary else plain_words(file)
    try:
        if found is not None:
            try:
                return load(path, words := _decoded(found, path)), words
            except (RuntimeError, ValueError, OSError) as error:
                if binary or isinstance(error, InputError):
                    raise
        with scratch(Path(tempfile.gettempdir())) as folder:
            copy = folder / "lm.arpa"
            return load(copy, words := _decoded(rewrite(_lines(path), path, copy), path)), words
    except InputError:
        raise
    except (RuntimeError, ValueError, OSError) as error:
        # KenLM's own words follow the C++ function and the condition that failed.
        cause = re.sub(r"^.* threw \w+( because `.*?')?\.? ?", "", " ".join(str(error).split()))
        raise InputError(f"{path}: KenLM cannot load it. Build it again. ({cause})") from None


class Ngrams(NamedTuple):
    model: Any  # a `kenlm.Model`
    words: list[str]


def load_ngrams(source: Path) -> Ngrams:
    """Loads a language model with KenLM's own bindings."""
    with lm_extra():
        import kenlm
    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    return Ngrams(*open_lm(source, lambda file, _: kenlm.Model(str(file), config)))


def _bundle(source: str) -> tuple[list[str], Callable[[str], Path | None]]:
    """The names of the files in a folder, here or on the hub, and a way to get each."""
    name = source.removesuffix(f"/{LANGUAGE_MODEL}")
    if is_hub_name(name) and not _MODEL_NAME.fullmatch(name):
        hub = hub_folder(name)[0]
        hub("config.json")  # by which the cached copy is found when the hub is not available
        return hub.language_model, lambda file: hub(f"{LANGUAGE_MODEL}/{file}")
    folder = Path(source) / LANGUAGE_MODEL
    folder = folder if folder.is_dir() else folder.parent
    return sorted(x.name for x in folder.glob("*")), folder.joinpath


def _find(source: Path) -> Path:
    if source.is_file():
        return source
    names, fetch = _bundle(str(source))
    models = list(filter(_MODEL_NAME.fullmatch, names))
    # A binary loads faster than the ARPA file that it was made from.
    if len({name.partition(".")[0] for name in models}) == 1:
        models = sorted(models, key=lambda name: ".arpa" in name)[:1]
    if len(models) > 1:
        raise InputError(f"{source} holds {' and '.join(models)}. Name one of them.")
    if not models or (path := fetch(models[0])) is None:
        cause = "holds no language model" if source.is_dir() else "no such file"
        raise InputError(
            f"{source}: {cause}. Give an ARPA file or a KenLM binary, which `w2v lm` builds."
        )
    if "unigrams.txt" in names:
        fetch("unigrams.txt")
    if "attrs.json" in names:
        logger.info(
            "Using %s. The weights in attrs.json are for pyctcdecode's search, and are not used: "
            "`w2v evaluate --tune` finds ours.",
            path,
        )
    return path


def _binary_words(path: Path, file: IO[bytes]) -> list[bytes]:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # The words close the file, each ended by a zero byte, and <unk> is the first.
        if (start := data.rfind(b"<unk>\0")) >= 0:
            return data[start:].split(b"\0")[:-1]
    listed = path.with_name("unigrams.txt")
    return read_text(listed, way_out=_CONVERT).encode().split() if listed.is_file() else []


def _decoded(words: list[bytes], path: Path) -> list[str]:
    if not words:
        raise InputError(
            f"{path} lists no words. Give an ARPA file, or a KenLM binary built without -v. "
            "`w2v lm` builds one from plain text."
        )
    try:
        return [text for word in words if (text := word.decode()) not in FAIRSEQ_SPECIALS]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: the word {error.object!r} is not UTF-8. Build it again from UTF-8 text."
        ) from None


def _lines(path: Path) -> Iterator[bytes]:
    """Yields an ARPA file's lines in UTF-8, with blank ones for the comments before its data."""
    with path.open("rb") as file:
        head = file.read(8)
    unpack = next((x for magic, x in _UNPACKERS.items() if head.startswith(magic)), open)
    try:
        with unpack(path, "rb") as file:
            head = file.read(1 << 16)
            file.seek(start := head.find(b"\n\\data\\") + 1)
            yield from [b"\n"] * (comments := head.count(b"\n", 0, start))
            yield from stream_lines(file, path, _CONVERT, comments + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from None
