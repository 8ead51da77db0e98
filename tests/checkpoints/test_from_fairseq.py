import subprocess
import sys
from argparse import Namespace

import pytest
import torch

from tests.checkpoints.builders import (
    ALPHABET,
    LETTERS,
    assert_close,
    edit_state,
    make_old,
    our_output,
    write_dictionary,
    write_finetuned,
    write_pretrained,
)
from w2v_plugin.checkpoints import build_network, from_fairseq
from w2v_plugin.checkpoints.load import load_checkpoint, read_architecture
from w2v_plugin.errors import InputError

KINDS = ["base", "large"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("family", ["wav2vec2", "hubert"])
@pytest.mark.parametrize("kind", KINDS)
def test_pretrained(path, kind, family):
    theirs = write_pretrained(path, kind, family)
    assert_close(our_output(path, hidden=True), theirs)
    checkpoint = load_checkpoint(path)
    assert (checkpoint.vocabulary, checkpoint.normalize) == (None, kind == "large")
    with pytest.raises(InputError, match="Fine-tune it first"):
        build_network(checkpoint)


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder_embed_dim": 12},  # as wide as the extractor: no projection
        {"activation_fn": "relu", "target_glu": True},
        {"activation_fn": "gelu_accurate", "conv_pos": 7},
        {"conv_bias": True, "layer_norm_first": True},
    ],
)
def test_variants(path, settings):
    theirs = write_pretrained(path, **settings)
    assert_close(our_output(path, hidden=True), theirs)


@pytest.mark.parametrize("family", ["wav2vec2", "hubert"])
@pytest.mark.parametrize("kind", KINDS)
def test_finetuned_with_dead_paths(path, kind, family):
    theirs = write_finetuned(path, kind, family)
    assert_close(our_output(path), theirs)
    checkpoint = load_checkpoint(path)
    assert (checkpoint.vocabulary, checkpoint.normalize) == (ALPHABET, kind == "large")


