"""The inputs of the layer benchmark: a function call for each shape, and a module on a photograph.

A builder uses the GPU batch size if `device` is a GPU or `use_gpu_batch` is True.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import skimage.data
import torch
from torch import Tensor, nn

from axattn import AxialAttention2d, axial_attention, bias_attention, sr_attention
from axattn.testing import flat_bias_attention

from .baselines import Attention
from .roofline import Workload, compute_attention_workload
from .shapes import (
    AXIAL_SHAPES,
    GPU_BATCH_MULTIPLIER,
    POSITION_SHAPES,
    REDUCTION_SHAPES,
    AxialShape,
    Group,
    PositionShape,
    ReductionShape,
)
from .substitution import substitute_attention

_PHOTOGRAPH_GROUPS: tuple[Group, ...] = "relative", "plain"


class Task(NamedTuple):
    name: str
    group: Group
    size: str  # a description for the tables
    arguments: dict[str, Any]
    grad_out: Tensor
    workload: Workload
    attention: Attention = axial_attention  # axattn's function, which a baseline replaces
    # Takes an attention function, and returns the function to call with `arguments`.
    wrap_attention: Callable[[Attention], Callable[..., Tensor]] = lambda attention: attention
    is_module: bool = False


TaskBuilder = Callable[..., Task]  # takes (device, dtype, *, use_gpu_batch=False)


def make_axial_task(
    shape: AxialShape, device: torch.device, dtype: torch.dtype, *, use_gpu_batch: bool = False
) -> Task:
    batch_size = shape.batch_size * _get_batch_multiplier(device, use_gpu_batch)
    head_count, seqlen = shape.head_count, shape.grid[shape.axis]
    head_dim_qk, head_dim_v = shape.head_dim_qk, shape.head_dim_v
    torch.manual_seed(0)
    randn = partial(torch.randn, device=device, dtype=dtype)

    def make_features(head_dim: int) -> Tensor:
        if shape.layout == "NCHW":
            return randn(batch_size, head_count, head_dim, *shape.grid).movedim((1, 2), (-2, -1))
        return randn(batch_size, *shape.grid, head_count, head_dim)

    head_dims = {"q": head_dim_qk, "k": head_dim_qk, "v": head_dim_v}
    tensors = {name: make_features(head_dim) for name, head_dim in head_dims.items()}
    if shape.group == "relative":
        for name, head_dim in head_dims.items():
            tensors[f"rel_{name}"] = randn(2 * seqlen - 1, head_dim) * head_dim**-0.5
    if shape.group == "bias":
        tensors["bias"] = randn(batch_size, head_count, seqlen, seqlen)
    query_count = batch_size * math.prod(shape.grid) * head_count
    return Task(
        name=shape.name,
        group=shape.group,
        size=f"{_format_shape(batch_size, *shape.grid)} {shape.layout}, "
        f"{head_count} heads of {head_dim_qk}/{head_dim_v}",
        arguments=_make_leaves(tensors) | {"axis": shape.axis},
        grad_out=make_features(head_dim_v),
        workload=compute_attention_workload(
            query_count, seqlen, head_dim_qk, head_dim_v, shape.group, dtype
        ),
    )


def make_position_task(
    shape: PositionShape, device: torch.device, dtype: torch.dtype, *, use_gpu_batch: bool = False
) -> Task:
    multiplier = _get_batch_multiplier(device, use_gpu_batch, shape.gpu_batch_multiplier)
    batch_size, head_count, head_dim = (
        multiplier * shape.batch_size,
        shape.head_count,
        shape.head_dim,
    )
    grid, window_length = (shape.grid_length,) * 2, shape.window or shape.grid_length
    token_shape = (shape.prefix + shape.grid_length**2,) if shape.prefix else grid
    seqlen_k, offset_count = shape.prefix + window_length**2, 2 * window_length - 1
    torch.manual_seed(0)
    randn = partial(torch.randn, device=device, dtype=dtype)

    packed_qkv = randn(batch_size, *token_shape, 3, head_count, head_dim)
    tensors = dict(zip("qkv", packed_qkv.unbind(-3), strict=True))
    if shape.position_parameter == "table":
        tensors["table"] = randn(head_count, offset_count, offset_count)
    else:
        for name in ("rel0", "rel1"):
            tensors[name] = randn(offset_count, head_dim) * head_dim**-0.5
    if shape.prefix:
        tensors["prefix_bias"] = randn(head_count, 3)
    options = {
        "window": (window_length,) * 2 if shape.window else None,
        "shift": (shape.shift,) * 2,
        "grid": grid if shape.prefix else None,
    }
    query_count = batch_size * math.prod(token_shape) * head_count
    return Task(
        name=shape.name,
        group="position",
        size=f"{_format_shape(batch_size, *grid)}, {seqlen_k} keys, "
        f"{head_count} heads of {head_dim}",
        arguments=_make_leaves(tensors) | options,
        grad_out=randn(batch_size, *token_shape, head_count, head_dim),
        workload=compute_attention_workload(
            query_count, seqlen_k, head_dim, head_dim, "position", dtype
        ),
        attention=bias_attention,
        wrap_attention=lambda attention: partial(flat_bias_attention, attention),
    )


def make_reduction_task(
    shape: ReductionShape, device: torch.device, dtype: torch.dtype, *, use_gpu_batch: bool = False
) -> Task:
    name, batch_size, seqlen_q, seqlen_k, head_count, head_dim, _ = shape
    batch_size *= _get_batch_multiplier(device, use_gpu_batch)
    torch.manual_seed(0)
    randn = partial(torch.randn, device=device, dtype=dtype)
    q, grad_out = randn(2, batch_size, seqlen_q, head_count, head_dim)
    k, v = randn(batch_size, seqlen_k, 2, head_count, head_dim).unbind(2)
    workload = compute_attention_workload(
        batch_size * seqlen_q * head_count, seqlen_k, head_dim, head_dim, "reduced", dtype
    )
    return Task(
        name=name,
        group="reduced",
        size=f"{batch_size}x{seqlen_q}, {seqlen_k} keys, {head_count} heads of {head_dim}",
        arguments=_make_leaves({"q": q, "k": k, "v": v}),
        grad_out=grad_out,
        workload=workload._replace(input_bytes=q.nbytes + k.nbytes + v.nbytes),
        attention=sr_attention,
    )


def make_photograph_task(
    group: Group,
    device: torch.device,
    dtype: torch.dtype,
    stride: int = 4,
    *,
    use_gpu_batch: bool = False,
) -> Task:
    """Returns `AxialAttention2d` on a 400 x 600 photograph, after a random strided convolution."""
    dim, head_count = 64, 8
    torch.manual_seed(0)
    image = torch.from_numpy(skimage.data.coffee()).movedim(-1, 0)[None] / 255
    stem = nn.Sequential(nn.Conv2d(3, dim, stride, stride), nn.InstanceNorm2d(dim))
    x = stem(image).detach().to(device, dtype)
    x = x.repeat(_get_batch_multiplier(device, use_gpu_batch), 1, 1, 1)
    position: Any = "relative" if group == "relative" else "none"
    layer = AxialAttention2d(dim, head_count, position=position, device=device, dtype=dtype)
    layer_parameters = dict(layer.named_parameters())

    def run_layer(attention: Attention, x: Tensor, **parameters: Tensor) -> Tensor:
        with substitute_attention(group, attention):
            if all(parameters[name] is value for name, value in layer_parameters.items()):
                return layer(x)
            return torch.func.functional_call(layer, parameters, x)

    batch_size, _, *grid = x.shape
    pixel_count, head_dim = batch_size * math.prod(grid), dim // head_count
    axis_workloads = [
        compute_attention_workload(
            pixel_count * head_count, seqlen, head_dim, head_dim, group, dtype
        )
        for seqlen in grid
    ]
    projection_flop_count = len(grid) * 8 * pixel_count * dim**2
    return Task(
        name="AxialAttention2d, photograph",
        group=group,
        size=f"{_format_shape(batch_size, *grid)} NCHW, "
        f"{head_count} heads of {head_dim}/{head_dim}",
        arguments={"x": x.requires_grad_(), **layer_parameters},
        grad_out=torch.randn_like(x),
        workload=Workload(
            flop_count=sum(axis.flop_count for axis in axis_workloads) + projection_flop_count,
            exponential_count=sum(axis.exponential_count for axis in axis_workloads),
            input_bytes=x.nbytes,
            output_bytes=x.nbytes,
        ),
        wrap_attention=lambda attention: partial(run_layer, attention),
        is_module=True,
    )


def get_layer_tasks(include_all: bool) -> dict[str, TaskBuilder]:
    """Returns a builder by "GROUP NAME". The main shapes come first, in case of a timeout."""
    entries: list[Any] = [(shape.group, make_axial_task, shape) for shape in AXIAL_SHAPES]
    entries += [("position", make_position_task, shape) for shape in POSITION_SHAPES]
    entries += [("reduced", make_reduction_task, shape) for shape in REDUCTION_SHAPES]
    return {
        f"{group} {shape.name}": partial(make_task, shape)
        for group, make_task, shape in sorted(entries, key=lambda entry: not entry[2].is_main)
        if shape.is_main or include_all
    }


def get_all_tasks(include_all: bool) -> dict[str, TaskBuilder]:
    """Returns the builders of the photograph tasks, followed by those of `get_layer_tasks`."""
    photograph_tasks = {
        f"{group} photograph": partial(make_photograph_task, group) for group in _PHOTOGRAPH_GROUPS
    }
    return {**photograph_tasks, **get_layer_tasks(include_all)}


def _get_batch_multiplier(
    device: torch.device, use_gpu_batch: bool, gpu_multiplier: int = GPU_BATCH_MULTIPLIER
) -> int:
    return gpu_multiplier if use_gpu_batch or device.type == "cuda" else 1


def _make_leaves(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}


def _format_shape(*sizes: int) -> str:
    return "x".join(map(str, sizes))
