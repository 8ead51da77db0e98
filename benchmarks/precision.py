"""How far half precision moves the real model's log-probabilities.

The figure is the mean distance of a log-probability from fp32's, for wav2vec2-base-960h on 8
prompts of 2 to 3 s in two rows:

                                                 Italian   English
    fp32 with the weight matrices rounded to bf16  0.024     0.029
    bf16 on a CPU                                  0.048     0.068
    bf16 with XLA on a CPU                         0.070     0.089
    fp16 on a CPU                                  0.005     0.007
"""

from __future__ import annotations

import numpy as np

from benchmarks import processes, speech
from benchmarks.bench import DEVICES, Bench
from benchmarks.summary import Report, table

_CLIPS, _SECONDS = 8, (2, 3)


def run(bench: Bench) -> Report:
    languages = {
        "Italian": bench.corpora["short"],
        "English": speech.read_prompts("en", bench.prompts),
    }
    places = {
        DEVICES[bench.device]: ["rounded weights", "bfloat16", "float16"],
        "xla": ["bfloat16"],
    }
    raw, cells = {}, {}
    for language, prompts in languages.items():
        fitting = [
            x.wave for x in prompts if _SECONDS[0] <= len(x.wave) / speech.RATE <= _SECONDS[1]
        ]
        np.savez(path := bench.scratch / "clips.npz", *fitting[:: len(fitting) // _CLIPS][:_CLIPS])
        for device, types in places.items():
            arguments = {"model": bench.model, "clips": str(path), "device": device, "types": types}
            log = bench.logs / f"precision-{language}-{device}.log"
            options = bench.process_options(device == "xla")
            result = raw[f"{language} {device}"] = processes.work(
                "precision", arguments, log, **options
            )
            for place, name in enumerate(types):
                cell = result.get("error") or f"{result['errors'][place]:.3f}"
                cells.setdefault((device, name), []).append(cell)
    note = (
        f"{bench.model} on {_CLIPS} prompts of {_SECONDS[0]} to {_SECONDS[1]} s, packed into two "
        "rows: the mean distance of a log-probability from fp32's. Rounded weights are bf16 "
        f"matrices in fp32 arithmetic, the floor. XLA is on {bench.xla_platform}."
    )
    rows = [[*key, *values] for key, values in cells.items()]
    return Report(f"{note}\n\n{table(['Device', 'Type', *languages], rows)}", raw)
