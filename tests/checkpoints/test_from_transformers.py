import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.builders import (
    CLIP,
    TOKENS,
    assert_close,
    edit_json,
    our_output,
    write_transformers,
)
from tests.support import train
from w2v_plugin.checkpoints.load import load_checkpoint, load_model
from w2v_plugin.errors import InputError


@pytest.mark.parametrize(
    ("head", "kind", "settings"),
    [
        ("Wav2Vec2ForCTC", "base", {}),
        ("Wav2Vec2ForCTC", "large", {}),
        ("Wav2Vec2ForCTC", "base", {"hidden_size": 12, "mask_time_prob": 0.0}),
        ("Wav2Vec2ForCTC", "large", {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2}),
        ("HubertForCTC", "base", {"feat_proj_layer_norm": False, "hidden_act": "swish"}),
        ("HubertForCTC", "large", {}),
    ],
)
def test_finetuned(tmp_path, head, kind, settings):
    model = write_transformers(tmp_path, head, kind, **settings)
    assert_close(our_output(tmp_path), model(CLIP).logits)
    checkpoint = load_checkpoint(tmp_path)
    assert (checkpoint.vocabulary.symbols, checkpoint.vocabulary.blank) == (TOKENS, 0)
    assert (checkpoint.normalize, checkpoint.sample_rate) == (kind == "large", 16000)


@pytest.mark.parametrize("head", ["Wav2Vec2Model", "Wav2Vec2ForPreTraining", "HubertModel"])
@pytest.mark.parametrize("kind", ["base", "large"])
def test_pretrained(tmp_path, head, kind):
    model = write_transformers(tmp_path, head, kind)
    assert_close(our_output(tmp_path, hidden=True), model.base_model(CLIP).last_hidden_state)
    assert load_checkpoint(tmp_path).vocabulary is None


