"""Choosing word pieces for a corpus of letters, and carrying a model's outputs over to them."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import ROOT, tiny_architecture
from w2v_plugin import InputError
from w2v_plugin.checkpoints import Checkpoint, build_network
from w2v_plugin.corpus.split import load_split
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.text.pieces import (
    OWN,
    Speller,
    Transcripts,
    choose_pieces,
    learn_pieces,
    missing_letters,
)
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary, piece_vocabulary

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def sentences(letters, count=200, words=150, seed=0):
    rng = np.random.default_rng(seed)
    lexicon = ["".join(rng.choice(list(letters), rng.integers(2, 7))) for _ in range(words)]
    return [" ".join(rng.choice(lexicon, 6)) for _ in range(count)]


TEXTS = sentences("abcdeilnorst")


def published(texts=TEXTS, kind="parakeet", size=300):
    """A tokenizer and its alphabet, laid out as that model's. `unigram` is Parakeet's layout."""
    special = ["<unk>", *["<|nospeech|>", "<pad>"] * (kind == "granite")]
    if kind == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(
            vocab_size=size, special_tokens=special, unk_token="<unk>"
        )
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=special)
    trainer.show_progress = False
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.train_from_iterator(texts, trainer)
    outputs = tokenizer.get_vocab_size()
    if kind != "granite":
        return tokenizer, piece_vocabulary(tokenizer.to_str(), outputs + 1, outputs)
    saved = json.loads(tokenizer.to_str())
    saved["model"]["vocab"] |= {byte: outputs + n for n, byte in enumerate(BYTES)}
    text = json.dumps(saved)
    return Tokenizer.from_str(text), piece_vocabulary(text, outputs + len(BYTES), 0)


def corpus_of(texts, frames_a_letter=1.0):
    lines = [[*text.replace(" ", "|"), "|"] for text in texts]
    dictionary = Vocabulary((*FAIRSEQ_SPECIALS, *sorted({x for line in lines for x in line})))
    return dictionary, Transcripts(lines, frames_a_letter * np.array([*map(len, lines)]))


def model_of(vocabulary):
    torch.manual_seed(0)
    weights = CtcNetwork(sizes := tiny_architecture(), len(vocabulary)).state_dict()
    weights["proj.weight"] *= 8
    weights["proj.bias"].normal_()
    return Checkpoint(sizes, weights, vocabulary, False, 16000)


def spelt(pieces, dictionary, clips):
    return Speller(pieces, dictionary.symbols, "letter").encode(clips.lines)


def test_any_outputs_decode_as_the_tokenizer_does():
    tokenizer, vocabulary = published([*TEXTS, "a|b, A."], "granite")
    rng = np.random.default_rng(0)
    runs = [*rng.integers(len(vocabulary), size=(300, 6)).tolist(), vocabulary.encode("řá | 語")]
    for ids in [*runs, [1, 2, 0, *runs[-1]]]:
        assert vocabulary.text(ids) == " ".join(tokenizer.decode(ids).split())
    assert vocabulary.text(runs[-1]) == "řá | 語"
    assert vocabulary.encode("<|nospeech|><unk>") == []


@pytest.mark.parametrize("kind", ["parakeet", "granite", "unigram"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_a_model_keeps_its_pieces_and_its_probabilities(kind, case):
    tokenizer, old = published([*TEXTS, *[x.title() for x in TEXTS] * (kind == "granite")], kind)
    texts = [*TEXTS, "résé ªb"]  # NFKC would change the ª
    dictionary, clips = corpus_of([case(x).replace("É", "é", 1) for x in texts], 1.5)
    new, reason = choose_pieces(old, dictionary, clips, None)
    assert "own word pieces, with new ones for ª, é," in reason
    labels = spelt(new, dictionary, clips)
    assert [*map(new.text, labels)] == texts
    theirs = [x.tokens for x in tokenizer.encode_batch(TEXTS)]
    assert [[new.symbols[x] for x in ids] for ids in labels[:-1]] == theirs
    assert Tokenizer.from_str(new.tokenizer).get_vocab() == new.ids

    model, audio = model_of(old), torch.randn(1, 8000)
    before, after = (
        build_network(model, x).eval().on_padded(audio, None)[0][0].log_softmax(-1)
        for x in (old, new)
    )
    places = [0 if n == old.blank else new.ids[x] for n, x in enumerate(old.symbols)]
    torch.testing.assert_close(after[:, places], before, atol=2e-4, rtol=0)
    assert choose_pieces(new, dictionary, clips, None)[0] == new


def test_capitals_and_marks_that_were_kept_are_added_to_a_lower_case_model():
    texts = [text.capitalize() + "." for text in TEXTS]
    new, reason = choose_pieces(published()[1], *corpus_of(texts), None)
    assert "own word pieces" in reason
    assert [*map(new.text, spelt(new, *corpus_of(texts)))] == texts


@pytest.mark.parametrize("kind", ["parakeet", "granite"])
def test_another_language_gets_the_smallest_set_that_leaves_room(kind):
    old, texts, sizes = published(kind=kind)[1], sentences("abcdeřžж"), []
    for frames in (2.0, 0.5):
        dictionary, clips = corpus_of(texts, frames)
        clips.frames[:20] = 1  # clips that nothing fits do not count
        new, reason = choose_pieces(old, dictionary, clips, None)
        assert "learnt from the text, as the model's own lack" in reason
        labels = spelt(new, dictionary, clips)
        assert [*map(new.text, labels)] == texts
        assert all(len(x) < n for x, n in zip(labels[20:], clips.frames[20:], strict=True))
        sizes.append(len(new) - len(FAIRSEQ_SPECIALS))
    assert sizes == [128, 256]
    forced, _ = choose_pieces(old, dictionary, clips, OWN)
    assert {*old.symbols, "ř"} <= {*forced.symbols}


def test_pieces_that_spell_the_text_and_do_not_fit_are_not_kept():
    old = published(size=20)[1]
    assert "own word pieces" in choose_pieces(old, *corpus_of(TEXTS, 2.0), None)[1]
    assert "would crowd the frames" in choose_pieces(old, *corpus_of(TEXTS, 0.7), None)[1]


def test_a_number_of_pieces_is_met_or_refused():
    assert len(choose_pieces(None, *corpus_of(TEXTS), 40)[0]) == 40 + len(FAIRSEQ_SPECIALS)
    with pytest.raises(InputError, match="Give 13 or more"):
        choose_pieces(None, *corpus_of(TEXTS), 12)


def learnt_tokenizer():
    dictionary, clips = corpus_of(TEXTS)
    return learn_pieces(clips.lines, dictionary, 400).tokenizer


@pytest.mark.slow
def test_another_process_learns_the_same_pieces(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "3")
    code = f"import {__name__} as t; print(ascii(t.learnt_tokenizer()))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.strip() == ascii(learnt_tokenizer())


def test_a_new_piece_starts_from_the_old_ones_that_spell_it():
    old = published(["ra ra ra z h"], size=8)[1]
    assert {"▁ra", "ra"} <= {*old.symbols} and "zh" not in old.symbols
    new = Vocabulary((*FAIRSEQ_SPECIALS, "ra", "▁raz", "řah", "ж", "ř", "r", "?"))
    model = model_of(old)
    layer, saved = build_network(model, new).proj, model.weights
    spellings = {"ra": "ra", "▁raz": "▁ra z", "řah": "ra h", "ж": "z h", "ř": "r", "<s>": "<pad>"}
    for piece, spelling in spellings.items():
        rows = [old.ids[x] for x in spelling.split()]
        torch.testing.assert_close(layer.weight[new.ids[piece]], saved["proj.weight"][rows].mean(0))
    assert layer.bias[new.ids["ř"]] < layer.bias[new.ids["r"]]
    torch.testing.assert_close(layer.weight[new.ids["?"]], saved["proj.weight"][:-1].mean(0))


def test_the_blank_gives_way_as_pieces_are_dropped():
    model = model_of(old := published()[1])
    few, many = (choose_pieces(old, *corpus_of(TEXTS), size)[0] for size in (20, 200))
    biases = [build_network(model, x).proj.bias[0] for x in (few, many)]
    assert biases[0] < biases[1] < model.weights["proj.bias"][old.blank]


def test_unknown_symbols_and_tags_keep_their_place_in_the_text():
    lines = [x.split() for x in ("a b | <unk> | a <unk> b |", "[noise] | b a |", "a ? b |", "")]
    dictionary = Vocabulary((*FAIRSEQ_SPECIALS, "a", "b", "|", "[noise]"))
    pieces = learn_pieces(lines * 3, dictionary, 50)
    labels = Speller(pieces, dictionary.symbols, "letter").encode(lines)
    assert [*map(pieces.text, labels)] == ["ab <unk> a<unk>b", "[noise] ba", "a<unk>b", ""]


def test_a_split_of_pieces_is_the_same_data(corpus, monkeypatch):
    monkeypatch.setattr("w2v_plugin.corpus.split._LINES_AT_ONCE", 5)
    dictionary = read_dictionary(corpus / "dict.ltr.txt")
    letters, split = (load_split(corpus, "train", "ltr", dictionary) for _ in range(2))
    tokenizer, old = published(["ab ab ab c d e"], size=9)
    pieces, _ = choose_pieces(old, *corpus_of(["abcde"]), OWN)
    split.use_pieces(Speller(pieces, dictionary.symbols, "letter"))
    for ours, theirs in ((split, letters), (split.without({0, 7}), letters.without({0, 7}))):
        for name in ("fingerprint", "identity", "content"):
            assert getattr(ours, name) == getattr(theirs, name)
        for row in range(len(ours)):
            tokens = tokenizer.encode("".join(ours.symbols(row)).replace("|", " ").strip()).tokens
            assert [pieces.symbols[x] for x in ours.labels(row)] == tokens
            assert ours.label_counts[row] == len(tokens)
            assert ours.repeats[row] == sum(map(str.__eq__, tokens, tokens[1:]))
    assert split.repeats.any() and (split.label_counts != letters.label_counts).any()


@pytest.mark.parametrize(("wanted", "case"), [(60, str.upper), (OWN, str.lower)])
def test_small_tags_leave_a_text_in_capitals_its_letters(wanted, case):
    tags = ["[noise]", "[laughter]", "[vocalized-noise]"]
    dictionary, clips = corpus_of([text.upper() for text in TEXTS])
    dictionary = Vocabulary((*dictionary.symbols, *tags))
    for n, line in enumerate(clips.lines):
        line += [tags[n % 3], "|"]
    pieces, _ = choose_pieces(published()[1], dictionary, clips, wanted)
    expected = [f"{case(text)} {tags[n % 3]}" for n, text in enumerate(TEXTS)]
    assert [*map(pieces.text, spelt(pieces, dictionary, clips))] == expected
    assert not missing_letters(pieces, dictionary)
    assert wanted == OWN or len(pieces) == wanted + len(FAIRSEQ_SPECIALS)
    assert choose_pieces(pieces, dictionary, clips, OWN)[0] == pieces


@pytest.mark.parametrize(
    ("text", "longest"), [("我的密码是三七二一请勿外传", 4), ("abcdefghijklmnopqrstuvwxyz", 16)]
)
def test_a_repeated_sentence_does_not_become_one_piece(text, longest):
    dictionary, clips = corpus_of([text] * 9)
    pieces = learn_pieces(clips.lines, dictionary, 200).symbols[len(FAIRSEQ_SPECIALS) :]
    assert longest / 2 < max(map(len, pieces)) <= longest


def test_pieces_start_from_the_letters_of_a_letter_model():
    old = Vocabulary((*FAIRSEQ_SPECIALS, *"|ARZ"))
    dictionary, clips = corpus_of(["ra ra řaz řaz"])
    new, model = learn_pieces(clips.lines, dictionary, 30), model_of(old)
    layer, saved = build_network(model, new).proj, model.weights["proj.weight"]
    for piece, letters in {"▁": "|", "a": "A", "ř": "R", "▁ra": "|RA", "▁řaz": "|RAZ"}.items():
        expected = saved[[old.ids[x] for x in letters]].mean(0)
        torch.testing.assert_close(layer.weight[new.ids[piece]], expected)


def test_a_damaged_tokenizer_is_refused():
    with pytest.raises(ValueError, match="tokenizer cannot be read"):
        replace(published()[1], tokenizer="{}").encode("a")
