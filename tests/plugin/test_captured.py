"""The update that XLA captures, through the real command, with XLA on the CPU."""

import math

import pytest

from benchmarks import hlo
from tests.plugin.helpers import ALL_RANDOMNESS, SGD, column, distance, on_xla
from tests.plugin.test_resume import KEEP_EACH, SHARDED, stopped_copy
from tests.support import train, write_corpus

slow = pytest.mark.slow
DROPOUTS = "model.dropout=0.1", "model.attention_dropout=0.1"


def compiled(corpus, model, folder, devices, *overrides, prelude=None):
    """The programs of an update and a validation in bf16, as each device runs them."""
    options = "device=tpu", "common.bf16=true", *ALL_RANDOMNESS, *DROPOUTS, *overrides
    options += f"distributed_training.distributed_world_size={devices}", "optimization.max_update=2"
    where = on_xla(devices, hlo.dump_flags(folder / "dump"))
    train(corpus, model, folder, *options, prelude=prelude, **where)
    return hlo.programs(folder / "dump")


def collectives(programs):
    found = (x for text in programs for x in hlo.instructions(text))
    return [x for x in found if x.kind.startswith(("all-", "collective-", "reduce-scatter"))]


@pytest.mark.parametrize(
    "kind,options",
    [
        ("base", ()),
        pytest.param(
            "large",
            (
                "model.feature_grad_mult=0.1",
                "model.checkpoint_activations=true",
                "optimization.update_freq=[2]",
            ),
            marks=slow,
        ),
    ],
)
def test_the_partitioned_step_only_sums_fp32(xla, corpus, pretrained, tmp_path, kind, options):
    programs = compiled(corpus, pretrained[kind], tmp_path, 4, *options)
    exchanges = collectives(programs)
    assert {x.kind for x in exchanges} == {"all-reduce"} and len(exchanges) > 20
    assert {name for x in exchanges for name in x.types} == {"f32"}
    step = max(programs, key=len)
    wide = (x for x in hlo.instructions(step) if {"s64", "f64"} & set(x.types))
    assert max(math.prod(x.sizes) for x in wide) < 64  # a TPU emulates these types
    assert not [x for x in hlo.instructions(step) if x.kind.startswith("rng")]
    # All but the batch's losses and log, and the update's figures, go into the old state's buffers.
    header = hlo.largest_compiled(tmp_path / "dump").partition("\n")[0]
    assert 10 < header.count("may-alias") >= header.partition(")->")[2].count("f32[") - 3


def use_torchs_layer_norm():
    from w2v_plugin.backends.xla.kernels import XlaKernels

    del XlaKernels.layer_norm


@slow
def test_an_all_gather_would_be_seen(xla, corpus, pretrained, tmp_path):
    programs = compiled(corpus, pretrained["base"], tmp_path, 4, prelude=use_torchs_layer_norm)
    assert "all-gather" in {x.kind for x in collectives(programs)}


def announce_tracing():
    from w2v_plugin.encoders.network import CtcNetwork

    forward = CtcNetwork.forward
    CtcNetwork.forward = lambda *x: print("tracing the network", flush=True) or forward(*x)


@pytest.mark.parametrize(
    "options",
    [
        ("optimization.update_freq=[2]", "model.checkpoint_activations=true"),
        (SHARDED, "optimizer.weight_decay=0.1"),
        (*SGD, "+optimizer.momentum=0.9"),
    ],
    ids=["accumulated", "sharded", "sgd"],
)
@slow
def test_replayed_equals_traced_across_an_unfreeze_and_a_resume(xla, pretrained, tmp_path, options):
    data = write_corpus(tmp_path / "data", train=40)
    options += *ALL_RANDOMNESS, *DROPOUTS, *KEEP_EACH, "device=tpu", "optimization.max_update=8"
    options += "distributed_training.distributed_world_size=2", "optimization.lr=[0.003]"
    options += "model.freeze_finetune_updates=3", "optimization.clip_norm=50"

    def run(folder, replay):
        env = {**on_xla(2)["env"], "W2V_XLA_REPLAY": replay}
        return train(data, pretrained["base"], folder, *options, env=env, prelude=announce_tracing)

    traced, replayed = run(tmp_path / "traced", 0), run(tmp_path / "replayed", 1)
    resumed = run(stopped_copy(replayed, "checkpoint_1_2.pt", tmp_path / "resumed"), 1)
    # Unfrozen, frozen and for validation at the start, and the first again at the unfreeze. An
    # optimizer that is not replayed costs one more trace after each rehearsal.
    traces = 4 + (SGD[0] in options)
    assert replayed.output.count("tracing the") == traces < traced.output.count("tracing the") / 3
    assert ("optimizer sgd is traced" in replayed.output) == (SGD[0] in options)
    for key, tag in (("loss", "train_inner"), ("gnorm", "train_inner"), ("loss", "valid")):
        assert column(replayed, key, tag) == pytest.approx(column(traced, key, tag), rel=1e-4)
        # The copy has no best checkpoint, so the resumed weights are scored first.
        assert column(resumed, key, tag) == column(replayed, key, tag)[1 + (tag != "valid") :]
    assert distance(replayed.state(), traced.state()) < 1e-5
    assert distance(replayed.state(), resumed.state()) == 0
    assert distance(replayed.state(), replayed.state("checkpoint_1_2.pt")) > 1e-3
