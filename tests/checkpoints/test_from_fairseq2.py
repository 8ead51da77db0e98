"""Meta's own Omnilingual files, against the same weights in transformers."""

from types import SimpleNamespace

import pytest
import torch

from tests.checkpoints.builders import CLIP, assert_close
from tests.checkpoints.published import (
    LETTERS,
    omnilingual_weights,
    sentencepiece_model,
    write_omnilingual,
)
from tests.encoders.models import Theirs
from tests.support import train
from w2v_plugin.checkpoints.load import load_checkpoint, load_model, model_files, read_architecture
from w2v_plugin.errors import InputError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    weights = omnilingual_weights(folder)
    return SimpleNamespace(weights=weights, logits=Theirs(folder).logits(CLIP[0]))


@pytest.fixture
def path(model, tmp_path):
    return write_omnilingual(tmp_path / "meta", model.weights)


@pytest.mark.parametrize("form", ["file", "folder", "bare"])
def test_its_logits_and_alphabet(model, path, form):
    if form == "bare":  # as a run of fairseq2 saves it
        torch.save({f"module.{name}": x for name, x in model.weights.items()}, path)
    source = path.parent if form == "folder" else path
    ours = load_model(source)
    assert_close(ours(CLIP)[0][0], model.logits)
    assert ours.vocabulary.blank == 0 and ours.vocabulary.text([5, 4, 6, 1, 7]) == "a bc"
    assert read_architecture(source) == load_checkpoint(source).architecture
    assert set(model_files(source)) == set(path.parent.iterdir())


def test_a_pretrained_files_projection_is_no_output_layer(model, path):
    encoder = {k: x for k, x in load_checkpoint(path).weights.items() if not k.startswith("proj.")}
    extra = {"quantizer.num_updates": torch.tensor(7), "final_target_proj.bias": torch.zeros(3)}
    torch.save({"model": model.weights | extra}, path)
    torch.testing.assert_close(load_checkpoint(path).weights, encoder)
    with pytest.raises(InputError, match="only pre-trained"):
        load_model(path)


@pytest.mark.parametrize(
    ("outputs", "name"),
    [(9812, "omniASR_tokenizer.model"), (10288, "omniASR_tokenizer_written_v2.model")],
)
def test_the_tokenizer_that_it_needs_is_named_and_then_chosen(model, path, outputs, name):
    head = {"final_proj.weight": torch.zeros(outputs, 32), "final_proj.bias": torch.zeros(outputs)}
    torch.save({"model": model.weights | head}, path)
    with pytest.raises(InputError, match=f"{outputs:,} outputs, but .* has 10 pieces.*/{name} in"):
        load_checkpoint(path)
    path.with_name("omniASR_tokenizer.model").unlink()
    with pytest.raises(InputError, match=f"no tokenizer is beside it.*/{name} in"):
        load_checkpoint(path)
    for file, first in (name, 0x4E00), ("other.model", 0x4E01):
        pieces = *LETTERS, *map(chr, range(first, first + outputs - len(LETTERS)))
        path.with_name(file).write_bytes(sentencepiece_model(pieces))
    assert load_checkpoint(path).vocabulary.symbols[len(LETTERS)] == "\u4e00"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (sentencepiece_model((*LETTERS[:-1], "x")), "could be .*other.model"),
        (b"version https://git-lfs", "other.model: this is no SentencePiece model"),
        (b"", "other.model: this is no SentencePiece model"),
    ],
    ids=["rival", "pointer", "empty"],
)
def test_a_doubtful_tokenizer_is_refused(path, content, message):
    path.with_name("other.model").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("llama_decoder.layer_norm.weight", torch.ones(3), "LLM model"),
        ("encoder.layer_norm.weight", None, "without Omnilingual's encoder.layer_norm"),
        ("encoder_frontend.layer_norm.weight", torch.ones(32), "extra weights"),
        ("encoder_frontend.pos_encoder.conv.weight_g", torch.ones(32, 1, 1), "weight_g"),
    ],
)
def test_other_networks_are_refused(model, path, name, value, message):
    torch.save({k: x for k, x in (model.weights | {name: value}).items() if x is not None}, path)
    with pytest.raises(InputError, match=message):
        load_checkpoint(path)


@pytest.mark.slow
def test_its_recipe_trains_it(corpus, path, tmp_path):
    run = train(
        corpus, path, tmp_path / "run", "optimization.update_freq=[1]", recipe="omnilingual"
    )
    start, end = (load_checkpoint(x) for x in (path, run.save_dir / "checkpoint_last.pt"))
    name = "w2v_model.encoder.pos_conv.0.weight"
    assert end.normalize and 0 < (end.weights[name] - start.weights[name]).abs().max() < 1e-4
