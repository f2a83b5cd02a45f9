"""sr_attention: the reference against SDPA, and the kernels against the reference."""

import math
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from axattn import sr_attention
from axattn.testing import run_forward_backward
from axattn.testing.cases import DTYPES, LAYOUTS, make_strided_tensor
from tests.support.backends import CPU, REFERENCE, TRITON
from tests.support.example_counts import get_example_count


def build_call(
    queries, keys, batch=2, heads=2, d=(4, 6), dtype=torch.float32, device="cpu", **options
):
    layout, terms = options.get("layout", "channels_last"), options.get("terms", ())
    sizes = (queries, d[0]), (keys, d[0]), (keys, d[1]), (queries, d[1])
    *qkv, grad_out = (
        make_strided_tensor(layout, (batch, n, heads, c), dtype, device) for n, c in sizes
    )
    arguments = {name: t.requires_grad_() for name, t in zip("qkv", qkv, strict=True)}
    if "scale" in terms:
        arguments["scale"] = (torch.randn(heads) * d[0] ** -0.5).to(device, dtype).requires_grad_()
    if "key_mask" in terms:
        arguments["key_mask"] = (torch.rand(batch, keys) < 0.7).to(device)
    return arguments, grad_out


def draw_call(rng, queries, max_sequence_count, device="cpu"):
    torch.manual_seed(rng.randint(0, 2**16))
    return build_call(
        rng.choice(queries),
        rng.choice([6, 1, 16, 33, 49]),
        *(rng.randint(1, max_sequence_count) for _ in range(2)),
        d=[rng.choice([4, 1, 3, 16, 32, 80]) for _ in range(2)],
        dtype=rng.choice(DTYPES),
        device=device,
        layout=rng.choice(LAYOUTS),
        terms=[name for name in ("scale", "key_mask") if rng.random() < 0.5],
    )


SCALE_AND_MASK = ("scale", "key_mask")


def test_reference_matches_sdpa():
    def sdpa(q, k, v, key_mask):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, key_mask[:, None, None]).transpose(1, 2)

    arguments = build_call(40, 9, dtype=torch.float64, terms=["key_mask"])
    expected = run_forward_backward(sdpa, *arguments)
    torch.testing.assert_close(REFERENCE.run(*arguments, sr_attention), expected)


@settings(max_examples=get_example_count(10))
@given(rng=st.randoms())
def test_cpu(cpu_build, rng):
    with mock.patch.object(torch, "get_num_threads", return_value=rng.choice([2, 1, 3, 8])):
        cpu_build.check(*draw_call(rng, [70, 1, 5, 333, 1500], 3), sr_attention)


@pytest.mark.parametrize("seed", range(get_example_count(2)))
def test_triton(seed):
    queries, max_sequence_count = ([70, 1, 5], 2) if TRITON.is_emulated else ([70, 333, 5000], 4)
    TRITON.check(
        *draw_call(random.Random(seed), queries, max_sequence_count, TRITON.device), sr_attention
    )


@pytest.mark.parametrize(
    "seqlen_k, dtype, use_fused_backward, kinds",
    [
        (7, torch.bfloat16, None, ["fused"]),
        (7, torch.float32, None, ["fused"]),
        (40, torch.float32, False, ["dq", "dkdv"]),
    ],
)
def test_triton_divides_the_queries_among_programs(seqlen_k, dtype, use_fused_backward, kinds):
    def record_and_run(launch):
        if "bwd" in launch.name:
            grid_sizes[launch.name] = launch.grid_size
        launch.run()

    grid_sizes = {}
    backend = TRITON.with_triton_override(
        sm_count=132, use_fused_backward=use_fused_backward, launch_function=record_and_run
    )
    arguments = build_call(
        70, seqlen_k, 2, 1, dtype=dtype, device=TRITON.device, terms=SCALE_AND_MASK
    )
    backend.check(*arguments, sr_attention)
    assert list(grid_sizes) == [f"attention_bwd_{kind}_kernel" for kind in kinds]
    assert min(grid_sizes.values()) >= 4


def test_gradcheck(kernel):
    arguments, _ = build_call(19, 3, 1, 2, (2, 3), torch.float64, kernel.device, terms=["scale"])

    def function(q, k, v, scale):
        return sr_attention(q, k, v, scale=scale)

    with kernel():
        assert torch.autograd.gradcheck(
            function, [*arguments.values()], fast_mode=kernel.is_emulated
        )


def test_masked_nan_does_not_propagate_and_results_are_deterministic(kernel):
    arguments, grad_out = build_call(
        20 if kernel.is_emulated else 3000, 9, 2, 1, device=kernel.device, terms=SCALE_AND_MASK
    )
    arguments["key_mask"][1] = False
    expected = kernel.check(arguments, grad_out, sr_attention)
    for name in "kv":
        arguments[name].detach()[~arguments["key_mask"]] = math.nan
    results = kernel.run(arguments, grad_out, sr_attention)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert not results["out"][1].any()


def test_bfloat16_accumulation_over_queries_does_not_saturate(kernel):
    queries = 512 if kernel.is_emulated else 65536
    arguments, grad_out = build_call(queries, 1, 1, 1, dtype=torch.bfloat16, device=kernel.device)
    assert (kernel.run(arguments, torch.ones_like(grad_out), sr_attention)["v"] == queries).all()


@pytest.mark.parametrize("queries, keys, batch", [(0, 3, 2), (5, 0, 2), (5, 3, 0)])
def test_empty_input(queries, keys, batch):
    arguments, grad_out = build_call(queries, keys, batch)
    results = run_forward_backward(sr_attention, arguments, grad_out)
    assert results["out"].shape == grad_out.shape
    assert not any(t.any() for t in results.values())


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(q=torch.zeros(2, 3, 3, 2, 4)), r"q must have shape \(batch, queries, heads, d\)"),
        (dict(k=torch.zeros(2, 3, 1, 4)), r"k must have shape \(2, keys, 2, 4\)"),
        (dict(v=torch.zeros(2, 9, 2, 4)), r"v must have shape \(2, 3, 2, 4\), like k"),
        (dict(key_mask=torch.ones(2, 9).bool()), r"key_mask must have shape .*\(2, 3\)"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message), CPU():
        sr_attention(**build_call(9, 3)[0] | change)
