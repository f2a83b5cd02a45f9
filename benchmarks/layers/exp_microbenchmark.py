"""A kernel that only computes exponentials, to measure a GPU's peak throughput of them."""

import torch
import triton
import triton.language as tl

_BLOCK_SIZE, _ITERATION_COUNT = tl.constexpr(1024), tl.constexpr(1024)


@triton.jit
def _exp_kernel(out_ptr: tl.tensor) -> None:
    offsets = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    values = offsets.to(tl.float32)
    for _ in tl.range(_ITERATION_COUNT, loop_unroll_factor=8):
        values = tl.exp2(-values)
    tl.store(out_ptr + offsets, values)


def run_exp_microbenchmark(device: torch.device, grid_size: int = 8192) -> int:
    """Launches the kernel, and returns the number of exponentials that it computes."""
    out = torch.empty(grid_size * _BLOCK_SIZE.value, dtype=torch.float32, device=device)
    _exp_kernel[(grid_size,)](out)
    return out.numel() * _ITERATION_COUNT.value
