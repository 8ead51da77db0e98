"""How `w2v prepare` scales with the corpus, and its memory.

The WAV files are in the page cache, and have only 1,000 different lengths, so each is also opened
in the search for copies. On 2 Xeon cores, each layout took 3.6 to 4.4 s for 10,000 clips and 37.5
to 44.5 s for 100,000.

Growing 50,000 clips by 100 opens none of the earlier files, whether the table lists only the new
clips or all of them.

Cutting 3 hours of 44.1 kHz stereo by subtitles peaked at 78 MB. 5 GB of Parquet peaked at 230 MB
with 100 rows a group and 804 MB with 1,000, because Arrow unpacks a page of up to 1,024 rows at
once. One group of 4,000 rows took 1.5 GB.
"""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.bench import Bench
from benchmarks.processes import execute, interleave
from benchmarks.summary import Report, Run, contender_table, ratio, spreads, table

_RATE = 16_000
_WORDS = ("the", "green", "kettle", "sings", "at", "dawn,", "while", "a", "small", "boat", "drifts")


def _sound(seconds: float, seed: int = 0) -> bytes:
    file = io.BytesIO()
    noise = np.random.default_rng(seed).integers(-9000, 9000, int(seconds * _RATE), np.int16)
    soundfile.write(file, noise, _RATE, format="WAV")
    return file.getvalue()


def _text(number: int) -> str:
    return " ".join(_WORDS[(number >> shift) % len(_WORDS)] for shift in range(12)).capitalize()


def _write_clips(root: Path, count: int) -> dict[str, Path]:
    """One tree of recordings, and its texts in each layout."""
    names = [f"{n // 100}/{n // 100}-{n}" for n in range(count)]
    for n, name in enumerate(names):
        for folder in ("audio", "pairs", "texts"):
            (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "audio" / f"{name}.wav").write_bytes(_sound(0.05 + n % 1000 / _RATE, n))
        os.link(root / "audio" / f"{name}.wav", root / "pairs" / f"{name}.wav")
        (root / "pairs" / f"{name}.txt").write_text(_text(n))
        os.link(root / "pairs" / f"{name}.txt", root / "texts" / f"{name}.txt")
    (root / "kaldi").mkdir()
    files: dict[str, Callable[[int, str], str]] = {
        "table.tsv": lambda n, name: f"audio/{name}.wav\t{_text(n)}",
        "kaldi/wav.scp": lambda n, name: f"u{n} {root}/audio/{name}.wav",
        "kaldi/text": lambda n, name: f"u{n} {_text(n)}",
        "ids.txt": lambda n, name: f"{os.path.basename(name)} {_text(n)}",
    }
    for file, line in files.items():
        (root / file).write_text("".join(f"{line(*item)}\n" for item in enumerate(names)))
    sources = {"Table": "table.tsv", "Kaldi": "kaldi", "Text beside audio": "pairs"}
    sources |= {"List of ids": "ids.txt", "Parallel tree": "texts"}
    return {layout: root / name for layout, name in sources.items()}


def _prepare(bench: Bench, words: list[object], log: Path) -> Run:
    out = bench.scratch / "prepared"
    command = [Path(sys.executable).with_name("w2v"), "prepare", *words, out]
    run = execute(list(map(str, command)), log, {"PYTHONDONTWRITEBYTECODE": ""})
    shutil.rmtree(out, ignore_errors=True)
    return run


def speed(bench: Bench) -> Report:
    few, many = (200, 2000) if bench.quick else (10_000, 100_000)
    contenders = {}
    for count in (few, many):
        root = bench.scratch / f"clips{count}"
        sources = _write_clips(root, count)
        for layout, source in sources.items():
            apart = layout in ("List of ids", "Parallel tree")
            words: list[object] = [source, *["--audio-root", root / "audio"] * apart]
            contenders[f"{layout} {count}"] = partial(_prepare, bench, words)
    runs = interleave("preparing", contenders, bench.rounds, bench.logs)
    time = spreads(runs, lambda run: run["wall"])

    def row(layout: str) -> list[str]:
        small, large = f"{layout} {few}", f"{layout} {many}"
        cells = [f"{time[name]:.1f}" if name in time else "failed" for name in (small, large)]
        return [layout, *cells, ratio(time, large, small)]

    header = ["Layout", f"{few:,} clips, s", f"{many:,} clips, s", "Ratio"]
    note = "The whole command, on WAV files that are in the page cache."
    grown = _growing(bench)
    return Report(f"{note}\n\n{table(header, map(row, sources))}\n\n{grown.text}", runs | grown.raw)


# The command, which ends its log with how many of the earlier and of the new recordings it opened.
_COUNTING = """
import sys
from w2v_plugin.cli.main import main
opened = set()
sys.addaudithook(lambda event, words: event == "open" and opened.add(str(words[0])))
status = main(sys.argv[1:])
sounds = [path for path in opened if path.endswith(".wav")]
print(*(sum(f"/audio/{kind}" in path for path in sounds) for kind in ("old", "new")))
sys.exit(status)
"""


