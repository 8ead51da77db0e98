"""The precision that XLA's products ask for. Only a TPU acts on it, so these read the HLO."""

import re

import pytest
import torch
import torch.nn.functional as F

from benchmarks import hlo
from tests.backends.test_kernels import assert_agree, attention_on, plain_attention
from w2v_plugin.backends import backend_of


@pytest.fixture
def highest(xla):
    from torch_xla.backends import set_mat_mul_precision

    set_mat_mul_precision("highest")
    yield
    set_mat_mul_precision("default")


def precisions(function, device, *shapes):
    """That of each product, forwards and backwards."""
    import torch_xla

    leaves = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    y = function(*leaves)
    outputs = [y, *torch.autograd.grad(y, leaves, y.detach())]
    text = torch_xla._XLAC._get_xla_tensors_hlo(outputs)
    products = (x.rest for x in hlo.instructions(text) if x.kind == "dot")
    return ["".join(re.findall(r"operand_precision=\{(\w+)", x)) or "default" for x in products]


def test_products_have_the_default_precision(xla):
    found = precisions(backend_of(xla).kernels.linear, xla, (2, 5, 4), (3, 4), (3,))
    assert found == ["default"] * 3


@pytest.mark.usefixtures("highest")
def test_products_follow_the_setting(xla):
    for ours, plain, shapes in (
        (backend_of(xla).kernels.linear, F.linear, [(2, 5, 4), (3, 4), (3,)]),
        (attention_on(xla), plain_attention, [(2, 16, 3, 4)] * 3),
    ):
        assert set(precisions(ours, xla, *shapes)) == {"highest"}
        assert_agree(ours, plain, xla, *shapes)


def test_take_does_not_round_fp32(xla):
    from torch_xla.backends import get_mat_mul_precision

    index = torch.tensor([[0, 0, 2, 1, 2], [1, 1, 1, 0, 2]])

    def take(x):
        return backend_of(xla).kernels.take(x, index.to(xla))

    assert precisions(take, xla, (2, 3, 4)) == ["highest"] * 2
    assert get_mat_mul_precision() == "default"
    assert_agree(take, lambda x: x[torch.arange(2)[:, None], index], xla, (2, 3, 4))
