"""Tables of clips: a spreadsheet, Common Voice, NeMo or Hugging Face metadata.

`read_records` turns rows into clips for the `listing` and `parquet` layouts too. The names and the
values of the columns show which hold times, and in what unit.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from w2v_plugin.audio.files import is_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, NamedChannel, SourceOptions, Span, TimeFormat, tables
from w2v_plugin.prepare.annotation_formats import ANNOTATION_SUFFIXES
from w2v_plugin.prepare.audio_index import Folder, suffix_of
from w2v_plugin.prepare.report import first_few
from w2v_plugin.prepare.segments import is_time, parse_span, parse_time, unit_of
from w2v_plugin.prepare.source import TABLE_SUFFIXES, CorpusSource
from w2v_plugin.prepare.splits import split_name, split_of_file, splits_of_folders
from w2v_plugin.prepare.tables import NotATable, Table, chosen_column, name_key
from w2v_plugin.text.files import NotText

# What a spreadsheet puts in place of a cell that it took for a formula.
_FORMULA_ERROR = re.compile(r"#(NAME\?|REF!|VALUE!|N/A|DIV/0!)")

_CHANNEL_COLUMN = re.compile(r"chan|audiochannel|channel(id|index|idx|number|selector)?")
# Tables with one of these columns count from 0, as lhotse and NeMo do.
_FROM_ZERO = ("channelindex", "channelidx", "channelselector", "recordingid")

_TIME_ROLES = {
    "start": "start|begin|beginning|offset|onset|from|tmin|xmin|in",
    "end": "end|stop|to|tmax|xmax|out|finish",
    "duration": "duration|dur|length|len",
}
_UNITS = {
    "s": "s|sec|secs|second|seconds|ssmsec|hhmmssms|hhmmss",
    "ms": "ms|msec|msecs|millis|millisecond|milliseconds",
    "samples": "sample|samples|sampleindex|samp",
}
_TIME_COLUMN = re.compile(
    "(?:seg|segment|utt|utterance|clip|audio|time|timestamp|t)?"
    f"(?:{'|'.join(f'(?P<{role}>{words})' for role, words in _TIME_ROLES.items())})"
    "(?:time|timestamp|point|frame|index|idx)?(?:in)?"
    f"(?:{'|'.join(f'(?P<{unit}>{words})' for unit, words in _UNITS.items())})?"
)
# These are times whatever their cells hold, so that a slip in one is named.
_CERTAIN = re.compile(r"(offset|start|starttime|begin|end|endtime|stop|duration)(s|sec|seconds)?")
_THOUSANDS = re.compile(r"[1-9]\d\d,\d{3}|[1-9]\d?[.,]\d{3}")
_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)


def read_tables(source: CorpusSource, folder: Folder) -> list[Clip] | None:
    if source.is_file:
        is_other = suffix_of(source.path.name) in (*ANNOTATION_SUFFIXES, ".parquet")
        return None if is_other else _read_files(source, [source.path], "").get(source.path)
    if not (paths := source.files(folder, TABLE_SUFFIXES)):
        return None
    recordings = {name.rpartition(".")[0] for name in folder.files if is_audio(name)}
    # The others are the metadata of one clip, or manifests from an earlier run.
    paths = [x for x in paths if x.stem not in recordings and not x.with_suffix(".ltr").exists()]
    named = [table for table in paths if split_of_file(table.stem)]
    # Common Voice's validated.tsv holds all the clips that its other tables would add.
    validated = [table for table in paths if table.name == "validated.tsv"]
    unnamed = sorted(set(paths) - {*named, *validated})
    for group in (named, validated, unnamed):
        read = _read_files(source, group, folder.split, may_be_unrelated=group is unnamed)
        if len(read) > 1 and group is not named:
            raise InputError(
                f"{folder.path} holds several tables of clips: "
                f"{first_few([table.name for table in read])}. "
                "Give those that you mean as sources, or name them after splits, as in train.csv."
            )
        if read:
            if others := sorted(set(paths) - set(group)):
                source.findings.lists["Not used"] += map(str, others)
            return [clip for clips in read.values() for clip in clips]
    return None


def table_text(source: CorpusSource, path: Path) -> str:
    """Returns the text of a file that may list clips. Raises NotATable for known binary files."""
    with path.open("rb") as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1") or start.startswith(b"\x1f\x8b"):
        raise NotATable(
            f"{path} is a workbook, an archive or a Parquet file under another name. "
            "Unpack an archive; save a table as CSV (UTF-8); end a Parquet file's name in .parquet."
        )
    if is_audio(path.name):
        raise NotATable(f"{path} is one recording. Give its folder, or a table of recordings.")
    return source.text(path, may_be_unrelated=True)


def _read_files(
    source: CorpusSource, paths: list[Path], split: str, may_be_unrelated: bool = False
) -> dict[Path, list[Clip]]:
    read = {}
    for path in paths:
        try:
            table = tables.parse_table(table_text(source, path), path, source.options)
            columns = tables.find_columns(table, source.options)
            clips = list(read_records(source, table, columns).values())
        except NotATable as error:
            source.passed_over.append(error)
            continue
        except NotText as error:
            if not may_be_unrelated:
                raise
            source.undecoded[path] = error
            continue
        if path.stem.lower() == "metadata" and "split" not in columns:
            _take_splits_from_paths(clips)
        named = "" if source.is_file else split_of_file(path.stem) or split
        source.follow_paths(path, clips, named or split_of_file(path.stem))
        for clip in clips:
            clip.split = clip.split or named
        read[path] = clips
    return read


def _take_splits_from_paths(clips: list[Clip]) -> None:
    """Takes splits from the audio's folders, as Hugging Face metadata can span train/ and test/."""
    folders = [
        [] if Path(clip.audio).is_absolute() else re.split(r"[/\\]", clip.audio)[:-1]
        for clip in clips
    ]
    splits = splits_of_folders(list({name for names in folders for name in names}))
    for clip, names in zip(clips, folders, strict=True):
        clip.split = next((splits[name] for name in names if name in splits), "")


