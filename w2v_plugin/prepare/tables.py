"""Reads CSV, TSV, JSON and Parquet files as tables, and finds which column holds what.

CleverCSV is not used: it misreads padded cells and LJ Speech's bars, and gives no line numbers.
"""

from __future__ import annotations

import contextlib
import csv
import io
import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import soundfile

from w2v_plugin.audio.files import AUDIO_SUFFIXES, is_audio
from w2v_plugin.errors import InputError, how_to_install
from w2v_plugin.prepare import Condition, SourceOptions, grouped

Row = tuple[int, list[str]]
_SEPARATORS = "\t,;|"
_AUDIO_NAME = re.compile(
    rf"\w({'|'.join(map(re.escape, sorted(AUDIO_SUFFIXES)))})(?!\w)", re.IGNORECASE
)
# Past this many lines, an open quotation mark is a stray one and not a cell with line breaks.
_MAX_LINES_IN_CELL = 200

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

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 8 << 20


class NotATable(InputError):
    """The file lacks audio paths or texts. In a folder, it may be there for another purpose."""


class NoTextColumn(NotATable):
    """The file lists recordings but no texts, so it is likely the one that the user means."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    title: list[int]  # the lines with text above the header, or else above the first clip
    has_header: bool = True
    counts: str = ":"  # stands between the path and the number of a row

    def sample(self, column: int) -> list[str]:
        rows = self.rows[:_ROWS_SEARCHED]
        return [cells[column] if column < len(cells) else "" for _, cells in rows]

    def describe(self, columns: Iterable[int] | None = None) -> str:
        shown = self.header if self.has_header else self.rows[0][1]
        listed = (f"{i + 1} {shown[i][:40]!r}" for i in columns or range(len(shown)))
        return ", ".join(listed) or "none"


def parse_table(text: str, path: Path, options: SourceOptions) -> Table:
    """Cuts a file's text into a table, finding its separator and its header."""
    if re.match(r'\s*(\[\s*)?\{\s*["\']', text) or path.suffix.lower() == ".jsonl":
        return _json_table(text, path)
    lines = text.split("\n")
    tops = {mark: list(islice(_split_rows(lines, mark), _ROWS_SEARCHED)) for mark in _SEPARATORS}
    audio_names, text_names = _keys("audio", options), _keys("text", options)

    def cut(separator: str, first: int, has_header: bool) -> Table:
        rows = list(_split_rows(lines, separator))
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
    id_names = _name_keys(_IDS)
    for separator, top in tops.items():
        for index, (_, cells) in enumerate(top):
            if (keys := set(map(name_key, cells))) & id_names and keys & text_names:
                return cut(separator, index, True)

    # No file endings either, as in LJ Speech. Take the separator that gives even rows.
    known = audio_names | text_names | id_names | _name_keys(" ".join(_OTHER_NAMES.values()))
    is_numbered = all((x or "").isdecimal() for x in (options.audio_column, options.text_column))
    for separator in sorted(tops, key=lambda mark: mark in ",;"):  # prose has those too
        top = tops[separator]
        widths = Counter(len(cells) for _, cells in top)
        if top and len(first := top[0][1]) > 1 and widths[len(first)] > 0.8 * len(top):
            is_named = any(name_key(cell) in known for cell in first)
            # Ids nearly always hold a digit, and the names of columns seldom do.
            has_id = any(map(str.isdecimal, "".join(first))) or is_numbered
            return cut(separator, 0, is_named or not has_id)
    raise NotATable(
        f"{path} is not a table of clips. It needs a column of audio paths and a column of texts, "
        "with tabs, commas, semicolons or bars between them."
    )


def _split_rows(lines: list[str], separator: str) -> Iterator[Row]:
    """Yields the rows that hold anything, with the line on which each starts.

    Spreadsheets quote cells, which may then span lines. Common Voice quotes nothing, and has
    sentences that open a quotation and never close it; a plain CSV reader swallows the rows that
    follow. So quoting is honoured only where it is well formed and takes in no other clip.
    """
    index = 0
    while index < len(lines):
        quoted = _read_quoted(lines, index, separator) if '"' in lines[index] else None
        cells, used = quoted or (lines[index].split(separator), 1)
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield index + 1, cells
        index += used


