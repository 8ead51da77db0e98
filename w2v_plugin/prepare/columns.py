"""Finds a table's header, and which column holds what."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from w2v_plugin.audio.locate import is_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.options import SourceOptions
from w2v_plugin.prepare.rows import SEPARATORS, Row, is_json, json_rows, split_rows

# Names are compared without case, spaces or punctuation.
NAMES = {
    "audio": "audio audio_file audio_filename audio_filepath audio_path clip file file_name "
    "file_path path recording wav wav_file wav_filename wav_path",
    "text": "text sentence transcript transcription normalized_text normalised_text raw_text "
    "normalized_transcription raw_transcription words wrd",
    "speaker": "speaker speaker_id speaker_name client_id spk spk_id",
    "split": "split subset set partition",
}
# Tried where no column has one of the names above.
_OTHER_NAMES = {
    "text": "utterance annotation caption human_transcript transcripts transcriptions sentences",
    "speaker": "participant spkr reader reader_id talker",
}
_IDS = "id utt_id utterance_id audio_id file_id wav_id clip_id recording_id key name"
_ROWS_SEARCHED = 100
_PROSE = re.compile(r"[^\W\d_]\S* +\S*[^\W\d_]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{3}")


class NotATable(InputError):
    """The file lacks audio paths or texts. In a folder, it may be there for another purpose."""


class NoTextColumn(NotATable):
    """The file does list recordings, so it is likely the one that the user means."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    # The lines with text above the header, or above the first clip where there is none.
    title: list[int]
    has_header: bool = True
    # Stands between the path and the number of a row.
    counts: str = ":"

    def sample(self, column: int) -> list[str]:
        rows = self.rows[:_ROWS_SEARCHED]
        return [cells[column] if column < len(cells) else "" for _, cells in rows]

    def describe(self, columns: Iterable[int] | None = None) -> str:
        shown = self.header if self.has_header else self.rows[0][1]
        listed = (f"{i + 1} {shown[i][:40]!r}" for i in columns or range(len(shown)))
        return ", ".join(listed) or "none"


def parse_table(text: str, path: Path, options: SourceOptions) -> Table:
    if is_json(text) or path.suffix.lower() == ".jsonl":
        return Table(path, *json_rows(text, path), title=[])
    lines = text.split("\n")
    tops = {mark: list(islice(split_rows(lines, mark), _ROWS_SEARCHED)) for mark in SEPARATORS}
    audio_names, text_names = _keys("audio", options), _keys("text", options)

    def cut(separator: str, first: int, has_header: bool) -> Table:
        rows = list(split_rows(lines, separator))
        cells = rows[first][1]
        header = cells if has_header else [str(n + 1) for n in range(len(cells))]
        title = [line for line, _ in rows[:first]]
        return Table(path, header, rows[first + has_header :], title, has_header)

    for separator, top in tops.items():
        for index, (_, cells) in enumerate(top):
            if any(map(is_audio, cells)):
                break
            keys = set(map(name_key, cells))
            if keys & audio_names and keys & text_names:
                return cut(separator, index, True)

    # No known names: the header, if there is one, is the row above the first clip.
    for separator, top in tops.items():
        for index, (_, cells) in enumerate(top):
            if len(cells) > 1 and any(map(is_audio, cells)):
                has_header = index > 0 and sum(map(bool, top[index - 1][1])) > 1
                return cut(separator, index - has_header, has_header)

    # Ids in place of paths, under a header that says so.
    id_names = set(map(name_key, _IDS.split()))
    for separator, top in tops.items():
        for index, (_, cells) in enumerate(top):
            if (keys := set(map(name_key, cells))) & id_names and keys & text_names:
                return cut(separator, index, True)

    # No file endings either, as in LJ Speech. Take the separator that gives even rows.
    known = (
        audio_names
        | text_names
        | set(map(name_key, " ".join([_IDS, *_OTHER_NAMES.values()]).split()))
    )
    for separator in sorted(tops, key=lambda mark: mark in ",;"):  # prose has those too
        top = tops[separator]
        widths = Counter(len(cells) for _, cells in top)
        if top and len(first := top[0][1]) > 1 and widths[len(first)] > 0.8 * len(top):
            is_named = any(name_key(cell) in known for cell in first)
            # Ids nearly always hold a digit, and the names of columns seldom do.
            has_id = any(map(str.isdecimal, "".join(first))) or _numbered(options)
            return cut(separator, 0, is_named or not has_id)
    raise NotATable(
        f"{path} is not a table of clips. It needs a column of audio paths and a column of texts, "
        "with tabs, commas, semicolons or bars between them."
    )


