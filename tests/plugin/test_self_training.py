"""`w2v train --unlabelled`: which audio is labelled, how well, and what a rerun does."""

import csv
import itertools
import json
import math
import re
import shlex
import shutil
import signal
import subprocess
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import soundfile
import soxr
import torch

from tests.decode.test_real_speech import MODEL, plain, say
from tests.decode.test_real_speech import SENTENCES as SPOKEN
from tests.plugin.helpers import on_xla
from tests.support import BIN, Job, default_signals, execute, speak, write_split
from w2v_plugin import InputError, Recognizer, finetune
from w2v_plugin.corpus.split import load_split
from w2v_plugin.run import labelling
from w2v_plugin.run.labelling import Labelling, label
from w2v_plugin.search.greedy import Span, join_spans

WORDS = ["abc", "bad", "cede", "dace", "ebb"]
SENTENCES = [*map(" ".join, itertools.product(WORDS, repeat=3))]
SENTENCES = np.random.default_rng(0).permutation(SENTENCES).tolist()
TINY = "optimization.lr=[0.01]", "model.new_weights_lr=0.01", "model.bias_lr_scale=1"
TINY += "model.freeze_layers=0", "model.lowest_lr_scale=1", "dataset.max_tokens=128000"
TINY += "model.mask_prob=0", "model.mask_channel_prob=0", "model.dropout=0"


def letters(sentence):
    return sentence.replace(" ", "|") + "|"


def noisy(wave, rng):
    """Without noise, two takes of a made-up word are one sound."""
    return wave + rng.normal(0, 0.02, len(wave))


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """Labelled data, and recordings among which some of its audio hides."""
    data, folder = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("it's, é")
    for seed, (name, part) in enumerate(
        {"train": SENTENCES[:36], "valid": SENTENCES[36:48], "test": SENTENCES[48:52]}.items()
    ):
        write_split(data, name, [*map(letters, part)], seed)
    (data / "dict.ltr.txt").write_text("".join(f"{x} 1\n" for x in "abcde|"))
    rng = np.random.default_rng(9)
    for path in sorted(data.glob("*.wav")):
        soundfile.write(path, noisy(soundfile.read(path)[0], rng), 16000)
    texts = {f"new{n}.wav": text for n, text in enumerate(SENTENCES[52:72])}
    for name, text in texts.items():
        soundfile.write(folder / name, noisy(speak(letters(text), rng), rng), 16000)
    talks = (letters(" ".join(SENTENCES[n : n + 7])) for n in (72, 80))
    before, after = (noisy(speak(talk, rng), rng) for talk in talks)
    hidden = soundfile.read(data / "test1.wav")[0]
    (folder / "field").mkdir()
    long = soxr.resample(np.concatenate([before, hidden, after]), 16000, 44100)
    soundfile.write(folder / "field/=long.flac", np.stack([long, long], 1), 44100)
    shutil.copy(data / "valid3.wav", folder / "copy.wav")
    (folder / "link.wav").symlink_to(data / "train5.wav")
    (folder / "broken.wav").write_bytes(b"RIFF")
    place = len(before) / 16000, (len(before) + len(hidden)) / 16000
    return SimpleNamespace(data=data, folder=folder, texts=texts, hidden=place)


def words_for(given, model, out, *more):
    flags = "--model", model, "--device", "cpu", "--out", out, "--unlabelled", given.folder
    return ["train", given.data, *flags, *TINY, *more]


