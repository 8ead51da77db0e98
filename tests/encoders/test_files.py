"""Loading, transcribing with and exporting each family."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.builders import CLIP, edit_json
from tests.encoders.models import KINDS, PIECES, TURKISH, WORD_PIECES, Theirs
from tests.encoders.test_numbers import TOLERANCE, clips
from tests.export.test_write import export
from tests.support import speak
from w2v_plugin import InputError, Recognizer, Regularisation, load_model
from w2v_plugin.checkpoints import fingerprint
from w2v_plugin.checkpoints.load import Changes, load_checkpoint
from w2v_plugin.cli.main import main


def babble(letters):
    rng = np.random.default_rng(letters)
    return speak("".join(rng.choice(list("abcde|"), letters)), rng)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)


def words_of(theirs, clip, seconds_a_frame):
    """Each word's letters, start and end, from the frames of transformers' likeliest path."""
    path = theirs.logits(clip).argmax(-1).tolist()
    tokenizer, words = theirs.processor.tokenizer, [[]]
    for frame, token in enumerate(tokenizer.convert_ids_to_tokens(path)):
        if token[0] in "| ▁" and (not frame or path[frame] != path[frame - 1]):
            words.append([])
        if token not in ("|", " ", "▁", "<pad>", "<s>", "</s>", tokenizer.pad_token):
            words[-1].append(frame)
    return [(x[0] * seconds_a_frame, (x[-1] + 1) * seconds_a_frame) for x in words if x]


def talkative(folder, target):
    """A copy whose outputs are all about as likely, so that a clip has many words."""
    shutil.copytree(folder, target)
    theirs, weights = Theirs(folder), load_file(folder / "model.safetensors")
    (bias,) = (name for name in weights if name.endswith(("head.bias", "encoder.out.bias")))
    weights[bias] -= theirs.logits(babble(30)).mean(0).detach()
    weights[bias][1:4] -= 100  # the marks
    save_file(weights, target / "model.safetensors", metadata={"format": "pt"})
    if (adapter := target / "adapter.eng.safetensors").exists():
        save_file({name: weights[name] for name in load_file(adapter)}, adapter)
    return target


@pytest.mark.parametrize("kind", KINDS)
def test_words_and_their_times(folder_of, kind, tmp_path):
    folder = talkative(folder_of(kind), tmp_path / "model")
    sizes = load_checkpoint(folder).architecture
    theirs, recordings = Theirs(folder), [babble(30), babble(7), *clips(sizes)]
    found = Recognizer.load(folder, device="cpu").transcribe(recordings, 16000)
    assert len(found[0].words) > 3
    seconds = 0.08 if kind in WORD_PIECES else 0.04 if kind == "w2v_bert_adapter" else 0.02
    for clip, transcript in zip(recordings, found, strict=True):
        assert transcript.text == theirs.text(clip)
        expected = np.minimum(words_of(theirs, clip, seconds), len(clip) / 16000)
        np.testing.assert_allclose([(x.start, x.end) for x in transcript.words], expected)


def test_a_long_recording_keeps_its_clock_at_half_the_frame_rate(folder_of, tmp_path):
    folder, clip = talkative(folder_of("w2v_bert_adapter"), tmp_path / "model"), babble(420)
    words = Recognizer.load(folder, device="cpu").transcribe(clip, 16000).words
    window = clip[48 * 16000 :][: 499 * 640 + 560]  # the fourth, which alone hears 52 s to 64 s
    expected = np.array(words_of(Theirs(folder), window, 0.04)) + 48
    found = np.array([(word.start, word.end) for word in words])
    inside = [x[(x[:, 0] > 53.01) & (x[:, 1] < 63.01)] for x in (found, expected)]
    assert len(inside[0]) > 3
    np.testing.assert_allclose(*inside)


@pytest.mark.parametrize("kind", KINDS)
def test_saved_and_exported_it_is_the_same_model(folder_of, kind, tmp_path):
    folder = talkative(folder_of(kind), tmp_path / "model")
    load_model(folder).save(tmp_path / "ours.pt")
    header = torch.load(tmp_path / "ours.pt", weights_only=True)["w2v_plugin"]
    assert header["format"] == 3 and kind.startswith(header["family"])
    assert export(tmp_path / "ours.pt", tmp_path / "out", "transformers") == 0
    before, after, clip = Theirs(folder), Theirs(tmp_path / "out"), babble(20)
    clip = clip[: len(clip) - (len(clip) - 560) % 320]  # or the pipeline decodes a padded frame
    assert type(after.model) is type(before.model)
    assert_close(after.logits(clip), before.logits(clip))
    assert after.text(clip) == before.text(clip) != ""
    if kind != "omnilingual":  # the pipeline passes a mask that transformers' own model refuses
        recognise = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "out"))
        assert recognise(clip)["text"].split() == after.text(clip).split()
    assert_close(load_model(tmp_path / "out")(CLIP), load_model(folder)(CLIP))


@pytest.mark.parametrize("kind", KINDS)
def test_stock_fairseq_has_no_such_model(folder_of, kind, tmp_path, capsys):
    assert export(folder_of(kind), tmp_path / "out", "fairseq") == 1
    assert "--to transformers" in capsys.readouterr().err and not [*tmp_path.rglob("*.pt")]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in WORD_PIECES])
def test_a_bare_encoder_loads(folder_of, kind, tmp_path):
    theirs = Theirs(folder_of(kind))
    theirs.model.base_model.save_pretrained(tmp_path)
    theirs.processor.feature_extractor.save_pretrained(tmp_path)
    bare, whole = load_checkpoint(tmp_path), load_checkpoint(folder_of(kind))
    assert whole.weights.keys() - bare.weights.keys() == {"proj.weight", "proj.bias"}
    assert all(torch.equal(weight, whole.weights[name]) for name, weight in bare.weights.items())


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_that_we_do_not_know_is_refused(folder_of, kind, tmp_path):
    file = shutil.copytree(folder_of(kind), tmp_path / "model") / "model.safetensors"
    save_file({**load_file(file), "surprise.weight": torch.ones(2)}, file)
    with pytest.raises(InputError, match=r"surprise\.weight"):
        load_checkpoint(file.parent)


@pytest.mark.parametrize("name", ["whisper", "data2vec-audio", "wav2vec2-conformer"])
def test_other_families_are_refused_with_the_list_of_ours(tmp_path, name):
    transformers.AutoConfig.for_model(name).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{name} is not.*Parakeet.*w2v-BERT.*Granite.*WavLM"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "key,value",
    [
        ("position_embeddings_type", "rotary"),
        ("adapter_stride", 3),
        ("use_intermediate_ffn_before_adapter", True),
    ],
)
def test_a_w2v_bert_that_we_would_run_wrongly_is_refused(folder_of, tmp_path, key, value):
    folder = shutil.copytree(folder_of("w2v_bert_adapter"), tmp_path / "model")
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(InputError, match=key):
        load_checkpoint(folder)


def test_the_architecture_loads_without_torch():
    script = "import sys, w2v_plugin.encoders.architecture; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_omnilinguals_output_layer_is_cut_to_the_alphabet(folder_of):
    model, clip = load_model(folder_of("omnilingual"), ["a", "|", "本"]), babble(5)
    rows = [PIECES.index(piece) for piece in ("<s>", "a", " ", "本")]
    logits = model(torch.from_numpy(clip)[None])[0][0]
    assert logits.shape[1] == 7
    assert_close(logits[:, [0, 4, 5, 6]], Theirs(folder_of("omnilingual")).logits(clip)[:, rows])


def test_a_language_has_its_own_adapters_and_alphabet(folder_of):
    model, clip = load_model(folder_of("mms"), language="tur"), babble(5)
    assert model.vocabulary.symbols == TURKISH
    expected = Theirs(folder_of("mms"), "tur").logits(clip)
    assert_close(model(torch.from_numpy(clip)[None])[0][0], expected)


@pytest.mark.parametrize(
    "kind,language,message",
    [("mms", "deu", "It has eng, tur"), ("mms", "../tur", "no code"), ("xls_r", "tur", "adapters")],
)
def test_a_language_that_is_not_there_is_refused(folder_of, kind, language, message):
    with pytest.raises(InputError, match=message):
        load_model(folder_of(kind), language=language)


def test_the_default_language_is_the_tokenizers_with_its_own_weights(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("mms"), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", target_lang="tur")
    model, clip = load_model(folder), babble(5)
    assert model.vocabulary.symbols == TURKISH
    expected = Theirs(folder_of("mms"), "tur").logits(clip)
    assert_close(model(torch.from_numpy(clip)[None])[0][0], expected)


@pytest.mark.parametrize("default", ["eng", None])
def test_what_needs_only_the_encoder_asks_for_no_language(
    corpus, folder_of, default, tmp_path, caplog, capsys
):
    folder = shutil.copytree(folder_of("mms"), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", target_lang=default)
    words = ["train", str(corpus), "--model", str(folder), "--dry-run", "model.new_adapters=true"]
    assert main(words) == 0
    changes = Changes(new_adapters=True, language="ton")
    assert changes.apply(changes.load(str(folder), None), folder).language == "ton"
    load_model(folder, language="tur").save(file := tmp_path / "tur.pt")
    assert main(["export", str(file), str(folder), "--to", "mms-adapter", "--language", "azb"]) == 0
    assert "Choose among" not in caplog.text + capsys.readouterr().err


def test_new_adapters_belong_to_the_encoder_that_they_start_on(folder_of):
    tuned = replace(load_checkpoint(folder_of("mms")), base="that of the encoder before training")
    assert Changes(new_adapters=True).apply(tuned, "tuned").base == fingerprint(tuned.weights)


def test_freezing_every_adapter_is_refused(folder_of):
    with pytest.raises(InputError, match="freeze_layers=3 freezes every adapter"):
        load_model(folder_of("mms"), None, Regularisation(freeze_layers=3))


def test_an_adapter_joins_its_own_model_only_and_overwrites_nothing(folder_of, tmp_path, capsys):
    load_model(folder_of("mms"), language="tur").save(file := tmp_path / "tur.pt")
    home = shutil.copytree(folder_of("mms"), tmp_path / "home")
    stranger = shutil.copytree(folder_of("xls_r"), tmp_path / "stranger")

    def write(folder, *options):
        status = main(["export", str(file), str(folder), "--to", "mms-adapter", *options])
        return status and capsys.readouterr().err

    assert "has tur already" in write(home) and "another model" in write(stranger)
    assert write(home, "--overwrite") == write(home, "--language", "azb") == 0
    assert list(json.loads((home / "vocab.json").read_text())) == ["eng", "tur", "azb"]
    old, new = (load_file(home / f"adapter.{code}.safetensors") for code in ("tur", "azb"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)
