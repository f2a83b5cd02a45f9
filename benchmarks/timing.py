"""Measures the time and the memory of calls."""

import itertools
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from .contention import ContentionMonitor

Call = Callable[[], object]
_MIN_SAMPLE_SECONDS = 5e-3  # A faster call is repeated within each sample.
_MAX_ATTEMPT_COUNT = 3


class Timings(NamedTuple):
    samples: dict[str, list[float]]  # in seconds, by the call's name
    contention: str | None  # set if every attempt ran under contention; see contention.py


def time_interleaved(
    calls: Mapping[str, Call], device: torch.device, seconds: float, min_round_count: int = 5
) -> Timings:
    """Times the calls alternately, so that drift affects all equally. Retries under contention."""
    synchronize = torch.get_device_module(device).synchronize

    def measure_sample(call: Call, repeat_count: int) -> float:
        synchronize()
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            call()
        synchronize()
        return (time.perf_counter() - start_time) / repeat_count

    warm_up_seconds = {name: measure_sample(call, 1) for name, call in calls.items()}
    warm_up_seconds |= {
        name: measure_sample(call, 1)
        for name, call in calls.items()
        if device.type == "cuda" or warm_up_seconds[name] < 1
    }
    for _ in range(_MAX_ATTEMPT_COUNT):
        samples: dict[str, list[float]] = {name: [] for name in calls}
        monitor, deadline = ContentionMonitor(device), time.perf_counter() + seconds
        for round_count in itertools.count(1):
            for name, call in calls.items():
                repeat_count = 1 + int(_MIN_SAMPLE_SECONDS / warm_up_seconds[name])
                samples[name].append(measure_sample(call, repeat_count))
            monitor.probe_gpu()
            if round_count >= min_round_count and time.perf_counter() > deadline:
                break
        if (contention := monitor.get_contention()) is None:
            break
    return Timings(samples, contention)


def capture_cuda_graphs(calls: Mapping[str, Call], device: torch.device) -> dict[str, Call]:
    """Returns a graph replay, which has no host overhead, for each call that can be captured."""
    replays: dict[str, Call] = {}
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
    for name, call in calls.items():
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            call()  # Libraries allocate a workspace for each stream.
            try:
                # torch.cuda.graph would also empty the allocator's cache, which takes far longer.
                graph.capture_begin(pool)
                try:
                    call()
                finally:
                    graph.capture_end()
                replays[name] = graph.replay
            except RuntimeError as error:
                print(f"{name} cannot be captured: {str(error).splitlines()[0]}")
    return replays


def measure_device_seconds(call: Call, device: torch.device, repeat_count: int = 5) -> float:
    """Returns the minimum time of `call`. A GPU sleeps until the host has queued all kernels."""
    if device.type != "cuda":
        return min(time_interleaved({"": call}, device, seconds=0, min_round_count=1).samples[""])
    events = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        for _ in range(repeat_count)
    ]
    for start, end in events:
        torch.cuda._sleep(3 * 10**6)
        start.record()
        call()
        end.record()
    torch.cuda.synchronize(device)
    return min(start.elapsed_time(end) for start, end in events) / 1e3


def measure_kernel_times(call: Call, repeat_count: int = 3) -> dict[str, float]:
    """Returns the microseconds that `call` spends in each GPU kernel, in launch order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeat_count):
            call()
        torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        if event.self_device_time_total:
            name = re.sub(r"void |\(anonymous namespace\)::|\w+::", "", event.key)[:72]
            times[name] += event.self_device_time_total
    return {name: round(total / repeat_count, 1) for name, total in times.items()}


def measure_peak_bytes(call: Call, device: torch.device) -> int:
    """Returns the peak of torch's allocated memory during `call`, minus the amount before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Otherwise the profiler logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    byte_changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(byte_changes))


def measure_saved_bytes(call: Call) -> int:
    """Returns the size of the storages that `call` saves for the backward pass."""
    storages = {}

    def record_storage(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        call()
    return sum(storage.nbytes() for storage in storages.values())