@pytest.fixture(scope="module")
def run(given, pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("self-trained")
    words = words_for(given, pretrained["base"], out, "optimization.max_update=100")
    return execute([BIN / "w2v", *words], out)


def report_in(folder):
    with (folder / "report.txt").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return [row | {"recording": row["recording"].rpartition("/")[2]} for row in rows]


def test_the_labels_are_the_teachers_and_the_student_trains_on_both(run, given):
    rows = report_in(folder := run.save_dir / "model_labelled")
    kept = [row for row in rows if row["outcome"] == "model-labelled"]
    whole = [row for row in kept if row["recording"] in given.texts]
    recognizer = Recognizer.load(run.save_dir / "teacher/checkpoint_best.pt", device="cpu")
    heard = recognizer.transcribe([given.folder / row["recording"] for row in whole])
    same = [x.text == row["text"] for x, row in zip(heard, whole, strict=True)]
    assert len(same) >= 5 and np.mean(same) > 0.7  # so poor a model is swayed by rounding
    doubted = [row for row in rows if row["outcome"] == "not confident"]
    assert max(row["confidence"] for row in doubted) <= min(row["confidence"] for row in kept)
    split = load_split(folder, "model_labelled", "ltr", None)
    lines = ["".join(split.symbols(row)) for row in range(len(split))]
    assert sorted(lines) == sorted(letters(row["text"]) for row in kept)
    assert split.samples.max() <= 10 * 16000

    student, teacher = run.state(), run.state("teacher/checkpoint_best.pt")
    (corpus,) = student["extra_state"]["corpora"]
    assert (corpus["splits"], corpus["clips"]) == ("train,model_labelled", 36 + len(kept))
    assert student["extra_state"]["origin"]["source"].endswith("teacher/checkpoint_best.pt")
    before, after = (x["extra_state"]["best"] for x in (teacher, student))
    better = run.save_dir / ("teacher" if before < after else "") / "checkpoint_best.pt"
    assert f"from {before:.2f} to {after:.2f}, so use {better}" in run.output


def test_labelled_audio_never_enters_and_every_recording_is_accounted_for(run, given):
    rows = report_in(run.save_dir / "model_labelled")
    outcomes = {
        name: {x["outcome"] for x in own}
        for name, own in itertools.groupby(rows, lambda x: x["recording"])
    }
    assert outcomes.keys() == {x.name for x in given.folder.rglob("*.*")}
    assert outcomes["copy.wav"] == {"already in valid"}
    assert outcomes["link.wav"] == {"already in train"}
    assert outcomes["broken.wav"] == {"unreadable"} and "broken.wav" in run.output
    assert all(outcomes[name] <= {"model-labelled", "not confident"} for name in given.texts)
    long = [(float(x["start"]), float(x["end"]), x) for x in rows if x["recording"] == "=long.flac"]
    (found,) = (x[:2] for x in long if x[2]["outcome"] == "already in test")
    assert found == pytest.approx(given.hidden, abs=0.1)
    heard = [x for x in long if x[2]["text"]]
    assert len(heard) >= 4 and all(
        b <= given.hidden[0] or a >= given.hidden[1] for a, b, _ in heard
    )


def test_the_model_card_names_the_first_model_and_the_labels(run, pretrained, tmp_path, w2v):
    assert run.state()["extra_state"]["origin"]["first"] == [str(pretrained["base"]), None]
    best = run.save_dir / "checkpoint_best.pt"
    assert w2v("export", best, tmp_path / "out", "--to", "transformers")[0] == 0
    assert re.search(r"partly model\\?-labelled", (tmp_path / "out/README.md").read_text())


def job_for(run, given, out, recordings, seconds=math.inf):
    teacher = str(run.save_dir / "teacher/checkpoint_best.pt")
    known = [str(given.data / "valid.tsv")]
    return Labelling(teacher, "cpu", [*map(str, recordings)], known, "ltr", "", str(out), seconds)


def test_recordings_without_new_speech_are_an_error(run, given, tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(48000), 16000)
    recordings = tmp_path / "silence.wav", given.folder / "copy.wav"
    with pytest.raises(InputError, match=r"gave no clip to train on.*no words: 3 s"):
        label(job_for(run, given, tmp_path, recordings))


def test_an_endless_word_is_cut_between_its_symbols(run, given, tmp_path, monkeypatch):
    def one_word(_, emissions):
        starts = range(0, len(emissions.best), 10)
        return [join_spans([Span("abcde"[n // 10 % 5], n, n + 1, 1.0) for n in starts])]

    monkeypatch.setattr(Recognizer, "words_of", one_word)
    soundfile.write(
        tmp_path / "x.wav", noisy(np.zeros(30 * 16000), np.random.default_rng(0)), 16000
    )
    label(job_for(run, given, tmp_path, [tmp_path / "x.wav"]))
    split = load_split(tmp_path, "model_labelled", "ltr", None)
    assert "".join(row["text"] for row in report_in(tmp_path)) == "abcde" * 30
    assert split.samples / 16000 == pytest.approx(0.2 * (split.label_counts - 1), abs=0.15)


def test_labelling_stops_at_its_time_and_lists_the_rest(run, given, tmp_path, monkeypatch):
    """On this clock a recording takes a second, once the model has heard it."""
    now = [0]

    def hearing(self, emissions, words_of=Recognizer.words_of):
        now[0] += 1
        return words_of(self, emissions)

    monkeypatch.setattr(Recognizer, "words_of", hearing)
    monkeypatch.setattr(labelling, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(labelling, "_HOST_GROUP", 1)
    label(job_for(run, given, tmp_path, [given.folder / x for x in given.texts], seconds=9.5))
    assert [row["outcome"] for row in report_in(tmp_path)].count("not reached in the time") == 10


def test_a_rerun_goes_straight_to_the_student(run, given, pretrained, tmp_path, w2v):
    out = shutil.copytree(run.save_dir, tmp_path / "moved")
    spent = json.loads((out / "model_labelled/labelling.json").read_text())["seconds"]
    words = words_for(given, pretrained["base"], out, "--dry-run")
    status, output, error = w2v(*words, "--time", "1h")
    assert status == 0 and "keeps its plan" in output, error
    typed = dict(x.split("=", 1) for x in shlex.split(output.rpartition("$ ")[2]) if "=" in x)
    assert 3595 < spent + 3600 * float(typed["optimization.stop_time_hours"]) < 3599
    assert typed["model.w2v_path"] == f"{out}/teacher/checkpoint_best.pt"
    assert "task.mix_weights=[1.0,3.0]" in w2v(*words, "--mix-weights", "1,3")[1]
    assert "leaves no time" in w2v(*words, "--time", "1s")[2]

    other = SimpleNamespace(data=given.data, folder=shutil.copytree(given.folder, tmp_path / "x"))
    assert w2v(*words_for(other, pretrained["base"], out, "--dry-run"))[0] == 0
    (other.folder / "new3.wav").unlink()
    assert "x have changed since" in w2v(*words_for(other, pretrained["base"], out))[2]
    other = SimpleNamespace(data=shutil.copytree(given.data, tmp_path / "y"), folder=given.folder)
    write_split(other.data, "heldout", ["abc|"])
    assert "test clips have changed" in w2v(*words_for(other, pretrained["base"], out))[2]
    assert "set it back" in w2v(*words, "model.keep_layers=1")[2]
    assert "set it back" in w2v(*words_for(given, pretrained["large"], out))[2]
    shutil.rmtree(out / "teacher")
    assert "keeps its plan" in w2v(*words)[1]
    (out / "checkpoint_last.pt").unlink()
    assert "which made the labels, is missing" in w2v(*words)[2]
    (out / "model_labelled/labelling.json").write_text('{"format": 2}')
    assert "later release" in w2v(*words)[2]


def test_old_labels_are_not_trained_on_beside_a_grown_corpus(run, given, pretrained, tmp_path, w2v):
    out = shutil.copytree(run.save_dir, tmp_path / "moved")
    grown = SimpleNamespace(data=shutil.copytree(given.data, tmp_path / "y"), folder=given.folder)
    soundfile.write(grown.data / "more.wav", speak("abc|", np.random.default_rng(0)), 16000)
    for kind, line in (("tsv", grown.data / "more.wav"), ("ltr", "a b c |")):
        with (grown.data / f"train.{kind}").open("a") as file:
            print(line, file=file)
    status, _, error = w2v(
        *words_for(grown, pretrained["base"], out, "optimization.max_update=100")
    )
    assert status == 1 and f"give {out}/checkpoint_best.pt as --model" in error


def test_model_labelled_clips_are_masked_sooner(run, pretrained, tmp_path, w2v):
    words = "train", run.save_dir / "model_labelled", "--model", pretrained["base"], "--dry-run"
    words += "--device", "cpu", "--out", tmp_path, "optimization.max_epoch=8", "--train-splits"
    assert "with no masks" in w2v(*words, "train")[1]
    assert "with masks of 0.26" in w2v(*words, "train,model_labelled")[1]


def test_a_checkpoint_that_has_learnt_the_data_is_the_teacher(
    run, given, pretrained, tmp_path, w2v
):
    for model, taught in ((run.save_dir / "checkpoint_best.pt", True), (pretrained["base"], False)):
        output = w2v(*words_for(given, model, tmp_path, "--dry-run", "--time", "100m"))[1]
        assert ("has learnt this data" in output) == taught
        assert ("stop_time_hours=0.5 " in output) != taught and "label 24 recordings" in output
    assert not any(tmp_path.iterdir())


def test_what_cannot_work_is_refused_before_any_training(run, given, pretrained, tmp_path, w2v):
    def refusal(*more, out=tmp_path / "out", **changes):
        other = SimpleNamespace(**vars(given) | changes)
        status, _, error = w2v(*words_for(other, pretrained["base"], out, *more))
        assert status == 1 and not (tmp_path / "out").exists()
        return error

    assert "does not exist" in refusal(folder=tmp_path / "nowhere")
    assert "holds no file" in refusal(folder=tmp_path)
    assert "tells which clips" in refusal("dataset.disable_validation=true")
    assert "Use --time" in refusal("optimization.stop_time_hours=1")
    assert "may have one more" in refusal("--mix-weights", "1,0")
    stale = shutil.copytree(given.data, tmp_path / "stale")
    (stale / "test.tsv").write_text(".\ngone.wav\t1\n")
    assert "test.tsv:2 (gone.wav) is missing" in refusal(data=stale)
    assert "For a sweep" in refusal("--multirun")
    joined = (f"distributed_training.distributed_{x}" for x in ("init_method=x", "world_size=2"))
    assert "without distributed_training.distributed_init_method" in refusal(*joined)
    assert "there is no split 'typo'" in refusal("--train-splits", "typo")
    assert "data it came from" in refusal(data=run.save_dir / "model_labelled")
    assert "as --model, and choose another --out" in refusal(out=run.save_dir / "teacher")


@pytest.mark.slow
def test_the_real_model_labels_speech_and_not_a_hidden_clip_or_noise(tmp_path):
    valid = [say(text) for text in ("We walked home together", "Rain fell all afternoon")]
    for number, wave in enumerate(valid):
        soundfile.write(tmp_path / f"{number}.wav", wave, 16000)
    (tmp_path / "valid.tsv").write_text(".\n0.wav\n1.wav\n")
    talk = np.concatenate([*map(say, SPOKEN), valid[1], *map(say, SPOKEN)])
    soundfile.write(tmp_path / "talk.mp3", soxr.resample(talk, 16000, 44100), 44100)
    babble = sum(np.resize(say(text)[::-1], 80000) for text in SPOKEN) / 4
    soundfile.write(tmp_path / "babble.wav", babble, 16000)
    recordings = [str(tmp_path / name) for name in ("talk.mp3", "babble.wav")]
    known = [str(tmp_path / "valid.tsv")]
    label(Labelling(MODEL, "cpu", recordings, known, "ltr", "", str(tmp_path), math.inf))
    split = load_split(tmp_path, "model_labelled", "ltr", None)
    labels = [" ".join("".join(split.symbols(n)).split("|")).strip() for n in range(len(split))]
    assert len(labels) >= 4 and jiwer.cer(plain(" ".join(SPOKEN * 2)), " ".join(labels)) < 0.02
    clips = [split.location(n) for n in range(len(split))]
    assert jiwer.cer(labels, [x.text for x in Recognizer.load(MODEL).transcribe(clips)]) < 0.02


@pytest.mark.slow
def test_the_teacher_is_returned_if_the_student_is_worse(run, given, tmp_path):
    teacher, options = run.save_dir / "checkpoint_best.pt", [*TINY, "optimization.max_update=2"]
    options += ["optimization.lr=[1]", "lr_scheduler.warmup_steps=1"]
    more = {"out": tmp_path, "device": "cpu", "overrides": options}
    assert finetune(given.data, teacher, unlabelled=given.folder, **more) == teacher
    assert not (tmp_path / "teacher").exists()


@pytest.mark.slow
def test_a_steps_error_is_shown_once(run, given, tmp_path, w2v):
    shutil.copy(given.folder / "copy.wav", tmp_path)
    copies = SimpleNamespace(data=given.data, folder=tmp_path)
    teacher = run.save_dir / "checkpoint_best.pt"
    status, output, error = w2v(*words_for(copies, teacher, tmp_path / "out"))
    assert status == 1 and (output + error).count("gave no clip to train on") == 1


@pytest.mark.slow
def test_every_step_runs_on_xla(given, pretrained, tmp_path, xla):
    words = words_for(given, pretrained["base"], tmp_path, "optimization.max_update=100")
    words[words.index("cpu")] = "tpu"
    run = execute([BIN / "w2v", *words], tmp_path, **on_xla(2))
    assert run.output.count("plan: device 2 x") == 2
    kept = [x for x in report_in(tmp_path / "model_labelled") if x["outcome"] == "model-labelled"]
    (corpus,) = run.state()["extra_state"]["corpora"]
    assert corpus["clips"] == 36 + len(kept) > 36


@pytest.mark.slow
def test_a_stopped_command_resumes_to_the_same_weights(run, given, pretrained, tmp_path):
    words = words_for(given, pretrained["base"], tmp_path, "optimization.max_update=100")
    for moment in ('"num_updates": "25"', "labelling with", '"num_updates": "25"'):
        job = Job([BIN / "w2v", *words], tmp_path)
        if moment.startswith('"') and (tmp_path / "teacher/checkpoint_lm.json").exists():
            job.wait_for("train,model_labelled")
        job.wait_for(moment)
        job.process.send_signal(signal.SIGTERM)
        assert job.finish(check=False).status == 128 + signal.SIGTERM
    again = execute([BIN / "w2v", *words], tmp_path)
    assert "resuming" in again.output and "labelling with" not in again.output
    theirs = run.state()["model"]
    assert all(torch.equal(x, theirs[name]) for name, x in again.state()["model"].items())
    assert not [*tmp_path.glob(".*partial")]


@pytest.mark.slow
def test_a_closed_pipe_does_not_keep_a_step_from_saving(given, pretrained, tmp_path):
    words = words_for(given, pretrained["base"], tmp_path, "optimization.max_update=100000")
    command = [str(x) for x in (BIN / "w2v", *words)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=tmp_path, text=True, preexec_fn=default_signals
    ) as process:
        next(line for line in process.stdout if "[train_inner]" in line)
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
    assert torch.load(tmp_path / "teacher/checkpoint_last.pt")["extra_state"]["num_updates"] >= 25


@pytest.mark.slow
def test_finetune_takes_phones_a_mix_and_a_smaller_model(given, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(given.data, tmp_path / "data")
    for path in [*data.glob("*.ltr"), data / "dict.ltr.txt"]:
        phones = re.sub(r"[a-e]", r"\g<0>h", path.read_text()).replace("|", "sil")
        path.with_name(path.name.replace("ltr", "phn")).write_text(phones)
        path.unlink()
    for suffix in ("tsv", "phn"):
        root, *lines = ["", *(data / f"train.{suffix}").open()][suffix == "tsv" :]
        for name, part in (("a", lines[:20]), ("b", lines[20:])):
            (data / f"{name}.{suffix}").write_text("".join([root, *part]))
    options = [*TINY, "optimization.max_update=100", "model.keep_layers=1"]
    options += ["dataset.train_subset=a,b", "task.mix_weights=3,1"]
    finetune("data", pretrained["base"], unlabelled=given.folder, overrides=options)
    config = torch.load(tmp_path / "checkpoints/checkpoint_last.pt")["cfg"]
    assert config["task"]["mix_weights"][:2] == [0.75, 0.25] and config["task"]["labels"] == "phn"
    written = (tmp_path / "checkpoints/model_labelled/model_labelled.phn").read_text().split()
    assert len({*written}) > 2 and {*written} <= {"ah", "bh", "ch", "dh", "eh", "sil"}
