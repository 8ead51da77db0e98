"""Two models with the same config files, of which one was converted from fairseq."""

import json
import logging
import shutil

import pytest
import torch

from tests.checkpoints.builders import edit_json, write_transformers
from tests.plugin.helpers import NO_RANDOMNESS
from tests.support import LETTERS, train
from w2v_plugin import InputError, Recognizer, load_model
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.cli.main import main

TOKENS = ("<s>", "<pad>", "</s>", "<unk>", *LETTERS)


def write(folder, blank, **settings):
    model = write_transformers(folder, tokens=TOKENS, pad_token_id=1, bos_token_id=0, **settings)
    with torch.no_grad():
        model.lm_head.bias[blank] += 12
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("blank", [0, 1])
def test_the_output_decides_and_the_log_says_so(tmp_path, caplog, blank):
    caplog.set_level(logging.INFO)
    folder = write(tmp_path / "model", blank)
    before = torch.get_rng_state()
    assert load_checkpoint(folder).vocabulary.blank == blank
    assert torch.equal(torch.get_rng_state(), before)
    assert f"the blank is output {blank}, {TOKENS[blank]}" in caplog.text
    assert main(["export", str(folder), str(tmp_path / "out"), "--to", "transformers"]) == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["pad_token_id"] == blank
    assert load_checkpoint(tmp_path / "out").vocabulary.blank == blank


def test_the_override_takes_a_token_or_a_number(tmp_path, pretrained):
    folder = write(tmp_path, 0)
    assert load_model(folder, blank="<pad>").vocabulary.blank == 1
    assert Recognizer.load(folder, blank=1).vocabulary.blank == 1
    with pytest.raises(InputError, match="from 0 to 9"):
        load_checkpoint(folder, "10")
    with pytest.raises(InputError, match="records its blank"):
        load_checkpoint(pretrained["base"], 0)


def test_training_starts_from_the_real_blank(corpus, tmp_path):
    folder = write(tmp_path / "model", 0, conv_stride=(20, 4, 4), conv_kernel=(20, 8, 4))
    options = *NO_RANDOMNESS, "optimization.max_update=2", "checkpoint.no_save=true"
    found, forced = (
        train(corpus, folder, tmp_path, *options, *more).logged("valid")[-1]
        for more in ((), ("model.blank=1",))
    )
    assert (found["blanks"], forced["blanks"]) == (100, 0) and found["loss"] < forced["loss"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("converted", [True, False])
def test_the_real_model_with_fairseqs_order_of_tokens(tmp_path, converted):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    for name in ("config.json", "vocab.json", "preprocessor_config.json", "model.safetensors"):
        shutil.copy(hf_hub_download("facebook/wav2vec2-base-960h", name), tmp_path)
    edit_json(tmp_path / "config.json", bos_token_id=0, pad_token_id=1)
    edit_json(tmp_path / "vocab.json", **{"<s>": 0, "<pad>": 1})
    if not converted:
        weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
        for name in ("lm_head.weight", "lm_head.bias"):
            weights[name][[0, 1]] = weights[name][[1, 0]]
        save_file(weights, tmp_path / "model.safetensors")
    assert load_checkpoint(tmp_path).vocabulary.blank == (0 if converted else 1)
