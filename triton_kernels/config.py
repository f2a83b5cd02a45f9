"""`select_config` chooses the kernels of a call, their tiles and the staging copies.

Nothing here allocates or launches, and no other module makes such a choice.
"""

from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Literal, NamedTuple

import torch

from .launch import LaunchFunction
from .occupancy import cdiv, get_resident_program_count, get_split_count
from .problem import Problem, is_uncoalesced
from .tile_table import TILE_TABLE, TileConfig, TileTableEntry

type KernelKind = Literal["fwd", "bwd_fused", "bwd_dq", "bwd_dkdv", "bwd_dbias"]

# The relative cost of a score by block_m: a small tile pads less, but amortizes less.
_SCORE_COST = {16: 1.7, 32: 1.25, 64: 1.0, 128: 0.9}
# From block_d = 64, the matmul instructions that only large tiles can use matter more.
_LARGE_HEAD_SCORE_COST = _SCORE_COST | {16: 3.4, 32: 2.0}
# With more rows of partial dk per query, the fused kernel moves more memory than two kernels do.
_MAX_PARTIAL_DK_ROWS_PER_QUERY = 4
_STAGEABLE_TENSORS = tuple(
    prefix + name for prefix in ("", "grad_") for name in ("q", "k", "v", "out", "out_rel", "lse")
)


class KernelTiles(NamedTuple):
    """The tile of each kernel; None for a kernel that the call does not launch.

    In the output mode "score_stats", the kernels for the statistics, for dq and dk, and for the
    tables take the tiles `fwd`, `bwd_dq` and `bwd_dkdv`.
    """

    fwd: TileConfig | None = None
    bwd_fused: TileConfig | None = None
    bwd_dq: TileConfig | None = None
    bwd_dkdv: TileConfig | None = None
    bwd_dbias: TileConfig | None = None
    axis_bias: TileConfig | None = None  # of the three kernels for `decomposed_rel`


class DeviceProperties(NamedTuple):
    sm_count: int
    architecture: str  # such as "sm_90" or "gfx942"

    @property
    def is_sm90_or_sm100(self) -> bool:
        return self.architecture.startswith(("sm_9", "sm_10"))

    @property
    def is_hip(self) -> bool:
        return self.architecture.startswith("gfx")


@dataclass(frozen=True, kw_only=True)
class ConfigOverride:
    """Replaces decisions of `select_config`; see `axattn.backends.use_backend_config`."""

    tile_table_entry: TileTableEntry | None = None
    tiles: KernelTiles = field(default_factory=KernelTiles)  # applies to the kernels that run
    use_fused_backward: bool | None = None
    sm_count: int | None = None
    architecture: str | None = None
    # Below this many elements, the launches of a staging copy cost more than they save.
    staging_threshold: int = 2**23
    launch_function: LaunchFunction | None = None  # is called in place of each launch


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """Together with the layouts of the tensors, it determines every kernel that a call compiles.

    Its repr is part of the key of the first-use check.
    """

    tile_table_entry: TileTableEntry
    tiles: KernelTiles
    split_queries: bool  # several programs compute partial sums of each block of dk and dv
    staged_tensors: tuple[str, ...]  # the kernels use channels-last copies of these
    use_tf32: bool
    device_properties: DeviceProperties  # sm_count changes only grid sizes
    # The entries to try, in this order, if the config fails its first-use check:
    fallback_entries: tuple[TileTableEntry, ...] = field(repr=False, compare=False)
    launch_function: LaunchFunction | None = field(repr=False, compare=False)

    @property
    def max_block_size(self) -> int:
        tiles = self.tile_table_entry.forward, self.tile_table_entry.backward
        return max(max(tile.block_m, tile.block_n) for tile in tiles)

    def adapt_to_sample(self) -> "LaunchConfig":
        """Returns the config for the first-use check's sample, which has the staged layouts.

        With one SM, a persistent program loops over several sequences even of a small problem.
        """
        properties = self.device_properties._replace(sm_count=1)
        return replace(self, device_properties=properties, staged_tensors=())

    def __str__(self) -> str:
        entry = self.tile_table_entry
        descriptions = (
            f"{name} tile {tile.block_m}x{tile.block_n} with num_warps={tile.num_warps}"
            for name, tile in (("forward", entry.forward), ("backward", entry.backward))
        )
        return f"block_d={entry.block_d}, {' and '.join(descriptions)}"


