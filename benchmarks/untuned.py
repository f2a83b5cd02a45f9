"""Times seeded random shapes that were not used for tuning, and lists the lowest speedups."""

import argparse
import math
import random
import sys
from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from .arguments import add_device_argument, add_output_argument
from .layers.report import MODES, TIME_HEADER, format_time_cells, get_speedup
from .layers.roofline import measure_peak_throughput
from .layers.runner import LayerBenchmark
from .layers.shapes import AxialShape, Group, PositionShape, ReductionShape
from .layers.tasks import (
    Task,
    TaskBuilder,
    make_axial_task,
    make_position_task,
    make_reduction_task,
)
from .result_files import AXATTN_LABEL, Row, build_header, format_row_name, write_results

SEQLENS = 7, 9, 14, 17, 24, 33, 49, 65, 100, 129, 200, 257, 513, 1024
HEAD_DIMS = 1, 2, 4, 6, 8, 16, 24, 32, 48, 64, 80, 128
_SECONDS_PER_COMPARISON = 0.1


def sample_task(rng: random.Random) -> tuple[str, TaskBuilder]:
    """Returns a name and a builder for a random task with about 10⁵ to 10⁷ scores."""
    head_count = rng.choice([1, 2, 4, 8])
    head_dim, seqlen = rng.choice(HEAD_DIMS), rng.choice(SEQLENS)
    token_count = int(10 ** rng.uniform(5, 7.2) / head_count / max(seqlen, head_dim))
    group: Any = rng.choice(["relative", "plain", "plain", "bias", "position", "reduced"])
    if group == "position":
        return _sample_position_task(rng, token_count, seqlen, head_count, head_dim)
    if group != "reduced":
        return _sample_axial_task(rng, group, token_count, seqlen, head_count, head_dim)
    batch_size = rng.choice([1, 4])
    seqlen_q = token_count // batch_size + 1
    shape = ReductionShape("", batch_size, seqlen_q, seqlen, head_count, head_dim)
    return group, partial(make_reduction_task, shape)


def _sample_position_task(
    rng: random.Random, token_count: int, seqlen: int, head_count: int, head_dim: int
) -> tuple[str, TaskBuilder]:
    window_length = max(2, math.isqrt(seqlen))
    parameter: Any = rng.choice(["table", "rel"])
    grid_length = window_length * rng.choice([1, 3])
    batch_size = max(1, token_count // grid_length**2)
    shape = PositionShape("", batch_size, grid_length, head_count, head_dim, parameter)
    if grid_length > window_length:
        shift = rng.randrange(window_length) * (parameter == "table")
        shape = shape._replace(window=window_length, shift=shift)
    return f"{parameter}, shift {shape.shift}", partial(make_position_task, shape)


def _sample_axial_task(
    rng: random.Random, group: Group, token_count: int, seqlen: int, head_count: int, head_dim: int
) -> tuple[str, TaskBuilder]:
    sequence_count, axis_count = max(1, token_count // seqlen), rng.choice([2, 2, 3])
    batch_size = rng.choice([1, max(1, sequence_count // 20)])
    other_axis_length = max(1, round((sequence_count / batch_size) ** (1 / (axis_count - 1))))
    grid = [other_axis_length] * (axis_count - 1)
    grid.insert(axis := rng.randrange(axis_count), seqlen)
    all_options = {"span": rng.choice([9, 33]), "causal": True, "key_mask": True, "dropout_p": 0.1}
    options = {name: value for name, value in all_options.items() if rng.random() < 0.2}
    shape = AxialShape("", group, batch_size, tuple(grid), axis, head_count, head_dim, head_dim)
    if rng.random() < 0.4:
        shape = shape._replace(layout="NCHW")

    def make_task(device: torch.device, dtype: torch.dtype) -> Task:
        task = make_axial_task(shape, device, dtype)
        arguments: dict[str, Any] = task.arguments | options
        if "key_mask" in options:
            key_mask = torch.rand(task.grad_out.shape[:-2], device=device) < 0.8
            # As with a padding mask, every query keeps at least one key.
            key_mask.movedim(1 + axis, 0)[:: 4 if "span" in options else seqlen] = True
            arguments["key_mask"] = key_mask
        return task._replace(arguments=arguments)

    return ", ".join([group, f"axis {axis}", *options]), make_task


def _summarize_speedups(rows: list[Row], mode: str) -> str:
    speedups = [get_speedup(row, mode) for row in rows]
    slower_count = sum(speedup < 1 for speedup in speedups)
    return f"{geometric_mean(speedups):.1f}x ({slower_count} slower than the baseline)"


def format_table(rows: list[Row], max_row_count: int) -> str:
    """Returns the geometric-mean speedups by dtype, and the rows with the lowest speedups."""
    rows = sorted(rows, key=lambda row: min(get_speedup(row, mode) for mode in MODES))
    reliable_rows = [row for row in rows if "contention" not in row]
    lines = []
    for dtype in sorted({row["dtype"] for row in reliable_rows}):
        dtype_rows = [row for row in reliable_rows if row["dtype"] == dtype]
        forward, forward_backward = (_summarize_speedups(dtype_rows, mode) for mode in MODES)
        lines.append(
            f"- {dtype}, {len(dtype_rows)} shapes: forward + backward {forward_backward}; "
            f"forward {forward}"
        )
    table = []
    for row in rows[:max_row_count]:
        name = format_row_name(row["name"], row.get("contention"))
        table.append([name, row["size"], row["dtype"], *format_time_cells(row, decimal_count=2)])
    header = "Call", "Size", "dtype", *TIME_HEADER
    return "\n".join([*lines, "", tabulate(table, header, "github", disable_numparse=True)])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.untuned", description=__doc__)
    add = parser.add_argument
    add_device_argument(parser)
    add("--seeds", type=int, nargs="+", default=range(120), help="each seed selects one shape")
    add("--compile", action="store_true", help="add the baselines that use torch.compile")
    add("--worst", type=int, default=20, help="the number of rows to print")
    add_output_argument(parser)
    options = parser.parse_args(argv)
    device, rows = options.device, []
    peak_throughput = measure_peak_throughput(device, torch.float32)
    dtypes = ["float32", "bfloat16", "float32" if device.type == "cpu" else "bfloat16"]
    for seed in tqdm(options.seeds, disable=None):
        rng = random.Random(seed)
        name, make_task = sample_task(rng)
        dtype = rng.choice(dtypes)
        row = LayerBenchmark(make_task(device, getattr(torch, dtype)), options.compile).measure(
            peak_throughput, _SECONDS_PER_COMPARISON
        )
        if AXATTN_LABEL in row["incorrect"]:
            raise SystemExit(
                f"axattn is incorrect at seed={seed}: {row['incorrect'][AXATTN_LABEL]}"
            )
        row = {key: row[key] for key in ("size", *MODES, "contention") if key in row}
        rows.append(row | {"name": name, "dtype": dtype, "seed": seed})
    results = build_header(device, torch.float32) | {"dtype": "mixed", "rows": rows}
    write_results(options.out, results, "untuned", indent=None)
    print(format_table(rows, options.worst))
    return 0


if __name__ == "__main__":
    sys.exit(main())
