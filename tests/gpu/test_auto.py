"""`model.compile=auto`, through the real command, on a simulated GPU and with a scripted clock."""

import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.gpu.pretend import quick_gpu
from tests.gpu.runs import assert_same, miscompiling, two_ranks, warnings
from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, column, distance
from tests.plugin.test_resume import KEEP_EACH, stopped_copy
from tests.support import train, train_command

pytest.importorskip("triton")

slow = pytest.mark.slow
RUN = (
    "model.freeze_finetune_updates=2",
    "optimization.update_freq=[2]",
    "optimization.max_update=9",
    "dataset.max_tokens=32000",
    "checkpoint.save_interval=1",
)


def clocked(plain, compiled, setup=quick_gpu):
    """A batch takes so many seconds, and a trial's own batches count for nothing."""
    from w2v_plugin.backends.cpu import Cpu
    from w2v_plugin.train import tuning
    from w2v_plugin.train.step import Step

    setup()
    now, rehearse = [0.0], Step.rehearse

    def timed(step, batches):
        now[0] += len(batches) * (compiled if step.specialised else plain)
        rehearse(step, batches)

    def read():
        print("read the clock", flush=True)
        return now[0]

    Step.rehearse, tuning.time = timed, SimpleNamespace(perf_counter=read)
    tuning._TRIAL_BATCHES, Cpu.compile_gain = 0, 0.3


def choice(run):
    return re.search(r"plan: step: ((?:plain|compiled|rolled|unrolled).*)", run.output)[1]


@pytest.fixture
def auto(corpus, pretrained, tmp_path):
    def run(name, plain, compiled, *options, setup=quick_gpu, cache="cache", **rest):
        arguments = corpus, pretrained["base"], tmp_path / name, *RUN, *ALL_RANDOMNESS, *options
        prelude = partial(clocked, plain, compiled, setup)
        return train(*arguments, prelude=prelude, env={"XDG_CACHE_HOME": tmp_path / cache}, **rest)

    return run


def test_a_short_run_neither_compiles_nor_times(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path)
    assert choice(run) == "plain, as the run is too short to repay compiling"


def test_the_faster_step_is_kept_and_resumed_exactly(auto, tmp_path):
    run = auto("run", 100, 30, *KEEP_EACH)
    times = re.fullmatch(r"compiled; .* take (\S+) ms plain and (\S+) ms compiled", choice(run))
    plain, compiled = (float(x.replace(",", "")) for x in times.groups())
    assert (plain, compiled) == pytest.approx((2 * 90_000, 2 * 30_000), rel=0.3)
    assert "plan: step: replayed as CUDA graphs" in run.output and not warnings(run)
    # On this clock the plain step would win, and nothing is remembered.
    stopped_copy(run, "checkpoint_1_3.pt", tmp_path / "resumed")
    resumed = auto("resumed", 30, 100, *KEEP_EACH, cache="another")
    assert choice(resumed) == "compiled, as before the resume"
    assert column(resumed, "num_updates")[0] == 4 and distance(resumed.state(), run.state()) == 0


@slow
def test_it_trains_as_the_setting_that_it_chose(auto):
    for name, times in (("true", (100, 30)), ("false", (100, 300))):
        run = auto(f"auto-{name}", *times, cache=name)
        forced = auto(name, *times, f"model.compile={name}")
        assert "passes take" in choice(run) and "read the clock" not in forced.output
        assert distance(run.state(), forced.state()) == 0


@slow
def test_the_times_are_remembered_for_the_same_shapes_only(auto, tmp_path):
    first, second = auto("first", 100, 30), auto("second", 30, 100)
    assert choice(second) == f"{choice(first)}, as measured before"
    assert "read the clock" not in second.output
    other = "dataset.max_tokens=48000"
    assert choice(auto("other", 100, 300, other)).startswith("plain; ")
    again = auto("again", 100, 30, other)
    assert choice(again).startswith("plain; ") and "trying the compiled step" not in again.output
    for path in (tmp_path / "cache/w2v_plugin/step-times-v1").iterdir():
        path.write_text('{"usual": ')
    assert choice(auto("damaged", 100, 30, other)).startswith("compiled; ")


@slow
@pytest.mark.parametrize("times,limit", [((1, 0.1), 0), ((100, 30), 0.05)])
def test_a_run_that_would_not_repay_the_compilation_is_spared_it(auto, times, limit):
    run = auto("run", *times, f"optimization.stop_time_hours={limit}")
    assert "would not repay" in choice(run) and "replayed" not in run.output