@pytest.mark.parametrize("spelling", ["parametrizations", "weight_g"])
@pytest.mark.parametrize("layout", ["safetensors", "bin", "bin shards"])
def test_weight_files(tmp_path, layout, spelling):
    model = write_transformers(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weights = model.state_dict()
    assert any("parametrizations" in name for name in weights)
    if spelling == "weight_g":
        prefix = "wav2vec2.encoder.pos_conv_embed.conv."
        for old, new in (("weight_g", "original0"), ("weight_v", "original1")):
            weights[prefix + old] = weights.pop(f"{prefix}parametrizations.weight.{new}")
    if layout == "safetensors":
        save_file(weights, tmp_path / "model.safetensors")
    elif layout == "bin":
        torch.save(weights, tmp_path / "pytorch_model.bin")
    else:
        places = {name: f"part{number % 2}.bin" for number, name in enumerate(weights)}
        for shard in set(places.values()):
            torch.save({k: v for k, v in weights.items() if places[k] == shard}, tmp_path / shard)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_close(our_output(tmp_path), model(CLIP).logits)


def test_safetensors_shards(tmp_path):
    model = write_transformers(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert_close(our_output(tmp_path), model(CLIP).logits)
    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{shard.name}: the file is damaged"):
        load_checkpoint(tmp_path)
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is not beside it"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("tokens", "tokenizer", "symbols"),
    [
        (
            ("a", "/", "b", "[UNK]", "[PAD]"),
            {"word_delimiter_token": "/", "unk_token": "[UNK]", "pad_token": "[PAD]"},
            ("a", "|", "b", "<unk>", "<pad>"),
        ),
        (("A", " ", "B", "<unk>", "<pad>"), {}, ("A", "|", "B", "<unk>", "<pad>")),
        (
            ("A", "|", "B", "<unk>", "<pad>"),
            {"do_lower_case": True},
            ("a", "|", "b", "<unk>", "<pad>"),
        ),
    ],
)
def test_tokens_get_fairseqs_names(tmp_path, tokens, tokenizer, symbols):
    write_transformers(tmp_path, tokens=tokens, tokenizer=tokenizer, pad_token_id=4)
    vocabulary = load_checkpoint(tmp_path).vocabulary
    assert (vocabulary.symbols, vocabulary.blank) == (symbols, 4)
    assert vocabulary.text([0, 4, 0, 1, 2, 4]).lower() == "aa b"


def test_added_tokens_and_a_literal_bar(tmp_path):
    tokens = ("<pad>", "<unk>", "_", "|")
    write_transformers(
        tmp_path, tokens=tokens, tokenizer={"word_delimiter_token": "_"}, vocab_size=6
    )
    symbols = load_checkpoint(tmp_path).vocabulary.symbols
    assert symbols == ("<pad>", "<unk>", "|", "¦", "<s>", "</s>")


def test_the_tokenizers_blank_wins(tmp_path, caplog):
    write_transformers(tmp_path, pad_token_id=1)
    assert load_checkpoint(tmp_path).vocabulary.blank == 0
    assert "and config.json's is" in caplog.text


def test_phonemes_are_separate_words(tmp_path):
    write_transformers(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Wav2Vec2PhonemeCTCTokenizer")
    assert load_checkpoint(tmp_path).vocabulary.text([5, 6]) == "A B"


def test_folder_without_a_processor(tmp_path, caplog):
    write_transformers(tmp_path / "whole", kind="large").save_pretrained(tmp_path)
    checkpoint = load_checkpoint(tmp_path)
    assert (checkpoint.vocabulary, checkpoint.normalize) == (None, None)
    assert load_model(tmp_path, "AB|").normalize is True
    assert "does not say" in caplog.text
    (tmp_path / "preprocessor_config.json").write_text(
        '{"do_normalize": false, "sampling_rate": 8000}'
    )
    checkpoint = load_checkpoint(tmp_path)
    assert (checkpoint.normalize, checkpoint.sample_rate) == (False, 8000)


@pytest.mark.parametrize(
    ("head", "settings", "message"),
    [
        ("Wav2Vec2ConformerForCTC", {}, "architecture wav2vec2-conformer"),
        ("Data2VecAudioForCTC", {}, "architecture data2vec-audio"),
        ("Wav2Vec2ForSequenceClassification", {}, "Wav2Vec2ForSequenceClassification"),
        ("Wav2Vec2ForCTC", {"add_adapter": True}, "add_adapter"),
        ("Wav2Vec2ForCTC", {"feat_extract_activation": "relu"}, "feat_extract_activation"),
        ("HubertForCTC", {"conv_pos_batch_norm": True}, "conv_pos_batch_norm"),
    ],
)
def test_other_networks_are_refused_by_name(tmp_path, head, settings, message):
    write_transformers(tmp_path, head, "large", **settings)
    with pytest.raises(InputError, match=f"{message}.* is not supported"):
        load_checkpoint(tmp_path)


def test_weights_that_are_not_finite(tmp_path):
    write_transformers(tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    weights["wav2vec2.masked_spec_embed"][3] = torch.nan
    save_file(weights, path)
    assert "w2v_model.mask_emb" not in load_checkpoint(tmp_path).weights
    weights["lm_head.weight"][2, 3] = torch.nan
    save_file(weights, path)
    with pytest.raises(InputError, match=r"proj\.weight holds NaN"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "not a JSON object"),
        ("config.json", '{"model_type": "wav2vec2", "conv_dim": [8]}', "as long as"),
        ("vocab.json", '{"eng": {"a": 0}}', "target_lang"),
        ("model.safetensors", "version https://git-lfs", "git lfs pull"),
    ],
)
def test_damaged_files(tmp_path, name, content, message):
    write_transformers(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", ["base", "large"])
def test_training_and_decoding_assume_the_same_normalisation(corpus, tmp_path, kind):
    write_transformers(tmp_path, kind=kind, conv_stride=(20, 4, 4), conv_kernel=(20, 8, 4))
    for file in tmp_path.glob("*processor_config.json"):
        file.unlink()
    run = train(corpus, tmp_path, tmp_path / "run", "optimization.max_update=2")
    assert (
        run.state()["w2v_plugin"]["normalize"]
        == load_model(tmp_path).normalize
        == (kind == "large")
    )
    assert "does not say whether its audio is normalised" in run.output
