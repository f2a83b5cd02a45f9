"""The buffers in which the persistent backward kernels leave partial sums of gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..arguments import OperandRefs, TensorRef, TileSchedule
from ..occupancy import cdiv
from ..tile_table import TileConfig
from .context import LaunchContext, get_alignment
from .reductions import WORKSPACE_PARAMETERS, reduce_table_grads, sum_batches_into, sum_into
from .schedule import get_workspace_count


class PartialGrads:
    """Allocates the destinations of one kernel's `gradients`. Call `reduce` after the launch.

    Attributes:
        refs: The kernel's `grads`: a gradient itself, or the buffer for its partial sums.
        alignment: The kernel's `KernelConfig.alignment`, which must hold for these buffers too.
        bias_broadcasts: Whether the bias broadcasts over the queries, and over the keys.
    """

    def __init__(
        self,
        context: LaunchContext,
        tile: TileConfig,
        schedule: TileSchedule,
        gradients: Mapping[str, Tensor],
    ) -> None:
        self._context, self._schedule, self._gradients = context, schedule, gradients
        self._kv_partials = {
            name: context.allocate_workspace(schedule.q_split_count * len(grad), *grad.shape[1:])
            for name, grad in gradients.items()
            if name in ("k", "v") and schedule.q_split_count > 1
        }
        refs = {
            name: context.make_ref(name, self._kv_partials.get(name, grad))
            for name, grad in gradients.items()
            if name in ("q", "k", "v")
        }
        self.alignment = get_alignment(refs.values(), context.alignment)

        qk_size, v_size = context.shape.head_dim_qk, context.shape.head_dim_v
        sizes = {"scale": 1, "rel_q": qk_size, "rel_k": qk_size, "rel_v": v_size, "bias_table": 1}
        self._channel_counts = {
            name: sizes[name] for name in WORKSPACE_PARAMETERS if name in gradients
        }
        if self._channel_counts:
            refs |= self._allocate_table_workspace()
        self.bias_broadcasts = False, False
        if "bias" in gradients:
            refs["bias"] = self._allocate_bias_partials(tile)
        self.refs = OperandRefs(**refs)

    def reduce(self) -> None:
        """Adds the partial sums into the gradients."""
        context, gradients = self._context, self._gradients
        for name, partials in self._kv_partials.items():
            context.builder.run(sum_batches_into, gradients[name], partials)
        if self._channel_counts:
            reduce_table_grads(
                context,
                self._table_workspace,
                gradients,
                self._channel_counts,
                self._schedule.zero_offset_column,
            )
        if "bias" in gradients:
            dims = (0, *(3 + dim for dim in (0, 1) if self.bias_broadcasts[dim]))
            context.builder.run(sum_into, gradients["bias"], self._bias_partials, dims)

    def _allocate_table_workspace(self) -> dict[str, TensorRef]:
        """Allocates [program, channel, offset], and returns the channels of each parameter."""
        context, offset_count = self._context, self._schedule.offset_count
        counts = list(self._channel_counts.values())
        self._table_workspace = workspace = context.allocate_workspace(
            get_workspace_count(self._schedule), sum(counts), offset_count, zero_fill=True
        )
        slices = context.builder.run(torch.split_with_sizes, workspace, counts, 1)
        return {
            name: TensorRef(
                rows, stride_batch=workspace.stride(0), stride_position=1, stride_d=offset_count
            )
            for name, rows in zip(self._channel_counts, slices, strict=True)
        }

    def _allocate_bias_partials(self, tile: TileConfig) -> TensorRef:
        """Allocates [sequence split, batch, head, query or query block, key or key block]."""
        context, schedule = self._context, self._schedule
        _, _, row_count, column_count = context.problem.get_bias_grad_shape()
        over_queries = row_count < context.shape.seqlen_q
        over_keys = column_count < context.shape.seqlen_k
        self.bias_broadcasts = over_queries, over_keys
        row_count = context.get_q_block_count(tile) if over_queries else row_count
        column_count = context.get_kv_block_count(tile) if over_keys else column_count
        # Strides that depend on the batch size or the block count are padded to multiples of 16,
        # so that Triton compiles one kernel for all sizes.
        row_stride = cdiv(column_count, 16) * 16 if over_keys else column_count
        storage = context.allocate_workspace(
            schedule.sequence_split_count,
            schedule.batch_group_count,
            schedule.head_group_count,
            cdiv(row_count * row_stride, 16) * 16,
        )
        split_stride, batch_stride, head_stride, _ = storage.stride()
        self._bias_partials = context.builder.run(
            Tensor.as_strided,
            storage,
            (*storage.shape[:3], row_count, column_count),
            (split_stride, batch_stride, head_stride, row_stride, 1),
        )
        return TensorRef(
            self._bias_partials,
            stride_batch=batch_stride,
            stride_outer=split_stride,
            stride_head=head_stride,
            stride_position=row_stride,
            stride_d=1,
        )
