"""`build_network` with another alphabet, and `load_model`."""

import logging

import pytest
import torch
import torch.nn.functional as F

from tests.checkpoints.builders import CLIP, assert_close, write_pretrained, write_transformers
from w2v_plugin import Regularisation, load_model
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.checkpoints.output_layer import shared_rows
from w2v_plugin.ctc import ctc_loss
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary


def test_shared_symbols_keep_their_outputs(tmp_path, caplog):
    caplog.set_level(logging.INFO, "w2v_plugin")
    theirs = write_transformers(tmp_path)(CLIP).logits  # <pad> <s> </s> <unk> | A B C È
    model = load_model(tmp_path, ["è", "z", "|", "a"])
    assert model.vocabulary == Vocabulary((*FAIRSEQ_SPECIALS, "è", "z", "|", "a"))
    logits, _ = model(CLIP)
    assert_close(logits[..., [0, 1, 2, 3, 4, 6, 7]], theirs[..., [0, 1, 2, 3, 8, 4, 5]])
    assert "7 of 8 outputs keep" in caplog.text
    assert "from the seed: z" in caplog.text


def test_the_exact_case_is_preferred_and_the_blank_is_not_shared():
    old = Vocabulary(("a", "A", "<pad>"), blank=2)
    new = Vocabulary((*FAIRSEQ_SPECIALS, "A", "a"))
    assert shared_rows(old, new) == {0: 2, 4: 1, 5: 0}


def test_a_missing_mask_embedding_comes_from_the_seed(tmp_path, caplog):
    def embedding(seed):
        torch.manual_seed(seed)
        return build_network(checkpoint, None, Regularisation(mask_prob=0.5)).w2v_model.mask_emb

    caplog.set_level(logging.INFO, "w2v_plugin")
    write_transformers(tmp_path, mask_time_prob=0.0)
    checkpoint = load_checkpoint(tmp_path)
    assert torch.equal(embedding(1), embedding(1))
    assert not torch.equal(embedding(1), embedding(2))
    assert "no mask embedding" in caplog.text


@pytest.mark.parametrize("kind", ["base", "large"])
def test_each_clip_of_a_padded_batch_is_normalised_and_read_alone(tmp_path, kind):
    theirs, model = write_transformers(tmp_path, kind=kind), load_model(tmp_path)
    sizes = torch.tensor([3333, 1500])
    source = torch.cat([CLIP, 0.05 * CLIP.flip(1)])  # the padding is not silent
    logits, frames = model(source, torch.arange(3333) >= sizes[:, None])
    assert logits.shape[1] == frames.max()
    for row, size in enumerate(sizes.tolist()):
        clip = source[row : row + 1, :size]
        expected = theirs(F.layer_norm(clip, (size,)) if kind == "large" else clip).logits[0]
        assert_close(logits[row, : frames[row]], expected)


def test_an_ordinary_loop_learns(tmp_path):
    write_pretrained(tmp_path / "model.pt")
    torch.manual_seed(0)
    model = load_model(tmp_path / "model.pt", "ab|", Regularisation(dropout=0.05)).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(30):
        logits, frames = model(CLIP)
        loss = ctc_loss(logits.log_softmax(-1).transpose(0, 1), torch.tensor([[4, 5]]), frames, [2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: load_model(folder, []), "empty"),
        (lambda folder: load_model(folder, "aba"), "'a' 2 times"),
        (lambda folder: load_model(folder, "a b"), "without spaces"),
        (lambda folder: load_model(folder)(CLIP[0]), r"\(batch, samples\)"),
        (lambda folder: load_model(folder)(CLIP.short()), "floating-point"),
        (lambda folder: load_model(folder)(CLIP[:, :9]), "one frame needs"),
        # transformers' attention mask, whose meaning is the opposite
        (lambda folder: load_model(folder)(CLIP, torch.ones_like(CLIP).long()), "True on padding"),
    ],
)
def test_bad_arguments(tmp_path, call, message):
    write_transformers(tmp_path)
    with pytest.raises(InputError, match=message):
        call(tmp_path)


def test_a_new_letter_starts_from_the_one_that_it_is_transliterated_with(pretrained, tmp_path):
    old = load_model(pretrained["base"], list("|RZE"))
    old.save(tmp_path / "old.pt")
    new = load_model(tmp_path / "old.pt", ["|", "r", "ř", "ж", "ε", "中", "q", "re"])
    before, after = old.w2v_encoder.proj, new.w2v_encoder.proj
    for symbol, source in {"r": "R", "ř": "R", "ж": "Z", "ε": "E"}.items():
        row, known = new.vocabulary.ids[symbol], old.vocabulary.ids[source]
        assert torch.equal(after.weight[row], before.weight[known])
        assert after.bias[row] == before.bias[known] - int(symbol != "r")
    for symbol in ("中", "q", "re"):
        assert not (before.weight == after.weight[new.vocabulary.ids[symbol]]).all(1).any()
