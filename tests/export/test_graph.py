"""The ONNX graph of each family against transformers, and its quantisation."""

import numpy as np
import pytest
import torch

from tests.decode.models import noise
from tests.encoders import models
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.export import to_onnx

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
ir = pytest.importorskip("onnx_ir")

GROUP_NORM = {"feat_extract_norm": "group", "do_stable_layer_norm": False}
CASES = {
    **{kind: (kind, {}) for kind in models.KINDS},
    "base": ("xls_r", {**GROUP_NORM, "hidden_act": "gelu_new"}),
    "other convolutions": (
        "xls_r",
        {
            **GROUP_NORM,
            "conv_dim": (6, 9, 12),
            "conv_kernel": (16, 7, 4),
            "conv_stride": (8, 5, 4),
            "num_conv_pos_embeddings": 7,
        },
    ),
}


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def logits(session, audio):
    return session.run(None, {"audio": audio[None]})[0][0]


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def upsampled(seconds):
    """Noise with an offset, whose upper half of the spectrum lies 80 dB below the rest."""
    spectrum = np.fft.rfft(noise(seconds))
    spectrum[len(spectrum) // 2 :] *= 1e-4
    return (np.fft.irfft(spectrum) + 0.05).astype("f")


@pytest.fixture(scope="module", params=CASES)
def written(request, tmp_path_factory):
    kind, changes = CASES[request.param]
    source = models.write(tmp_path_factory.mktemp("model"), kind, **changes)
    checkpoint, out = load_checkpoint(source), tmp_path_factory.mktemp("onnx")
    to_onnx.write(checkpoint, checkpoint.vocabulary, out, from_audio=True)
    return models.Theirs(source), checkpoint.architecture, out


def test_the_graph_gives_the_logits_of_transformers(written):
    theirs, sizes, out = written
    session, shortest = session_of(out / "model.onnx"), sizes.receptive_field
    for samples in (0, 1, shortest - 1):
        assert len(logits(session, noise(samples / 16000))) == 0
    assert len(logits(session, noise(shortest / 16000))) == 1
    # The most that the extractor takes at once, a frame more, and several such stretches.
    lengths = (shortest + 25 * sizes.hop - 1, shortest + 25 * sizes.hop, 33_333)
    with_pause = np.concatenate([noise(0.5), np.zeros(9000, "f"), noise(0.3, 1)])
    for audio in (*(noise(n / 16000) for n in lengths), upsampled(1), with_pause):
        np.testing.assert_allclose(logits(session, audio), theirs.logits(audio).detach(), atol=2e-3)


def test_int8_is_close_and_runs_anywhere(written, tmp_path):
    theirs, _, out = written
    (path := tmp_path / "model.onnx").write_bytes((out / "model.onnx").read_bytes())
    to_onnx.quantise(tmp_path)
    onnx.checker.check_model(path, full_check=True)
    graph, session = onnx.load(path).graph, session_of(path)
    assert {node.domain for node in nodes(graph)} == {""}
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    assert {x.dtype.name for x in constants.values()} == {"float32", "int64", "int8"}
    assert not [x for x in nodes(graph) if x.op_type == "MatMul" and x.input[1] in constants]
    largest = max(np.abs(x.astype(int)).max() for x in constants.values() if x.dtype == np.int8)
    assert 2 * 255 * largest < 2**15  # as x86 adds two products without VNNI

    expected = theirs.logits(noise(2)).detach().numpy()
    assert np.abs(logits(session, noise(2)) - expected).mean() < 0.05 * expected.std()
    assert np.isfinite(logits(session, np.zeros(8000, "f"))).all()
    assert len(logits(session, np.zeros(0, "f"))) == 0


def test_int8_keeps_quiet_rows_and_channels():
    """One channel is 20 times as loud as the rest, and one row a million times as another."""
    from w2v_plugin.export.graph import int8
    from w2v_plugin.export.graph.builder import Builder

    draw = np.random.default_rng(0)
    x = draw.normal(size=(64, 256)) * np.logspace(-3, 3, 64)[:, None]
    weight = draw.normal(size=(256, 128))
    x[:, 0] *= 20
    weight[1] *= 20
    x[5], weight[:, 5] = 0, 0
    source = Builder().input("x", x.shape)
    model = source.builder.model(source, source @ torch.tensor(weight), "y", (64, 128))
    int8.quantise(model)
    (y,) = session_of(ir.to_proto(model).SerializeToString()).run(None, {"x": x.astype("f")})
    errors, sizes = (np.linalg.norm(part, axis=1) for part in (y - x @ weight, x @ weight))
    assert (errors <= 0.05 * sizes).all()
