"""The tuned kernels under the real base model, in the recipes' precision."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import speak
from w2v_plugin.backends import backend_of
from w2v_plugin.backends.kernel_checks import largest_error
from w2v_plugin.batching.batch import collate_audio, collate_targets
from w2v_plugin.batching.packing import Shape
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.ctc.packed import packed_ctc_loss
from w2v_plugin.nn.layout import Layout

pytestmark = pytest.mark.slow


def test_bf16_is_as_near_to_fp32_as_with_the_plain_kernels(tuned):
    network = build_network(load_checkpoint("facebook/wav2vec2-base-960h")).eval().to(tuned)
    rng, shape, backend = np.random.default_rng(0), Shape(1, 320, 2, 64), backend_of(tuned)
    clips = [speak("abcde|" * 3, rng), speak("edcba|" * 2, rng)]
    audio = collate_audio([clips], shape, network.architecture, normalize=True)
    labels = rng.integers(1, 32, (2, 30))
    targets = collate_targets([list(labels)], audio, shape)
    used = Layout.of(audio.starts, audio.lengths, shape.frames).used.to(tuned)

    def logits(dtype):
        with backend.autocast(dtype):
            return network(audio)

    with torch.no_grad():
        exact, dense = (logits(dtype)[used] for dtype in (torch.float32, torch.bfloat16))
    backend.kernels.flex_shapes = {(1, 320)}
    (found := logits(torch.bfloat16)).retain_grad()
    assert largest_error([found.detach()[used]], [exact]) < 2 * largest_error([dense], [exact])

    losses = packed_ctc_loss(found, targets, normalize=True)
    losses.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in network.layers.parameters())
    own = found.detach()[used].cpu().double().requires_grad_()
    padded = torch.nn.utils.rnn.pad_sequence(own.log_softmax(-1).split(audio.lengths[0].tolist()))
    expected = F.ctc_loss(
        padded, torch.tensor(labels), audio.lengths[0].tolist(), [30, 30], 0, "none"
    )
    expected.sum().backward()
    torch.testing.assert_close(losses[0].cpu(), expected.float())
    torch.testing.assert_close(found.grad[used].cpu().double(), own.grad, rtol=2**-7, atol=5e-5)
