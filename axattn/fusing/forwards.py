"""The forward passes of other libraries' layers, implemented with axattn's functions.

Each returns the layer's result, or a string with the reason to fall back to the original forward.
They call the layer's own projections and norms, so wrappers such as LoRA stay in effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import backends
from .._core import checks
from ..functional import axial_attention, bias_attention, sr_attention
from ..modules._deeplab import compute_deeplab_attention
from ..modules._features import to_channels_last
from ..modules._folding import can_fold
from ..modules.criss_cross import apply_criss_cross_layer
from ..modules.position_bias import resize_table
from . import masks
from .reasons import format_value

Projection = Callable[[Tensor], Tensor]
_MIN_MULTIPLY_ADD_COUNT = 4e6  # Below this, SDPA is faster because of its lower host overhead.


def _check_head_dim(head_dim: int, maximum: int = checks.MAX_HEAD_DIM_QK) -> str | None:
    if head_dim <= maximum:
        return None
    return f"head_dim={format_value(head_dim)} exceeds {format_value(maximum)}"


def _check_ndim(name: str, tensor: Tensor | None, *supported: int) -> str | None:
    if tensor is None or tensor.ndim in supported:
        return None
    return f"{name}.ndim={tensor.ndim} is not one of {supported}"


def _check_speedup_over_sdpa(
    x: Tensor, seqlen_k: int, has_reduced_keys: bool = False
) -> str | None:
    """Returns a reason if SDPA is as fast as the kernels, for a layer without a position term.

    On a GPU, the kernels are faster only in the backward pass with reduced keys.
    """
    if backends.is_backend_forced():
        return None
    if not x.is_cpu:
        if has_reduced_keys and torch.is_grad_enabled():
            return None
        return f"SDPA is as fast on device={x.device.type}, except in training with reduced keys"
    if (dtype := checks.get_autocast_dtype(x) or x.dtype) != torch.float32:
        return f"SDPA is as fast on the CPU with dtype={format_value(dtype)}"
    if x.numel() * seqlen_k < _MIN_MULTIPLY_ADD_COUNT:
        return (
            f"SDPA is as fast for the input {format_value(x)} "
            f"with seqlen_k={format_value(seqlen_k)}"
        )
    return None


def _check_sdpa_implementation(layer: Any) -> str | None:
    """Rejects the "eager" implementation, which always returns the attention probabilities."""
    if (implementation := layer.config._attn_implementation) == "sdpa":
        return None
    return f"attn_implementation must be 'sdpa', got {format_value(implementation)}"


def _check_plain_linear(layer: Any, name: str) -> str | None:
    """Checks a child whose parameters the original forward reads without calling the child."""
    if can_fold(child := getattr(layer, name), nn.Linear):
        return None
    return f"{name} must be an nn.Linear with plain parameters, got {format_value(type(child))}"


def _split_heads(packed: Tensor, tensor_count: int, head_count: int) -> tuple[Tensor, ...]:
    """Splits the channels of `packed` into `tensor_count` views of (..., heads, head_dim)."""
    return packed.unflatten(-1, (tensor_count, head_count, -1)).unbind(-3)


def _apply_if_present(layer: Any, name: str, x: Tensor) -> Tensor:
    """Applies the submodule `name`, which only some versions of the layer have."""
    child = getattr(layer, name, None)
    return x if child is None else child(x)


def run_deeplab(layer: Any, x: Tensor) -> Tensor | str:
    """Keeps the height layer's output channels-last, for the width layer that follows it."""
    if x.ndim != 4 or x.numel() < 2 * x.shape[1]:
        return f"the input must have 4 dimensions and 2 positions or more, got {format_value(x)}"
    y = compute_deeplab_attention(
        layer, to_channels_last(x, 1), layer.groups, int(layer.width), None, None
    )
    y = layer.pooling(y) if layer.stride > 1 else y
    return y.contiguous() if layer.width else y


