"""A planned run: its schedule and its end, a collapse, and the language model that it leaves."""

import functools
import json
import math
import re
import shlex
import shutil
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import torch

from tests.plugin.helpers import column, distance, on_xla
from tests.support import BIN, execute, train, write_split
from w2v_plugin import InputError, Recognizer
from w2v_plugin.ctc.packed import PackedTargets, symbols_written

PLANNED = (
    *("lr_scheduler._name=planned", "lr_scheduler.warmup_steps=4", "optimization.lr=[0.01]"),
    *("model.mask_prob=0", "model.layerdrop=0", "dataset.validate_interval=1000"),
)
WORDS = ["abc", "bad", "cede", "dace", "ebb"]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A language of five words, in which no validation sentence is a training one."""
    folder = tmp_path_factory.mktemp("words")
    sentences = [f"{a}|{b}|{c}|" for a in WORDS for b in WORDS for c in WORDS[:2]]
    sentences = np.random.default_rng(0).permutation(sentences).tolist()
    write_split(folder, "train", sentences[:36])
    write_split(folder, "valid", sentences[36:], seed=1)
    (folder / "dict.ltr.txt").write_text("".join(f"{x} 1\n" for x in "abcde|"))
    return folder


@pytest.fixture(scope="module")
def learnt(words, pretrained, tmp_path_factory):
    """A run that writes, with errors for a language model to mend."""
    options = "optimization.max_update=70", "criterion.build_lm=true"
    return train(words, pretrained["base"], tmp_path_factory.mktemp("learnt"), *PLANNED, *options)


def test_the_rate_rises_holds_and_falls_to_the_last_update(learnt):
    next_updates = np.arange(2, 72)  # a line has the rate that its update leaves
    shares = np.minimum(next_updates / 4, 1) * np.minimum((71 - next_updates) / (0.6 * 70), 1)
    assert column(learnt, "lr") == pytest.approx(0.01 * shares, rel=1e-4)


def test_the_optimizer_gets_the_rates_of_each_depth_and_kind(corpus, pretrained, tmp_path):
    """Adam's first step moves a weight by its rate."""
    options = "model.bias_lr_scale=3", "model.lowest_lr_scale=0.2", "optimization.max_update=1"
    run = train(
        corpus, pretrained["base"], tmp_path, *PLANNED, *options, "optimizer.adam_eps=1e-20"
    )
    before, after = torch.load(pretrained["base"])["model"], run.state()["model"]
    for name, scale in {
        "encoder.layers.1.fc1.weight": 1,
        "encoder.layers.1.fc1.bias": 3,
        "encoder.layers.0.fc1.weight": 0.2,
        "encoder.layers.0.final_layer_norm.weight": 0.6,
        "post_extract_proj.weight": 0.2,
    }.items():
        moved = (after[f"w2v_encoder.w2v_model.{name}"] - before[name]).abs().median()
        assert moved.item() == pytest.approx(0.01 / 4 * scale, rel=1e-3)


def test_the_masks_of_a_plan_are_applied(corpus, pretrained, tmp_path):
    def first_loss(name, *options):
        options += "optimization.max_update=1", "criterion.build_lm=false"
        run = train(corpus, pretrained["base"], tmp_path / name, *options, recipe="auto")
        return column(run, "loss")[0]

    assert first_loss("masked", "model.mask_prob=0.65") != first_loss("plain")


def fake_clock(update=1):
    """An update takes a second, a validation 5 and a save 2, and the first update 25 more."""
    import os

    from w2v_plugin.run import loop, pace, saving

    now, compiling = [0.0], [25]
    os.environ["_W2V_BEGAN"] = "-10"
    pace.time = SimpleNamespace(time=lambda: now[0])
    for owner, name, seconds in (
        (loop.Step, "__call__", update),
        (loop.Run, "validate_on", 5),
        (saving.Saver, "save", 2),
    ):

        def slowly(*arguments, method=getattr(owner, name), seconds=seconds):  # noqa: B008
            is_update = isinstance(arguments[0], loop.Step)
            now[0] += seconds + (compiling.pop() if compiling and is_update else 0)
            return method(*arguments)

        setattr(owner, name, slowly)


