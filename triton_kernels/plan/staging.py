"""Copies the `staged_tensors` of a config to channels-last buffers, and the outputs back."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import Tensor

from ..._core.launch_plan import PlanBuilder
from ..config import LaunchConfig
from ..kernels.copy_tokens import TILE_SIZE, TokenTensorRef, copy_tokens_kernel
from ..launch import KernelLaunch, add_launch
from ..occupancy import cdiv
from ..problem import is_uncoalesced


@contextmanager
def stage_tensors(
    builder: PlanBuilder, config: LaunchConfig, axis: int, output_names: Collection[str]
) -> Iterator[None]:
    """Replaces the staged tensors in `builder.tensors`, and copies the outputs back on exit."""
    # A backward config can also run a forward pass, which has fewer tensors and its own outputs.
    originals = {
        name: tensor
        for name in config.staged_tensors
        if (tensor := builder.tensors.get(name)) is not None and is_uncoalesced(tensor, axis)
    }
    for name, tensor in originals.items():
        builder.tensors[name] = builder.allocate(tensor.shape, tensor.dtype)
        if name not in output_names:
            _launch_copy(builder, config, src=tensor, dst=builder.tensors[name])
    yield
    for name, tensor in originals.items():
        if name in output_names:
            _launch_copy(builder, config, src=builder.tensors[name], dst=tensor)


def _launch_copy(builder: PlanBuilder, config: LaunchConfig, src: Tensor, dst: Tensor) -> None:
    batch_size, *grid, head_count, head_dim = src.shape
    token_count, channel_count = math.prod(grid), head_count * head_dim
    tile_count = cdiv(token_count, TILE_SIZE.value) * cdiv(channel_count, TILE_SIZE.value)
    launch = KernelLaunch(
        kernel=copy_tokens_kernel,
        grid_size=batch_size * tile_count,
        arguments={
            "src": _make_token_ref(src),
            "dst": _make_token_ref(dst),
            "token_count": token_count,
            "CHANNEL_COUNT": channel_count,
            "HEAD_DIM": head_dim,
        },
        compiler_options={},
    )
    add_launch(builder, launch, config.launch_function)


def _make_token_ref(tensor: Tensor) -> TokenTensorRef:
    stride_batch, *_, stride_token, stride_head, stride_d = tensor.stride()
    return TokenTensorRef(
        ptr=tensor,
        stride_batch=stride_batch,
        stride_token=stride_token,
        stride_head=None if stride_head == tensor.shape[-1] * stride_d else stride_head,
        stride_d=stride_d,
    )
