"""Long clips are trained on, and a validation scores its whole split, through the real command."""

import json
import math
import re
from functools import partial

import jiwer
import numpy as np
import pytest
import soundfile

from tests.decode.ngrams import write_arpa
from tests.decode.test_training_agreement import WORDS, assert_agrees
from tests.gpu.pretend import quick_gpu
from tests.gpu.runs import small_gpu
from tests.plugin.helpers import ALL_RANDOMNESS, column, distance, on_xla
from tests.plugin.test_resume import KEEP_EACH, stopped_copy
from tests.support import BIN, execute, speak, train, write_corpus, write_split
from w2v_plugin.decode.recognizer import Recognizer

slow = pytest.mark.slow
AN_EPOCH = "optimization.max_update=99", "optimization.max_epoch=1", "checkpoint.save_interval=1"
SMALL = "dataset.max_tokens=32000"  # 2 s


def add_clip(folder, split, name, wave, text):
    soundfile.write(folder / f"{name}.wav", wave, 16000)
    with (folder / f"{split}.tsv").open("a") as rows, (folder / f"{split}.ltr").open("a") as labels:
        print(f"{name}.wav\t{len(wave)}", file=rows)
        print(*text, file=labels)


def add_speech(folder, split, name, words):
    """A word takes about half a second."""
    rng = np.random.default_rng(words)
    text = "".join(f"{a}{b}|" for a, b in rng.choice([*"abcde"], (words, 2)))
    add_clip(folder, split, name, speak(text, rng), text)


def damage(path):
    """The header is whole, and a sample is not a number."""
    soundfile.write(path, np.append(soundfile.read(path)[0][1:], np.nan), 16000, subtype="FLOAT")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """12 training clips, 4 of them long, and 12 of every kind to validate on."""
    folder, rng = write_corpus(tmp_path_factory.mktemp("awkward"), 8, 5), np.random.default_rng(0)
    for words in (5, 6, 9, 14):
        add_speech(folder, "train", f"long{words}", words)
    add_speech(folder, "valid", "long", 8)
    add_speech(folder, "valid", "minute", 135)
    paused = np.concatenate([speak("ab|cd|", rng), np.zeros(100_000), speak("ea|", rng)])
    add_clip(folder, "valid", "paused", paused, "ab|cd|ea|")
    add_clip(folder, "valid", "muted", np.zeros(8000), "a|")
    add_clip(folder, "valid", "frameless", rng.normal(0, 0.1, 300), "b|c|")
    add_clip(folder, "valid", "crowded", rng.normal(0, 0.1, 1500), "ddd|")
    add_speech(folder, "valid", "broken", 130)
    damage(folder / "broken.wav")
    damage(folder / "valid1.wav")
    (folder / "valid3.wav").unlink()
    return folder


def assert_scores_all(logged, checkpoint, folder, **search):
    """Against jiwer, on the recogniser's text for each readable file."""
    recognizer = Recognizer.load(checkpoint, device="cpu", bf16=False, **search)
    names = [row.split()[0] for row in (folder / "valid.tsv").read_text().splitlines()[1:]]
    lost = "broken.wav", "valid1.wav", "valid3.wav"
    heard = ["" if x in lost else recognizer.transcribe(folder / x).text for x in names]
    lines = (folder / "valid.ltr").read_text().splitlines()
    said = [line.replace(" ", "").replace("|", " ").strip() for line in lines]
    assert heard[names.index("minute.wav")], "an all-blank model would agree under any decoding"
    assert logged["wer"] == pytest.approx(100 * jiwer.wer(said, heard), abs=0.002)
    assert logged["cer"] == pytest.approx(100 * jiwer.cer(said, heard), abs=0.002)
    assert (logged["clips_scored"], logged["clips_not_scored"]) == (12, 3)


