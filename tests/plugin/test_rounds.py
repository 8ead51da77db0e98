"""Training on: rounds in one folder, the starting score, and the clips that a model has learnt."""

import functools
import shutil
import signal

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plugin.helpers import NO_RANDOMNESS, column, distance
from tests.support import BIN, RELEASES, execute, train, write_corpus, write_split
from w2v_plugin.checkpoints.average import average
from w2v_plugin.checkpoints.seen import trained_clips
from w2v_plugin.corpus.split import load_split
from w2v_plugin.corpus.trained_clips import TrainedClips, clip_keys
from w2v_plugin.run.recipe import Request, write_command

BEST = "checkpoint_best.pt"
LEARN = "optimization.max_update=4", "criterion.build_lm=false"
WRECK = "optimization.max_update=2", "optimization.lr=[3]", "criterion.build_lm=false"


def command(data, model, out, *options):
    """Returns what `w2v train` would run."""
    options = "common.bf16=false", f"hydra.run.dir={out}/hydra", *options
    options = [*{word.partition("=")[0]: word for word in options}.values()]
    return write_command(Request(data, str(model), out, None, None, "cpu", options))


def run(data, model, out, *options, check=True, **how):
    words = command(data, model, out, *options).words
    return execute([BIN / "fairseq-hydra-train", *words], out, check, **how)


def append(data, split, other, rows=slice(None)):
    """Adds clips of another split to this one."""
    for kind in ("tsv", "ltr"):
        lines = (data / f"{other}.{kind}").read_text().splitlines(keepends=True)
        with (data / f"{split}.{kind}").open("a") as file:
            file.writelines(lines[kind == "tsv" :][rows])


def grow(data, seed):
    write_split(data, f"more{seed}", ["ab|cd|", "ea|", "dab|", "ce|b|"] * 3, seed)
    append(data, "train", f"more{seed}")


def learnt_rows(model, data, split):
    return trained_clips(model).rows_in(load_split(data, split, "ltr", None), data)


