"""Optimized PyTorch implementations with the arguments of `axial_attention` and `sr_attention`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from .pair_bias_baselines import get_installed_baselines
from .position_baselines import get_position_baselines
from .shapes import Group

Attention = Callable[..., Tensor]


def _to_sequences(tensor: Tensor, axis: int) -> Tensor:
    """Reshapes (batch, *grid, heads, head_dim) to (batch, sequences, heads, seqlen, head_dim)."""
    tensor = tensor.movedim(1 + axis, -2)
    return tensor.reshape(tensor.shape[0], -1, *tensor.shape[-3:])


def _from_sequences(out: Tensor, v: Tensor, axis: int) -> Tensor:
    """Inverts `_to_sequences`. The result has the shape of `v`."""
    return out.reshape(v.movedim(1 + axis, -2).shape).movedim(-2, 1 + axis)


def _gather_embeddings(table: Tensor, offsets: Tensor) -> Tensor:
    radius = len(table) // 2
    return F.embedding(offsets.clamp(-radius, radius) + radius, table)


def _build_attention_mask(q: Tensor, axis: int, options: dict[str, Any]) -> Tensor | None:
    """Returns True where a query attends to a key. It broadcasts to the shape of the scores."""
    positions, masks = torch.arange(q.shape[1 + axis], device=q.device), []
    if options.get("span"):
        masks.append((positions - positions[:, None]).abs() <= options["span"] // 2)
    if options.get("causal"):
        masks.append(positions <= positions[:, None])
    if options.get("key_mask") is not None:
        masks.append(_to_sequences(options["key_mask"][..., None, None], axis).mT)
    return reduce(torch.logical_and, masks) if masks else None


def run_einsum_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    axis: int,
    rel_q: Tensor | None = None,
    rel_k: Tensor | None = None,
    rel_v: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """Expands each table to (seqlen, seqlen, head_dim), as the published implementations do."""
    grid_v, mask = v, _build_attention_mask(q, axis, options)
    q, k, v = (_to_sequences(tensor, axis) for tensor in (q, k, v))
    positions = torch.arange(q.shape[-2], device=q.device)
    offsets = positions - positions[:, None]
    scores = (q * q.shape[-1] ** -0.5) @ k.mT  # (batch, sequences, heads, seqlen, seqlen)
    if rel_q is not None and rel_k is not None:
        scores += torch.einsum("bnhic,ijc->bnhij", q, _gather_embeddings(rel_q, offsets))
        scores += torch.einsum("bnhjc,ijc->bnhij", k, _gather_embeddings(rel_k, offsets))
    if bias is not None:
        scores += bias[:, None]
    if mask is not None:
        scores.masked_fill_(~mask, -math.inf)
    p = F.dropout(scores.softmax(-1), dropout_p)
    out = p @ v
    if rel_v is not None:
        out += torch.einsum("bnhij,ijc->bnhic", p, _gather_embeddings(rel_v, offsets))
    return _from_sequences(out, grid_v, axis)


def run_axial_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    axis: int,
    bias: Tensor | None = None,
    use_copy: bool,
    backend: SDPBackend | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """Runs SDPA on contiguous copies if `use_copy` is True.

    Otherwise the grid axes after `axis` are merged into the heads, which is a view of NHWC data.
    """
    batch_size, *grid, head_count, _head_dim = v.shape
    seqlen = grid[axis]
    inner_size = 1 if use_copy else math.prod(grid[axis + 1 :])

    def to_sdpa_layout(tensor: Tensor) -> Tensor:
        if use_copy:
            return _to_sequences(tensor, axis).flatten(0, 1).contiguous()
        tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
        return tensor.reshape(-1, seqlen, inner_size * head_count, tensor.shape[-1]).transpose(1, 2)

    if bias is not None and batch_size > 1:
        bias = bias.repeat_interleave(math.prod(grid) // (seqlen * inner_size), 0)
    if bias is not None and inner_size > 1:
        bias = bias.repeat(1, inner_size, 1, 1)
    is_causal = bias is None and options.keys() & {"causal", "span", "key_mask"} == {"causal"}
    if options and not is_causal and (mask := _build_attention_mask(q, axis, options)) is not None:
        if mask.ndim > 2:
            mask = mask.flatten(0, 2).unflatten(0, (-1, inner_size))
            mask = mask.repeat_interleave(head_count, 1) if inner_size > 1 else mask
        bias = mask if bias is None else bias.where(mask, -math.inf)
    with nullcontext() if backend is None else sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(
            to_sdpa_layout(q), to_sdpa_layout(k), to_sdpa_layout(v), bias, dropout_p, is_causal
        )
    return _from_sequences(out, v, axis) if use_copy else out.transpose(1, 2).reshape(v.shape)


def run_flex_attention(
    q: Tensor, k: Tensor, v: Tensor, *, axis: int, bias: Tensor | None = None, **_: Any
) -> Tensor:
    sequences = [_to_sequences(tensor, axis) for tensor in (q, k, v)]
    sequences_per_sample = sequences[0].shape[1]

    def add_bias(score: Tensor, sequence: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score if bias is None else score + bias[sequence // sequences_per_sample, head, i, j]

    flat_q, flat_k, flat_v = (tensor.flatten(0, 1) for tensor in sequences)
    out: Any = flex_attention(flat_q, flat_k, flat_v, add_bias)
    return _from_sequences(out, v, axis)


def run_reduction_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    chunk_count: int = 1,
    backend: SDPBackend | None = None,
    **_: Any,
) -> Tensor:
    """Moves `chunk_count` chunks of the queries into the batch, to parallelize dk and dv."""
    out_shape, chunk_count = q.shape[:-1], math.gcd(chunk_count, q.shape[1])
    if chunk_count > 1:
        q = q.unflatten(1, (chunk_count, -1)).flatten(0, 1)
        k, v = (
            tensor[:, None].expand(-1, chunk_count, -1, -1, -1).flatten(0, 1) for tensor in (k, v)
        )
    with nullcontext() if backend is None else sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        )
    return out.transpose(1, 2).reshape(*out_shape, -1)


def _get_sdpa_backends(device: torch.device) -> dict[str, SDPBackend | None]:
    if device.type != "cuda":
        return {"SDPA": None}
    return {
        "SDPA flash": SDPBackend.FLASH_ATTENTION,
        "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
        "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    }


def allow_recompilation() -> None:
    """Raises torch.compile's limit of 8 shapes, past which a baseline silently runs eagerly."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096


