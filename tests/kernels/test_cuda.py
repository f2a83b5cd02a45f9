"""Tests the CUDA kernels, on a GPU if there is one and otherwise emulated on the host."""

import os
import random

import pytest
import torch

from axattn import axial_attention, use_backend
from axattn.backends import cuda
from axattn.testing.cases import CUDA_INPUTS, DTYPES, RELATIVE, Case, draw_case
from tests.support import cuda_on_host
from tests.support.backends import CUDA
from tests.support.example_counts import IS_THOROUGH, get_example_count

requires_emulation = pytest.mark.skipif(
    not CUDA.is_emulated, reason="uses the host build's mock devices"
)


@pytest.mark.parametrize("seed", range(get_example_count(13)))
def test_random_cases_match_reference(seed):
    seqlens, head_dims = [7, 1, 2, 31, 32, 33, 64, 70], [4, 1, 2, 3, 8, 12, 16]
    max_sequence_count = 10 if CUDA.is_emulated else 400
    case = draw_case(
        random.Random(seed), seqlens, head_dims, max_sequence_count, CUDA_INPUTS, DTYPES[:3]
    )
    CUDA.check(*case.build(CUDA.device))


def generate_instantiations():
    """Under emulation, the sanitizers by default run only a diagonal of (dtype, head_dims)."""
    for dtype_index, dtype in enumerate(DTYPES[:3]):
        for dims_index, head_dims in enumerate([(8, 8), (3, 13), (16, 16), (9, 32)]):
            if dtype == torch.float32 and head_dims[1] > 16:
                continue
            is_sanitized = IS_THOROUGH or not CUDA.is_emulated or min(dims_index, 2) == dtype_index
            yield pytest.param(dtype, *head_dims, marks=[pytest.mark.sanitize] * is_sanitized)


@pytest.mark.parametrize("dtype, head_dim_qk, head_dim_v", list(generate_instantiations()), ids=str)
def test_instantiation_matches_reference(dtype, head_dim_qk, head_dim_v):
    """Covers both thread mappings of TileCopy, with a partial last tile and sequence group."""
    case = Case(
        grid=(33, 5),
        axis=0,
        batch_size=1,
        head_count=1,
        head_dim_qk=head_dim_qk,
        head_dim_v=head_dim_v,
        dtype=dtype,
        optional_inputs=CUDA_INPUTS,
    )
    if head_dim_qk % 8:
        case.grid, case.axis, case.layouts = (5, 33), 1, ("channels_first",) * 4
    CUDA.check(*case.build(CUDA.device))


@pytest.mark.sanitize
@pytest.mark.parametrize("per_head", [False, True])
def test_block_processes_several_sequence_groups(per_head):
    case = Case(
        grid=(7, 6),
        batch_size=1,
        head_count=3,
        optional_inputs=CUDA_INPUTS,
        is_per_head=(per_head,) * 3,
    )
    case.dtype = torch.bfloat16
    CUDA.check(*case.build(CUDA.device))


@pytest.mark.sanitize
@pytest.mark.parametrize("span, causal", [(1, False), (65, False), (67, True), (None, True)])
def test_tiles_outside_the_span_are_skipped(span, causal):
    case = Case(
        grid=(100,),
        batch_size=1,
        head_count=1,
        dtype=torch.float16,
        optional_inputs=RELATIVE,
        span=span,
        causal=causal,
    )
    CUDA.check(*case.build(CUDA.device))


@pytest.mark.parametrize("grad_name", ["q", "k", "v", "scale", *RELATIVE])
def test_computes_only_the_required_gradient(grad_name):
    frozen = tuple({"q", "k", "v", *CUDA_INPUTS} - {grad_name})
    case = Case(grid=(35,), batch_size=1, optional_inputs=CUDA_INPUTS, frozen_inputs=frozen)
    assert CUDA.check(*case.build(CUDA.device)).keys() == {"out", grad_name}


@pytest.mark.parametrize(
    "case, reason",
    [
        (Case(head_dim_qk=17), "<= 16 and v.shape.-1. <= 32, got 17 and 6"),
        (Case(head_dim_v=33), "got 4 and 33"),
        (Case(head_dim_v=17), "<= 16 in float32, got 17"),
        (Case(dtype=torch.float64), "float64"),
        (Case(optional_inputs=("bias",)), "the table or bias argument"),
        (Case(optional_inputs=("table",)), "the table or bias argument"),
    ],
)
def test_unsupported_call_reports_reason(case, reason):
    with pytest.raises(RuntimeError, match=reason), CUDA():
        axial_attention(**case.build(CUDA.device)[0])


@pytest.mark.skipif(os.environ.get("NVCC") == "none", reason="the build skipped the extension")
def test_extension_is_installed():
    assert cuda._load_error is None


def test_rejects_cpu_tensors():
    with use_backend("cuda"), pytest.raises(RuntimeError, match="the tensors are on cpu"):
        axial_attention(**Case().build()[0])


@requires_emulation
@pytest.mark.parametrize(
    "device_index, stream, message",
    [
        (7, 7, "failed to query the GPU: invalid device ordinal"),
        (1, 0, "failed to launch a CUDA kernel: invalid resource handle"),
        (2, 2, r"requires \d+ bytes of shared memory, and the GPU has 49152"),
    ],
)
def test_cuda_errors_are_raised(device_index, stream, message):
    mock_device = cuda_on_host.patch_backend(device_index, stream)
    with mock_device, use_backend("cuda"), pytest.raises(RuntimeError, match=message):
        axial_attention(**Case().build()[0])


@pytest.mark.parametrize(
    "target, attribute, value, reason",
    [
        (torch.version, "hip", "7.1", "torch is built for ROCm 7.1"),
        (torch.version, "cuda", None, "torch is built without CUDA"),
        (torch.cuda, "get_device_capability", lambda device: (7, 5), "8.0 or later, got 7.5"),
    ],
)
def test_unsupported_platform_reports_reason(monkeypatch, target, attribute, value, reason):
    monkeypatch.setattr(target, attribute, value)
    assert reason in cuda.get_unsupported_reason(torch.device("cuda"))
