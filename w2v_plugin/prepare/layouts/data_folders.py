"""The data folders of Kaldi, and of fairseq, such as `w2v prepare` writes.

A command in wav.scp is never run. Only those that decode one whole file, and perhaps pick a channel
or change the rate, are understood: any other might alter the sound, and no longer fit its text.
"""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.corpus.manifest import find_move
from w2v_plugin.corpus.provenance import ClipKeys, read_provenance
from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, NamedChannel, Span, TimeFormat
from w2v_plugin.prepare.audio_index import Folder
from w2v_plugin.prepare.destination import DICTIONARY
from w2v_plugin.prepare.segments import parse_span
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.splits import split_name
from w2v_plugin.text.files import decode

Entries = dict[str, tuple[str, str]]  # id -> the file and line, and the rest of the line

# Each word of the command ends in a line break, which no word can hold.
_FILE = r"(?P<path>[^-\n][^\n]*) "
_SOX_OPTION = r"(?:-[tbe] [\w-]+ |-r [\d.k]+ |-[RDGLBqs2] |-V\d? |--no-dither )"
_FFMPEG_QUIET = r"(?:-(?:v|loglevel|threads) \w+ |-(?:y|nostdin|hide_banner|nostats|vn) )"
_PROGRAMS = {
    "sph2pipe": rf"(?:-f (?:wav|rif) |-p |-c (?P<from1>[12]) )*{_FILE}",
    "flac": rf"(?:-[cds]+ |--(?:decode|stdout|silent) )+{_FILE}",
    "cat": _FILE,
    "sox": rf"(?:-t (?:wav|flac|mp3|ogg|sph) |-[RDGq] |-V\d? )*{_FILE}"
    rf"(?:{_SOX_OPTION}|(?P<mix>-c 1 ))*- "
    r"(?:rate (?:-[qlmhv] )?[\d.k]+ |dither |remix (?P<from1>[1-9]\d*) "
    r"|(?P<mix2>channels 1 |remix (?:-|1,2|1-2) ))*",
    "ffmpeg": rf"{_FFMPEG_QUIET}*-i {_FILE}"
    rf"(?:{_FFMPEG_QUIET}|-(?:ar|ab|f) \w+ |-(?:acodec|c:a) pcm_\w+ |(?P<mix>-ac 1 )"
    r"|-map_channel 0\.0\.(?P<from0>\d+) "
    r"|-(?:af|filter:a) pan=(?:mono|1c)\|(?:c0|FC)=(?:c(?P<pan>\d+)|F(?P<side>[LR])) )*"
    r"(?:-|pipe:1?|/dev/stdout) ",
}
_PATTERNS = {name: re.compile(form.replace(" ", r"\n")) for name, form in _PROGRAMS.items()}
_PICKS = re.compile(r"^(?:remix|-map_channel|-af|-filter:a)$", re.MULTILINE)


class WavEntry(NamedTuple):
    path: str
    channel: int | None = None  # from 0
    mixes: bool = False


def read_kaldi(source: CorpusSource, folder: Folder) -> list[Clip] | None:
    """Returns the clips of `wav.scp` and `text`, and of the optional files that go with them."""

    def read(name: str) -> Entries:
        return read_entries(source, folder.path / name) if name in folder.files else {}

    if "wav.scp" not in folder.files:
        return None
    if "text" not in folder.files:
        raise InputError(
            f"{folder.path} has wav.scp but no `text`. Add it, with lines `ID the words`."
        )
    findings = source.findings
    recordings, texts, speakers, segments = map(read, ("wav.scp", "text", "utt2spk", "segments"))
    files = {key: _wav_entry(*entry) for key, entry in recordings.items()}
    sides = {key: _side(*entry) for key, entry in read("reco2file_and_channel").items()}
    timing = TimeFormat(str(folder.path / "segments"))

    for key, (where, _) in (segments or recordings).items():
        if key not in texts:
            findings.left_out["no transcript"].append(where)
    clips = []
    for key, (where, text) in texts.items():
        try:
            recording, span, channel = _segment(key, segments) if segments else (key, None, None)
            if not (file := files.get(recording, WavEntry(""))).path:
                raise InputError(f"wav.scp has no path for {recording!r}. Add its line.")
        except InputError as error:
            findings.errors.append(f"{where}: {error}")
            continue
        speaker = speakers[key][1] if key in speakers else ""
        clip = Clip(file.path, text, where, speaker, span=span, timing=timing)
        if file.channel is not None or file.mixes:  # the command leaves nothing to choose from
            clip.channel = file.channel
        elif channel is not None:
            clip.named_channel = NamedChannel(channel, channel, 0, timing.file)
        elif side := sides.get(recording):
            clip.named_channel = NamedChannel(side, side, 1, str(folder.path))
        clips.append(clip)
    source.follow_paths(folder.path / "wav.scp", clips, folder.split)
    return clips


