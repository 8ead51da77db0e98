"""What a run checks before it starts: its kernels, its graphs and its memory.

`tests.gpu.pretend` stands in for CUDA, except in the tests that take the `cuda` fixture.
"""

import contextlib
import os
import re
from functools import partial, wraps

import pytest
import torch

from tests.gpu.pretend import Graph, hasten_interpreter, quick_gpu
from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, SGD, column, distance
from tests.support import Job, free_port, train, train_command

pytest.importorskip("triton")

interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="for CPUs")
slow = pytest.mark.slow
FORCED = {"W2V_KERNELS": "triton"}
PLAIN = {"W2V_KERNELS": "plain"}
SHORT = *ALL_RANDOMNESS, "optimization.max_update=2", "task.max_shapes=1"
GRAPHED = (
    "model.compile=true",
    "task.max_shapes=2",
    "model.freeze_finetune_updates=2",
    "optimization.update_freq=[2]",
    "optimization.clip_norm=50",
    "optimization.max_update=9",
    "dataset.validate_interval_updates=5",
    "dataset.max_tokens=32000",
)


def warnings(run):
    return re.findall(r"\[WARNING\] - (.*)\. Going on", run.output)


def assert_same(run, reference, rel=1e-4):
    for key, tag in (("loss", "train_inner"), ("gnorm", "train_inner"), ("loss", "valid")):
        assert column(run, key, tag) == pytest.approx(column(reference, key, tag), rel=rel)
    assert column(run, "loss") and column(run, "loss", "valid")


def two_ranks(command, folder, preludes, **world):
    world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [
        Job(command, folder, env={**world, "RANK": rank}, prelude=prelude)
        for rank, prelude in enumerate(preludes)
    ]
    return [rank.finish(check=False) for rank in ranks]


# Kernels


def on_a_cpu():
    hasten_interpreter()
    torch.nn.attention.flex_attention._validate_device = lambda *_: None


def spoil_kernels(how):
    from w2v_plugin.backends import flex
    from w2v_plugin.ctc import triton_loss

    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    on_a_cpu()
    if how == "unbuilt":
        triton_loss._launch = flex.flex_attention = fail
        return
    gradient, blocks_of = triton_loss._gradient, flex.blocks_of
    if how == "own sizes":  # right for the five symbols of the first check, and with a gradient
        triton_loss._gradient = lambda *x: (1 + (x[0].shape[2] != 5)) * gradient(*x)
        attend = flex.attend
        flex.attend = lambda *x: (2 - torch.is_grad_enabled()) * attend(*x)
        return
    triton_loss._gradient = lambda *x: 1.01 * gradient(*x)
    flex.blocks_of = lambda segments: blocks_of(segments.roll(2, 1))


@pytest.fixture(scope="module")
def plain(long_clips, pretrained, tmp_path_factory):
    return train(long_clips, pretrained["base"], tmp_path_factory.mktemp("run"), *SHORT, env=PLAIN)


@interpreted
def test_forced_kernels_train_as_the_plain_ones_do(long_clips, pretrained, plain, tmp_path):
    run = train(long_clips, pretrained["base"], tmp_path, *SHORT, env=FORCED, prelude=on_a_cpu)
    assert "plan: loss: the Triton CTC" in run.output and not warnings(run)
    assert "plan: attention: flex attention" in run.output
    assert "plan: loss: torch's CTC, as W2V_KERNELS=plain asks" in plain.output
    assert "plan: attention: SDPA with a dense mask, as W2V_KERNELS=plain" in plain.output
    assert_same(run, plain)


@interpreted
@pytest.mark.parametrize(
    "how,words",
    [
        ("own sizes", "is off by"),
        pytest.param("wrong", "is off by", marks=slow),
        pytest.param("unbuilt", "find C compiler", marks=slow),
    ],
)
def test_a_bad_kernel_is_caught_and_replaced(long_clips, pretrained, plain, tmp_path, how, words):
    prelude = partial(spoil_kernels, how)
    run = train(long_clips, pretrained["base"], tmp_path, *SHORT, env=FORCED, prelude=prelude)
    loss, attention = warnings(run)
    assert loss.startswith("the Triton CTC") and attention.startswith("flex attention")
    assert words in loss and words in attention
    assert "plan: loss: torch's CTC" in run.output and "plan: attention: SDPA" in run.output
    assert distance(run.state(), plain.state()) == 0


def unbuilt_when_frozen():
    from w2v_plugin.backends import flex

    def attend(query, *rest, usual=flex.attend):
        if torch.is_grad_enabled() and not query.requires_grad:
            raise RuntimeError("out of resource: shared memory")
        return usual(query, *rest)

    quick_gpu()
    on_a_cpu()
    flex.attend = attend


@interpreted
@slow
def test_flex_that_fails_only_in_the_step_is_replaced(long_clips, pretrained, tmp_path):
    options = *SHORT, "model.freeze_finetune_updates=1"
    prelude = unbuilt_when_frozen
    run = train(long_clips, pretrained["base"], tmp_path, *options, env=FORCED, prelude=prelude)
    (warning,) = warnings(run)
    assert warning.startswith("flex attention failed") and len(column(run, "loss")) == 2


