"""Settles where in its recording each clip lies: its times in seconds, and its channel.

A source seldom says what its times count, or from where it counts its channels, so both are settled
against the audio's headers. `--time-unit` and `--channel` override; by default channels are mixed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from w2v_plugin.audio.headers import Header
from w2v_plugin.audio.reading import read_header
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import RATE, Clip, NamedChannel, SourceOptions, Span, TimeFormat, grouped
from w2v_plugin.prepare.audio_index import is_named
from w2v_plugin.prepare.report import Findings, count, in_parallel, option

# A part that leaves no more than this of its recording is the recording.
_WHOLE_SECONDS = 0.05
_NOT_IN_MANIFEST = re.compile(r"[\t\n\r\ud800-\udfff]")

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d\d?)?|[.,]\d+)(?: ?m?s)?")
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "samples": "samples"}
# Speech has about 4 Chinese characters or 14 Latin letters a second.
_LETTERS_PER_SECOND = (2, 40)
_SAME_LENGTH_SECONDS = 0.1
_PADDING_SECONDS = 1.0

_SIDES = {"left": 0, "l": 0, "a": 0, "right": 1, "r": 1, "b": 1}
_LABEL = re.compile(r"(?:ch(?:an(?:nel)?)?[ ._-]?)?(\d{1,4}|[ablr]|left|right)(?:\.0)?")
# In a tier's name, a bare number or letter is more likely a speaker.
_IN_NAME = re.compile(
    r"(?<![^\W_])(?:(left|right)|ch(?:an(?:nel)?)?[ ._-]?(\d{1,2})"
    r"|ch(?:annel[ ._-]?|[ ._-])([ablr]))(?![^\W_])"
)


def measure(clips: Sequence[Clip], known: Mapping[str, Header], findings: Findings) -> list[Clip]:
    """Returns the clips whose audio opens, with their lengths set and their spans in seconds.

    The `known` headers are not read again. A clip that is left out already causes no error.
    """

    def refuse(clip: Clip, problem: object) -> None:
        if clip.text and not clip.excluded:
            findings.errors.append(f"{clip.where}: {problem}")

    paths = list(dict.fromkeys(c.audio for c in clips if not c.embedded and c.audio not in known))
    # More threads than cores, because the time goes in waiting for the disk or the network.
    batch = 1 + min(len(paths) // 256, 63)
    results = in_parallel(read_header, paths, len(paths), "Reading headers", 16, 64, batch)
    headers = dict(zip(paths, results, strict=True)) if paths else {}
    opened = []
    for clip in clips:
        header = headers.get(clip.audio) or known.get(clip.audio)
        if isinstance(header, InputError):
            refuse(clip, header)
            continue
        if header is not None:
            clip.samples, clip.rate, clip.channels = header
        opened.append(clip)
    _settle_units(opened, findings)
    _settle_channels(opened)
    measured = []
    for clip in opened:
        whole = clip.samples, clip.rate, clip.channels
        if problem := _set_length(clip):
            refuse(clip, problem)
            continue
        if clip.audio == clip.origin.recording:
            start = clip.span[0] if clip.span else None
            end = None if start is None else round(start + clip.seconds, 6)
            clip.origin = clip.origin._replace(
                start=start, end=end, channel=clip.channel, header=whole
            )
        measured.append(clip)
    is_one_each = len({clip.audio for clip in opened}) == len(opened)
    if findings.has_columns and is_one_each and 2 * len(measured) < len(opened):
        findings.advice.append("Add --start-column none if the clips are cut already.")
    return measured


def _set_length(clip: Clip) -> str | None:
    """Sets the clip's own length. Returns what is wrong, if the recording cannot hold the clip."""
    if clip.channel is not None and clip.channel >= clip.channels:
        return (
            f"the clip is on channel {clip.channel + 1}, counted from 1, but {clip.audio} has "
            f"{count(clip.channels, 'channel')}. Correct it, or mix them with --channel '*=all'."
        )
    if not clip.embedded and _NOT_IN_MANIFEST.search(clip.audio):
        return f"a manifest cannot hold the name {clip.audio!r}. Rename the file."
    if clip.channels == 1:
        clip.channel = None
    elif clip.channel is not None:  # a manifest cannot name a channel, so it has to be cut out
        clip.span = clip.span or (0.0, None)
    if clip.span is not None:
        whole = clip.seconds
        start, end = clip.span[0], clip.span[1] or whole
        if start >= whole or end > whole + (clip.timing.slack if clip.timing else 0):
            return (
                f"the clip runs from {start:g} s to {end:g} s, but {clip.audio} lasts "
                f"{whole:.2f} s. Count the times from the start of that file."
            )
        if start == 0 and end >= whole - _WHOLE_SECONDS and clip.channel is None:
            clip.span = None
        else:
            clip.samples, clip.rate = round((min(end, whole) - start) * RATE), RATE
    return None if clip.samples else f"the clip in {clip.audio} has no samples. Remove it."


