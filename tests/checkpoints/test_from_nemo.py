""".nemo files, against the same weights in transformers."""

import os
from types import SimpleNamespace

import pytest
import soundfile
import torch

from tests.checkpoints.builders import assert_close
from tests.checkpoints.published import (
    MODULES,
    nemo_config,
    nemo_weights,
    sentencepiece_model,
    write_nemo,
)
from tests.checkpoints.test_bad_files import Marker
from tests.encoders.models import Theirs
from tests.support import train
from w2v_plugin.checkpoints.load import load_checkpoint, load_model, model_files, read_architecture
from w2v_plugin.errors import InputError

CLIP = 0.1 * torch.randn(20000, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    return SimpleNamespace(weights=nemo_weights(folder), theirs=Theirs(folder), folder=folder)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_file_or_its_folder_gives_the_logits_and_the_pieces(model, tmp_path, mode):
    path = write_nemo(tmp_path / "a.nemo", model.weights, mode=mode)
    for source in path, tmp_path:
        ours = load_model(source)
        assert_close(ours(CLIP[None])[0][0], model.theirs.logits(CLIP))
        assert read_architecture(source) == read_architecture(model.folder)
        assert model_files(source) == [path] == [*tmp_path.iterdir()]
    tokenizer = model.theirs.processor.tokenizer
    assert ours.vocabulary.blank == tokenizer.pad_token_id
    assert ours.vocabulary.encode("ade cbc") == tokenizer.encode("ade cbc")


def test_a_hybrid_without_biases_or_scaling_gives_its_ctc_head(tmp_path):
    unusual = dict.fromkeys(["scale_input", "attention_bias", "convolution_bias"], False)
    weights, config = nemo_weights(tmp_path, **unusual), nemo_config()
    weights = {name.replace("decoder.", "ctc_decoder."): x for name, x in weights.items()}
    weights |= dict.fromkeys(["decoder.prediction.embed.weight", "joint.enc.bias"], torch.ones(3))
    config["encoder"] |= {"use_bias": False, "xscaling": False}
    config |= {"aux_ctc": {"decoder": config["decoder"]}}
    config |= {"decoder": {"_target_": MODULES + "RNNTDecoder"}}
    ours = load_model(write_nemo(tmp_path / "a.nemo", weights, config))
    assert_close(ours(CLIP[None])[0][0], Theirs(tmp_path).logits(CLIP))
    del config["aux_ctc"]
    with pytest.raises(InputError, match="decoder is RNNTDecoder, and it has no CTC head"):
        load_checkpoint(write_nemo(tmp_path / "a.nemo", weights, config))


def test_it_transcribes_and_exports(model, tmp_path, w2v):
    path = write_nemo(tmp_path / "a.nemo", model.weights)
    soundfile.write(tmp_path / "a.wav", CLIP, 16000, "FLOAT")
    status, output, _ = w2v("transcribe", path, tmp_path / "a.wav")
    assert status == 0 and model.theirs.text(CLIP) and model.theirs.text(CLIP) in output
    assert w2v("export", path, tmp_path / "out", "--to", "transformers")[0] == 0
    exported = Theirs(tmp_path / "out")
    assert_close(exported.logits(CLIP), model.theirs.logits(CLIP))
    assert exported.text(CLIP) == model.theirs.text(CLIP)


@pytest.mark.slow
def test_it_trains_as_the_same_model_from_transformers_does(model, corpus, tmp_path):
    sources = write_nemo(tmp_path / "a.nemo", model.weights), model.folder
    runs = [train(corpus, source, tmp_path / str(n)) for n, source in enumerate(sources)]
    ours, theirs = (load_checkpoint(run.save_dir / "checkpoint_last.pt") for run in runs)
    assert ours.vocabulary.symbols == theirs.vocabulary.symbols
    torch.testing.assert_close(ours.weights, theirs.weights)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("encoder._target_", "SqueezeformerEncoder"),
        ("encoder.subsampling", "striding"),
        ("encoder.subsampling_factor", 4),
        ("encoder.causal_downsampling", True),
        ("encoder.self_attention_model", "rel_pos_local_attn"),
        ("encoder.att_context_size", [70, 13]),
        ("encoder.att_context_style", "chunked_limited"),
        ("encoder.conv_context_size", "causal"),
        ("encoder.conv_context_size", [6, 2]),
        ("encoder.conv_norm_type", "layer_norm"),
        ("encoder.reduction", "pooling"),
        ("encoder.feat_out", 16),
        ("encoder.a_newer_setting", 1),
        ("preprocessor.normalize", "NA"),
        ("preprocessor.normalize", None),
        ("preprocessor.preemph", None),
        ("preprocessor.window_size", 0.02),
        ("preprocessor.sample_rate", 8000),
        ("preprocessor.highfreq", 4000),
        ("decoder.add_blank", False),
        ("tokenizer.type", "agg"),
        ("tokenizer.type", None),
    ],
)
def test_a_setting_that_we_would_run_wrongly_is_refused_by_name(tmp_path, key, value):
    config, (section, name) = nemo_config(), key.split(".")
    config[section][name] = value
    for read in read_architecture, load_checkpoint:
        with pytest.raises(InputError) as refusal:
            read(write_nemo(tmp_path / "a.nemo", {}, config))
        assert f"a.nemo: a model with {key}={value!r} is not supported" in str(refusal.value)


