"""Selects the backend and kernel config of a call when the operator plans its launches."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import launch_plan
from .._core.problem import Operands, Options, get_operands
from . import (
    AUTO,
    KERNEL_BACKENDS,
    BackendRequest,
    cuda,
    get_override,
    get_unsupported_reason,
    reference_fallback,
    verification,
    warn_once,
)


class Selection(NamedTuple):
    backend: str
    config: Any
    fallback_reason: str | None
    # The first-use check could not run, so the plan must not be cached.
    is_check_deferred: bool = False

    def get_backend_module(self) -> Any:
        return KERNEL_BACKENDS.get(self.backend, reference_fallback)


# The classes of calls whose forward pass has left a backend that supports them.
_rejected_forwards: set[tuple[object, ...]] = set()


def select_kernels(
    request: BackendRequest, tensors: Mapping[str, Tensor], options: Options
) -> Selection:
    """Returns the first config that passes the first-use check.

    Raises if the request names a backend and none of its configs does.
    """
    requested, override = request.backend, get_override(request)
    if not _needs_check(request):
        configs = KERNEL_BACKENDS[requested].select_configs(tensors, options, override)
        return Selection(requested, next(iter(configs)), None)
    inputs = get_operands(tensors)
    reasons: list[str] = []
    failures: dict[str, str] = {}
    selection = Selection("reference", None, None)
    for name in _iterate_supported_backends(requested, inputs, options, reasons):
        selection = _select_config(name, tensors, options, failures) or selection
        if selection.backend == name:
            break
        if "grad_out" not in tensors:
            _reject_forward(name, inputs)
    reason = "; ".join([*reasons, *(f"{key}: {text}" for key, text in failures.items())]) or None
    if selection.backend == "reference" and requested != AUTO:
        raise RuntimeError(f'backend "{requested}" has no usable kernel for this call: {reason}')
    for key, text in failures.items():
        warn_once(f"axattn skips {key}, which failed its first-use check: {text}", key)
    if selection.backend == "reference":
        warn_once(f"axattn falls back to the slow reference: {reason}", str([*failures] or reason))
    return selection._replace(fallback_reason=reason)


def _needs_check(request: BackendRequest) -> bool:
    return request.backend != "cpu" and not request.override_id


def can_reuse_softmax_stats(
    request: BackendRequest, backend: str, inputs: Operands, options: Options
) -> bool:
    """Returns whether `backend` needs no statistics, or the forward wrote them in its format."""
    if backend == "reference" or not _needs_check(request):
        return True
    first_backend = next(_iterate_supported_backends(request.backend, inputs, options, []), None)
    return backend == first_backend and _get_call_class(backend, inputs) not in _rejected_forwards


def _iterate_supported_backends(
    requested: str, inputs: Operands, options: Options, reasons: list[str]
) -> Iterator[str]:
    """Yields them in order of preference. Appends to `reasons` why it skips a backend."""
    names = [requested]
    if requested == AUTO:
        names = ["cuda", "triton"] if cuda.is_default(inputs, options) else ["triton"]
    for name in names:
        if (reason := get_unsupported_reason(name, inputs.q.device, inputs)) is None:
            yield name
            continue
        reasons.append(f'backend "{name}": {reason}')
        if name == "cuda" and requested == AUTO and reason == cuda.get_installation_error():
            warn_once(
                f"axattn cannot use its CUDA kernels, which are the fastest for this call: {reason}"
            )


def _select_config(
    name: str, tensors: Mapping[str, Tensor], options: Options, failures: dict[str, str]
) -> Selection | None:
    """Adds to `failures` the reason for each config that it rejects."""
    backend = KERNEL_BACKENDS[name]
    for config in backend.select_configs(tensors, options, None):
        try:
            failure = verification.verify_config(backend, config, tensors, options)
        except verification.CannotVerifyError:
            warn_once(
                "axattn cannot run its first-use check during CUDA-graph capture; "
                "run the model once before capturing it"
            )
            return Selection(name, config, None, is_check_deferred=True)
        if failure is None:
            return Selection(name, config, None)
        gpu_name = verification.get_gpu_name(tensors["q"].device)
        failures[f'backend "{name}" with {config} on {gpu_name}'] = failure
    return None


def _reject_forward(backend: str, inputs: Operands) -> None:
    if (call_class := _get_call_class(backend, inputs)) not in _rejected_forwards:
        _rejected_forwards.add(call_class)
        launch_plan.clear_plan_cache()  # Cached backward plans trust the saved statistics.


def _get_call_class(
    backend: str, inputs: Operands
) -> tuple[str, torch.device, torch.dtype, int, int]:
    """Omits the layout, which saved-tensor hooks and vmap can change before the backward pass."""
    return backend, inputs.q.device, inputs.q.dtype, inputs.q.shape[-1], inputs.v.shape[-1]
