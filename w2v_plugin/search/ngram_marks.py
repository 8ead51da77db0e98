"""What the readers and the writer of n-gram models share. It does not import Numba."""

from __future__ import annotations

from pathlib import Path

from w2v_plugin.errors import InputError

MARKS = ("<unk>", "<s>", "</s>")
NEVER = -99.0  # ARPA's log10 of 0
CONVERT = "A language model is UTF-8. Convert it, for example with `iconv -f cp1252 -t utf-8`."


def no_words(path: Path) -> InputError:
    return InputError(
        f"{path} lists no words. Give an ARPA file, or a KenLM binary built without -v. "
        "`w2v lm` builds one from plain text."
    )
