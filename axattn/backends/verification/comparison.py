"""Runs a kernel config on a sample problem, and compares its results with the float64 reference.

The reference runs on the CPU, so the check loads no other GPU kernel or library.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.error_norms import estimate_term_sizes, get_max_abs, get_rms
from ..._core.launch_plan import PlanBuilder
from ..._core.problem import get_operands
from ..reference_fallback import compute_reference
from .sample import SampleProblem, generate_storages

# Relative errors. Each is several times the rounding error of a correct kernel, so that none is
# rejected, and far below the error of a miscompiled one, which is of the order of the result.
_TOLERANCES = {
    torch.bfloat16: 2**-5,
    torch.float16: 2**-8,
    torch.float32: 2**-15,
    torch.float64: 2**-40,
}
_TF32_TOLERANCE = 2**-6


def find_mismatch(
    backend: Any, config: Any, sample: SampleProblem, device: torch.device
) -> str | None:
    """Returns a description of the results that exceed the tolerance, or None."""
    ratios = get_error_ratios(backend, config, sample, device)
    failures = [f"{name} by {ratio:.3g}x" for name, ratio in ratios.items() if not ratio <= 1]
    if not failures:
        return None
    q_layout = sample.layouts["q"]
    return (
        f"on a {q_layout.dtype} sample with q.shape={q_layout.shape}, the error against the "
        f"reference exceeds the tolerance in {', '.join(failures)}"
    )


def get_error_ratios(
    backend: Any, config: Any, sample: SampleProblem, device: torch.device
) -> dict[str, float]:
    """Returns each result's error divided by its tolerance; NaN if the result has a NaN."""
    storages, layouts = generate_storages(sample), sample.layouts
    tensors = {
        name: layouts[name].view_storage(t.to(device, copy=True)) for name, t in storages.items()
    }
    launch_sample(backend, config, sample, tensors)

    inputs = {name: layouts[name].view_storage(t) for name, t in storages.items()}
    inputs = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
    term_sizes = {}
    if "grad_out" in inputs and sample.options.output_mode != "score_stats":
        term_sizes = estimate_term_sizes(inputs, inputs["grad_out"])
    tolerance = _TOLERANCES[tensors["q"].dtype]
    if tensors["q"].dtype == torch.float32 and getattr(config, "use_tf32", False):
        tolerance = _TF32_TOLERANCE
    return {
        name: _get_relative_error(
            tensors[name].cpu().double(), expected, term_sizes.get(name.removeprefix("grad_"), 0)
        )
        / tolerance
        for name, expected in compute_reference(inputs, sample.options).items()
    }


def launch_sample(
    backend: Any, config: Any, sample: SampleProblem, tensors: Mapping[str, Tensor]
) -> None:
    """Runs the forward kernels and, if `tensors` has `grad_out`, the backward kernels."""
    tensors = {**tensors, "softmax_stats": backend.allocate_softmax_stats(get_operands(tensors))}
    forward_tensors = {name: t for name, t in tensors.items() if not name.startswith("grad_")}
    backend.plan_forward(PlanBuilder(forward_tensors), sample.options, config)
    if "grad_out" in tensors:
        backend.plan_backward(PlanBuilder(tensors), sample.options, config)


def _get_relative_error(actual: Tensor, expected: Tensor, term_size: float) -> float:
    """`term_size` gives a scale to a gradient whose terms cancel to zero."""
    error = (actual - expected).where(actual != expected, 0)  # A log-sum-exp can be -inf.
    expected = expected.nan_to_num(neginf=0)
    smallest_scale = torch.finfo(torch.float64).tiny
    rms_error = get_rms(error) / max(get_rms(expected), term_size / 2, smallest_scale)
    max_error = get_max_abs(error) / max(get_max_abs(expected), 2 * term_size, smallest_scale)
    return max(rms_error, max_error)
