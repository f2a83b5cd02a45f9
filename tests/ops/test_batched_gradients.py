"""`torch.autograd.functional` with `vectorize=True`, which batches the output's gradient."""

import pytest
import torch
from torch.autograd.functional import hessian, jacobian

from axattn import axial_attention
from tests.support.layers import build_layer, each_layer, make_input


@each_layer
def test_vectorized_jacobian_of_modules(name):
    layer, x = build_layer(name), make_input(name, 4, 6, batch=2)

    def select_outputs(x):
        return layer(x).flatten()[::257]

    actual = jacobian(select_outputs, x, vectorize=True)
    torch.testing.assert_close(actual, jacobian(select_outputs, x))


def attend(q, rel_v):
    return axial_attention(q, q, q, axis=0, rel_v=rel_v).square()


def compute_hessian(inputs, vectorize):
    return hessian(lambda *inputs: attend(*inputs).sum(), inputs, vectorize=vectorize)


def compute_jacobian_penalty_gradient(inputs, vectorize):
    jacobians = jacobian(attend, inputs, create_graph=True, vectorize=vectorize)
    return torch.autograd.grad(sum(t.square().sum() for t in jacobians), inputs)


@pytest.mark.parametrize("compute", [compute_hessian, compute_jacobian_penalty_gradient])
def test_vectorized_second_derivatives(compute):
    shapes = (1, 3, 1, 2), (3, 2)
    inputs = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    torch.testing.assert_close(compute(inputs, True), compute(inputs, False))
