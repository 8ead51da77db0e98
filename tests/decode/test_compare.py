"""`w2v evaluate --compare`, and its paired test."""
# ruff: noqa: F811

import re
import shutil
import weakref
from itertools import product

import jiwer
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.models import Oracle, write_audio
from tests.decode.test_alphabets import relabelled
from tests.decode.test_evaluate import (
    clips,  # noqa: F401
    figures,
    table_of,
    write_split,
)
from tests.decode.test_held_out import write_checkpoint
from w2v_plugin.checkpoints.kept_lm import KeptLm, lm_files
from w2v_plugin.decode.acoustic import AcousticModel
from w2v_plugin.decode.comparison import RateDifference, describe_winner, sign_flip_p_value


@pytest.fixture(scope="module")
def rival(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("rival"), "layer")


def compared(out, name):
    """Both rates, the difference, the two ends of its interval, and the p-value."""
    line = re.search(f"^  {name} .*", out, re.M)[0]
    return [float(x) for x in re.findall(r"[-+]?[\d.]+", line)]


def enumerated_p(differences):
    sums = np.array(list(product((1, -1), repeat=len(differences)))) @ differences
    return np.mean(abs(sums) >= abs(sum(differences)))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(-40, 40), min_size=1, max_size=10))
def test_the_p_value_is_that_of_trying_every_sign(differences):
    assert sign_flip_p_value(differences) == pytest.approx(enumerated_p(differences), abs=1e-9)


def test_the_p_value_of_many_clips_is_scipys():
    stats = pytest.importorskip("scipy.stats")
    expected = stats.binomtest(25_200, 50_000).pvalue
    assert sign_flip_p_value([3] * 25_200 + [-3] * 24_800 + [0] * 99) == pytest.approx(expected)
    differences = np.random.default_rng(0).integers(-9, 10, 300)
    sampled = stats.permutation_test(
        [differences], np.sum, permutation_type="samples", random_state=0
    ).pvalue
    assert 0.02 < sampled < 0.9
    assert sign_flip_p_value(differences.tolist()) == pytest.approx(sampled, abs=0.02)


def test_the_verdict_needs_both_the_test_and_the_interval():
    gain, loss = (
        RateDifference("WER", 5, 9, -6, -2, 0.01),
        RateDifference("CER", 3, 2, 0.5, 2, 0.01),
    )
    both = "a is clearly better by WER. b is clearly better by CER."
    assert describe_winner([gain, loss], "a", "b") == both
    for unclear in loss._replace(p_value=0.06), loss._replace(low=-0.1):
        verdict = describe_winner([gain, unclear], "a", "b")
        assert verdict == "a is clearly better by WER. The difference in CER could be chance."


def test_both_rates_are_jiwers_and_the_better_model_is_named(w2v, oracle, rival, tmp_path):
    audio = [write_audio(tmp_path / f"{n}.wav", 0.8, n) for n in range(8)]
    ours, theirs = ([model.text(clip) for clip in audio] for model in (oracle, rival))
    texts = [*ours[:7], "A B C"]
    data, table = write_split(audio, texts), tmp_path / "out.tsv"
    out = w2v("evaluate", oracle.folder, data, "--compare", rival.folder, "--hypotheses", table)[1]
    swapped = w2v("evaluate", rival.folder, data, "--compare", oracle.folder)[1]
    for name, process in (("WER", jiwer.process_words), ("CER", jiwer.process_characters)):
        results = [list(map(process, texts, heard)) for heard in (ours, theirs)]
        errors = np.array(
            [[x.substitutions + x.deletions + x.insertions for x in y] for y in results]
        )
        rates = 100 * errors.sum(1) / figures(out, name)[-1]
        *found, low, high, p = compared(out, name)
        assert found == pytest.approx([*rates, rates[0] - rates[1]], abs=0.006)
        assert low < found[2] < high and p == round(enumerated_p(errors[0] - errors[1]), 4)
        assert compared(swapped, name) == [found[1], found[0], -found[2], -high, -low, p]
    verdict = f"\n{oracle.folder} is clearly better by WER and CER.\n"
    assert verdict in out and verdict in swapped
    assert [row["other_hypothesis"] for row in table_of(table)] == theirs


def test_case_and_unicode_form_make_no_difference(w2v, oracle, clips, tmp_path):
    """One network writes a whole É, and its twin an e and an accent."""
    relabelled(oracle, whole := tmp_path / "whole", ["|", "É", "B", "C"])
    relabelled(oracle, apart := tmp_path / "apart", ["|", "e\u0301", "b", "c"])
    data = write_split(clips, [oracle.text(x).lower().replace("a", "é") + " éé" for x in clips])
    alone = [figures(w2v("evaluate", model, data)[1], "CER")[0] for model in (whole, apart)]
    assert alone[0] != alone[1]
    for rate, (model, other) in zip(alone, ((whole, apart), (apart, whole)), strict=True):
        out = w2v("evaluate", model, data, "--compare", other)[1]
        assert compared(out, "CER") == [rate, rate, 0, 0, 0, 1] and "Neither model" in out