@pytest.fixture(scope="module")
def first(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = write_corpus(folder / "data")
    options = "optimization.max_update=120", "optimization.lr=[0.01]", "model.bias_lr_scale=1"
    options += (
        "model.keep_layers=1",
        "model.dropout=0",
        "model.mask_prob=0",
        "model.mask_channel_prob=0",
    )
    return data, run(data, pretrained["base"], folder / "out", *LEARN, *options)


@pytest.fixture
def copy(first, tmp_path):
    """The first round's data and folder, to change."""
    data = write_corpus(tmp_path / "data")
    return data, shutil.copytree(first[1].save_dir, tmp_path / "out")


def test_a_new_output_layers_score_is_shown_and_is_no_best(first):
    _, result = first
    (start,) = result.logged("valid", at_start=True)
    assert f"at the start: valid WER {start['wer']:.1f}%, CER {start['cer']:.1f}%" in result.output
    assert "@ 0 updates" not in result.output


def test_the_same_command_trains_on_when_the_corpus_has_grown(first, copy, pretrained):
    (data, out), before = copy, first[1].state(BEST)
    grow(data, seed=1)
    (data / "dict.ltr.txt").write_text("".join(f"{x} 1\n" for x in "|edcbaž"))
    second = run(data, pretrained["base"], out, *LEARN)
    # The letters are in another order, and score as they did.
    (start,) = second.logged("valid", at_start=True)
    assert start["cer"] == before["extra_state"]["val_loss"] < 70
    assert second.state(BEST)["extra_state"]["val_loss"] <= start["cer"]
    assert second.state()["w2v_plugin"]["vocabulary"]["symbols"][4:] == list("|edcbaž")
    assert distance(second.state(f"round1/{BEST}"), before) == 0
    assert column(second, "num_updates", "train")[-1] == 4
    assert learnt_rows(last := out / "checkpoint_last.pt", data, "train") == set(range(36))
    assert not learnt_rows(last, data, "valid")

    for model in (pretrained["base"], out / BEST):
        assert "leaves nothing to train" in run(data, model, out, *LEARN).output
    grow(data, seed=2)
    third = run(data, out / BEST, out, *WRECK)
    assert third.state()["extra_state"]["round"] == 3
    assert sorted(x.name for x in out.iterdir() if x.is_dir()) == ["hydra", "round1", "round2"]


def test_a_worse_model_is_never_the_best(first, tmp_path):
    data, earlier = first
    result = run(data, earlier.save_dir / BEST, tmp_path, *WRECK)
    assert column(result, "cer", "valid")[-1] > result.logged("valid", at_start=True)[0]["cer"]
    assert (
        distance(result.state(BEST), earlier.state(BEST))
        == 0
        < distance(result.state(), earlier.state(BEST))
    )
    assert "no update has improved on the starting model" in result.output


def test_a_reset_run_has_its_starting_weights_to_beat(first, tmp_path):
    data, earlier = first
    resets = f"checkpoint.restore_file={earlier.save_dir / BEST}", "checkpoint.reset_optimizer=true"
    result = train(data, earlier.save_dir / BEST, tmp_path, *resets, *WRECK[:2])
    assert distance(result.state(BEST), earlier.state(BEST)) == 0


@pytest.mark.parametrize(
    "change,model,options,is_round",
    [
        (None, None, (), False),
        (None, None, ("task.round=2",), True),
        (None, BEST, (), True),
        ("one clip", None, (), True),
        ("dictionary", None, (), True),
        ("held-out label", None, (), True),
        ("other corpus", None, (), False),
        ("other corpus", "checkpoint_last.pt", (), True),
        ("one clip", None, ("task.skip_checks=same_data",), False),
    ],
)
def test_which_reruns_start_a_round(copy, pretrained, change, model, options, is_round):
    data, out = copy
    if change == "one clip":
        write_split(data, "one", ["ab|"], seed=1)
        append(data, "train", "one")
    elif change == "held-out label":
        (data / "valid.ltr").write_text("a " + (data / "valid.ltr").read_text())
    elif change == "dictionary":
        (data / "dict.ltr.txt").write_text("".join(f"{x} 1\n" for x in "edcba|"))
    elif change:
        write_corpus(data, seed=5)
    written = command(data, out / model if model else pretrained["base"], out, *LEARN, *options)
    assert ("task.round=2" in written.words) == is_round
    assert (f"trains on from {out / (model or BEST)}" in str(written)) == is_round


def test_a_run_that_ended_at_its_last_epoch_is_trained_on(pretrained, tmp_path):
    data, limits = (
        write_corpus(tmp_path / "data"),
        ("optimization.max_epoch=1", "optimization.max_update=99"),
    )
    train(data, pretrained["base"], tmp_path, *limits)
    write_split(data, "one", ["ab|"], seed=1)
    append(data, "train", "one")
    assert "task.round=2" in command(data, pretrained["base"], tmp_path, *limits).words


def test_a_round_that_went_badly_is_not_built_on(first, copy, pretrained):
    (data, out), before = copy, first[1].state(BEST)
    grow(data, seed=1)
    stop = functools.partial(stop_in, "update", signal.SIGTERM)
    cut_off = run(data, pretrained["base"], out, *WRECK, check=False, prelude=stop)
    assert distance(cut_off.state(), before) > 0
    grow(data, seed=2)
    assert distance(run(data, pretrained["base"], out, *WRECK).state(BEST), before) == 0
    back = run(data, out / "round1/checkpoint_last.pt", out, *LEARN, "task.round=4")
    assert f"round 4 trains on from {out}/round1/checkpoint_last.pt" in back.output


def test_another_model_is_not_taken_for_the_next_round(copy, pretrained):
    data, out = copy
    grow(data, seed=1)
    result = run(data, pretrained["large"], out, *LEARN, check=False)
    assert result.status == 1 and "is another model" in result.output
    assert not (out / "round1").exists()


def stop_in(method, kill):
    from w2v_plugin.run.loop import Run

    def stopping(*arguments, stock=getattr(Run, method)):  # noqa: B008
        signal.raise_signal(kill)
        return stock(*arguments)

    setattr(Run, method, stopping)


@pytest.mark.parametrize(
    "method,kill", [("validate_on", signal.SIGINT), ("update", signal.SIGKILL)]
)
def test_a_round_that_is_cut_off_at_its_start_loses_nothing(first, copy, method, kill):
    (data, out), before = copy, first[1].state(BEST)
    grow(data, seed=1)
    stop = functools.partial(stop_in, method, kill)
    cut_off = run(data, out / BEST, out, *WRECK, check=False, prelude=stop)
    assert cut_off.status and distance(cut_off.state(BEST), before) == 0
    again = run(data, out / BEST, out, *WRECK)
    assert again.state()["extra_state"]["round"] == 2
    assert (
        distance(again.state(BEST), before) == distance(again.state(f"round1/{BEST}"), before) == 0
    )


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_no_later_run_scores_a_clip_that_an_earlier_one_learnt(first, tmp_path, ranks):
    """The second run has other clips, so the third knows of the first one's only through it."""
    still = *NO_RANDOMNESS, "optimization.max_update=2", "optimization.lr=[1e-9]"
    (data, earlier), other = first, write_corpus(tmp_path / "other", seed=5)
    second = train(other, earlier.save_dir / BEST, tmp_path / "second", *still)
    (other / "old.tsv").write_text(f"{other}\n1.flac\n")
    (other / "old.ltr").write_text("a |\n")
    for number in range(3):  # under other names, and in another format
        soundfile.write(other / f"{number}.flac", *soundfile.read(data / f"train{number}.wav"))
    rows = (other / "valid.tsv").read_text().splitlines()
    (other / "leaky.tsv").write_text("\n".join([rows[0], "0.flac", "1.flac", *rows[1:], "2.flac"]))
    (other / "leaky.ltr").write_text(f"a |\nb |\n{(other / 'valid.ltr').read_text()}c |\n")
    arguments = other, second.save_dir / "checkpoint_last.pt", tmp_path / "third", *still
    third = train(*arguments, "dataset.valid_subset=leaky,valid", ranks=ranks)
    assert (
        "trained on 3 clips of leaky, so only the other 7 are scored: leaky.tsv:2" in third.output
    )
    leaky, valid = third.logged("leaky")[-1], third.logged("valid")[-1]
    assert all(leaky[key] == valid[key] for key in ("clips_scored", "loss", "wer", "cer"))
    assert "(partial:" not in third.output

    refused = train(*arguments[:2], tmp_path / "no", "dataset.valid_subset=old", check=False)
    assert refused.status == 1 and "has been trained on every clip of old" in refused.output


def test_an_average_remembers_the_clips_of_all(first, copy, pretrained, tmp_path):
    data, out = copy
    grow(data, seed=1)
    run(data, pretrained["base"], out, *WRECK)
    # The best is still the first round's model, and has not met the new clips.
    assert learnt_rows(out / BEST, data, "train") == set(range(24))
    average([out / BEST, out / "checkpoint_last.pt"], tmp_path / "mean.pt")
    assert learnt_rows(tmp_path / "mean.pt", data, "train") == set(range(36))


def test_a_released_checkpoint_is_trained_on_with_a_warning(corpus, tmp_path):
    shutil.copy(RELEASES / "0.2/checkpoint_last.pt", last := tmp_path / "checkpoint_last.pt")
    result = run(corpus, last, tmp_path, *WRECK, "task.round=2")
    assert "too old to record its training clips" in result.output
    assert learnt_rows(last, corpus, "train") == set(range(24))
    assert torch.load(tmp_path / "round1/checkpoint_last.pt")["w2v_plugin"]["format"] == 2


def test_padded_clips_of_one_length_are_told_apart(tmp_path):
    write_split(tmp_path, "train", ["a|", "b|"])
    for number in range(2):
        wave, rate = soundfile.read(path := tmp_path / f"train{number}.wav")
        soundfile.write(path, np.pad(wave, (0, 2 * rate - len(wave))), rate)
    split = load_split(tmp_path, "train", "ltr", None)
    assert TrainedClips([clip_keys(split, tmp_path)[:1]]).rows_in(split, tmp_path) == {0}


@settings(max_examples=50, deadline=None, derandomize=True)
@given(*[st.lists(st.integers(0, 5) | st.integers(1, 2**56))] * 2)
def test_the_stored_clips_behave_as_a_set(one, other):
    def stored(keys):
        return TrainedClips([np.array([*keys], np.int64)]).stored()

    first, second = (TrainedClips.parse(stored(keys)) for keys in (one, other))
    assert len(first) == len({*one} - {0})
    assert (first | second).stored() == stored({*one, *other})
    assert (first - second).stored() == stored({*one} - {*other})
