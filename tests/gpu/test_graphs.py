"""A compiled, graphed step is checked before a run starts, and trains as the plain one does.

`tests.gpu.pretend` stands in for CUDA, except in the tests that take the `cuda` fixture.
"""

import contextlib
import re
from functools import partial

import pytest
import torch

from tests.gpu.pretend import Graph, quick_gpu
from tests.gpu.runs import GRAPHED, PLAIN, assert_same, miscompiling, two_ranks, warnings
from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, SGD, column, distance
from tests.support import train, train_command

pytest.importorskip("triton")

slow = pytest.mark.slow


class Forgetful(Graph):
    def replay(self):
        self.calls = [call for call in self.calls if "add_." not in str(call[0])]
        super().replay()


class Miscounting(Graph):
    """Wrong in one small weight's gradient, which a sample of all gradients would miss."""

    def replay(self):
        super().replay()
        sums = [x[1][0] for x in self.calls if "add_.T" in str(x[0]) and x[1][0].shape == (10,)]
        for bias in sums:  # the output layer's
            bias[3] += bias.norm()


class Rejected(Graph):
    def capture_end(self):
        super().capture_end()
        raise RuntimeError("operation failed due to a previous error during capture")


def without_inductor():
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    compile = partial(torch.compile, backend=fail)
    quick_gpu()
    torch.compile = compile


@pytest.fixture(scope="module")
def graphed(corpus, pretrained, tmp_path_factory):
    def run(*options, prelude=quick_gpu, **rest):
        arguments = corpus, pretrained["base"], tmp_path_factory.mktemp("run"), *GRAPHED
        return train(*arguments, *options, prelude=prelude, **rest)

    return run


@pytest.fixture(scope="module")
def ungraphed(graphed):
    run = graphed(*ALL_RANDOMNESS, env=PLAIN)
    assert "replayed" not in run.output and "plan: step: no graph" in run.output
    return run


def watching_validation():
    from w2v_plugin.encoders.network import CtcNetwork
    from w2v_plugin.train.step import Step

    def release(step, usual=Step.release):
        usual(step)
        print(f"released, with {len(step._gradients.tensors)} gradients kept", flush=True)

    def forward(network, audio, usual=CtcNetwork.forward):
        if not network.training:
            print("a validation's pass", flush=True)
        return usual(network, audio)

    quick_gpu()
    Step.release, CtcNetwork.forward = release, forward


def test_graphs_give_the_plain_steps_results(graphed, ungraphed):
    run = graphed(*ALL_RANDOMNESS, prelude=watching_validation)
    kept = re.findall(r"with (\d+) gradients kept\n(?:(?!released).*\n)*?a validation", run.output)
    assert int(kept[0]) == int(kept[-1]) > 0  # in the rehearsal, and at the end
    assert "plan: step: replayed as CUDA graphs" in run.output and not warnings(run)
    assert re.search(r"train shapes .*\) \S+, \S+\n", run.output)  # two of them
    batches, updates = sum(column(run, "nsentences")) / 4, 9
    assert run.output.count("replayed\n") > batches + updates
    assert_same(run, ungraphed)
    assert distance(run.state(), ungraphed.state()) < 1e-6


@pytest.mark.parametrize(
    "prelude,words",
    [
        (partial(quick_gpu, Miscounting), "the CUDA graph is off by"),
        (partial(miscompiling, "gradient"), r"the compiled step is off by .*layers\.1\.fc2\.bias"),
        pytest.param(partial(quick_gpu, Forgetful), "the CUDA graph is off by", marks=slow),
        pytest.param(partial(quick_gpu, Rejected), "the CUDA graph could not be rec", marks=slow),
        pytest.param(
            partial(miscompiling, "validation"), "the compiled step is off by 2e", marks=slow
        ),
        pytest.param(without_inductor, "the compiled step failed", marks=slow),
    ],
    ids=["one sum", "one gradient", "wrong", "rejected", "validation", "unbuilt"],
)
def test_a_bad_step_is_caught_and_replaced(graphed, ungraphed, prelude, words):
    run = graphed(*ALL_RANDOMNESS, prelude=prelude)
    (warning,) = warnings(run)
    assert re.match(words, warning)
    assert re.search(r"plan: step: (no graph|plain), as", run.output)
    assert distance(run.state(), ungraphed.state()) < 1e-6


@slow
@pytest.mark.parametrize("options", [SGD, ("common.fp16=true", f"common.fp16_init_scale={2**16}")])
def test_graphs_with_another_optimizer_and_with_overflows(graphed, options):
    options = *options, "optimization.lr=[0.002]"
    run, reference = graphed(*options), graphed(*options, env=PLAIN)
    assert "plan: step: replayed" in run.output and not warnings(run)
    assert "fp16 overflow" in run.output or "the host waits in each update for sgd" in run.output
    assert distance(run.state(), reference.state()) < 1e-6


