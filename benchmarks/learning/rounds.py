"""Grows a Czech corpus in rounds through ELAN files, as a field linguist would, and scores each.

The dialogue of Fish Fillets NG (GPL 2) is joined into long recordings, with a tier for each of its
two main voices and one for the rest. No level of the game is in two recordings. `prepare` chooses
the validation clips among the first round's. Every later round transcribes the empty segments of a
new recording, corrects them to the game's own text, adds the file and repeats the training command.
A control repeats it as often on the first round's data, so that time alone explains no gain.
"""

from __future__ import annotations

import argparse
import itertools
import random
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jiwer
import numpy as np
import pympi
import soundfile

from benchmarks import processes
from benchmarks.accuracy.foreign import dialogue
from examples.prompts import MAX_SECONDS
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.checkpoints.seen import trained_clips
from w2v_plugin.corpus.split import load_held_out
from w2v_plugin.decode.evaluation import evaluate
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.errors import InputError
from w2v_plugin.run.command import setting
from w2v_plugin.text.labels import read_dictionary

_RATE = 16000
_TEST_MINUTES, _FIRST_MINUTES, _ADDED_MINUTES, _ADDITIONS = 10, 20, 20, 3
_VOICES = {"-m-": "small", "-v-": "big"}  # by the name of a line's file
_HELD_OUT = "valid", "test"

Line = tuple[Path, str]  # audio and text
Segment = tuple[str, int, int]  # a tier, and times in milliseconds


def _lines(out: Path) -> Iterator[Sequence[Line]]:
    """Yields each level's lines, in a seeded order of the levels."""
    lines = sorted(x for x in dialogue(out) if soundfile.info(x[0]).duration <= MAX_SECONDS)
    levels = [list(own) for _, own in itertools.groupby(lines, lambda x: x[0].parts[-3])]
    return iter(random.Random(0).sample(levels, len(levels)))


