"""Every task, criterion and model option changes a run that succeeds, or is refused."""

import functools
import re
import shutil
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from fairseq.dataclass.configs import FairseqConfig
from omegaconf import OmegaConf

from tests.encoders import models
from tests.plugin.helpers import ALL_RANDOMNESS, column
from tests.support import ROOT, train, write_split
from w2v_plugin import InputError
from w2v_plugin.plugin import options

START = *ALL_RANDOMNESS, "optimization.max_update=2", "checkpoint.no_save=true"
NOISE, WITH_LM = "task.noise_dir={files}/noise", "criterion.wer_kenlm_model={files}/lm.arpa"
CLOSED = WITH_LM, "criterion.wer_open_vocabulary=false"
BERT, MMS = "model.w2v_path={files}/w2v_bert", "model.w2v_path={files}/mms"
# For each option, a value that must change the losses, the scores or the plan, and then the
# settings that both runs have.
EFFECTS = {
    "task.data": ["{files}/other"],
    "task.labels": ["back", "task.data={files}/other"],
    "task.label_dir": ["{files}/labels"],
    "task.pieces": [12],
    "task.normalize": [True, "task.skip_checks=normalize"],
    "task.max_sample_size": [16000],
    "task.min_sample_size": [16000],
    "task.max_keep_size": [16000],
    "task.max_shapes": [1],
    "task.feature_cache_gb": [0],
    "task.speed_factors": ["[0.9,1.1]"],
    "task.gain_db": [30],
    "task.noise_dir": ["{files}/noise"],
    "task.noise_prob": [1, NOISE],
    "task.noise_snr_db": [-10, NOISE],
    "criterion.sentence_avg": [False],
    "criterion.post_process": ["none"],
    "criterion.wer_kenlm_model": ["{files}/lm.arpa"],
    "criterion.wer_lexicon": ["{files}/lexicon.txt", *CLOSED],
    "criterion.wer_open_vocabulary": [False, WITH_LM],
    "criterion.wer_lm_weight": [50, *CLOSED],
    "criterion.wer_word_score": [50, *CLOSED],
    "model.w2v_path": ["{files}/mms"],
    "model.blank": ["'<unk>'", "model.w2v_path={files}/xls_r"],
    "model.no_pretrained_weights": [True],
    "model.apply_mask": [False],
    "model.freeze_finetune_updates": [1],
    "model.mask_prob": [0.3],
    "model.mask_length": [3],
    "model.mask_channel_prob": [0.7],
    "model.mask_channel_length": [2],
    "model.mask_channel_before": [True],
    "model.feature_grad_mult": [1],
    "model.keep_layers": [1],
    "model.bias_lr_scale": [100],
    "model.lowest_lr_scale": [0.01],
    "model.freeze_layers": [1],
    "model.new_weights_lr": [0.1],
    "model.language": ["tur", MMS],
    "model.adapters_only": [False, MMS],
    "model.new_adapters": [True, "model.w2v_path={files}/xls_r"],
    "model.conv_dropout": [0.5, BERT],
    "model.add_adapter": [True, BERT],
    **{
        f"model.{name}": [0.5]
        for name in ("dropout_input", "dropout", "attention_dropout", "activation_dropout")
    },
    **{f"model.{name}": [0.9] for name in ("final_dropout", "layerdrop", "mask_dropout")},
}
# Options that decide whether a run goes on: a value that stops it, its message, one that does
# not, and the settings that both runs have.
GATES = {
    "task.sample_rate": [8000, "takes 16000 Hz audio", 16000],
    "task.skip_checks": ["same_data", "was trained with False", "normalize", "task.normalize=true"],
    "task.round": [2, "task.round=2 must be 1", 1],
    "task.max_left_out": [0, "task.max_left_out", 1, "task.data={files}/unalignable"],
    "task.max_bad_clips": [0, "task.max_bad_clips", 1, "task.data={files}/lacking"],
}
LM = (
    "\\data\\\nngram 1=5\nngram 2=1\n\n\\1-grams:\n-9\t<unk>\n-9\t<s>\t0\n-0.3\t</s>\n-0.3\tab\t0\n"
    "-2\tc\t0\n\n\\2-grams:\n-0.1\t<s> ab\n\n\\end\\\n"
)


