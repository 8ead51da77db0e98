"""Each family, packed here, against transformers on each clip alone."""

import copy

import numpy as np
import pytest
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.encoders.models import KINDS, Theirs, write
from tests.support import speak
from w2v_plugin import load_model
from w2v_plugin.backends import backend_of, cpu
from w2v_plugin.backends.biases import BandBias, GatedBias
from w2v_plugin.batching.batch import collate_audio
from w2v_plugin.batching.packing import Shape
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.encoders.families import converter_for
from w2v_plugin.encoders.w2v_bert import BertArchitecture
from w2v_plugin.nn.layout import Layout
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.train.tuning import choose_attention

SHAPE = Shape(rows=3, frames=120, slots=4, labels=16)
TOLERANCE = 5e-4  # the random weights, and so the rounding, vary with transformers' version


def clip_rows(sizes=None):
    """Odd and even numbers of windows and of frames, a single frame, and an empty third row."""
    rng = np.random.default_rng(0)
    upsampled = soxr.resample(speak("abc", rng, 8000), 8000, 16000)
    noise = rng.normal(0, 1, 9999).astype(np.float32)
    shortest = max(719, sizes.receptive_field if sizes else 0)
    first = [speak("abcde", rng)[:12_000], noise[:shortest], 0.01 * noise[:8240], noise[:4080]]
    return [first, [upsampled, 0.5 + 0.1 * noise[:7119], noise[:6800]]]


def clips(sizes):
    return [clip for row in clip_rows(sizes) for clip in row]


def ours_of(folder, device="cpu"):
    """With every weight trained."""
    checkpoint = load_checkpoint(folder)
    extractor = float(checkpoint.architecture.has_extractor)
    everything = Regularisation(feature_grad_mult=extractor, adapters_only=False)
    return build_network(checkpoint, None, everything).eval().to(device), checkpoint.normalize


def assert_same_numbers(folder, device="cpu"):
    theirs, (network, normalize) = Theirs(folder), ours_of(folder, device)
    sizes = network.architecture
    audio = collate_audio(clip_rows(sizes), SHAPE, sizes, normalize)
    used, logits = Layout.of(audio.starts, audio.lengths, SHAPE.frames).used, network(audio)
    ((logits * used[..., None].to(device)).square().sum() / 100).backward()
    backend_of(torch.device(device)).finish_step()
    expected = [theirs.logits(clip) for clip in clips(sizes)]
    (torch.cat(expected).square().sum() / 100).backward()
    assert audio.lengths[audio.lengths > 0].tolist() == [*map(len, expected)]
    torch.testing.assert_close(logits.cpu()[used], torch.cat(expected), rtol=0, atol=TOLERANCE)
    gradients = {name: x.grad.cpu() for name, x in network.named_parameters() if x.grad is not None}
    torch.testing.assert_close(
        converter_for(network.architecture).their_weights(gradients),
        {
            name.replace("parametrizations.weight.original0", "weight_g").replace(
                "parametrizations.weight.original1", "weight_v"
            ): weight.grad
            for name, weight in theirs.model.named_parameters()
            if weight.grad is not None
        },
        rtol=1e-3,
        atol=TOLERANCE,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients(folder_of, kind):
    assert_same_numbers(folder_of(kind))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_logits_and_gradients_on_xla(folder_of, kind, xla):
    assert_same_numbers(folder_of(kind), xla)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_on_a_gpu(folder_of, kind, cuda):
    assert_same_numbers(folder_of(kind), cuda)


@pytest.mark.parametrize("kind", ["w2v_bert", "wavlm_base", "parakeet", "granite"])
@pytest.mark.parametrize("way", ["whole rows", "a head at a time"])
def test_the_other_ways_of_biased_attention(folder_of, kind, way, monkeypatch):
    if way == "whole rows":  # as on a GPU, and when compiled
        monkeypatch.delattr(cpu.CpuKernels, "attend_biased")
    else:
        monkeypatch.setattr(cpu, "_MOST_SCORES", 1)
    assert_same_numbers(folder_of(kind))


@pytest.mark.parametrize(
    "kind",
    [
        "w2v_bert_adapter",
        "wavlm_base",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("w2v_bert", "parakeet", "granite")),
    ],
)
def test_flex_attention_with_the_bias_as_a_score_function(folder_of, kind, tuned, monkeypatch):
    backend, (network, _) = backend_of(tuned), ours_of(folder_of(kind), tuned)
    assert choose_attention(backend, network.layers[0].self_attn, torch.float32, [(2, 130)]).tuned
    strides = network.architecture.attention_strides
    backend.kernels.flex_shapes = {(SHAPE.rows, SHAPE.frames * x) for x in strides}
    monkeypatch.setattr(type(backend.kernels), "attend_biased", None)
    assert_same_numbers(folder_of(kind), tuned)


