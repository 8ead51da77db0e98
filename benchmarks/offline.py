"""`python -m benchmarks.offline SECONDS`: training and CTC beside their peers, with no download.

It prints Markdown as it goes, and ends within SECONDS.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import ctc, processes
from w2v_plugin.backends import best_present
from w2v_plugin.doctor import describe_machine, describe_run
from w2v_plugin.doctor.speed import OURS, STOCK, TimedRun, Trial, Unfinished
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.host import DEVICES, recipe_name

TRANSFORMERS, COMPILED = "transformers", f"{OURS}, compiled"
_SECONDS = 8  # measured, for each contender


def _ctc(trial: Trial, left: Callable[[], float]) -> bool:
    runs, options = {}, {"device": DEVICES[trial.kind], "sizes": ctc.SIZES, "seconds": 0.5}
    for kind in ("ours", "torch"):
        log = trial.folder / "ctc.log"
        runs[kind] = processes.work(
            "ctc", {"kind": kind, **options}, log, environment={}, limit=left()
        )
        if "error" in runs[kind]:
            print(f"- {kind}: {runs[kind]['error']}")
            return False
    for size, ours, theirs in zip(ctc.SIZES, *(run["sizes"] for run in runs.values()), strict=True):
        own, peer = 1000 * ours["steady"], 1000 * theirs["steady"]
        print(
            f"- {size[0]} frames, {size[1]} labels: {own:.2f} ms against torch's {peer:.2f} ms, "
            f"{peer / own:.2f} times its speed"
        )
    return True


def _train(trial: Trial, left: Callable[[], float]) -> bool:
    arguments = {"folder": str(trial.folder), "device": DEVICES[trial.kind], "seconds": _SECONDS}
    arguments |= {key: trial.machine[key] for key in ("precision", "max_tokens")}
    theirs = ["benchmarks.workers", "transformers_made_up", json.dumps(arguments)]
    contenders: dict[str, Callable[[float], TimedRun]] = {
        OURS: partial(trial.train, OURS, _SECONDS),
        STOCK: partial(trial.train, STOCK, _SECONDS),
        TRANSFORMERS: partial(trial.time, theirs),
    }
    if trial.kind == "gpu":  # a CPU would spend all the time on compiling
        contenders[COMPILED] = partial(trial.train, OURS, _SECONDS, compiled=True)
    results, sound = {}, True
    for name, contender in contenders.items():
        try:
            results[name] = result = contender(left())
        except Unfinished as error:
            print(f"- **{name}**: " + str(error).replace("\n", "\n\n      "))
            continue
        print(f"- **{name}**: {trial.summary(result)}")
        for finding in describe_run(result.log):
            print(f"  - {finding.text}")
            sound &= finding.passed
    if {STOCK, TRANSFORMERS} <= results.keys():
        peer = max((STOCK, TRANSFORMERS), key=lambda name: results[name].speed)
        for name in sorted({OURS, COMPILED} & results.keys()):
            ours, other = results[name], results[peer]
            print(
                f"\n{name} has {ours.speed / other.speed:.2f} times the speed of the faster peer, "
                f"{peer}, in {ours.timing.memory / other.timing.memory:.2f} times its memory."
            )
    return sound and len(results) == len(contenders)


def main(seconds: float) -> int:
    deadline = time.monotonic() + seconds

    def left() -> float:
        return deadline - time.monotonic()

    print(". ".join(finding.text for finding in describe_machine()))
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(recipe_name(best_present()), Wav2VecArchitecture(), Path(folder), left())
        print(f"\n{trial.describe()}\n\n## CTC: {ctc.WORK}\n")
        passed = _ctc(trial, left)
        print("\n## Training the base model on made-up clips\n")
        return int(not (_train(trial, left) and passed))


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