@pytest.mark.parametrize(
    "options,how",
    [
        ((), {}),
        pytest.param(("distributed_training.ddp_backend=fully_sharded",), {"ranks": 2}, marks=slow),
        pytest.param(
            ("device=tpu", "distributed_training.distributed_world_size=2"), on_xla(2), marks=slow
        ),
        pytest.param(("model.compile=true",), {"prelude": quick_gpu}, marks=slow),
    ],
    ids=["eager", "ranks", "xla", "graphs"],
)
def test_every_clip_is_trained_on_and_scored(awkward, pretrained, tmp_path, options, how, request):
    if "device=tpu" in options:
        request.getfixturevalue("xla")
    run = train(awkward, pretrained["base"], tmp_path, SMALL, *AN_EPOCH, *options, **how)
    assert sum(column(run, "nsentences")) == 12 and "0 clips left out" in run.output
    (logged,) = run.logged("valid")
    assert_scores_all(logged, run.save_dir / "checkpoint_last.pt", awkward)
    assert math.isfinite(logged["loss"])
    if "device=tpu" in options:
        assert len(set(column(run, "compilations"))) == 1


@slow
def test_a_language_model_reads_the_joined_parts(awkward, pretrained, tmp_path):
    lm = write_arpa(tmp_path / "lm.arpa", WORDS)
    options = f"criterion.wer_kenlm_model={lm}", "criterion.wer_open_vocabulary=true"
    run = train(awkward, pretrained["base"], tmp_path / "out", SMALL, *options)
    checkpoint = run.save_dir / "checkpoint_last.pt"
    assert_scores_all(run.logged("valid")[-1], checkpoint, awkward, lm=lm, open_vocabulary=True)


@slow
def test_fairseq_validate_scores_every_clip(awkward, pretrained, tmp_path):
    checkpoint = train(awkward, pretrained["base"], tmp_path, SMALL).save_dir / "checkpoint_last.pt"
    words = [BIN / "fairseq-validate", awkward, "--user-dir", "w2v_plugin", "--path", checkpoint]
    words += ["--task", "static_audio_finetuning", "--max-tokens", 32000, "--log-format", "json"]
    line = re.findall(r'\{.*"valid_wer".*\}', execute([*words, "--cpu"], tmp_path).output)[-1]
    logged = {key.removeprefix("valid_"): float(x) for key, x in json.loads(line).items()}
    assert_scores_all(logged, checkpoint, awkward)


