"""w2v-BERT beside transformers, and what adapters save.

`w2v-bert` trains the lowest 4 layers in fp32, otherwise as `training` does. transformers'
filterbanks are computed beforehand, and ours in the timed epoch. On 2 EPYC cores:

    Clips   Audio s/s: ours   transformers   Peak GB: ours   transformers
    Short              3.29           2.83            3.42           3.57
    Long               2.84           1.76            3.24           3.98

transformers loses on long clips because it builds a position embedding for every pair of frames.

`w2v-bert-gap` runs all 24 layers on 6 prompts, packed here and alone in transformers. The last
hidden states have a mean size of 0.066. Their mean distance from transformers' in fp32 was 1.2e-7
for ours in fp32, 9.0e-4 for ours in bf16, and 1.5e-3 for transformers' in bf16.

`adapters` trains a random model of XLS-R 300M's sizes in fp32 at max_tokens=160000. All but the
extractor trained at 0.91 audio s/s in 6.90 GB, and new adapters alone at 1.51 in 3.37 GB.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import models, speech
from benchmarks.bench import Bench
from benchmarks.processes import interleave
from benchmarks.summary import Report, Run, contender_table, ratio, spreads, table
from benchmarks.trainers import train
from benchmarks.training import TRANSFORMERS, checked, rates
from w2v_plugin.doctor.speed import OURS, REGULARISATION

BERT = "facebook/w2v-bert-2.0"
_CPU_LAYERS, _ALL_LAYERS = 4, 24  # all layers cost the same, and a CPU would need hours for them
_ADAPTER_TOKENS = 160_000
_FULL, _ADAPTERS = "all but the extractor", "adapters alone"
_GAP_CLIPS = 6


def _peaks(result: dict[str, Any]) -> dict[str, Any]:
    return spreads(result["runs"], lambda run: run["memory"] / 1e9)


def speed_and_memory(result: dict[str, Any], against: str) -> str:
    speed, peaks = rates(result), _peaks(result)

    def cells(name: str) -> list[str]:
        figures = [(f"{x[name]:.2f}", ratio(x, name, against)) for x in (speed, peaks)]
        return [cell for pair in figures for cell in pair]

    header = ["Audio s/s", "Ratio", "Peak memory, GB", "Ratio"]
    return contender_table(header, result["runs"], cells)


def _train_bert(bench: Bench, corpus: str, model: Path) -> dict[str, Any]:
    clips = speech.sample(bench.corpora[corpus], bench.max_tokens, 1 if bench.quick else 3)
    data = speech.write_corpus(bench.scratch / f"bert-{corpus}", clips)
    epochs = 2 if bench.device == "cpu" else 4 if bench.quick else 20

    def ours(log: Path) -> Run:
        settings = {"optimization.max_epoch": epochs, "model.conv_dropout": 0.1}
        return checked(train(bench, OURS, model, data, settings, log), len(clips))

    def theirs(log: Path) -> Run:
        inputs = {"model": str(model), "data": str(data), "bf16": bench.bf16, "epochs": epochs}
        inputs["regularisation"] = {**REGULARISATION, "conv_dropout": 0.1}
        run = bench.work("transformers_training", log, max_tokens=bench.max_tokens, **inputs)
        return checked(run, len(clips))

    contenders = {OURS: ours, TRANSFORMERS: theirs}
    return {
        "audio_seconds": sum(speech.lengths(clips)) / speech.RATE,
        "runs": interleave(f"w2v-bert {corpus}", contenders, bench.rounds, bench.logs),
    }


def bert_training(bench: Bench) -> Report:
    layers = _CPU_LAYERS if bench.device == "cpu" else _ALL_LAYERS
    if bench.device != "cpu":  # the recipe's batch
        bench = replace(bench, tokens=640_000)
    models.write_lowest_layers(model := bench.scratch / "w2v-bert", BERT, layers)
    results = {corpus: _train_bert(bench, corpus, model) for corpus in bench.corpora}
    parts = [
        f"The lowest {layers} layers of {BERT}, all trained, max_tokens={bench.max_tokens}. Speed "
        "is real audio over the epochs after the first. Only we compute filterbanks in those."
    ]
    for corpus, result in results.items():
        parts += [f"{corpus.capitalize()} clips:", speed_and_memory(result, TRANSFORMERS)]
    return Report("\n\n".join(parts), results)


def bert_gap(bench: Bench) -> Report:
    fitting = [x.wave for x in bench.corpora["short"] if 1 <= len(x.wave) / speech.RATE <= 4]
    np.savez(
        path := bench.scratch / "gap.npz", *fitting[:: len(fitting) // _GAP_CLIPS][:_GAP_CLIPS]
    )
    run = bench.work("hidden_states", bench.logs / "w2v-bert-gap.log", model=BERT, clips=str(path))
    if "error" in run:
        return Report(run["error"], run)
    note = (
        f"The last layer of {BERT} on {_GAP_CLIPS} prompts, packed into one row here and each "
        f"alone in transformers: the distance from transformers in fp32, whose values have a mean "
        f"size of {run['size']:.2g}."
    )
    rows = ([name, *(f"{x:.1e}" for x in gap)] for name, gap in run["gaps"].items())
    return Report(f"{note}\n\n{table(['Contender', 'Mean', 'Largest'], rows)}", run)


def adapter_memory(bench: Bench) -> Report:
    bench = replace(bench, tokens=_ADAPTER_TOKENS)
    fitting = [x for x in bench.corpora["short"] if len(x.wave) < _ADAPTER_TOKENS]
    clips = speech.sample(fitting, _ADAPTER_TOKENS, 2)
    data = speech.write_corpus(bench.scratch / "adapters", clips)
    models.write_pretrained(model := bench.scratch / "large.pt", models.LARGE)

    def run(new_adapters: bool, log: Path) -> Run:
        settings = {"optimization.max_epoch": 2, "model.new_adapters": new_adapters}
        return checked(train(bench, OURS, model, data, settings, log), len(clips))

    contenders = {name: functools.partial(run, name == _ADAPTERS) for name in (_FULL, _ADAPTERS)}
    result = {
        "audio_seconds": sum(speech.lengths(clips)) / speech.RATE,
        "runs": interleave("adapters", contenders, bench.rounds, bench.logs),
    }
    note = f"A random model of XLS-R 300M's sizes, max_tokens={_ADAPTER_TOKENS}, loading included."
    return Report(f"{note}\n\n{speed_and_memory(result, _FULL)}", result)