@pytest.fixture(scope="module")
def files(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("other", "labels", "unalignable", "lacking"):
        shutil.copytree(corpus, folder / name)
        for split in ("train", "valid"):
            rows = (corpus / f"{split}.tsv").read_text().partition("\n")[2]
            (folder / name / f"{split}.tsv").write_text(f"{folder / name}\n{rows}")
    write_split(folder / "other", "train", ["ab|", "cde|", "ea|d|"], seed=5)
    for name in ("train.ltr", "valid.ltr", "dict.ltr.txt"):
        swap = str.maketrans("ab", "ba") if "dict" not in name else {}
        (folder / "labels" / name).write_text((corpus / name).read_text().translate(swap))
        text = (folder / "other" / name).read_text().translate(swap)
        (folder / "other" / name.replace("ltr", "back")).write_text(text)
    labels = folder / "unalignable/train.ltr"
    labels.write_text("a b " * 60 + labels.read_text())
    (folder / "lacking/valid0.wav").unlink()
    (folder / "noise").mkdir()
    soundfile.write(
        folder / "noise/hiss.wav", np.random.default_rng(0).normal(0, 0.1, 32000), 16000
    )
    (folder / "lm.arpa").write_text(LM)
    (folder / "lexicon.txt").write_text("c\tc |\n")
    for kind in ("mms", "xls_r", "w2v_bert"):
        models.write(folder / kind, kind)
    return folder


@pytest.fixture(scope="module")
def effect(corpus, pretrained, files, tmp_path_factory):
    """Returns a run's numbers and plan. It must succeed, unless it is `stopped_with` a message."""

    @functools.cache
    def of(*overrides, prelude=None, stopped_with=None):
        overrides = [word.format(files=files) for word in overrides]
        arguments = corpus, pretrained["base"], tmp_path_factory.mktemp("run"), *START, *overrides
        run = train(*arguments, check=not stopped_with, prelude=prelude)
        if stopped_with:
            assert run.status == 1 and stopped_with in run.output.rpartition("error: ")[2]
        numbers = [column(run, key) for key in ("loss", "gnorm")], run.logged("valid")
        return numbers, re.findall(r"(?:plan|recomputed): .*", run.output)

    return of


def test_the_same_options_give_the_same_run(effect):
    assert effect() == effect("common.seed=1") != effect("common.seed=2")


@pytest.mark.slow
@pytest.mark.parametrize("key", EFFECTS)
def test_an_option_changes_a_run_that_succeeds(effect, key):
    value, *others = EFFECTS[key]
    assert effect(*others, f"{key}={value}") != effect(*others)


@pytest.mark.slow
@pytest.mark.parametrize("key", GATES)
def test_an_option_decides_whether_a_run_goes_on(effect, key):
    stopping, message, passing, *others = GATES[key]
    effect(*others, f"{key}={stopping}", stopped_with=message)
    (losses, _), _ = effect(*others, f"{key}={passing}")[0]
    assert len(losses) == 2


@pytest.mark.parametrize("group", options.REFUSED)
def test_an_option_that_cannot_be_honoured_is_refused_with_its_reason(group):
    ours = getattr(options, f"{group.title()}Config", None)
    schema = ours or FairseqConfig.__dataclass_fields__[group].default
    defaults = OmegaConf.structured(schema)
    usual = {name: defaults[name] for name in options.REFUSED[group]}
    options.refuse_unsupported(group, SimpleNamespace(**usual), schema)
    for name, reason in options.REFUSED[group].items():
        with pytest.raises(InputError, match=f"{group}.{name}=other .* {re.escape(reason)}"):
            options.refuse_unsupported(group, SimpleNamespace(**usual | {name: "other"}), schema)


def announce_recomputing():
    from w2v_plugin.backends.kernels import Kernels

    recompute = Kernels.recompute
    Kernels.recompute = lambda *x: print("recomputed: a layer", flush=True) or recompute(*x)


def test_checkpointing_recomputes_and_moves_no_number(effect):
    for wanted in (False, True):
        numbers, lines = effect(
            f"model.checkpoint_activations={wanted}", prelude=announce_recomputing
        )
        assert ("recomputed: a layer" in lines) == wanted and numbers == effect()[0]


def test_no_option_is_left_over():
    manual = (ROOT / "docs/training.md").read_text()
    always_done = manual.partition("These need no setting")[2].partition("\n\n")[0]
    # test_learning.py counts the graphs of `model.compile`.
    tried = {*EFFECTS, *GATES, "model.checkpoint_activations", "model.compile"}
    tried |= {"task.mix_weights", "task.mix_temperature"}  # test_mixing.py has several splits
    tried.add("criterion.build_lm")  # test_planned.py has a language of words
    for group in ("task", "criterion", "model"):
        for field in fields(getattr(options, f"{group.title()}Config")):
            key = f"{group}.{field.name}"
            copies_another = str(field.default).startswith("${")
            refused = field.name in {"_name", *options.REFUSED[group]}
            assert key in tried or refused or copies_another or f"`{key}`" in always_done, key
