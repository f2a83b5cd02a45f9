"""The output and every gradient of the kernels, against the float64 reference."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from axattn import axial_attention, record_calls
from axattn._core.problem import Operands, Options
from axattn._ops import run_attention
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, DTYPES, POSITION_INPUTS, RELATIVE, Case, draw_case
from tests.support.backends import CPU, TRITON
from tests.support.example_counts import get_example_count, skip_if_interpreted

SEQLENS = [7, 1, 2, 3, 16, 17, 33, 64, 70, 131]
HEAD_DIMS = [4, 1, 2, 3, 8, 16, 17, 40, 80]


@settings(max_examples=get_example_count(38))
@given(rng=st.randoms())
def test_cpu(cpu_build, rng):
    cpu_build.check(*draw_case(rng, SEQLENS, HEAD_DIMS, max_sequence_count=40).build())


@pytest.mark.parametrize("seed", range(get_example_count(16)))
def test_triton(seed):
    case = draw_case(random.Random(seed), SEQLENS[:-1], HEAD_DIMS, 4 if TRITON.is_emulated else 200)
    TRITON.check(*case.build(TRITON.device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_optional_inputs(kernel, dtype):
    case = Case(
        grid=(19 if kernel.is_emulated else 37, 2),
        axis=0,
        batch_size=1,
        optional_inputs=ALL_INPUTS,
        dtype=dtype,
    )
    kernel.check(*case.build(kernel.device))


@pytest.mark.parametrize("d_qk, d_v", [(1, 2), (3, 5), (80, 80), (64, 512), (256, 3)])
@pytest.mark.parametrize("terms", [(), RELATIVE], ids=["plain", "relative"])
def test_head_dims(kernel, d_qk, d_v, terms):
    if terms and max(d_qk, d_v) > 80:
        skip_if_interpreted(kernel)
    case = Case(
        grid=(18,),
        batch_size=1,
        head_count=1 if kernel.is_emulated else 2,
        head_dim_qk=d_qk,
        head_dim_v=d_v,
        optional_inputs=terms,
    )
    kernel.check(*case.build(kernel.device))


@pytest.mark.parametrize("length", [9, 35])
@pytest.mark.parametrize("dims", ["-hij", "b--j", "bhij", "b-i-", "ij", ""])
def test_bias_gradient_has_the_shape_of_the_bias(kernel, length, dims):
    case = Case(
        grid=(2, length), optional_inputs=("bias",), bias_dims=tuple(dim != "-" for dim in dims)
    )
    kernel.check(*case.build(kernel.device))


@pytest.mark.parametrize("grad_name", ["q", "k", "v", *POSITION_INPUTS])
def test_single_gradient(kernel, grad_name):
    frozen = tuple({"q", "k", "v", *POSITION_INPUTS} - {grad_name})
    arguments, grad_out = Case(
        grid=(19,), batch_size=1, optional_inputs=ALL_INPUTS, frozen_inputs=frozen
    ).build(kernel.device)
    assert kernel.check(arguments, grad_out).keys() == {"out", grad_name}


@pytest.mark.parametrize("length, options", [(5, {}), (18, {"span": 9}), (18, {"causal": True})])
def test_gradcheck(kernel, length, options):
    case = Case(
        grid=(length,),
        axis=0,
        batch_size=1,
        head_count=1 if kernel.is_emulated else 2,
        head_dim_qk=2,
        head_dim_v=3,
        dtype=torch.float64,
        optional_inputs=ALL_INPUTS,
        **options,
    )
    arguments, _ = case.build(kernel.device)
    names = ["q", "k", "v", *POSITION_INPUTS]

    def function(*tensors):
        return axial_attention(**arguments | dict(zip(names, tensors, strict=True)))

    with kernel():
        inputs = [arguments[name] for name in names]
        assert torch.autograd.gradcheck(function, inputs, fast_mode=kernel.is_emulated)


@pytest.mark.parametrize("queries, keys", [(70, 5), (3, 40)])
def test_unequal_seqlens(kernel, queries, keys):
    def function(**tensors):
        return run_attention(Operands(**tensors), Options(axis=0, uniform_scale=0.5)).out

    shapes = {"q": (2, queries, 2, 4), "k": (2, keys, 2, 4), "v": (2, keys, 2, 5)}
    shapes |= {"bias": (2, queries, keys), "rel_q": (9, 4), "rel_v": (9, 5)}
    arguments = {name: torch.randn(shape, device=kernel.device) for name, shape in shapes.items()}
    arguments = {name: t.requires_grad_() for name, t in arguments.items()}
    grad_out = torch.randn(2, queries, 2, 5, device=kernel.device)
    with kernel():
        results = run_forward_backward(function, arguments, grad_out)
    ReferenceChecker(arguments, grad_out, function).check(results)


@pytest.mark.parametrize(
    "sm_count, use_fused_backward, kinds",
    [
        (1, True, ["fused", "dbias"]),
        (1, False, ["dq", "dkdv", "dbias"]),
        (132, None, ["dq", "dkdv", "dbias"]),
    ],
)
@pytest.mark.parametrize("span", [None, 21])
def test_triton_backward_schedules(sm_count, use_fused_backward, kinds, span):
    backend = TRITON.with_triton_override(sm_count=sm_count, use_fused_backward=use_fused_backward)
    case = Case(
        grid=(2, 35),
        batch_size=1,
        head_count=1 if TRITON.is_emulated else 2,
        optional_inputs=ALL_INPUTS,
        span=span,
    )
    with record_calls() as calls:
        backend.check(*case.build(TRITON.device))
    kernel_names = [name for name in calls[0].backward_kernels if name.startswith("attention")]
    assert kernel_names == [f"attention_bwd_{kind}_kernel" for kind in kinds]


@pytest.mark.parametrize(
    "grid, axis, copy_count", [((9, 8), 0, 12), ((9, 8), 1, 0), ((2, 3, 4), 1, 12)]
)
def test_triton_stages_uncoalesced_tensors(grid, axis, copy_count):
    backend = TRITON.with_triton_override(staging_threshold=1)
    case = Case(
        grid=grid,
        axis=axis,
        batch_size=2,
        head_count=2,
        head_dim_qk=3,
        head_dim_v=40,
        optional_inputs=("rel_v",),
        layouts=("channels_first",) * 4,
    )
    arguments, grad_out = case.build(TRITON.device)
    with record_calls() as calls:
        backend.check(arguments, grad_out)
    arguments["q"].detach().neg_()
    backend.check(arguments, grad_out)  # This call runs the cached plans.
    assert (calls[0].kernels + calls[0].backward_kernels).count("copy_tokens_kernel") == copy_count


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_cpu_is_deterministic_for_each_thread_count(threads):
    arguments, grad_out = Case(grid=(40, 33), head_count=4, optional_inputs=ALL_INPUTS).build()
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        first = CPU.check(arguments, grad_out)
        for _ in range(5):
            torch.testing.assert_close(CPU.run(arguments, grad_out), first, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