def run_criss_cross(layer: Any, x: Tensor) -> Tensor | str:
    if reason := _check_head_dim(x.shape[1], checks.MAX_HEAD_DIM_V):
        return reason
    return apply_criss_cross_layer(layer, to_channels_last(x, 1), 1, None).contiguous()


def run_axial_attention(layer: Any, x: Tensor) -> Tensor | str:
    attention, (*_, axis, channel_dim) = layer.fn, layer.permutation
    if reason := _check_ndim("input", x, 3, 4, 5) or _check_head_dim(attention.dim_heads):
        return reason
    x = x.movedim(channel_dim, -1).contiguous()
    qkv = (
        *_split_heads(attention.to_q(x), 1, attention.heads),
        *_split_heads(attention.to_kv(x), 2, attention.heads),
    )
    out = axial_attention(*qkv, axis=axis - 1 - (axis > channel_dim))
    return attention.to_out(out.flatten(-2)).movedim(-1, channel_dim).contiguous()


def _reduce_tokens(
    x: Tensor, height: int, width: int, pool: Any, convolution: Any, norm: Any, activation: Any
) -> Tensor:
    """Applies spatial reduction to tokens of shape (batch, height * width, channels)."""
    if convolution is None:
        return x
    x = x.unflatten(1, (height, width)).movedim(-1, 1)
    x = norm(convolution(x if pool is None else pool(x)).movedim(1, -1).flatten(1, 2))
    return x if activation is None else activation(x)


def _estimate_seqlen_k(x: Tensor, pool: Any, convolution: Any) -> int:
    """Estimates the key count, which affects only the choice between the kernels and SDPA."""
    return 49 if pool else x.shape[1] // getattr(convolution, "stride", (1,))[0] ** 2


