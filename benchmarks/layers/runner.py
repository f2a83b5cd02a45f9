"""Checks and then times axattn and the baselines on one task."""

from collections.abc import Callable, Container, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from axattn import axial_attention, backends, record_calls, use_backend
from axattn.testing import ReferenceChecker, run_forward_backward

from ..gpu.workers import check_device
from ..result_files import AXATTN_LABEL, CUDA_GRAPH_SUFFIX, Row
from ..timing import (
    Call,
    capture_cuda_graphs,
    measure_kernel_times,
    measure_peak_bytes,
    measure_saved_bytes,
    time_interleaved,
)
from .baselines import Attention, get_baselines, run_einsum_attention
from .roofline import PeakThroughput
from .tasks import Task, make_photograph_task

# In multiples of axattn's tolerance. It detects a wrong formula, and accepts coarser rounding.
_MAX_BASELINE_ERROR_RATIO = 100

Implementations = Mapping[str, Callable[..., Tensor]]


class LayerBenchmark:
    """The constructor compiles and checks the implementations. Only correct ones are timed."""

    def __init__(self, task: Task, compile_baselines: bool, excluded: Container[str] = ()) -> None:
        self.task, self.device = task, task.grad_out.device
        implementations = {
            name: function
            for name, function in _get_implementations(task, compile_baselines).items()
            if name not in excluded
        }
        self.row: Row = {
            "name": task.name,
            "group": task.group,
            "size": task.size,
            "is_module": task.is_module,
        }
        # The check runs without dropout, because the baselines generate different masks.
        arguments = {name: value for name, value in task.arguments.items() if name != "dropout_p"}
        self.row |= _check_implementations(task._replace(arguments=arguments), implementations)
        self.calls_by_mode = _bind_calls(
            task, {name: implementations[name] for name in self.row["error_ratios"]}
        )
        for name, call in self.calls_by_mode["forward"].items():
            with record_calls() as calls:
                call()  # Without gradients, torch.compile compiles another graph.
            if name == AXATTN_LABEL:
                self.row["backend"] = calls[0].backend

    def measure(self, peak_throughput: PeakThroughput, seconds: float) -> Row:
        row, device = dict(self.row), self.device
        row["peak_bytes"] = {
            name: measure_peak_bytes(call, device)
            for name, call in self.calls_by_mode["forward_backward"].items()
        }

        def time_calls(mode: str, calls: Mapping[str, Call]) -> Row:
            samples, contention = time_interleaved(calls, device, seconds)
            if contention:
                row["contention"] = contention
            roofline_seconds = peak_throughput.compute_roofline_seconds(
                self.task.workload, has_backward=mode != "forward"
            )
            return {
                "roofline_ms": 1e3 * roofline_seconds,
                "ms": {name: _compute_quantiles_ms(times) for name, times in samples.items()},
            }

        for mode, calls in self.calls_by_mode.items():
            row[mode] = time_calls(mode, calls)
            if device.type == "cuda":
                row[mode + CUDA_GRAPH_SUFFIX] = time_calls(mode, capture_cuda_graphs(calls, device))
        return row

    def profile(self) -> dict[str, dict[str, float]]:
        """Returns the microseconds of each GPU kernel in axattn's forward and backward pass."""
        call = self.calls_by_mode["forward_backward"].get(AXATTN_LABEL)
        return {} if call is None else {AXATTN_LABEL: measure_kernel_times(call)}


def measure_saved_memory(
    device: torch.device, dtype: torch.dtype, strides: tuple[int, ...]
) -> list[Row]:
    """Returns the bytes that the photograph task saves for the backward pass, at each stride."""
    functions: dict[str, Attention] = {AXATTN_LABEL: axial_attention, "eager": run_einsum_attention}
    rows = []
    for stride in strides:
        task = make_photograph_task("relative", device, dtype, stride)
        saved_bytes = {
            name: measure_saved_bytes(partial(task.wrap_attention(attention), **task.arguments))
            for name, attention in functions.items()
        }
        rows.append({"size": task.size, **saved_bytes})
    return rows


def _get_implementations(task: Task, compile_baselines: bool) -> Implementations:
    device = task.grad_out.device
    if reason := backends.get_unsupported_reason(backends.DEFAULT_BACKENDS[device.type], device):
        raise SystemExit(f"axattn would fall back to the reference backend: {reason}")
    functions = {AXATTN_LABEL: task.attention}
    if task.group == "relative" and device.type == "cuda" and "dropout_p" not in task.arguments:
        for backend in ("triton", "cuda"):
            functions[f"{AXATTN_LABEL} {backend}"] = use_backend(backend)(axial_attention)
    functions |= get_baselines(task.group, device, compile_baselines)
    return {name: task.wrap_attention(attention) for name, attention in functions.items()}


def _bind_calls(task: Task, implementations: Implementations) -> dict[str, dict[str, Call]]:
    """Returns a call without arguments for each mode and implementation."""
    return {
        "forward": {
            name: partial(_run_forward, function, task)
            for name, function in implementations.items()
        },
        "forward_backward": {
            name: partial(run_forward_backward, function, task.arguments, task.grad_out)
            for name, function in implementations.items()
        },
    }


@torch.no_grad()
def _run_forward(function: Callable[..., Tensor], task: Task) -> Tensor:
    return function(**task.arguments)


def _check_implementations(task: Task, implementations: Implementations) -> Row:
    """Classifies each implementation as correct, incorrect or unsupported.

    The correct ones are the keys of "error_ratios", with their largest error over its tolerance.
    """
    checker = ReferenceChecker(task.arguments, task.grad_out, task.wrap_attention(task.attention))
    fields: Row = {"error_ratios": {}, "incorrect": {}, "unsupported": {}}
    for name, function in implementations.items():
        is_baseline = not name.startswith(AXATTN_LABEL)
        try:
            error_ratios = checker.get_error_ratios(
                run_forward_backward(function, task.arguments, task.grad_out)
            )
        except torch.OutOfMemoryError:
            raise  # Omitting a baseline for this reason would inflate the speedup.
        except Exception as error:  # An SDPA backend can reject the head dimension or the bias.
            check_device(name)
            is_unsupported = is_baseline or "does not support this call" in str(error)
            fields["unsupported" if is_unsupported else "incorrect"][name] = repr(error)[:300]
            continue
        max_error_ratio = max(error_ratios.values())
        if max_error_ratio <= (_MAX_BASELINE_ERROR_RATIO if is_baseline else 1):
            fields["error_ratios"][name] = round(max_error_ratio, 3)
        else:
            fields["incorrect"][name] = f"errors as multiples of their tolerances: {error_ratios}"
    return fields


def _compute_quantiles_ms(seconds: list[float]) -> dict[str, float]:
    levels = {"p10": 0.1, "median": 0.5, "p90": 0.9}
    return {
        name: round(1e3 * float(np.quantile(seconds, level)), 4) for name, level in levels.items()
    }