def test_a_timed_run_ends_annealed_within_its_time_and_can_be_extended(
    corpus, pretrained, tmp_path
):
    def run(seconds):
        options = "optimization.max_update=0", "dataset.validate_interval_updates=30"
        time = f"optimization.stop_time_hours={seconds / 3600}"
        arguments = corpus, pretrained["base"], tmp_path, *PLANNED, *options, time
        result = train(*arguments, prelude=fake_clock)
        return result, result.state()["extra_state"]

    first, state = run(120)
    assert 0.9 * 120 < state["training_time"] <= 120 and state["val_loss"] is not None
    assert max(rates := column(first, "lr")) == pytest.approx(0.01) and rates[-2] < 0.0005
    again, same = run(120)
    assert "give a --time of over its 2 min" in again.output and not again.logged("train_inner")
    assert same["num_updates"] == state["num_updates"]
    longer, state = run(240)
    assert 0.9 * 240 < state["training_time"] <= 240
    rates = column(longer, "lr")
    assert rates[0] < rates[1] < rates[2] and max(rates) > 0.005 and rates[-2] < 0.0005


def test_a_time_that_the_start_uses_up_is_refused(corpus, pretrained, tmp_path):
    time = f"optimization.stop_time_hours={12 / 3600}"
    run = train(
        corpus, pretrained["base"], tmp_path, *PLANNED, time, prelude=fake_clock, check=False
    )
    assert "error: Starting took 10 s of the 12 s" in run.output and not [*tmp_path.glob("*.pt")]


def test_a_planned_run_saves_every_quarter_of_an_hour(corpus, pretrained, tmp_path):
    options = "optimization.max_update=60", "dataset.disable_validation=true"
    options += "dataset.max_tokens=32000", "common.log_interval=10", "model.keep_layers=1"
    run = train(
        corpus,
        pretrained["base"],
        tmp_path,
        *PLANNED,
        *options,
        prelude=functools.partial(fake_clock, 20),
    )
    assert re.findall(r"@ (\d+) updates", run.output) == ["50", "60"]


def stop_at(update):
    import os
    import signal

    from w2v_plugin.run.loop import Run

    def stopping(run, batches, method=Run.update):
        method(run, batches)
        if run.state.num_updates == update:
            os.kill(os.getpid(), signal.SIGTERM)

    Run.update = stopping


