"""Times whole models against baselines, and other libraries' models before and after `fuse`.

A GPU runs under bfloat16 autocast. A training step is one forward and one backward pass.
"""

import argparse
import re
import sys
import traceback
from collections.abc import Sequence

from tqdm import tqdm

from ..arguments import add_device_argument, add_output_argument, add_seconds_argument
from ..result_files import build_header, get_default_dtype, write_results
from .report import format_summary
from .runner import ModelBenchmark
from .untuned import sample_comparison
from .zoo import COMPARISONS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add_device_argument(parser)
    add("--match", default="", help='a regex to search in the model names, such as "Swin"')
    add("--untuned", type=int, metavar="N", help="time N modules and models at random sizes")
    add("--compile", action="store_true", help="with --untuned, also time under torch.compile")
    add_seconds_argument(parser, default=2.0)
    add_output_argument(parser)
    options = parser.parse_args(argv)
    results = build_header(options.device, get_default_dtype(options.device))
    results |= {"rows": {}, "failures": {}}
    sampled = dict(sample_comparison(seed, options.compile) for seed in range(options.untuned or 0))
    suffix, comparisons = ("modules", sampled) if sampled else ("models", COMPARISONS)
    if options.match:
        suffix += " part"
    path = write_results(options.out, results, suffix)
    names = [name for name in comparisons if re.search(options.match, name)]
    for name in (progress := tqdm(names)):
        progress.set_description(name)
        try:
            row = ModelBenchmark(comparisons[name], options.device).measure(options.seconds)
            results["rows"][name] = row
        except Exception as error:
            traceback.print_exc()
            results["failures"][name] = repr(error)[:300]
        write_results(options.out, results, suffix)
    print(f"{format_summary(results)}\n\nResults: {path}")
    return 1 if results["failures"] or not results["rows"] else 0


if __name__ == "__main__":
    sys.exit(main())
