"""The memory estimate. `make bench` sets it beside the compiler's figure."""

from dataclasses import asdict, fields, replace
from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from tests.support import ROOT
from w2v_plugin.backends import backend_of
from w2v_plugin.batching.packing import Shape, pack
from w2v_plugin.batching.shapes import Hardware, plan_shapes
from w2v_plugin.checkpoints.from_fairseq import PUBLISHED
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.mms import MmsArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.encoders.omnilingual import OmnilingualArchitecture
from w2v_plugin.encoders.w2v_bert import BertArchitecture
from w2v_plugin.encoders.wavlm import WavLmArchitecture
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.settings import StepSettings

LARGE = PUBLISHED["large (LV-60, XLSR-53, XLS-R or MMS 300M, HuBERT)"]
FAMILIES = {
    "mms": MmsArchitecture(**asdict(PUBLISHED["XLS-R or MMS 1B, or HuBERT extra large"])),
    "omnilingual": OmnilingualArchitecture(),
    "w2v_bert": BertArchitecture(),
    "wavlm_base": WavLmArchitecture(),
    "wavlm_large": WavLmArchitecture(**asdict(LARGE)),
}


def model_of(device, architecture, symbols=32, regularisation=None):
    with torch.device("meta"):
        network = CtcNetwork(architecture, symbols, regularisation)
    return MemoryModel(
        network, StepSettings(backend=backend_of(device), dtype=torch.bfloat16, accumulates=True)
    )


def recipe(path):
    own = OmegaConf.load(path)
    shared = [ROOT / f"config/{name}.yaml" for name in own.defaults if isinstance(name, str)]
    return OmegaConf.merge(own, *map(OmegaConf.load, [*shared, ROOT / "config/device/tpu.yaml"]))


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_fits_a_tpu_core_with_its_own_batch(xla, path):
    cfg = recipe(path)
    sizes = FAMILIES.get(path.stem, LARGE if "large" in path.stem else Wav2VecArchitecture())
    options = {x.name: cfg.model[x.name] for x in fields(Regularisation) if x.name in cfg.model}
    regularisation, budget = Regularisation(**options), cfg.dataset.max_tokens // 320
    model = model_of(xla, sizes, 32, regularisation)
    read_speech = np.random.default_rng(0).triangular(100, 750, 860, 2000).astype(int)
    usual = []
    for longest in (860, 1230, 1750, 3000, budget - 1):  # the last is all that the recipe admits
        if path.stem == "wavlm_large" and longest > 3000:  # as docs/devices.md asks, over 60 s
            model = model_of(xla, sizes, 32, replace(regularisation, checkpoint_activations=True))
        frames = np.append(read_speech, min(longest, budget - 1))
        arguments = frames, frames // 3, budget, sizes, 3
        shapes = plan_shapes(
            *arguments, hardware=Hardware(128, 1, fits=partial(model.fits, limit=16e9))
        )
        assert max(model.estimate(shape).total for shape in shapes) < 16e9
        ours, free = (
            len(pack(frames, frames // 3, x, 1, 0)) for x in (shapes, plan_shapes(*arguments[:4]))
        )
        # An update has the audio that it has on any other device. A clip with a shape of its own
        # leaves the others' batches as they were without it.
        usual.append(free)
        assert ours <= 1.1 * (free if len(shapes) == 1 else max(free, usual[0]))


def test_it_grows_with_the_square_of_the_width_and_with_the_alphabet(xla):
    model = model_of(xla, Wav2VecArchitecture())
    narrow, wide = model.estimate(Shape(8, 512, 1, 8)), model.estimate(Shape(4, 1024, 1, 8))
    assert wide.attention == 2 * narrow.attention >= 4 * 12 * 4 * 1024**2
    larger = model_of(xla, Wav2VecArchitecture(), 5032).estimate(Shape(4, 1024, 1, 8))
    assert larger.loss - wide.loss >= 2 * 4 * 5000 * 4096  # the logits and their gradient
