"""axattn imports and stays correct without the private names of torch that it uses."""

import importlib.util
from unittest import mock

import pytest
import torch

import axattn
from axattn import _compat
from axattn.testing import ReferenceChecker, run_forward_backward
from tests.support.backends import CPU


@pytest.fixture(autouse=True)
def use_fallbacks(monkeypatch):
    """Loads `_compat` again while every lookup fails. torch itself still needs the names."""
    spec = importlib.util.spec_from_file_location("fallbacks", _compat.__file__)
    fallbacks = importlib.util.module_from_spec(spec)
    with mock.patch("operator.attrgetter", lambda *paths: mock.Mock(side_effect=AttributeError)):
        spec.loader.exec_module(fallbacks)
    assert not fallbacks.can_bypass_dispatcher([torch.zeros(1)])
    for name, value in vars(fallbacks).items():
        if not name.startswith("_"):
            monkeypatch.setattr(_compat, name, value)


def test_forward_and_backward_with_an_in_place_operation():
    def compute_windowed_attention(q, table):
        return axattn.bias_attention(q, q, q, table=table, window=3, shift=1).relu_()

    q, table = torch.randn(2, 5, 4, 2, 4), torch.randn(2, 5, 5)
    arguments, grad_out = (
        {"q": q.requires_grad_(), "table": table.requires_grad_()},
        torch.randn_like(q),
    )
    with CPU():
        results = run_forward_backward(compute_windowed_attention, arguments, grad_out)
    ReferenceChecker(arguments, grad_out, compute_windowed_attention).check(results)


def test_vectorized_jacobian():
    def compute_attention(q):
        return axattn.axial_attention(q, q, q, axis=0)

    q = torch.randn(1, 3, 1, 2)
    expected = torch.autograd.functional.jacobian(compute_attention, q)
    torch.testing.assert_close(
        torch.autograd.functional.jacobian(compute_attention, q, vectorize=True), expected
    )


def test_hook_on_a_child_takes_effect():
    layer, x = axattn.AxialDeepLabAttention(16, 2, axis=0).eval(), torch.randn(2, 16, 3, 4)
    expected = 2 * layer(x)
    layer.bn_output.register_forward_hook(lambda module, inputs, output: 2 * output)
    torch.testing.assert_close(layer(x), expected)
