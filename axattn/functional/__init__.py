"""The public functions: they validate their arguments, apply autocast and call the operator."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core import checks
from .._core.dropout import add_dropout
from .._core.problem import MAX_SEQLEN, Operands, Options, map_tokens
from .._ops import run_attention
from ._layout import Layout
from ._position import add_position_parameters
from ._sharded import is_sharded, run_sharded_attention
from ._window import clip_window_to_grid


def axial_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    axis: int,
    scale: float | Tensor | None = None,
    rel_q: Tensor | None = None,
    rel_k: Tensor | None = None,
    rel_v: Tensor | None = None,
    bias: Tensor | None = None,
    table: Tensor | None = None,
    mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    span: int | None = None,
    causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax attention along one axis of a grid. With query i, key j and δ = j - i:

        s[i, j] = scale q[i]·k[j] + q[i]·rel_q[δ] + k[j]·rel_k[δ] + table[δ] + bias[i, j]
        out[i]  = Σ_j softmax(s)[i, j] (v[j] + rel_v[δ])

    Args:
        q, k: `(batch, *grid, heads, d_qk)`, with 1 to 3 grid axes and any strides. d_qk ≤ 256.
        v: `(batch, *grid, heads, d_v)`. d_v ≤ 512.
        axis: The grid axis to attend along. On an image, 0 is along columns and 1 along rows.
        scale: Multiplies q·k alone: a number or a `(heads,)` tensor. The default is d_qk ** -0.5.
        rel_q, rel_k, rel_v: `(2R+1, d)` or `(heads, 2R+1, d)`. Row R + δ, with δ clamped to ±R.
        bias: Broadcasts to `(batch, heads, L, L)`. All sequences of a sample share it.
        table: `(heads, 2R+1)`, a scalar per head and clamped offset.
        mask: Bool `(batch, *grid)`. A position that is False neither attends nor is attended to,
            and its output is zero.
        key_mask: The same for keys only. A query whose keys are all masked gives zero.
        span: An odd sliding-window size m: a query attends to keys with abs(δ) ≤ (m - 1) / 2.
        causal: A query attends only to keys with δ ≤ 0.
        dropout_p: The dropout probability of the attention weights, below 1. Pass 0 to evaluate.

    Returns:
        A tensor of v's shape. Every float tensor argument gets a gradient. If q is a `DTensor`,
        so is the result, with the same placements.
    """
    head_scale = scale if isinstance(scale, Tensor) else None
    inputs = Operands(*_apply_autocast(q, k, v, head_scale, rel_q, rel_k, rel_v, table, bias))
    checks.check_qkv(inputs.q, inputs.k, inputs.v)
    axis = checks.check_axis(axis, q.ndim - 3)
    checks.check_seqlen(q.shape[1 + axis])
    _check_position_parameters(inputs, q.shape[1 + axis])
    if mask is not None or key_mask is not None:
        inputs = _add_masks(inputs, mask, key_mask)

    span = checks.check_span(span)
    span_radius = MAX_SEQLEN if span is None else min(span // 2, MAX_SEQLEN)
    span_right = 0 if checks.check_bool("causal", causal) else span_radius
    options = Options(
        axis,
        _get_uniform_scale(scale, q.shape[-1]),
        span_radius,
        span_right,
        function="axial_attention",
    )
    inputs, options = add_dropout(inputs, options, dropout_p)
    return (
        run_sharded_attention(inputs, options)
        if is_sharded(q)
        else run_attention(inputs, options).out
    )


def criss_cross_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Attention over all the axes through each position, under one softmax.

    A position counts itself as a key once. The arguments are those of `axial_attention`. CCNet has
    one head and a scale of 1.
    """
    inputs = Operands(*_apply_autocast(q, k, v, scale if isinstance(scale, Tensor) else None))
    checks.check_qkv(inputs.q, inputs.k, inputs.v)
    for length in q.shape[1:-2]:
        checks.check_seqlen(length)
    _check_position_parameters(inputs, 0)
    if mask is not None:
        inputs = _add_masks(inputs, mask, None)

    options = Options(
        0,
        _get_uniform_scale(scale, q.shape[-1]),
        output_mode="return_lse",
        function="criss_cross_attention",
    )
    diagonal_mask = F.pad(inputs.q.new_full((q.shape[-2], 1), -math.inf), (1, 1))
    axis_outputs = [
        run_attention(
            inputs._replace(bias_table=diagonal_mask if axis else None), options._replace(axis=axis)
        )
        for axis in range(q.ndim - 3)
    ]
    lse = torch.stack([lse for _, _, lse in axis_outputs if lse is not None])
    axis_weights = lse.clamp(min=torch.finfo(lse.dtype).min).softmax(0).to(inputs.v.dtype)
    out = axis_outputs[0][0] * axis_weights[0]
    for axis in range(1, len(axis_outputs)):
        out.addcmul_(axis_outputs[axis][0], axis_weights[axis])
    return out


def bias_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    table: Tensor | None = None,
    rel: Sequence[Tensor] | None = None,
    window: int | Sequence[int] | None = None,
    shift: int | Sequence[int] = 0,
    grid: Sequence[int] | None = None,
    prefix_bias: Tensor | None = None,
    mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax attention over a whole grid, or within its windows. With δ = key - query per axis:

        s[i, j] = scale q[i]·k[j] + table[δ] + Σ_a q[i]·rel[a][δ_a] + bias[i, j]

    Below, n is the window's length on an axis, or else the grid's, and L is its token count.

    Args:
        q, k, v, scale, mask, key_mask, dropout_p: As in `axial_attention`.
        bias: Broadcasts to `(batch, heads, L, L)`. All windows of a sample share it.
        table: `(heads, 2n-1, ...)`, with a dimension per grid axis. Entry n - 1 + δ.
        rel: A `(2n-1, d_qk)` table per grid axis. Row n - 1 + δ. `scale` does not apply.
        window: The windows' size: one value, or one per axis. The grid's edge cuts them off.
        shift: Borders lie at shift + m * window. From 0 to window - 1.
        grid: The grid's size. q, k and v are then `(batch, P + prod(grid), heads, d)`. The first P
            are class tokens, which have no position and count in L.
        prefix_bias: `(heads, 3)`, the bias of a class token as query, as key and as both.

    Returns:
        A tensor of v's shape. Every float tensor argument gets a gradient.
    """
    head_scale = scale if isinstance(scale, Tensor) else None
    tables = () if rel is None else checks.check_sequence("rel", rel)
    q, k, v, head_scale, table, bias, prefix_bias, *cast_rel = _apply_autocast(
        q, k, v, head_scale, table, bias, prefix_bias, *tables
    )
    checks.check_qkv(q, k, v)
    layout = _parse_layout(q, grid, window, shift)
    inputs = Operands(q, k, v, head_scale, bias=bias)
    _check_position_parameters(inputs, layout.prefix + math.prod(layout.window))
    rel = None if rel is None else cast_rel
    checks.check_grid_parameters(q, layout.window, table, rel, prefix_bias)
    if mask is not None or key_mask is not None:
        inputs = _add_masks(inputs, mask, key_mask)

    inputs = map_tokens(inputs, lambda tensor: tensor.flatten(1, q.ndim - 3))._replace(
        bias_table=table
    )
    options = Options(0, _get_uniform_scale(scale, q.shape[-1]), function="bias_attention")
    inputs, layout, rel = clip_window_to_grid(inputs, layout, rel)
    inputs = add_position_parameters(inputs, layout, rel, prefix_bias)
    return run_attention(*add_dropout(inputs, options, dropout_p)).out.view_as(v)


def sr_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | Tensor | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax attention of many queries to few keys, as after a spatial reduction.

    Args:
        q: `(batch, queries, heads, d_qk)`, with any strides.
        k, v: `(batch, keys, heads, d_qk)` and `(batch, keys, heads, d_v)`.
        scale, dropout_p: As in `axial_attention`.
        key_mask: Bool `(batch, keys)`, True where valid. A query with no key gives zero.

    Returns:
        `(batch, queries, heads, d_v)`. Every float tensor argument gets a gradient.
    """
    inputs = Operands(*_apply_autocast(q, k, v, scale if isinstance(scale, Tensor) else None))
    checks.check_qkv(inputs.q, inputs.k, inputs.v, has_reduced_keys=True)
    checks.check_seqlen(q.shape[1])
    checks.check_seqlen(k.shape[1], "k")
    _check_position_parameters(inputs, q.shape[1])
    if key_mask is not None:
        inputs = _add_masks(inputs, None, key_mask)
    options = Options(0, _get_uniform_scale(scale, q.shape[-1]), function="sr_attention")
    return run_attention(*add_dropout(inputs, options, dropout_p)).out


def _parse_layout(q: Tensor, grid: Any, window: Any, shift: Any) -> Layout:
    grid_shape, prefix = tuple(q.shape[1:-2]), 0
    if grid is not None:
        grid = checks.check_sequence("grid", grid)
        axis_count = checks.check_int("the number of axes in grid", len(grid), 1, 3)
        grid_shape = checks.check_per_axis("grid", grid, axis_count, minimum=1)
        if q.ndim != 4 or q.shape[1] < math.prod(grid_shape):
            raise checks.make_shape_error(
                "q", q, f"(batch, P + {math.prod(grid_shape)}, heads, d) on {grid_shape}"
            )
        prefix = q.shape[1] - math.prod(grid_shape)
    if 0 in grid_shape:
        raise checks.make_shape_error("q", q, "(batch, *grid, heads, d) with no empty grid axis")
    window, shift = checks.check_windows(window, shift, len(grid_shape), prefix)
    checks.check_seqlen(prefix + math.prod(grid_shape))
    return Layout(grid_shape, window or grid_shape, shift, prefix)


def _apply_autocast(q: Any, *others: Any) -> Sequence[Any]:
    """Casts q, k and v as autocast casts matmul inputs. Position parameters keep float32."""
    dtype = checks.get_autocast_dtype(q) if isinstance(q, Tensor) else None
    if dtype is None:
        return q, *others

    def cast(is_position_parameter: bool, tensor: Any) -> Any:
        if (
            not isinstance(tensor, Tensor)
            or not tensor.is_floating_point()
            or tensor.dtype == torch.float64
        ):
            return tensor
        return tensor.to(
            torch.float32 if is_position_parameter and tensor.dtype != dtype else dtype
        )

    return [cast(index >= 3, tensor) for index, tensor in enumerate((q, *others))]


def _check_position_parameters(inputs: Operands, seqlen: int) -> None:
    if inputs.scale is not None:
        checks.check_scale(inputs.scale, inputs.q)
    if inputs.rel_q is not None:
        checks.check_relative_table("rel_q", inputs.rel_q, inputs.q)
    if inputs.rel_k is not None:
        checks.check_relative_table("rel_k", inputs.rel_k, inputs.k)
    if inputs.rel_v is not None:
        checks.check_relative_table("rel_v", inputs.rel_v, inputs.v)
    if inputs.bias_table is not None:
        checks.check_bias_table(inputs.bias_table, inputs.q)
    if inputs.bias is not None:
        checks.check_bias(inputs.bias, inputs.q, seqlen)


def _add_masks(inputs: Operands, mask: Tensor | None, key_mask: Tensor | None) -> Operands:
    for name, tensor in (("mask", mask), ("key_mask", key_mask)):
        if tensor is not None:
            checks.check_mask(name, tensor, inputs.k.shape[:-2], inputs.q.device)
    if mask is not None:
        key_mask = mask if key_mask is None else mask & key_mask
    return inputs._replace(query_mask=mask, key_mask=key_mask)


def _get_uniform_scale(scale: float | Tensor | None, head_dim_qk: int) -> float:
    if scale is None or isinstance(scale, Tensor):
        return float(head_dim_qk) ** -0.5
    if isinstance(scale, bool) or not isinstance(scale, (int, float, Real)):
        raise TypeError(f"scale must be a number or a (heads,) tensor, but is {scale!r}")
    return float(scale)
