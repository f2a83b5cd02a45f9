"""The parts of `make gpu` that are external commands."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
_TERMINATION_TIMEOUT_SECONDS = 3  # for an interrupted command to report its partial results
_TIMEOUT_STATUSES = 124, -9  # of `timeout`, after SIGINT and after SIGKILL


class Command(NamedTuple):
    arguments: Sequence[object]
    log_path: Path
    environment: Mapping[str, str]


class Outcome(NamedTuple):
    result: str
    seconds: int
    detail: str


def get_commands(output_directory: Path, device: str, match: str) -> dict[str, Command]:
    python, log_path = sys.executable, output_directory / "log.txt"
    # At a low priority, the tests use the cores that the benchmark's compilers leave idle.
    pytest = "nice", python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
    worker_options = f"-n{min(12, len(os.sched_getaffinity(0)))}", "--max-worker-restart=30"

    def get_sanitizer_command(tool: str, *tests: str) -> Command:
        options = f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=attention_"
        return Command(
            ("compute-sanitizer", *options, *pytest[1:], "-m", "sanitize", *tests),
            output_directory / f"{tool}.log",
            ONE_THREAD | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # Pooling hides overruns.
        )

    sweep_options = "--device", device, "--match", match, output_directory / "sweep.txt"
    return {
        "build": Command(
            (python, "setup.py", "-q", "build_ext", "--inplace", "--parallel=2"),
            log_path,
            _get_architectures(),
        ),
        "tests": Command(
            (*pytest, *worker_options, "-m", "gpu"), output_directory / "tests.log", ONE_THREAD
        ),
        "memcheck": get_sanitizer_command(
            "memcheck", "tests/kernels/test_cuda.py", "tests/kernels/test_gpu.py"
        ),
        "racecheck": get_sanitizer_command(
            "racecheck", "tests/kernels/test_cuda.py", "-k", "float16"
        ),
        "sweep": Command(
            (python, "-m", "benchmarks.gpu.sweep", *sweep_options), log_path, ONE_THREAD
        ),
    }


def run_command(command: Command, deadline: float) -> Outcome:
    """Stops the command and its child processes at `deadline`, a time.monotonic() value."""
    start_time = time.monotonic()
    timeout_seconds = max(1, deadline - start_time - _TERMINATION_TIMEOUT_SECONDS)
    timeout = (
        "timeout",
        "--signal=INT",
        f"--kill-after={_TERMINATION_TIMEOUT_SECONDS}",
        timeout_seconds,
    )
    with command.log_path.open("a+", errors="replace") as log:
        start_offset = log.tell()
        status = subprocess.call(
            [str(argument) for argument in (*timeout, *command.arguments)],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **command.environment},
            stdout=log,
            stderr=log,
        )
        log.seek(start_offset)
        last_line = (log.read().strip().splitlines() or [""])[-1]
    result = "passed" if status == 0 else "timeout" if status in _TIMEOUT_STATUSES else "FAILED"
    return Outcome(result, round(time.monotonic() - start_time), last_line.strip("= ")[:90])


def _get_architectures() -> dict[str, str]:
    """Shortens the build to this machine's GPUs, unless the caller has listed some."""
    status, output = subprocess.getstatusoutput(
        "nvidia-smi --query-gpu=compute_cap --format=csv,noheader"
    )
    if status or "TORCH_CUDA_ARCH_LIST" in os.environ:
        return {}
    return {"TORCH_CUDA_ARCH_LIST": " ".join(sorted(set(output.split())))}