@pytest.mark.parametrize("mode", ["add", "set"])
def test_blank_weight(path, mode):
    theirs = write_finetuned(path, blank_weight=2.5, blank_mode=mode)
    assert_close(our_output(path), theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_old_files(path, kind):
    theirs = write_pretrained(path, kind)
    make_old(path)
    assert_close(our_output(path, hidden=True), theirs)
    theirs = write_finetuned(path, kind)
    make_old(path)
    write_dictionary(path.parent)
    assert_close(our_output(path), theirs)
    checkpoint = load_checkpoint(path)
    assert (checkpoint.vocabulary, checkpoint.normalize) == (ALPHABET, kind == "large")


def test_config_saved_as_omegaconf_objects(path):
    from fairseq.dataclass.configs import OptimizationConfig
    from omegaconf import OmegaConf

    def change(state):
        state["cfg"]["model"]["normalize"] = "${task.normalize}"
        state["cfg"] = OmegaConf.create(state["cfg"])
        state["cfg"].optimization = OmegaConf.structured(OptimizationConfig)

    theirs = write_finetuned(path, "large", "hubert")
    edit_state(path, change)
    assert_close(our_output(path), theirs)
    assert load_checkpoint(path).normalize is True


def test_namespace_inside_a_new_config(path):
    def change(state):
        model = state["cfg"]["model"]
        model["w2v_args"]["model"] = Namespace(**model["w2v_args"]["model"], stale_key=1)

    theirs = write_finetuned(path)
    edit_state(path, change)
    assert_close(our_output(path), theirs)


def test_half_precision_weights_become_fp32(path):
    write_finetuned(path)
    expected = load_checkpoint(path).weights
    edit_state(path, lambda s: s.update(model={k: v.half() for k, v in s["model"].items()}))
    rounded = {name: value.half().float() for name, value in expected.items()}
    torch.testing.assert_close(load_checkpoint(path).weights, rounded, atol=0, rtol=0)


def test_encoder_described_only_by_its_path(path):
    theirs = write_finetuned(path, "large")
    edit_state(path, lambda s: s["cfg"]["model"].update(w2v_args=None, w2v_path="/gone/vox.pt"))
    with pytest.raises(InputError, match=r"beside this one, named vox\.pt"):
        load_checkpoint(path)
    write_pretrained(path.with_name("vox.pt"), "large")
    assert_close(our_output(path), theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_published_sizes_are_known_by_their_weights(path, kind, caplog, monkeypatch):
    from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model

    large = {
        "extractor_mode": "layer_norm",
        "conv_bias": True,
        "encoder_layers": 24,
        "encoder_embed_dim": 1024,
        "encoder_ffn_embed_dim": 4096,
        "encoder_attention_heads": 16,
    }
    monkeypatch.setattr("fairseq.models.wav2vec.wav2vec2.init_bert_params", lambda module: None)
    with torch.device("meta"):
        model = Wav2Vec2Model(Wav2Vec2Config(**(large if kind == "large" else {})))
    model.remove_pretraining_modules()
    saved = model.state_dict(prefix="w2v_model.")
    weights = {name: torch.zeros(()).expand(value.shape) for name, value in saved.items()}
    saved = {f"w2v_encoder.{name}": value for name, value in weights.items()}
    cfg = {"model": {"_name": "wav2vec_ctc", "w2v_path": "/gone/a.pt"}}
    torch.save({"cfg": cfg, "model": saved}, path)
    found = read_architecture(path)
    assert (found.heads, found.pre_norm) == ((16, True) if kind == "large" else (12, False))
    assert not caplog.text
    monkeypatch.setattr(from_fairseq, "checked_weights", lambda weights, *_: weights)  # 1.2 GB
    assert load_checkpoint(path).architecture == found and "is assumed" in caplog.text


def test_alphabet_is_sought_in_the_file_then_beside_it_then_in_its_data(path, caplog):
    def letters():
        vocabulary = load_checkpoint(path).vocabulary
        return vocabulary and vocabulary.symbols[4:]

    write_finetuned(path)
    data = path.parent / "data"
    edit_state(path, lambda state: state["cfg"]["task"].update(data=str(data)))
    write_dictionary(data, letters="|datx")
    write_dictionary(path.parent, "dict.other.txt", "|side")
    assert letters() == LETTERS
    edit_state(path, lambda state: state.pop("task_state"))
    assert letters() == tuple("|side")
    write_dictionary(path.parent, "dict.third.txt", "|next")
    with pytest.raises(InputError, match="could be"):
        letters()
    (path.parent / "dict.third.txt").unlink()
    write_dictionary(path.parent, "dict.other.txt", "|ab")
    assert letters() == tuple("|datx")
    assert "gives 7 symbols" in caplog.text
    (data / "dict.ltr.txt").unlink()
    checkpoint = load_checkpoint(path)
    assert checkpoint.vocabulary is None
    assert checkpoint.weights["proj.weight"].shape == (9, 16)
    with pytest.raises(InputError, match=r"9 outputs.*dict\.\*\.txt"):
        build_network(checkpoint)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"_name": "data2vec_audio"}, "architecture data2vec_audio is not supported"),
        ({"_name": "wav2vec_seq2seq"}, "architecture wav2vec_seq2seq is not supported"),
        ({"_name": "wav2vec"}, "architecture wav2vec is not supported"),
        ({"layer_type": "conformer"}, "conformer"),
        ({"pos_conv_depth": 5}, "pos_conv_depth=5"),
        ({"activation_fn": "tanh"}, "tanh"),
        ({"encoder_layers": 1}, "extra weights w2v_model.encoder.layers.1"),
        ({"encoder_layers": 3}, "layers.2.* are missing"),
        ({"encoder_layers": 10**9}, "cannot fill"),
        ({"encoder_ffn_embed_dim": 32}, r"fc1.weight has shape \(24, 16\)"),
        ({"encoder_attention_heads": 0}, "must be positive"),
        ({"encoder_attention_heads": 3}, "not a multiple"),
        ({"conv_pos": "${oc.env:HOME}"}, "must be of type int"),
    ],
)
def test_other_networks_are_refused_by_name(path, settings, message):
    write_pretrained(path)
    edit_state(path, lambda state: state["cfg"]["model"].update(settings))
    with pytest.raises(InputError, match=f"model.pt: .*{message}"):
        load_checkpoint(path)


def test_another_encoder_under_ctc_is_refused(path):
    write_finetuned(path)
    edit_state(
        path, lambda s: s["cfg"]["model"]["w2v_args"]["model"].update(_name="data2vec_audio")
    )
    with pytest.raises(InputError, match="encoder data2vec_audio"):
        load_checkpoint(path)


def test_loading_imports_no_slow_library(path):
    write_finetuned(path)
    script = (
        "import sys; from w2v_plugin.checkpoints.load import load_checkpoint;"
        "print(len(load_checkpoint(sys.argv[1]).vocabulary),"
        " {'fairseq', 'omegaconf', 'transformers', 'sympy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "9 set()\n"
