"""`--new-word-score`, from tuning to a kept model's export."""

import re
import shutil

from tests.decode.exports import export
from tests.decode.models import write_audio
from tests.decode.test_evaluate import figures, write_split
from w2v_plugin import Recognizer
from w2v_plugin.checkpoints.kept_lm import KeptLm, lm_files


def keeping(checkpoint, folder, new_word_score):
    """Returns a copy of a run's checkpoint, whose language model has this score."""
    shutil.copytree(checkpoint.parent, folder)
    record, _ = lm_files(folder, "")
    KeptLm.read(record)._replace(new_word_score=new_word_score).write(record)
    return folder / checkpoint.name


def test_tuning_finds_the_score_that_wrote_the_references(w2v, oracle, lm, tmp_path):
    clips = [write_audio(tmp_path / f"{n}.wav", 2, n) for n in range(4)]
    ideal = Recognizer.load(oracle.folder, lm=lm, new_word_score=-4)
    data = write_split(clips, [x.text for x in ideal.transcribe(clips)])
    command = "evaluate", oracle.folder, data, "--lm", lm
    out = w2v(*command, "--tune", "valid")[1]
    chosen = re.search("Tuned on valid: (.*)", out)[1].split()
    assert chosen[4] == "--new-word-score" and float(chosen[5]) < 0
    assert figures(out, "WER")[0] == figures(w2v(*command, *chosen)[1], "WER")[0] == 0
    assert figures(w2v(*command, *chosen[:4])[1], "WER")[0] > 0


def test_the_kept_score_is_used_unless_another_is_given(w2v, kept_checkpoint, tmp_path):
    model, audio = keeping(kept_checkpoint, tmp_path / "run", 9), write_audio(tmp_path / "a.wav", 2)

    def text(model, *flags):
        return w2v("transcribe", model, audio, *flags)[1].split("\t")[1].strip()

    without, kept = text(kept_checkpoint), text(kept_checkpoint, "--new-word-score", 9)
    assert without != kept
    for each in (model, export(model, tmp_path / "export", to="transformers")):
        assert text(each) == Recognizer.load(each).transcribe(audio).text == kept
        assert text(each, "--new-word-score", 0) == without
    assert Recognizer.load(model, new_word_score=0).transcribe(audio).text == without
    assert text(model, "--no-open-vocabulary") == text(kept_checkpoint, "--no-open-vocabulary")


def test_tuning_prints_a_zero_that_replaces_the_kept_score(w2v, kept_checkpoint, tmp_path):
    clips = [write_audio(tmp_path / f"{n}.wav", 2, n) for n in range(2)]
    data = write_split(clips, [x.text for x in Recognizer.load(kept_checkpoint).transcribe(clips)])
    command = "evaluate", keeping(kept_checkpoint, tmp_path / "run", 9), data
    out = w2v(*command, "--new-word-score", 0, "--tune", "valid")[1]
    chosen = re.search("Tuned on valid: (.*)", out)[1].split()
    assert figures(w2v(*command, *chosen)[1], "WER") == figures(out, "WER")
