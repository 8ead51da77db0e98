"""XLA's loop over the layers, against the same layers one after another."""

from dataclasses import asdict, replace

import pytest
import torch

from benchmarks import hlo
from w2v_plugin.backends import backend_of
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.mms import MmsArchitecture
from w2v_plugin.encoders.network import CtcNetwork, checkpoint_layers
from w2v_plugin.encoders.w2v_bert import BertArchitecture
from w2v_plugin.encoders.wavlm import WavLmArchitecture
from w2v_plugin.nn.layout import Layout
from w2v_plugin.nn.regularisation import Regularisation

slow = pytest.mark.slow
SIZES = {"dim": 8, "ffn_dim": 12, "heads": 2, "layers": 3}
BASE = Wav2VecArchitecture(((4, 10, 5),), pos_kernel=4, pos_groups=2, **SIZES)
WAVLM, MMS = WavLmArchitecture(**asdict(BASE)), MmsArchitecture(**asdict(BASE) | {"pre_norm": True})
BERT = BertArchitecture(**SIZES, taps=3, left=4, right=2)
RANDOM = {"layerdrop": 0.3, "dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2}


def network_of(sizes, device, **settings):
    torch.manual_seed(0)
    network = CtcNetwork(sizes, 4, Regularisation(**settings))
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    checkpoint_layers(network.layers if network.regularisation.checkpoint_activations else [])
    return network.to(device)


def trace(network, device, half=False):
    """The layers' output, the next random number, and every gradient."""
    torch.manual_seed(1)
    backend, encoder = backend_of(device), network.w2v_model
    places = torch.tensor([[[0, 6], [0, 0]], [[5, 4], [11, 0]]], dtype=torch.int32).to(device)
    layout = Layout.of(*places, 12).for_attention(torch.float32)
    x, by_y = (torch.randn(2, 12, 8).to(device) for _ in range(2))
    x.requires_grad_(not network.regularisation.freeze_layers)
    is_wavlm = isinstance(network.architecture, WavLmArchitecture)
    shared = [torch.randn(2, 23).to(device).requires_grad_()] if is_wavlm else []
    network.zero_grad()
    with backend.seeded(backend.seed(0)):
        with torch.autocast(device.type, torch.bfloat16, half):
            y = encoder.run_layers(x, layout, *shared) * layout.used[..., None]
        later = backend.kernels.uniform((2,), device)
    if y.requires_grad:
        y.backward(by_y)
    leaves = x, *shared, *network.layers.parameters()
    return [y.detach(), later, *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def run(network, device, **options):
    results = trace(network, device, **options)
    backend_of(device).finish_step()
    return backend_of(device).to_host(results)


@pytest.mark.parametrize(
    "sizes,settings,half",
    [
        pytest.param(WAVLM, {}, False, marks=slow, id="wavlm"),
        pytest.param(BASE, {"freeze_layers": 1}, True, marks=slow, id="frozen-bf16"),
        pytest.param(MMS, {}, False, marks=slow, id="adapters"),
        pytest.param(
            replace(BERT, layers=2), {"checkpoint_activations": True}, False, marks=slow, id="bert"
        ),
    ],
)
def test_the_loop_draws_and_computes_as_unrolled_layers_do(xla, sizes, settings, half):
    network = network_of(sizes, xla, **RANDOM, **settings)
    rolled = run(network, xla, half=half)
    network.w2v_model.rolls_layers = False
    unrolled = run(network, xla, half=half)
    assert sum(bool(x.any()) for x in unrolled[2:]) > 5  # LayerDrop has left a trained layer
    tolerance = 0.05 if half else 1e-4
    torch.testing.assert_close(rolled, unrolled, rtol=tolerance, atol=tolerance)


def test_the_loop_has_the_results_and_gradients_of_eager_mode(xla):
    cpu = torch.device("cpu")
    ours, eager = (run(network_of(WAVLM, device), device) for device in (xla, cpu))
    del ours[1], eager[1]
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-4)


def program(network, device):
    import torch_xla

    return torch_xla._XLAC._get_xla_tensors_hlo(trace(network, device))


@pytest.mark.parametrize("sizes", [BASE, BERT], ids=["wav2vec2", "bert"])
def test_the_program_has_one_layers_products_at_any_depth(xla, sizes):
    def products(layers, rolled):
        network = network_of(replace(sizes, layers=layers), xla, **RANDOM)
        network.w2v_model.rolls_layers = rolled
        return sum(x.kind == "dot" for x in hlo.instructions(program(network, xla)))

    assert products(2, True) == products(5, True) == products(2, False) / 2


def test_a_second_trace_needs_no_compilation(xla):
    import torch_xla

    network = network_of(BASE, xla, **RANDOM)
    first, second = (torch_xla._XLAC._get_graph_hash(trace(network, xla)) for _ in range(2))
    assert first == second
