"""The Triton backend. Its kernels are imported by the first launch."""

import importlib.util
import math
import os
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core.launch_plan import PlanBuilder
from .._core.problem import Operands, Options, get_accumulator_dtype

if TYPE_CHECKING:
    from .._triton.config import ConfigOverride, LaunchConfig

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_INSTALLED = importlib.util.find_spec("triton") is not None
_HAS_COMPILER = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
_HAS_PYTHON_HEADERS = any(  # Debian's default scheme names a directory without the headers.
    Path(sysconfig.get_path("include", scheme), "Python.h").exists()
    for scheme in (sysconfig.get_default_scheme(), "posix_prefix")
)


def get_unsupported_reason(device: torch.device, inputs: Operands | None = None) -> str | None:
    if not _INSTALLED:
        return "Triton is not installed"
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}; it needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if not _HAS_COMPILER:
        return "Triton needs a C compiler (gcc, clang or $CC) to build its launchers"
    if not _HAS_PYTHON_HEADERS:
        return "Triton needs Python.h (the python3-dev package) to build its launchers"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or later"
    return None


def allocate_softmax_stats(inputs: Operands) -> Tensor:
    """Returns a buffer for each query's maximum score and -log2 of its sum of exponentials."""
    if inputs.mean_shift is not None:
        return inputs.mean_shift.new_empty(0)
    query_count = math.prod(
        inputs.q.shape[1:-2] if inputs.window_indices is None else inputs.window_indices.shape[1:]
    )
    return inputs.q.new_empty(
        2 * inputs.q.shape[0] * query_count * inputs.q.shape[-2],
        dtype=get_accumulator_dtype(inputs.q.dtype),
    )


def select_configs(
    tensors: Mapping[str, Tensor], options: Options, override: "ConfigOverride | None"
) -> Iterator["LaunchConfig"]:
    """Yields the best config, then the fallbacks for a config that fails its first-use check."""
    from .._triton.config import ConfigOverride, select_config
    from .._triton.problem import Problem

    problem, device = Problem(tensors, options), tensors["q"].device
    override = override or ConfigOverride()
    config = select_config(problem, device, override)
    yield config
    for entry in config.fallback_entries:
        yield select_config(problem, device, replace(override, tile_table_entry=entry))


def get_kernel_tensors(
    tensors: Mapping[str, Tensor], options: Options, config: "LaunchConfig"
) -> Mapping[str, Tensor]:
    from .._triton.plan.kernel_tensors import describe_kernel_tensors

    return describe_kernel_tensors(tensors, options, config)


def get_compiler_id() -> str:
    import triton

    overrides = [os.environ.get(name) for name in ("TRITON_PTXAS_PATH", "DISABLE_MMA_V3")]
    return f"triton {triton.__version__}, {overrides}"


def is_resource_error(error: Exception) -> bool:
    import triton

    return isinstance(error, triton.OutOfResources)


def plan_forward(builder: PlanBuilder, options: Options, config: "LaunchConfig") -> None:
    from .._triton.plan import forward

    forward.plan_forward(builder, options, config)


def plan_backward(builder: PlanBuilder, options: Options, config: "LaunchConfig") -> None:
    from .._triton.plan import backward

    backward.plan_backward(builder, options, config)
