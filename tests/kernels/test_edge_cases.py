"""Edge cases in which attention kernels commonly fail."""

import math

import pytest
import torch

from axattn import axial_attention, use_backend
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, RELATIVE, Case
from tests.support.backends import CUDA, KERNELS, REFERENCE


@pytest.mark.parametrize("batch, grid, heads", [(0, (3, 4), 2), (2, (0, 4), 2), (2, (3, 0), 2)])
def test_empty_input(backend, batch, grid, heads):
    arguments, grad_out = Case(
        grid=grid, batch_size=batch, head_count=heads, optional_inputs=ALL_INPUTS
    ).build(backend.device)
    with use_backend(backend.name):
        results = run_forward_backward(axial_attention, arguments, grad_out)
    assert results.pop("out").shape == arguments["v"].shape
    for name, gradient in results.items():
        assert torch.equal(gradient, torch.zeros_like(arguments[name]))


def test_seqlen_one_returns_v(any_backend):
    arguments, grad_out = Case(grid=(3, 1), span=9).build(any_backend.device)
    torch.testing.assert_close(any_backend.check(arguments, grad_out)["out"], arguments["v"])


def test_float16_scores_do_not_overflow(any_backend):
    v = torch.randn(1, 8, 1, 16, device=any_backend.device).half()
    q = torch.full_like(v, 80)
    with any_backend():
        out = axial_attention(q, q, v, axis=0, scale=1.0)
    torch.testing.assert_close(out, v.float().mean(1, keepdim=True).half().expand_as(v))


def test_an_infinite_gradient_propagates(any_backend):
    arguments, grad_out = Case(optional_inputs=RELATIVE, dtype=torch.float16).build(
        any_backend.device
    )
    grad_out[1, 2, 3, 0, 1] = math.inf
    results = any_backend.run(arguments, grad_out)
    assert [name for name, t in results.items() if t.isfinite().all()] == ["out"]


def test_bfloat16_accumulation_does_not_saturate(any_backend):
    seqlen = 320 if any_backend.is_emulated else 4096
    q, k, v = (torch.zeros(1, seqlen, 1, 2, device=any_backend.device).bfloat16() for _ in "qkv")
    is_first_key = (torch.arange(seqlen, device=any_backend.device) == 0)[None]
    arguments = dict(q=q, k=k, v=v.requires_grad_(), axis=0, key_mask=is_first_key)
    assert any_backend.run(arguments, torch.ones_like(v))["v"][0, 0, 0].tolist() == [seqlen, seqlen]


@pytest.mark.parametrize(
    "backend, mask_name",
    [
        (backend, mask_name)
        for backend in (REFERENCE, *KERNELS, CUDA)
        for mask_name in ("mask", "key_mask", "bias")
        if mask_name in backend.optional_inputs
    ],
    ids=str,
)
def test_fully_masked_keys(backend, mask_name):
    """Sample 0 has no key at all, and sample 1 none in its first tiles."""
    seqlen = 40 if backend.is_emulated else 80
    arguments, grad_out = Case(grid=(seqlen,), head_count=1, optional_inputs=RELATIVE).build(
        backend.device
    )
    valid = torch.zeros(2, seqlen, dtype=torch.bool, device=backend.device)
    valid[1, seqlen * 4 // 5 :] = True
    arguments[mask_name] = (
        valid.float().log()[:, None, None].requires_grad_() if mask_name == "bias" else valid
    )
    results = backend.check(arguments, grad_out)
    assert not any(results[name][0].any() for name in ("out", "q", "k", "v"))


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("seqlen", [8, 70])
def test_a_row_of_huge_finite_bias_gives_equal_weights(backend, value, seqlen):
    arguments, grad_out = Case(grid=(seqlen,), batch_size=1, head_count=1).build(backend.device)
    arguments["scale"] = 0.0
    checker = ReferenceChecker(arguments, grad_out)
    arguments["bias"] = torch.zeros(seqlen, seqlen, device=backend.device)
    arguments["bias"][3] = value
    checker.check(backend.run(arguments, grad_out))


def test_bias_is_in_natural_units(backend):
    q = torch.zeros(1, 2, 1, 1, device=backend.device)
    v, bias = q.new_tensor([0, 1]).view_as(q), q.new_tensor([0, math.log(3)])
    with backend():
        torch.testing.assert_close(axial_attention(q, q, v, axis=0, bias=bias), q + 0.75)


@pytest.mark.parametrize("padding", [1e4, math.nan])
def test_masked_values_do_not_propagate(any_backend, padding):
    arguments, grad_out = Case(
        grid=(2, 19), batch_size=1, optional_inputs=any_backend.optional_inputs
    ).build(any_backend.device)
    expected = any_backend.check(arguments, grad_out)
    invalid = ~arguments["mask"]
    for t in (arguments["q"], grad_out):
        t.detach()[invalid] = padding
    for name in "kv":
        arguments[name].detach()[invalid | ~arguments["key_mask"]] = padding
    torch.testing.assert_close(any_backend.run(arguments, grad_out), expected, rtol=0, atol=0)
    assert not any(expected[name][invalid].any() for name in ("out", "q", "k", "v"))


def test_grad_out_with_zero_strides(any_backend):
    arguments, grad_out = Case(optional_inputs=RELATIVE).build(any_backend.device)
    any_backend.check(arguments, grad_out.new_ones(()).expand_as(grad_out))


def test_more_than_65535_sequences(any_kernel):
    if any_kernel.is_emulated:
        pytest.skip("needs a GPU")
    any_kernel.check(
        *Case(grid=(66000, 3), batch_size=1, head_count=1, optional_inputs=RELATIVE).build(
            any_kernel.device
        )
    )


@pytest.mark.parametrize("dim", range(5))
def test_offsets_past_32_bits(any_kernel, dim):
    batch, *grid, heads, d = (
        3 if n in (dim, 2, 4) or not any_kernel.is_emulated else 1 for n in range(5)
    )
    case = Case(
        grid=tuple(grid),
        axis=-1,
        batch_size=batch,
        head_count=heads,
        head_dim_qk=d,
        head_dim_v=d,
        dtype=torch.float16,
        optional_inputs=RELATIVE,
    )
    arguments, grad_out = case.build(any_kernel.device)
    strides = [81, 27, 9, 3, 1]
    strides[dim] = 2**30 + 1024
    torch.use_deterministic_algorithms(False)  # untouched pages cost no memory
    storage = grad_out.new_empty(2**31 + 4096)
    for start, name in enumerate("qkv"):
        view = storage.as_strided(grad_out.shape, strides, 256 * start)
        arguments[name] = view.copy_(arguments[name].detach()).requires_grad_()
    any_kernel.check(arguments, grad_out)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_output_and_gradients_keep_the_layout(any_kernel, layout):
    arguments, grad_out = Case(layouts=(layout,) * 4).build(any_kernel.device)
    results = any_kernel.run(arguments, grad_out)
    assert results["out"].stride() == arguments["v"].stride()
    assert all(results[name].stride() == arguments[name].stride() for name in "qkv")