@slow
def test_a_wrong_gradient_is_found_where_fp16_would_overflow(graphed):
    options = "common.fp16=true", f"common.fp16_init_scale={2**24}", "optimization.max_update=3"
    run = graphed(*options, prelude=partial(miscompiling, "gradient"))
    assert "layers.1.fc2.bias" in warnings(run)[0]
    assert column(run, "loss_scale")[0] == pytest.approx(2**24, rel=1e-5)


def test_an_old_torch_is_not_asked_to_record_recomputed_layers(graphed):
    if torch.__version__ >= "2.10":
        pytest.skip("this torch can")
    run = graphed("model.checkpoint_activations=true", "optimization.max_update=2")
    assert "no graph, as recording model.checkpoint_activations needs torch 2.10" in run.output
    assert "replayed" not in run.output


def watching_marks():
    """At each mark the graph copies all gradients. Each sum then says what had been finished."""
    from w2v_plugin.backends.cuda import CudaGraphs

    copies, mark, after = {}, CudaGraphs.mark, CudaGraphs.after

    def marking(graphs, number, final):
        whole = final._base
        copies.setdefault((graphs, number), (torch.empty_like(whole), final))[0].copy_(whole)
        mark(graphs, number, final)

    def waiting(graphs, number):
        then, final = copies[graphs, number]
        start, end = final.storage_offset(), final.storage_offset() + len(final)
        own, rest = (
            torch.equal(then[x], final._base[x]) for x in (slice(start, end), slice(end, None))
        )
        print(f"bucket {number}: finished {own}, and the later ones {rest}", flush=True)
        return after(graphs, number)

    quick_gpu()
    CudaGraphs.mark, CudaGraphs.after = marking, waiting


def not_waiting():
    from w2v_plugin.backends.cuda import CudaGraphs

    @contextlib.contextmanager
    def after(graphs, number):
        final = graphs._marks[number][1]
        finished = final.clone()
        final.zero_()
        yield
        final.copy_(finished)

    quick_gpu()
    CudaGraphs.after = after


@pytest.mark.parametrize(
    "other,words",
    [
        (not_waiting, "signals a gradient before it is finished"),
        pytest.param(partial(quick_gpu, Rejected), "could not be recorded", marks=slow),
    ],
    ids=["unmarked", "rejected"],
)
def test_two_ranks_sum_behind_marks_and_equal_one_though_one_loses_its_graphs(
    graphed, corpus, pretrained, tmp_path, other, words
):
    options = *NO_RANDOMNESS, "distributed_training.distributed_world_size=2", "task.max_shapes=1"
    options += ("distributed_training.bucket_cap_mb=0",)
    command = train_command(corpus, pretrained["base"], tmp_path, *GRAPHED, *options)
    first, second = two_ranks(command, tmp_path, [watching_marks, other])
    assert "plan: device 2 x GPU" in first.output and not warnings(first)
    assert words in warnings(second)[0]
    assert_same(first, graphed(*options, env=PLAIN))
    assert "finished False" not in first.output
    assert "bucket 20: finished True, and the later ones False" in first.output


# A real GPU


ON_A_GPU = (
    "device=gpu",
    "dataset.max_tokens=192000",
    "task.max_shapes=1",
    "optimization.max_update=6",
)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_trains_as_a_cpu_does(cuda, long_clips, pretrained, tmp_path, compiled):
    """An update is a whole epoch, as the two devices pack differently."""
    options = *NO_RANDOMNESS, *ON_A_GPU, "optimization.update_freq=[99]"
    arguments = long_clips, pretrained["base"]
    reference = train(*arguments, tmp_path / "cpu", *options, "device=cpu")
    run = train(*arguments, tmp_path, *options, f"model.compile={compiled}")
    assert "plan: loss: the Triton CTC" in run.output and not warnings(run)
    assert ("attention: flex" in run.output) == (torch.cuda.get_device_capability() >= (8, 0))
    assert ("plan: step: replayed" in run.output) == compiled
    assert_same(run, reference, rel=1e-2)  # TF32


def test_a_gpus_graphs_draw_the_masks_of_its_plain_step(cuda, long_clips, pretrained, tmp_path):
    """The run's own check compares the two, in the recipes' precision."""
    options = *ALL_RANDOMNESS, *ON_A_GPU, "model.compile=true", "common.bf16=true"
    run = train(long_clips, pretrained["base"], tmp_path, *options)
    assert "plan: step: replayed" in run.output and not warnings(run)
    assert "non-finite" not in run.output and len(column(run, "loss")) == 6


def test_a_gpu_goes_on_after_a_rejected_recording(cuda):
    from w2v_plugin.backends import open_backend

    total = torch.zeros(1, device=cuda)
    graphs = open_backend("cuda").record(lambda x: [total.add_(x.item()).clone()], [total])
    assert [graphs(torch.ones(1, device=cuda))[0].item() for _ in range(3)] == [1, 2, 3]
    assert "could not be recorded" in graphs.fault
    assert torch.rand(9, device=cuda).std() > 0
