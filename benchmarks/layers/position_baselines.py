"""Swin, BEiT, BoTNet and SAM attention as in PyTorch libraries, with `bias_attention`'s arguments.

The grid must have two axes, and the window must divide it.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention


class Buffers(NamedTuple):
    """The constant tensors that those models register as buffers."""

    table_indices: Tensor  # (seqlen, seqlen), into the flat table followed by prefix_bias
    axis_offsets: list[Tensor]  # (length, length) for each axis
    shift_mask: Tensor | None  # (windows, 1, seqlen, seqlen), additive


def _partition_windows(tensor: Tensor, window: Sequence[int], shift: int) -> Tensor:
    """Reshapes (batch, H, W, heads, head_dim) to (batch, windows, heads, seqlen, head_dim)."""
    tensor = tensor.roll((-shift, -shift), (1, 2)) if shift else tensor
    tensor = tensor.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return tensor.permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5).flatten(1, 2)


def _merge_windows(out: Tensor, shape: Sequence[int], window: Sequence[int], shift: int) -> Tensor:
    """Inverts `_partition_windows` for a tensor that had `shape`."""
    out = out.unflatten(3, window).unflatten(1, (shape[1] // window[0], -1))
    out = out.permute(0, 1, 4, 2, 5, 3, 6).reshape(shape)
    return out.roll((shift, shift), (1, 2)) if shift else out


@cache
def _get_buffers(
    grid: tuple[int, ...], window: tuple[int, ...], shift: int, prefix: int, device: torch.device
) -> Buffers:
    row_offsets, column_offsets = (
        length - 1 + torch.arange(length) - torch.arange(length)[:, None] for length in window
    )
    indices = row_offsets[:, None, :, None] * (2 * window[1] - 1) + column_offsets[:, None]
    indices = F.pad(indices.flatten(2).flatten(0, 1), (prefix, 0, prefix, 0))
    table_size = (2 * window[0] - 1) * (2 * window[1] - 1)
    indices[:prefix] = table_size
    indices[:, :prefix] = table_size + 1
    indices[:prefix, :prefix] = table_size + 2
    shift_mask = None
    if shift:
        region_ids = 2 * (torch.arange(grid[0]) < shift)[:, None] + (torch.arange(grid[1]) < shift)
        region_ids = _partition_windows(region_ids[None, :, :, None, None], window, shift)[0]
        shift_mask = (-100.0 * (region_ids != region_ids.mT)).to(device)
    axis_offsets = [row_offsets.to(device), column_offsets.to(device)]
    return Buffers(indices.to(device), axis_offsets, shift_mask)


def _run_with_buffers(
    baseline: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Any,
    shift: Any,
    grid: Any,
    **position_parameters: Any,
) -> Tensor:
    """Looks up the cached buffers outside `baseline`, which can be compiled."""
    prefix = 0 if grid is None else q.shape[1] - grid[0] * grid[1]
    grid = tuple(grid or q.shape[1:3])
    window = tuple(window or grid)
    buffers = _get_buffers(grid, window, shift[0], prefix, q.device)
    return baseline(q, k, v, buffers, window, shift[0], **position_parameters)


def _run_in_windows(
    attention: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    buffers: Buffers,
    window: Sequence[int],
    shift: int,
    *,
    table: Tensor | None = None,
    rel: Sequence[Tensor] | None = None,
    prefix_bias: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Calls `attention(q, k, v, bias, axis_biases)` on (batch, heads, seqlen, head_dim) tensors.

    `bias` is dense and comes from `table`. `axis_biases` has a (batch, heads, seqlen, length)
    tensor for each axis, and comes from `rel`. One of the two is None.
    """
    out_shape, is_flat = v.shape, q.ndim == 4
    q, k, v = (
        tensor.transpose(1, 2)[:, None] if is_flat else _partition_windows(tensor, window, shift)
        for tensor in (q, k, v)
    )
    windowed_shape, bias, axis_biases, merged_dim = v.shape, None, None, 0
    if table is not None:
        flat_table, indices = table.flatten(1), buffers.table_indices
        if prefix_bias is not None:
            flat_table = torch.cat([flat_table, prefix_bias], 1)
        bias = flat_table.index_select(1, indices.flatten()).view(1, -1, *indices.shape)
        if buffers.shift_mask is not None:
            # The windows are merged into the heads, so that the bias broadcasts over the batch.
            bias, merged_dim = (bias + buffers.shift_mask.to(bias)).flatten(0, 1)[None], 1
    q, k, v = (tensor.flatten(merged_dim, merged_dim + 1) for tensor in (q, k, v))
    if rel is not None:
        grid_q = q.unflatten(2, window)
        axis_biases = [
            torch.einsum(f"bhxyc,{axis}jc->bhxyj", grid_q, embeddings[offsets]).flatten(2, 3)
            for axis, embeddings, offsets in zip("xy", rel, buffers.axis_offsets, strict=True)
        ]
    out = attention(q, k, v, bias, axis_biases).reshape(windowed_shape)
    return out[:, 0].transpose(1, 2) if is_flat else _merge_windows(out, out_shape, window, shift)


def _to_dense_bias(bias: Any, axis_biases: list[Tensor] | None) -> Tensor:
    if axis_biases is None:
        return bias
    return (axis_biases[0][..., None] + axis_biases[1][..., None, :]).flatten(3)


def _run_eager(q: Tensor, k: Tensor, v: Tensor, *biases: Any) -> Tensor:
    return ((q * q.shape[-1] ** -0.5) @ k.mT + _to_dense_bias(*biases)).softmax(-1) @ v


def _run_sdpa(backend: SDPBackend | None, q: Tensor, k: Tensor, v: Tensor, *biases: Any) -> Tensor:
    q, k, v = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, k, v))
    with nullcontext() if backend is None else sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, _to_dense_bias(*biases))


def _run_flex(q: Tensor, k: Tensor, v: Tensor, bias: Any, axis_biases: list[Tensor] | None) -> Any:
    def add_bias(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if axis_biases is None:
            return score + bias[0, head, i, j]
        row_bias, column_bias = axis_biases
        width = column_bias.shape[-1]
        return score + row_bias[batch, head, i, j // width] + column_bias[batch, head, i, j % width]

    return flex_attention(q, k, v, add_bias)


def get_position_baselines(
    device: torch.device, use_compile: bool
) -> dict[str, Callable[..., Tensor]]:
    sdpa_backends: dict[str, SDPBackend | None] = {"SDPA": None}
    if device.type == "cuda":
        sdpa_backends = {
            "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
            "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
        }
    baselines: dict[str, Any] = {"eager": partial(_run_in_windows, _run_eager)}
    for name, backend in sdpa_backends.items():
        baselines[name] = partial(_run_in_windows, partial(_run_sdpa, backend))
    if use_compile:
        baselines["compiled"] = torch.compile(baselines["eager"], dynamic=False)
    if use_compile and device.type == "cuda":
        baselines["Flex"] = torch.compile(partial(_run_in_windows, _run_flex), dynamic=False)
    return {name: partial(_run_with_buffers, baseline) for name, baseline in baselines.items()}