def is_time(cell: str) -> bool:
    return _TIME.fullmatch(cell) is not None


def unit_of(cell: str) -> str:
    """Returns the unit that a time states itself, if any."""
    return "ms" if cell.endswith("ms") else "s" if cell.endswith("s") or ":" in cell else ""


def parse_time(cell: str) -> float:
    if not (match := _TIME.fullmatch(cell)):
        raise InputError(f"{cell!r} is not a time. Write a number (12.5) or h:mm:ss (0:00:12.5).")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def parse_span(start: str | None, end: str | None, duration: str | None = None) -> Span | None:
    """Returns the span that the cells name. A duration alone describes the whole file."""
    if start == "" and end:
        raise InputError("the clip has an end and no start. Fill it in.")
    if not start:
        return None
    first = parse_time(start)
    last = parse_time(end) if end else first + parse_time(duration) if duration else None
    if last is not None and last <= first:
        raise InputError(f"the clip runs from {first:g} to {last:g}. Correct the times.")
    return first, last


def _settle_units(clips: Sequence[Clip], findings: Findings) -> None:
    """Turns the spans into seconds. The clips still have their whole recordings' lengths."""
    files = grouped((clip.timing, clip) for clip in clips if clip.span and clip.timing)
    for timing, timed in files.items():
        units = [timing.unit] if timing.unit else list(_UNIT_NAMES)
        if any(_are_cut_already(timed, unit) for unit in units):
            heading = "Used whole, as the recordings are as long as their times say"
            findings.lists[heading].append(timing.file)
            for clip in timed:
                clip.span = None
            continue
        unit = timing.unit or _infer_unit(timing, timed, findings)
        for clip in timed:
            start, end = _in_seconds(clip, unit)
            clip.span = start, (end if clip.span and clip.span[1] else None)


def _infer_unit(timing: TimeFormat, clips: list[Clip], findings: Findings) -> str:
    if _most_fit(clips, "s"):
        return "s"
    fitting = [unit for unit in ("ms", "samples") if _most_fit(clips, unit)]
    slowest, fastest = _LETTERS_PER_SECOND
    likely = [unit for unit in fitting if slowest <= _speaking_rate(clips, unit) <= fastest]
    # Milliseconds fit as samples too, but samples would fill a recording only by chance.
    if "ms" in fitting and max(_in_seconds(c, "ms")[1] / c.seconds for c in clips) > 0.5:
        likely = ["ms"]
    if len(likely) == 1:
        heading = f"Times read as {_UNIT_NAMES[likely[0]]} (if they are not, set --time-unit)"
        findings.lists[heading].append(timing.file)
        return likely[0]
    if fitting:
        choices = " or ".join(f"--time-unit {unit}" for unit in fitting)
        raise InputError(
            f"{clips[0].where}: the times do not fit the recordings as seconds. "
            f"Correct them, or say what they count: {choices}"
        )
    return "s"


def _in_seconds(clip: Clip, unit: str) -> tuple[float, float]:
    start, end = clip.span or (0, None)
    scale = {"s": 1, "ms": 1000, "samples": clip.rate}[unit]
    return start / scale, end / scale if end else clip.seconds


def _fits_recording(clip: Clip, unit: str) -> bool:
    start, end = _in_seconds(clip, unit)
    return start < clip.seconds and end <= clip.seconds + _SAME_LENGTH_SECONDS


def _most_fit(clips: list[Clip], unit: str) -> bool:
    # Seconds get the benefit of the doubt, so that a table's few wrong times are named.
    fitting = sum(_fits_recording(clip, unit) for clip in clips)
    return fitting > (0 if unit == "s" and len(clips) < 3 else len(clips) / 2)


