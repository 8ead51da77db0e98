"""A model's files by name, from the Hugging Face hub or from a folder.

Files are fetched one by one as the reader asks for them, so an unsupported transformers model is
refused after its config.json, and only one kind of weights is ever downloaded.
"""

from __future__ import annotations

import json
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from w2v_plugin.errors import InputError

logger = logging.getLogger(__name__)

T = TypeVar("T")

LANGUAGE_MODEL = "language_model"  # the folder in which transformers saves one beside a model
VOCABULARIES = "vocab.json"  # an alphabet for each language, by its code
TRANSFORMERS_SUFFIXES = (".safetensors", ".bin", ".json")
NEMO_SUFFIX = ".nemo"

_PUBLISHED_FILE = re.compile(r"[^/]+\.nemo|omniASR.(CTC|W2V)[^/]*\.pt")  # each a whole model
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@\S+)?", re.ASCII)
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".onnx", NEMO_SUFFIX, *TRANSFORMERS_SUFFIXES)
_TIMEOUT_SECONDS = 10
_BUSY = (429, *range(500, 600))
_WAITS = (1, 2, 4, 8, 8)  # seconds before each retry, as in huggingface_hub's `http_backoff`
_PATIENCE = 330  # seconds for one request; the hub counts requests in windows of 5 minutes
_PATIENCE_IF_CACHED = 5


@dataclass(frozen=True)
class ModelFolder:
    """The files of one model, wherever they are."""

    where: str | Path  # its path or hub name, for messages
    fetch: Callable[[str], Path | None]
    names: list[str]  # of its files, each as a path from the folder

    @property
    def language_model(self) -> list[str]:
        """The names of the files in the language model's folder."""
        return [Path(name).name for name in self.names if name.startswith(f"{LANGUAGE_MODEL}/")]

    @property
    def published_files(self) -> list[str]:
        """The names of the files in which NVIDIA or Meta have published a whole model."""
        return list(filter(_PUBLISHED_FILE.fullmatch, self.names))

    def __call__(self, name: str) -> Path | None:
        """Returns the file's local path, or None if it is absent."""
        return self.fetch(name)

    def json(self, name: str) -> dict[str, Any]:
        """Returns the object in a JSON file, which is empty if the file is absent."""
        path, mend = self(name), "Mend it or fetch it again."
        try:
            values = json.loads(path.read_bytes()) if path else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid JSON ({error}). {mend}") from None
        if not isinstance(values, dict):
            raise InputError(f"{path}: not a JSON object. {mend}")
        return values


def adapter_file(language: str, suffix: str = "safetensors") -> str:
    """Returns the name of the file with one language's weights in an MMS model."""
    return f"adapter.{language}.{suffix}"


def local_folder(path: Path) -> ModelFolder:
    files = *path.glob("*"), *path.glob(f"{LANGUAGE_MODEL}/*")
    names = sorted(file.relative_to(path).as_posix() for file in files)
    return ModelFolder(path, lambda name: path / name if (path / name).is_file() else None, names)


def is_hub_name(source: str | Path) -> bool:
    """Returns whether to look for the model on the hub. A mistyped path is not sent there."""
    if (match := _HUB_NAME.fullmatch(str(source))) is None:
        return False
    name = Path(match[1])
    return name.suffix not in _FILE_SUFFIXES and not name.parent.is_dir()


def hub_folder(name: str, quiet: bool = False) -> tuple[ModelFolder, str | None]:
    """Returns the files of `owner/model` or `owner/model@revision`, and their commit."""
    import huggingface_hub as hub

    repository, _, wanted = name.partition("@")
    revision = wanted or None
    ask = partial(hub.model_info, repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    snapshot = None
    # The hub's client has changed its HTTP library, and with that its errors' base classes.
    try:
        snapshot = _cached(repository, revision)
        info = _retry(ask, name, _PATIENCE_IF_CACHED if snapshot else _PATIENCE)
    except Exception as error:
        if snapshot is None:
            raise _hub_error(error, name) from None
        if not quiet:
            logger.info("%s: the hub is not available, so the cached copy is used", name)
        # The cache names the folder after the commit.
        return replace(local_folder(snapshot), where=name), snapshot.name
    present = {file.rfilename for file in info.siblings or ()}

    @cache  # a file that is asked for by branch costs a request each time
    def fetch(file: str) -> Path | None:
        if file not in present:
            return None
        # The cache learns which commit a branch means only from a file that is fetched by branch.
        is_first = file == "config.json" or _PUBLISHED_FILE.fullmatch(file)
        pinned = revision if is_first else info.sha or revision
        download = partial(hub.hf_hub_download, repository, file, revision=pinned)
        try:
            return Path(_retry(download, name, _PATIENCE))
        except Exception as error:
            raise _hub_error(error, name) from None

    return ModelFolder(name, fetch, sorted(present)), info.sha


def _hub_error(error: Exception, name: str) -> InputError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        cause = "the model is gated. Accept its terms on the hub, then set HF_TOKEN"
    elif isinstance(error, errors.RevisionNotFoundError):
        revision = name.partition("@")[2] or None
        cause = f"the model has no branch, tag or commit {revision}. Check its page on the hub"
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        cause = (
            "there is no such folder here and no such model on the hub. Check the spelling, "
            "or set HF_TOKEN if the model is private"
        )
    else:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if (response := _busy_response(error)) is not None:
            reason = f"HTTP {response.status_code}: it is busy, or limits your requests"
        cause = (
            f"it is no folder here, and fetching it from the hub failed ({reason}). "
            "Try again, or download the model elsewhere and give its folder"
        )
    return InputError(f"{name}: {cause}.")


def _cached(repository: str, revision: str | None) -> Path | None:
    """Returns the cache's copy, unless its download stopped before the large files."""
    import huggingface_hub as hub

    config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    if isinstance(config, str):
        snapshot, large = Path(config).parent, ("*.safetensors", "*.bin", f"{LANGUAGE_MODEL}/*")
        return snapshot if any(any(snapshot.glob(pattern)) for pattern in large) else None
    find = partial(hub.snapshot_download, repository, revision=revision, local_files_only=True)
    try:
        snapshot = Path(find(ignore_patterns="*"))  # or it would want every file to be there
    except FileNotFoundError:
        return None
    return snapshot if local_folder(snapshot).published_files else None


def _retry(request: Callable[[], T], name: str, patience: float) -> T:
    """Repeats a request while the hub answers 429 or 5xx, for up to `patience` seconds.

    huggingface_hub never repeats `model_info`, and only its newer versions repeat a download.
    """
    deadline = time.monotonic() + patience
    for usual in _WAITS:
        try:
            return request()
        except Exception as error:
            if (response := _busy_response(error)) is None:
                raise
            wait = max(usual, _wait_asked_for(response))
            if time.monotonic() + wait > deadline:
                raise
            status = response.status_code
            logger.warning("%s: the hub answered %d. Trying again in %d s.", name, status, wait)
            time.sleep(wait)
    return request()


def _busy_response(error: BaseException | None) -> Any:
    """Returns the response of 429 or 5xx behind an error, or None."""
    while error is not None:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in _BUSY:
            return response
        error = error.__cause__
    return None


def _wait_asked_for(response: Any) -> int:
    """Returns the seconds in `Retry-After`, or in the hub's own `RateLimit: "api";r=0;t=55`."""
    found = re.fullmatch(r"\s*(\d+)\s*", response.headers.get("Retry-After", ""))
    found = found or re.search(r"r=0;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    return int(found[1]) if found else 0