def test_attention_dropout_keeps_sdpa(long_clips, pretrained, tmp_path):
    options = "model.attention_dropout=0.1", "optimization.max_update=2"
    env = {"W2V_KERNELS": "triton"}
    run = train(long_clips, pretrained["base"], tmp_path, *options, env=env, prelude=quick_gpu)
    assert "plan: attention: SDPA with a dense mask, as flex attention has no dropout" in run.output


@pytest.mark.parametrize(
    "env,words",
    [
        ({"W2V_KERNELS": "fast"}, "must be auto, plain or triton"),
        ({"W2V_KERNELS": "triton", "TRITON_INTERPRET": ""}, "Set TRITON_INTERPRET=1"),
    ],
)
def test_kernels_that_cannot_be_had_are_refused(corpus, pretrained, tmp_path, env, words):
    run = train(corpus, pretrained["base"], tmp_path, env=env, check=False)
    assert run.status == 1 and words in run.output.rpartition("error: ")[2]


# Graphs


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


def miscompiling(what):
    """The logits of validation alone, or nothing but the gradient of one layer's one weight."""

    def compile(function, **_):
        owner = getattr(function, "__self__", None)

        @wraps(function)
        def compiled(*arguments):
            result = function(*arguments)
            if what == "validation" and function.__name__ == "classify" and not owner.training:
                return 1.2 * result
            if what == "gradient" and function.__name__ == "embed":
                bias = owner.encoder.layers[1].fc2.bias
                return result[0] + (bias - bias.detach()), *result[1:]
            return result

        return compiled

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


def test_graphs_give_the_plain_steps_results(graphed, ungraphed):
    run = graphed(*ALL_RANDOMNESS)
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
    from w2v_plugin.backends.cuda.graphs import CudaGraphs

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
    from w2v_plugin.backends.cuda.graphs import CudaGraphs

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


# Memory


def small_gpu(frames):
    """It holds so many frames once the encoder is trained."""
    from w2v_plugin.encoders.wav2vec2.transformer import TransformerLayer

    def forward(layer, x, *rest, usual=TransformerLayer.forward):
        if x.requires_grad and x.shape[0] * x.shape[1] > frames:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(layer, x, *rest)

    quick_gpu()
    TransformerLayer.forward = forward


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
def test_running_out_of_memory_comes_at_once_with_a_way_out(corpus, pretrained, tmp_path, compiled):
    options = "model.freeze_finetune_updates=3", f"model.compile={compiled}"
    arguments, prelude = (corpus, pretrained["base"], tmp_path, *options), partial(small_gpu, 600)
    run = train(*arguments, "dataset.max_tokens=400000", prelude=prelude, check=False)
    assert run.status == 1 and not column(run, "loss") and "Traceback" not in run.output
    advice = re.search(r"ran out of memory .* set (dataset.max_tokens=(\d+))", run.output)
    assert int(advice[2]) > 320 * 600 / 2
    assert len(column(train(*arguments, advice[1], prelude=prelude), "loss")) == 4


def test_a_clip_that_cannot_fit_gets_other_advice(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path, prelude=partial(small_gpu, 9), check=False)
    error = run.output.rpartition("error: ")[2]
    assert "checkpoint_activations" in error and "max_sample_size" in error
    assert "max_tokens" not in error


def small_for_validation():
    from w2v_plugin.encoders.network import CtcNetwork

    def forward(network, audio, usual=CtcNetwork.forward):
        if not network.training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(network, audio)

    quick_gpu()
    CtcNetwork.forward = forward


@slow
def test_a_validation_that_will_not_fit_is_found_at_once(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path, prelude=small_for_validation, check=False)
    assert "dataset.max_tokens_valid" in run.output.rpartition("error: ")[2]
    assert run.status == 1 and not column(run, "loss")


def unrehearsed():
    from w2v_plugin.backends.cuda.backend import Cuda

    quick_gpu()
    Cuda.reports_full_memory = False


@slow
def test_the_rehearsal_leaves_no_trace(corpus, pretrained, tmp_path):
    options = *ALL_RANDOMNESS, "model.freeze_finetune_updates=50", "optimization.max_update=99"
    arguments = *options, "optimization.max_epoch=1", "checkpoint.save_interval=1"
    runs = [
        train(corpus, pretrained["base"], tmp_path / prelude.__name__, *arguments, prelude=prelude)
        for prelude in (quick_gpu, unrehearsed)
    ]
    assert ["was rehearsed" in run.output for run in runs] == [True, False]
    states = [(run.state()["model"], run.state()["last_optimizer_state"]["state"]) for run in runs]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["pytorch_ddp", "legacy_ddp", "fully_sharded"])
@slow
def test_ranks_rehearse_together(corpus, pretrained, tmp_path, strategy):
    options = *ALL_RANDOMNESS, *GRAPHED, "model.compile=false", "optimization.max_update=4"
    options += (f"distributed_training.ddp_backend={strategy}",)

    def run(name, *preludes):
        command = train_command(corpus, pretrained["base"], tmp_path / name, *options)
        return two_ranks(command, tmp_path / name, preludes)

    rehearsed, _ = run("rehearsed", quick_gpu, quick_gpu)
    assert rehearsed.status == 0 and "was rehearsed" in rehearsed.output
    assert distance(rehearsed.state(), run("not", unrehearsed, unrehearsed)[0].state()) == 0
    if strategy != "fully_sharded":
        for rank in run("full", quick_gpu, partial(small_gpu, 9)):
            assert rank.status == 1 and "ran out of memory in a rehearsal" in rank.output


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
