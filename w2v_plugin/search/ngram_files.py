"""Opens a language model as people have it: ARPA from any tool, a KenLM binary, or a folder."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.search.arpa import read_arpa
from w2v_plugin.search.kenlm_binary import read_binary
from w2v_plugin.search.ngrams import Ngrams

logger = logging.getLogger(__name__)

_MODEL_NAME = re.compile(r"[^.].*\.(arpa|lm|bin|binary|kenlm|klm|trie)(\.(gz|bz2|xz))?", re.I)
_KENLM = b"mmap lm "
_SPHINX = (b"Trie Language Model", b"Darpa Trigram LM")


def load_ngrams(source: Path) -> Ngrams:
    """Loads a language model from a file, a folder or the hub."""
    path = _find_model(source)
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if any(magic in head for magic in _SPHINX):
        raise InputError(
            f"{path} is in CMU Sphinx's binary format. Make ARPA of it first, with "
            "`sphinx_lm_convert -ofmt arpa`."
        )
    return read_binary(path) if head.startswith(_KENLM) else read_arpa(path)


def _find_model(source: Path) -> Path:
    if source.is_file():
        return source
    names, fetch = _folder_files(str(source))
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
            f"Using {path}. The weights in attrs.json are for pyctcdecode's search, and are not "
            "used: `w2v evaluate --tune` finds ours."
        )
    return path


def _folder_files(source: str) -> tuple[list[str], Callable[[str], Path | None]]:
    """Returns the names of the files in a folder, here or on the hub, and a way to get each."""
    # These import torch, which `w2v lm` and the commands' help do not wait for.
    from w2v_plugin.checkpoints.hub import LANGUAGE_MODEL, hub_folder
    from w2v_plugin.checkpoints.load import is_hub_name

    name = source.removesuffix(f"/{LANGUAGE_MODEL}")
    if is_hub_name(name) and not _MODEL_NAME.fullmatch(name):
        hub = hub_folder(name)[0]
        hub("config.json")  # by which the cached copy is found when the hub is not available
        return hub.language_model, lambda file: hub(f"{LANGUAGE_MODEL}/{file}")
    folder = Path(source) / LANGUAGE_MODEL
    folder = folder if folder.is_dir() else folder.parent
    return sorted(x.name for x in folder.glob("*")), folder.joinpath
