"""Launches the CUDA kernels of csrc/cuda, for small head dimensions."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._core.launch_plan import PlanBuilder
from .._core.problem import Operands, Options
from . import native
from .triton import allocate_softmax_stats as allocate_softmax_stats

_load_error = None
try:
    from .. import _cuda
except ImportError as error:
    _load_error = (
        "the CUDA extension is missing or does not load; reinstall axattn with `pip install -v` "
        f"on Linux, with NVCC unset, to see why it did not compile ({error})"
    )

MAX_HEAD_DIM_QK, MAX_HEAD_DIM_V = 16, 32
_MAX_FLOAT32_HEAD_DIM_V = 16  # More would exceed an A100's shared memory.
_MAX_DEFAULT_HEAD_DIM_QK = 8
OUTPUT_MODES = "default", "separate_rel_v"


class CudaConfig(NamedTuple):
    """One instantiation of the kernel templates."""

    max_head_dim_qk: int
    max_head_dim_v: int
    max_block_size: int

    def adapt_to_sample(self) -> "CudaConfig":
        return self


def is_default(inputs: Operands, options: Options) -> bool:
    """Whether these kernels are preferred to Triton's, provided that they support the call."""
    has_relative = inputs.rel_q is not None or inputs.rel_k is not None or inputs.rel_v is not None
    return (
        has_relative
        and inputs.q.shape[-1] <= _MAX_DEFAULT_HEAD_DIM_QK
        and options.output_mode in OUTPUT_MODES
    )


def get_unsupported_reason(device: torch.device, inputs: Operands | None = None) -> str | None:
    reason = _get_device_reason(device) or (None if inputs is None else _get_call_reason(inputs))
    # Dynamo cannot trace into the extension. The operator repeats this check at run time.
    if reason or torch.compiler.is_compiling():
        return reason
    return get_installation_error() or (None if inputs is None else _check_shared_memory(inputs))


def get_installation_error() -> str | None:
    if _load_error:
        return _load_error
    driver, runtime = _cuda.get_driver_version(), _cuda.runtime_version
    if driver // 1000 < runtime // 1000:
        return (
            f"the extension was built with CUDA {_format_version(runtime)}, but the NVIDIA driver "
            f"supports CUDA {_format_version(driver)}; update the driver, or reinstall axattn with "
            "NVCC set to an older nvcc"
        )
    return None


def _format_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _get_device_reason(device: torch.device) -> str | None:
    if torch.version.hip:
        return f"it needs an NVIDIA GPU, but torch is built for ROCm {torch.version.hip}"
    if torch.version.cuda is None:
        return "it needs an NVIDIA GPU, but torch is built without CUDA"
    if device.type != "cuda":
        return f"the tensors are on {device}; it needs a GPU"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"it needs compute capability 8.0 or later, got {capability[0]}.{capability[1]}"
    return None


def _get_call_reason(inputs: Operands) -> str | None:
    head_dim_qk, head_dim_v = inputs.q.shape[-1], inputs.v.shape[-1]
    if head_dim_qk > MAX_HEAD_DIM_QK or head_dim_v > MAX_HEAD_DIM_V:
        return (
            f"it requires q.shape[-1] <= {MAX_HEAD_DIM_QK} and v.shape[-1] <= {MAX_HEAD_DIM_V}, "
            f"got {head_dim_qk} and {head_dim_v}"
        )
    if inputs.q.dtype == torch.float32 and head_dim_v > _MAX_FLOAT32_HEAD_DIM_V:
        return f"it requires v.shape[-1] <= {_MAX_FLOAT32_HEAD_DIM_V} in float32, got {head_dim_v}"
    if inputs.q.dtype == torch.float64:
        return "it does not support float64"
    if inputs.bias_table is not None or inputs.bias is not None:
        return "it does not support the table or bias argument"
    if inputs.window_indices is not None or inputs.decomposed_rel is not None:
        return "it does not support the window or rel argument"
    if inputs.dropout_seeds is not None:
        return "it does not support dropout"
    if inputs.q.shape != inputs.k.shape:
        return f"it requires q.shape == k.shape, got {inputs.q.shape} and {inputs.k.shape}"
    if inputs.q.numel() // head_dim_qk >= 2**31:
        return "q has 2**31 or more queries; split the batch"
    return None


def _check_shared_memory(inputs: Operands) -> str | None:
    """Also rejects a forward pass whose backward pass would not fit."""
    required_bytes = _describe_kernels(inputs)["shared_bytes"]
    available_bytes = _cuda.get_shared_memory_limit(_get_gpu_and_stream(inputs.q.device)[0])
    if required_bytes <= available_bytes:
        return None
    return (
        f"{inputs.q.dtype} with q.shape[-1]={inputs.q.shape[-1]} and "
        f"v.shape[-1]={inputs.v.shape[-1]} requires "
        f"{required_bytes} bytes of shared memory, and the GPU has {available_bytes}"
    )


def _describe_kernels(inputs: Operands) -> dict[str, int]:
    return _cuda.describe_kernels(
        native.DTYPE_CODES[inputs.q.dtype], inputs.q.shape[-1], inputs.v.shape[-1]
    )


def _get_gpu_and_stream(device: torch.device) -> tuple[int, int]:
    return device.index, _compat.get_current_stream_handle(device.index)


def select_configs(
    tensors: Mapping[str, Tensor], options: Options, override: None
) -> list[CudaConfig]:
    description = _describe_kernels(Operands(tensors["q"], tensors["k"], tensors["v"]))
    return [CudaConfig._make(description[name] for name in CudaConfig._fields)]


def get_kernel_tensors(
    tensors: Mapping[str, Tensor], options: Options, config: object
) -> Mapping[str, Tensor]:
    return tensors


@cache
def get_compiler_id() -> str:
    """Includes the driver, which compiles the PTX for GPUs that the build does not list."""
    digest = hashlib.sha256(Path(_cuda.__file__).read_bytes()).hexdigest()
    return f"extension {digest}, driver {_cuda.get_driver_version()}"


def is_resource_error(error: Exception) -> bool:
    return False  # `get_unsupported_reason` has checked the shared memory.


def plan_forward(builder: PlanBuilder, options: Options, config: CudaConfig) -> None:
    descriptor, tensors = native.build_descriptor(builder, options)
    layout = _cuda.ProblemLayout(descriptor)
    allocate = native.get_workspace_allocator(builder.device)
    builder.add_kernel_names(*_launch_kernels(layout, allocate, *tensors))
    builder.append(_launch_kernels, layout, allocate, *tensors)


plan_backward = plan_forward  # The extension runs the backward pass if it receives `grad_out`.


def _launch_kernels(layout: Any, allocate: Any, *tensors: Tensor) -> list[str]:
    pointers = list(map(Tensor.data_ptr, tensors))
    return _cuda.run_attention(layout, pointers, allocate, *_get_gpu_and_stream(tensors[0].device))
