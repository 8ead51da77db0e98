"""w2v-BERT's encoder. Letters are those of `nn.layout`."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.backends.kernels import compute_type, without_autocast
from w2v_plugin.encoders.encoder import Encoder
from w2v_plugin.encoders.w2v_bert import filterbank
from w2v_plugin.encoders.w2v_bert.config import BertArchitecture
from w2v_plugin.encoders.w2v_bert.conformer import AdapterLayer, ConformerLayer
from w2v_plugin.encoders.w2v_bert.filterbank import HOP, STACKED, WINDOW
from w2v_plugin.nn.layers import LayerNorm, Linear, dropout
from w2v_plugin.nn.layout import Layout, PackedAudio, count_to
from w2v_plugin.nn.regularisation import Regularisation

ADAPTER = "w2v_model.adapter."  # starts the names of its weights


class _Filterbanks:
    """`filterbank.filterbanks` on the device, for padded audio that no loader of ours has seen.

    It is no module, so that casting the model leaves its tables in float64.
    """

    def __init__(self, bands: int) -> None:
        self.transform = torch.from_numpy(filterbank.spectra(np.eye(WINDOW)).view(np.float64))
        self.triangles = torch.from_numpy(filterbank.triangles(bands).repeat(2, 0))

    def __call__(self, samples: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and the (R, 1) frames of the clips."""
        rows, device, spanned = len(samples), samples.device, -(-WINDOW // HOP)
        hops = F.pad(samples.double(), (0, (spanned - 1) * HOP)).view(rows, -1, HOP)
        count = hops.shape[1] - spanned + 1
        windows = torch.cat([hops[:, n : n + count] for n in range(spanned)], -1)[..., :WINDOW]
        with without_autocast(samples):
            energies = (windows @ self.transform.to(device)).square() @ self.triangles.to(device)
        logs = energies.clamp(min=filterbank.FLOOR).log()
        inside = (count_to(count, sizes) * HOP + WINDOW <= sizes[:, None])[..., None]
        own = inside.sum(1, keepdim=True)
        centred = (logs - (logs * inside).sum(1, keepdim=True) / own.clamp(min=1)) * inside
        variance = centred.square().sum(1, keepdim=True) / (own - 1).clamp(min=1)
        features = centred * torch.rsqrt(variance + filterbank.EPSILON)
        return features.float().view(rows, count // STACKED, -1), own[:, 0] // STACKED


class Bert(Encoder):
    def __init__(self, architecture: BertArchitecture, regularisation: Regularisation) -> None:
        super().__init__(architecture, regularisation)
        self.filterbanks = _Filterbanks(architecture.bands)
        self.layer_norm = LayerNorm(architecture.feature_dim, architecture.norm_eps)
        self.post_extract_proj = Linear(architecture.feature_dim, architecture.dim)
        layers = (ConformerLayer(architecture, regularisation) for _ in range(architecture.layers))
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        self.adapter = nn.ModuleList(
            AdapterLayer(architecture, regularisation) for _ in range(architecture.adapter_layers)
        )

    def forward(self, audio: PackedAudio) -> Tensor:
        features, lengths = audio.features, audio.inner_lengths
        if features is None or lengths is None:
            assert audio.samples is not None and audio.sizes is not None
            features, lengths = self.filterbanks(audio.samples, audio.sizes)
        x, layout = self.embed(features, audio.starts, lengths)
        x = self.run_layers(x, layout)
        for layer in self.adapter:  # LayerDrop leaves these alone: they set the frame rate
            x, layout = layer(x, layout)
        return x

    def embed(self, features: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Layout]:
        layout = Layout.of(starts * self.architecture.stride, lengths, features.shape[1])
        x = self.masked(self.post_extract_proj(self.layer_norm(features)), layout)
        layout = layout.for_attention(compute_type(x), biased=True)
        return dropout(x, self.regularisation.dropout, self.training), layout

    def regions(self) -> list[tuple[nn.Module, str]]:
        return [(self, "embed"), *((layer, "forward") for layer in self.adapter)]

    def output_adapter_weights(self) -> list[nn.Parameter]:
        return list(self.adapter.parameters())
