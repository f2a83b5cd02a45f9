"""The backends, and the choice among them that the functional layer can make while it is traced.

`reference` is plain, differentiable PyTorch. Each module in `KERNEL_BACKENDS` provides:

    get_unsupported_reason(device, inputs=None)   why it cannot run a call, or None
    allocate_softmax_stats(inputs)                a buffer that its forward fills for its backward
    select_configs(tensors, options, override)    the kernel configs for a call, fastest first
    plan_forward(builder, options, config)        writes out, out_rel, lse and softmax_stats
    plan_backward(builder, options, config)       writes grad_q, grad_k and so on

The last two find their tensors by name in `builder.tensors`; see _core/launch_plan.py. For the
first-use check, a GPU backend also provides:

    get_kernel_tensors(tensors, options, config)  the tensors, laid out as its kernels get them
    get_compiler_id()                             a string that changes with the generated code
    is_resource_error(error)                      whether a config exceeds the limits of the GPU
"""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .._core import checks
from .._core.problem import Operands, Options
from . import cpu, cuda, triton

KERNEL_BACKENDS: dict[str, Any] = {"cpu": cpu, "triton": triton, "cuda": cuda}
BACKEND_NAMES = ("reference", *KERNEL_BACKENDS)
AUTO = "auto"  # selection.py chooses among the GPU backends when the operator runs
DEFAULT_BACKENDS = {"cpu": "cpu", "cuda": AUTO}  # by device type


class BackendRequest(NamedTuple):
    backend: str  # one of BACKEND_NAMES, or AUTO
    override_id: int = 0  # An operator cannot take the override itself; 0 stands for none.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.forced_backend: str | None = None
        self.override_id = 0


_state = _ThreadState()
_overrides: list[Hashable] = [None]
_overrides_lock = threading.Lock()
_warning_keys: set[str] = set()


def use_backend(name: str) -> Any:
    """Forces this thread's calls onto one backend: "reference", "cpu", "triton" or "cuda".

    It is a context manager and a decorator. A call that the backend does not support raises a
    RuntimeError with the reason. A backward pass uses the backend of its forward pass.
    """
    return use_backend_config(name, None)


@contextmanager
def use_backend_config(name: str, override: Hashable) -> Iterator[None]:
    """Is `use_backend` with an explicit config, for tests and tuning.

    The backend's `select_configs` receives `override`. Unless that is None, the call skips the
    support check and the first-use check.
    """
    checks.check_choice("name", name, BACKEND_NAMES)
    with _overrides_lock:
        if override not in _overrides:
            _overrides.append(override)
    outer_state = _state.forced_backend, _state.override_id
    _state.forced_backend, _state.override_id = name, _overrides.index(override)
    try:
        yield
    finally:
        _state.forced_backend, _state.override_id = outer_state


def get_override(request: BackendRequest) -> Hashable:
    return _overrides[request.override_id]


def get_unsupported_reason(
    name: str, device: torch.device, inputs: Operands | None = None
) -> str | None:
    if name == AUTO:
        reason = triton.get_unsupported_reason(device)
        can_use_cuda = reason and inputs and cuda.get_unsupported_reason(device, inputs) is None
        return None if can_use_cuda else reason
    return (
        None
        if name == "reference"
        else KERNEL_BACKENDS[name].get_unsupported_reason(device, inputs)
    )


def warn_once(message: str, key: str | None = None) -> None:
    """Warns once for each `key`, which defaults to the message."""
    if (key or message) not in _warning_keys:
        _warning_keys.add(key or message)
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def is_backend_forced() -> bool:
    return _state.forced_backend is not None


def has_kernel_backend(device: torch.device) -> bool:
    """Returns whether a call on `device` would run kernels, or a backend that the caller forces."""
    default_backend = DEFAULT_BACKENDS.get(device.type)
    return is_backend_forced() or (
        default_backend is not None and not get_unsupported_reason(default_backend, device)
    )


def select_backend(inputs: Operands, options: Options) -> tuple[BackendRequest, str | None]:
    """Returns the backend for a call, and the reason if that is the reference as a fallback."""
    if checks.is_exporting():
        return BackendRequest("reference"), None
    device = inputs.q.device
    name = _state.forced_backend or DEFAULT_BACKENDS.get(
        checks.get_device_type(inputs.q), "reference"
    )
    if _state.override_id:
        return BackendRequest(name, _state.override_id), None
    if name == "cuda" and options.output_mode not in cuda.OUTPUT_MODES:
        name = "triton"
    reason = get_unsupported_reason(name, device, inputs)
    if reason is None:
        return BackendRequest(name), None
    if _state.forced_backend:
        raise RuntimeError(f'backend "{name}" does not support this call: {reason}')
    if not torch.compiler.is_compiling():
        warn_once(f"axattn falls back to the slow reference: {reason}")
    return BackendRequest("reference"), reason
