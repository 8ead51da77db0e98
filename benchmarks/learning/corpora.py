"""Three corpora in languages that the model does not know, and one in English, each as `train`,
`valid` and `test`.

- Italian: the demo's telephone prompts, by Carlo Flora (CC BY 3.0).
- Czech: the dialogue of the game Fish Fillets NG (GPL 2). No level of the game is in two splits.
- Mboshi: fieldwork by Godard et al. (2018). `test` is drawn from their development set.
- Accented: speechocean762 (Zhang et al., 2021; CC BY 4.0). No speaker is in two splits.

`czech-10` and `mboshi-10` keep the text of only 10 training minutes, drawn by clip. The other 50
are in their folder `unlabelled`.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import soundfile

from benchmarks.accuracy import corpora
from benchmarks.accuracy.corpora import Row
from benchmarks.accuracy.foreign import dialogue
from examples.prompts import MAX_SECONDS, fetch_prompts
from w2v_plugin.corpus.split import load_split
from w2v_plugin.errors import InputError

ACCENTED = "accented"
NAMES = ("italian", "czech", "mboshi", ACCENTED)
FEW_LABELS = ("czech-10", "mboshi-10")
UNLABELLED = "unlabelled"
_MINUTES = {"valid": 5, "test": 10, "train": 60}
_ROLES = "test", "valid", "train"
# Stock fairseq needs 16 kHz, and 2% of Mboshi's files are shorter than their headers say.
_FLAGS = ("--convert", "--skip-bad")

Clip = tuple[Path, str]  # audio and text


def prepared(name: str, out: Path, source: Path | None) -> Path:
    """Returns the corpus's data folder, which is made on first use from the user's `source`."""
    data = out / name / "data"
    if name == "italian":
        return corpora.demo(data, out / "prompts", *_FLAGS)
    if (data / "dict.ltr.txt").exists():
        return data
    if name in FEW_LABELS:
        whole, _, minutes = name.partition("-")
        corpora.prepare(_few_labels(prepared(whole, out, source), int(minutes), data), data)
    elif name == ACCENTED:
        corpora.prepare(_accented(source, data.with_name("whole")), data, *_FLAGS)
    else:
        corpora.prepare(_czech(out) if name == "czech" else _mboshi(source), data, *_FLAGS)
    return data


def general_english(out: Path) -> Path:
    """Returns a folder whose `test` has every third English prompt, which no run trains on."""
    if not ((data := out / "general" / "data") / "dict.ltr.txt").exists():
        prompts = enumerate(fetch_prompts("en", out / "prompts"))
        corpora.prepare([(str(x), text, _ROLES[n % 3]) for n, (x, text) in prompts], data, *_FLAGS)
    return data


def _accented(folder: Path | None, whole: Path) -> list[Row]:
    if folder is None:
        raise InputError(
            "Clone jimbozhang/speechocean762 from GitHub, and give its folder as --speechocean. "
            "Or leave that corpus out with --corpora."
        )
    corpora.w2v("prepare", folder, whole, "--overwrite")
    rows: list[Row] = []
    for name in _MINUTES:
        split = load_split(whole, name, "wrd", None)
        clips = [[(Path(split.location(n)), " ".join(split.symbols(n)))] for n in range(len(split))]
        rows += _take(_shuffled(clips), name)
    return rows


def _few_labels(whole: Path, minutes: int, data: Path) -> list[Row]:
    """Returns a corpus's rows with so many training minutes, and links the other clips."""
    (folder := data.with_name(UNLABELLED)).mkdir(parents=True, exist_ok=True)
    rows, samples = [], 0
    for name in _MINUTES:
        split = load_split(whole, name, "wrd", None)
        for row in random.Random(0).sample(range(len(split)), len(split)):
            audio = Path(split.location(row))
            samples += split.samples[row] * (name == "train")
            if samples <= 60 * minutes * split.sample_rate:
                rows.append((str(audio), " ".join(split.symbols(row)), name))
            elif not (folder / audio.name).exists():
                (folder / audio.name).symlink_to(audio)
    return rows


def _czech(out: Path) -> list[Row]:
    def level(clip: Clip) -> str:
        return clip[0].parts[-3]

    levels = [list(own) for _, own in itertools.groupby(sorted(dialogue(out), key=level), level)]
    groups = _shuffled(levels)
    return [row for split in _MINUTES for row in _take(groups, split)]


def _mboshi(folder: Path | None) -> list[Row]:
    if folder is None or not (root := folder / "full_corpus_newsplit").is_dir():
        raise InputError(
            "Clone besacier/mboshi-french-parallel-corpus from GitHub, and give its folder as "
            "--mboshi. Or leave that corpus out with --corpora."
        )

    def clips(part: str) -> Iterator[Sequence[Clip]]:
        paths = sorted(root.glob(f"{part}/*.wav"))
        return _shuffled([[(x, x.with_suffix(".mb.cleaned").read_text("utf-8"))] for x in paths])

    theirs = clips("train")
    return [*_take(theirs, "valid"), *_take(clips("dev"), "test"), *_take(theirs, "train")]


def _shuffled(groups: Sequence[Sequence[Clip]]) -> Iterator[Sequence[Clip]]:
    return iter(random.Random(0).sample(groups, len(groups)))


def _take(groups: Iterable[Sequence[Clip]], split: str) -> Iterator[Row]:
    """Takes whole groups until the split has its minutes."""
    seconds = 0.0
    for group in groups:
        for audio, text in group:
            if (length := soundfile.info(audio).duration) <= MAX_SECONDS:
                seconds += length
                yield str(audio), text.strip(), split
        if seconds >= 60 * _MINUTES[split]:
            return