@pytest.fixture
def kept(oracle, lm, tmp_path):
    """A checkpoint whose run has kept a language model."""
    record, arpa = lm_files(tmp_path, "")
    KeptLm("one", 0, True, 3.0, 0.0, "valid").write(record)
    shutil.copy(lm, arpa)
    return write_checkpoint(oracle, tmp_path / "kept.pt", run="one")


def test_each_model_has_its_own_kept_language_model(w2v, oracle, clips, kept):
    data = write_split(clips[2:], [oracle.text(clip) for clip in clips[2:]])
    arpa = data / "checkpoint_lm.arpa"
    searched = figures(w2v("evaluate", kept, data)[1], "WER")[0]
    command = "evaluate", oracle.folder, data, "--compare", kept
    out = w2v(*command)[1]
    assert compared(out, "WER")[:2] == [0, searched] and searched > 0
    assert f"model: {oracle.folder}, with no language model\n" in out
    assert f"other: {kept}, with language model {arpa}\n" in out
    assert f"{kept}: The language model's weights were tuned on valid" in out
    assert f"{oracle.folder} is used without one" in w2v(*command, "--tune", "valid")[2]
    assert "is read by this command" in w2v(*command, "--report", arpa, "--overwrite")[2]


@pytest.mark.slow
def test_the_searchs_options_apply_to_both(w2v, oracle, clips, kept):
    data = write_split(clips, [oracle.text(clip) for clip in clips])
    command = "evaluate", oracle.folder, data, "--compare", kept
    assert compared(w2v(*command, "--no-lm")[1], "WER")[:2] == [0, 0]
    out = w2v(*command, "--lm", data / "lm.arpa", "--beam", 2, "--tune", "valid")[1]
    assert re.findall("^(.*): Tuned on valid", out, re.M) == [str(oracle.folder), str(kept)]
    assert out.count(f"with language model {data}/lm.arpa") == 2


def test_only_one_network_is_in_memory(w2v, oracle, rival, clips, monkeypatch):
    networks, alive, build = [], [], AcousticModel.__init__

    def counting(self, *arguments):
        alive.append(sum(network() is not None for network in networks))
        build(self, *arguments)
        networks.append(weakref.ref(self.replicas.network))

    monkeypatch.setattr(AcousticModel, "__init__", counting)
    assert (
        w2v("evaluate", oracle.folder, write_split(clips, "ABCA"), "--compare", rival.folder)[0]
        == 0
    )
    assert alive == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--compare lost.pt", "--compare lost.pt: .*no such file"),
        (
            "--compare model.pt --compare-blank 0",
            "model.pt records its blank.* --compare-blank out",
        ),
        ("--compare model.pt --compare-language ces", "no adapters for the language ces"),
        ("--compare phones", "different references: .*words of valid.ltr.*phones of valid.phn"),
        ("--compare model.pt --report model.pt --overwrite", "is read by this command"),
    ],
)
def test_a_fault_of_the_other_model_shows_before_the_wait(
    w2v, oracle, clips, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(write_split(clips, "ABCA"))
    (tmp_path / "valid.phn").write_text("sh\nih\np\nae\n")
    relabelled(oracle, tmp_path / "phones", ["sh", "ih", "p", "ae"])
    write_checkpoint(oracle, tmp_path / "model.pt")
    monkeypatch.delattr(AcousticModel, "emissions")
    status, out, error = w2v("evaluate", oracle.folder, ".", *options.split())
    assert (status, out) == (1, "") and re.search(message, error)


def test_blank_is_for_the_first_model_alone(w2v, oracle, clips, tmp_path):
    other = write_checkpoint(oracle, tmp_path / "model.pt")
    data = write_split(clips, [oracle.text(clip) for clip in clips])
    out = w2v("evaluate", oracle.folder, data, "--blank", "A", "--compare", other)[1]
    ours, theirs, *_ = compared(out, "CER")
    assert ours > theirs == 0 and f"model: {oracle.folder} (blank A), with" in out


def test_a_missing_data_folder_is_not_blamed_on_the_other_model(w2v, oracle, tmp_path):
    status, _, error = w2v("evaluate", oracle.folder, tmp_path / "lost", "--compare", oracle.folder)
    assert status == 1 and "lost" in error and "--compare" not in error
