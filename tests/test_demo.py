import gzip
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import torch

from tests import support
from tests.prepare import sources
from w2v_plugin.errors import InputError

EXAMPLES = Path(__file__).parents[1] / "examples"

# In the form of the packages' scripts, with each kind of flaw that they have.
SCRIPT = """\ufeff; A comment: with a colon

plain: L’ufficio è chiuso.
menu/keys: Premi 1 oppure 9.
accents: E' tardi, non pu? aprire pi? oggi. Davvero?
remark: Buona sera (con calma) [!]
two-merged: Primo testo second-entry: altro testo
second-entry: un testo diverso
tone: [tono lungo]
quiet: (3 secondi di silenzio)
optional: Il [suo] turno
number: Interno 250
acronym: La rete LAN
letter: b
unrecorded: Senza audio
"""


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def write_prompts(folder, script):
    """The files as the two packages unpack them."""
    share = folder / "it/usr/share"
    doc = share / "doc/asterisk-core-sounds-it"
    doc.mkdir(parents=True)
    (doc / "core-sounds-it.txt.gz").write_bytes(gzip.compress(script.encode()))
    for name in set(re.findall(r"^([\w/-]+):", script, re.MULTILINE)) - {"unrecorded"}:
        sources.write_audio(share / f"asterisk/sounds/it_IT_m_Carlo/{name}.wav", 8000, 8000)


def test_only_prompts_whose_words_are_known_are_used(example, tmp_path, capsys, monkeypatch):
    write_prompts(tmp_path, SCRIPT)
    monkeypatch.setenv("PATH", "")  # what is there already needs no apt
    clips = example("prompts").fetch_prompts("it", tmp_path)
    assert {path.stem: text for path, text in clips} == {
        "plain": "L'ufficio è chiuso.",
        "keys": "Premi uno oppure nove.",
        "accents": "È tardi, non può aprire più oggi. Davvero?",
        "remark": "Buona sera",
        "two-merged": "Primo testo",
    }
    printed = capsys.readouterr().err
    assert "5 prompts; 8 left out" in printed
    assert "Carlo Flora" in printed


def test_without_apt_the_way_out_is_named(example, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="--data FOLDER"):
        example("prompts").fetch_prompts("it", tmp_path)


def test_no_sentence_is_in_both_splits(example, tmp_path):
    words = [a + b for a in ("ba", "ce", "di", "fo", "gu") for b in ("la", "me", "ni", "po", "ru")]
    forms = ["Solo {}.", "solo {}!", "Prima {0}. Poi {0}.", "...poi {}"]
    texts = [form.format(word) for word in words for form in forms]
    write_prompts(tmp_path / "prompts", "".join(f"p{n}: {t}\n" for n, t in enumerate(texts)))
    data = example("demo").prepare_data(None, tmp_path)

    def sentences(split):
        rows = sources.read_rows(data, split)
        return len(rows), {s for _, _, text in rows for s in re.findall(r"\w+ \w+", text)}

    (train_clips, train), (valid_clips, valid) = sentences("train"), sentences("valid")
    assert (train_clips, valid_clips) == (88, 12)
    assert not train & valid


def test_an_override_that_scoring_would_miss_is_refused(example, capsys):
    with pytest.raises(SystemExit):
        example("demo").main(["task.data=elsewhere"])
    assert "use --data" in capsys.readouterr().err


def write_recogniser(folder):
    """A random model that writes capitals, as the demo's real one does."""
    from transformers import (
        Wav2Vec2Config,
        Wav2Vec2CTCTokenizer,
        Wav2Vec2FeatureExtractor,
        Wav2Vec2ForCTC,
    )

    symbols = ["<pad>", "<s>", "</s>", "<unk>", *"|AEILNOT"]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({s: n for n, s in enumerate(symbols)}))
    tokenizer = Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    config = Wav2Vec2Config(
        vocab_size=len(symbols),
        conv_dim=[16] * 7,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
    )
    torch.manual_seed(0)
    model = Wav2Vec2ForCTC(config).eval()
    model.lm_head.bias.data[1:4] = -100
    for part in (model, tokenizer, Wav2Vec2FeatureExtractor(do_normalize=False)):
        part.save_pretrained(folder)

    def transcribe(path):
        audio = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
        best = torch.unique_consecutive(model(audio[None]).logits[0].argmax(-1))
        return " ".join("".join(symbols[n] for n in best if n).replace("|", " ").split())

    return transcribe


