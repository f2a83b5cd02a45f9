"""The roofline bound: the minimum time of a call, given its bytes, FLOPs and exponentials."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F

from ..timing import Call, time_interleaved
from .shapes import Group


class Workload(NamedTuple):
    """The operation counts and the memory traffic of a forward pass."""

    flop_count: float
    exponential_count: float
    input_bytes: float
    output_bytes: float


class PeakThroughput(NamedTuple):
    """The measured peak rates of a device."""

    flops_per_second: float
    bytes_per_second: float
    exponentials_per_second: float | None  # None on a CPU, which has no special function unit

    def compute_roofline_seconds(self, workload: Workload, has_backward: bool) -> float:
        """Returns the largest of the times for the bytes, the FLOPs and the exponentials.

        The backward pass reads the inputs and the output's gradient, writes the inputs' gradients,
        and has two matmuls for each forward one. Of the recomputed scores, only the exponentials
        are counted.
        """
        flop_count, exponential_count, input_bytes, output_bytes = workload
        if has_backward:
            flop_count, exponential_count = 3 * flop_count, 2 * exponential_count
            input_bytes, output_bytes = 3 * input_bytes, 2 * output_bytes
        return max(
            (input_bytes + output_bytes) / self.bytes_per_second,
            flop_count / self.flops_per_second,
            exponential_count / (self.exponentials_per_second or math.inf),
        )


def compute_attention_workload(
    query_count: int,
    seqlen_k: int,
    head_dim_qk: int,
    head_dim_v: int,
    group: Group,
    dtype: torch.dtype,
) -> Workload:
    """Returns the workload of `query_count` queries, counted over all sequences and heads."""
    multiply_adds_per_score = (
        3 * head_dim_qk + 2 * head_dim_v if group == "relative" else head_dim_qk + head_dim_v
    )
    bytes_per_channel = query_count * dtype.itemsize
    return Workload(
        flop_count=2 * query_count * seqlen_k * multiply_adds_per_score,
        exponential_count=query_count * seqlen_k,
        input_bytes=bytes_per_channel * (2 * head_dim_qk + head_dim_v),
        output_bytes=bytes_per_channel * head_dim_v,
    )


def measure_peak_throughput(device: torch.device, dtype: torch.dtype) -> PeakThroughput:
    def measure_rate(count: float, call: Call) -> float:
        return count / min(time_interleaved({"": call}, device, seconds=0.3).samples[""])

    is_gpu = device.type == "cuda"
    source = torch.ones(2**30 if is_gpu else 2**28, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    bytes_per_second = measure_rate(2 * source.nbytes, lambda: target.copy_(source))
    if is_gpu:
        from .exp_microbenchmark import run_exp_microbenchmark

        matrix = torch.randn(8192, 8192, dtype=dtype, device=device)
        flops_per_second = measure_rate(2 * 8192**3, lambda: matrix @ matrix)
        run_exp = partial(run_exp_microbenchmark, device)
        return PeakThroughput(flops_per_second, bytes_per_second, measure_rate(run_exp(), run_exp))
    # On AMD CPUs, oneDNN's convolution comes much closer to the peak than a matmul.
    x, weight = (
        torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((16, 128, 56, 56), (128, 128, 3, 3))
    )
    flops_per_second = measure_rate(2 * 16 * 54**2 * weight.numel(), lambda: F.conv2d(x, weight))
    return PeakThroughput(flops_per_second, bytes_per_second, None)