def test_without_a_limit_it_anneals_once_validation_stalls(words, pretrained, tmp_path):
    options = "optimization.max_update=0", "dataset.validate_interval_updates=20", *PLANNED
    whole = train(words, pretrained["base"], tmp_path / "whole", *options)
    end = int(re.search(r"annealing until update (\d+)", whole.output)[1])
    rates, stalled = column(whole, "lr"), round(end / 1.4)
    assert len(rates) == end and rates[stalled - 1] == pytest.approx(0.01) and rates[-1] == 0
    scores = column(whole, "cer", "valid")[: stalled // 20]
    assert 0.98 * min(scores[:-3]) <= min(scores[-3:])

    arguments = words, pretrained["base"], tmp_path / "parts", *options
    assert train(*arguments, prelude=functools.partial(stop_at, end - 5), check=False).status
    assert distance(train(*arguments).state(), whole.state()) == 0
    assert "leaves nothing to train" in train(*arguments).output


def test_without_a_limit_or_validation_it_is_refused(corpus, pretrained, tmp_path):
    options = "optimization.max_update=0", "dataset.disable_validation=true"
    run = train(corpus, pretrained["base"], tmp_path, *PLANNED, *options, check=False)
    assert run.status == 1 and "Set optimization.max_update, max_epoch or" in run.output


def wreck(*updates):
    """Makes the blank win every frame after these updates, as a collapse does."""
    from w2v_plugin.run.loop import Run

    def wrecking(run, batches, method=Run.update):
        if run.state.num_updates in updates:
            bias = next(x for x in run.step.optimizer.weights if x.name.endswith("r.proj.bias"))
            if run.step.settings.rank == 0:  # which has a shard's first rows
                blank = torch.arange(len(bias.part)) == 0
                with torch.no_grad():
                    bias.part.add_(30 * blank.to(bias.part.device))
                run.step.backend.finish_step()
        method(run, batches)

    Run.update = wrecking


GENTLE = "optimization.lr=[0.001]", "model.mask_prob=0", "dataset.validate_interval=1000"


@pytest.mark.parametrize(
    "where",
    ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("xla", "sharded xla", "fsdp"))],
)
def test_a_collapse_is_undone_and_halves_the_rate(words, learnt, tmp_path, where, request):
    options, more = ["optimization.max_update=60", "lr_scheduler._name=fixed", *GENTLE], {}
    if "xla" in where:
        request.getfixturevalue("xla")
        options, more = [*options, "device=tpu"], on_xla(2)
    if where in ("sharded xla", "fsdp"):
        options.append("distributed_training.ddp_backend=fully_sharded")
    more |= {"ranks": 2} if where == "fsdp" else {}
    model, prelude = learnt.save_dir / "checkpoint_last.pt", functools.partial(wreck, 8)
    run = train(words, model, tmp_path, *options, prelude=prelude, **more)
    assert run.output.count("collapsed to blanks") == 1 and "its weights of update 0" in run.output
    losses, rates = column(run, "nll_loss"), column(run, "lr")
    assert min(losses[8:30]) > 20 and np.mean(losses[35:]) < 1.1 * np.mean(losses[:8])
    assert rates[34] < rates[40] < rates[-1] == pytest.approx(0.0005)
    assert column(run, "cer", "valid")[-1] <= column(learnt, "cer", "valid")[-1] + 5
    if "xla" in where:
        assert len(set(column(run, "compilations")[40:])) == 1


def test_a_collapse_in_the_last_updates_is_undone_too(words, learnt, tmp_path):
    model, prelude = learnt.save_dir / "checkpoint_last.pt", functools.partial(wreck, 4)
    run = train(words, model, tmp_path, "optimization.max_update=10", *GENTLE, prelude=prelude)
    assert distance(run.state(), learnt.state()) == 0


def wreck_and_stop():
    wreck(4)
    stop_at(12)


def test_a_collapse_is_undone_before_a_signal_saves_it(words, learnt, tmp_path):
    model, options = learnt.save_dir / "checkpoint_last.pt", ["optimization.max_update=99", *GENTLE]
    run = train(words, model, tmp_path, *options, prelude=wreck_and_stop, check=False)
    assert "saving at update 12" in run.output and distance(run.state(), learnt.state()) == 0


def test_a_model_that_keeps_collapsing_stops_the_run(words, learnt, tmp_path):
    model = learnt.save_dir / "checkpoint_last.pt"
    prelude = functools.partial(wreck, *range(2, 300, 25))
    options = "optimization.max_update=300", "dataset.max_tokens=32000", *GENTLE
    run = train(words, model, tmp_path, *options, prelude=prelude, check=False)
    assert run.status == 1 and "error: The model has collapsed to blanks 7 times" in run.output


def test_the_first_silence_of_a_new_output_layer_is_no_collapse(words, pretrained, tmp_path):
    options = "optimization.max_update=40", *GENTLE
    run = train(words, pretrained["base"], tmp_path, *options, prelude=functools.partial(wreck, 6))
    assert column(run, "blanks", "valid")[-1] > 99 and "collapsed" not in run.output


def rates_of(recognizer, words):
    references = [
        x.replace(" ", "").replace("|", " ").strip() for x in (words / "valid.ltr").open()
    ]
    clips = [words / f"valid{number}.wav" for number in range(len(references))]
    heard = [x.text for x in recognizer.transcribe(clips)]
    return 100 * jiwer.wer(references, heard), 100 * jiwer.cer(references, heard)


