"""Packed logits and gradients against stock fairseq and transformers on each clip alone."""

from types import SimpleNamespace

import numpy as np
import pytest
import soxr
import torch
import torch.nn.functional as F

from tests.support import speak, tiny_architecture
from w2v_plugin.backends import backend_of
from w2v_plugin.batching.batch import collate_audio, collate_targets, standardise
from w2v_plugin.batching.packing import Shape
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.ctc.packed import packed_ctc_loss
from w2v_plugin.encoders.network import CtcNetwork, checkpoint_layers
from w2v_plugin.nn.regularisation import Regularisation

SHAPE = Shape(rows=3, frames=120, slots=4, labels=16)
EVERYTHING = Regularisation(
    mask_prob=0.65,
    mask_channel_prob=0.5,
    mask_channel_length=4,
    layerdrop=0.1,
    activation_dropout=0.1,
)


def clip_rows():
    """Loud, faint, offset, upsampled and one-frame clips; the third row stays empty."""
    rng = np.random.default_rng(0)
    upsampled = soxr.resample(speak("abc", rng, 8000), 8000, 16000)
    noise = rng.normal(0, 1, 9999).astype(np.float32)
    return [[speak("abcde", rng), noise[:400], 0.01 * noise], [upsampled, 0.5 + 0.1 * noise[:7119]]]


def packed_logits(network, rows, shape=SHAPE, normalize=False):
    audio = collate_audio(rows, shape, network.architecture, normalize)
    logits = network(audio).cpu()
    return [
        logits[row, audio.starts[row, slot] :][: audio.lengths[row, slot]]
        for row, slot in audio.lengths.nonzero().tolist()
    ]


def stock_model(path, kind, **options):
    from fairseq.models.wav2vec.wav2vec2_asr import Wav2Vec2CtcConfig, Wav2VecCtc
    from omegaconf import OmegaConf

    fixed = {"normalize": kind == "large", "data": "", "ddp_backend": "legacy_ddp"}
    cfg = OmegaConf.structured(Wav2Vec2CtcConfig(w2v_path=str(path), **fixed, **options))
    return Wav2VecCtc.build_model(cfg, SimpleNamespace(target_dictionary=range(10))).eval()


def twin_of(stock, kind, **options):
    network = CtcNetwork(tiny_architecture(kind), 10, Regularisation(**options))
    network.load_state_dict(stock.w2v_encoder.state_dict())
    return network.eval()


def alone(stock, clip):
    return stock(source=torch.from_numpy(clip)[None], padding_mask=None)["encoder_out"][:, 0]