def read_records(source: CorpusSource, table: Table, columns: dict[str, int]) -> dict[int, Clip]:
    """Returns the clips by their line, with the audio as it is written."""
    times = find_time_columns(table, source.options)
    keys = [name_key(name) for name in table.header]
    channel = next((n for n, key in enumerate(keys) if _CHANNEL_COLUMN.fullmatch(key)), None)
    first_channel = 0 if any(key in _FROM_ZERO for key in keys) else None
    where = tables.Where(source.options.where)
    tested = {name: chosen_column(table, "--where", name)[0] for name in where.columns}
    findings = source.findings
    findings.guarded.append(table.path)
    findings.has_columns = True
    if table.title:
        lines = ", ".join(map(str, table.title))
        findings.notes.append(f"Taken for a title and skipped: {table.path}, line {lines}")

    audio, text = columns["audio"], columns["text"]
    speaker, split = columns.get("speaker"), columns.get("split")
    clips, folder = {}, str(table.path.parent)
    for line, place, cells in _full_rows(source, table, audio, text):
        clip = Clip(cells[audio], cells[text], place, "" if speaker is None else cells[speaker])
        if channel is not None and (cell := cells[channel]):
            clip.named_channel = NamedChannel(cell, cell, first_channel, folder)
        if split is not None:
            clip.split = split_name(cells[split])
        try:
            if tested:
                clip.excluded = where.fails({name: cells[i] for name, i in tested.items()})
            if times and not clip.excluded:
                clip.span, clip.timing = times.span(cells), times.timing
            clips[line] = clip
        except InputError as error:
            findings.errors.append(f"{place}: {error}")
    if not times or (times.end is None and times.duration is None):
        _refuse_shared_recordings(table, list(clips.values()))
    return clips


def _full_rows(
    source: CorpusSource, table: Table, audio: int, text: int
) -> Iterator[tuple[int, str, list[str]]]:
    findings, width, name = source.findings, len(table.header), f"{table.path}{table.counts}"
    for line, cells in table.rows:
        place = f"{name}{line}"
        if table.has_header and cells == table.header:  # tables joined with `cat`
            continue
        if len(cells) < width:
            cells = cells + [""] * (width - len(cells))
        if not cells[text] and not is_audio(cells[audio]):
            cause = "no transcript" if cells[audio] else "no audio file and no transcript"
            findings.left_out[cause].append(place)
        elif any(cells[width:]):
            findings.errors.append(
                f"{place}: the row has {len(cells)} cells and the table has {width} columns. "
                "Put a text that holds the separator between double quotes."
            )
        elif not cells[audio]:
            findings.errors.append(f"{place}: the row has a text and no audio path. Fill it in.")
        elif _FORMULA_ERROR.fullmatch(cells[text]):
            findings.errors.append(
                f"{place}: the text is {cells[text]}, a spreadsheet's error. Type the text again."
            )
        else:
            if "\n" in cells[text]:
                findings.notes.append(f"A text of several lines, read as one clip's: {place}")
            yield line, place, cells


def _refuse_shared_recordings(table: Table, clips: list[Clip]) -> None:
    """Raises if untimed rows are parts of long recordings, which --skip-bad would take whole."""
    clips = [clip for clip in clips if not clip.excluded]
    if len({clip.audio for clip in clips}) == len(clips):
        return
    texts = Counter(key[:2] for key in {(c.audio, c.named_channel, c.text) for c in clips})
    shared = [clip for clip in clips if texts[clip.audio, clip.named_channel] > 1]
    if len(shared) > len(clips) / 2:
        first, second, *_ = (clip for clip in shared if clip.audio == shared[0].audio)
        raise InputError(
            f"{second.where}: {first.audio} is also at {first.where}, with another text, and no "
            "column is known to say where each ends. Remove one of the two, or name the columns "
            f"with --start-column and --end-column: {table.describe()}."
        )