def run_pvt(
    layer: Any, x: Tensor, height: Any, width: int | None = None, *, dropout_p: float
) -> Tensor | str:
    """Also accepts timm's signature, in which `height` is the pair of both lengths."""
    head_count, (height, width) = layer.num_heads, (height, width) if width is not None else height
    reduction_modules = [getattr(layer, name, None) for name in ("pool", "sr", "norm", "act")]
    if reason := _check_head_dim(x.shape[-1] // head_count):
        return reason
    uses_sdpa = getattr(layer, "fused_attn", False)
    if uses_sdpa and (
        reason := _check_speedup_over_sdpa(
            x, _estimate_seqlen_k(x, *reduction_modules[:2]), has_reduced_keys=True
        )
    ):
        return reason
    q, kv = (
        _split_heads(layer.q(x), 1, head_count),
        _split_heads(layer.kv(_reduce_tokens(x, height, width, *reduction_modules)), 2, head_count),
    )
    out = sr_attention(*q, *kv, scale=layer.scale, dropout_p=dropout_p)
    return layer.proj_drop(layer.proj(out.flatten(-2)))


def _project_qkv(
    projections: Sequence[Projection], x: Tensor, kv_input: Tensor, head_count: int
) -> list[Tensor]:
    """Returns q, k and v from three separate projections."""
    inputs = x, kv_input, kv_input
    return [
        projection(tensor).unflatten(-1, (head_count, -1))
        for projection, tensor in zip(projections, inputs, strict=True)
    ]


def get_segformer_reduction(layer: Any) -> tuple[Any, Any]:
    """Returns the convolution and the norm of the spatial reduction, or None for both."""
    reduction = getattr(layer, "sequence_reduction", None)
    return (
        (None, None) if reduction is None else (reduction.sequence_reduction, reduction.layer_norm)
    )


def run_segformer(
    layer: Any, x: Tensor, height: int, width: int, *, dropout_p: float
) -> tuple[Tensor, None] | str:
    head_count, (convolution, norm) = layer.num_attention_heads, get_segformer_reduction(layer)
    if reason := (
        _check_sdpa_implementation(layer)
        or _check_head_dim(x.shape[-1] // head_count)
        or _check_speedup_over_sdpa(
            x, _estimate_seqlen_k(x, None, convolution), has_reduced_keys=True
        )
    ):
        return reason
    reduced = _reduce_tokens(x, height, width, None, convolution, norm, None)
    qkv = _project_qkv((layer.q_proj, layer.k_proj, layer.v_proj), x, reduced, head_count)
    out = sr_attention(*qkv, scale=layer.scaling, dropout_p=dropout_p)
    return layer.o_proj(out.flatten(-2)), None


def run_pvt_v2(
    layer: Any, x: Tensor, height: int, width: int, *, dropout_p: float
) -> tuple[Tensor] | str:
    head_count = layer.num_attention_heads
    if reason := _check_head_dim(x.shape[-1] // head_count):
        return reason
    reduction_modules = [
        getattr(layer, name, None) for name in ("pool", "spatial_reduction", "layer_norm", "act")
    ]
    qkv = _project_qkv(
        (layer.query, layer.key, layer.value),
        x,
        _reduce_tokens(x, height, width, *reduction_modules),
        head_count,
    )
    return (layer.proj_drop(layer.proj(sr_attention(*qkv, dropout_p=dropout_p).flatten(-2))),)


def _attend_in_windows(
    qkv: Sequence[Tensor], scale: float | None, bias: Tensor, mask: Tensor | None, dropout_p: float
) -> Tensor:
    """Attends within partitioned windows, and returns (batch * window_count, area, channels).

    `mask` differs by window, so the windows form the batch of `axial_attention`, and the images
    form the grid axis that is not attended.
    """
    bias = bias if mask is None else bias + mask[:, None].to(bias.dtype)
    qkv = [tensor.unflatten(0, (-1, len(bias))).transpose(0, 1) for tensor in qkv]
    out = axial_attention(*qkv, axis=1, scale=scale, bias=bias, dropout_p=dropout_p)
    return out.transpose(0, 1).flatten(0, 1).flatten(-2)


def run_timm_swin(
    layer: Any, x: Tensor, mask: Tensor | None = None, *, dropout_p: float
) -> Tensor | str:
    head_dim = layer.proj.in_features // layer.num_heads
    if reason := _check_ndim("mask", mask, 3) or _check_head_dim(head_dim):
        return reason
    qkv = _split_heads(layer.qkv(x), 3, layer.num_heads)
    out = _attend_in_windows(qkv, layer.scale, layer._get_rel_pos_bias(), mask, dropout_p)
    return layer.proj_drop(layer.proj(out))


def run_transformers_swin(
    layer: Any, x: Tensor, mask: Tensor | None, *, dropout_p: float
) -> tuple[Tensor, None] | str:
    head_count = layer.num_attention_heads
    if reason := _check_sdpa_implementation(layer) or _check_head_dim(x.shape[-1] // head_count):
        return reason
    qkv = _project_qkv((layer.q_proj, layer.k_proj, layer.v_proj), x, x, head_count)
    out = _attend_in_windows(qkv, layer.scaling, layer.relative_position_bias(), mask, dropout_p)
    return layer.o_proj(out), None


def _pad_to_windows(x: Tensor, window: Sequence[int]) -> Tensor:
    """Pads before the projection, as the original layers do, so the padding is attended."""
    pad_rows, pad_columns = (
        -length % size for length, size in zip(x.shape[1:3], window, strict=True)
    )
    return F.pad(x, (0, 0, 0, pad_columns, 0, pad_rows)) if pad_rows or pad_columns else x


def run_torchvision_swin(layer: Any, x: Tensor, *, dropout_p: float) -> Tensor | str:
    """Partitions the windows explicitly if the finite shift mask or output dropout requires it."""
    window, head_count, (height, width) = layer.window_size, layer.num_heads, x.shape[1:3]
    if reason := (
        _check_head_dim(x.shape[-1] // head_count)
        or _check_plain_linear(layer, "qkv")
        or _check_plain_linear(layer, "proj")
    ):
        return reason
    shift = [
        0 if size >= length else offset
        for size, length, offset in zip(window, (height, width), layer.shift_size, strict=True)
    ]
    x, bias = _pad_to_windows(x, window), layer.get_relative_position_bias()
    if not any(shift) and not (layer.training and layer.dropout):
        qkv = _split_heads(layer.qkv(x), 3, head_count)
        out = bias_attention(*qkv, bias=bias, window=window, dropout_p=dropout_p)
        return layer.proj(_crop_padding(out, height, width).flatten(-2))

    grid = x.shape[1:3]
    mask = masks.build_shift_mask(grid, window, shift, x.device)
    windows = masks.partition_windows(x.roll((-shift[0], -shift[1]), (1, 2)), window)
    out = _attend_in_windows(
        _split_heads(layer.qkv(windows), 3, head_count), None, bias, mask, dropout_p
    )
    y = masks.merge_windows(F.dropout(layer.proj(out), layer.dropout, layer.training), grid, window)
    return _crop_padding(y.roll(shift, (1, 2)), height, width).contiguous()


def _crop_padding(out: Tensor, height: int, width: int) -> Tensor:
    return out if out.shape[1:3] == (height, width) else out[:, :height, :width]


def run_twins_local(
    layer: Any, x: Tensor, grid: Sequence[int], *, dropout_p: float
) -> Tensor | str:
    if reason := _check_head_dim(x.shape[-1] // layer.num_heads):
        return reason
    padded = _pad_to_windows(x.unflatten(1, grid), (layer.ws, layer.ws))
    qkv = _split_heads(layer.qkv(padded), 3, layer.num_heads)
    out = bias_attention(*qkv, window=layer.ws, dropout_p=dropout_p)
    return layer.proj_drop(layer.proj(_crop_padding(out, *grid).reshape(x.shape)))


def run_beit(
    layer: Any, x: Tensor, shared_bias: Tensor | None = None, *, dropout_p: float
) -> Tensor | str:
    flat_table, head_count = layer.relative_position_bias_table, layer.num_heads
    if reason := _check_head_dim(x.shape[-1] // head_count):
        return reason
    if shared_bias is not None and not shared_bias.is_floating_point():
        return f"shared_rel_pos_bias must be floating point, got {format_value(shared_bias)}"
    if (
        flat_table is None
        and shared_bias is None
        and (reason := _check_speedup_over_sdpa(x, x.shape[1]))
    ):
        return reason
    position_arguments: dict[str, Any] = {"bias": shared_bias}
    if flat_table is not None:
        height, width = layer.window_size
        if x.shape[1] != 1 + height * width:
            window_size = format_value((height, width))
            return f"the input {format_value(x)} does not match window_size={window_size}"
        table = flat_table[:-3].T.flip(1).unflatten(1, (2 * height - 1, 2 * width - 1))
        position_arguments |= {
            "table": table,
            "prefix_bias": flat_table[-3:].T,
            "grid": (height, width),
        }
    if layer.q_bias is None:
        packed = layer.qkv(x)
    else:
        bias = torch.cat([layer.q_bias, layer.k_bias, layer.v_bias])
        is_bias_separate = layer.qkv_bias_separate
        if not is_bias_separate and (reason := _check_plain_linear(layer, "qkv")):
            return reason
        packed = (
            layer.qkv(x).add_(bias) if is_bias_separate else F.linear(x, layer.qkv.weight, bias)
        )
    out = bias_attention(
        *_split_heads(packed, 3, head_count),
        scale=layer.scale,
        dropout_p=dropout_p,
        **position_arguments,
    )
    return layer.proj_drop(layer.proj(out.flatten(-2)))


def run_botnet(layer: Any, x: Tensor) -> Tensor | str:
    tables = layer.pos_embed
    if reason := _check_head_dim(max(layer.dim_head_qk, layer.dim_head_v)):
        return reason
    qkv_maps = layer.qkv(x).split([layer.dim_out_qk, layer.dim_out_qk, layer.dim_out_v], 1)
    qkv = [tensor.movedim(1, -1).unflatten(-1, (layer.num_heads, -1)) for tensor in qkv_maps]
    rel = [
        tensor * layer.scale if layer.scale_pos_embed else tensor
        for tensor in (tables.height_rel, tables.width_rel)
    ]
    out = bias_attention(*qkv, scale=layer.scale, rel=rel)
    return layer.pool(out.flatten(-2).movedim(-1, 1).contiguous())


def _check_sam(layer: Any, x: Tensor, head_count: int) -> str | None:
    if not layer.use_rel_pos:
        return "use_rel_pos=False is not supported"
    return _check_head_dim(x.shape[-1] // head_count)


def _run_sam(layer: Any, x: Tensor, head_count: int, dropout_p: float) -> Tensor:
    q, k, v = _split_heads(layer.qkv(x), 3, head_count)
    tables = zip((layer.rel_pos_h, layer.rel_pos_w), x.shape[1:3], strict=True)
    rel = [resize_table(table, 0, length).flip(0) for table, length in tables]
    q, k = _apply_if_present(layer, "q_norm", q), _apply_if_present(layer, "k_norm", k)
    return layer.proj(bias_attention(q, k, v, rel=rel, dropout_p=dropout_p).flatten(-2))


def run_timm_sam(layer: Any, x: Tensor, *, dropout_p: float) -> Tensor | str:
    if reason := _check_sam(layer, x, layer.num_heads):
        return reason
    return layer.proj_drop(_run_sam(layer, x, layer.num_heads, dropout_p))


def run_transformers_sam(layer: Any, x: Tensor) -> tuple[Tensor, None] | str:
    """Ignores `layer.dropout`, as the original's SDPA implementation does."""
    if reason := _check_sam(layer, x, layer.num_attention_heads):
        return reason
    return _run_sam(layer, x, layer.num_attention_heads, 0.0), None


def run_triangle_attention(layer: Any, x: Tensor, mask: Tensor | None = None) -> Tensor | str:
    mha, axis = layer.mha, int(layer.starting)
    if reason := _check_ndim("input", x, 4) or _check_head_dim(mha.c_hidden):
        return reason
    if mask is not None:
        mask = mask.expand(x.shape[:-1])
        if reason := masks.check_triangle_mask(mask, 1 + axis, layer.inf):
            return reason
        mask = mask.bool()
    x = layer.layer_norm(x)
    bias = layer.linear(x).permute((0, 3, 1, 2) if layer.starting else (0, 3, 2, 1))
    qkv = _project_qkv((mha.linear_q, mha.linear_k, mha.linear_v), x, x, mha.no_heads)
    out = axial_attention(*qkv, axis=axis, bias=bias.contiguous(), key_mask=mask).flatten(-2)
    return mha.linear_o(out if mha.linear_g is None else out * mha.linear_g(x).sigmoid())


def run_vit(layer: Any, x: Tensor, *, dropout_p: float) -> Tensor | str:
    head_count = layer.num_heads
    if reason := (
        _check_ndim("input", x, 3)
        or _check_head_dim(getattr(layer, "attn_dim", x.shape[-1]) // head_count)
        or _check_speedup_over_sdpa(x, x.shape[1])
    ):
        return reason
    q, k, v = _split_heads(layer.qkv(x), 3, head_count)
    q, k = _apply_if_present(layer, "q_norm", q), _apply_if_present(layer, "k_norm", k)
    scale = None if getattr(layer, "fused_attn", False) else layer.scale
    out = _apply_if_present(
        layer, "norm", sr_attention(q, k, v, scale=scale, dropout_p=dropout_p).flatten(-2)
    )
    if getattr(layer, "gate", None) is not None:
        out = out * layer.gate(x).sigmoid()
    return layer.proj_drop(layer.proj(out))