@pytest.mark.parametrize("kind", ["base", "large"])
@torch.no_grad()
def test_logits_equal_stock_fairseq(device, pretrained, kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock, rows = stock_model(pretrained[kind], kind), clip_rows()
    ours = packed_logits(twin_of(stock, kind).to(device), rows)
    for logits, clip in zip(ours, [*rows[0], *rows[1]], strict=True):
        torch.testing.assert_close(logits, alone(stock, clip), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["base", "large"])
@torch.no_grad()
def test_logits_equal_transformers(kind, tmp_path):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    from w2v_plugin.text.vocabulary import Vocabulary

    sizes, rows = tiny_architecture(kind), clip_rows()
    config = Wav2Vec2Config(
        vocab_size=10,
        hidden_size=sizes.dim,
        intermediate_size=sizes.ffn_dim,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        conv_dim=[16] * 7,
        conv_bias=sizes.conv_bias,
        feat_extract_norm=sizes.extractor_norm,
        do_stable_layer_norm=sizes.pre_norm,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    theirs = Wav2Vec2ForCTC(config).eval()
    theirs.save_pretrained(tmp_path)
    network = build_network(load_checkpoint(tmp_path), Vocabulary(tuple("0123456789"))).eval()
    network.proj.load_state_dict(theirs.lm_head.state_dict())
    for logits, clip in zip(packed_logits(network, rows), [*rows[0], *rows[1]], strict=True):
        expected = theirs(torch.from_numpy(clip)[None]).logits[0]
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_the_real_base_model_equals_transformers():
    from transformers import Wav2Vec2ForCTC

    name, rows = "facebook/wav2vec2-base-960h", clip_rows()
    theirs = Wav2Vec2ForCTC.from_pretrained(name).eval()
    ours = packed_logits(build_network(load_checkpoint(name)).eval(), rows, normalize=True)
    for logits, clip in zip(ours, [*rows[0], *rows[1]], strict=True):
        expected = theirs(torch.from_numpy(standardise(clip))[None]).logits[0]
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("kind", ["base", "large"])
def test_gradients_equal_stock_with_a_trained_extractor(pretrained, kind):
    stock, rows = stock_model(pretrained[kind], kind, feature_grad_mult=0.1), clip_rows()
    network = twin_of(stock, kind, feature_grad_mult=0.1)
    checkpoint_layers(network.layers)
    sum(logits.square().mean() for logits in packed_logits(network, rows)).backward()
    sum(alone(stock, clip).square().mean() for row in rows for clip in row).backward()
    for name, theirs in stock.w2v_encoder.named_parameters():
        ours = network.get_parameter(name).grad
        torch.testing.assert_close(ours, theirs.grad, rtol=1e-3, atol=1e-4, msg=name)


@pytest.mark.parametrize("kind", ["base", "large"])
@torch.no_grad()
def test_takes_stocks_padded_call(device, pretrained, kind):
    from w2v_plugin.plugin.model import ModelConfig, StaticWav2VecCtc

    stock, clips = stock_model(pretrained[kind], kind), clip_rows()[0]
    model = StaticWav2VecCtc(ModelConfig(), twin_of(stock, kind)).eval().to(device)
    source = torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, clips)], True, 7.0)
    output = model(source=source, padding_mask=source == 7.0)
    log_probs = model.get_normalized_probs(output, log_probs=True).cpu()
    assert len(log_probs) == len(alone(stock, clips[0]))
    for row, clip in enumerate(clips):
        expected = alone(stock, clip).log_softmax(-1)
        assert (~output["padding_mask"][row]).sum() == len(expected)
        torch.testing.assert_close(log_probs[: len(expected), row], expected, rtol=0, atol=1e-4)
        assert (log_probs[len(expected) :, row, 0] == 0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_a_half_precision_model_takes_an_fp32_batch_from_the_host(device, pretrained, dtype):
    network, rows = twin_of(stock_model(pretrained["base"], "base"), "base"), clip_rows()[:1]
    expected = packed_logits(network, rows)[0]
    logits = packed_logits(network.to(device, dtype), rows)[0]
    assert logits.dtype == dtype
    assert F.cosine_similarity(logits.float().flatten(), expected.flatten(), 0) > 0.995


def test_model_and_loss_compile_as_a_single_graph():
    torch.manual_seed(0)
    network, rows = CtcNetwork(tiny_architecture(), 10, EVERYTHING), clip_rows()
    checkpoint_layers(network.layers)
    audio = collate_audio(rows, SHAPE, network.architecture, False)
    labels = [[np.array([4, 5, 5]), np.array([6]), np.array([7])], [np.array([8]), None]]
    targets = collate_targets(labels, audio, SHAPE)

    def step(audio, targets):
        with torch.autocast("cpu", torch.float16):
            logits = network(audio)
        assert logits.dtype == torch.float16
        return packed_ctc_loss(logits.float().log_softmax(-1), targets).sum()

    results = []
    for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        loss = function(audio, targets)
        results.append([loss, *torch.autograd.grad(loss, network.w2v_model.mask_emb)])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_checkpointed_layers_draw_the_same_dropout_again(device):
    gradients = []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        settings = Regularisation(dropout=0.3, layerdrop=0.01)
        network = CtcNetwork(tiny_architecture(), 10, settings).to(device)
        checkpoint_layers(network.layers if checkpointed else [])
        audio, backend = (
            collate_audio(clip_rows(), SHAPE, network.architecture, False),
            backend_of(device),
        )
        with backend.seeded(backend.seed(1)):
            network(audio).square().sum().backward()
        gradients.append(network.w2v_model.encoder.layers[0].fc1.weight.grad.cpu())
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("skips", [False, True])
def test_layerdrop_drops_its_share_of_layers(skips):
    torch.manual_seed(0)
    network = CtcNetwork(tiny_architecture(), 10, Regularisation(layerdrop=0.25))
    network.w2v_model.skips_dropped_layers = skips
    audio = collate_audio([clip_rows()[0][1:2]], Shape(1, 8, 1, 8), network.architecture, False)
    weight, dropped = network.w2v_model.encoder.layers[1].fc1.weight, 0
    for _ in range(200):
        (gradient,) = torch.autograd.grad(network(audio).sum(), weight, materialize_grads=True)
        dropped += not gradient.any()
    assert 30 < dropped < 70
