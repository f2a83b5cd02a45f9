"""Times calls so small that host overhead dominates, against SDPA and an empty operator."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional as F

from axattn import axial_attention, bias_attention, sr_attention

from .arguments import add_device_argument, add_output_argument, add_seconds_argument
from .result_files import Row, build_header, format_row_name, get_default_dtype, write_results
from .timing import time_interleaved


class _EmptyFunction(torch.autograd.Function):
    """Only allocates its results: a lower bound for an operator with a backward pass in Python."""

    @staticmethod
    def forward(ctx: Any, *qkv: Tensor) -> Tensor:
        ctx.save_for_backward(*qkv)
        return torch.empty_like(qkv[2])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _run_relative_attention(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
    return axial_attention(q, k, v, axis=1, rel_q=tables[0], rel_k=tables[1], rel_v=tables[2])


def _run_window_attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    return bias_attention(q, k, v, table=table, window=2, shift=1)


def measure_overhead(device: torch.device, dtype: torch.dtype, seconds: float) -> dict[str, Row]:
    """Returns median microseconds for 4 sequences of 4 tokens, with one head of dimension 16."""

    def make_input(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    sdpa_qkv, grid_qkv, sequence_qkv = (
        [make_input(*shape, 16) for _ in "qkv"] for shape in ((4, 1, 4), (1, 4, 4, 1), (4, 4, 1))
    )
    tables, bias_table = [make_input(7, 16) for _ in "qkv"], make_input(1, 3, 3)
    cases: dict[str, tuple[Callable[..., Tensor], list[Tensor]]] = {
        "SDPA": (F.scaled_dot_product_attention, sdpa_qkv),
        "An empty `autograd.Function`": (_EmptyFunction.apply, sdpa_qkv),
        "`axial_attention`": (partial(axial_attention, axis=1), grid_qkv),
        "`axial_attention`, three tables": (_run_relative_attention, [*grid_qkv, *tables]),
        "`sr_attention`": (sr_attention, sequence_qkv),
        "`bias_attention`, table and windows": (_run_window_attention, [*grid_qkv, bias_table]),
    }
    forward_calls = {name: partial(function, *inputs) for name, (function, inputs) in cases.items()}

    def run_forward_backward(name: str, grad_out: Tensor) -> object:
        return torch.autograd.grad(forward_calls[name](), cases[name][1], grad_out)

    forward_backward_calls = {
        name: partial(run_forward_backward, name, torch.randn_like(call()))
        for name, call in forward_calls.items()
    }
    with torch.no_grad():
        timings = {"inference": time_interleaved(forward_calls, device, seconds)}
    timings["forward_backward"] = time_interleaved(forward_backward_calls, device, seconds)
    contention = timings["inference"].contention or timings["forward_backward"].contention
    return {
        format_row_name(name, contention): {
            mode: round(1e6 * median(timings[mode].samples[name]), 1) for mode in timings
        }
        for name in cases
    }


def format_table(rows: dict[str, Row]) -> str:
    table = [(name, row["inference"], row["forward_backward"]) for name, row in rows.items()]
    header = "Call", "Inference, µs", "Forward + backward, µs"
    return tabulate(table, header, "github", floatfmt=".0f")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    add_device_argument(parser)
    add_seconds_argument(parser, default=2.0)
    add_output_argument(parser)
    options = parser.parse_args(argv)
    dtype = get_default_dtype(options.device)
    results = build_header(options.device, dtype)
    results["rows"] = measure_overhead(options.device, dtype, options.seconds)
    write_results(options.out, results, "overhead")
    print(format_table(results["rows"]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
