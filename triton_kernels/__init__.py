"""The Triton backend, installed as `axattn._triton`. Imports point down this list:

    plan/          allocates the buffers of a call and lists its launches
    config.py      `select_config` chooses the kernels, their tiles and the staging copies
    launch.py      launches one kernel
    occupancy.py   divides work among as many programs as fill the GPU
    problem.py     the description of a call
    tile_table.py  the tiles that `select_config` chooses from
    kernels/       one file for each kernel
    common/        the device functions that the kernels share
    arguments.py   the structures that the host passes to a kernel

A sequence is one (batch, outer, inner, head) of the problem in axattn/_core/problem.py. Query i and
key j index a [block_m, block_n] tile of scores. A head that does not fit in `block_d` channels is
divided into `d_block_count` blocks, and each block has its own program.
"""
