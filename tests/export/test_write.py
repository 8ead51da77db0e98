import os
from dataclasses import replace

import pytest

from tests.checkpoints.builders import (
    ALPHABET,
    CLIP,
    assert_close,
    our_output,
    write_dictionary,
    write_finetuned,
    write_pretrained,
    write_transformers,
)
from w2v_plugin.checkpoints.load import load_checkpoint, load_model
from w2v_plugin.cli.main import main
from w2v_plugin.export import alphabets, to_fairseq, to_transformers
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary


def export(model, out, target, *options):
    return main(["export", str(model), str(out), "--to", target, *options])


def stock_fairseq(path):
    from fairseq.checkpoint_utils import load_model_ensemble_and_task

    (model,), _, task = load_model_ensemble_and_task([str(path)], {"data": str(path.parent)})
    logits = model.eval()(source=CLIP, padding_mask=None)["encoder_out"].transpose(0, 1)
    return logits, task.target_dictionary.symbols


@pytest.mark.parametrize(
    ("kind", "encoder"),
    [("base", {}), ("large", {}), ("base", {"encoder_embed_dim": 12, "activation_fn": "relu"})],
)
def test_fairseq_to_transformers(tmp_path, kind, encoder, capsys):
    from transformers import AutoModelForCTC, AutoProcessor

    theirs = write_finetuned(tmp_path / "model.pt", kind, encoder=encoder)
    assert export(tmp_path / "model.pt", tmp_path / "out", "transformers") == 0
    assert "Wrote" in capsys.readouterr().out
    assert_close(AutoModelForCTC.from_pretrained(tmp_path / "out")(CLIP).logits, theirs)
    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    assert processor.decode([0, 5, 5, 0, 5, 4, 0, 8, 0]) == "AA È"
    assert processor.tokenizer("A È").input_ids == [5, 4, 8]
    assert processor.feature_extractor.do_normalize == (kind == "large")
    assert_close(our_output(tmp_path / "out"), theirs)


def test_a_network_without_a_feature_norm_becomes_hubert(tmp_path):
    from transformers import AutoModelForCTC

    model = write_transformers(
        tmp_path, "HubertForCTC", feat_proj_layer_norm=False, mask_time_prob=0.0
    )
    assert export(tmp_path, tmp_path / "out", "transformers") == 0
    assert_close(AutoModelForCTC.from_pretrained(tmp_path / "out")(CLIP).logits, model(CLIP).logits)


@pytest.mark.parametrize(
    ("post_process", "symbols", "text"),
    [
        ("sentencepiece", ("▁the", "▁", "c", "at", "▁sat"), "the cat sat"),
        ("subword_nmt", ("the", "c@@", "at", "s@@", "it"), "the cat sit"),
        ("none", ("DH", "AH", "K", "AE", "T"), "DH AH K AE T"),
    ],
)
def test_pieces_and_phones_are_spelt_alike(tmp_path, post_process, symbols, text):
    from transformers import AutoProcessor

    write_finetuned(tmp_path / "stock.pt")
    model = load_model(tmp_path / "stock.pt")
    model.vocabulary = Vocabulary((*FAIRSEQ_SPECIALS, *symbols), 0, post_process)
    model.save(tmp_path / "model.pt")
    assert export(tmp_path / "model.pt", tmp_path / "out", "transformers") == 0
    assert AutoProcessor.from_pretrained(tmp_path / "out").decode([4, 0, 5, 6, 7, 8]) == text
    assert load_checkpoint(tmp_path / "out").vocabulary.text([4, 5, 6, 7, 8]) == text


def test_transformers_to_fairseq_puts_the_blank_and_specials_first(tmp_path, monkeypatch):
    special = {"unk_token": "[UNK]", "pad_token": "[PAD]"}
    tokens = ("a", "|", "è", "[UNK]", "[PAD]")
    model = write_transformers(
        tmp_path, kind="large", tokens=tokens, tokenizer=special, pad_token_id=4, mask_time_prob=0.0
    )
    monkeypatch.chdir(tmp_path)
    assert export(".", "out", "fairseq") == 0
    monkeypatch.chdir(tmp_path.parent)
    assert sorted(os.listdir(tmp_path / "out")) == ["dict.ltr.txt", "model.pt"]
    logits, symbols = stock_fairseq(tmp_path / "out" / "model.pt")
    assert symbols == [*FAIRSEQ_SPECIALS, "a", "|", "è"]
    assert_close(logits[..., [4, 5, 6, 3, 0]], model(CLIP).logits)
    assert logits.softmax(-1)[..., 1:3].max() == 0
    assert_close(our_output(tmp_path / "out" / "model.pt")[..., 3:], logits[..., 3:])


