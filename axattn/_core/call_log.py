"""`record_calls`, and the functions through which the other layers report to it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn


@dataclass
class CallRecord:
    """One attention call.

    Attributes:
        function: The public function or layer that was called.
        backend: The backend of the forward pass, or None if a fused layer ran its original code.
        kernels: The names of the forward kernels, in launch order. The reference has none.
        backward_backend, backward_kernels: The same, set when backward kernels have run.
        layer: The fused layer that ran its original code.
        reason: Why it did, or why the call did not use its first backend or kernel config.
    """

    function: str
    backend: str | None
    kernels: tuple[str, ...] = ()
    backward_backend: str | None = None
    backward_kernels: tuple[str, ...] = ()
    layer: nn.Module | None = None
    reason: str | None = None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.logs: tuple[list[CallRecord], ...] = ()


_state = _ThreadState()
# A backward pass can run on another thread, so it finds its record through the saved output.
_records_by_output: WeakKeyDictionary[torch.UntypedStorage, CallRecord] = WeakKeyDictionary()


@contextmanager
def record_calls() -> Iterator[list[CallRecord]]:
    """Yields a list that receives a `CallRecord` for each attention call on this thread.

    Contexts can be nested, and each list receives all calls within its context.
    """
    calls: list[CallRecord] = []
    outer_logs, _state.logs = _state.logs, (*_state.logs, calls)
    try:
        yield calls
    finally:
        _state.logs = outer_logs


@contextmanager
def suspend_recording() -> Iterator[None]:
    """Hides internal calls, such as those of `fuse`'s probe, from `record_calls`."""
    outer_logs, _state.logs = _state.logs, ()
    try:
        yield
    finally:
        _state.logs = outer_logs


def record_forward(
    function: str,
    backend: str,
    kernels: tuple[str, ...] = (),
    reason: str | None = None,
    out: Tensor | None = None,
) -> None:
    """`out` is the tensor that the call's backward pass will give to `record_backward`."""
    if _is_recording():
        _append_record(record := CallRecord(function, backend, kernels, reason=reason))
        if out is not None:
            _records_by_output[out.untyped_storage()] = record


def record_backward(
    backend: str, kernels: tuple[str, ...], reason: str | None, out: Tensor
) -> None:
    if _records_by_output and (record := _records_by_output.get(out.untyped_storage())):
        record.backward_backend, record.backward_kernels = backend, kernels
        record.reason = record.reason or reason


def record_original_forward(layer: nn.Module, reason: str) -> None:
    """Reports that the fused `layer` runs its original code for this call."""
    if _is_recording():
        _append_record(
            CallRecord(f"{type(layer).__name__}.forward", None, layer=layer, reason=reason)
        )


def _is_recording() -> bool:
    # A compiled graph must not depend on the state, or entering the context would recompile it.
    return not torch.compiler.is_compiling() and bool(_state.logs)


def _append_record(record: CallRecord) -> None:
    for log in _state.logs:
        log.append(record)
