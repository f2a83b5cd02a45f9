"""The kernel for the gradients of rel_q and rel_k in the output mode "score_stats"."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef, decode_unspecialized
from ..common.indexing import get_channels, get_sequence_coords, multiply_int64, unravel_index
from ..common.matmul import accumulate_transposed, init_accumulator, read_accumulator
from ..common.score_stats import compute_term_grad, get_side_block, get_side_span, load_row_operand


@triton.jit
def score_stats_bwd_tables_kernel(
    inputs: OperandRefs,
    grad_out: TensorRef,
    workspace_ptr: tl.tensor,
    encoded_shape: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """Writes `workspace`, [split, head, side, channel, offset from -span_left to span_right].

    The grid is [split, head, block of distances, channel block]. The splits interleave over the
    row blocks of all sequences of the head.
    """
    DIM: tl.constexpr = CONFIG.qk_dim
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    span_left, span_right = get_side_span(shape, 0)
    offset_count = span_left + span_right + 1
    sequences_per_head = shape.batch_size * shape.outer_size * shape.inner_size
    column_block_count = tl.cdiv(offset_count, CONFIG.block_n)
    split_index, head, column_block_index, d_block_index = unravel_index(
        tl.program_id(0), shape.head_count, column_block_count, CONFIG.d_block_count
    )
    programs_per_split = CONFIG.d_block_count * column_block_count * shape.head_count
    split_count = tl.num_programs(0) // programs_per_split

    for SIDE in tl.static_range(2):
        # Only `row_block_count` blocks, from `first_row_block`, have a pair at these distances.
        first_distance = column_block_index * CONFIG.block_n - get_side_span(shape, SIDE)[0]
        first_row_block = tl.maximum(1 - first_distance - CONFIG.block_n, 0) // CONFIG.block_m
        row_stop = shape.seqlen_k - tl.maximum(first_distance, 0)
        row_block_count = tl.cdiv(row_stop, CONFIG.block_m) - first_row_block
        acc = init_accumulator(DIM, CONFIG)
        for index in range(split_index, sequences_per_head * row_block_count, split_count):
            sequence_index = index // row_block_count * shape.head_count + head
            sequence = get_sequence_coords(sequence_index, shape)
            row_block_index = first_row_block + index % row_block_count
            row_block = get_side_block(inputs, shape, sequence, row_block_index, SIDE, CONFIG)
            ds = compute_term_grad(
                inputs, grad_out, shape, sequence, row_block, column_block_index, SIDE, 1, CONFIG
            )
            rows = load_row_operand(inputs, sequence, row_block, d_block_index, SIDE, CONFIG)
            acc = accumulate_transposed(acc, ds, rows, CONFIG)

        columns = column_block_index * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[:, None]
        channels = get_channels(d_block_index, DIM)[None, :]
        workspace_rows = ((split_index * shape.head_count + head) * 2 + SIDE) * DIM.size + channels
        ptrs = workspace_ptr + multiply_int64(workspace_rows, offset_count)
        ptrs += offset_count - 1 - columns if SIDE else columns  # A key's offset is -distance.
        table_grad = read_accumulator(acc, DIM, CONFIG)  # [block_n, block_d]
        tl.store(ptrs, table_grad, mask=(columns < offset_count) & (channels < DIM.size))
