"""The benchmarks' contention detection, with simulated clocks."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import contention


@pytest.mark.parametrize(
    "cpu_count, own_cores, foreign_cores, stolen_cores, expected",
    [
        (2, 2.0, 0.0, 0.0, None),
        (2, 1.9, 0.1, 0.0, None),
        (2, 1.0, 1.0, 0.0, "other processes used 1.0 of 2 CPUs"),
        (2, 1.5, 0.0, 0.5, "other processes used 0.5 of 2 CPUs"),
        (8, 2.0, 4.0, 0.0, None),
        (8, 1.0, 7.0, 0.0, "other processes used 7.0 of 8 CPUs"),
    ],
)
def test_cpu_contention(monkeypatch, cpu_count, own_cores, foreign_cores, stolen_cores, expected):
    def get_cpu_times(percpu):
        user, steal = (
            clock.now * cores / cpu_count for cores in (own_cores + foreign_cores, stolen_cores)
        )
        return [SimpleNamespace(user=user, steal=steal)] * cpu_count

    clock = SimpleNamespace(
        now=0, perf_counter=lambda: clock.now, process_time=lambda: clock.now * own_cores
    )
    monkeypatch.setattr(contention, "time", clock)
    monkeypatch.setattr(contention, "_get_usable_cpus", lambda: range(cpu_count))
    monkeypatch.setattr(contention.psutil, "cpu_times", get_cpu_times)
    monkeypatch.setattr(contention.psutil, "cpu_count", lambda logical: cpu_count)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monitor = contention.ContentionMonitor(torch.device("cpu"))
    clock.now = 10
    assert monitor.get_contention() == expected


def test_gpu_contention():
    monitor = contention.ContentionMonitor(torch.device("cuda"))
    monitor.gpu_latencies = [10e-6, 2e-3, 2e-3]
    assert monitor.get_contention() == "a trivial kernel waited 2000 µs for the GPU"
