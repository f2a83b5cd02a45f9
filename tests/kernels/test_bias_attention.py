"""bias_attention: the reference against its definition, and the kernels against the reference."""

import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from axattn import bias_attention
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing import flat_bias_attention as function
from axattn.testing.cases import DTYPES
from benchmarks.timing import measure_peak_bytes
from tests.support.backends import CPU, REFERENCE, TRITON
from tests.support.bias_cases import TERMS, BiasCase, compute_dense_reference, draw_bias_case
from tests.support.example_counts import get_example_count, skip_if_interpreted

HEAD_DIMS = [4, 1, 3, 8, 16, 17, 40]
CASES = {
    "shifted": BiasCase(grid=(5, 7), window=(3, 4), shift=(1, 2), optional_inputs=TERMS),
    "prefix": BiasCase(grid=(3, 6), prefix=2, optional_inputs=TERMS),
    "table lookup": BiasCase(grid=(3, 6), prefix=2, optional_inputs=TERMS, use_table_lookup=True),
    "table lookup windows": BiasCase(
        grid=(3, 6), window=(2, 5), shift=(1, 0), optional_inputs=TERMS, use_table_lookup=True
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@settings(max_examples=get_example_count(75))
@given(rng=st.randoms())
def test_reference_matches_the_definition(rng):
    with draw_bias_case(rng, 60, HEAD_DIMS[:4], [torch.float64])() as (arguments, grad_out):
        results = REFERENCE.run(arguments, grad_out, function)
    torch.testing.assert_close(
        results, run_forward_backward(compute_dense_reference, arguments, grad_out)
    )


@settings(max_examples=get_example_count(15))
@given(rng=st.randoms())
def test_cpu(cpu_build, rng):
    with draw_bias_case(rng, 150, HEAD_DIMS)() as call:
        cpu_build.check(*call, function)


@pytest.mark.parametrize("seed", range(get_example_count(8)))
def test_triton(seed):
    case = draw_bias_case(random.Random(seed), 24 if TRITON.is_emulated else 900, HEAD_DIMS)
    with replace(case, batch_size=1 if TRITON.is_emulated else case.batch_size)(
        TRITON.device
    ) as call:
        TRITON.check(*call, function)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_triton_divides_a_compact_grid_among_programs(dtype):
    case = BiasCase(
        grid=(3, 64 if dtype.itemsize == 2 else 20), batch_size=1, head_count=1, dtype=dtype
    )
    with replace(case, optional_inputs=("table", "rel", "scale"), use_table_lookup=True)(
        TRITON.device
    ) as call:
        TRITON.with_triton_override(sm_count=132).check(*call, function)


@each_case
def test_gradcheck(kernel, case):
    if case is CASES["table lookup windows"]:
        skip_if_interpreted(kernel)
    case = replace(
        case, batch_size=1, head_count=1, head_dim_qk=2, head_dim_v=2, dtype=torch.float64
    )
    with case(kernel.device) as (arguments, _), kernel():
        names = [name for name, t in arguments.items() if getattr(t, "requires_grad", False)]

        def call_with_tensors(*tensors):
            return function(**arguments | dict(zip(names, tensors, strict=True)))

        inputs = [arguments[name] for name in names]
        assert torch.autograd.gradcheck(call_with_tensors, inputs, fast_mode=kernel.is_emulated)


@each_case
def test_masked_nan_does_not_propagate_and_results_are_deterministic(kernel, case):
    with replace(case, batch_size=1)(kernel.device) as (arguments, grad_out):
        expected = kernel.check(arguments, grad_out, function)
        for t in (*map(arguments.get, "qkv"), grad_out):
            t.detach()[~arguments["mask"]] = math.nan
        results = kernel.run(arguments, grad_out, function)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@each_case
def test_second_derivatives(case):
    def compute_penalty_gradient(**arguments):
        out = function(**arguments)
        return torch.autograd.grad(out.square().sum(), arguments["q"], create_graph=True)[0]

    with replace(case, head_dim_v=4, dtype=torch.float64)() as (arguments, grad_out):
        with CPU(allow_reference=True):
            results = run_forward_backward(compute_penalty_gradient, arguments, grad_out)
        ReferenceChecker(arguments, grad_out, compute_penalty_gradient).check(results)


@each_case
def test_compiles_to_one_graph(case):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with case() as (arguments, grad_out):
        ReferenceChecker(arguments, grad_out, function).check(
            run_forward_backward(compiled, arguments, grad_out)
        )


@each_case
def test_an_empty_batch(kernel, case):
    with replace(case, batch_size=0, bias_dims=(True,) * 3)(kernel.device) as (arguments, grad_out):
        results = run_forward_backward(function, arguments, grad_out)
    assert results["out"].shape == grad_out.shape and not results["table"].any()


def test_indices_cached_in_inference_mode_work_in_training():
    arguments, grad_out = BiasCase(grid=(9, 11), window=(2, 3), shift=1).build()
    with torch.inference_mode():
        function(**arguments)
    CPU.check(arguments, grad_out, function)


@pytest.mark.parametrize("terms", [("table",), ("rel",), ("table", "prefix_bias")], ids="+".join)
def test_a_large_grid_allocates_no_scores(terms):
    case = BiasCase(
        grid=(60, 64), prefix=len(terms) - 1, batch_size=1, head_count=1, optional_inputs=terms
    )
    arguments, grad_out = case.build()
    peak = measure_peak_bytes(lambda: CPU.run(arguments, grad_out, function), torch.device("cpu"))
    assert peak < 4 * 3840**2 / 3
    CPU.check(arguments, grad_out, function)


zeros = torch.zeros


# The rest of the call has q of shape (2, 5, 4, 2, 4).
@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(table=zeros(2, 7, 9)), ValueError, r"table must have shape .* = \(2, 9, 7\)"),
        (
            dict(table=zeros(2, 9, 7), window=3),
            ValueError,
            r"table must have shape .* = \(2, 5, 5\)",
        ),
        (dict(rel=zeros(9, 4)), TypeError, "rel must be a tuple or a list"),
        (dict(rel=[zeros(9, 4)]), ValueError, "rel must have a table for each of 2 axes"),
        (dict(rel=[zeros(9, 4), zeros(9, 4)]), ValueError, r"rel\[1\] must have shape .* \(7, 4\)"),
        (dict(rel=[zeros(9, 4), None]), TypeError, r"rel\[1\] must be a tensor"),
        (dict(bias=zeros(20, 20), window=2), ValueError, r"bias must have shape .*\(2, 2, 4, 4\)"),
        (dict(prefix_bias=zeros(3, 2)), ValueError, r"prefix_bias must have shape \(heads, 3\)"),
        (dict(window=0), ValueError, "window must be at least 1"),
        (dict(window=(2, 2, 2)), ValueError, "window must be one value, or one for each of 2"),
        (dict(window=3, shift=3), ValueError, "shift must be less than window"),
        (dict(shift=1), ValueError, "shift must be 0 without a window"),
        (dict(grid=(5, 4)), ValueError, r"q must have shape \(batch, P \+ 20, heads, d\)"),
        (dict(grid=20), TypeError, "grid must be a tuple"),
        (dict(mask=zeros(2, 20).bool()), ValueError, "mask must have shape"),
        (dict.fromkeys("qkv", zeros(1, 0, 3, 1, 4)), ValueError, "no empty grid axis"),
        (
            dict.fromkeys("qkv", zeros(1, 7, 1, 4)) | dict(grid=(2, 3), window=2),
            ValueError,
            "requires prefix=0, got prefix=1",
        ),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        bias_attention(**dict.fromkeys("qkv", zeros(2, 5, 4, 2, 4)) | change)
