"""A transformers model's files by name, from a disk or from the hub.

Files are fetched one by one as the reader asks for them, so an unsupported model is refused after
its config.json, and only one kind of weights is ever downloaded.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v_plugin.errors import InputError

logger = logging.getLogger(__name__)

LANGUAGE_MODEL = "language_model"  # the folder in which transformers saves one beside a model
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Folder:
    fetch: Callable[[str], Path | None]
    language_model: list[str]  # the names of the files in that folder

    def __call__(self, name: str) -> Path | None:
        """The file's local path, or None if it is absent."""
        return self.fetch(name)


def local_folder(path: Path) -> Folder:
    inside = sorted(file.name for file in path.glob(f"{LANGUAGE_MODEL}/*"))
    return Folder(lambda name: path / name if (path / name).is_file() else None, inside)


def hub_folder(name: str) -> tuple[Folder, str | None]:
    """The files of `owner/model` or `owner/model@revision`, and the commit that they are from."""
    import huggingface_hub as hub
    from huggingface_hub.errors import (
        GatedRepoError,
        HFValidationError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    repository, _, wanted = name.partition("@")
    revision = wanted or None

    def explain(error: Exception) -> InputError:
        if isinstance(error, GatedRepoError):
            cause = "the model is gated. Accept its terms on the hub, then set HF_TOKEN"
        elif isinstance(error, RevisionNotFoundError):
            cause = f"the model has no branch, tag or commit {revision}. Check its page on the hub"
        elif isinstance(error, RepositoryNotFoundError | HFValidationError):
            cause = (
                "there is no such folder here and no such model on the hub. Check the spelling, "
                "or set HF_TOKEN if the model is private"
            )
        else:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            cause = (
                f"it is no folder here, and fetching it from the hub failed ({reason}). "
                "Try again, or download the model elsewhere and give its folder"
            )
        return InputError(f"{name}: {cause}.")

    # The hub's client has changed its HTTP library, and with that its errors' base classes.
    try:
        info = hub.model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    except HFValidationError as error:
        raise explain(error) from None
    except Exception as error:
        cached = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise explain(error) from None
        logger.info("%s: the hub is not available, so the cached copy is used", name)
        snapshot = Path(cached).parent  # the cache names it after the commit
        return local_folder(snapshot), snapshot.name
    present = {file.rfilename for file in info.siblings or ()}

    def fetch(file: str) -> Path | None:
        if file not in present:
            return None
        # The cache learns which commit a branch means only from a file that is fetched by branch.
        pinned = revision if file == "config.json" else info.sha or revision
        try:
            return Path(hub.hf_hub_download(repository, file, revision=pinned))
        except Exception as error:
            raise explain(error) from None

    inside = sorted(Path(file).name for file in present if file.startswith(f"{LANGUAGE_MODEL}/"))
    return Folder(fetch, inside), info.sha


def read_json(path: Path | None) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes()) if path else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Mend it or fetch it again.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: not a JSON object. Mend it or fetch it again.")
    return values
