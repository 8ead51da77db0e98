"""A transformers model's files by name, from a disk or from the hub.

Files are fetched one by one as the reader asks for them, so an unsupported model is refused after
its config.json, and only one kind of weights is ever downloaded.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path

from w2v_plugin.errors import InputError

logger = logging.getLogger(__name__)

Folder = Callable[[str], Path | None]  # a file's name -> its local path, or None if it is absent
_TIMEOUT_SECONDS = 10


def local_folder(path: Path) -> Folder:
    return lambda name: path / name if (path / name).is_file() else None


def hub_folder(repository: str) -> Folder:
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    def explain(error: Exception) -> InputError:
        if isinstance(error, GatedRepoError):
            cause = "the model is gated. Accept its terms on the hub, then set HF_TOKEN"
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
        return InputError(f"{repository}: {cause}.")

    # The hub's client has changed its HTTP library, and with that its errors' base classes.
    try:
        listing = hub.model_info(repository, timeout=_TIMEOUT_SECONDS).siblings
    except HFValidationError as error:
        raise explain(error) from None
    except Exception as error:
        cached = hub.try_to_load_from_cache(repository, "config.json")
        if not isinstance(cached, str):
            raise explain(error) from None
        logger.info("%s: the hub is not available, so the cached copy is used", repository)
        return local_folder(Path(cached).parent)
    present = {file.rfilename for file in listing or ()}

    def fetch(name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, name)) if name in present else None
        except Exception as error:
            raise explain(error) from None

    return fetch