def _record(levels: Iterator[Sequence[Line]], minutes: int, wav: Path) -> dict[Segment, str]:
    """Writes whole levels, with pauses, until there is so much speech. Returns the true texts."""
    texts, speech = {}, 0
    wav.parent.mkdir(parents=True)
    with soundfile.SoundFile(wav, "w", _RATE, 1, "PCM_16") as file:
        while speech < 60 * minutes * _RATE:
            for path, text in next(levels):
                audio = np.concatenate(list(stream_audio(str(path), _RATE))).clip(-1, 1)
                voice = next((name for mark, name in _VOICES.items() if mark in path.name), "other")
                start, end = (1000 * x // _RATE for x in (file.frames, file.frames + len(audio)))
                texts[voice, start, end] = text.strip()
                file.write(np.append(audio, np.zeros(_RATE // 2)))
                speech += len(audio)
    return texts


def _write_elan(wav: Path, texts: dict[Segment, str]) -> Path:
    elan = pympi.Eaf()
    elan.remove_tier("default")
    elan.add_linked_file(wav.as_uri(), f"./{wav.name}")
    for voice in sorted({voice for voice, _, _ in texts}):
        elan.add_tier(voice, part=voice)
    for segment, text in texts.items():
        elan.add_annotation(*segment, text)
    elan.to_file(str(path := wav.with_suffix(".eaf")))
    return path


def _correct(draft: Path, texts: dict[Segment, str]) -> float:
    """Puts the true texts into a draft. Returns the share of its segments that had words."""
    elan, filled = pympi.Eaf(str(draft)), 0
    for voice in {voice for voice, _, _ in texts}:
        annotations = elan.tiers[voice][0]
        for name, (first, last, text, svg) in annotations.items():
            true = texts[voice, elan.timeslots[first], elan.timeslots[last]]
            annotations[name], filled = (first, last, true, svg), filled + bool(text)
    draft.unlink()  # or pympi would keep it under another name
    elan.to_file(str(draft))
    return filled / len(texts)


def _w2v(log: Path, *words: object) -> None:
    command = [str(x) for x in (Path(sys.executable).with_name("w2v"), *words)]
    if error := processes.execute(command, log, {}, limit=4 * 3600).get("error"):
        raise InputError(f"`w2v {words[0]}` {error}")


def _train(args: argparse.Namespace, data: Path, out: Path, number: int, *more: str) -> Path:
    flags = "--model", args.model, "--time", args.time, "--out", out, "--device", "cpu"
    options = f"common.seed={args.seed}", setting("hydra.run.dir", out / "hydra"), *more
    _w2v(out.with_name(f"{out.name}{number}.log"), "train", data, *flags, *options)
    return out / "checkpoint_best.pt"


def _test_cer(model: Path, data: Path) -> float:
    recognizer = Recognizer.load(model, device="cpu", lm=False)
    clips = evaluate(recognizer, load_held_out(data, "test", "ltr", None)).clips
    return 100 * jiwer.cer([x.reference for x in clips], [x.hypothesis for x in clips])


def _held_out_files(data: Path) -> list[bytes]:
    return [(data / f"{x}.{kind}").read_bytes() for x in _HELD_OUT for kind in ("tsv", "ltr")]


def measure(args: argparse.Namespace) -> Iterator[str]:
    """Yields the table's rows, one for each round."""
    work, levels = args.out / f"rounds-seed{args.seed}", _lines(args.out)
    shutil.rmtree(work, ignore_errors=True)
    data, first = work / "data", work / "first"
    for split, minutes in (("test", _TEST_MINUTES), ("train", _FIRST_MINUTES)):
        wav = work / "field" / split / f"{split}.wav"
        _write_elan(wav, _record(levels, minutes, wav))
    _w2v(work / "prepare1.log", "prepare", work / "field", data)
    shutil.copytree(data, first)
    held_out, symbols = _held_out_files(data), read_dictionary(data / "dict.ltr.txt").symbols
    best, control = work / "grown/checkpoint_best.pt", work / "control"
    for number in range(1, 2 + _ADDITIONS):
        drafted = ""
        if number > 1:
            wav, drafts = work / f"visit{number}/visit{number}.wav", work / f"drafts{number}"
            texts = _record(levels, _ADDED_MINUTES, wav)
            empty, log = _write_elan(wav, dict.fromkeys(texts, "")), drafts.with_suffix(".log")
            _w2v(log, "transcribe", best, empty, "--output-dir", drafts)
            drafted = f"{_correct(drafts / empty.name, texts):.0%}"
            _w2v(work / f"prepare{number}.log", "prepare", drafts, data, "--add")
        cer = _test_cer(_train(args, data, best.parent, number), data)
        if number == 1:
            shutil.copytree(best.parent, control)
        unchanged = f"{cer:.1f}" if number == 1 else ""
        if number > 1 and args.control:
            model = _train(args, first, control, number, f"task.round={number}")
            unchanged = f"{_test_cer(model, data):.1f}"
        learnt, now = trained_clips(best), read_dictionary(data / "dict.ltr.txt").symbols
        splits = {x: load_held_out(data, x, "ltr", None) for x in ("train", *_HELD_OUT)}
        leaked = sum(len(learnt.rows_in(splits[x], data)) for x in _HELD_OUT)
        is_kept = _held_out_files(data) == held_out and now[: len(symbols)] == symbols
        minutes = splits["train"].samples.sum() / _RATE / 60
        cells = number, f"{minutes:.0f}", drafted, f"{cer:.1f}", unchanged, len(learnt), leaked
        yield f"| {' | '.join(map(str, cells))} | {'yes' if is_kept else 'NO'} |"
        symbols = now


def main() -> None:
    program = "python -m benchmarks.learning.rounds"
    add = (parser := argparse.ArgumentParser(prog=program, description=__doc__)).add_argument
    add("--out", type=Path, default=Path("runs/learning"), help="default: %(default)s")
    add("--model", default="facebook/wav2vec2-base-960h")
    add("--time", default="2m", help="of each round (default: %(default)s)")
    add("--seed", type=int, default=1)
    add("--control", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    args.out = args.out.resolve()
    print(
        "| Round | Training minutes | Segments drafted | Test CER | Without additions "
        "| Clips learnt | Held-out clips learnt | Held-out files and symbols kept |"
    )
    print("|---" * 8 + "|")
    for row in measure(args):
        print(row, flush=True)


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(str(error))
