"""The JSON result files of all benchmarks: their common header, their names and their rows."""

import json
import platform
import re
import subprocess
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from axattn import __version__
from axattn.backends import cpu

Results = dict[str, Any]  # the content of a result file
Row = dict[str, Any]  # the measurements of one layer or model

RESULTS_DIRECTORY = Path(__file__).with_name("results")
AXATTN_LABEL = "axattn"  # An implementation whose name does not start with it is a baseline.
CUDA_GRAPH_SUFFIX = "_cuda_graph"  # of the key of a mode that is timed as a CUDA graph
MIB = 2**20
_RECORDED_PACKAGES = (
    "torch",
    "triton",
    "onnxruntime",
    "timm",
    "torchvision",
    "transformers",
    "cuequivariance-ops-torch-cu13",
    "trifast",
)


def get_default_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def build_header(device: torch.device, dtype: torch.dtype) -> Results:
    """Returns the hardware, dtype, date, commit and package versions of this run."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        cpu_name = cpuinfo.get_cpu_info()["brand_raw"]
        hardware = f"{cpu_name}, {cpu.DEFAULT_INSTRUCTION_SET}, {torch.get_num_threads()} threads"
    git_command = f"git -C '{RESULTS_DIRECTORY}' describe --always --dirty 2>/dev/null"
    versions = {
        package.name: package.version
        for package in distributions()
        if package.name.replace("_", "-") in _RECORDED_PACKAGES
    }
    return {
        "hardware": hardware,
        "dtype": str(dtype).removeprefix("torch."),
        "date": date.today().isoformat(),
        "commit": subprocess.getoutput(git_command),
        "versions": versions | {"axattn": __version__, "python": platform.python_version()},
    }


def write_results(
    output_directory: Path, results: Results, suffix: str, indent: int | None = 1
) -> Path:
    """Writes HARDWARE-DTYPE-SUFFIX.json, and returns its path."""
    stem = re.sub(r"\W+", "-", f"{results['hardware']} {results['dtype']} {suffix}".lower())
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"{stem}.json"
    path.write_text(json.dumps(results, indent=indent) + "\n")
    return path


def format_row_name(name: str, contention: str | None) -> str:
    """Marks a row that was timed under contention. Means and plots exclude such rows."""
    return f"{name} (UNRELIABLE: {contention})" if contention else name
