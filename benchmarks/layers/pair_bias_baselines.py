"""Optional GPU baselines for a pair bias: cuEquivariance and trifast."""

import os
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor


def run_cuequivariance(q: Tensor, k: Tensor, v: Tensor, *, axis: int, bias: Tensor) -> Tensor:
    """Transposes to its layout, (batch, sequences, heads, seqlen, head_dim)."""
    os.environ["CUEQ_TRIATTN_FALLBACK_THRESHOLD"] = "0"  # Disables its PyTorch fallback.
    from cuequivariance_ops_torch import triangle_attention

    out = triangle_attention(*(t.movedim(1 + axis, 3) for t in (q, k, v)), bias[:, None])
    return out.movedim(3, 1 + axis)


def run_trifast(q: Tensor, k: Tensor, v: Tensor, *, axis: int, bias: Tensor) -> Tensor:
    """Transposes to its layout, (batch, heads, sequences, seqlen, head_dim)."""
    from trifast.torch import triangle_attention

    if q.shape[1] != q.shape[2]:
        raise ValueError(f"trifast requires a square grid, got {tuple(q.shape[1:3])}")
    is_masked = q.new_zeros(q.shape[:3], dtype=torch.bool)
    inputs = (t.movedim((3, 1 + axis), (1, 3)) for t in (q, k, v))
    return triangle_attention(*inputs, bias, is_masked).movedim((1, 3), (3, 1 + axis))


def get_installed_baselines() -> dict[str, Callable[..., Tensor]]:
    baselines = (
        ("cuEquivariance", "cuequivariance_ops_torch", run_cuequivariance),
        ("trifast", "trifast", run_trifast),
    )
    return {name: function for name, module, function in baselines if find_spec(module)}
