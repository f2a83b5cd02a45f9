"""Compiles every config for GPUs that need not be present, and prints each kernel's resources.

It fails on a compile error, on more shared memory than the target has, and on spills in a 16-bit
kernel (for Triton: on spills that take over 3% of the inner loop's instructions).
"""

import argparse
import sys
from collections.abc import Sequence
from itertools import chain

import torch
import triton
from tabulate import tabulate
from tqdm import tqdm

from ..layers.tasks import get_layer_tasks
from . import kernel_report, layer_report
from .ahead_of_time import TARGETS, create_compiler_pool
from .cases import KernelCase, generate_cases
from .kernel_report import CUDA_DTYPES, report_cuda_kernels, report_triton_kernels


def _select_brief_cases(cases: list[KernelCase]) -> list[KernelCase]:
    """Returns this Triton version's half of the bfloat16 cases, and one per other table entry."""
    is_oldest_triton = triton.__version__.startswith("3.6.")
    bfloat16_cases = [case for case in cases if case.dtype == torch.bfloat16]
    return [
        case
        for index, case in enumerate(bfloat16_cases)
        if (index % 4 in (0, 3)) == is_oldest_triton
    ] + [
        case
        for case in cases
        if case.tile_table_entry and case.dtype.itemsize > 2 and "scale" not in case.operands
    ]


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compile_report", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--match", default="", help='only cases that contain this, as "bfloat16"')
    parser.add_argument("--no-cuda", action="store_true", help="omit the kernels that need nvcc")
    parser.add_argument(
        "--brief", action="store_true", help="one case per table entry, and some combinations"
    )
    parser.add_argument(
        "--layers", action="store_true", help="report the benchmark layers' occupancy of an H100"
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse_arguments(argv)
    if options.layers:
        names = [name for name in get_layer_tasks(include_all=True) if options.match in name]
        with create_compiler_pool() as pool:
            rows = chain(*pool.map(layer_report.report_layer, names))
            print(tabulate(rows, layer_report.HEADER))
        return 0
    cuda_dtypes = ("bfloat16",) if options.brief else CUDA_DTYPES
    with create_compiler_pool() as pool:
        jobs = []
        for target in options.targets:
            if target.startswith("sm_") and not options.no_cuda:
                dtypes = [dtype for dtype in cuda_dtypes if options.match in dtype]
                jobs += [pool.submit(report_cuda_kernels, target, dtype) for dtype in dtypes]
            cases = [case for case in generate_cases(target) if options.match in str(case)]
            cases = _select_brief_cases(cases) if options.brief else cases
            jobs += [pool.submit(report_triton_kernels, target, case) for case in cases]
        reports = [report for job in tqdm(jobs, disable=None) for report in job.result()]
    print(tabulate([report.format_row() for report in reports], kernel_report.HEADER))
    violation_count = sum(bool(report.get_violation()) for report in reports)
    print(
        f"With Triton {triton.__version__}: {len(reports)} kernels, "
        f"{violation_count} with a violation"
    )
    return 1 if violation_count or not reports else 0


if __name__ == "__main__":
    sys.exit(main())
