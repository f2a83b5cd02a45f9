"""The other output modes: separate `rel_v` output, log-sum-exp and score statistics."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from axattn._core.problem import MAX_SEQLEN, Operands, Options, get_accumulator_dtype
from axattn._ops import run_attention
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import RELATIVE, Case, draw_case
from tests.support.backends import CPU, CUDA, REFERENCE, TRITON
from tests.support.example_counts import get_example_count

OUTPUT_MODES = "separate_rel_v", "return_lse", "score_stats"
each_output_mode = pytest.mark.parametrize("output_mode", OUTPUT_MODES)


def build_call(case, output_mode, device="cpu"):
    """Returns the arguments, `grad_out`, and a function that combines both outputs."""
    terms = {*case.optional_inputs} - {"key_mask"}
    if output_mode == "separate_rel_v":
        terms.add("rel_v")
    if output_mode == "score_stats":
        terms = terms & {"mask"} | ({"rel_q", "rel_k"} if "rel_q" in terms else set())
    arguments, grad_out = replace(case, optional_inputs=sorted(terms)).build(device)
    mean_shift = torch.randn(case.head_count, 3 if "rel_q" in terms else 1, device=device)
    if output_mode == "score_stats":
        arguments["v"].requires_grad_(False)
        grad_out = torch.randn(case.head_count, 2 * mean_shift.shape[1]).to(grad_out)

    def function(axis, span, causal, scale, mask=None, **tensors):
        q, span_radius = tensors["q"], MAX_SEQLEN if span is None else span // 2
        options = Options(
            axis % (q.ndim - 3),
            1.0,
            span_radius,
            0 if causal else span_radius,
            output_mode=output_mode,
        )
        bias_table = tensors.pop("table", None)
        inputs = Operands(**tensors, bias_table=bias_table, query_mask=mask, key_mask=mask)
        if output_mode == "score_stats":
            sums = run_attention(
                inputs._replace(mean_shift=mean_shift.to(get_accumulator_dtype(q.dtype))), options
            ).out
            return sums.flatten(0, -2) / (q[..., 0, 0].numel() * q.shape[1 + options.axis])
        inputs = inputs._replace(scale=scale if torch.is_tensor(scale) else None)
        out, out_rel, lse = run_attention(
            inputs, options._replace(uniform_scale=case.head_dim_qk**-0.5)
        )
        second_output = lse if out_rel is None else out_rel
        return out - (second_output.clamp(min=-9) / 2).to(out)

    return arguments, grad_out, function


def test_reference_matches_the_definition():
    arguments, _ = Case(
        grid=(6,), axis=0, optional_inputs=RELATIVE, table_radii=(5,) * 4, is_per_head=(False,) * 3
    ).build()
    q, k, v, *tables = (arguments[name] for name in ("q", "k", "v", *RELATIVE))
    offset = torch.arange(6) - torch.arange(6)[:, None]
    rel_q, rel_k, rel_v = (table[5 + offset] for table in tables)
    factors = ("bihc,bjhc", q, k), ("bihc,ijc", q, rel_q), ("bjhc,ijc", k, rel_k)
    terms = torch.stack([torch.einsum(f"{spec}->bijh", *pair) for spec, *pair in factors], -1)
    is_masked, mean_shift = offset.abs()[..., None] > 2, torch.randn(2, 3)
    scores = terms.sum(-1).masked_fill(is_masked, -torch.inf)
    outputs_by_term = [
        torch.einsum(f"bijh,{subscripts}->bihc", scores.softmax(2), t)
        for subscripts, t in (("bjhc", v), ("ijc", rel_v))
    ]
    deviations = (terms - mean_shift).masked_fill(is_masked[..., None], 0).flatten(0, 2)
    score_sums = torch.stack([deviations.sum(0), deviations.square().sum(0)], -1).view(1, 1, 2, 6)
    expected = outputs_by_term, [sum(outputs_by_term), scores.logsumexp(2)[..., None]], [score_sums]
    with REFERENCE():
        for output_mode, tensors in zip(OUTPUT_MODES, expected, strict=True):
            inputs = Operands(
                q,
                k,
                v,
                None,
                *tables,
                mean_shift=mean_shift if output_mode == "score_stats" else None,
            )
            outputs = run_attention(inputs, Options(0, 1.0, 2, 2, output_mode=output_mode))
            torch.testing.assert_close([t for t in outputs if t is not None], tensors)


@settings(max_examples=get_example_count(15))
@given(rng=st.randoms())
def test_cpu(cpu_build, rng):
    case = draw_case(rng, [7, 1, 2, 16, 33, 70], [4, 1, 3, 8, 17], max_sequence_count=40)
    cpu_build.check(*build_call(case, rng.choice(OUTPUT_MODES)))


@each_output_mode
@pytest.mark.parametrize("seed", range(get_example_count(2)))
def test_triton(output_mode, seed):
    max_sequence_count = 4 if TRITON.is_emulated else 200
    case = draw_case(random.Random(seed), [7, 17, 33], [4, 3, 17, 80], max_sequence_count)
    TRITON.check(*build_call(case, output_mode, TRITON.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_separate_rel_v(dtype):
    CUDA.check(
        *build_call(
            Case(grid=(2, 33), batch_size=1, dtype=dtype, optional_inputs=RELATIVE),
            "separate_rel_v",
            CUDA.device,
        )
    )


@each_output_mode
def test_gradcheck(kernel, output_mode):
    case = Case(
        grid=(18,),
        axis=0,
        batch_size=1,
        head_count=1,
        head_dim_qk=2,
        head_dim_v=3,
        dtype=torch.float64,
        optional_inputs=(*RELATIVE, "mask"),
        span=9,
    )
    arguments, _, function = build_call(case, output_mode, kernel.device)
    names = [name for name, t in arguments.items() if getattr(t, "requires_grad", False)]

    def call_with_tensors(*tensors):
        return function(**arguments | dict(zip(names, tensors, strict=True)))

    with kernel():
        inputs = [arguments[name] for name in names]
        assert torch.autograd.gradcheck(call_with_tensors, inputs, fast_mode=kernel.is_emulated)


@each_output_mode
def test_second_derivatives(output_mode):
    case = Case(head_dim_v=4, dtype=torch.float64, optional_inputs=RELATIVE)
    arguments, _, function = build_call(case, output_mode)

    def compute_penalty_gradient(**arguments):
        out = function(**arguments)
        return torch.autograd.grad(out.square().sum(), arguments["q"], create_graph=True)[0]

    grad_out = torch.randn_like(arguments["q"])
    with CPU(allow_reference=True):
        results = run_forward_backward(compute_penalty_gradient, arguments, grad_out)
    ReferenceChecker(arguments, grad_out, compute_penalty_gradient).check(results)
