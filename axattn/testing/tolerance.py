"""The tolerance rule.

The output and each gradient are compared with the float64 reference, by maximum and by RMS error.

- In 16-bit dtypes the bound is twice the error of plain PyTorch in that dtype, or one unit in the
  last place if that is more.
- In float32 and float64 it is `EPSILON_COUNT` times epsilon times the norm of the expected result.
- A gradient can cancel to zero and leave the rounding errors of its terms. So each bound has a
  minimum, derived from the size that the operands give those terms.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.error_norms import estimate_term_sizes, get_max_abs, get_rms
from .._core.problem import get_accumulator_dtype
from ..backends import reference, use_backend
from ..functional import axial_attention, bias_attention

EPSILON_COUNT = 32
Arguments = Mapping[str, Any]  # of the function under test, by name
Results = dict[str, Tensor]  # "out", and the gradients by their arguments' names


def flat_bias_attention(
    function: Callable[..., Tensor] = bias_attention, /, **arguments: Any
) -> Tensor:
    """Calls `bias_attention` with `rel` given as rel0, rel1 and rel2, so that each has a name."""
    rel = [arguments.pop(f"rel{axis}") for axis in range(3) if f"rel{axis}" in arguments]
    return function(**arguments, rel=rel or None)


def run_forward_backward(
    function: Callable[..., Tensor], arguments: Arguments, grad_out: Tensor
) -> Results:
    """Returns the output and the gradient of each argument that requires one."""
    leaves = {name: t for name, t in arguments.items() if getattr(t, "requires_grad", False)}
    out = function(**arguments)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad_out.to(out)) if leaves else ()
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


class ReferenceChecker:
    """Holds the expected results of one call, to compare any number of implementations with."""

    def __init__(
        self,
        arguments: Arguments,
        grad_out: Tensor,
        function: Callable[..., Tensor] = axial_attention,
    ) -> None:
        self.dtype = grad_out.dtype
        with use_backend("reference"):
            float64_arguments = {name: _to_float64(value) for name, value in arguments.items()}
            self.expected = run_forward_backward(function, float64_arguments, grad_out)
            if self.dtype.itemsize == 2:
                with reference.disable_upcast():
                    self.low_precision_baseline = run_forward_backward(
                        function, arguments, grad_out
                    )
        self.term_sizes = estimate_term_sizes(arguments, grad_out) if "v" in arguments else {}

    def get_error_ratios(self, results: Results) -> dict[str, float]:
        """Returns each result's error divided by its bound; infinity for a NaN or infinity."""
        return {
            name: max(
                self._get_error_ratio(name, results[name], norm) for norm in (get_max_abs, get_rms)
            )
            for name in self.expected
        }

    def check(self, results: Results) -> None:
        if failures := {
            name: ratio for name, ratio in self.get_error_ratios(results).items() if ratio > 1
        }:
            raise AssertionError(f"errors as multiples of their bounds: {failures}")

    def _get_error_ratio(self, name: str, actual: Tensor, norm: Callable[[Tensor], float]) -> float:
        expected, term_size = self.expected[name], self.term_sizes.get(name, 0.0)
        if actual.shape != expected.shape or not actual.isfinite().all():
            return math.inf
        magnitude = norm(expected)
        if magnitude < 1e-9 * term_size:
            # Zero is expected. The largest of many rounding errors is about 4 times their RMS.
            magnitude = 4 * term_size if norm is get_max_abs else term_size
        epsilon = torch.finfo(get_accumulator_dtype(actual.dtype)).eps
        bound = epsilon * max(EPSILON_COUNT * magnitude, 8 * term_size)
        if self.dtype.itemsize == 2:
            unit_in_last_place = torch.finfo(self.dtype).eps * magnitude
            bound = max(
                bound, unit_in_last_place, 2 * norm(self.low_precision_baseline[name] - expected)
            )
        error = norm(actual - expected)
        return error / bound if bound else math.inf if error else 0.0


def _to_float64(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value
