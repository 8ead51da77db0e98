"""Training on word pieces from a folder of letters, through the real commands."""

import json
import math
import re
import shutil

import jiwer
import pytest
import soundfile
import torch

from tests.data.test_pieces import model_of, published
from tests.decode.models import noise
from tests.decode.test_evaluate import table_of
from tests.decode.test_training_agreement import assert_agrees
from tests.encoders import models
from tests.plugin import test_rounds, test_self_training
from tests.plugin.helpers import NO_RANDOMNESS, column, distance
from tests.plugin.test_self_training import given  # noqa: F401
from tests.support import BIN, execute, train, write_corpus
from w2v_plugin import Recognizer, load_model
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.average import average
from w2v_plugin.checkpoints.load import CtcModel, load_checkpoint
from w2v_plugin.corpus.split import load_split
from w2v_plugin.run.alphabet import choose_alphabet
from w2v_plugin.run.labelling import Labelling, label
from w2v_plugin.run.survey import skill_of
from w2v_plugin.search.greedy import Span
from w2v_plugin.text.labels import read_dictionary

KEPT, LEARNT = "training on the model's own word pieces", "word pieces that are learnt"
BEST, LAST = "checkpoint_best.pt", "checkpoint_last.pt"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random model that writes capitals and punctuation, as Granite does."""
    path = tmp_path_factory.mktemp("model") / "pieces.pt"
    start = model_of(published(["abc bad, Cede. dace ebb Abc?"] * 2, size=40)[1])
    CtcModel(start, start.vocabulary, False, None).save(path)
    return path


def recased(data, case):
    for path in (data / "train.ltr", data / "valid.ltr", data / "dict.ltr.txt"):
        path.write_text(case(path.read_text()))
    return data


def alphabet(run, name=LAST):
    return run.state(name)["w2v_plugin"]["vocabulary"]


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_a_run_starts_as_the_model_is_and_scores_its_words(model, tmp_path, case, monkeypatch):
    monkeypatch.setattr("w2v_plugin.backends.cpu.Cpu.native_types", lambda _: [])  # so fp32
    data = recased(write_corpus(tmp_path / "data"), case)
    files = sorted(data.iterdir())
    run = train(data, model, tmp_path / "out")
    assert KEPT in run.output and sorted(data.iterdir()) == files

    heard = Recognizer.load(model, device="cpu").transcribe(sorted(data.glob("valid*.wav")))
    texts = [x.text for x in heard]
    assert re.search("[A-Z]", str(texts)) and re.search("[.?]", str(texts))
    words = [" ".join(re.sub("[,.?]", " ", x.lower()).split()) for x in texts]
    lines = (data / "valid.ltr").read_text().lower().replace(" ", "").replace("|", " ")
    references = [line.strip() for line in lines.splitlines()]
    expected = 100 * jiwer.wer(references, words), 100 * jiwer.cer(references, words)
    (start,) = run.logged("valid", at_start=True)
    assert (start["wer"], start["cer"]) == pytest.approx(expected, abs=0.01)
    skill = skill_of(load_checkpoint(model), [load_split(data, "valid", "ltr", None)], 100)
    assert skill == pytest.approx(expected)


def test_validation_and_evaluate_agree_on_tags_and_strays(model, tmp_path, w2v):
    data = write_corpus(tmp_path / "data")
    with (data / "dict.ltr.txt").open("a") as file:
        file.write("[noise] 1\n")
    _, *others = (data / "valid.ltr").read_text().splitlines()
    (data / "valid.ltr").write_text("\n".join(["A . b | [noise] |", *others, ""]))
    run = train(data, model, tmp_path / "out", "optimization.lr=[0]")
    state = run.state()
    state["model"]["w2v_encoder.proj.bias"][alphabet(run)["symbols"].index("[noise]")] += 50
    torch.save(state, noisy := tmp_path / "noisy.pt")
    run = train(data, noisy, tmp_path / "again", "optimization.lr=[0]")
    output = w2v(
        "evaluate", run.save_dir / LAST, data, "--overwrite", "--hypotheses", tmp_path / "out.tsv"
    )[1]
    assert_agrees(output, run.logged("valid")[-1])
    rows = table_of(tmp_path / "out.tsv")
    assert rows[0]["reference"] == "a b [noise]"
    assert any("[noise]" in row["hypothesis"] for row in rows)


def test_kept_pieces_that_crowd_the_frames_are_explained(model, tmp_path, caplog):
    data, start = write_corpus(tmp_path / "data"), load_checkpoint(model)
    dictionary = read_dictionary(data / "dict.ltr.txt")

    def warns():
        splits = [load_split(data, "train", "ltr", None)]
        choose_alphabet(start, dictionary, "ltr", lambda: splits, None, keeps=True)
        return "task.pieces=N" in caplog.text

    assert not warns()
    (data / "train.ltr").write_text(("e a e c | " * 10 + "\n") * 24)
    assert warns()


def test_a_run_on_letters_resumes_with_no_pieces(learnt, corpus, model, pretrained, tmp_path):
    train(corpus, pretrained["base"], tmp_path / "letters", "optimization.max_update=2")
    run = train(corpus, pretrained["base"], tmp_path / "letters", "task.pieces=0")
    assert column(run, "num_updates") == [3, 4]
    shutil.copy(learnt.save_dir / LAST, tmp_path / LAST)
    assert "was 14, and now" in train(corpus, model, tmp_path, "task.pieces=0", check=False).output


def test_labels_are_in_the_folders_letters_or_left_out(corpus, model, tmp_path, monkeypatch):
    for name, samples in (("words.wav", 16000), ("digits.wav", 32000)):
        soundfile.write(tmp_path / name, noise(samples / 16000, samples), 16000)

    def words_of(_, emissions):
        return [
            Span("Bad,", 5, 9, 1.0),
            Span("7" if len(emissions.best) > 90 else "Ebb.", 10, 15, 1.0),
        ]

    monkeypatch.setattr(Recognizer, "words_of", words_of)
    recordings = [str(tmp_path / name) for name in ("words.wav", "digits.wav")]
    known = [str(corpus / name) for name in ("valid.tsv", "train.tsv")]
    units = "ltr", str(corpus / "dict.ltr.txt")
    label(Labelling(str(model), "cpu", recordings, known, *units, str(tmp_path), math.inf))
    assert (tmp_path / "model_labelled.ltr").read_text() == "b a d | e b b |\n"
    outcomes = {x["recording"]: x["outcome"] for x in test_self_training.report_in(tmp_path)}
    assert outcomes["digits.wav"] == "not in the dictionary's letters"


@pytest.fixture(scope="module")
def learnt(corpus, model, tmp_path_factory):
    options = "task.pieces=14", "optimization.max_update=6", "checkpoint.save_interval_updates=3"
    options += ("checkpoint.keep_interval_updates=2",)
    return train(corpus, model, tmp_path_factory.mktemp("learnt"), *options)


def test_a_resumed_run_keeps_its_pieces(learnt, corpus, model, tmp_path):
    assert f"14 {LEARNT}" in learnt.output and len(alphabet(learnt)["symbols"]) == 18
    (halfway,) = learnt.save_dir.glob("checkpoint_*_3.pt")
    shutil.copy(halfway, tmp_path / LAST)
    refused = train(corpus, model, tmp_path, "task.pieces=15", check=False)
    assert refused.status == 1 and "task.pieces was 14, and now it is 15" in refused.output
    resumed = train(corpus, model, tmp_path, "optimization.max_update=6")
    assert "resuming" in resumed.output and column(resumed, "num_updates")[-1] == 6
    assert alphabet(resumed) == alphabet(learnt) and distance(resumed.state(), learnt.state()) == 0
    again = train(corpus, model, tmp_path, "task.pieces=14", "optimization.max_update=6")
    assert "leaves nothing to train" in again.output


def test_every_writer_carries_the_tokenizer(learnt, corpus, model, tmp_path):
    last, expected = learnt.save_dir / LAST, load_checkpoint(learnt.save_dir / LAST).vocabulary
    average([last, last], tmp_path / "mean.pt")
    load_model(last).save(tmp_path / "saved.pt")
    tuned = train(corpus, model, tmp_path / "out", f"checkpoint.finetune_from_model={last}")
    for path in (tmp_path / "mean.pt", tmp_path / "saved.pt", tuned.save_dir / LAST):
        assert load_checkpoint(path).vocabulary == expected
    assert expected.text(expected.encode("bad cede")) == "bad cede"


def test_two_ranks_learn_the_same_pieces(learnt, corpus, model, tmp_path):
    run = train(corpus, model, tmp_path, "task.pieces=14", *NO_RANDOMNESS, ranks=2)
    assert alphabet(run) == alphabet(learnt)
    (ours,), (theirs,) = (x.logged("valid", at_start=True) for x in (run, learnt))
    assert (ours["loss"], ours["cer"]) == pytest.approx((theirs["loss"], theirs["cer"]), rel=1e-3)


@pytest.mark.slow
def test_fairseq_validate_needs_no_dictionary(learnt, corpus, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "data", ignore=shutil.ignore_patterns("dict*"))
    command = [BIN / "fairseq-validate", data, "--user-dir", "w2v_plugin", "--cpu"]
    command += ["--task", "static_audio_finetuning", "--path", learnt.save_dir / LAST]
    output = execute([*command, "--max-tokens", "99000", "--log-format", "json"], tmp_path).output
    scores = json.loads(re.findall(r'\{.*"valid_wer".*\}', output)[-1])
    for key in ("wer", "cer", "loss"):
        assert float(scores[f"valid_{key}"]) == pytest.approx(
            column(learnt, key, "valid")[-1], 1e-3
        )


def test_a_later_round_adds_its_new_letters(model, tmp_path):
    data, out, options = write_corpus(tmp_path / "data"), tmp_path / "out", test_rounds.LEARN
    first = test_rounds.run(data, model, out, *options, "task.pieces=14")
    before, best = alphabet(first), first.state(BEST)["extra_state"]["val_loss"]
    again = test_rounds.run(data, model, out, *options, "task.pieces=14")
    assert "leaves nothing to train" in again.output
    with (data / "dict.ltr.txt").open("a") as file:
        file.write("ď 1\n")
    assert "The dictionary has new letters" in str(test_rounds.command(data, model, out, *options))
    second = test_rounds.run(data, model, out, *options, "task.pieces=14")
    assert second.state()["extra_state"]["round"] == 2
    assert alphabet(second)["symbols"] == [*before["symbols"], "ď"]
    assert second.logged("valid", at_start=True)[0]["cer"] == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("kind", ["parakeet", "granite"])
def test_a_published_model_starts_with_the_probabilities_of_transformers(corpus, tmp_path, kind):
    folder = models.write(tmp_path / kind, kind)
    run = train(corpus, folder, tmp_path / "out", "optimization.lr=[0]", "task.pieces=own")
    ours, theirs = load_model(run.save_dir / LAST), models.Theirs(folder)
    tokens, blank = models.WORD_PIECES[kind], theirs.model.config.pad_token_id
    places = [0 if n == blank else ours.vocabulary.ids[x] for n, x in enumerate(tokens)]
    clip = torch.from_numpy(soundfile.read(corpus / "valid0.wav", dtype="float32")[0])
    found = ours(clip[None])[0][0].log_softmax(-1)[:, places]
    expected = theirs.logits(clip.numpy()).log_softmax(-1)[: len(found)]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_labels_that_crowd_the_frames_become_pieces_or_are_explained(tmp_path):
    data, folder = write_corpus(tmp_path / "data"), models.write(tmp_path / "model", "granite")
    for name in ("train.ltr", "valid.ltr"):
        (data / name).write_text(re.sub("[a-e]", r"\g<0> ř ž", (data / name).read_text()))
    (data / "train.ltr").write_text("a | b | " * 20 + (data / "train.ltr").read_text())
    (data / "dict.ltr.txt").write_text("".join(f"{x} 1\n" for x in "abcdeřž|"))
    run = train(data, folder, tmp_path / "pieces")
    assert LEARNT in run.output and "1 of 24 clips left out of training" in run.output
    start, learnt = load_checkpoint(folder), load_checkpoint(run.save_dir / BEST).vocabulary
    columns = build_network(start, learnt).w2v_model.out_mid.weight
    expected = start.weights["w2v_model.out_mid.weight"][:, start.vocabulary.ids["b"]]
    torch.testing.assert_close(columns[:, learnt.ids["břž"]], expected)  # it has no r or z

    run = train(data, folder, tmp_path / "letters", "task.pieces=0", check=False)
    assert run.status == 1 and "do not fit this model's 12.5 frames a second" in run.output


def test_other_units_stay_as_they_are(model, tmp_path):
    data = write_corpus(tmp_path / "data")
    for name in ("train.ltr", "valid.ltr", "dict.ltr.txt"):
        shutil.copy(data / name, data / name.replace("ltr", "phn"))
    for option in ("task.labels=phn", "task.pieces=0"):
        found = alphabet(train(data, model, tmp_path / option[5:11], option))
        assert (found["symbols"][4:], found["tokenizer"]) == (list("abcde|"), None)
    run = train(data, model, tmp_path / "out", "task.labels=phn", "task.pieces=20", check=False)
    assert run.status == 1 and "dict.phn.txt are other units" in run.output


@pytest.mark.parametrize(
    "options,message",
    [
        (["task.pieces=own"], "the model has no word pieces"),
        (["task.pieces=many"], "must be own"),
        (["task.pieces=12", "criterion.post_process=none"], "set task.pieces=0"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(corpus, pretrained, tmp_path, options, message):
    run = train(corpus, pretrained["base"], tmp_path, *options, check=False)
    assert run.status == 1 and message in run.output


@pytest.mark.slow
def test_self_training_labels_in_the_folders_letters(given, pretrained, tmp_path):  # noqa: F811
    data = recased(shutil.copytree(given.data, tmp_path / "data"), str.upper)
    torch.manual_seed(0)
    pieces, model = published(["abc bad cede dace ebb"], size=10)[1], tmp_path / "model.pt"
    CtcModel(load_checkpoint(pretrained["base"]), pieces, False, None).save(model)
    words = test_self_training.words_for(given, model, tmp_path / "out")
    words = [data if word == given.data else word for word in words]
    run = execute([BIN / "w2v", *words, "optimization.max_update=250"], tmp_path / "out")
    assert alphabet(run) == alphabet(run, f"teacher/{BEST}")
    assert run.state()["cfg"]["task"]["pieces"] == "own"
    assert column(run, "cer", "valid")[-1] < 80
    assert "language model: tuned on" in run.output
    lines = (run.save_dir / "model_labelled/model_labelled.ltr").read_text().splitlines()
    assert len(lines) >= 3 and all(re.fullmatch(r"([A-E|] )+\|", line) for line in lines)
