"""Detects other work on the CPU or GPU, which slows the implementations unequally.

A baseline with many small parallel operators waits for a descheduled thread at every barrier, so
contention can inflate a speedup tenfold.
"""

import time
from statistics import median

import psutil
import torch

_MAX_EXCESS_CORES = 0.15
_CLOCK_TICK_SECONDS = 0.01  # the resolution of the kernel's CPU times
_GPU_HOST_THREAD_COUNT = 2  # the caller's and autograd's
_MAX_GPU_LATENCY_SECONDS = 300e-6  # An idle GPU takes about 10 µs, and a time slice over 1 ms.


class ContentionMonitor:
    """Observes the period from its construction to `get_contention`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu_latencies: list[float] = []
        self.start_time = time.perf_counter()
        self.start_foreign_seconds = _read_foreign_cpu_seconds()

    def probe_gpu(self) -> None:
        """Times a trivial kernel, which must wait for the time slice of any other process."""
        if self.device.type == "cuda":
            for _ in range(3):
                start_time = time.perf_counter()
                torch.ones(1, device=self.device)
                torch.cuda.synchronize(self.device)
                self.gpu_latencies.append(time.perf_counter() - start_time)

    def get_contention(self) -> str | None:
        """Returns a description of the other work, or None if there was no contention."""
        if (
            self.gpu_latencies
            and (latency := median(self.gpu_latencies)) > _MAX_GPU_LATENCY_SECONDS
        ):
            return f"a trivial kernel waited {1e6 * latency:.0f} µs for the GPU"
        seconds = time.perf_counter() - self.start_time
        foreign_seconds = _read_foreign_cpu_seconds() - self.start_foreign_seconds
        cpu_count = len(_get_usable_cpus())
        foreign_cores = (foreign_seconds - (cpu_count + 1) * _CLOCK_TICK_SECONDS) / seconds
        thread_count = (
            _GPU_HOST_THREAD_COUNT if self.device.type == "cuda" else torch.get_num_threads()
        )
        spare_cores = max(
            0, min(cpu_count, psutil.cpu_count(logical=False) or cpu_count) - thread_count
        )
        if foreign_cores > spare_cores + _MAX_EXCESS_CORES:
            return f"other processes used {foreign_cores:.1f} of {cpu_count} CPUs"
        return None


def _get_usable_cpus() -> list[int]:
    """Returns the CPU affinity of this process, or all CPUs on macOS, which has none."""
    return getattr(psutil.Process(), "cpu_affinity", lambda: [*range(psutil.cpu_count() or 1)])()


def _read_foreign_cpu_seconds() -> float:
    """Returns the time that other processes and the hypervisor have used on the usable CPUs."""
    usable_cpus = set(_get_usable_cpus())
    busy_seconds = sum(
        getattr(times, field, 0.0)
        for index, times in enumerate(psutil.cpu_times(percpu=True))
        for field in ("user", "nice", "system", "steal")
        if index in usable_cpus
    )
    return busy_seconds - time.process_time()
