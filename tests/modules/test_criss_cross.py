"""criss_cross_attention against its definition, and the module against CCNet's golden file."""

import itertools
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from axattn import CrissCrossAttention, criss_cross_attention
from axattn.testing import run_forward_backward
from axattn.testing.cases import Case, draw_case
from tests.support.backends import CPU, REFERENCE, TRITON
from tests.support.example_counts import get_example_count
from tests.support.parity import assert_matches_golden

TERMS = "scale", "mask"


def build_arguments(case, device="cpu"):
    arguments, grad_out = case.build(device)
    return {name: arguments[name] for name in arguments.keys() & {*"qkv", *TERMS}}, grad_out


def compute_dense_reference(q, k, v, scale, mask):
    coordinates = torch.tensor(list(itertools.product(*map(range, q.shape[1:-2]))))
    is_valid = mask.flatten(1)[:, None]
    is_attended = (
        ((coordinates != coordinates[:, None]).sum(-1) <= 1)
        & is_valid[..., None]
        & is_valid[:, :, None]
    )
    scores = torch.einsum("bihc,bjhc,h->bhij", q.flatten(1, -3), k.flatten(1, -3), scale)
    p = scores.masked_fill(~is_attended, -1e300).softmax(-1) * is_attended
    return torch.einsum("bhij,bjhc->bihc", p, v.flatten(1, -3)).reshape(v.shape)


@pytest.mark.parametrize("grid", [(7,), (4, 5), (1, 6), (6, 1), (2, 3, 4)])
def test_reference_backend_matches_definition(grid):
    arguments = build_arguments(Case(grid=grid, dtype=torch.float64, optional_inputs=TERMS))
    expected = run_forward_backward(compute_dense_reference, *arguments)
    torch.testing.assert_close(REFERENCE.run(*arguments, criss_cross_attention), expected)


@settings(max_examples=get_example_count(7))
@given(rng=st.randoms())
def test_cpu_matches_reference(cpu_build, rng):
    case = draw_case(rng, [7, 1, 2, 33], [4, 1, 3, 17, 64], 40, TERMS)
    cpu_build.check(*build_arguments(case), criss_cross_attention)


@pytest.mark.parametrize("seed", range(get_example_count(2)))
def test_triton_matches_reference(seed):
    sizes = ([3, 5], [4, 17], 3) if TRITON.is_emulated else ([33, 97], [4, 64], 200)
    case = draw_case(random.Random(seed), *sizes, TERMS)
    TRITON.check(*build_arguments(case, TRITON.device), criss_cross_attention)


def test_ccnet_head_dims_match_reference(kernel):
    case = Case(
        grid=(2, 2) if kernel.is_emulated else (19, 33),
        axis=0,
        batch_size=1,
        head_count=1,
        head_dim_qk=64,
        head_dim_v=512,
    )
    kernel.check(*build_arguments(case, kernel.device), criss_cross_attention)


def test_masked_nan_does_not_propagate():
    arguments, grad_out = build_arguments(Case(optional_inputs=TERMS))
    expected = CPU.run(arguments, grad_out, criss_cross_attention)
    for tensor in (*map(arguments.get, "qkv"), grad_out):
        tensor.detach()[~arguments["mask"]] = math.nan
    results = CPU.run(arguments, grad_out, criss_cross_attention)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_matches_upstream_golden(backend):
    with backend():
        assert_matches_golden(CrissCrossAttention(16), "criss_cross", "train", backend.device)


def test_module_ignores_padding_and_keeps_memory_format():
    layer, x = CrissCrossAttention(12, 2), torch.randn(2, 12, 5, 7)
    torch.nn.init.ones_(layer.gamma)
    mask = torch.zeros(2, 5, 7, dtype=torch.bool)
    mask[:, :3, :4] = True
    y = layer(x.where(mask[:, None], math.nan), mask)
    torch.testing.assert_close(y, torch.nn.functional.pad(layer(x[..., :3, :4]), (0, 3, 0, 2)))
    assert y.is_contiguous() and layer(x.to(memory_format=torch.channels_last)).stride(1) == 1
    with pytest.raises(ValueError, match="dim must be at most 512"):
        CrissCrossAttention(1024)
