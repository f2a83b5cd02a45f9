"""The published sizes of SegFormer."""

from typing import NamedTuple

from .._core import checks


class Stage(NamedTuple):
    width: int  # the channel count
    depth: int  # the block count
    heads: int
    sr_ratio: int
    patch: int = 3  # the kernel size of the patch embedding
    stride: int = 2
    mlp_ratio: float = 4


class SegFormerSize(NamedTuple):
    stages: tuple[Stage, ...]
    decoder: int  # the decoder's channel count


def _make_published_size(
    widths: tuple[int, ...], depths: tuple[int, ...], decoder_dim: int
) -> SegFormerSize:
    first_stage, *later_stages = map(Stage, widths, depths, (1, 2, 5, 8), (8, 4, 2, 1))
    return SegFormerSize((first_stage._replace(patch=7, stride=4), *later_stages), decoder_dim)


_B1_TO_B5_WIDTHS = 64, 128, 320, 512
SIZES = {
    "b0": _make_published_size((32, 64, 160, 256), (2, 2, 2, 2), 256),
    "b1": _make_published_size(_B1_TO_B5_WIDTHS, (2, 2, 2, 2), 256),
    "b2": _make_published_size(_B1_TO_B5_WIDTHS, (3, 4, 6, 3), 768),
    "b3": _make_published_size(_B1_TO_B5_WIDTHS, (3, 4, 18, 3), 768),
    "b4": _make_published_size(_B1_TO_B5_WIDTHS, (3, 8, 27, 3), 768),
    "b5": _make_published_size(_B1_TO_B5_WIDTHS, (3, 6, 40, 3), 768),
}


def resolve_size(size: str | SegFormerSize) -> SegFormerSize:
    """Returns the `SegFormerSize` for a case-insensitive name in `SIZES`, or `size` itself."""
    if isinstance(size, SegFormerSize):
        return size
    return SIZES[
        checks.check_choice("size", size.lower() if isinstance(size, str) else size, (*SIZES,))
    ]