@slow
def test_a_faster_step_that_is_wrong_is_not_kept(auto):
    run = auto("run", 100, 30, setup=partial(miscompiling, "gradient"))
    assert choice(run) == "plain, as the compiled one failed its check"
    assert distance(run.state(), auto("plain", 1, 1, "model.compile=false").state()) == 0


@slow
@pytest.mark.parametrize("second,kept", [(60, "compiled"), (300, "plain")])
def test_ranks_follow_the_slowest(corpus, pretrained, tmp_path, second, kept):
    options = *RUN, *NO_RANDOMNESS, "distributed_training.distributed_world_size=2"
    options += "task.max_shapes=1", "distributed_training.bucket_cap_mb=0"
    command = train_command(corpus, pretrained["base"], tmp_path, *options)
    preludes = [partial(clocked, 100, compiled) for compiled in (30, second)]
    first, _ = two_ranks(command, tmp_path, preludes, XDG_CACHE_HOME=tmp_path)
    assert choice(first).startswith(f"{kept}; ")
    one = train(corpus, pretrained["base"], tmp_path / "one", *options, prelude=quick_gpu)
    assert_same(first, one)


def announce_compiling():
    torch._dynamo.on_compile_start(lambda *_: print("built a graph", flush=True))


@slow
def test_on_a_cpu_inductor_builds_everything_before_the_first_update(auto):
    run = auto("run", 100, 30, "dataset.validate_interval_updates=3", setup=announce_compiling)
    assert choice(run).startswith("compiled; ") and not warnings(run)
    plain, compiled = re.findall(r"plan: train shapes .*\) (.*)", run.output)
    assert "," in plain and "," not in compiled
    before, after = run.output.split("Start iterating", 1)
    assert "built a graph" in before and "built a graph" not in after


@slow
def test_xla_unrolls_a_run_that_repays_it_and_compiles_nothing_later(xla, auto, tmp_path):
    options = "device=tpu", *KEEP_EACH, "dataset.validate_interval_updates=4"
    run = auto("run", 100, 30, *options, setup=announce_programs)
    before, after = run.output.split("Start iterating", 1)
    assert choice(run).startswith("unrolled; ") and not warnings(run)
    assert len(set(re.findall(r"compiled so far: \d+", after))) == 1 and "compiled so far" in before
    rolled = auto("rolled", 100, 30, *options, "model.compile=false", setup=announce_programs)
    assert_same(run, rolled)
    stopped_copy(run, "checkpoint_1_3.pt", tmp_path / "resumed")
    resumed = auto("resumed", 30, 100, *options, setup=announce_programs, cache="another")
    assert choice(resumed) == "unrolled, as before the resume"
    assert distance(resumed.state(), run.state()) == 0


def too_large_unrolled(stage):
    from w2v_plugin.backends.xla import replay
    from w2v_plugin.train.step import Step

    def rehearse(step, batches, usual=Step.rehearse):
        if not step.specialised:
            return usual(step, batches)
        with mock.patch.object(replay, stage, side_effect=RuntimeError("RESOURCE_EXHAUSTED")):
            usual(step, batches)

    Step.rehearse = rehearse


ONE_PROGRAM = (
    "device=tpu",
    "model.freeze_finetune_updates=0",
    "optimization.update_freq=[1]",
    "dataset.disable_validation=true",
    "optimization.max_update=3",
)


@slow
def test_an_unrolled_step_that_does_not_compile_leaves_the_weights_whole(xla, auto):
    setup = partial(too_large_unrolled, "_compile")
    run, rolled = (
        auto(choice, 900, 30, *ONE_PROGRAM, f"model.compile={choice}", setup=setup)
        for choice in ("auto", "false")
    )
    assert choice(run) == "rolled, as the unrolled one failed its check"
    assert distance(run.state(), rolled.state()) == 0


@slow
def test_an_unrolled_step_that_fails_as_it_runs_ends_with_a_way_out(xla, auto):
    run = auto("run", 900, 30, *ONE_PROGRAM, setup=partial(too_large_unrolled, "_run"), check=False)
    assert run.status == 1 and "Traceback" not in run.output
    assert re.search("error: .*RESOURCE_EXHAUSTED.*model.compile=false", run.output)
    assert not list(run.save_dir.glob("*.pt"))


def announce_programs():
    from torch_xla.debug import metrics

    from w2v_plugin.train.step import Step

    def prepare(step, number, usual=Step.prepare):
        print(f"compiled so far: {(metrics.metric_data('CompileTime') or [0])[0]}", flush=True)
        usual(step, number)

    Step.prepare = prepare


def test_another_word_is_refused(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path, "model.compile=maybe", check=False)
    assert run.status == 1 and "must be auto, true or false" in run.output
