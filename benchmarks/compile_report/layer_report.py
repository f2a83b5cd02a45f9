"""The Triton launches of the benchmark layers at GPU sizes, and their occupancy of an H100."""

import torch

from axattn._triton.config import ConfigOverride
from axattn._triton.occupancy import cdiv
from axattn.testing import run_forward_backward

from ..layers.tasks import get_layer_tasks
from .ahead_of_time import compile_launches
from .cases import H100_SM_COUNT
from .kernel_report import KernelReport, describe_triton_kernel

HEADER = (
    *("Layer", "Kernel", "Tile", "Registers", "Spills, B", "Instructions per score"),
    *("Programs", "Resident warps", "Waves"),
)
_REGISTERS_PER_SM = 2**16
_SHARED_BYTES_PER_SM = 228 * 1024
_RESERVED_SHARED_BYTES_PER_PROGRAM = 1024
_WARPS_PER_SM = 64
_PROGRAMS_PER_SM = 32


def _get_programs_per_sm(report: KernelReport, num_warps: int) -> int:
    registers_per_warp = cdiv(report.usage.register_count, 8) * 256
    return min(
        _REGISTERS_PER_SM // registers_per_warp // num_warps,
        _SHARED_BYTES_PER_SM // (report.shared_bytes + _RESERVED_SHARED_BYTES_PER_PROGRAM),
        _WARPS_PER_SM // num_warps,
        _PROGRAMS_PER_SM,
    )


def report_layer(name: str) -> list[tuple[object, ...]]:
    """Returns a row for each launch. A wave is as many programs as the GPU holds at once."""
    make_task = get_layer_tasks(include_all=True)[name]
    task = make_task(torch.device("cpu"), torch.bfloat16, use_gpu_batch=True)
    function = task.wrap_attention(task.attention)
    launches = compile_launches(
        "sm_90",
        ConfigOverride(sm_count=H100_SM_COUNT),
        lambda: run_forward_backward(function, task.arguments, task.grad_out),
    )
    rows: list[tuple[object, ...]] = []
    for launch in launches:
        report = describe_triton_kernel("sm_90", name, launch)
        num_warps = launch.kernel.metadata.num_warps
        programs_per_sm = _get_programs_per_sm(report, num_warps)
        wave_count = launch.grid_size / programs_per_sm / H100_SM_COUNT
        rows.append(
            (
                *(name, launch.kernel.name, report.tile),
                *(report.usage.register_count, report.usage.spill_bytes),
                report.get_instructions_per_score(),
                *(launch.grid_size, programs_per_sm * num_warps, round(wave_count, 1)),
            )
        )
    return rows
