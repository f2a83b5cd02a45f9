"""Tests that need a real GPU. Without one, a few small cases run so that the tests stay valid."""

import pytest
import torch

from axattn import AxialAttention2d, axial_attention, record_calls
from axattn._triton.config import get_device_properties
from axattn.backends.verification import verdicts
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import CUDA_INPUTS, DTYPES, Case
from benchmarks.compile_report.cases import RELATIVE, generate_cases, make_inputs
from tests.support.backends import CUDA, TRITON

DEVICE = torch.device(TRITON.device)
needs_gpu = pytest.mark.skipif(TRITON.is_emulated, reason="needs a GPU")
each_gpu_backend = pytest.mark.parametrize("backend", [TRITON, CUDA], ids=str)


def assert_bitwise_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def check_and_repeat(run_call, checker):
    """Checks the results against the reference. A race shows as a difference between two calls."""
    first_results = run_call()
    checker.check(first_results)
    for _ in range(0 if TRITON.is_emulated else 3):
        assert_bitwise_equal(run_call(), first_results)


def make_case_parameter(case):
    entry = case.tile_table_entry
    is_small = (
        entry
        and (entry.itemsize, entry.block_d) == (2, 16)
        and case.seqlen_q <= entry.forward.block_m
    )
    name = str(case).replace(" ", ",") + (f",tile={entry.forward.block_m}" if entry else "")
    return pytest.param(case, marks=[] if is_small else [needs_gpu], id=name)


@pytest.mark.parametrize(
    "case",
    [
        make_case_parameter(case)
        for case in generate_cases(get_device_properties(DEVICE).architecture)
    ],
)
def test_triton_config_at_full_occupancy(case):
    operands, grad_out = make_inputs(case, DEVICE, head_count=1 if TRITON.is_emulated else 8)
    backend = TRITON.with_triton_override(tile_table_entry=case.tile_table_entry)
    check_and_repeat(
        lambda: backend.run(operands, grad_out, case.run_attention),
        ReferenceChecker(operands, grad_out, case.run_attention),
    )


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("head_dim_qk, head_dim_v", [(8, 8), (4, 16), (16, 16), (16, 32)])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_cuda_config_at_full_occupancy(dtype, head_dim_qk, head_dim_v, layout):
    if dtype == torch.float32 and head_dim_v > 16:
        pytest.skip("float32 has no such config")
    case = Case(
        grid=(70, 130),
        axis=0,
        batch_size=4,
        head_count=8,
        head_dim_qk=head_dim_qk,
        head_dim_v=head_dim_v,
        dtype=dtype,
        optional_inputs=CUDA_INPUTS,
        layouts=(layout,) * 4,
    )
    arguments, grad_out = case.build(DEVICE)
    check_and_repeat(lambda: CUDA.run(arguments, grad_out), ReferenceChecker(arguments, grad_out))


@needs_gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("head_dim, terms", [(32, ()), (64, ("bias", "mask")), (8, RELATIVE)])
def test_triton_with_a_partial_last_tile(head_dim, terms):
    case = Case(
        grid=(3, 125),
        axis=1,
        batch_size=1,
        head_count=2,
        head_dim_qk=head_dim,
        head_dim_v=head_dim,
        dtype=torch.bfloat16,
        optional_inputs=terms,
    )
    TRITON.check(*case.build(DEVICE))


def make_small_head_call(device=DEVICE):
    return Case(
        grid=(40, 56),
        axis=0,
        batch_size=2,
        head_count=8,
        head_dim_qk=8,
        head_dim_v=16,
        dtype=torch.bfloat16,
        optional_inputs=RELATIVE,
    ).build(device)


@needs_gpu
@each_gpu_backend
def test_kernels_use_the_current_stream(backend):
    """A kernel on any other stream would read q before it is written."""
    arguments, grad_out = make_small_head_call()
    expected = backend.run(arguments, grad_out)
    delayed_q, stream = torch.full_like(arguments["q"], torch.nan), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**8)
        delayed_q.copy_(arguments["q"].detach()).requires_grad_()
        results = backend.run(arguments | {"q": delayed_q}, grad_out)
    stream.synchronize()
    assert_bitwise_equal(results, expected)


@needs_gpu
@each_gpu_backend
def test_cuda_graph_replays_with_new_values(backend):
    arguments, grad_out = make_small_head_call()
    backend.run(arguments, grad_out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = backend.run(arguments, grad_out)
    for _ in range(2):
        for t in (arguments["k"], arguments["rel_v"], grad_out):
            t.detach().normal_()
        graph.replay()
        assert_bitwise_equal(results, backend.run(arguments, grad_out))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_gpu_backend
def test_tensors_on_another_gpu(backend):
    backend.check(*make_small_head_call("cuda:1"))
    assert torch.cuda.current_device() == 0


@needs_gpu
@pytest.mark.parametrize("head_dim_qk, backend", [(8, CUDA), (32, TRITON)], ids=str)
def test_the_default_backend_is_a_kernel(head_dim_qk, backend):
    arguments, grad_out = Case(head_dim_qk=head_dim_qk, optional_inputs=RELATIVE).build(DEVICE)
    results = run_forward_backward(axial_attention, arguments, grad_out)
    assert_bitwise_equal(results, backend.check(arguments, grad_out))


@needs_gpu
@pytest.mark.parametrize("dropout, backend", [(0.0, "cuda"), (0.3, "triton")])
def test_first_use_under_reduce_overhead(monkeypatch, tmp_path, dropout, backend):
    """The check runs during the CUDA graphs' warm-up. Each replay draws a new dropout mask."""
    monkeypatch.setenv("AXATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_verdicts", {})
    layer = AxialAttention2d(64, dropout=dropout, device=DEVICE)
    compiled_layer = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    x, gradients = torch.randn(2, 64, 30, 45, device=DEVICE, requires_grad=True), []
    with record_calls() as calls:
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            gradients.append(torch.autograd.grad(compiled_layer(x).square().sum(), x)[0].clone())

    assert {(c.backend, c.reason is None) for c in calls} == {(backend, not dropout)}
    assert len(calls) < 10 and list(tmp_path.rglob("*.json"))  # A replay makes no call.
    if dropout:
        assert gradients[-1].isfinite().all() and not torch.equal(*gradients[-2:])
    else:
        torch.testing.assert_close(
            gradients[-1], torch.autograd.grad(layer(x).square().sum(), x)[0], rtol=1e-4, atol=1e-5
        )


@needs_gpu
def test_compiled_layer_under_autocast():
    layer, x = AxialAttention2d(64, device=DEVICE), torch.randn(2, 64, 30, 45, device=DEVICE)
    with TRITON(allow_reference=True), torch.autocast("cuda", torch.bfloat16):
        expected = layer(x)
        y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(y, expected)
