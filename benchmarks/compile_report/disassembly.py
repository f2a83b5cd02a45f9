"""Reads the resource usage of a compiled GPU kernel from its machine code."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton


class ResourceUsage(NamedTuple):
    register_count: int
    spill_bytes: int  # per thread
    max_load_bits: int  # of a load from global memory
    matmul_instruction: str  # empty if the kernel uses no tensor cores
    loop_instruction_count: int  # in one iteration of the innermost loop with an exponential
    loop_spill_count: int  # those of them that load or store spilled registers


class _InstructionPatterns(NamedTuple):
    branch: str  # captures the label
    exponential: str
    matmul: str  # captures the instruction
    spill: str


_SASS_PATTERNS = _InstructionPatterns(
    branch=r"BRA\b.*`\((\S+)\)",
    exponential=r"MUFU\.EX2",
    matmul=r"\b(UTC\w*MMA|HGMMA|HMMA|DMMA)\b",
    spill=r"\b(LDL|STL)\b",
)
_AMDGCN_PATTERNS = _InstructionPatterns(
    branch=r"s_c?branch\w* (\S+)",
    exponential=r"v_exp_f32",
    matmul=r"\bv_(mfma)",
    spill=r"\bscratch_(load|store)",
)


def run_on_cubin(tool: str, cubin: bytes, *options: str) -> str:
    """Returns the output of `tool`: cuobjdump or nvdisasm, which Triton ships."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        path = getattr(triton.knobs.nvidia, tool).path
        command = [path, *options, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def read_cubin(cubin: bytes) -> dict[str, ResourceUsage]:
    """Returns the usage of each kernel, by its symbol."""
    resources = run_on_cubin("cuobjdump", cubin, "-res-usage")
    sections = re.split(r"^\.text\.(\S+):$", run_on_cubin("nvdisasm", cubin, "-c"), flags=re.M)
    code = dict(zip(sections[1::2], sections[2::2], strict=True))
    usages = {}
    for name, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", resources):
        lines = re.findall(r"^\.L\S+:$|(?<=\*/) +[^/]+ ?;$", code[name], flags=re.M)
        load_bits = [
            int(match[1]) if (match := re.search(r"\.[US]?(\d+)\b", load)) else 32
            for load in re.findall(r"\bLDG(?:STS)?\.\S+", code[name])
        ]
        usages[name] = ResourceUsage(
            int(registers), int(stack), max(load_bits), *_analyze_code(lines, _SASS_PATTERNS)
        )
    return usages


def read_amdgcn(assembly: str) -> ResourceUsage:
    def read_field(name: str) -> int:
        return int(re.findall(rf"\.{name}:\s+(\d+)", assembly)[0])

    lines = re.findall(r"^\.LBB\w+:|^\t[a-z]\w+_.*", assembly, flags=re.M)
    loads = re.findall(r"(?:global|buffer)_load_\w*?(byte|short|dword)(?:x(\d))?", assembly)
    bits = {"byte": 8, "short": 16, "dword": 32}
    return ResourceUsage(
        read_field("vgpr_count"),
        read_field("private_segment_fixed_size"),
        max(bits[unit] * int(count or 1) for unit, count in loads),
        *_analyze_code(lines, _AMDGCN_PATTERNS),
    )


def _analyze_code(lines: list[str], patterns: _InstructionPatterns) -> tuple[str, int, int]:
    """Returns the last three fields of `ResourceUsage`. `lines` are labels and instructions.

    The count skips each branch that has neither an exponential nor a matmul, such as the mask of
    a sequence's last tile. A kernel without an inner loop counts as one iteration.
    """

    def find_matches(pattern: str) -> dict[int, re.Match[str]]:
        return {index: m for index, line in enumerate(lines) if (m := re.search(pattern, line))}

    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    branch_targets = {
        index: labels[match[1]]
        for index, match in find_matches(patterns.branch).items()
        if match[1] in labels
    }
    exponentials, matmuls = find_matches(patterns.exponential), find_matches(patterns.matmul)
    loops = [
        range(target, index + 1)
        for index, target in branch_targets.items()
        if any(target < exponential < index for exponential in exponentials)
    ]
    loop = min(loops, key=len, default=range(len(lines)))

    index, instruction_count, spill_count = loop.start, 0, 0
    while index in loop:
        instruction_count += not lines[index].endswith(":") and "NOP" not in lines[index]
        spill_count += bool(re.search(patterns.spill, lines[index]))
        target = branch_targets.get(index, index)
        skips_work = any(index < work < target for work in (*exponentials, *matmuls))
        index = target if index < target < loop.stop and not skips_work else index + 1
    matmul_instruction = "+".join(sorted({match[1] for match in matmuls.values()}))
    return matmul_instruction, instruction_count, spill_count
