"""The rows of the report, one for each kernel and target, and the limits that they must meet."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from axattn._triton.occupancy import cdiv
from axattn.testing import run_forward_backward

from .ahead_of_time import TARGETS, CompiledLaunch, compile_launches
from .cases import KernelCase, make_inputs
from .disassembly import ResourceUsage, read_amdgcn, read_cubin

CUDA_SOURCE_DIRECTORY = Path(__file__).parents[2] / "csrc" / "cuda"
CUDA_DTYPES = ("bfloat16", "float16", "float32")
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
HEADER = (
    *("Target", "Kernel", "Case", "Tile", "Registers", "Spills, B", "In loop", "Shared, KiB"),
    *("Load, bits", "Tensor cores", "Instructions per score", "Violation"),
)

# Triton's larger kernels use all 255 registers, and ptxas then spills a few around the inner loop
# at any tile size. So their limit is on the fraction of that loop's instructions that move spills.
_MAX_TRITON_SPILL_FRACTION = 0.03


class KernelReport(NamedTuple):
    target: str
    name: str  # starts with the backend
    case: str  # starts with the dtype
    tile: str
    usage: ResourceUsage
    shared_bytes: int
    scores_per_iteration: float  # of one thread, in the inner loop

    def get_violation(self) -> str:
        """Returns "shared memory" or "spills" if the kernel exceeds that limit, and else ""."""
        usage, shared_kib = self.usage, SHARED_KIB[self.target]
        has_spills = usage.spill_bytes > 0
        if self.name.startswith("triton"):
            spill_limit = _MAX_TRITON_SPILL_FRACTION * usage.loop_instruction_count
            has_spills = usage.loop_spill_count > spill_limit
        elif self.case.startswith("float32"):  # On smaller GPUs, Triton runs these calls.
            shared_kib = max(shared_kib, SHARED_KIB["sm_80"])
        if self.shared_bytes > shared_kib * 1024:
            return "shared memory"
        # The tiles are not tuned for these, which are compiled only to check that they fit.
        is_tuned = self.target not in ("sm_86", "sm_120") and "float32 parameters" not in self.case
        is_16_bit = self.case.startswith(("bfloat16", "float16"))
        return "spills" if has_spills and is_16_bit and is_tuned else ""

    def get_instructions_per_score(self) -> float | None:
        if not self.scores_per_iteration:
            return None
        return round(self.usage.loop_instruction_count / self.scores_per_iteration, 1)

    def format_row(self) -> tuple[object, ...]:
        usage = self.usage
        spill_fraction = f"{usage.loop_spill_count / usage.loop_instruction_count:.1%}"
        return (
            *(self.target, self.name, self.case, self.tile),
            *(usage.register_count, usage.spill_bytes),
            spill_fraction if usage.spill_bytes else None,
            *(cdiv(self.shared_bytes, 1024), usage.max_load_bits, usage.matmul_instruction),
            *(self.get_instructions_per_score(), self.get_violation()),
        )


def describe_triton_kernel(target: str, case: str, launch: CompiledLaunch) -> KernelReport:
    kernel, tile = launch.kernel, launch.tile
    if "cubin" in kernel.asm:
        usage = read_cubin(kernel.asm["cubin"])[kernel.name]
    else:
        usage = read_amdgcn(kernel.asm["amdgcn"])
    thread_count = kernel.metadata.num_warps * TARGETS[target].warp_size
    return KernelReport(
        target=target,
        name=f"triton {kernel.name}",
        case=case,
        tile=f"{tile.block_m}x{tile.block_n}, {tile.num_warps} warps" if tile else "",
        usage=usage,
        shared_bytes=kernel.metadata.shared,
        scores_per_iteration=tile.block_m * tile.block_n / thread_count if tile else 0,
    )


def report_triton_kernels(target: str, case: KernelCase) -> list[KernelReport]:
    operands, grad_out = make_inputs(case, torch.device("cpu"))
    try:
        launches = compile_launches(
            target,
            case.get_emulated_override(),
            lambda: run_forward_backward(case.run_attention, operands, grad_out),
        )
    except Exception as error:
        message = f"{case} does not compile for {target}: {case.tile_table_entry}"
        raise RuntimeError(message) from error
    return [describe_triton_kernel(target, str(case), launch) for launch in launches]


def report_cuda_kernels(target: str, dtype: str) -> list[KernelReport]:
    """Compiles every kernel in launch.cu. Each one supports all of its operands."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        options = "--options-file=nvcc.options", "-Iptx", "--Werror=all-warnings", "-cubin"
        build = f"-DAXATTN_DTYPE={dtype}", f"-arch={target}", "launch.cu", "-o", cubin.name
        subprocess.run(["nvcc", *options, *build], cwd=CUDA_SOURCE_DIRECTORY, check=True)
        usages = read_cubin(Path(cubin.name).read_bytes())
    reports = []
    for symbol, usage in usages.items():
        signature = subprocess.check_output(["c++filt", symbol], text=True)
        name = re.findall(r"cuda::(\w+)[<(]", signature)[0]
        # The template arguments are head_dim_qk, head_dim_v and the bytes of shared memory.
        integers = re.findall(r", (\d+)", signature)
        case = f"{dtype} d={integers[0]}/{integers[1]}" if integers else dtype
        is_attention = len(integers) > 2
        reports.append(
            KernelReport(
                target=target,
                name=f"cuda {name}",
                case=f"{case}, separate_rel_v" if ", true" in signature else case,
                tile="32, 4 sequences" if is_attention else "",
                usage=usage,
                shared_bytes=int(integers[2]) if is_attention else 0,
                scores_per_iteration=32 if is_attention else 0,
            )
        )
    return sorted(reports, key=lambda report: (len(report.case), report.case, report.name))