def read_entries(source: CorpusSource, path: Path) -> Entries:
    """Reads a file of lines in Kaldi's form, `ID rest`, which LibriSpeech's transcripts share."""
    entries: Entries = {}
    for number, line in enumerate(source.text(path).split("\n"), 1):
        if line.strip():
            key, *rest = line.split(maxsplit=1)
            if key in entries:
                raise InputError(
                    f"{path}:{number}: the id {key!r} is already at {entries[key][0]}. "
                    "Give each line an id of its own."
                )
            entries[key] = f"{path}:{number}", "".join(rest).strip()
    return entries


def _side(where: str, rest: str) -> str:
    if len(rest.split()) != 2:
        raise InputError(f"{where}: write `RECORDING FILE CHANNEL`, with a channel such as A or B.")
    return rest.split()[1]


def _segment(key: str, segments: Entries) -> tuple[str, Span | None, str | None]:
    """Returns the recording, the times, and the channel from 0 that a fifth field may give."""
    if key not in segments:
        raise InputError(f"`segments` has no line for {key!r}. Add it.")
    where, rest = segments[key]
    if len(rest.split()) not in (3, 4):
        raise InputError(f"write {where} as `UTTERANCE RECORDING START END`.")
    recording, start, end, *channel = rest.split()
    # Kaldi writes -1 for the end of the recording.
    span = parse_span(start, None if end in ("-1", "-1.0") else end)
    return recording, span, next(iter(channel), None)


def _wav_entry(where: str, line: str) -> WavEntry:
    if "|" not in (line[:1], line[-1:]):
        return WavEntry(line.strip("\"'"))
    try:
        program, *words = shlex.split(line.removesuffix("|"))
    except ValueError:
        program, words = "", []
    pattern, arguments = _PATTERNS.get(os.path.basename(program)), "\n".join([*words, ""])
    match = pattern.fullmatch(arguments) if pattern else None
    if not match or len(_PICKS.findall(arguments)) > 1:
        raise InputError(
            f"{where}: this is a piped command that does more than decode one file or one of its "
            "channels, and commands are never run. Write its output to a file, and put that "
            "file's path in wav.scp."
        )
    found = {name: value for name, value in match.groupdict().items() if value}
    channel = None
    if "side" in found:
        channel = "LR".index(found["side"])
    elif number := found.get("from1") or found.get("from0") or found.get("pan"):
        channel = int(number) - ("from1" in found)
    return WavEntry(found["path"], channel, "mix" in found or "mix2" in found)


def read_prepared(source: CorpusSource, top: Folder) -> list[Clip] | None:
    """Returns the clips of fairseq's manifests and labels, to be merged or filtered."""
    names = [name[:-4] for name in top.files if name.endswith(".ltr")]
    if DICTIONARY not in top.files or not names:
        return None
    clips: dict[object, Clip] = {}
    entries, key = read_provenance(top.path).entries, ClipKeys()
    # `train` repeats the clips of `train_clean` and the like, so it comes last.
    for name in sorted(names, key=lambda name: role_of(name) == name):
        manifest, labels = top.path / f"{name}.tsv", top.path / f"{name}.ltr"
        if manifest.name not in top.files:
            raise InputError(f"{labels} has no {manifest.name} beside it. Add it, or remove this.")
        listed = decode(manifest.read_bytes(), manifest, source.options.encoding)
        root, *rows = listed.rstrip("\n").split("\n")
        texts = source.text(labels).removesuffix("\n").split("\n")
        if len(rows) != len(texts):
            raise InputError(
                f"{labels} has {len(texts)} lines, and {manifest} has {len(rows)} clips. "
                "Give each clip one line."
            )
        paths = [os.path.join(root.strip(), row.partition("\t")[0]) for row in rows]
        move = find_move(manifest, paths)
        for number, (path, letters) in enumerate(zip(paths, texts, strict=True), 2):
            audio = os.path.abspath(os.path.join(top.path, move.follow(path) if move else path))
            text = letters.replace(" ", "").replace("|", " ")
            clip = Clip(audio, text, f"{manifest}:{number}", split=split_name(name))
            if (found := entries.get(key(audio))) and found[0].where:
                clip.origin, clip.speaker = found[0]._replace(excerpt=0), found[0].speaker
            clips.setdefault((audio, text, role_of(name) or name), clip)
        source.findings.guarded.append(manifest)
    return list(clips.values())
