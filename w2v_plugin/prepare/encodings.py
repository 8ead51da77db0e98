"""Reads a source's text files, including those that Windows programs save in a code page."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from w2v_plugin.corpus.textfile import read_text, tidy
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Findings

_COMMON = [
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc_jis_2004", "koi8-r", "iso8859-2", "mac-roman"),
]
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_WORD_BEYOND_ASCII = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")
_NAME_IT = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."


class Decoder:
    """Decodes the files of one source. `files` lists them all, should a guess be needed."""

    def __init__(self, encoding: str | None, files: Callable[[], Iterable[Path]]) -> None:
        self._named = encoding
        self._files = files
        self._guess: str | None = None
        if encoding is not None:
            try:
                "".encode(encoding).decode(encoding)
                codecs.lookup(encoding)
            except LookupError:
                raise InputError(
                    f"--encoding {encoding} is not a text encoding. "
                    "Use a name such as cp1251 or gbk."
                ) from None

    def read(self, path: Path, findings: Findings) -> str:
        """The file's text in NFC, with every line ending as a line feed."""
        data = path.read_bytes()
        if data.startswith(_MARKS) or (self._named is None and b"\0" in data):
            text = read_text(path)
        elif self._named is not None:
            text = _decode(data, self._named, path)
            # A folder can mix UTF-8 files with others, and --encoding garbles those.
            if not data.isascii() and _is_utf8(data) and text != data.decode():
                findings.lists[f"Looks like UTF-8, but read as {self._named}"].append(str(path))
        else:
            try:
                text = data.decode()
            except UnicodeDecodeError as error:
                text = self._read_guessed(data, path, f"{path}:{_line(error)}", findings)
        if "\r" in text:
            text = re.sub(r"\r*\n|\r", "\n", text)
        return tidy(text.rstrip("\x1a"))

    def _read_guessed(self, data: bytes, path: Path, where: str, findings: Findings) -> str:
        whole = [_is_utf8(word) for word in data.split() if not word.isascii()]
        if 2 * sum(whole) >= len(whole):
            raise InputError(
                f"{where}: the file is UTF-8 but for some bytes here, so it is damaged or joined "
                "from files in two encodings. Type the line again."
            )
        if self._guess is None:
            import chardet

            # A few lines say too little, so the source's files are judged together.
            texts = (file.read_bytes() for file in dict.fromkeys([path, *self._files()]))
            kept = (text for text in texts if b"\0" not in text and not _is_utf8(text))
            # Each word once and no numbers, or a TextGrid's scaffolding would outweigh its texts.
            words = dict.fromkeys(word for text in kept for word in text.split())
            joined = b" ".join(word for word in words if word.isalpha() or not word.isascii())
            self._guess = chardet.detect(
                joined, max_bytes=len(joined), include_encodings=_COMMON, prefer_superset=True
            )["encoding"]
        if self._guess is None:
            raise InputError(f"{where}: the file is in no encoding that is recognised. {_NAME_IT}")
        text = _decode(data, self._guess, path)
        found = (match[0] for match in islice(_WORD_BEYOND_ASCII.finditer(text), 100))
        heading = f"Not UTF-8, so read as {self._guess} (if the words look wrong, set --encoding)"
        findings.lists[heading].append(f"{where} ({', '.join(list(dict.fromkeys(found))[:5])})")
        return text


def _decode(data: bytes, encoding: str, path: Path) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}:{_line(error)}: this is not {encoding} text. {_NAME_IT}"
        ) from None


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _line(error: UnicodeDecodeError) -> int:
    return len((error.object[: error.start] + b".").splitlines())
