"""Estimates how many programs a GPU runs at once, and divides work among that many."""

from .tile_table import TileConfig

_WARPS_PER_SM = {168: 12}  # by max_registers; any other limit gives 8 or 16


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def get_resident_program_count(tile: TileConfig, sm_count: int, d_block_count: int) -> int:
    """Returns the programs per channel block that fill the GPU in a whole number of waves."""
    warp_count = sm_count * _WARPS_PER_SM.get(tile.max_registers, 16)
    return max(1, warp_count // (tile.num_warps * d_block_count))


def get_split_count(item_count: int, max_split_count: int) -> int:
    """Returns the smallest split count with as few items per split as `max_split_count` gives.

    With item_count=10 and max_split_count=6, a split has 2 items, so 5 splits suffice.
    """
    items_per_split = cdiv(item_count, max(1, max_split_count))
    return cdiv(item_count, items_per_split)


def get_sequence_split_count(sequence_count: int, group_count: int, wave_size: int) -> int:
    """Returns how many programs divide each group's sequences, so that the last wave is full."""

    def estimate_time(split_count: int) -> int:
        wave_count = cdiv(split_count * group_count, wave_size)
        return wave_count * (cdiv(sequence_count, split_count) + 1)

    candidates = (
        get_split_count(sequence_count, wave_count * wave_size // group_count)
        for wave_count in (1, 2, 3)
    )
    return min(candidates, key=estimate_time)
