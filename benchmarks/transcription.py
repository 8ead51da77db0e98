"""Transcribing a folder of clips, beside transformers' best setting that gives the same text.

The clips are 42 English prompts (84 s), timed from files to text. On 2 Xeon cores:

                                             Audio s/s   Texts unlike transformers' alone
    Ours, which chooses bf16 there                17.6   1
    Ours with --fp32                              10.3   0
    transformers in fp32, one clip at a time       8.7   0
    transformers in fp32, sorted batches          10.1   8
"""

from __future__ import annotations

import math
import operator
from functools import partial

from benchmarks import speech
from benchmarks.bench import Bench
from benchmarks.processes import interleave
from benchmarks.summary import Report, Run, Runs, contender_table, failure, highest, ratio, spreads
from w2v_plugin.doctor.speed import OURS

REFERENCE = "transformers, one at a time, sdpa"
DEFAULT = f"{OURS}, default precision"
_DEVICE_SECONDS = 2 * 3600  # of audio, which takes an accelerator seconds


def speed_table(runs: Runs, audio_seconds: float) -> str:
    def changed(run: Run) -> int:
        return sum(map(operator.ne, run["texts"], runs[REFERENCE][0]["texts"]))

    speed = spreads(runs, lambda run: audio_seconds / run["seconds"])
    start_up = spreads(runs, lambda run: run["wall"] - run["seconds"])
    memory = spreads(runs, lambda run: run["memory"] / 1e9)
    changes = {} if failure(runs[REFERENCE]) else spreads(runs, changed)
    peers = (name for name in changes if name not in (OURS, DEFAULT))
    peer = highest(speed, (name for name in peers if not changes[name].high))

    def cells(name: str) -> list[str]:
        return [
            f"{speed[name]:.1f}",
            ratio(speed, name, peer),
            f"{changes[name]:.0f}" if changes else "",
            f"{start_up[name].median:.1f}",
            f"{memory[name].median:.2f}",
        ]

    header = ["Audio s/s", "Times the best peer with the same text", "Clips with another text"]
    return contender_table([*header, "Start-up and warm-up, s", "Peak memory, GB"], runs, cells)


def run(bench: Bench) -> Report:
    prompts = speech.read_prompts("en", bench.prompts)  # the model's language
    clips = speech.sample(prompts, bench.max_tokens, 1 if bench.quick else 5)
    folder = speech.write_corpus(bench.scratch / "english", clips)
    peers = {
        OURS: None,
        REFERENCE: {"attention": "sdpa", "max_tokens": 0},
        "transformers, one at a time, eager": {"attention": "eager", "max_tokens": 0},
        "transformers, sorted batches, sdpa": {"attention": "sdpa", "max_tokens": bench.max_tokens},
    }
    seconds = sum(speech.lengths(clips)) / speech.RATE
    repeats = 1 if bench.device == "cpu" or bench.quick else math.ceil(_DEVICE_SECONDS / seconds)
    seconds *= repeats
    shared = {"folder": str(folder), "model": bench.model, "repeats": repeats}
    contenders = {
        name: partial(bench.work, "transcription", peer=peer, bf16=bench.bf16, **shared)
        for name, peer in peers.items()
    }
    contenders[DEFAULT] = partial(bench.work, "transcription", peer=None, bf16=None, **shared)
    runs = interleave("transcription", contenders, bench.rounds, bench.logs)
    note = (
        f"{bench.model} on {repeats * len(clips)} English prompts, {seconds:.0f} s, from files "
        "to text. Texts are compared with transformers' for each clip alone."
    )
    text = f"{note}\n\n{speed_table(runs, seconds)}"
    return Report(text, {"audio_seconds": seconds, "runs": runs})