@pytest.mark.slow
def test_fairseq_file_beside_its_own_dictionary(tmp_path):
    theirs = write_finetuned(tmp_path / "model.pt")
    counted = "| 9\nA 7\nB 3\nC 2\nÈ 1\n".encode()
    (tmp_path / "dict.ltr.txt").write_bytes(counted)
    assert export(tmp_path / "model.pt", tmp_path / "stock.pt", "fairseq") == 0
    logits, symbols = stock_fairseq(tmp_path / "stock.pt")
    assert_close(logits, theirs)
    assert tuple(symbols) == ALPHABET.symbols
    assert (tmp_path / "dict.ltr.txt").read_bytes() == counted


@pytest.mark.parametrize("module", [to_transformers, to_fairseq])
@pytest.mark.slow
def test_a_wrong_export_is_caught_and_leaves_nothing(tmp_path, module, monkeypatch, capsys):
    write = module.write
    monkeypatch.setattr(module, "write", lambda c, *rest: write(replace(c, normalize=False), *rest))
    write_finetuned(tmp_path / "model.pt", "large")
    assert export(tmp_path / "model.pt", tmp_path / "out", module.__name__.rpartition("_")[2]) == 1
    assert "logits that differ" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_a_wrong_spelling_is_caught(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(alphabets, "_tokens", lambda vocabulary: [*vocabulary.symbols[::-1]])
    write_finetuned(tmp_path / "model.pt")
    assert export(tmp_path / "model.pt", tmp_path / "out", "transformers") == 1
    assert "spells the alphabet differently" in capsys.readouterr().err


def test_an_export_is_replaced_only_if_told_and_its_source_never(tmp_path, capsys):
    model, out = tmp_path / "model.pt", tmp_path / "out"
    write_finetuned(model)
    assert export(model, out, "transformers") == 0
    for name in ("README.md", "notes.txt"):
        (out / name).write_text("mine")
    before = {path: path.read_bytes() for path in out.iterdir()}
    theirs = write_finetuned(model, "large")
    assert export(model, out, "transformers") == 1 and "--overwrite" in capsys.readouterr().err
    for target in ("transformers", "mms-adapter"):
        assert export(out, out, target, "--overwrite") == 1
        assert "the model itself" in capsys.readouterr().err
    (out / "processor_config.json").write_text("{}")
    assert export(model, out, "transformers", "--overwrite") == 1
    assert "belongs to another model" in capsys.readouterr().err
    (out / "processor_config.json").unlink()
    assert {path: path.read_bytes() for path in out.iterdir()} == before

    assert export(model, out, "transformers", "--overwrite") == 0
    assert_close(our_output(out), theirs)
    assert (out / "notes.txt").read_text() == "mine" != (out / "README.md").read_text()


def test_refusals(tmp_path, capsys, monkeypatch):
    def refusal(*arguments):
        assert export(*arguments) == 1
        return capsys.readouterr().err

    model, out = tmp_path / "model.pt", tmp_path / "out"
    write_pretrained(model)
    assert "Fine-tune it first" in refusal(model, out, "transformers")
    write_finetuned(model)
    before = model.read_bytes()
    assert "is not empty" in refusal(model, tmp_path, "transformers")
    assert "is read by this command" in refusal(model, model, "fairseq")
    assert model.read_bytes() == before
    write_dictionary(out, letters="xyz")
    assert "another alphabet" in refusal(model, out, "fairseq")
    write_transformers(tmp_path / "narrow", hidden_size=12)
    assert "equal widths" in refusal(tmp_path / "narrow", tmp_path / "new", "fairseq")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "install '.[export]'" in refusal(model, tmp_path / "new", "transformers")
