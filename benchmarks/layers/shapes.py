"""The shapes of the attention layers of real models."""

from typing import Literal, NamedTuple

Group = Literal["relative", "plain", "bias", "position", "reduced"]

GPU_BATCH_MULTIPLIER = 8  # A shape's batch_size is for a CPU. A GPU gets this multiple of it.


class AxialShape(NamedTuple):
    """A call of `axial_attention`."""

    name: str
    group: Group
    batch_size: int
    grid: tuple[int, ...]
    axis: int
    head_count: int
    head_dim_qk: int
    head_dim_v: int
    layout: Literal["NCHW", "NHWC"] = "NHWC"
    is_main: bool = False  # whether the shape is timed without --all


class PositionShape(NamedTuple):
    """A call of `bias_attention` on a square grid. q, k and v are slices of one NHWC tensor."""

    name: str
    batch_size: int
    grid_length: int
    head_count: int
    head_dim: int
    position_parameter: Literal["table", "rel"]
    window: int | None = None
    shift: int = 0
    prefix: int = 0
    is_main: bool = False
    gpu_batch_multiplier: int = GPU_BATCH_MULTIPLIER


class ReductionShape(NamedTuple):
    """A call of `sr_attention`. k and v are slices of one tensor."""

    name: str
    batch_size: int
    seqlen_q: int
    seqlen_k: int
    head_count: int
    head_dim: int
    is_main: bool = False


AXIAL_SHAPES = (
    # Axial-ResNet-50S at 224 x 224: one layer of each stage and size.
    AxialShape("ResNet stage 1", "relative", 8, (56, 56), 0, 8, 4, 8, "NCHW", is_main=True),
    AxialShape("ResNet stage 2, first", "relative", 8, (56, 56), 1, 8, 8, 16, "NCHW"),
    AxialShape("ResNet stage 2", "relative", 8, (28, 28), 1, 8, 8, 16, "NCHW", is_main=True),
    AxialShape("ResNet stage 3", "relative", 8, (14, 14), 0, 8, 16, 32, "NCHW", is_main=True),
    AxialShape("ResNet stage 4", "relative", 8, (7, 7), 1, 8, 32, 64, "NCHW"),
    # Grids with a long axis are cropped on the other, because the baselines store every score.
    AxialShape("Segmentation 129", "relative", 1, (129, 129), 0, 8, 8, 16, is_main=True),
    AxialShape("Segmentation 257", "relative", 1, (257, 65), 0, 8, 8, 16),
    AxialShape("Segmentation 513", "relative", 1, (17, 513), 1, 8, 4, 8, is_main=True),
    AxialShape("Medical Transformer", "relative", 4, (64, 64), 1, 8, 1, 2, "NCHW"),
    AxialShape("CT volume", "relative", 1, (32, 48, 48), 0, 4, 8, 8, "NCHW", is_main=True),
    AxialShape("Image 64, rows", "plain", 4, (64, 64), 1, 8, 32, 32, is_main=True),
    AxialShape("Image 32, columns", "plain", 16, (32, 32), 0, 8, 16, 16, "NCHW"),
    AxialShape("Segmentation 129", "plain", 1, (129, 129), 0, 8, 16, 16, is_main=True),
    AxialShape("Segmentation 513", "plain", 1, (33, 513), 1, 4, 32, 32),
    AxialShape("Weather 256", "plain", 1, (64, 256), 1, 4, 64, 64),
    AxialShape("Video, time", "plain", 1, (16, 32, 32), 0, 8, 32, 32, is_main=True),
    # AlphaFold's triangle attention and MSA row attention, with a trainable pair bias.
    AxialShape("Triangle, starting", "bias", 1, (128, 128), 1, 4, 32, 32, is_main=True),
    AxialShape("Triangle, ending", "bias", 1, (256, 256), 0, 4, 32, 32),
    AxialShape("MSA rows", "bias", 1, (64, 192), 1, 8, 32, 32),
)

POSITION_SHAPES = (
    PositionShape("Swin-T stage 1", 8, 56, 3, 32, "table", window=7),
    PositionShape("Swin-T stage 1, shifted", 8, 56, 3, 32, "table", 7, shift=3, is_main=True),
    PositionShape("Swin-T stage 3, shifted", 8, 14, 12, 32, "table", window=7, shift=3),
    PositionShape("BEiT-B 224", 8, 14, 12, 64, "table", prefix=1, is_main=True),
    PositionShape("BEiT-B 512", 1, 32, 12, 64, "table", prefix=1),
    PositionShape("BoTNet 224", 8, 14, 4, 128, "rel"),
    PositionShape("SAM-B windows", 1, 70, 12, 64, "rel", window=14),  # SAM pads 64 to 70.
    PositionShape("SAM-B global", 1, 64, 12, 64, "rel", gpu_batch_multiplier=1),
)

# SegFormer's four stages: B0 at 512 x 512, and B1 to B5 at 1024 x 1024.
REDUCTION_SHAPES = tuple(
    ReductionShape(
        name=f"SegFormer {image_size}, stage {stage_index + 1}",
        batch_size=batch_size,
        seqlen_q=(image_size // 4 >> stage_index) ** 2,
        seqlen_k=(image_size // 32) ** 2,
        head_count=head_count,
        head_dim=head_dim,
        is_main=(image_size, stage_index) == (512, 0),
    )
    for image_size, batch_size, head_dim in ((512, 2, 32), (1024, 1, 64))
    for stage_index, head_count in enumerate((1, 2, 5, 8))
)
