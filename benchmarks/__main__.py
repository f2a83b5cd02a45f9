"""Checks axattn's layers against the reference, and times them against PyTorch baselines."""

import argparse
import re
import sys
import traceback
from collections.abc import Sequence

import torch
from tqdm import tqdm

from .arguments import add_device_argument, add_output_argument, add_seconds_argument
from .layers import report
from .layers.roofline import measure_peak_throughput
from .layers.runner import LayerBenchmark, measure_saved_memory
from .layers.tasks import get_all_tasks
from .result_files import build_header, get_default_dtype, write_results


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add_device_argument(parser)
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on a CPU, bfloat16 on a GPU",
    )
    add("--all", action="store_true", help="time all shapes, not only the main ones")
    add("--match", default="", help='a regex to search in "GROUP NAME", such as "plain|stage 1"')
    add_seconds_argument(parser, default=1.0)
    add("--no-compile", action="store_true", help="omit the baselines that use torch.compile")
    add_output_argument(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_arguments(argv)
    device = options.device
    dtype = getattr(torch, options.dtype) if options.dtype else get_default_dtype(device)
    tasks = get_all_tasks(include_all=options.all or bool(options.match))
    if not (names := [name for name in tasks if re.search(options.match, name)]):
        raise SystemExit(f"--match {options.match!r} matches none of: {', '.join(tasks)}")
    suffix = "part" if options.match or options.no_compile else "all" if options.all else "quick"
    peak_throughput = measure_peak_throughput(device, dtype)
    results = build_header(device, dtype)
    results |= {"peak_throughput": peak_throughput._asdict(), "rows": [], "failures": {}}
    results["saved_bytes"] = measure_saved_memory(device, dtype, strides=(16, 8, 4))
    for name in (progress := tqdm(names)):
        progress.set_description(name)
        try:
            task = tasks[name](device, dtype)
            row = LayerBenchmark(task, compile_baselines=not options.no_compile).measure(
                peak_throughput, options.seconds
            )
            results["rows"].append(row)
        except Exception as error:
            traceback.print_exc()
            results["failures"][name] = f"{error!r} {error.__cause__ or ''}"[:300]
        path = write_results(options.out, results, suffix)

    report.plot_speedups(results, path.with_suffix(".png"))
    print(f"\n{results['hardware']}, {results['dtype']}.")
    print("Speedups are over the fastest baseline. Headings give their geometric means.\n")
    print(f"{report.format_tables(results)}\n\nResults and plot: {path.with_suffix('')}.json, .png")
    failures = report.list_failures(results)
    print("\n".join(failures) or "All results match the float64 reference.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