def _growing(bench: Bench) -> Report:
    many, few = (2000, 100) if bench.quick else (50_000, 100)
    root, rows = bench.scratch / "growing", []
    for n in range(many + few):
        name = f"audio/{'old' if n < many else 'new'}{n // 100}/{n}.wav"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_sound(0.05 + n % 1000 / _RATE, n))
        rows.append(f"{name}\t{_text(n)}\t{n // 100}\n")
    for name, part in {"old": rows[:many], "new": rows[many:], "all": rows}.items():
        (root / f"{name}.tsv").write_text("".join(["path\ttext\tspeaker\n", *part]))

    def run(source: str, out: str, flags: list[str], log: Path) -> Run:
        words = ["-c", _COUNTING, "prepare", str(root / source), str(root / out), *flags]
        result = execute([sys.executable, *words], log, {"PYTHONDONTWRITEBYTECODE": ""})
        old, new = map(int, log.read_text().split()[-2:])
        return {**result, "old": old, "new": new}

    def grow(source: str, flags: list[str], log: Path) -> Run:
        shutil.rmtree(root / "grown", ignore_errors=True)
        if flags:
            shutil.copytree(root / "first", root / "grown")
        return run(source, "grown", flags, log)

    run("old.tsv", "first", [], bench.logs / "growing-first.log")
    contenders = {
        "--add, a table of the new clips": partial(grow, "new.tsv", ["--add"]),
        "--add, a table of all the clips": partial(grow, "all.tsv", ["--add"]),
        "All the clips anew": partial(grow, "all.tsv", []),
    }
    runs = interleave("growing", contenders, bench.rounds, bench.logs)
    old, new, time = (spreads(runs, itemgetter(name)) for name in ("old", "new", "wall"))
    text = contender_table(
        ["Earlier files opened", "New files opened", "Seconds"],
        runs,
        lambda name: [f"{old[name]:,.0f}", f"{new[name]:,.0f}", f"{time[name]:.1f}"],
    )
    note = f"A folder of {many:,} WAV files, of 1,000 different lengths, grows by {few}."
    return Report(f"{note}\n\n{text}", runs)


def _write_parquet(path: Path, size: int, group_rows: int) -> None:
    import pyarrow
    from pyarrow import parquet

    clip = len(_sound(10))
    audio = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    schema = pyarrow.schema([("audio", audio), ("text", pyarrow.string())])
    with parquet.ParquetWriter(path, schema) as writer:
        for first in range(0, -(-size // clip), group_rows):
            rows = [
                {"audio": {"bytes": _sound(10, n), "path": f"{n}.wav"}, "text": _text(n)}
                for n in range(first, first + group_rows)
            ]
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


def _write_recording(folder: Path, seconds: int) -> None:
    """44.1 kHz stereo, with a subtitle every six seconds."""
    import pysubs2

    folder.mkdir()
    minute = np.random.default_rng(0).integers(-9000, 9000, (60 * 44_100, 2), np.int16)
    with soundfile.SoundFile(folder / "talk.wav", "w", 44_100, 2) as file:
        for _ in range(seconds // 60):
            file.write(minute)
    subtitles = pysubs2.SSAFile()
    for start in range(0, 1000 * seconds, 6000):
        subtitles.append(pysubs2.SSAEvent(start, start + 5000, _text(start)))
    subtitles.save(str(folder / "talk.srt"))
    (folder / "whole.tsv").write_text(f"talk.wav\t{_text(0)}\n")


def memory(bench: Bench) -> Report:
    size, seconds = (2 * 10**7, 120) if bench.quick else (5 * 10**9, 3 * 3600)
    _write_recording(talk := bench.scratch / "talk", seconds)
    length = f"{seconds / 3600:.2g} hours of 44.1 kHz stereo"
    sources: dict[str, list[object]] = {
        f"{length}, cut by subtitles": [talk / "talk.srt"],
        f"{length}, converted whole": [talk / "whole.tsv", "--convert", "--valid-share", 0],
    }
    for rows in (10,) if bench.quick else (100, 1000):
        _write_parquet(path := bench.scratch / f"{rows}.parquet", size, rows)
        sources[f"Parquet of {path.stat().st_size / 1e9:.2g} GB, {rows:,} rows a group"] = [path]
    contenders = {name: partial(_prepare, bench, words) for name, words in sources.items()}
    runs = interleave("preparing-memory", contenders, bench.rounds, bench.logs)
    peak, time = spreads(runs, lambda run: run["memory"] / 1e6), spreads(runs, lambda r: r["wall"])
    text = contender_table(
        ["Peak memory, MB", "Seconds"], runs, lambda n: [f"{peak[n]:,.0f}", f"{time[n]:.0f}"]
    )
    return Report(f"Each Parquet row holds 10 s of noise as WAV.\n\n{text}", runs)