def _speaking_rate(clips: list[Clip], unit: str) -> float:
    timed = ((len(clip.text), *_in_seconds(clip, unit)) for clip in clips)
    return median(letters / max(end - start, 1e-6) for letters, start, end in timed)


def _are_cut_already(clips: list[Clip], unit: str) -> bool:
    """Returns whether the times are those that the clips had before they were cut out."""
    shares_recordings = len({clip.audio for clip in clips}) < len(clips)
    if shares_recordings or all(_fits_recording(clip, unit) for clip in clips):
        return False

    def is_whole(clip: Clip) -> bool:
        start, end = _in_seconds(clip, unit)
        # A start past the end leaves no doubt, so the clip may have been padded.
        slack = _PADDING_SECONDS if start >= clip.seconds else _SAME_LENGTH_SECONDS
        return abs(end - start - clip.seconds) <= slack

    late = sum(_in_seconds(clip, unit)[0] >= clip.seconds for clip in clips)
    # Each recording's first clip starts early, and is padded like the others.
    return sum(map(is_whole, clips)) > (0.5 if 2 * late > len(clips) else 0.9) * len(clips)


def channels_of_tiers(names: Sequence[str]) -> dict[str, NamedChannel]:
    """Returns the channel that each name of one file's tiers gives, which may be none."""
    labels = {}
    is_pair = {"l", "r"} <= {name.casefold() for name in names}
    for name in names:
        match = _IN_NAME.search(name.casefold())
        is_side = is_pair and name.casefold() in ("l", "r")
        labels[name] = match[match.lastindex or 0] if match else name if is_side else ""
    first = 0 if {"0", "00"} & set(labels.values()) else 1
    return {name: NamedChannel(name, label, first) for name, label in labels.items()}


def channel_option(clip: Clip, options: SourceOptions) -> tuple[str, int | None] | None:
    """Returns the last --channel that names the clip's speaker, tier or channel."""
    names = clip.speaker, clip.named_channel.name if clip.named_channel else ""
    fitting = [one for one in options.channel if any(is_named(name, one[0]) for name in names)]
    return fitting[-1] if fitting else None


def apply_channel_options(clips: Sequence[Clip], options: SourceOptions) -> None:
    unused = dict(options.channel)
    for clip in clips if unused else ():
        if answer := channel_option(clip, options):
            clip.channel, clip.named_channel = answer[1], None
            unused.pop(answer[0], None)
    if unused:
        raise InputError(
            f"--channel: no clip is left whose speaker, tier or channel is {next(iter(unused))!r}. "
            "Correct the name, or drop the option."
        )


def _settle_channels(clips: Iterable[Clip]) -> None:
    """Turns names into numbers, now that each recording's number of channels is known.

    A mono file is taken to be the channel already, as corpora are often split after the fact.
    """
    names = [(clip, clip.named_channel) for clip in clips if clip.channels > 1]
    for group in grouped((x.group, (clip, x)) for clip, x in names if x and x.label).values():
        matches = {named.label: _LABEL.fullmatch(named.label.casefold()) for _, named in group}
        labels = {written: match[1] if match else "" for written, match in matches.items()}
        numbers = {int(label) for label in labels.values() if label.isdecimal()}
        labels_of: dict[str, str] = {}
        for clip, named in group:
            label = labels[named.label]
            if label in _SIDES:
                clip.channel = _SIDES[label]
            elif label:
                first = 0 if 0 in numbers else named.first
                if first is None and not {1, clip.channels} <= numbers:
                    raise _ask_for_channel(clip, named, "may count from 0 or from 1")
                clip.channel = int(label) - (1 if first is None else first)
            elif re.fullmatch(r"\d+( \d+)+", named.label):  # lhotse's list of channels
                if len(named.label.split()) < clip.channels:
                    raise _ask_for_channel(clip, named, "lists several")
            # Words may be a broadcaster's name, but not if they differ within one recording.
            elif labels_of.setdefault(clip.audio, named.label) != named.label:
                raise _ask_for_channel(clip, named, "is not a number or a side")


def _ask_for_channel(clip: Clip, named: NamedChannel, cause: str) -> InputError:
    return InputError(
        f"{clip.where}: {clip.audio} has {clip.channels} channels, and the channel {named.name!r} "
        f"{cause}. Say which it is, with left, right, a number from 1, or all for their mix: "
        + option("--channel", f"{named.name}=left")
    )
