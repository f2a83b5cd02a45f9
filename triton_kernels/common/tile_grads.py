"""Turns p and ds of one tile into its terms of dq, dk, dv and the parameter gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs
from .matmul import accumulate_transposed, dot
from .relative import accumulate_relative, load_table_pair
from .score_grad import QueryTileState
from .skew import DiagonalPair, skew_by_key, skew_by_query
from .table_grads import (
    TableGrads,
    accumulate_table_grad,
    add_table_grad_to_workspace,
    init_table_grads,
)
from .tile_schedule import Program


class ParameterGrads(NamedTuple):
    """The accumulators that a program carries across sequences. Unused ones are dead code."""

    dbias: tl.tensor  # [block_m, block_n]
    dscale: tl.tensor  # [block_m]
    tables: TableGrads


@triton.jit
def init_parameter_grads(CONFIG: tl.constexpr) -> ParameterGrads:
    return ParameterGrads(
        dbias=tl.zeros((CONFIG.block_m, CONFIG.block_n), CONFIG.acc_dtype),
        dscale=tl.zeros((CONFIG.block_m,), CONFIG.acc_dtype),
        tables=init_table_grads(CONFIG),
    )


@triton.jit
def accumulate_tile_grads(
    dk: tl.tensor,
    dv: tl.tensor,
    parameter_grads: ParameterGrads,
    p: tl.tensor,
    ds: tl.tensor,
    state: QueryTileState,
    k: tl.tensor,
    inputs: OperandRefs,
    grads: OperandRefs,
    shape: KernelShape,
    program: Program,
    head: tl.tensor,
    table_offset: tl.tensor,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Returns this tile's dq [block_m, block_d], and the updated dk, dv and parameter_grads.

    Without rel_k, the caller multiplies dk by `scale` once, after its loop. If the caller does not
    use dq, its computation is dead code.
    """
    QK_DIM: tl.constexpr = CONFIG.qk_dim
    dbias, dscale, table_grads = parameter_grads
    d_rel_q, d_rel_k, d_rel_v, d_bias_table = table_grads
    q, d_block_index = state.q, program.d_block_index
    if grads.bias is not None:
        dbias += ds
    column = program.zero_offset_column + table_offset  # in the table-gradient workspace
    p, ds = p.to(CONFIG.input_dtype), ds.to(CONFIG.input_dtype)

    # dv[j] += Σ_i p[i, j] do[i]
    dv = accumulate_transposed(dv, p, state.do, CONFIG)
    if grads.rel_v is not None:
        p_by_query = skew_by_query(p, CONFIG)
        d_rel_v = accumulate_table_grad(
            d_rel_v, p_by_query, state.do_rel, grads.rel_v, program, column, CONFIG.v_dim, CONFIG
        )

    # dk[j] += Σ_i ds[i, j] (scale q[i] + rel_k[j - i])
    if inputs.rel_k is None:
        dk = accumulate_transposed(dk, ds, q, CONFIG)
    else:
        dk += accumulate_transposed(None, ds, q, CONFIG) * scale
        ds_by_key = skew_by_key(ds, CONFIG)  # [t, j]
        rel_k = load_table_pair(
            inputs.rel_k, head, shape.rel_k_radius, table_offset, d_block_index, QK_DIM, CONFIG
        )
        dk = accumulate_transposed(dk, ds_by_key.upper, rel_k.upper, CONFIG)
        dk = accumulate_transposed(dk, ds_by_key.lower, rel_k.lower, CONFIG)
    if grads.rel_k is not None:
        transposed = DiagonalPair(tl.trans(ds_by_key.upper), tl.trans(ds_by_key.lower))  # [j, t]
        d_rel_k = accumulate_table_grad(
            d_rel_k, transposed, k, grads.rel_k, program, column, QK_DIM, CONFIG
        )

    # dq[i] = Σ_j ds[i, j] (scale k[j] + rel_q[j - i])
    dq = dot(ds, k, None, CONFIG)
    if grads.scale is not None:
        dscale += tl.sum(dq * q.to(CONFIG.acc_dtype), 1)
    dq *= scale
    if inputs.rel_q is not None or grads.bias_table is not None:
        ds_by_query = skew_by_query(ds, CONFIG)  # [i, t]
    if inputs.rel_q is not None:
        rel_q = load_table_pair(
            inputs.rel_q, head, shape.rel_q_radius, table_offset, d_block_index, QK_DIM, CONFIG
        )
        dq = accumulate_relative(dq, ds_by_query, rel_q, CONFIG)
    if grads.rel_q is not None:
        d_rel_q = accumulate_table_grad(
            d_rel_q, ds_by_query, q, grads.rel_q, program, column, QK_DIM, CONFIG
        )

    # d_bias_table[j - i] += ds[i, j]. A matmul with ones sums each diagonal.
    if grads.bias_table is not None:
        DIM: tl.constexpr = CONFIG.scalar_dim
        ones = tl.full((CONFIG.block_n, DIM.block_d), 1, CONFIG.input_dtype)
        if inputs.table_row_offsets is None:
            d_bias_table = accumulate_table_grad(
                d_bias_table, ds_by_query, ones, grads.bias_table, program, column, DIM, CONFIG
            )
        else:
            add_table_grad_to_workspace(
                ds_by_query, ones, grads.bias_table, program, column, DIM, CONFIG
            )
    table_grads = TableGrads(d_rel_q, d_rel_k, d_rel_v, d_bias_table)
    return dq, dk, dv, ParameterGrads(dbias, dscale, table_grads)
