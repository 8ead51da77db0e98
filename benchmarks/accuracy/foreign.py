"""Cutting a long Czech recording into clips with a model of another language.

The speech is the dialogue of the game Fish Fillets NG (GPL 2), from Debian's packages.

The mismatched text lacks the first tenth of the lines and 5% of the others, and has about as many
that were not spoken. A clip is right if it lacks at most 0.3 s at either end of its lines, and has
at most that of another. The search's costs were chosen on this recording.

With wav2vec2-base-960h in bf16, the exact text kept 99.6% of the spoken words. The mismatched text
kept 99.2%, and 4.3% of the unspoken ones. Of another text altogether, 0.1% was kept.

Of 10 minutes, 53 of 58 clips were cut correctly, or 44 of 55 with the mismatched text.
"""

from __future__ import annotations

import argparse
import random
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.accuracy.english import PAUSES
from benchmarks.summary import table
from examples.prompts import unpack
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.cli.prepare import _aligner
from w2v_plugin.prepare import Clip
from w2v_plugin.prepare.long_recordings import USUAL_SECONDS, Aligner, cut_long
from w2v_plugin.prepare.report import Findings

_RATE = 16_000
_LINE = re.compile(r'dialogId\("([^"]+)"[^\n]*\n\s*dialogStr\("([^"\n]+)"\)')
_QUIET = 0.05  # of a line's peak; its ends are cut back to this
_SLACK = 0.3  # seconds of a line that a clip may lack, or have of another
_MISMATCHED = 0.05  # of the lines, of each kind

Line = tuple[int | None, str]  # its place in the recording, if it is spoken, and its text


def foreign(args: argparse.Namespace) -> None:
    """Czech lines joined into one recording, and cut as `prepare --align` cuts them."""
    lines, align = dialogue(args.out), _aligner(args.model)
    with tempfile.TemporaryDirectory() as folder:
        audio = Path(folder, "long.wav")
        bounds = join([path for path, _ in lines], audio, 60 * args.minutes)
        versions = texts([text for _, text in lines], len(bounds))
        columns = [judge(align, audio, own, bounds) for own in versions.values()]
    print(f"{len(bounds)} lines, {bounds[-1, 1]:.0f} s\n")
    print(table(["", *versions], ([name, *(x[name] for x in columns)] for name in columns[0])))


def dialogue(out: Path) -> list[tuple[Path, str]]:
    """The recorded lines that have no digits, shuffled."""
    if not (root := out / "packages/fillets-ng").is_dir():
        unpack(["fillets-ng-data", "fillets-ng-data-cs"], root)
    game = root / "usr/share/games/fillets-ng"
    lines = [
        (game / "sound" / script.parent.name / "cs" / f"{name}.ogg", text)
        for script in sorted(game.glob("script/*/dialogs_cs.lua"))
        for name, text in _LINE.findall(script.read_text(encoding="utf-8"))
    ]
    lines = [(path, text) for path, text in lines if path.is_file() and not re.search(r"\d", text)]
    return random.Random(0).sample(lines, len(lines))


def join(paths: Sequence[Path], target: Path, seconds: float) -> np.ndarray:
    """Writes the first lines with pauses between, and returns the start and end of each."""
    draw, bounds = random.Random(0), []
    with soundfile.SoundFile(target, "w", _RATE, 1, "PCM_16") as file:
        for path in paths:
            if file.frames >= seconds * _RATE:
                break
            audio = np.concatenate(list(stream_audio(str(path), _RATE))).clip(-1, 1)
            loud = np.flatnonzero(np.abs(audio) >= _QUIET * np.abs(audio).max())
            bounds.append((file.frames + loud[[0, -1]]) / _RATE)
            file.write(np.append(audio, np.zeros(round(draw.uniform(*PAUSES) * _RATE))))
    return np.array(bounds)


def texts(written: Sequence[str], spoken: int) -> dict[str, list[Line]]:
    """The exact text of the first `spoken` lines, a faulty one, and that of other lines."""
    draw, others = random.Random(0), written[spoken:]
    exact: list[Line] = list(enumerate(written[:spoken]))
    loose: list[Line] = []
    for place, text in exact[spoken // 10 :]:
        unspoken = spoken // 10 if place == spoken // 2 else int(draw.random() < _MISMATCHED)
        loose += [(None, other) for other in draw.sample(others, unspoken)]
        loose += [(place, text)] * (draw.random() >= _MISMATCHED)
    wrong: list[Line] = [(None, text) for text in others[:spoken]]
    return {"Exact text": exact, "Mismatched text": loose, "Another text": wrong}


def judge(align: Aligner, audio: Path, lines: Sequence[Line], bounds: np.ndarray) -> dict[str, str]:
    """A clip is right if it holds the lines of its label, as far as that has them, and no other."""
    text = " ".join(text for _, text in lines)
    parts = align(str(audio), text)
    whole = Clip(str(audio), text, "text")
    clips = cut_long([whole], lambda *_: parts, str, USUAL_SECONDS, Findings())
    places = np.array([-1 if n is None else n for n, own in lines for _ in own.split()])
    words = [part for part in parts if part.text]
    middles = np.array([(x.start + x.end) / 2 if x.usable else -1 for x in words])
    kept, right, longest = np.zeros(len(words), bool), 0, 0.0
    for clip in clips:
        assert clip.span is not None and clip.span[1] is not None
        start, end = clip.span[0], clip.span[1]
        inside = (start <= middles) & (middles <= end)
        shared = np.minimum(bounds[:, 1], end) - np.maximum(bounds[:, 0], start)
        own = set(places[inside].tolist())
        entire = sorted(own - set(places[~inside].tolist()) - {-1})
        right += bool(
            set(np.flatnonzero(shared > _SLACK).tolist()) <= own
            and own <= set(np.flatnonzero(shared > 0).tolist())
            and (np.abs(bounds[entire] - bounds[entire].clip(start, end)) <= _SLACK).all()
        )
        kept, longest = kept | inside, max(longest, end - start)

    def share(flags: np.ndarray) -> str:
        return f"{flags.mean():.1%} of {len(flags):,}" if len(flags) else ""

    return {
        "Spoken words kept": share(kept[places >= 0]),
        "Unspoken words kept": share(kept[places < 0]),
        "Longest clip": f"{longest:.1f} s",
        "Clips with the right speech": f"{right} of {len(clips)}",
    }