def find_columns(
    table: Table,
    options: SourceOptions,
    is_recording: Callable[[str], bool] | None = None,
    audio: int | None = None,
) -> dict[str, int]:
    """Role -> index. Has "audio" and "text", and the other roles where the table does.

    With `is_recording`, a column of ids can stand for the audio, and one of prose for the text.
    """
    found = {role: _candidates(table, role, options) for role in NAMES}
    columns = range(len(table.header))
    if audio is not None:
        found["audio"] = [audio]
    elif options.audio_column is None:
        by_content = [i for i in columns if any(map(is_audio, table.sample(i)))]
        if is_recording and not by_content:
            by_content = [i for i in columns if _most(is_recording, table.sample(i))][:1]
        found["audio"] = (
            [i for i in found["audio"] if i in by_content] or by_content or found["audio"]
        )
    for role in ("text", "speaker"):
        if not found[role] and getattr(options, f"{role}_column") is None:
            names = set(map(name_key, _OTHER_NAMES[role].split()))
            named = [i for i in columns if name_key(table.header[i]) in names]
            found[role] = [i for i in named if i not in found["audio"]]
    if not found["text"] and not table.has_header:
        others = [i for i in columns if i not in found["audio"]]
        if len(columns) == 2:
            found["text"] = [i for i in others if re.search(r"[^\d.,]", "".join(table.sample(i)))]
        elif len(prose := [i for i in others if _most(is_prose, table.sample(i))]) == 1:
            found["text"] = prose

    for role, refusal in (("audio", NotATable), ("text", NoTextColumn)):
        if not found[role]:
            both = role == "audio" and not found["text"]
            raise refusal(
                f"{table.path}: cannot tell which column holds the {role}. The columns are "
                f"{table.describe()}. Give its name or number with --{role}-column"
                + (", and that of the text with --text-column." if both else ".")
            )
    for role, indices in found.items():
        if len(indices) > 1:
            raise InputError(
                f"{table.path}: more than one column could hold the {role}: "
                f"{table.describe(indices)}. Choose one with --{role}-column."
            )
    if found["audio"] == found["text"]:
        raise InputError(
            f"{table.path}: column {table.describe(found['text'])} cannot hold both the audio "
            "and the text. Correct --audio-column or --text-column."
        )
    return {role: indices[0] for role, indices in found.items() if indices}


def chosen_column(table: Table, flag: str, choice: str, may_be_none: bool = False) -> list[int]:
    """The columns that an option's name or number means."""
    if choice.isdecimal() and 1 <= int(choice) <= len(table.header):
        return [int(choice) - 1]
    exact = [i for i, name in enumerate(table.header) if name == choice]
    if named := exact or [
        i for i, n in enumerate(table.header) if n and name_key(n) == name_key(choice)
    ]:
        return named
    if choice == "none" and may_be_none:
        return []
    raise NotATable(
        f"{table.path} has no column {choice!r}. Give {flag} one of {table.describe()}."
    )


def is_prose(cell: str) -> bool:
    """Whether this could be a sentence: several words, or a script that has no spaces."""
    return _PROSE.search(cell) is not None


def _most(test: Callable[[str], bool], cells: list[str]) -> bool:
    return sum(map(test, cells)) > sum(map(bool, cells)) / 2


def _candidates(table: Table, role: str, options: SourceOptions) -> list[int]:
    if (choice := getattr(options, f"{role}_column")) is not None:
        return chosen_column(table, f"--{role}-column", choice, role in ("speaker", "split"))
    keys = _keys(role, options)
    return [i for i, name in enumerate(table.header) if name and name_key(name) in keys]


def _keys(role: str, options: SourceOptions) -> set[str]:
    chosen = getattr(options, f"{role}_column")
    names = NAMES[role].split() if chosen is None else [chosen]
    return {name_key(name) for name in names if not name.isdecimal()}


def name_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _numbered(options: SourceOptions) -> bool:
    return (options.audio_column or "").isdecimal() and (options.text_column or "").isdecimal()
