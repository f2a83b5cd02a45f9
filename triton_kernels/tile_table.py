"""The tiles that config.py chooses from. Autotuning would stall users at every new size."""

from typing import NamedTuple


class TileConfig(NamedTuple):
    """The tile size and compiler options of one kernel."""

    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    max_registers: int = 0  # per thread; 0 leaves the limit to the compiler
    disable_licm: bool = False  # the backward loops recompute addresses to save registers
    transpose_scores: bool = False  # the score matmul computes [key, query]


class TileTableEntry(NamedTuple):
    """The tiles for one class of problems."""

    has_relative: bool  # the call has rel_q, rel_k or rel_v
    itemsize: int
    block_d: int  # the largest; a larger head is divided into channel blocks
    forward: TileConfig  # for the kernels that loop over key blocks: fwd and bwd_dq
    backward: TileConfig  # for bwd_fused, bwd_dkdv and bwd_dbias
    requires_sm90: bool = False  # or sm_100: their matmuls read operands from shared memory

    @property
    def has_square_tiles(self) -> bool:
        return all(tile.block_m == tile.block_n for tile in (self.forward, self.backward))


MAX_BLOCK_N = 128  # of any tile, including those that the sweep tries

# For sm_90. A warp takes 16 rows of a tile. Further warps repeat the scores, and divide only wide
# accumulators. An SM holds four programs of four warps with 128 registers, and three with 168.
# fmt: off
TILE_TABLE = (
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=32,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=2),
        backward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=2),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=32,
        forward=TileConfig(block_m=32, block_n=32, num_warps=1, num_stages=2),
        backward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=2),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=32,
        forward=TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=3, max_registers=128),
        backward=TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=3),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=32, requires_sm90=True,
        forward=TileConfig(block_m=128, block_n=64, num_warps=4, num_stages=3),
        backward=TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=3),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=64,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=2),
        backward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=2),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=64,
        forward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=2),
        backward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=2),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=64, requires_sm90=True,
        forward=TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=3, max_registers=168),
        backward=TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=3),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=64, requires_sm90=True,
        forward=TileConfig(block_m=128, block_n=64, num_warps=8, num_stages=3),
        backward=TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=3),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=128,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=2),
        backward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=2),
    ),
    TileTableEntry(
        has_relative=False, itemsize=2, block_d=128, requires_sm90=True,
        forward=TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=2),
        backward=TileConfig(block_m=64, block_n=64, num_warps=8, num_stages=2),
    ),
    TileTableEntry(
        has_relative=False, itemsize=4, block_d=32,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
    ),
    TileTableEntry(
        has_relative=False, itemsize=4, block_d=32,
        forward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=1),
        backward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=1),
    ),
    TileTableEntry(
        has_relative=False, itemsize=4, block_d=64,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1),
    ),
    TileTableEntry(
        has_relative=False, itemsize=4, block_d=64,
        forward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=1),
        backward=TileConfig(block_m=32, block_n=32, num_warps=4, num_stages=1),
    ),
    TileTableEntry(
        has_relative=False, itemsize=8, block_d=32,
        forward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=4, num_stages=1),
    ),
    TileTableEntry(
        has_relative=True, itemsize=2, block_d=16,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
    ),
    TileTableEntry(
        has_relative=True, itemsize=2, block_d=16,
        forward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=1, max_registers=168),
        backward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=1),
    ),
    TileTableEntry(
        has_relative=True, itemsize=2, block_d=32,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1),
    ),
    TileTableEntry(
        has_relative=True, itemsize=2, block_d=64,
        forward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=4, num_stages=1),
    ),
    TileTableEntry(
        has_relative=True, itemsize=4, block_d=16,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
    ),
    TileTableEntry(
        has_relative=True, itemsize=4, block_d=16,
        forward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=1),
        backward=TileConfig(block_m=32, block_n=32, num_warps=2, num_stages=1, disable_licm=True),
    ),
    TileTableEntry(
        has_relative=True, itemsize=4, block_d=32,
        forward=TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1, disable_licm=True),
    ),
    TileTableEntry(
        has_relative=True, itemsize=4, block_d=64,
        forward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=4, num_stages=1, disable_licm=True),
    ),
    TileTableEntry(
        has_relative=True, itemsize=8, block_d=32,
        forward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1),
        backward=TileConfig(block_m=16, block_n=16, num_warps=2, num_stages=1, disable_licm=True),
    ),
)
# fmt: on