def select_config(
    problem: Problem, device: torch.device, override: ConfigOverride | None = None
) -> LaunchConfig:
    """Returns the config with the lowest estimated cost. A backward config includes the forward."""
    override = override or ConfigOverride()
    properties = DeviceProperties(
        sm_count=override.sm_count or get_device_properties(device).sm_count,
        architecture=override.architecture or get_device_properties(device).architecture,
    )
    entry, *fallback_entries = (
        (override.tile_table_entry,)
        if override.tile_table_entry
        else _rank_entries(_get_traits(problem, properties))
    )
    selector = _TileSelector(problem, entry, properties, override)
    tiles = selector.select_tiles()
    return LaunchConfig(
        tile_table_entry=entry,
        tiles=tiles,
        split_queries=selector.needs_query_split(tiles),
        staged_tensors=tuple(
            name
            for name in _STAGEABLE_TENSORS
            if (tensor := problem.tensors.get(name)) is not None
            and tensor.numel() >= override.staging_threshold
            and is_uncoalesced(tensor, problem.options.axis)
        ),
        use_tf32=problem.inputs.q.dtype == torch.float32
        and torch.backends.cuda.matmul.fp32_precision == "tf32",
        device_properties=properties,
        fallback_entries=tuple(fallback_entries),
        launch_function=override.launch_function,
    )


@cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":  # The interpreter runs one program at a time, with any tile.
        return DeviceProperties(sm_count=1, architecture="sm_90")
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return DeviceProperties(properties.multi_processor_count, properties.gcnArchName)
    architecture = f"sm_{properties.major}{properties.minor}"
    return DeviceProperties(properties.multi_processor_count, architecture)


class _ProblemTraits(NamedTuple):
    """All that the ranking of the tile table depends on."""

    has_relative: bool
    needs_square_tiles: bool  # bias_table requires them, and a dense bias is faster with them
    is_sm90_or_sm100: bool
    itemsize: int
    head_dim: int
    row_length: int  # block_n must divide it
    seqlen_q: int
    seqlen_k: int
    span_radius: int


def _get_traits(problem: Problem, properties: DeviceProperties) -> _ProblemTraits:
    shape = problem.shape
    traits = _ProblemTraits(
        has_relative=problem.has_relative,
        needs_square_tiles=problem.has_bias_or_table,
        is_sm90_or_sm100=properties.is_sm90_or_sm100,
        itemsize=problem.inputs.q.itemsize,
        head_dim=problem.max_head_dim,
        row_length=shape.padded_row_length,
        seqlen_q=shape.seqlen_q,
        seqlen_k=shape.seqlen_k,
        span_radius=max(shape.span_left, shape.span_right),
    )
    if not problem.is_score_stats:
        return traits
    # These kernels have no skew. They load a mask for each pair, which limits their tiles to 32.
    row_length = 0 if problem.inputs.key_mask is None else 32
    return traits._replace(has_relative=False, needs_square_tiles=True, row_length=row_length)


@lru_cache(maxsize=4096)
def _rank_entries(traits: _ProblemTraits) -> tuple[TileTableEntry, ...]:
    """Returns the entries with the smallest block_d that holds the head, by ascending cost.

    The entry that needs the least shared memory follows as the last fallback.
    """
    entries = [
        entry
        for entry in TILE_TABLE
        if (entry.has_relative, entry.itemsize) == (traits.has_relative, traits.itemsize)
        and (traits.is_sm90_or_sm100 or not entry.requires_sm90)
        and (entry.has_square_tiles or not traits.needs_square_tiles)
        and traits.row_length % entry.backward.block_n == 0
    ]
    sizes = [entry.block_d for entry in entries]
    block_d = min((size for size in sizes if size >= traits.head_dim), default=max(sizes))
    score_costs = _LARGE_HEAD_SCORE_COST if block_d >= 64 else _SCORE_COST

    def estimate_cost(tile: TileConfig) -> float:
        block_m, block_n = tile.block_m, tile.block_n
        blocks_in_span = 2 * cdiv(traits.span_radius, block_n) + cdiv(block_m, block_n)
        kv_block_count = min(cdiv(traits.seqlen_k, block_n), blocks_in_span)
        padded_score_count = cdiv(traits.seqlen_q, block_m) * block_m * kv_block_count * block_n
        return padded_score_count * score_costs[block_m]

    ranked_entries = sorted(
        (entry for entry in entries if entry.block_d == block_d),
        key=lambda entry: estimate_cost(entry.forward) + 2 * estimate_cost(entry.backward),
    )
    return tuple(dict.fromkeys([*ranked_entries, entries[0]]))


