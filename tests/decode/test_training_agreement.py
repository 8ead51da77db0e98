"""`w2v evaluate` gives the rates that real training logged for the same checkpoint."""

import pytest
import soundfile
import torch

from tests.decode.models import noise
from tests.decode.ngrams import write_arpa
from tests.decode.test_evaluate import figures
from tests.support import train, write_corpus, write_pretrained

WORDS = dict.fromkeys(["a", "b", "cd", "e", "ea", "dab"], -1)


@pytest.fixture
def data(tmp_path):
    """Validation also has a clip without a frame, an impossible one and an unknown letter."""
    folder = write_corpus(tmp_path / "data", valid=20)
    for name, seconds, labels in (("x", 0.01, "a |"), ("y", 0.1, "a a a a a |"), ("z", 1, "z a |")):
        soundfile.write(folder / f"{name}.wav", noise(seconds), 16000)
        with (folder / "valid.tsv").open("a") as manifest, (folder / "valid.ltr").open("a") as text:
            print(f"{name}.wav\t{round(16000 * seconds)}", file=manifest)
            print(labels, file=text)
    return folder


def trained(data, kind, *overrides):
    """A few small updates, so that the model still writes many letters, most of them wrong."""
    model = write_pretrained(data.parent / "model.pt", kind)
    run = train(data, model, data.parent / "run", "optimization.lr=[0.0001]", *overrides)
    return run.save_dir / "checkpoint_last.pt", run.logged("valid")[-1]


def assert_agrees(out, logged):
    assert figures(out, "WER")[0] == pytest.approx(logged["wer"], abs=0.011)
    assert figures(out, "CER")[0] == pytest.approx(logged["cer"], abs=0.011)
    assert figures(out, "CER")[1] > 0, "an all-blank model would agree under any decoding"


def test_greedy_scores_agree(w2v, data):
    checkpoint, logged = trained(data, "base")
    assert_agrees(w2v("evaluate", checkpoint, data)[1], logged)


@pytest.mark.slow
def test_language_model_scores_agree(w2v, data):
    lm = write_arpa(data / "lm.arpa", WORDS)
    settings = {"kenlm_model": lm, "lm_weight": 0.5, "word_score": -1.0, "open_vocabulary": False}
    checkpoint, logged = trained(
        data, "large", *(f"criterion.wer_{name}={value}" for name, value in settings.items())
    )
    search = "--lm", lm, "--no-open-vocabulary", "--lm-weight", 0.5, "--word-score", -1
    out = w2v("evaluate", checkpoint, data, *search)[1]
    assert_agrees(out, logged)
    assert f"Without the language model: WER {logged['raw_wer']:.2f}%" in out


def test_validation_uses_the_open_search_and_its_weights_by_default(w2v, data):
    lm = write_arpa(data / "lm.arpa", WORDS)
    checkpoint, logged = trained(data, "base", f"criterion.wer_kenlm_model={lm}")
    assert_agrees(w2v("evaluate", checkpoint, data, "--lm", lm, "--open-vocabulary")[1], logged)
    assert logged["wer"] != logged["raw_wer"]


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False])
def test_a_best_score_of_the_closed_search_is_not_compared_with_the_open_one(
    tmp_path, lm, recorded
):
    """A checkpoint of format 1 does not record how it was scored."""
    data = write_corpus(tmp_path / "data")  # with no clip that such a run left unscored
    model, folder = write_pretrained(data.parent / "model.pt", "base"), data.parent / "run"
    options = f"criterion.wer_kenlm_model={write_arpa(lm, WORDS)}", "criterion.wer_lm_weight=2"
    options += ("criterion.wer_word_score=-1",)
    closed = (*options, "criterion.wer_open_vocabulary=false")

    def restarts(updates, *overrides):
        for path in () if recorded else folder.glob("*.pt"):
            state = torch.load(path, weights_only=True)
            state["w2v_plugin"]["format"] = 1
            state["extra_state"].pop("best_metric", None)
            torch.save(state, path)
        run = train(data, model, folder, f"optimization.max_update={updates}", *overrides)
        return "starts anew" in run.output

    assert [restarts(2, *closed), restarts(3, *closed), restarts(4, *options)] == [0, 0, 1]