@dataclass(frozen=True)
class TimeColumns:
    start: int
    end: int | None
    duration: int | None
    timing: TimeFormat
    duration_scale: float  # turns the duration into the unit of the start

    def span(self, cells: list[str]) -> Span | None:
        columns = self.start, self.end, self.duration
        start, end, duration = (None if column is None else cells[column] for column in columns)
        unit = self.timing.unit
        for cell in (start or "", end or ""):
            if is_time(cell) and unit_of(cell) not in ("", unit or "s"):
                raise InputError(f"{cell!r} is not in the unit of the others. Write all alike.")
            if unit in ("ms", "samples") and _THOUSANDS.fullmatch(cell):
                raise InputError(f"{cell!r} may count thousands. Write it with no separator.")
        if duration and not end and self.duration_scale != 1:
            duration = f"{parse_time(duration) * self.duration_scale:f}"
        return parse_span(start, end, duration)


def find_time_columns(table: Table, options: SourceOptions) -> TimeColumns | None:
    """Returns the columns of times and their unit, or None if the table has no start times."""
    named = {role: _time_candidates(table, role) for role in _TIME_ROLES}
    # Beside an onset or a start, an offset is where the sound stops.
    offsets = [i for i in named["start"] if name_key(table.header[i]).startswith("offset")]
    onsets = [i for i in named["start"] if name_key(table.header[i]).startswith("onset")]
    if offsets and onsets and not named["end"]:
        named["start"], named["end"] = onsets, offsets
    columns: dict[str, int | None] = {}
    for role, found in named.items():
        if (choice := getattr(options, f"{role}_column")) is not None:
            found = chosen_column(table, f"--{role}-column", choice, may_be_none=True)
        columns[role] = found[0] if found else None
    start, end, duration = columns.values()
    if start is None:
        given = {options.end_column, options.duration_column, options.time_unit} - {None, "none"}
        if given:
            raise InputError(
                f"{table.path}: no column holds the start times. The columns are "
                f"{table.describe()}. Give its name or number with --start-column."
            )
        return None

    unit = options.time_unit or _unit_in_name(table, start) or _unit_in_cells(table, columns)
    scale = 1.0
    if duration is not None and end is None:
        other = _unit_in_name(table, duration) or unit
        scale = {("s", "ms"): 1000, ("ms", "s"): 0.001}.get((other, unit), 1.0)
        if unit == "" and other:
            unit = other
        elif other != unit and scale == 1:
            raise InputError(
                f"{table.path}: the starts are in {unit} and the durations in {other}. "
                "Write both in one unit, or add a column of ends."
            )
    elif end is not None and not options.time_unit:
        other = _unit_in_name(table, end)
        if other and unit and other != unit:
            raise InputError(
                f"{table.path}: the starts are in {unit} and the ends in {other}. Choose two "
                f"columns of one unit with --start-column and --end-column: {table.describe()}."
            )
    return TimeColumns(start, end, duration, TimeFormat(str(table.path), unit), scale)


def _time_candidates(table: Table, role: str) -> list[int]:
    sure, likely = [], []
    for index, name in enumerate(table.header if table.has_header else []):
        if (match := _TIME_COLUMN.fullmatch(name_key(name))) and match[role]:
            cells = [cell for cell in table.sample(index) if cell]
            if _CERTAIN.fullmatch(name_key(name)):
                sure.append(index)
            elif _unit_in_name(table, index) or sum(map(is_time, cells)) > len(cells) / 2:
                likely.append(index)
    return sure + likely


def _unit_in_name(table: Table, column: int) -> str:
    match = _TIME_COLUMN.fullmatch(name_key(table.header[column]))
    return next((unit for unit in _UNITS if match and match[unit]), "")


def _unit_in_cells(table: Table, columns: dict[str, int | None]) -> str:
    times = [table.sample(column) for column in columns.values() if column is not None]
    if stated := next(filter(None, map(unit_of, filter(is_time, times[0]))), ""):
        return stated
    if len(times) == 3:
        # SpeechBrain gives start and stop in samples, and the duration in seconds.
        rows = [map(parse_time, row) for row in zip(*times, strict=True) if all(map(is_time, row))]
        ratios = [(end - start) / duration for start, end, duration in rows if duration]
        ratio = median(ratios) if ratios else 1
        if abs(ratio / 1000 - 1) < 0.02:
            return "ms"
        if any(abs(ratio / rate - 1) < 0.02 for rate in _RATES):
            return "samples"
    cells = [cell for cells in times[:2] for cell in cells if is_time(cell)]
    is_whole = all(parse_time(cell).is_integer() and not unit_of(cell) for cell in cells)
    return "" if is_whole else "s"
