"""Worker processes that keep compiled benchmarks in memory, to be timed one at a time."""

import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from typing import Any

import torch


class DeviceLost(Exception):
    """The CUDA context is unusable. The argument names the responsible implementation, if known."""


class Worker:
    """One process. It starts at the first call, and again after a crash or a timeout."""

    def __init__(self) -> None:
        self.prepared_jobs: set[str] = set()
        self._executor: ProcessPoolExecutor | None = None
        self._process_id = 0

    def call[Result](
        self, deadline: float, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Raises TimeoutError at `deadline`, a time.monotonic() value."""
        if self._executor is None:
            self._executor = ProcessPoolExecutor(1, get_context("spawn"))
            self._process_id = self._executor.submit(os.getpid).result()
        try:
            future = self._executor.submit(_call_and_check_device, function, *arguments)
            return future.result(deadline - time.monotonic())
        except (TimeoutError, BrokenExecutor, DeviceLost):
            self.stop()
            raise

    def stop(self) -> None:
        if self._executor is not None:
            with suppress(ProcessLookupError):
                os.kill(self._process_id, signal.SIGKILL)
            self._executor.shutdown()
        self._executor = None
        self.prepared_jobs.clear()


def check_device(implementation: str = "") -> None:
    """Raises DeviceLost if an illegal access has made every later CUDA call fail."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise DeviceLost(implementation) from error


def _call_and_check_device[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return function(*arguments)
    except DeviceLost:
        raise
    except Exception:
        check_device()
        raise
    finally:
        with suppress(RuntimeError):
            torch.cuda.empty_cache()  # The other workers share the GPU's memory.
