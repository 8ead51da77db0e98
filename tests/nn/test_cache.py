"""The feature cache serves what the extractor would compute now, or nothing."""

import pytest
import torch

from tests.nn.test_network import SHAPE, clip_rows
from tests.support import tiny_architecture
from w2v_plugin.data.collate import collate_audio
from w2v_plugin.nn.cache import FeatureCache, clip_keys
from w2v_plugin.nn.extractor import Extractor
from w2v_plugin.nn.layout import Layout


@pytest.fixture(params=["base", "large"])
def cache(request):
    architecture = tiny_architecture(request.param)
    return FeatureCache(Extractor(architecture).requires_grad_(False), architecture, 10**9)


def extractions(cache, rows, normalize=False, atol=1e-4):
    """Checks the cache's answer against the extractor's, and says if it had to extract."""
    audio, calls = collate_audio(rows, SHAPE, cache.architecture, normalize), []
    hook = cache.extractor.conv_layers[-1].register_forward_hook(lambda *_: calls.append(1))
    served = cache.features(audio, clip_keys(audio, cache.architecture))
    hook.remove()
    used = Layout.of(audio.starts, audio.lengths, SHAPE.frames).used
    fresh = cache.extractor(audio.to(served.device)).to(served.dtype)
    torch.testing.assert_close(served[used], fresh[used], rtol=0, atol=atol)
    return len(calls)


def test_clips_are_found_again_in_any_place(cache):
    rows = clip_rows()
    assert extractions(cache, rows)
    assert not extractions(cache, [rows[1][::-1], [], rows[0][::-1]])


def test_on_a_gpu(cache, cuda):
    cache.extractor.to(cuda)
    assert extractions(cache, clip_rows(), atol=1e-2)
    assert not extractions(cache, clip_rows()[::-1], atol=1e-2)


def test_nothing_stale_is_served(cache):
    rows = clip_rows()
    extractions(cache, rows)
    rows[0][0][1000] += 0.5
    assert extractions(cache, rows) == 1
    assert extractions(cache, rows, normalize=True)
    cache.extractor.conv_layers[3][0].weight.mul_(1.5)
    assert extractions(cache, rows)
    cache.extractor.load_state_dict(Extractor(cache.architecture).state_dict())
    assert extractions(cache, rows)
    with torch.autocast("cpu", torch.bfloat16):
        assert extractions(cache, rows, atol=0.2)


def test_the_limit_holds(cache):
    cache.limit = 4000
    assert extractions(cache, clip_rows()) > extractions(cache, clip_rows()) > 0
    assert 0 < cache.size <= 4000