@pytest.mark.parametrize("kind,bias", [("w2v_bert", BandBias), ("wavlm_base", GatedBias)])
@pytest.mark.slow
def test_a_score_function_without_a_gradient_fails_its_check(
    folder_of, kind, bias, tuned, monkeypatch, request
):
    def at(own, *place, usual=bias.at):
        value = usual(own, *place)
        return value.detach() + 0 * value

    monkeypatch.setattr(bias, "at", at)
    torch.compiler.reset()  # flex traces its score function even in eager mode
    request.addfinalizer(torch.compiler.reset)
    backend, layer = backend_of(tuned), ours_of(folder_of(kind), tuned)[0].layers[0].self_attn
    assert "is off by" in choose_attention(backend, layer, torch.float32, [(2, 130)]).text


@pytest.mark.parametrize(
    "kind,changes",
    [
        ("w2v_bert", {"left_max_position_embeddings": 64, "right_max_position_embeddings": 8}),
        ("w2v_bert_adapter", {"num_adapter_layers": 2, "conv_depthwise_kernel_size": 5}),
        ("wavlm_large", {"num_buckets": 320, "max_bucket_distance": 800}),
        ("parakeet", {"scale_input": False, "conv_kernel_size": 3}),
        ("granite", {"context_size": 128, "max_position_embeddings": 512, "num_hidden_layers": 5}),
    ],
)
def test_other_sizes(tmp_path, kind, changes):
    assert_same_numbers(write(tmp_path, kind, **changes))


@torch.no_grad()
def test_wavlms_published_buckets_up_to_the_farthest(tmp_path):
    folder = write(tmp_path, "wavlm_base", num_buckets=320, max_bucket_distance=800)
    found = ours_of(folder)[0].w2v_model.rel_attn_embed(torch.zeros(1, 900, dtype=torch.int32))
    expected = Theirs(folder).model.wavlm.encoder.layers[0].attention.compute_bias(900, 900)
    assert torch.equal(found, torch.cat([expected[:, -1, :-1], expected[:, 0]], 1))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_load_model_takes_padded_raw_audio(folder_of, kind):
    theirs, model = Theirs(folder_of(kind)), load_model(folder_of(kind))
    own = clips(model.w2v_encoder.architecture)
    source = torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, own)], True, 7.0)
    logits, lengths = model(source, source == 7.0)
    found = [row[:length] for row, length in zip(logits, lengths, strict=True)]
    expected = [theirs.logits(clip) for clip in own]
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)
    assert logits.shape[1] == lengths.max()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(720, 50_000), st.floats(-4, 0), st.floats(-0.5, 0.5))
def test_filterbanks_equal_transformers(size, loudness, offset):
    from transformers import SeamlessM4TFeatureExtractor

    clip = (np.random.default_rng(size).normal(offset, 10**loudness, size)).astype(np.float32)
    theirs = SeamlessM4TFeatureExtractor()(clip, sampling_rate=16000)
    expected = theirs.input_features[theirs.attention_mask == 1]
    np.testing.assert_allclose(BertArchitecture().features(clip), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("kind", ["parakeet", "granite"])
def test_log_mel_features_equal_transformers(folder_of, kind):
    extractor = Theirs(folder_of(kind)).processor.feature_extractor
    sizes = load_checkpoint(folder_of(kind)).architecture

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(st.integers(7, 300), st.sampled_from([0, 1, 39, 159]), st.floats(-3, 0))
    def check(hops, rest, loudness):
        size = 160 * hops + rest
        clip = np.random.default_rng(size).normal(0, 10**loudness, size).astype(np.float32)
        theirs = extractor(clip, sampling_rate=16000, return_tensors="pt")
        expected = theirs.input_features[theirs.attention_mask == 1]
        np.testing.assert_allclose(sizes.features(clip), expected, rtol=0, atol=2e-3)

    check()


@pytest.mark.parametrize("kind", ["parakeet", "granite"])
@torch.no_grad()
def test_batch_norm_ignores_the_batch_in_training(folder_of, kind):
    network, _ = ours_of(folder_of(kind))
    sizes, before = network.architecture, copy.deepcopy(network.state_dict())
    rows = clip_rows(sizes)
    together = network.train()(collate_audio(rows, SHAPE, sizes, False))
    alone = collate_audio([rows[0][:1]], SHAPE, sizes, False)
    own = slice(int(alone.lengths[0, 0]))
    torch.testing.assert_close(together[0, own], network.eval()(alone)[0, own])
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@torch.no_grad()
def test_parakeets_large_logits_keep_their_differences_in_bf16(folder_of):
    network, _ = ours_of(folder_of("parakeet"))
    network.proj.weight += 30 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    hidden = torch.randn(1, 50, 32, generator=torch.Generator().manual_seed(1))
    exact = network.classify(hidden)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network.classify(hidden).float()
    assert exact.abs().max() > 200
    torch.testing.assert_close(rounded.log_softmax(-1), exact.log_softmax(-1), rtol=0, atol=0.05)


def test_digital_silence_has_features_of_zero():
    assert np.abs(BertArchitecture().features(np.zeros(4000, np.float32))).max() < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_without_clips_reaches_every_weight(folder_of, kind):
    """A rank can get one at the end of an epoch, and the others wait for all its gradients."""
    network, normalize = ours_of(folder_of(kind))
    (0 * network(collate_audio([], SHAPE, network.architecture, normalize))).sum().backward()
    trained = {name: x.grad for name, x in network.named_parameters() if x.requires_grad}
    assert [name for name, grad in trained.items() if grad is None or grad.any()] == []