def run_demo(folder, *arguments):
    command = [sys.executable, EXAMPLES / "demo.py", "--updates", "3", *arguments]
    small = ["dataset.max_tokens=64000", "common.bf16=false"]
    result = subprocess.run([*command, *small], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return rates_in(result.stdout.rpartition("held-out clips:")[2].partition("Without them")[0])


def rates_in(printed):
    scores = re.findall(r"^  (\w[\w ]*?) +WER +([\d.]+)% +CER +([\d.]+)%$", printed, re.MULTILINE)
    return {name: (float(wer), float(cer)) for name, wer, cer in scores}


def test_scores_name_seen_sentences_and_count_an_unreadable_clip(example, tmp_path, capsys):
    import jiwer

    rows = [("one tale", "train"), ("a lane", "train"), ("one tale", "dev")]
    rows += [("ten lions", "dev"), ("no tea", "dev")]
    paths = [sources.write_audio(tmp_path / f"in/{n}.wav", 16000 + n) for n in range(5)]
    table = [("path", "text", "split"), *((x.name, *r) for x, r in zip(paths, rows, strict=True))]
    demo, oracle = example("demo"), write_recogniser(tmp_path / "model")
    data = demo.prepare_data(sources.write_csv(tmp_path / "in/t.csv", table), tmp_path / "out")
    paths[4].write_bytes(b"")
    capsys.readouterr()
    demo.print_scores({"after": demo.transcribe(str(tmp_path / "model"), data, "cpu")})
    whole, without = capsys.readouterr().out.split("Without them")
    assert "count as errors: 1. " in whole and "also in the training text: 1 of 3" in whole
    references = [text for text, _ in rows[2:]]
    heard = [oracle(paths[2]).lower(), oracle(paths[3]).lower(), ""]
    for first, printed in enumerate((whole, without)):
        texts = references[first:], heard[first:]
        rates = 100 * jiwer.wer(*texts), 100 * jiwer.cer(*texts)
        assert rates_in(printed)["after"] == pytest.approx(rates, abs=0.051)


@pytest.mark.parametrize("name", ["prompts.csv", "data/train.wrd"])
def test_a_rerun_replaces_only_what_the_demo_wrote(name, example, tmp_path, capsys):
    demo = example("demo")
    write_prompts(tmp_path / "prompts", SCRIPT)
    for _ in range(2):
        assert demo.prepare_data(None, tmp_path) == tmp_path / "data"
    (tmp_path / name).write_text("mine")
    assert demo.main(["--out", str(tmp_path), "--model", str(tmp_path / "none")]) == 1
    assert f"would replace {tmp_path / name}, " in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_the_demo_on_a_users_recordings(tmp_path):
    import jiwer

    from w2v_plugin.decode.recognizer import Recognizer

    sources.pairs(tmp_path / "my clips")
    before = write_recogniser(tmp_path / "model")
    out = tmp_path / "l'été, run 1"
    scores = run_demo(tmp_path, "--data", "my clips", "--model", "model", "--out", out.name)

    checkpoint = out / "checkpoints" / "checkpoint_last.pt"
    assert torch.load(checkpoint, weights_only=True)["optimizer_history"][-1]["num_updates"] == 3
    after = Recognizer.load(checkpoint, device="cpu", lm=False).transcribe
    paths, _, references = zip(*sources.read_rows(out / "data", "valid"), strict=True)
    models = {"before": before, "after": after}
    if checkpoint.with_name("checkpoint_lm.arpa").exists():
        models["with LM"] = Recognizer.load(checkpoint).transcribe
    assert scores.keys() == models.keys()
    for name, transcribe in models.items():
        texts = list(references), [str(transcribe(path)).lower() for path in paths]
        rates = 100 * jiwer.wer(*texts), 100 * jiwer.cer(*texts)
        assert scores[name] == pytest.approx(rates, abs=0.051)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--device=cpu", "--device=tpu", "--compile"])
def test_the_demo_on_a_prepared_folder_and_a_pretrained_model(option, tmp_path, request):
    if option == "--device=tpu":
        request.getfixturevalue("xla")
    data = support.write_corpus(tmp_path / "data")
    model = support.write_pretrained(tmp_path / "pretrained.pt")
    scores = run_demo(tmp_path, option, "--data", data, "--model", model)
    has_lm = (tmp_path / "runs/demo/checkpoints/checkpoint_lm.arpa").exists()
    assert [*scores] == ["after", *["with LM"] * has_lm]
    assert not (tmp_path / "runs/demo/data").exists()