def test_the_language_model_is_used_because_it_helped(learnt, words, w2v):
    best = learnt.save_dir / "checkpoint_best.pt"
    greedy, searched = (rates_of(Recognizer.load(best, lm=x), words) for x in (False, None))
    told = re.search(r"takes WER (\S+)% to (\S+)% and CER (\S+)% to (\S+)%", learnt.output)
    expected = greedy[0], searched[0], greedy[1], searched[1]
    assert [*map(float, told.groups())] == pytest.approx(expected, abs=0.051)
    assert searched[0] < greedy[0]
    for flags, (wer, _) in (([], searched), (["--no-lm"], greedy)):
        assert f"WER {wer:.2f}%  (" in w2v("evaluate", best, words, *flags)[1]
    clips = sorted(words.glob("valid*.wav"))
    assert w2v("transcribe", best, *clips)[1] != w2v("transcribe", best, *clips, "--no-lm")[1]
    assert "contradict" in w2v("transcribe", best, clips[0], "--no-lm", "--lm", "x.arpa")[2]


def test_the_language_model_serves_only_its_own_run(learnt, words, pretrained, tmp_path):
    folder = shutil.copytree(learnt.save_dir, tmp_path / "moved")
    best, record = folder / "checkpoint_best.pt", folder / "checkpoint_lm.json"
    kept = json.loads(record.read_text())
    assert Recognizer.load(best).decoder.weight == kept["weight"]
    assert Recognizer.load(best, lm_weight=7).decoder.weight == 7
    other = train(words, pretrained["base"], tmp_path / "other").save_dir / "checkpoint_last.pt"
    assert Recognizer.load(shutil.copy(other, folder / "other.pt")).decoder is None
    for text, message in (("{", "is damaged"), (json.dumps(kept | {"format": 2}), "later release")):
        record.write_text(text)
        with pytest.raises(InputError, match=message):
            Recognizer.load(best)
    record.write_text(json.dumps(kept))
    for path in folder.glob("checkpoint_*.pt"):
        path.unlink()
    train(words, pretrained["base"], folder)
    assert (folder / "earlier1/checkpoint_lm.arpa").exists() and not record.exists()


def test_a_language_model_that_does_not_help_is_not_kept(words, pretrained, tmp_path):
    options = *PLANNED, "optimization.max_update=2", "criterion.build_lm=true"
    run = train(words, pretrained["base"], tmp_path, *options, prelude=useless_search)
    assert "it did not help" in run.output and not (tmp_path / "checkpoint_lm.arpa").exists()
    assert Recognizer.load(tmp_path / "checkpoint_best.pt").decoder is None


def useless_search():
    from w2v_plugin.search.open_search import OpenSearch

    OpenSearch.text = lambda *_: "e " * 50


def test_w2v_train_keeps_its_plan_when_it_resumes(words, pretrained, tmp_path, w2v):
    def planned(*flags):
        words_ = "train", words, "--model", pretrained["base"], "--out", tmp_path, "--dry-run"
        status, output, error = w2v(*words_, "--device", "cpu", *flags)
        assert status == 0, error
        return shlex.split(output.rpartition("$ ")[2]), output

    (program, *first), _ = planned(
        "--time", "1h", "optimization.max_update=3", "model.keep_layers=1"
    )
    run = execute([BIN / program, *first], tmp_path)
    assert math.isfinite(column(run, "loss", "valid")[-1])
    again, output = planned()
    assert "keeps its plan" in output
    assert set(first) <= set(again)
    extended = {x for x in planned("--time", "2h")[0] if re.search("max_update|stop_time", x)}
    assert extended == {"optimization.stop_time_hours=2.0"}


def test_written_symbols_are_those_of_the_greedy_paths():
    scores = torch.randn(2, 30, 4, generator=torch.Generator().manual_seed(0))
    starts, lengths = torch.tensor([[0, 12], [0, 0]]), torch.tensor([[10, 15], [7, 0]])
    scores[0, 11, 0] = 9  # an unused frame, which says blank here
    clips = scores[0, :10], scores[0, 12:27], scores[1, :7]
    expected = sum((x.argmax(1).unique_consecutive() != 0).sum() for x in clips)
    assert symbols_written(scores, PackedTargets(None, None, starts, lengths)) == expected