@dataclass(frozen=True)
class _TileSelector:
    """Chooses the backward kernels, and adapts the tiles of one table entry to each kernel."""

    problem: Problem
    entry: TileTableEntry
    properties: DeviceProperties
    override: ConfigOverride

    def select_tiles(self) -> KernelTiles:
        tiles = self._select_backward_tiles() if self.problem.is_backward else KernelTiles()
        if self.problem.inputs.decomposed_rel is not None:
            num_warps = min(4, self.problem.inputs.q.itemsize)
            tile = TileConfig(block_m=32, block_n=32, num_warps=num_warps, num_stages=1)
            tiles = tiles._replace(axis_bias=self.override.tiles.axis_bias or tile)
        return tiles._replace(fwd=self._select_tile("fwd"))

    def needs_query_split(self, tiles: KernelTiles) -> bool:
        """Returns whether the key blocks alone are too few to fill the GPU in the backward pass."""
        tile, program_count = tiles.bwd_fused or tiles.bwd_dkdv, self.problem.sequence_count
        if tile is None or self.problem.is_score_stats:
            return False
        if tiles.bwd_fused is None:
            program_count *= cdiv(self.problem.shape.seqlen_k, tile.block_n)
        return self._get_q_split_count(tile, program_count) > 1

    def _select_backward_tiles(self) -> KernelTiles:
        if self.problem.is_score_stats:
            return KernelTiles(
                bwd_dq=self._select_tile("bwd_dq"), bwd_dkdv=self._select_tile("bwd_dkdv")
            )
        use_fused_backward = self.override.use_fused_backward
        if self.problem.inputs.decomposed_rel is not None:
            if use_fused_backward:
                raise ValueError("use_fused_backward=True does not support decomposed_rel")
            use_fused_backward = False
        needs_dbias = "bias" in self.problem.gradients
        if needs_dbias and use_fused_backward is not False:
            tile = self._select_tile("bwd_fused", computes_dbias=True)
            if self._can_fuse_dbias(tile):
                return KernelTiles(bwd_fused=tile)

        if self._prefers_fused_backward() if use_fused_backward is None else use_fused_backward:
            first_tile = self._select_tile("bwd_fused")
            tiles = KernelTiles(bwd_fused=first_tile)
        else:
            first_tile = self._select_tile("bwd_dq")
            dkdv_tile = self._select_later_tile("bwd_dkdv", first_tile)
            tiles = KernelTiles(bwd_dq=first_tile, bwd_dkdv=dkdv_tile)
        if needs_dbias:
            tiles = tiles._replace(bwd_dbias=self._select_later_tile("bwd_dbias", first_tile))
        return tiles

    def _can_fuse_dbias(self, tile: TileConfig) -> bool:
        """The fused kernel sums dbias if a sequence is one tile and each head has its own bias."""
        shape = self.problem.shape
        _, bias_head_count, _, _ = self.problem.get_bias_grad_shape()
        is_single_tile = shape.seqlen_q <= tile.block_m and shape.seqlen_k <= tile.block_n
        return is_single_tile and bias_head_count == shape.head_count

    def _prefers_fused_backward(self) -> bool:
        """Over several key blocks, the traffic of `dq_accum` soon costs more than a dQ kernel."""
        problem, shape, tile = self.problem, self.problem.shape, self._select_tile("bwd_fused")
        if shape.seqlen_k > shape.seqlen_q:
            return False
        keys_per_query = min(shape.seqlen_k, shape.span_left + shape.span_right + 1)
        blocks_per_query = cdiv(keys_per_query, tile.block_n)
        has_bias_table = problem.inputs.bias_table is not None
        if has_bias_table and self.entry.block_d > 32 and blocks_per_query > 1:
            return False  # The table's accumulators leave no registers for dq.
        has_equal_lengths = shape.seqlen_k == shape.seqlen_q
        has_cheap_scores = tile.block_n >= 64 and not problem.has_relative
        if has_cheap_scores and blocks_per_query > (3 if has_equal_lengths else 1):
            return False
        if has_equal_lengths:  # It is fused if the sequences alone nearly fill the GPU.
            kv_block_count = cdiv(shape.seqlen_k, tile.block_n)
            return self._get_split_count(tile, kv_block_count, problem.sequence_count) <= 2
        partial_row_count = self._get_q_split_count(tile, problem.sequence_count) * shape.seqlen_k
        return partial_row_count <= _MAX_PARTIAL_DK_ROWS_PER_QUERY * shape.seqlen_q

    def _get_q_split_count(self, tile: TileConfig, program_count: int) -> int:
        shape = self.problem.shape
        if shape.seqlen_k >= shape.seqlen_q:
            return 1
        return self._get_split_count(tile, cdiv(shape.seqlen_q, tile.block_m), program_count)

    def _get_split_count(self, tile: TileConfig, block_count: int, program_count: int) -> int:
        """Returns into how many splits `program_count` programs must divide to fill the GPU."""
        d_block_count = cdiv(self.problem.max_head_dim, self.entry.block_d)
        resident_count = get_resident_program_count(tile, self.properties.sm_count, d_block_count)
        return get_split_count(block_count, resident_count // program_count)

    def _select_later_tile(self, kind: KernelKind, first_tile: TileConfig) -> TileConfig:
        """With one key block, the first kernel writes no `row_stats`, so all need one key block."""
        tile = self._select_tile(kind)
        if tile.block_n < self.problem.shape.seqlen_k <= first_tile.block_n:
            return first_tile._replace(disable_licm=tile.disable_licm)
        return tile

    def _select_tile(self, kind: KernelKind, computes_dbias: bool = False) -> TileConfig:
        tile = getattr(self.override.tiles, kind) or self._adapt_table_tile(kind, computes_dbias)
        if self.properties.is_hip:
            # HIP has no register limit, and Triton 3.6 fails to pipeline the backward kernels.
            return tile._replace(max_registers=0, num_stages=1)
        return tile

    def _adapt_table_tile(self, kind: KernelKind, computes_dbias: bool) -> TileConfig:
        """Adapts the entry's tile to what the kernel holds besides the tiles of plain attention."""
        problem, inputs, entry = self.problem, self.problem.inputs, self.entry
        loops_over_keys = kind in ("fwd", "bwd_dq")
        tile = entry.forward if loops_over_keys else entry.backward
        is_single_kv_block = problem.shape.seqlen_k <= tile.block_n
        has_bias_table = inputs.bias_table is not None
        has_mask = inputs.key_mask is not None or inputs.dropout_seeds is not None
        bias_tile_count = (inputs.bias is not None) + (inputs.decomposed_rel is not None)

        if (loops_over_keys and is_single_kv_block) or (bias_tile_count and entry.block_d > 32):
            # A third stage would reduce the number of resident programs.
            tile = tile._replace(num_stages=min(tile.num_stages, 2))
        if bias_tile_count > 1:
            # A second stage would exceed sm_100's shared memory, and a register limit would spill.
            tile = tile._replace(num_stages=1, max_registers=0)
        if loops_over_keys:
            has_high_register_pressure = (
                problem.max_head_dim > entry.block_d or has_bias_table or has_mask
            )
            return tile._replace(max_registers=0) if has_high_register_pressure else tile

        # Without maxnreg=255, ptxas can select a lower register limit and spill.
        tile = tile._replace(max_registers=255)
        loads_two_grad_outs = problem.options.output_mode == "separate_rel_v"
        has_high_register_pressure = (
            computes_dbias or has_bias_table or (loads_two_grad_outs and not is_single_kv_block)
        )
        if has_high_register_pressure:
            return tile._replace(num_stages=1, disable_licm=True)
        if kind != "bwd_dkdv" or tile.block_n < 64:
            return tile
        if entry.block_d <= 32 and not has_mask and bias_tile_count < 2:
            tile = tile._replace(num_stages=2, max_registers=168)  # Without dq, three programs fit.
        return tile._replace(transpose_scores=True)  # p and ds then stay in registers.
