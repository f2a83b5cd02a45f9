"""Adds the programs' partial sums in a fixed order, so that gradients are bitwise deterministic."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..._core.problem import TABLES, get_table_radius
from ..arguments import encode_unspecialized
from ..kernels.reduce_table_grads import reduce_table_grads_kernel
from ..launch import KernelLaunch, add_launch
from .context import LaunchContext

# The parameters of the table-gradient workspace, in the order of its channels.
WORKSPACE_PARAMETERS = ("scale", *TABLES)


def sum_into(total: Tensor, partials: Tensor, dims: tuple[int, ...]) -> None:
    """Sums `partials` over `dims` into the contiguous tensor `total`."""
    shape = [1 if dim in dims else size for dim, size in enumerate(partials.shape)]
    torch.sum(partials, dims, keepdim=True, out=total.view(shape))


def sum_batches_into(total: Tensor, partials: Tensor) -> None:
    """`partials` concatenates tensors like `total`, which can have any strides and dtype."""
    total.copy_(partials.view(-1, *total.shape).sum(0))


def _sum_by_head(workspace: Tensor, head_count: int) -> Tensor:
    return workspace.view(-1, head_count, *workspace.shape[1:]).sum(0)


def reduce_table_grads(
    context: LaunchContext,
    workspace: Tensor,
    gradients: Mapping[str, Tensor],
    channel_counts: Mapping[str, int],
    zero_offset_column: int,
) -> None:
    """Reduces `workspace`, [split * head, channel, offset], to the parameters' gradients."""
    head_count, (_, channel_count, offset_count) = context.shape.head_count, workspace.shape
    refs = {name: context.make_ref(name, gradients[name]) for name in channel_counts}
    radii = (get_table_radius(name, getattr(context.problem.inputs, name)) for name in TABLES)
    sizes = head_count, channel_count, zero_offset_column, offset_count
    launch = KernelLaunch(
        kernel=reduce_table_grads_kernel,
        grid_size=head_count * channel_count,
        arguments={
            "workspace_ptr": context.builder.run(_sum_by_head, workspace, head_count),
            "grads": (*map(refs.get, WORKSPACE_PARAMETERS), None),  # terminated like `OperandRefs`
            "encoded_radii": encode_unspecialized((0, *radii)),
            "encoded_sizes": encode_unspecialized(sizes),
            "CHANNEL_COUNTS": tuple(channel_counts.get(name, 0) for name in WORKSPACE_PARAMETERS),
        },
        compiler_options={"num_warps": 1},
    )
    add_launch(context.builder, launch, context.config.launch_function)
