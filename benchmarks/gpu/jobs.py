"""The layer and model benchmarks as jobs. These functions run in the worker processes."""

import re
from collections.abc import Collection
from typing import Any

import torch

from ..layers.roofline import PeakThroughput, measure_peak_throughput
from ..layers.runner import LayerBenchmark
from ..layers.tasks import get_all_tasks
from ..result_files import Results, Row, build_header, get_default_dtype

_SECONDS_PER_COMPARISON = 0.15
_MAIN_MODELS = "Axial-ResNet-50S", "SegFormer-B0", "timm Swin-T", "torchvision Swin-T"
_benchmarks: dict[str, Any] = {}


def list_jobs(parts: Collection[str], match: str) -> list[str]:
    """Returns "layer NAME" and "model NAME" strings. Those that compile longest come first."""
    from ..models.axial_layers import AXIAL_LAYERS
    from ..models.zoo import COMPARISONS

    jobs = []
    if "bench" in parts or "compile" in parts:
        layer_names = get_all_tasks(include_all=True)
        jobs += [f"model {name}" for name in _MAIN_MODELS]
        jobs += [f"layer {name}" for name in layer_names if name.startswith("bias")]
        jobs += [f"model {name}" for name in AXIAL_LAYERS]
        jobs += [f"layer {name}" for name in layer_names]
    if "models" in parts:
        jobs += [f"model {name}" for name in COMPARISONS]
    return [job for job in dict.fromkeys(jobs) if re.search(match, job.partition(" ")[2])]


def prepare_job(
    job: str, device: torch.device, compile_baselines: bool, excluded: Collection[str]
) -> None:
    """Compiles and checks a job. `excluded` names baselines that have crashed the GPU."""
    kind, _, name = job.partition(" ")
    if kind == "layer":
        task = get_all_tasks(include_all=True)[name](device, get_default_dtype(device))
        _benchmarks[job] = LayerBenchmark(task, compile_baselines, excluded)
    else:
        from ..models.axial_layers import AXIAL_LAYERS
        from ..models.runner import ModelBenchmark
        from ..models.zoo import COMPARISONS

        _benchmarks[job] = ModelBenchmark((COMPARISONS | AXIAL_LAYERS)[name], device)


def time_job(job: str, peak_throughput: PeakThroughput) -> Row:
    arguments = (peak_throughput,) if job.startswith("layer") else ()
    return _benchmarks[job].measure(*arguments, _SECONDS_PER_COMPARISON)


def profile_job(job: str) -> Row:
    return {"kernel_us": _benchmarks.pop(job).profile()}


def describe_machine(device: torch.device) -> tuple[Results, PeakThroughput]:
    dtype = get_default_dtype(device)
    return build_header(device, dtype), measure_peak_throughput(device, dtype)
