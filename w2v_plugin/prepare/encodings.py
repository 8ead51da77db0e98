"""Reads a source's text files, including those that Windows programs save in a code page."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from w2v_plugin.corpus.textfile import read_text, tidy
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Findings

# What other encodings look like when read as Windows-1252, one kind a line: Cyrillic, Greek,
# Arabic or CJK; Turkish, Czech or Baltic; Polish; Mac OS Roman; UTF-8 with a stray byte.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[^\x00-\x7f]{6}"
    r"|[ýþðÝÞÐ]"
    r"|[a-z][³¹¿¾±¼¥¯]+[a-z]"
    r"|[a-z][ŽŠŸˆ‡‰˜ƒ§]"
    r"|[ÂÃ][\x80-\xbf]"
)
_WORD_BEYOND_ASCII = re.compile(r"\w*[^\x00-\x7f]\w*")


def read_source_text(path: Path, encoding: str | None, findings: Findings) -> str:
    """The file's text in NFC, with every line ending as a line feed."""
    data = path.read_bytes()
    has_mark = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if has_mark or (encoding is None and b"\0" in data[:200]):
        text = read_text(path)
    elif encoding is not None:
        text = _decode(data, encoding, path)
        # A folder can mix UTF-8 files with others, and --encoding garbles those.
        if _is_utf8(data) and text != data.decode() and not data.isascii():
            findings.notes.append(f"Looks like UTF-8, but read as {encoding}: {path}")
    else:
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            text = _decode_western(data, f"{path}:{_line(error)}", findings)
    return tidy(re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a"))


def _decode(data: bytes, encoding: str, path: Path) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise InputError(
            f"--encoding {encoding} is not a text encoding. Use a name such as cp1251 or gbk."
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}:{_line(error)}: this is not {encoding} text. Correct --encoding."
        ) from None


def _decode_western(data: bytes, where: str, findings: Findings) -> str:
    text = data.decode("cp1252", errors="replace")
    if "\ufffd" in text or _NOT_WESTERN.search(text):
        raise InputError(
            f"{where}: the file is not UTF-8, and its bytes do not say which encoding it has. "
            "Save it as UTF-8, or name the encoding: --encoding cp1250 (Central European), cp1251 "
            "(Cyrillic), cp1252 (Western), cp1254 (Turkish), gbk, shift_jis, mac_roman, ..."
        )
    words = ", ".join(list(dict.fromkeys(_WORD_BEYOND_ASCII.findall(text)))[:3])
    findings.notes.append(
        f"Not UTF-8, so read as Windows-1252 (if the words look wrong, set --encoding): "
        f"{where} ({words})"
    )
    return text


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _line(error: UnicodeDecodeError) -> int:
    return error.object.count(b"\n", 0, error.start) + 1