def _read_quoted(lines: list[str], start: int, separator: str) -> tuple[list[str], int] | None:
    window = lines[start : start + _MAX_LINES_IN_CELL]
    # The second try allows spaces after a closing mark, as people type them.
    padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|$)')
    for trim in (False, True):
        feed = ((padding.sub("", line) if trim else line) + "\n" for line in window)
        reader = csv.reader(feed, delimiter=separator, strict=True, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            cells = next(reader)
            break
    else:
        return None
    if any("\n" in cell and separator in cell and _AUDIO_NAME.search(cell) for cell in cells):
        return None
    # Prose holds commas, but lines with the same number of tabs or bars are rows.
    counts = {line.count(separator) for line in window[: reader.line_num] if line}
    if reader.line_num > 1 and separator in "\t|" and len(counts) == 1:
        return None
    return cells, reader.line_num


def _json_table(text: str, path: Path) -> Table:
    """Reads JSON Lines, or one JSON array of objects, value by value to know each one's line."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[^\s,\[\]]")
    records, line, start, end = [], 1, 0, 0
    while found := gap.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{path}:{line}: not valid JSON ({cause}). Write one object a line."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{path}:{line}: expected an object such as {{"audio": ..., ...}}.')
        records.append((line, record))
    names = list(dict.fromkeys(name for _, record in records for name in record))
    rows = [(n, [cell_text(record.get(name)) for name in names]) for n, record in records]
    return Table(path, names, rows, title=[])


def cell_text(value: Any) -> str:
    if isinstance(value, dict) and "path" in value:  # a Hugging Face audio feature
        value = value["path"]
    elif isinstance(value, list):  # a transcript as a list of words
        value = " ".join(map(cell_text, value))
    is_missing = value is None or value != value  # pandas writes NaN
    return "" if is_missing else str(value).strip()


def find_columns(
    table: Table,
    options: SourceOptions,
    is_recording: Callable[[str], bool] | None = None,
    audio: int | None = None,
) -> dict[str, int]:
    """Returns the column of "audio" and of "text", and of the other roles that the table has.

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
        by_both = [i for i in found["audio"] if i in by_content]
        found["audio"] = by_both or by_content or found["audio"]
    for role in ("text", "speaker"):
        if not found[role] and getattr(options, f"{role}_column") is None:
            names = _name_keys(_OTHER_NAMES[role])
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
    """Returns the columns that an option's name or number means."""
    if choice.isdecimal() and 1 <= int(choice) <= len(table.header):
        return [int(choice) - 1]
    exact = [i for i, name in enumerate(table.header) if name == choice]
    alike = [i for i, x in enumerate(table.header) if x and name_key(x) == name_key(choice)]
    if exact or alike:
        return exact or alike
    if choice == "none" and may_be_none:
        return []
    raise NotATable(
        f"{table.path} has no column {choice!r}. Give {flag} one of {table.describe()}."
    )


def is_prose(cell: str) -> bool:
    """Returns whether this could be a sentence: several words, or a script without spaces."""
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


def _name_keys(names: str) -> set[str]:
    return set(map(name_key, names.split()))


def name_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


class Where:
    """Tests rows against --where. All must hold, but several `=` on one column are alternatives."""

    def __init__(self, conditions: Sequence[Condition]) -> None:
        self.columns = list(dict.fromkeys(condition.column for condition in conditions))
        self._groups = grouped((x.column if x.operator == "=" else x, x) for x in conditions)

    def fails(self, cells: Mapping[str, str]) -> str:
        """Returns the cause for leaving this row out, or ""."""
        for group in self._groups.values():
            if not any(_is_met(condition, cells[condition.column]) for condition in group):
                return "not " + " or ".join(map(str, group))
        return ""


def _is_met(condition: Condition, cell: str) -> bool:
    number, wanted = _number(cell), _number(condition.value)
    if condition.operator not in _ORDERS:
        # Speaker 007 is not speaker 7, but a spreadsheet's 2.0 is 2.
        as_numbers = number is not None and "." in cell + condition.value and number == wanted
        is_equal = as_numbers or cell.casefold() == condition.value.casefold()
        return is_equal == (condition.operator == "=")
    if cell and number is None:
        raise InputError(f"{cell!r} is not a number, as --where {condition} needs. Correct it.")
    return number is not None and _ORDERS[condition.operator](number, wanted or 0)


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        way_out = how_to_install("parquet")
        raise InputError(f"{path}: reading Parquet needs pyarrow. {way_out}") from None
    try:
        # With a buffer and no reading ahead, a page is in memory at a time, and not a row group.
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        with path.open("rb") as raw:
            is_pointer = raw.read(20).startswith(b"version https://git")
        cause = "only points to its content" if is_pointer else f"is damaged ({error})".strip()
        way_out = "Run `git lfs pull`." if is_pointer else "Download it again."
        raise InputError(f"{path} {cause}. {way_out}") from None


def stream_cells(path: Path, column: str) -> Iterator[bytes | None]:
    """Yields each Parquet row's recording as the bytes of a file, or None where it has none."""
    with open_parquet(path) as file:
        size = sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))
        rows = min(256, max(1, _BATCH_BYTES * file.metadata.num_rows // max(size, 1)))
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(rows, [group], [column], use_threads=False):
                for cell in batch.column(0):
                    yield _audio_bytes(cell) if cell.is_valid else None


def _audio_bytes(cell: Any) -> bytes | None:
    if hasattr(cell.type, "value_type"):  # Omnilingual ASR keeps a file as a list of int8
        return cell.values.to_numpy(zero_copy_only=False).tobytes() or None
    names = [field.name for field in cell.type] if cell.type.num_fields else []
    if "array" not in names:
        return (cell["bytes"] if names else cell).as_py() or None
    # What `datasets` decodes a recording into, saved as it is.
    if not cell["array"].is_valid or not cell["sampling_rate"].as_py():
        return None
    samples, content = cell["array"].values.to_numpy(zero_copy_only=False), io.BytesIO()
    if samples.dtype.kind == "i":
        samples = samples / 32768
    soundfile.write(content, samples, cell["sampling_rate"].as_py(), "FLOAT", format="WAV")
    # libsndfile stamps the PEAK chunk with the time, and shards are named by their content.
    content.seek(content.getvalue().index(b"PEAK") + 12)
    content.write(bytes(4))
    return content.getvalue()
