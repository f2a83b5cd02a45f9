"""The first-use check: a GPU kernel config runs on a sample problem before it runs on user data.

`sample` builds the problem, `comparison` runs it beside the reference, and `verdicts` stores the
result for later processes.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._core.problem import Options
from ..isolation import run_isolated
from . import verdicts
from .comparison import find_mismatch
from .sample import SampleProblem, describe_sample


class CannotVerifyError(Exception):
    """The stream is capturing a CUDA graph, so results cannot be copied to the host."""


def get_gpu_name(device: torch.device) -> str | None:
    """Returns None for CPU tensors, on which the GPU kernels are emulated and are not checked."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def verify_config(
    backend: Any, config: Any, tensors: Mapping[str, Tensor], options: Options
) -> str | None:
    """Returns why `config` must not run this call, or None if it matches the reference.

    Reads only the shapes, strides, dtypes and alignment of `tensors`. If they include `grad_out`,
    the check covers the backward kernels too.
    """
    device = tensors["q"].device
    if (gpu_name := get_gpu_name(device)) is None:
        return None
    kernel_tensors = backend.get_kernel_tensors(tensors, options, config)
    config = config.adapt_to_sample()
    sample = describe_sample(kernel_tensors, options, config.max_block_size)
    key = repr((gpu_name, backend.get_compiler_id(), _hash_sources(), config, sample))
    if (verdict := verdicts.load_verdict(key)) is None:
        if is_capturing(device):
            raise CannotVerifyError
        verdict = _run_check(backend, config, sample, device, key)
    return verdict.failure


def _run_check(
    backend: Any, config: Any, sample: SampleProblem, device: torch.device, key: str
) -> verdicts.Verdict:
    if device.type == "cuda":  # An error of earlier work must not count against this config.
        torch.cuda.current_stream(device).synchronize()
    try:
        failure = run_isolated(device, find_mismatch, backend, config, sample, device)
    except torch.OutOfMemoryError:
        raise
    except torch.AcceleratorError as error:
        # The CUDA context is lost, so only a later process can take another config.
        verdicts.store_verdict(key, _describe_error(error), is_persistent=True)
        raise
    except Exception as error:
        # Other errors, such as a failure of the C compiler, can be gone in the next process.
        return verdicts.store_verdict(key, _describe_error(error), backend.is_resource_error(error))
    return verdicts.store_verdict(key, failure, is_persistent=True)


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"


@cache
def _hash_sources() -> str:
    """Covers the Triton kernels, their launchers and the check itself."""
    package_directory, digest = Path(__file__).parents[2], hashlib.sha256()
    for name in ("_core", "_triton", "backends"):
        for path in sorted((package_directory / name).resolve().rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
