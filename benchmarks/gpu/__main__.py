"""Builds, tests and times the GPU kernels in the current environment, without network access.

A part that fails does not stop the others. Results are written as soon as they exist.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

from .commands import ONE_THREAD, Outcome, get_commands, run_command

if TYPE_CHECKING:
    from .suite import BenchmarkSuite

TEST_PARTS = "tests", "memcheck", "racecheck"
DEFAULT_PARTS = "build", *TEST_PARTS, "compile", "bench"
_PARALLEL_TIME_FRACTION = 0.6  # of the time after the build; the rest is for timing


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=[*DEFAULT_PARTS, "models", "sweep"], default=DEFAULT_PARTS)
    add("--out", type=Path, default=Path("build/gpu"), help="the output directory")
    add("--minutes", type=float, default=9.5, help="the timeout for all parts together")
    add("--device", default="cuda", help="cuda, or cpu to test this command itself")
    add("--match", default="", help="a regex to search in the names of the layers and models")
    add("--no-compile", action="store_true", help="omit the layers' torch.compile baselines")
    return parser.parse_args(argv)


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.parts = options, set(options.parts)
        self.deadline = time.monotonic() + 60 * options.minutes
        self.output_directory = options.out.resolve()
        self.output_directory.mkdir(parents=True, exist_ok=True)
        self.commands = get_commands(self.output_directory, options.device, options.match)
        self.outcomes: dict[str, Outcome] = {}
        self.benchmark_summary = ""

    def run_parts(self) -> None:
        self._run_command("build", self.deadline)
        deadline = self._get_deadline(0.7 if "sweep" in self.parts else 1)
        if self.parts & {"compile", "bench", "models"}:
            import torch  # The suite imports axattn, which must not be loaded before its build.

            from .suite import BenchmarkSuite

            os.environ |= ONE_THREAD
            suite = BenchmarkSuite(
                self.output_directory,
                torch.device(self.options.device),
                not self.options.no_compile,
            )
            try:
                self._run_benchmarks(suite, deadline)
            finally:
                suite.stop_workers()
        else:
            self._run_parallel_parts(None, deadline)
        self._run_command("sweep", self.deadline)

    def summarize(self) -> str:
        rows = [(name, *outcome) for name, outcome in list(self.outcomes.items())]
        table = tabulate(rows, ("Part", "Result", "Seconds", "Detail"), "github")
        return f"{self.benchmark_summary}\n\n{table}".strip() + "\n"

    def _get_deadline(self, fraction: float, deadline: float | None = None) -> float:
        """Returns the time at which `fraction` of the remaining time has passed."""
        return (now := time.monotonic()) + fraction * ((deadline or self.deadline) - now)

    def _run_parallel_parts(self, suite: "BenchmarkSuite | None", deadline: float) -> None:
        with ThreadPoolExecutor(len(TEST_PARTS)) as executor:
            results = executor.map(self._run_command, TEST_PARTS, [deadline] * len(TEST_PARTS))
            if suite:
                start_time = time.monotonic()
                suite.prepare_jobs(self.parts, self.options.match, deadline)
                self._add_job_outcome("compile", suite, suite.get_unprepared_jobs(), start_time)
            list(results)

    def _run_benchmarks(self, suite: "BenchmarkSuite", deadline: float) -> None:
        from ..layers import report
        from ..result_files import write_results

        if not self.parts & {"bench", "models"}:
            return self._run_parallel_parts(suite, deadline)
        self._run_parallel_parts(suite, self._get_deadline(_PARALLEL_TIME_FRACTION, deadline))
        start_time = time.monotonic()
        suite.time_jobs(deadline)  # Nothing else runs meanwhile.
        del self.outcomes["compile"]  # Its unfinished jobs have been retried.
        layer_results = suite.get_results("layer")
        if layer_results["rows"]:
            path = write_results(self.output_directory, layer_results, "all")
            report.plot_speedups(layer_results, path.with_suffix(".png"))
        self.benchmark_summary = suite.summarize()
        failures = [*report.list_failures(layer_results), *suite.get_results("model")["failures"]]
        self._add_job_outcome("bench", suite, failures, start_time)

    def _add_job_outcome(
        self, part: str, suite: "BenchmarkSuite", failures: Sequence[str], start_time: float
    ) -> None:
        result = "FAILED" if failures or not suite.jobs else "passed"
        detail = f"{len(suite.jobs)} layers and models, {len(failures)} failures"
        self._add_outcome(part, Outcome(result, round(time.monotonic() - start_time), detail))

    def _run_command(self, part: str, deadline: float) -> None:
        if part in self.parts:
            self._add_outcome(part, run_command(self.commands[part], deadline))

    def _add_outcome(self, part: str, outcome: Outcome) -> None:
        self.outcomes[part] = outcome
        print(f"{part}: {outcome.result} after {outcome.seconds} s; {outcome.detail}", flush=True)
        (self.output_directory / "summary.md").write_text(self.summarize())


def main(argv: Sequence[str] | None = None) -> int:
    run = Run(parse_arguments(argv))
    run.run_parts()
    print(f"\n{run.summarize()}\nResults are in {run.output_directory}")
    return 0 if all(outcome.result == "passed" for outcome in run.outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
