"""Launches the C++ kernels of csrc/cpu."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.launch_plan import PlanBuilder
from .._core.problem import TABLES, Operands, Options
from . import native

_load_error = None
try:
    from .. import _cpu  # after torch, so that both use one OpenMP runtime
except ImportError as error:
    _load_error = (
        "the C++ extension is missing or does not load; reinstall axattn where there is a "
        f"C++17 compiler with OpenMP, and Python.h ({error})"
    )

INSTRUCTION_SETS = () if _load_error else _cpu.instruction_sets  # of this CPU, fastest first
DEFAULT_INSTRUCTION_SET = os.environ.get("AXATTN_CPU_ISA") or next(iter(INSTRUCTION_SETS), "")
_CPU_DEVICE = torch.device("cpu")
VECTORIZATIONS = "across_sequences", "across_queries"
# Results of this size or more request huge pages, as NumPy's arrays do. The faults of small pages
# can take a third of a call.
_MIN_HUGE_PAGE_BYTES = 4 << 20


class CpuConfig(NamedTuple):
    instruction_set: str = DEFAULT_INSTRUCTION_SET
    vectorization: str | None = None  # With None, the extension selects the faster one.


def get_unsupported_reason(device: torch.device, inputs: Operands | None = None) -> str | None:
    if device != _CPU_DEVICE and device.type != "cpu":  # The first comparison is faster.
        return f"the tensors are on {device}"
    if _load_error is None and DEFAULT_INSTRUCTION_SET not in INSTRUCTION_SETS:
        return (
            f"AXATTN_CPU_ISA is {DEFAULT_INSTRUCTION_SET!r}, "
            f"but this CPU supports {INSTRUCTION_SETS}"
        )
    return _load_error


def allocate_softmax_stats(inputs: Operands) -> Tensor:
    """Returns an empty tensor: the backward holds whole score rows and recomputes their softmax."""
    return inputs.q.new_empty(0)


def select_configs(
    tensors: Mapping[str, Tensor], options: Options, override: CpuConfig | None
) -> list[CpuConfig]:
    return [override or CpuConfig()]


def plan_forward(builder: PlanBuilder, options: Options, config: CpuConfig) -> None:
    _plan_launch(builder, options, config, "fwd", ("out", "out_rel", "lse"))


def plan_backward(builder: PlanBuilder, options: Options, config: CpuConfig) -> None:
    for name in ("scale", "decomposed_rel", *TABLES):  # The kernel accumulates into these.
        if f"grad_{name}" in builder.tensors:
            builder.run(Tensor.zero_, builder.tensors[f"grad_{name}"])
    _plan_launch(builder, options, config, "bwd", ("grad_q", "grad_k", "grad_v"))


def _plan_launch(
    builder: PlanBuilder,
    options: Options,
    config: CpuConfig,
    direction: str,
    result_names: tuple[str, ...],
) -> None:
    for name in result_names:
        if name in builder.tensors and builder.tensors[name].nbytes >= _MIN_HUGE_PAGE_BYTES:
            builder.run(_advise_huge_pages, builder.tensors[name])
    descriptor, tensors = native.build_descriptor(builder, options)
    vectorization = config.vectorization and VECTORIZATIONS.index(config.vectorization)
    layout = _cpu.ProblemLayout(descriptor)
    allocate = native.get_workspace_allocator(builder.device)
    builder.run(_launch_kernel, layout, allocate, config.instruction_set, vectorization, *tensors)
    operation = "score_stats" if options.output_mode == "score_stats" else "attention"
    builder.add_kernel_names(f"{operation}_{direction}_kernel")


def _advise_huge_pages(tensor: Tensor) -> None:
    _cpu.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)


def _launch_kernel(
    layout: Any, allocate: Any, instruction_set: str, vectorization: int | None, *tensors: Tensor
) -> None:
    pointers = list(map(Tensor.data_ptr, tensors))
    _cpu.run_attention(
        layout, pointers, allocate, instruction_set, vectorization, torch.get_num_threads()
    )
