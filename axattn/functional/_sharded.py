"""Axial attention on a `DTensor`: each device takes whole sequences, and works on its own shard.

The first tensor of a call is the leader. A tensor's `DimMap` gives, for each of its dimensions, the
leader's dimension whose sharding it follows, or None.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.problem import PER_TOKEN, Operands, Options
from .._ops import run_attention

DimMap = Sequence[int | None]


def is_sharded(tensor: Tensor) -> bool:
    """Avoids importing DTensor, which is slow; no instance exists before its module is loaded."""
    if type(tensor) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def run_sharded_attention(inputs: Operands, options: Options) -> Tensor:
    head_dim_index = inputs.q.ndim - 2
    other_grid_dims = [dim for dim in range(1, head_dim_index) if dim != 1 + options.axis]

    def get_dim_map(name: str, tensor: Tensor) -> DimMap:
        if name in PER_TOKEN:
            return range(tensor.ndim)
        if name == "dropout_seeds":
            return 0, *[None, None, *other_grid_dims][-2:], head_dim_index
        if name == "bias":
            dims = zip(
                (0, head_dim_index, None, None)[4 - tensor.ndim :], tensor.shape, strict=True
            )
            return [dim if size > 1 else None for dim, size in dims]
        return [head_dim_index if tensor.ndim == 3 or name in ("scale", "bias_table") else None]

    shardable_dims = [*other_grid_dims, 0, head_dim_index]
    if inputs.dropout_seeds is not None:
        inputs = inputs._replace(
            dropout_seeds=share_seeds(
                inputs.dropout_seeds, inputs.q, _get_shard_dims(inputs.q, shardable_dims)
            )
        )
    tensors = {
        name: (tensor, get_dim_map(name, tensor))
        for name, tensor in inputs._asdict().items()
        if tensor is not None
    }
    return run_on_shards(
        lambda local: run_attention(Operands(**local), options).out, tensors, shardable_dims
    )


def share_seeds(seeds: Tensor, leader: Any, shard_dims: DimMap) -> Tensor:
    """Returns seeds that are equal along each mesh dimension whose entry in `shard_dims` is None.

    Ranks can have different generator states. The maximum of their seeds is as good a hash key as
    any one of them, and is the common value where the states are equal.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    placements = [Partial("max") if dim is None else Replicate() for dim in shard_dims]
    return DTensor.from_local(seeds, leader.device_mesh, placements).full_tensor()


def replicate(name: str, tensor: Any, leader: Any) -> Any:
    """Returns a DTensor on the mesh of `leader`. A plain `tensor` must be equal on all ranks."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = leader.device_mesh
    if not isinstance(tensor, DTensor):
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} must be on the input's mesh, {mesh}, not {tensor.device_mesh}")
    return tensor


def _get_shard_dims(leader: Any, shardable_dims: Sequence[int]) -> list[int | None]:
    """Returns the dimension that each mesh dimension shards, or None."""
    shard_dims: list[int | None] = []
    for placement in leader.placements:
        dim = placement.dim % leader.ndim if placement.is_shard() and shardable_dims else None
        if dim is not None and dim not in shardable_dims:
            candidates = [
                other for other in shardable_dims if other not in shard_dims
            ] or shardable_dims
            dim = candidates[0]
            for other in candidates[1:]:  # max(key=...) does not compile with symbolic sizes
                dim = other if leader.shape[other] > leader.shape[dim] else dim
        shard_dims.append(dim)
    return shard_dims


def reshard(tensor: Any, shardable_dims: Sequence[int]) -> Tensor:
    """Redistributes `tensor` so that only `shardable_dims` are sharded."""
    from torch.distributed.tensor import Replicate, Shard

    placements = [
        Replicate() if dim is None else Shard(dim)
        for dim in _get_shard_dims(tensor, shardable_dims)
    ]
    return tensor.redistribute(tensor.device_mesh, placements)


def redistribute_like(tensor: Any, leader: Any) -> Tensor:
    """Gives `tensor` the placements of `leader`, with `Replicate` in place of `Partial`."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in leader.placements]
    return tensor.redistribute(leader.device_mesh, placements)


def run_on_shards(
    function: Callable[[dict[str, Tensor]], Tensor],
    tensors: Mapping[str, tuple[Tensor, DimMap]],
    shardable_dims: Sequence[int],
) -> Tensor:
    """Returns function(local tensors) with the leader's placements, and all but its last size.

    The work can be divided along `shardable_dims`; with none, every device gets whole tensors. A
    plain tensor must be equal on all devices, and gets its whole gradient on each.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    leader: Any = next(iter(tensors.values()))[0]
    mesh, shard_dims = leader.device_mesh, _get_shard_dims(leader, shardable_dims)

    def get_placements(dim_map: DimMap, default: Any) -> list[Any]:
        return [
            Replicate() if dim is None else Shard(dim_map.index(dim)) if dim in dim_map else default
            for dim in shard_dims
        ]

    def to_local(name: str, tensor: Any, dim_map: DimMap) -> Tensor:
        tensor = replicate(name, tensor, leader).redistribute(
            mesh, get_placements(dim_map, Replicate())
        )
        tensor = tensor.to_local(grad_placements=get_placements(dim_map, Partial()))
        return tensor.view_as(
            tensor
        )  # this waits for the transfer before a kernel takes its address

    out = function({name: to_local(name, *entry) for name, entry in tensors.items()}).contiguous()
    global_meta = torch.empty((*leader.shape[:-1], out.shape[-1]), device="meta")
    distributed_out = DTensor.from_local(
        out,
        mesh,
        get_placements(range(leader.ndim), None),
        shape=global_meta.shape,
        stride=global_meta.stride(),
    )
    return redistribute_like(distributed_out, leader)