def test_an_absent_setting_has_nemos_default(tmp_path):
    config = nemo_config()
    del config["preprocessor"]["window_size"]
    with pytest.raises(InputError, match=r"window_size=0\.02 "):
        read_architecture(write_nemo(tmp_path / "a.nemo", {}, config))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model_config.yaml", None, "holds no model_config.yaml"),
        ("model_config.yaml", b"a: [", "not plain YAML"),
        ("model_weights.ckpt", None, "holds no model_weights.ckpt"),
        ("0a1b_tokenizer.model", b"text", "no SentencePiece model"),
        ("0a1b_tokenizer.model", sentencepiece_model(["<unk>", "a"]), "2 pieces and a blank"),
    ],
    ids=range(5),
)
def test_a_bad_member_is_named(model, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(write_nemo(tmp_path / "a.nemo", model.weights, members={name: content}))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_file_cut_anywhere_is_refused(model, tmp_path, mode):
    path = write_nemo(tmp_path / "a.nemo", model.weights, mode=mode)
    content = path.read_bytes()
    for size in 0, 5, 600, 2000, len(content) // 2, len(content) - 12000:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"a\.nemo: .*Fetch it again"):
            load_checkpoint(path)


def test_a_member_over_the_limit_is_not_read(model, tmp_path, monkeypatch):
    monkeypatch.setattr("w2v_plugin.checkpoints.from_nemo._LARGEST_OTHER", 100)
    with pytest.raises(InputError, match=r"model_config\.yaml is over the limit of 100 bytes"):
        load_checkpoint(write_nemo(tmp_path / "a.nemo", model.weights))


def test_nothing_in_the_file_is_run(tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "a.nemo"
    with pytest.raises(InputError, match=r"a\.nemo: loading it would call .*mkdir"):
        load_checkpoint(write_nemo(path, {"weight": Marker(marker, os.mkdir)}))
    action = f"a: !!python/object/apply:os.mkdir ['{marker}']".encode()
    with pytest.raises(InputError, match="not plain YAML"):
        load_checkpoint(write_nemo(path, {}, members={"model_config.yaml": action}))
    assert not marker.exists()


def test_a_folder_means_its_transformers_model_or_its_only_file(tmp_path):
    nemo_weights(tmp_path)
    for name in "a.nemo", "b.nemo":
        (tmp_path / name).touch()
    assert read_architecture(tmp_path).family == "parakeet"
    (tmp_path / "config.json").unlink()
    with pytest.raises(InputError, match=r"several models \(a.nemo, b.nemo\)"):
        read_architecture(tmp_path)