def get_baselines(
    group: Group, device: torch.device, use_compile: bool = True
) -> dict[str, Attention]:
    """Returns every baseline that can compute the layers of `group` on `device`."""
    allow_recompilation()
    inductor_config.autotune_local_cache = False  # It would keep choices made under contention.
    if group == "position":
        return get_position_baselines(device, use_compile)
    if group == "reduced":
        return {
            name + suffix: partial(run_reduction_sdpa, chunk_count=chunk_count, backend=backend)
            for name, backend in _get_sdpa_backends(device).items()
            for suffix, chunk_count in (("", 1), (", chunks", 8 if device.type == "cuda" else 2))
        }
    baselines: dict[str, Attention] = {"eager": run_einsum_attention}
    if use_compile:
        baselines["compiled"] = torch.compile(run_einsum_attention, dynamic=False)
    if group == "relative":  # Neither SDPA nor FlexAttention can compute rel_v.
        return baselines
    if use_compile and device.type == "cuda":
        baselines["Flex"] = torch.compile(run_flex_attention, dynamic=False)
    if group == "bias" and device.type == "cuda":
        baselines |= get_installed_baselines()
    for name, backend in _get_sdpa_backends(device).items():
        baselines[name] = partial(run_axial_sdpa, use_copy=False, backend=backend)
        baselines[f"{name}, copied"] = partial(run_axial_sdpa, use_copy=True, backend=backend)
    return baselines
