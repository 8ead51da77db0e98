"""What a user dir registers is what trains: eager, compiled, on XLA and on several ranks."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.plugin.helpers import NO_RANDOMNESS, column, distance, on_xla
from tests.support import BIN, ROOT, execute, train, train_command
from w2v_plugin import InputError, Recognizer

slow = pytest.mark.slow
USER_DIR = Path(__file__).with_name("subclasses")
EXAMPLE = ROOT / "examples/own_criterion"
# Nothing is drawn, and an update is a whole epoch: so runs agree however their clips are packed.
SAME = (
    *NO_RANDOMNESS,
    "optimization.update_freq=[64]",
    "optimization.max_update=3",
    "optimization.lr=[0.003]",
    "dataset.validate_interval=3",
    "task.max_shapes=1",
)
MODES = {
    "eager": ((), {}),
    "compiled": (("model.compile=true",), {}),
    "xla": (("device=tpu",), on_xla(1)),
    "xla_sharded": (("device=tpu", "distributed_training.ddp_backend=fully_sharded"), on_xla(2)),
    "ranks": ((), {"ranks": 2}),
    "sharded": (("distributed_training.ddp_backend=fully_sharded",), {"ranks": 2}),
}


def modes(*quick):
    return [x if x in quick else pytest.param(x, marks=slow) for x in MODES]


@pytest.fixture(scope="module")
def run(corpus, pretrained, tmp_path_factory):
    def of(*overrides, mode="eager", folder=None, user_dir=USER_DIR, **options):
        if mode.startswith("xla"):
            pytest.importorskip("torch_xla")
        settings, world = MODES[mode]
        settings = *SAME, f"common.user_dir={user_dir}", *settings, *overrides
        folder = folder or tmp_path_factory.mktemp("run")
        return train(corpus, pretrained["base"], folder, *settings, **world, **options)

    return of


@pytest.fixture(scope="module")
def plain(run):
    return run()


@pytest.fixture(scope="module")
def with_gain(run):
    return run("model._name=with_gain", "model.gain=0.5")


@pytest.fixture(scope="module")
def example(run):
    return run("criterion._name=intermediate_ctc", user_dir=EXAMPLE)


def first(run, key):
    return column(run, key)[0]


def assert_same(run, reference, keys=("loss", "gnorm")):
    for key in keys:
        assert column(run, key) == pytest.approx(column(reference, key), rel=2e-3), key


def message(run):
    assert run.status == 1 and "Traceback" not in run.output
    return run.output.rpartition("error: ")[2]


def line_of(text):
    lines = (USER_DIR / "__init__.py").read_text().split("\n")
    return f"{USER_DIR / '__init__.py'}:{next(n for n, x in enumerate(lines, 1) if text in x)}"


@pytest.mark.parametrize("mode", modes("eager", "compiled", "xla"))
def test_twice_the_loss_is_twice_the_gradient(run, plain, mode):
    doubled = run("criterion._name=scaled", "criterion.factor=2", mode=mode)
    for key in ("loss", "gnorm"):
        assert first(doubled, key) == pytest.approx(2 * first(plain, key), rel=1e-4)
    assert first(doubled, "nll_loss") == pytest.approx(first(plain, "nll_loss"), rel=1e-4)
    assert column(doubled, "factor") == [2] * 3 and column(doubled, "factor", "valid") == [2]
    assert column(doubled, "frames") == [5] * 3 and "blanks" not in doubled.logged("train")[0]
    assert ("compilations" in doubled.logged("train_inner")[0]) == (mode[:3] in ("com", "xla"))
    assert "traced anew" not in doubled.output and "failed its check" not in doubled.output


def test_the_gradient_is_divided_by_the_sample_size_that_is_returned(run, plain):
    halved = run("criterion._name=halved_size")
    assert first(halved, "gnorm") == pytest.approx(2 * first(plain, "gnorm"), rel=1e-4)


@pytest.mark.parametrize(
    "mode", ["eager", *(pytest.param(x, marks=slow) for x in ("xla", "compiled"))]
)
def test_code_that_cannot_be_captured_runs_for_every_batch(run, mode):
    one_batch = "optimization.update_freq=[1]", "dataset.disable_validation=true"
    growing = run("criterion._name=growing", *one_batch, mode=mode)
    calls = column(growing, "calls")
    assert [count - calls[0] for count in calls] == [0, 1, 2]
    sums = [x["loss"] * x["nsentences"] * 0.693147 for x in growing.logged("train_inner")]
    assert column(growing, "read") == pytest.approx(sums, rel=1e-3)
    said = f"traced anew, which is slow, as Growing ({line_of('growing')})"
    assert (said in growing.output) == (mode == "xla")


@slow
@pytest.mark.parametrize("mode", ["xla", "compiled"])
def test_a_hook_within_a_layer_is_called(run, plain, mode):
    one_batch = "criterion._name=hooked", "dataset.max_tokens=640000"
    assert_same(run(*one_batch, mode=mode), eager := run(*one_batch), ["gnorm"])
    assert first(eager, "loss") > first(plain, "loss")


@slow
def test_a_patched_layer_is_not_taken_for_its_neighbour_on_xla(run, plain):
    eager = run("model._name=patched")
    assert_same(run("model._name=patched", mode="xla"), eager)
    assert first(eager, "loss") != pytest.approx(first(plain, "loss"), rel=0.01)


@slow
def test_stocks_train_step_unfreezes_in_a_replay(run):
    freeze = "model.freeze_finetune_updates=1"
    assert_same(run("task._name=as_stock", freeze, mode="xla"), run(freeze))


def test_the_error_rates_are_of_the_unchanged_sample(run, plain):
    assert column(run("criterion._name=two_views"), "cer", "valid") == column(plain, "cer", "valid")


def test_a_resume_keeps_weights_that_the_subclass_sets_anew(run, corpus, tmp_path):
    before = run("model._name=redrawn", folder=tmp_path).state()
    more = "model._name=redrawn", "optimization.max_update=4", "optimization.lr=[0]"
    assert distance(run(*more, folder=tmp_path).state(), before) < 1e-6
    assert before["model"]["w2v_encoder.w2v_model.encoder.layers.1.fc2.weight"].abs().max() > 1e-4
    Recognizer.load(tmp_path / "checkpoint_last.pt").transcribe(corpus / "valid0.wav")


def test_a_loss_with_other_options_does_not_compete_for_the_best(run, tmp_path):
    options = "criterion._name=scaled", "checkpoint.best_checkpoint_metric=loss"
    run(*options, folder=tmp_path)
    other = run(*options, "criterion.factor=0.1", "optimization.max_update=4", folder=tmp_path)
    assert "starts anew" in other.output and (tmp_path / "earlier1/checkpoint_best.pt").exists()


def test_a_models_own_weights_are_trained_and_its_frozen_ones_are_not(with_gain, plain, pretrained):
    weights, start = with_gain.state()["model"], torch.load(pretrained["base"])["model"]
    assert first(with_gain, "loss") != pytest.approx(first(plain, "loss"), rel=1e-3)
    assert 0 < (weights["gain"] - 0.5).abs().max() < 0.02 and (weights["unused"] == 1).all()
    for layer, frozen in enumerate([True, False]):
        name = f"encoder.layers.{layer}.fc1.weight"
        assert torch.equal(weights[f"w2v_encoder.w2v_model.{name}"], start[name]) == frozen


@pytest.mark.parametrize("mode", [pytest.param(x, marks=slow) for x in MODES if x != "eager"])
def test_such_a_model_trains_alike_in_every_mode(run, with_gain, mode):
    other = run("model._name=with_gain", "model.gain=0.5", mode=mode)
    assert_same(other, with_gain)
    ours, theirs = other.state()["model"], with_gain.state()["model"]
    assert ours["gain"] == pytest.approx(theirs["gain"], abs=1e-4)
    # Three epochs of as many batches, and none of those that the start made up.
    batches = column(other, "num_updates", "train") == [1, 2, 3] and ours["batches"] / 3
    assert batches in range(3, 12)


def test_such_a_model_resumes_and_is_not_taken_for_the_plain_one(run, with_gain, corpus, tmp_path):
    last = with_gain.save_dir / "checkpoint_last.pt"
    with pytest.raises(InputError, match="WithGain"):
        Recognizer.load(last)
    shutil.copy(last, tmp_path)
    assert "set model._name and its options back" in message(run(folder=tmp_path, check=False))
    more = "model._name=with_gain", "optimization.max_update=4", "optimization.lr=[0]"
    before, after = with_gain.state()["model"], run(*more, folder=tmp_path).state()["model"]
    assert torch.equal(after["gain"], before["gain"]) and after["batches"] > before["batches"]


@slow
def test_fairseq_validate_scores_such_a_model(with_gain, corpus, tmp_path):
    command = [BIN / "fairseq-validate", corpus, "--user-dir", USER_DIR, "--max-tokens", 64000]
    command += ["--task", "static_audio_finetuning", "--log-format", "json"]
    output = execute(
        [*command, "--path", with_gain.save_dir / "checkpoint_last.pt"], tmp_path
    ).output
    scores, own = (
        json.loads(re.findall(r"\{.*valid_wer.*\}", output)[-1]),
        with_gain.logged("valid"),
    )
    for key in ("loss", "cer"):
        assert float(scores[f"valid_{key}"]) == pytest.approx(own[-1][key], rel=1e-3)


@pytest.mark.parametrize("mode", modes("eager"))
def test_a_tasks_data_and_hooks_are_used(run, plain, mode):
    own = "task._name=twice", "task.instead=train", "dataset.train_subset=mine"
    best = "checkpoint.best_checkpoint_metric=mine"
    twice = run(*own, best, mode=mode)
    assert first(twice, "gnorm") == pytest.approx(2 * first(plain, "gnorm"), rel=1e-4)
    assert column(twice, "update_num") == [0, 1, 2] and first(twice, "counted") > 1
    assert "hook: epoch 3 of " in twice.output and "hook: validating in epoch 3" in twice.output
    score = twice.state("checkpoint_best.pt")["extra_state"]["val_loss"]
    assert score == pytest.approx(-twice.logged("valid")[-1]["loss"])


@pytest.mark.parametrize(
    "override,said",
    [
        ("task._name=own_batches", f"({line_of('def get_batch_iterator')}) would never be called"),
        ("criterion._name=logs_a_list", f"({line_of('logs_a_list')}) gives starts a value"),
        ("criterion._name=scald", "There is no criterion scald. Choose one of growing, "),
        ("criterion.factor=2", "There is no option criterion.factor"),
        ("common.user_dir=lost", "There is no user dir"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_line(run, override, said):
    assert said in message(run(override, check=False))


def test_the_example_trains_its_own_head_and_leaves_a_plain_model(example, plain, corpus):
    loss, middle = first(example, "loss"), first(example, "middle_loss")
    assert loss == pytest.approx(0.7 * first(plain, "loss") + 0.3 * middle, rel=1e-3)
    assert column(example, "middle_loss")[-1] < middle
    state = example.state()
    assert state["criterion"]["head.0.bias"].abs().max() > 0
    assert "criterion.head.1.weight" in state["last_optimizer_state"]["state"]
    assert state["model"].keys() == plain.state()["model"].keys()
    Recognizer.load(example.save_dir / "checkpoint_last.pt").transcribe(corpus / "valid0.wav")


def test_the_example_resumes_exactly_when_it_is_named_by_the_flag(corpus, pretrained, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "mine")

    def go(folder, updates):
        settings = "criterion=intermediate_ctc", f"optimization.max_update={updates}"
        settings += "lr_scheduler._name=fixed", "criterion.layer=1"
        command = train_command(corpus, pretrained["base"], tmp_path / folder, *settings)
        command[command.index("w2v_plugin")] = "mine"
        return execute(command, tmp_path / folder, cwd=tmp_path).state()

    whole, _, resumed = go("whole", 4), go("parts", 2), go("parts", 4)
    assert distance(whole, resumed) == 0
    assert all(torch.equal(x, resumed["criterion"][k]) for k, x in whole["criterion"].items())


@pytest.mark.parametrize("mode", [pytest.param(x, marks=slow) for x in MODES if x != "eager"])
def test_the_example_trains_alike_in_every_mode(run, example, mode):
    other = run("criterion._name=intermediate_ctc", user_dir=EXAMPLE, mode=mode)
    assert_same(other, example, ("loss", "middle_loss", "gnorm"))
    assert "traced anew" not in other.output and "failed its check" not in other.output