@slow
def test_the_rates_of_long_clips_are_those_of_evaluate(w2v, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("w2v_plugin.backends.cpu.Cpu.native_types", lambda _: [])  # so fp32
    data = write_corpus(tmp_path / "data", train=4, valid=1)
    add_speech(data, "valid", "long", 8)
    add_speech(data, "valid", "minute", 135)
    run = train(data, pretrained["base"], tmp_path / "out", SMALL, "optimization.max_update=2")
    printed = w2v("evaluate", run.save_dir / "checkpoint_last.pt", data)[1]
    assert_agrees(printed, run.logged("valid")[-1])


def spoil_after_loading(*paths):
    from w2v_plugin.run.loop import Run

    def start(run, usual=Run.start):
        for path in paths:
            path.unlink(missing_ok=True)
        usual(run)

    Run.start = start


@slow
def test_clips_that_become_unreadable_count_as_errors(pretrained, tmp_path):
    data = write_corpus(tmp_path / "data", train=4, valid=1)
    add_speech(data, "valid", "minute", 135)
    prelude = partial(spoil_after_loading, data / "valid0.wav", data / "minute.wav")
    run = train(data, pretrained["base"], tmp_path / "out", "task.max_bad_clips=2", prelude=prelude)
    logged = run.logged("valid")[-1]
    assert (logged["wer"], logged["cer"], logged["clips_not_scored"]) == (100, 100, 2)


@slow
def test_a_mix_of_long_clips_at_several_speeds_resumes_exactly(pretrained, tmp_path):
    data = write_corpus(tmp_path / "data", train=8, valid=2)
    write_split(data, "long", ["abc|de|" * count for count in (2, 3, 5)])
    options = SMALL, *ALL_RANDOMNESS, *KEEP_EACH, "optimization.max_update=12"
    options += "dataset.train_subset=[train,long]", "task.mix_weights=[1,3]"
    options += ("task.speed_factors=[0.9,1.1]",)
    whole = train(data, pretrained["base"], tmp_path / "whole", *options)
    assert "0 clips left out" in whole.output
    folder = stopped_copy(whole, "checkpoint_1_3.pt", tmp_path / "resumed")
    assert distance(train(data, pretrained["base"], folder, *options).state(), whole.state()) == 0


def host_of(gigabytes):
    from w2v_plugin.plugin import settings

    host = settings.this_host()._replace(memory=gigabytes * 10**9)
    settings.this_host = lambda: host


@slow
def test_half_an_hour_stops_the_run_at_once_and_the_way_out_works(pretrained, tmp_path):
    """Its attention mask alone would take 65 GB."""
    data = write_corpus(tmp_path / "data", train=4, valid=2)
    add_speech(data, "train", "long", 9)
    add_clip(data, "train", "lecture", np.tile(np.int16([900, -900]), 14_400_000), "a|")
    arguments, prelude = (data, pretrained["base"], tmp_path / "out", SMALL), partial(host_of, 16)
    stopped = train(*arguments, *AN_EPOCH, prelude=prelude, check=False)
    assert stopped.status == 1 and not column(stopped, "loss")
    error = stopped.output.rpartition("error: ")[2]
    assert re.search(r"1 of 6 clips .*device's memory\): train.tsv:7 \(lecture.wav\)", error)
    way_out = re.search(r"set (task.max_left_out=1)", error)[1]
    run = train(*arguments, *AN_EPOCH, way_out, prelude=prelude)
    assert sum(column(run, "nsentences")) == 5 and "1 clips left out" in run.output


def test_check_and_training_refuse_a_split_that_is_mostly_left_out(w2v, pretrained, tmp_path):
    data = write_corpus(tmp_path / "data", train=2, valid=2)
    add_clip(data, "train", "crowded", speak("abc|" * 4, np.random.default_rng(0)), "ab|" * 99)
    status, out, _ = w2v("check", data)
    run = train(data, pretrained["base"], tmp_path / "out", check=False)
    assert status == run.status == 1
    assert re.search(r"error: Training would leave out \d+%.*", out)[0] in run.output


@slow
def test_a_gpu_leaves_out_the_clip_that_its_rehearsal_cannot_hold(pretrained, tmp_path):
    data = write_corpus(tmp_path / "data", train=40, valid=2)
    for words in (6, 14):
        add_speech(data, "train", f"long{words}", words)
    arguments = data, pretrained["base"], tmp_path / "out", SMALL, *AN_EPOCH
    run = train(*arguments, prelude=partial(small_gpu, 250))
    assert sum(column(run, "nsentences")) == 41
    assert re.search(r"1 of 42 clips .*memory\): train.tsv:43 \(long14.wav\)", run.output)


@slow
def test_a_validation_that_is_cut_short_says_so(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path, SMALL, "dataset.max_valid_steps=0")
    assert re.search(r"max_valid_steps=0 scores 1 of the \d batches of valid", run.output)
    logged = run.logged("valid")[-1]
    assert logged["clips_scored"] == logged["nsentences"] < 7
    mark = f"(partial: dataset.max_valid_steps left out {7 - logged['clips_scored']:.0f} clip"
    assert mark in run.output.partition("scores: ")[2]


@slow
def test_clips_over_a_typed_limit_are_no_excess(corpus, pretrained, tmp_path):
    run = train(corpus, pretrained["base"], tmp_path, "task.max_sample_size=10000")
    assert "left out of training (too long)" in run.output and column(run, "loss")
