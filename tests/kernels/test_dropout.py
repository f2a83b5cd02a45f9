"""Attention dropout: one mask in every backend, drawn from torch's generator."""

import random
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from axattn import (
    AxialAttention2d,
    PositionBiasAttention2d,
    SpatialReductionAttention,
    axial_attention,
    bias_attention,
    sr_attention,
)
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, Case, draw_case
from tests.support.backends import CPU, TRITON
from tests.support.example_counts import get_example_count


def with_seeded_dropout(function=axial_attention, dropout_p=0.3):
    def call(**arguments):
        torch.manual_seed(1)
        return function(**arguments, dropout_p=dropout_p)

    return call


@pytest.mark.parametrize("seed", range(get_example_count(4)))
def test_cpu(cpu_build, seed):
    case = draw_case(random.Random(seed), [7, 17, 70], [4, 3, 17], max_sequence_count=40)
    cpu_build.check(*case.build(), with_seeded_dropout())


@pytest.mark.parametrize("seed", range(get_example_count(2)))
def test_triton(seed):
    case = draw_case(random.Random(seed), [7, 35], [4, 17], 3 if TRITON.is_emulated else 200)
    TRITON.check(*case.build(TRITON.device), with_seeded_dropout())


@pytest.mark.parametrize(
    "function, queries, keys",
    [
        (partial(bias_attention, window=(2, 3), shift=1), (3, 5), (3, 5)),
        (sr_attention, (70,), (5,)),
    ],
    ids=["windows", "few keys"],
)
def test_bias_attention_and_sr_attention(kernel, function, queries, keys):
    q, grad_out = torch.randn(2, 1, *queries, 2, 4, device=kernel.device)
    k, v = torch.randn(2, 1, *keys, 2, 4, device=kernel.device)
    arguments = {name: t.requires_grad_() for name, t in zip("qkv", (q, k, v), strict=True)}
    kernel.check(arguments, grad_out, with_seeded_dropout(function))


def test_mask_is_independent_with_probability_dropout_p():
    q, v = torch.zeros(4, 8, 64, 4, 1), torch.eye(64)[:, None].expand(4, 8, 64, 4, 64)
    with CPU():
        first, second = (64 * axial_attention(q, q, v, axis=1, dropout_p=0.25) for _ in range(2))
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    tolerance = 4 * first.numel() ** -0.5
    assert first.mean() == pytest.approx(1, abs=tolerance)
    for other in (second, *(first.roll(1, dim) for dim in range(5)), first.roll((1, 1), (2, 4))):
        assert torch.corrcoef(torch.stack([first, other]).flatten(1))[0, 1].abs() < tolerance


def test_second_derivatives_use_the_same_mask():
    def compute_penalty_gradient(**arguments):
        out = with_seeded_dropout()(**arguments)
        return torch.autograd.grad(out.square().sum(), arguments["q"], create_graph=True)[0]

    arguments, grad_out = Case(
        grid=(2, 5), head_dim_v=4, optional_inputs=ALL_INPUTS, dtype=torch.float64
    ).build()
    with CPU(allow_reference=True):
        results = run_forward_backward(compute_penalty_gradient, arguments, grad_out)
    ReferenceChecker(arguments, grad_out, compute_penalty_gradient).check(results)


@pytest.mark.parametrize(
    "build_layer",
    [AxialAttention2d, partial(PositionBiasAttention2d, window=3), SpatialReductionAttention],
)
def test_layer_applies_dropout_only_in_training_and_recomputes_the_mask(kernel, build_layer):
    layer = build_layer(4, 1, dropout=0.5, device=kernel.device)
    x = torch.randn(1, 4, 2, 3, device=kernel.device, requires_grad=True)

    def run_step(function):
        torch.manual_seed(1)
        return run_forward_backward(lambda x: function(x), {"x": x}, x.detach())

    with kernel():
        trained = run_step(layer)
        recomputed = run_step(partial(checkpoint, layer, use_reentrant=False))
        torch.testing.assert_close(recomputed, trained, rtol=0, atol=0)
        assert torch.equal(layer.eval()(x), layer(x)) and not torch.equal(layer(x), trained["out"])


@pytest.mark.parametrize(
    "dropout_p, error", [(1.0, ValueError), (-0.1, ValueError), (None, TypeError)]
)
def test_invalid_dropout_probability(dropout_p, error):
    with pytest.raises(error, match="dropout_p must"):
        axial_attention(**Case().build()[0], dropout_p=dropout_p)
    with pytest.raises(error, match="dropout must"):
        AxialAttention2d(8, dropout=dropout_p)
